"""`--multi-label`, for texts and for series."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest

import seqserve
from seqserve import InputError
from seqserve.model_export import train_classifier
from tests import tiny

CLAUSES = {"late": "it came late", "broken": "the lid was broken", "rude": "staff were rude"}


def complaints():
    rows = []
    for thing, *has in product(tiny.THINGS * 4, *[(False, True)] * 3):
        names = [name for name, there in zip(CLAUSES, has, strict=True) if there]
        rows.append(
            (" and ".join([f"I got the {thing}", *map(CLAUSES.get, names)]), ";".join(names))
        )
    return pd.DataFrame(rows, columns=["text", "label"])


@pytest.fixture(scope="module")
def tags(tmp_path_factory):
    out = tmp_path_factory.mktemp("sets") / "tags"
    return tiny.train("classifier", complaints(), out, "--multi-label", "--epochs", 25)


def test_a_text_gets_each_of_its_labels(tags):
    texts = ["I got the app and it came late and staff were rude", "I got the meal"]
    model = seqserve.load(tags)
    both, none = answers = model.classify(texts)["predictions"]
    assert sorted(both["labels"]) == ["late", "rude"] and both["label"] == both["labels"][0]
    assert (none["labels"], none["label"]) == ([], None)
    assert answers == [model.classify([text])["predictions"][0] for text in texts]
    assert model.classify(texts, min_confidence=1)["predictions"][0]["labels"] == []
    assert list(model.predict(pd.DataFrame({"text": texts}))["labels"]) == ["late|rude", ""]
    assert "Threshold" in (tags / "1/report.html").read_text()


def test_evaluate_takes_a_column_for_each_label(tags, tmp_path):
    table = complaints()
    pd.concat([table.text, table.label.str.get_dummies(";")], axis=1).to_csv(tmp_path / "t.csv")
    scores = json.loads(tiny.command("evaluate", tags, tmp_path / "t.csv", "--json"))
    assert scores["macro_f1"] > 0.95 and scores["items"] == len(table)
    assert scores["baselines"]["every_label"]["micro_f1"] == pytest.approx(2 / 3)


def test_sets_of_labels_are_scored_by_label_and_compared(tags):
    model, table = seqserve.load(tags), complaints()
    table.iloc[:30, 1] = table.iloc[-30:, 1].to_numpy()  # so that some answers are wrong
    scores, rows = model.evaluate(table), model.backtest(table)
    assert rows.correct.mean() == pytest.approx(scores["accuracy"]) != 1
    assert np.mean([each["f1"] for each in scores["by_class"]]) == pytest.approx(scores["macro_f1"])
    found = seqserve.compare(table, [model, model])
    assert (found.decided_by, found.models[1]["macro_f1"]) == ("macro_f1", scores["macro_f1"])
    assert list(found.differences[0].scores) == ["macro_f1", "micro_f1", "accuracy"]


def test_series_with_a_column_for_each_label(tmp_path):
    rng, steps, rows = np.random.default_rng(0), np.arange(48), []
    for hum, spike in [*product((0, 1), (0, 1))] * 20:
        values = rng.normal(0, 0.1, 48) + hum * np.sin(steps + rng.random() * 6)
        values[rng.integers(5, 43)] += 5 * spike
        rows.append({"hum": hum, "spike": spike} | {f"t{n}": v for n, v in enumerate(values)})
    table = pd.DataFrame(rows)
    model = seqserve.load(
        tiny.train("classifier", table, tmp_path / "m", "--multi-label", "--epochs", 6)
    )
    assert list(model.predict(table[:4])["labels"]) == ["", "spike", "hum", "hum|spike"]
    assert model.evaluate(table)["macro_f1"] > 0.95
    recording = table.iloc[[2, 3, 0], 2:].to_numpy().ravel()
    (answer,) = model.classify([recording], window=48, stride=48)["predictions"]
    runs = [(each["label"], each["start"], each["end"]) for each in answer["segments"]]
    assert runs == [("hum", 0, 96), ("spike", 48, 96)]
    assert set(answer["labels"]) == {"hum", "spike"}


def test_a_label_column_with_other_values_is_named(tmp_path):
    table = pd.DataFrame({"text": ["one", "two"], "a": [1, 0], "b": [2, 0]})
    with pytest.raises(InputError, match="'b' holds more than 0 and 1"):
        train_classifier(table, tmp_path, label="a,b", multi_label=True)
