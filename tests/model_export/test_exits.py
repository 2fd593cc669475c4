"""Early exits: what training chooses, and what every route then does with it."""

import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import transformers
from tokenizers import Tokenizer

import seqserve
from seqserve.model_export import export_model, import_model, train_classifier
from tests import tiny
from tests.checkpoints import save_text_model

TOPICS = {
    "money": ["refund", "invoice", "price"],
    "parcel": ["courier", "box", "address"],
    "account": ["password", "login", "profile"],
}
FILLERS = [first + second for first in "bdfgklmn" for second in ("ara", "elo", "ivu", "omi")]
SIZES = {"encoder": {"width": 32, "heads": 2, "ff_width": 128, "layers": 3, "max_tokens": 32}}


def make_tickets(count, seed):
    """Most name one topic. Every tenth names two, and the first of them is its label."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        label, other = map(str, rng.permutation(list(TOPICS))[:2])
        last = rng.choice(TOPICS[label if number % 10 else other])
        words = [rng.choice(TOPICS[label]), *rng.choice(FILLERS, rng.integers(4, 8)), last]
        rows.append((" ".join(words), label))
    return pd.DataFrame(rows, columns=["text", "label"])


NEW = make_tickets(100, seed=1)
TEXTS = list(NEW["text"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    out = tmp_path_factory.mktemp("exits") / "tickets"
    config = SIZES | {"training": {"learning_rate": 4e-3, "batch_size": 64}}
    train_classifier(make_tickets(2400, seed=0), out, config=config, epochs=2)
    return seqserve.load(out, device="cpu", threads=1)


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    """The same weights, exported without their exits."""
    out = shutil.copytree(model.bundle.folder.parent, tmp_path_factory.mktemp("whole") / "tickets")
    return seqserve.load(export_model(out, exits=False).folder, device="cpu", threads=1)


def predict(model, texts, **options):
    return model.classify(texts, **options)["predictions"]


def tokenize(model, texts):
    """The inputs of the model's graphs."""
    tokenizer = Tokenizer.from_file(str(model.bundle.folder / "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(texts)
    ids = np.int32([row.ids for row in rows])
    inputs = {"ids": ids, "lengths": np.int32([sum(row.attention_mask) for row in rows])}
    return inputs | ({"types": 0 * ids} if model.bundle.manifest.contract["types"] else {})


def count_layers(model, texts):
    return model.session.run(tokenize(model, texts))["layers"][:, 0]


def test_easy_texts_leave_and_hard_ones_get_the_whole_networks_answer(model, whole):
    layers, answers = count_layers(model, TEXTS), predict(model, TEXTS)
    assert np.mean(layers == 0) > 0.4 and (layers[::10] > 0).all() and (layers == 3).any()
    for own, other, passed in zip(answers, predict(whole, TEXTS), layers, strict=True):
        assert own["label"] == other["label"]
        assert (own == other) == (passed == 3)
        assert passed == 3 or "warnings" not in own
    assert model.evaluate(NEW)["log_loss"] <= whole.evaluate(NEW)["log_loss"] + 0.02


def test_an_answer_has_the_same_bits_in_any_batch(model):
    together = predict(model, TEXTS)
    assert together == [predict(model, [text])[0] for text in TEXTS]
    assert together[::-7] == predict(model, TEXTS[::-7])
    odd = ["", " ", "\u200b", "?", "日本語", "refund\nbox", "box " * 29, "box " * 31, "x" * 200]
    assert predict(model, odd) == [predict(model, [text])[0] for text in odd]


@pytest.mark.parametrize("file", ["cpu-int8.onnx", "cpu-fp32.onnx", "cuda-fp16.onnx"])
def test_stock_onnx_runtime_takes_the_same_exits(model, file):
    inputs = tokenize(model, TEXTS)
    session = onnxruntime.InferenceSession(model.bundle.folder / file)
    shares, layers = session.run(["probabilities", "layers"], inputs)
    ours = model.session.run(inputs)
    same = (layers == ours["layers"])[:, 0]
    assert same.mean() >= 0.95
    np.testing.assert_allclose(shares[same], ours["probabilities"][same], atol=0.03)


def test_vectors_and_long_texts_pass_every_layer(model, whole):
    assert model.embed(TEXTS)["embeddings"] == whole.embed(TEXTS)["embeddings"]
    long = [" ".join([TEXTS[1]] * 12)]
    assert predict(model, long)[0]["segments"]
    for options in ({}, {"window": False}):
        assert predict(model, long, **options) == predict(whole, long, **options)


def test_an_explanation_is_of_the_exit_that_answered(model, whole):
    layers = count_layers(model, TEXTS)
    easy, hard = TEXTS[layers.argmin()], TEXTS[layers.argmax()]
    explained = predict(model, [easy, hard], explain=True)
    assert explained[1] == predict(whole, [hard], explain=True)[0]
    scores = [span["score"] for span in explained[0].pop("importance")]
    assert explained[0] == predict(model, [easy])[0]
    assert min(scores[0], scores[-1]) > max(scores[1:-1])  # the two words that name the topic


def test_info_and_the_report_say_what_was_chosen(model, whole):
    assert "at the word table" in tiny.command("info", model.bundle.folder)
    assert "at the word table" in (model.bundle.folder / "report.html").read_text()
    assert "early exits" not in tiny.command("info", whole.bundle.folder)
    assert json.loads(tiny.command("info", model.bundle.folder, "--json"))["contract"]["exits"]


def test_export_keeps_the_exits_and_training_from_it_judges_them_anew(model, tmp_path):
    out = shutil.copytree(model.bundle.folder.parent, tmp_path / "tickets")
    again = seqserve.load(export_model(out).folder, precision="fp32")
    assert predict(again, TEXTS) == predict(seqserve.load(out, version=1, precision="fp32"), TEXTS)
    tuned = train_classifier(NEW, out, base=out, epochs=1).manifest
    assert not tuned.contract["exits"] and not tuned.architecture["config"]["exits"]
    assert "validation texts" in tuned.contract["exits_reason"]


def test_a_pruned_model_gets_exits_of_its_own(model, tmp_path):
    make_tickets(2400, seed=2).to_csv(file := tmp_path / "tickets.csv", index=False)
    flags = "--out", tmp_path / "small", "--epochs", 1, "--ff-width", 96
    tiny.command("prune", model.bundle.folder, file, *flags)
    small = seqserve.load(tmp_path / "small")
    assert count_layers(small, TEXTS).min() == 0
    assert small.evaluate(NEW)["accuracy"] >= model.evaluate(NEW)["accuracy"] - 0.03


def test_a_checkpoint_gets_exits_only_from_data(tmp_path):
    """The checkpoint is made by hand: its first attention averages a feature for each topic."""
    torch.manual_seed(0)
    table = make_tickets(900, seed=3).drop(range(0, 900, 10))
    sizes = {"num_hidden_layers": 3, "intermediate_size": 256, "id2label": dict(enumerate(TOPICS))}
    source = save_text_model(tmp_path / "source", "bert", corpus=list(table["text"]), **sizes)
    bert = transformers.BertForSequenceClassification(
        transformers.AutoConfig.from_pretrained(source)
    )
    ids = transformers.AutoTokenizer.from_pretrained(source).convert_tokens_to_ids
    first = bert.bert.encoder.layer[0].attention
    with torch.no_grad():
        for place, words in enumerate(TOPICS.values()):
            bert.bert.embeddings.word_embeddings.weight[ids(words), place] = 1
        for layer in (
            first.self.value,
            first.output.dense,
            bert.bert.pooler.dense,
            bert.classifier,
        ):
            torch.nn.init.eye_(layer.weight).mul_(3)
    bert.save_pretrained(source)
    assert not import_model(source, tmp_path / "plain").manifest.contract["exits"]
    model = seqserve.load(import_model(source, tmp_path / "fast", data=table).folder)
    easy = NEW.drop(range(0, 100, 10))
    assert np.mean(count_layers(model, list(easy["text"])) == 0) > 0.4
    assert model.evaluate(easy)["accuracy"] == 1
    assert "novelty" not in predict(model, TEXTS[:1])[0]
