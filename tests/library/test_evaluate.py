"""`evaluate` in detail. Its scores are worked out again from the rows that it writes."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

import seqserve
from seqserve import InputError
from tests import tiny


@pytest.fixture(scope="module")
def shops():
    north, south = tiny.sales(60), tiny.sales(90)
    south.loc[85, "sales"] = np.nan
    return pd.concat(
        [north.assign(shop="north"), south.assign(shop="south", sales=south.sales * 3)]
    )


def test_each_series_and_step_has_the_scores_of_its_rows(forecaster_bundle, shops, tmp_path):
    shops.to_csv(file := tmp_path / "shops.csv", index=False)
    flags = ["--horizon", 3, "--output", output := tmp_path / "rows.csv"]
    scores = json.loads(tiny.command("evaluate", forecaster_bundle, file, *flags, "--json"))
    assert scores == seqserve.load(forecaster_bundle).evaluate(shops, horizon=3)
    rows = pd.read_csv(output)
    rows["error"] = (rows.point - rows.actual).abs()
    assert scores["mae"] == pytest.approx(rows.error.mean())
    for key, column in (("by_series", "id"), ("by_step", "step")):
        found, groups = pd.DataFrame(scores[key]).set_index(column), rows.groupby(column)
        assert found.mae.to_dict() == pytest.approx(groups.error.mean().to_dict())
        wape = groups.error.sum() / groups.actual.sum()
        assert found.wape.to_dict() == pytest.approx(wape.to_dict())
    assert rows.loc[0, ["cutoff", "time"]].tolist() == ["2014-03-01", "2014-04-01"]
    printed = tiny.command("evaluate", forecaster_bundle, file, "--horizon", 3)
    assert "By series:" in printed and "By step of the horizon:" in printed


def test_a_backtests_rows_are_the_forecasts_from_their_cutoffs(forecaster_bundle, shops):
    model = seqserve.load(forecaster_bundle)
    rows = model.backtest(pl.from_pandas(shops), horizon=3).to_pandas()
    joined = rows.merge(shops, left_on=["id", "time"], right_on=["shop", "date"])
    assert joined.actual.tolist() == joined.sales.tolist() == rows.actual.tolist()
    history = shops[(shops.shop == "north") & (shops.date <= rows.cutoff[0])].tail(48)
    assert rows.point[:3].tolist() == model.predict(history, horizon=3).point.tolist()


def test_each_class_has_its_scores_and_its_row_of_the_matrix(text_bundle):
    table, model = tiny.reviews(), seqserve.load(text_bundle)
    table.loc[:9, "label"], table.loc[170:, "label"] = "complaint", "spam"
    scores, rows = model.evaluate(table), model.backtest(table)
    labels = scores["confusion"]["labels"]
    assert labels == ["complaint", "praise", "spam"]
    assert (rows.actual.tolist(), rows.text.tolist()) == (list(table.label), list(table.text))
    assert scores["confusion"]["matrix"] == confusion_matrix(rows.actual, rows.label).tolist()
    expected = precision_recall_fscore_support(rows.actual, rows.label, zero_division=0)
    found = pd.DataFrame(scores["by_class"])[["precision", "recall", "f1", "items"]]
    np.testing.assert_allclose(found.T, expected)


def test_output_never_replaces_the_input(forecaster_bundle, tmp_path):
    tiny.sales().to_csv(file := tmp_path / "sales.csv", index=False)
    with pytest.raises(InputError, match="would replace the input"):
        tiny.command("evaluate", forecaster_bundle, file, "--output", file)


def test_any_stretch_of_the_training_table_is_recognised(forecaster_bundle):
    model = seqserve.load(forecaster_bundle)
    assert model.evaluate(tiny.sales(210)[150:])["windows"] == 30 - 12 + 1
    assert "flatter" not in str(model.evaluate(tiny.sales(192)[20:])["notes"])
    assert "flatter" in str(model.evaluate(tiny.sales(185)[20:])["notes"])
    later = tiny.sales().assign(date=lambda table: table.date + pd.DateOffset(years=30))
    assert "flatter" not in str(model.evaluate(later)["notes"])
