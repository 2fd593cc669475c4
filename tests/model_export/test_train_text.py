import json

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from safetensors.torch import load_file

import seqserve
from seqserve import InputError
from seqserve.model_export import import_model, train_classifier, train_regressor
from tests import tiny
from tests.checkpoints import save_sentence_model, save_text_model

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
UNSEEN = {"That meal was superb": "praise", "What a clumsy app": "complaint"}


def labels(model, items, **options):
    answers = seqserve.load(model).classify(list(items), **options)["predictions"]
    return [each["label"] for each in answers]


def write(table, path):
    if path.suffix == ".jsonl":
        table.to_json(path, orient="records", lines=True, force_ascii=False)
    else:
        table.to_csv(path, sep="\t" if path.suffix == ".tsv" else ",", index=False)
    return path


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    """Tiny encoders with random weights, where the hub's client would keep the default ones."""
    cache, revision = tmp_path_factory.mktemp("hub"), "0" * 40
    for name in (ENGLISH, MULTILINGUAL):
        folder = cache / f"models--{name.replace('/', '--')}"
        (folder / "snapshots").mkdir(parents=True)
        save_sentence_model(folder / "snapshots" / revision, corpus=list(tiny.reviews()["text"]))
        (folder / "refs").mkdir()
        (folder / "refs/main").write_text(revision)
    return cache


def go_offline(monkeypatch, cache):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))


@pytest.fixture
def encoder(hub_cache, monkeypatch):
    go_offline(monkeypatch, hub_cache)


@pytest.fixture(scope="module")
def pretrained_layers(hub_cache, tmp_path_factory):
    (source,) = hub_cache.glob("*all-MiniLM*/snapshots/*")
    return read_layers(import_model(source, tmp_path_factory.mktemp("imported") / "model"))


def read_layers(bundle):
    weights = load_file(bundle.folder / "weights.safetensors")
    return {name: each for name, each in weights.items() if name.startswith("encoder.")}


def test_a_model_from_scratch_labels_unseen_sentences(text_bundle):
    assert labels(text_bundle, UNSEEN) == list(UNSEEN.values())


@pytest.mark.parametrize(("pooling", "suffix"), [("first", ".tsv"), ("max", ".jsonl")])
def test_chinese_with_each_pooling_and_format(tmp_path, pooling, suffix):
    words = {"好评": ["很好吃", "非常快", "真不错"], "差评": ["太难吃", "慢死了", "凉透了"]}
    things = ["米饭", "面条", "送餐", "这家店", "饺子", "汤", "包子", "外卖"]
    rows = [(thing + word, label) for label in words for word in words[label] for thing in things]
    file = write(pd.DataFrame(rows * 3, columns=["review", "label"]), tmp_path / f"zh{suffix}")
    (config := tmp_path / "c.toml").write_text(f'[model]\npooling = "{pooling}"\n')
    train_classifier(file, tmp_path / "model", config=config, base="scratch")
    assert labels(tmp_path / "model", ["披萨很好吃", "披萨太难吃"]) == ["好评", "差评"]


def test_a_pair_is_read_with_both_sentences_in_their_places(tmp_path):
    rows = [
        (f"The {thing} was {first}", f"The {thing} was {second}", label)
        for thing in tiny.THINGS
        for good in tiny.PRAISE
        for bad in tiny.COMPLAINTS
        for first, second, label in [(good, bad, "worse"), (bad, good, "better")]
    ]
    file = write(pd.DataFrame(rows, columns=["text", "pair", "label"]), tmp_path / "pairs.csv")
    train_classifier(file, tmp_path / "model", base="scratch")
    pairs = [{"text": "was dull", "pair": "was warm"}, {"text": "was warm", "pair": "was dull"}]
    assert labels(tmp_path / "model", pairs) == ["better", "worse"]


def test_fine_tuning_a_bare_encoder_then_its_bundle(tmp_path):
    known = list(tiny.reviews()["text"])  # as a pretrained vocabulary has whole words
    source = save_text_model(tmp_path / "source", "bert", transformers.AutoModel, known)
    file = write(tiny.reviews(), tmp_path / "reviews.csv")
    (config := tmp_path / "c.toml").write_text("[training]\nlearning_rate = 3e-3\nbatch_size = 8\n")
    bundle = train_classifier(file, tmp_path / "model", base=source, config=config, epochs=20)
    assert bundle.manifest.source["name"] == "source"
    assert bundle.manifest.graphs[0].scores["accuracy"] >= 0.9

    renamed = tiny.reviews().replace({"label": {"praise": "up", "complaint": "down"}})
    again = train_classifier(write(renamed, file), tmp_path / "model", base=bundle.folder, epochs=1)
    assert (again.version, again.manifest.contract["labels"]) == ("2", ["down", "up"])
    assert again.manifest.graphs[0].scores["accuracy"] >= 0.9


def test_an_empty_text_is_reported_and_the_loss_stays_finite(tmp_path, capsys):
    table = tiny.reviews()
    table.loc[4, "text"] = ""
    file = write(table, tmp_path / "r.csv")
    bundle = train_classifier(file, tmp_path / "model", base="scratch", epochs=1)
    said = capsys.readouterr().err
    assert "1 row" in said and "Validation accuracy: " in said
    assert np.isfinite(bundle.manifest.training["history"][0]["train_loss"])
    assert [path.name for path in (tmp_path / "model").iterdir()] == ["1"]


