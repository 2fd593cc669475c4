import json

import numpy as np
import pandas as pd
import pytest
import transformers

import seqserve
from seqserve import InputError
from seqserve.model_export import train_classifier
from seqserve.model_export.training.text import start as advice
from tests import tiny
from tests.checkpoints import save_sentence_model, save_text_model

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


def test_a_model_from_scratch_labels_unseen_sentences(text_bundle):
    assert labels(text_bundle, UNSEEN) == list(UNSEEN.values())


@pytest.mark.parametrize(("pooling", "suffix"), [("first", ".tsv"), ("max", ".jsonl")])
def test_chinese_with_each_pooling_and_format(tmp_path, pooling, suffix):
    words = {"好评": ["很好吃", "非常快", "真不错"], "差评": ["太难吃", "慢死了", "凉透了"]}
    things = ["米饭", "面条", "送餐", "这家店", "饺子", "汤", "包子", "外卖"]
    rows = [(thing + word, label) for label in words for word in words[label] for thing in things]
    file = write(pd.DataFrame(rows * 3, columns=["review", "label"]), tmp_path / f"zh{suffix}")
    (config := tmp_path / "c.toml").write_text(f'[model]\npooling = "{pooling}"\n')
    train_classifier(file, tmp_path / "model", config=config)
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
    train_classifier(file, tmp_path / "model")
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
    bundle = train_classifier(write(table, tmp_path / "r.csv"), tmp_path / "model", epochs=1)
    said = capsys.readouterr().err
    assert "points of accuracy" in said and f"add --from {advice.ENGLISH}" in said
    assert "1 row" in said and "Validation accuracy: " in said
    assert np.isfinite(bundle.manifest.training["history"][0]["train_loss"])


def test_check_finds_a_text_with_two_labels(tmp_path):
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


def test_an_explanation_points_at_the_word_that_decides(text_bundle):
    text = "The parcel was broken."
    (answer,) = seqserve.load(text_bundle).classify([text], explain=True)["predictions"]
    top = max(answer["importance"], key=lambda span: span["score"])
    assert text[top["start"] : top["end"]] == "broken"


def few_reviews():
    return tiny.reviews().groupby("label").sample(15, random_state=0)


def test_few_texts_fit_only_a_head_on_a_pretrained_encoder(tmp_path, monkeypatch, capsys):
    source = save_sentence_model(tmp_path / "source", corpus=list(tiny.reviews()["text"]))
    monkeypatch.setattr(advice, "ENGLISH", str(source))
    table = few_reviews()
    bundle = train_classifier(table, tmp_path / "model")
    assert "so this starts from" in capsys.readouterr().err
    training = bundle.manifest.training
    assert (training["history"], training["items"], training["validation"]["items"]) == ([], 30, 30)
    answers = seqserve.load(bundle.folder).classify(table["text"])["predictions"]
    assert np.mean([each["label"] for each in answers] == table["label"]) > 0.7
    assert all(0 <= each["novelty"] <= 1 for each in answers)


def test_few_texts_train_from_scratch_when_nothing_can_be_downloaded(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(advice, "ENGLISH", "owner/not-cached")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert train_classifier(few_reviews(), tmp_path / "model", epochs=1).manifest.source is None
    assert "could not be downloaded" in capsys.readouterr().err
