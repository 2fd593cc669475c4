"""`compare`: the same rows for every model, and intervals that mean what they say."""

import json
import shutil
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

import seqserve
from seqserve import InputError
from seqserve.model_export import train_classifier, train_forecaster, train_regressor
from tests import tiny

SMALL = {"encoder": {"width": 16, "heads": 2, "ff_width": 32, "layers": 1}}


def shops(count=24, months=72):
    rng = np.random.default_rng(0)
    tables = [tiny.sales(months).assign(shop=f"s{n}") for n in range(count)]
    table = pd.concat(tables, ignore_index=True)
    table["sales"] += rng.normal(0, 1, len(table))
    return table.assign(price=rng.random(len(table)))


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The first has seen 54 months. The second is a copy with no digests, which claims 60."""
    out = tmp_path_factory.mktemp("compare") / "shops"
    flags = {"target": "sales", "config": SMALL | {"model": {"refit": False}}, "epochs": 1}
    first = train_forecaster(shops(), out, horizon=6, context=24, split="42,12,18", **flags)
    manifest = first.manifest.model_dump(mode="json")
    manifest["contract"]["seen"] |= {"steps": 60, "split": None}
    del manifest["checksums"]["learned.bin"]
    (shutil.copytree(first.folder, out / "2") / "manifest.json").write_text(json.dumps(manifest))
    return out / "1", out / "2"


def test_forecasters_share_the_rows_that_none_trained_on(versions, chronos_bundle, tmp_path):
    shops().to_parquet(file := tmp_path / "shops.parquet")
    found = json.loads(tiny.command("compare", file, chronos_bundle, *versions, "--json"))
    assert [each["name"] for each in found["models"]] == ["bolt/1", "shops/1", "shops/2"]
    # Months 61 to 72 hold 7 origins for the trained horizon.
    assert {(each["count"], each["horizon"]) for each in found["models"]} == {(24 * 7, 6)}
    for path, entry in zip([chronos_bundle, *versions], found["models"], strict=True):
        alone = seqserve.load(path).evaluate(file, split="60,0,12", horizon=6, target="sales")
        assert (entry["mase"], entry["baselines"]) == (alone["mase"], alone["baselines"])
        assert entry["per_second"] > 0
    first = found["differences"][0]
    assert (first["model"], first["against"], first["verdict"]) == ("shops/1", "bolt/1", "better")
    assert (first["won"], first["lost"], found["resampled"]) == (1, 0, "24 series")
    change, (low, high) = first["scores"]["mase"].values()
    assert change == pytest.approx(found["models"][1]["mase"] - found["models"][0]["mase"])
    assert low < change < high < 0
    assert found["notes"] == [
        "The rows come after those that shops/1, shops/2 trained on.",
        "It cannot be told whether bolt/1 trained on these rows.",
    ]


def test_a_short_horizon_that_was_asked_for_is_not_blamed_on_the_rows(versions):
    found = seqserve.compare(shops(), versions, horizon=3)
    assert {(each["count"], each["horizon"]) for each in found.models} == {(24 * 10, 3)}
    assert found.notes == ["The rows come after those that shops/1, shops/2 trained on."]


def test_rows_that_a_model_trained_on_are_named(versions, forecaster_bundle):
    found = seqserve.compare(shops(), [forecaster_bundle, *versions], split="54,0,18")
    # One forecasts 12 steps from the sales alone, and the others 6 with the price.
    assert {(each["count"], each["horizon"]) for each in found.models} == {(24 * 13, 6)}
    assert "shops/2 trained on these rows, which flatters" in str(found)


def test_one_series_is_resampled_in_blocks(forecaster_bundle, chronos_bundle):
    found = seqserve.compare(tiny.sales(300), [forecaster_bundle, chronos_bundle])
    assert (found.models[0]["count"], found.resampled) == (120 - 11, "10 blocks of time")
    assert (found.beats(0, 1), found.beats(1, 0)) == (True, False)
    assert "bolt/1 loses to sales/1 in mase" in str(found)


def test_a_model_does_not_beat_itself(forecaster_bundle):
    found = seqserve.compare(tiny.sales(200), [forecaster_bundle] * 2)
    (difference,) = found.differences
    assert (difference.verdict, difference.won, difference.lost) == ("unclear", 0, 0)
    assert difference.scores["mase"] == {"difference": 0, "interval": [0, 0]}
    assert "may be too narrow" in found.notes[-1]


def noisy_levels(count, seed):
    rng = np.random.default_rng(seed)
    levels = rng.uniform(-2, 2, count)
    return levels[:, None] + rng.normal(0, 0.2, (count, 12)), levels


@pytest.mark.parametrize(
    ("train", "answers", "score"),
    [(train_classifier, np.sign, "accuracy"), (train_regressor, np.asarray, "rmse")],
)
def test_items_that_a_model_trained_on_are_left_out(train, answers, score, tmp_path):
    items, levels = noisy_levels(160, 0)
    right, out = answers(levels), tmp_path / "level"
    config = SMALL | {"model": {"filters": 32, "dilations": [1]}, "training": {"novelty": False}}
    train((items[:40], right[:40][::-1]), out, config=config, epochs=1)
    train((items[20:60], right[20:60]), out, config=config, epochs=4)
    found = seqserve.compare((items, right), [out / "1", out / "2"])
    assert found.notes == ["Left out 60 item(s) that level/1 or level/2 trained on."]
    alone = seqserve.load(out).evaluate((items[60:], right[60:]))
    assert (found.models[1]["count"], found.models[1][score]) == (100, alone[score])
    assert (found.decided_by, found.beats(1, 0)) == (score, True)
    change = found.models[1][score] - found.models[0][score]
    assert found.differences[0].scores[score]["difference"] == pytest.approx(change)
    json.dumps(asdict(found), allow_nan=False)


def test_the_training_file_itself_is_scored_with_a_note(text_bundle):
    found = seqserve.compare(tiny.reviews(), [text_bundle] * 2)
    assert found.models[0]["count"] == len(tiny.reviews())
    assert "flatters" in found.notes[0]


def test_models_that_cannot_be_compared_are_refused(forecaster_bundle, series_bundle):
    with pytest.raises(InputError, match=r"sales/1 is a forecaster.*waves/1 is a classifier"):
        seqserve.compare(tiny.sales(), [forecaster_bundle, series_bundle])
    with pytest.raises(InputError, match="two models or more"):
        seqserve.compare(tiny.sales(), [forecaster_bundle])
