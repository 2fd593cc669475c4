"""A trained series classifier's answers."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from seqserve import InputError, load
from tests.tiny import command

SINE = np.sin(2 * np.pi * np.arange(64) / 16 + 0.3)


@pytest.fixture(scope="module")
def model(series_bundle):
    return load(series_bundle)


def answers(model, items, **options):
    return model.classify(items, **options)["predictions"]


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_an_answer_does_not_depend_on_its_batch(series_bundle, precision):
    model, item = load(series_bundle, precision=precision), SINE[:37] + np.sign(SINE[:37]) / 2
    (alone,) = answers(model, [item])
    beside = answers(model, [np.tile(SINE, 8), item, 1000 * SINE])[1]
    assert beside["label"] == alone["label"]
    assert beside["probabilities"] == pytest.approx(alone["probabilities"], abs=1e-6)


def test_every_form_of_an_item_gets_the_same_answer(channels_bundle):
    model, steps = load(channels_bundle), np.column_stack([SINE, 0.9 * SINE, 1.1 * SINE])
    table = pd.DataFrame(steps, columns=["x", "y", "z"])
    named = {"values": table[["z", "x", "y"]].to_dict("list")}
    first, *others = answers(model, [steps, steps.tolist(), table, named])
    assert first["label"] == "sine"
    assert others == [first] * 3
    with pytest.raises(InputError, match=r"sequences\[1\].*1 channel.*takes 3"):
        model.classify([steps, SINE])


@pytest.mark.parametrize(
    "item", [[0.0] * 96, [5000.0] * 96, [1.0], 1e9 + 10 * SINE, 1e-300 * SINE, 1e99 * SINE]
)
def test_odd_values_get_a_finite_answer(model, item):
    (answer,) = answers(model, [item], explain=True)
    assert sum(answer["probabilities"].values()) == pytest.approx(1)
    json.dumps(answer, allow_nan=False)


@pytest.mark.parametrize(
    ("item", "message"), [([None] * 9, "every value is missing"), ([1e308, -1e308, 1e308], "limit")]
)
def test_unusable_values_are_refused_by_item(model, item, message):
    with pytest.raises(InputError, match=rf"sequences\[1\].*{message}"):
        model.classify([SINE, item])


def test_gaps_and_cuts_are_reported(model):
    limit = model.bundle.manifest.contract["step_limit"]
    long = np.resize(SINE, limit + 1)
    items = [[1, None, 3] * 20, [1, 2, 3] * 20, long, long[:-1]]
    gap, line, cut, fits = answers(model, items, window=False)
    assert gap["warnings"].pop(0) == "20 missing value(s) were filled in."
    assert gap == line
    assert "Truncated" in cut["warnings"][0]
    assert cut["probabilities"] == fits["probabilities"]
    with pytest.raises(InputError, match="Cut it into shorter items"):
        model.classify([long], truncate=False)


def test_scores_do_not_depend_on_the_batch_size(model, series_bundle):
    table = pd.read_csv(series_bundle.with_suffix(".csv"))
    items = [each.value.tolist() for _, each in table.groupby("id")]
    together = answers(model, items)
    assert len(together) == 40
    assert together == [answers(model, [item])[0] for item in items]


def test_predict_labels_a_recording_window_by_window(series_bundle, tmp_path):
    np.save(path := tmp_path / "long.npy", np.concatenate([SINE, np.sign(SINE), SINE]))
    command(
        "predict",
        series_bundle,
        path,
        "--window",
        64,
        "--stride",
        64,
        "--output",
        tmp_path / "out.csv",
    )
    table = pd.read_csv(tmp_path / "out.csv")
    assert table["id"].tolist() == ["0-64", "64-128", "128-192"]
    assert table["label"].tolist() == ["sine", "square", "sine"]


def test_large_scores_are_printed_in_full_and_in_line(tmp_path):
    regressor = Path(__file__).parents[1] / "released/format-2/series-regressor"
    np.savez(file := tmp_path / "a.npz", X=[SINE[:48], -SINE[:48]], y=[1.755e14, 1.755e14 + 1e9])
    scores = json.loads(command("evaluate", regressor, file, "--json"))
    header, *rows = command("evaluate", regressor, file).splitlines()
    (row,) = (each for each in rows if each.startswith("mae"))
    columns = scores, *scores["baselines"].values()
    assert row.split() == ["mae", *(f"{each['mae']:,.0f}" for each in columns)]
    assert row.split()[1].startswith("175,500,") and len(header) == len(row)