def test_check_finds_a_text_with_two_labels(tmp_path, encoder):
    table = tiny.reviews()
    table.loc[len(table)] = [table.text[0], "complaint"]
    file = write(table, tmp_path / "r.csv")
    printed = tiny.command("train", "classifier", file, "--out", tmp_path / "model", "--check")
    assert "PROBLEM Equal items with different labels: 1 pair(s)" in printed
    assert not (tmp_path / "model").exists()


def test_a_long_text_is_truncated_on_request_or_refused(text_bundle):
    model, texts = seqserve.load(text_bundle), ["", "a superb film " * 500]
    empty, long = model.classify(texts, window=False)["predictions"]
    json.dumps(empty, allow_nan=False)
    assert "empty" in empty["warnings"][0]
    assert "truncated" in long["warnings"][0]
    with pytest.raises(InputError, match=r"texts\[1\]: the text is longer than the 256 tokens"):
        model.classify(texts, truncate=False)


def test_what_decides_a_long_text_is_learned_wherever_it_stands(tmp_path):
    words = {"praise": "superb", "complaint": "broken"}
    rows = [
        (" ".join([*filler[~np.isin(filler, [*words.values()])], words[label]]), label)
        for filler, label in zip(word_salads(320, 40), [*words] * 160, strict=True)
    ]
    training = {"batch_size": 8, "learning_rate": 5e-3}
    config = {"encoder": {"max_tokens": 16, "layers": 1}, "training": training}
    table = pd.DataFrame(rows[:300], columns=["text", "label"])
    train_classifier(table, tmp_path / "model", config=config, epochs=4)
    texts, wanted = zip(*rows[300:], strict=True)
    assert np.mean(np.equal(labels(tmp_path / "model", texts), wanted)) >= 0.9


def test_an_explanation_points_at_the_word_that_decides(text_bundle):
    text = "The parcel was broken."
    (answer,) = seqserve.load(text_bundle).classify([text], explain=True)["predictions"]
    top = max(answer["importance"], key=lambda span: span["score"])
    assert text[top["start"] : top["end"]] == "broken"


def test_the_tagger_command_reads_its_test_file_first_and_scores_it(tmp_path):
    rows = [(text.split(), text.split()[-1][:-1] in tiny.PRAISE) for text in few_reviews()["text"]]
    tags = [["O"] * (len(words) - 1) + ["B-praise" if good else "O"] for words, good in rows]
    table = pd.DataFrame({"tokens": [words for words, _ in rows], "tags": tags})
    file, out = write(table, tmp_path / "tags.jsonl"), tmp_path / "model"
    command = "train", "tagger", file, "--out", out, "--from", "scratch", "--epochs", 1, "--test"
    with pytest.raises(InputError):
        tiny.command(*command, write(few_reviews()[["text"]], tmp_path / "plain.jsonl"))
    assert not out.exists()
    assert "entity" in tiny.command(*command, file).lower()


def few_reviews():
    return tiny.reviews().groupby("label").sample(15, random_state=0)


def test_few_texts_fit_only_a_head_on_a_pretrained_encoder(tmp_path, encoder):
    table = few_reviews()
    bundle = train_classifier(table, tmp_path / "model")
    training = bundle.manifest.training
    assert (training["history"], training["items"], training["validation"]["items"]) == ([], 30, 30)
    answers = seqserve.load(bundle.folder).classify(table["text"])["predictions"]
    assert np.mean([each["label"] for each in answers] == table["label"]) > 0.7
    assert all(0 <= each["novelty"] <= 1 for each in answers)


def word_salads(count, length=4):
    words = sorted({word for text in tiny.reviews()["text"] for word in text.lower().split()})
    words = [word for word in words if word.isalpha()]
    return np.random.default_rng(0).choice(words, (count, length))


@pytest.mark.parametrize("kind", ["classes", "label sets", "numbers"])
def test_many_texts_start_pretrained_and_tuning_that_does_not_help_is_undone(
    tmp_path, encoder, pretrained_layers, capsys, kind
):
    noise = np.random.default_rng(1).integers(3, size=200)
    cells = noise if kind == "numbers" else np.array(["a", "b", "a;b"])[noise]
    table = pd.DataFrame({"text": list(map(" ".join, word_salads(200))), "label": cells})
    if kind == "numbers":
        bundle = train_regressor(table, tmp_path / "model", target="label")
    else:
        bundle = train_classifier(table, tmp_path / "model", multi_label=kind == "label sets")
    assert "Trying whether tuning" in capsys.readouterr().err
    assert (bundle.manifest.source["name"], bundle.manifest.training["items"]) == (ENGLISH, 200)
    assert pretrained_layers
    torch.testing.assert_close(read_layers(bundle), pretrained_layers, rtol=0, atol=0)


def test_texts_that_the_english_encoder_lacks_get_the_multilingual_one(tmp_path, encoder):
    table = few_reviews()
    table.iloc[::4, 0] = [f"Das Paket kam leider {n} Tage später an" for n in range(8)]
    assert train_classifier(table, tmp_path / "model").manifest.source["name"] == MULTILINGUAL


def test_with_no_network_training_stops_and_names_the_ways_out(tmp_path, monkeypatch):
    go_offline(monkeypatch, tmp_path)
    with pytest.raises(InputError, match=r"could not be downloaded.*--from scratch"):
        train_classifier(few_reviews(), tmp_path / "model")
    assert not (tmp_path / "model").exists()
