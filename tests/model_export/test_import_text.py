import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import seqserve
from seqserve import InputError
from seqserve.model_export import import_model
from seqserve.tables.options import Reading
from tests.checkpoints import CORPUS, save_text_model

PAIR = {"text": "Would you buy it again?", "pair": "The box was crushed."}
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def reference(source, items):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    limit = min(64, tokenizer.model_max_length) if model.config.hidden_size == 32 else 512
    for item in items:
        texts = [item] if isinstance(item, str) else item.values()
        encoded = tokenizer(*texts, truncation=True, max_length=limit, return_tensors="pt")
        with torch.no_grad():
            probabilities = model(**encoded).logits[0].softmax(0).tolist()
        yield dict(zip(model.config.id2label.values(), probabilities, strict=True))


def assert_agrees(source, out, items):
    answers = seqserve.load(out, precision="fp32").classify(items)["predictions"]
    for answer, expected in zip(answers, reference(source, items), strict=True):
        assert answer["probabilities"] == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("bert"), "bert")


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "xlm-roberta"])
def test_fp32_agrees_with_transformers(family, tmp_path):
    source = save_text_model(tmp_path / "source", family)
    import_model(source, tmp_path / "model")
    assert_agrees(source, tmp_path / "model", [*CORPUS, PAIR])


@pytest.mark.hub
def test_distilbert_from_the_hub(tmp_path, data):
    bundle = import_model(DISTILBERT, tmp_path / "sentiment")
    assert len(bundle.manifest.source["revision"]) == 40
    assert (bundle.manifest.precision, bundle.manifest.checked_on) == ("int8", "probes")
    assert_agrees(DISTILBERT, tmp_path / "sentiment", CORPUS)

    model = seqserve.load(tmp_path / "sentiment")
    holdout = model.task.read_holdout(data / "text/sst2/dev.tsv", Reading())
    assert holdout.score(model)["accuracy"] >= 0.907
    together = model.classify(holdout.items[:32])["predictions"]
    assert together == [model.classify([item])["predictions"][0] for item in holdout.items[:32]]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type='relative_key'"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"problem_type": "multi_label_classification"}, "multi_label_classification"),
        ({"is_decoder": True}, "is_decoder"),
        ({"architectures": ["BertForMaskedLM"]}, "BertForMaskedLM, not a sequence classifier"),
        ({"architectures": ["GPT2Model"], "model_type": "gpt2"}, "GPT2Model"),
        ({"num_hidden_layers": 1}, "unsupported weights for encoder.layers.1"),
        ({"intermediate_size": 64}, "config.json implies"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(bert, tmp_path, change, named):
    source = shutil.copytree(bert, tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(InputError, match=named):
        import_model(source, tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_pickled_weights_are_refused(bert, tmp_path):
    source = shutil.copytree(bert, tmp_path / "source")
    (source / "model.safetensors").rename(source / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"no model\.safetensors"):
        import_model(source, tmp_path / "model")


def test_numbered_labels_in_a_file_follow_the_checkpoints_order(bert, tmp_path):
    texts = CORPUS[3:9]
    best = [int(np.argmax(list(each.values()))) for each in reference(bert, texts)]
    rows = "".join(f"{text}\t{label}\n" for text, label in zip(texts, best, strict=True))
    (tmp_path / "dev.tsv").write_text("sentence\tlabel\n" + rows)
    manifest = import_model(bert, tmp_path / "model", data=tmp_path / "dev.tsv").manifest
    assert manifest.checked_on == "data"
    assert manifest.graphs[0].scores["accuracy"] == 1
