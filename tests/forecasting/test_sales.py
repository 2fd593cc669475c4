"""Means, totals, the floor at zero, and the scores that planners use."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import seqserve
from seqserve import InputError
from tests.tiny import command


@pytest.fixture(scope="module", params=["chronos_bundle", "chronos2_bundle", "forecaster_bundle"])
def model(request):
    return seqserve.load(request.getfixturevalue(request.param))


@pytest.fixture(scope="module")
def blended(chronos_bundle):
    return seqserve.load(chronos_bundle)


def stores(rate=20.0, months=36):
    rng, dates = np.random.default_rng(0), pd.date_range("2020-01-01", periods=months, freq="MS")
    index = pd.MultiIndex.from_product([["n", "s"], ["tea", "jam", "oil"], dates])
    sales = pd.Series(rng.poisson(rate, len(index)), index, name="y")
    return sales.rename_axis(["store", "product", "ds"]).reset_index()


@pytest.mark.parametrize("horizon", [5, 30])
def test_every_forecaster_gives_a_mean_and_a_total_that_no_batch_changes(model, horizon):
    rng = np.random.default_rng(0)
    items = [rng.poisson(rate, steps) for rate, steps in ((30, 40), (0.3, 25), (5, 9))]
    options = {"horizon": horizon, "mean": True, "total": True}
    together = model.forecast(items, **options)["forecasts"]
    assert together == [model.forecast([item], **options)["forecasts"][0] for item in items]
    for answer, plain in zip(
        together, model.forecast(items, horizon=horizon)["forecasts"], strict=True
    ):
        assert {name: answer[name] for name in plain} == plain
        assert answer["total"]["mean"] == pytest.approx(sum(answer["mean"]))
        low, middle, high = answer["total"]["quantiles"].values()
        assert low <= middle == answer["total"]["point"] <= high


def test_a_total_has_the_form_of_the_values_and_columns_in_a_table(blended):
    item = {"values": {"a": [1, 2, 3], "b": [50, 60, 50]}}
    (answer,) = blended.forecast([item], horizon=2, total=True)["forecasts"]
    assert "mean" not in answer
    assert answer["total"]["mean"]["a"] < answer["total"]["quantiles"]["0.9"]["b"]
    table = blended.predict(stores(), id="store,product", horizon=3, mean=True, total=True)
    np.testing.assert_allclose(table.groupby("id")["mean"].transform("sum"), table["total_mean"])


@pytest.mark.parametrize("horizon", [8, 20])
def test_a_series_that_was_never_negative_stays_at_zero_or_above_unless_asked(blended, horizon):
    def lowest(values, **options):
        (answer,) = blended.forecast([values], horizon=horizon, mean=True, **options)["forecasts"]
        return min(answer["quantiles"]["0.1"] + answer["mean"])

    falling = np.linspace(50, 1, 30)
    assert lowest(falling) == 0
    assert lowest(falling, allow_negative=True) < -5
    assert lowest(falling - 2) < -5


def test_totals_add_up_over_the_levels_of_the_ids(chronos_bundle, tmp_path):
    stores().to_csv(file := tmp_path / "stores.csv", index=False)
    flags = ["--id", "store,product", "--horizon", 3, "--totals", "--total"]
    table = pd.read_csv(io.StringIO(command("predict", chronos_bundle, file, *flags)))
    rows = table.set_index(["id", "time"])[["mean", "q0.1", "q0.9"]]
    assert list(table["id"].unique()[-3:]) == ["n/total", "s/total", "total"]
    parts = rows.loc[["n/tea", "n/jam", "n/oil"]].groupby("time").sum()
    np.testing.assert_allclose(rows.loc["n/total"]["mean"], parts["mean"])
    both = rows.loc["n/total"] + rows.loc["s/total"]
    np.testing.assert_allclose(rows.loc["total"]["mean"], both["mean"])
    width, summed = (each["q0.9"] - each["q0.1"] for each in (rows.loc["n/total"], parts))
    assert (width / summed).between(0.4, 0.8).all()  # three independent series: 0.58


def test_totals_follow_the_dates_when_a_series_ends_early(blended):
    table = stores().drop(index=[34, 35]).query("store == 'n' or ds < '2022'")
    with pytest.warns(UserWarning, match="end earlier"), pytest.warns(match="It ends at"):
        found = blended.predict(table, id="store,product", horizon=3, totals=True)
    total = found[found["id"] == "total"].set_index("time")["mean"]
    sums = found[~found["id"].str.endswith("total")].groupby("time")["mean"].sum()
    late = found.loc[found["id"] == "n/tea", "mean"].iloc[-1]
    np.testing.assert_allclose(total, sums[-3:] + np.array([0, late, late]))
    assert "s/total" not in set(found["id"])


def test_the_point_of_a_total_of_rare_sales_is_its_own_median(blended):
    sold = np.random.default_rng(0).poisson(0.3, (200, 40))
    *parts, total = blended.forecast(sold, horizon=3, totals=True)["forecasts"]
    assert np.sum([each["point"] for each in parts]) < 30
    assert total["point"] == total["quantiles"]["0.5"] == pytest.approx(total["mean"], rel=0.05)


@pytest.mark.parametrize(
    "layout",
    [
        "a b c d Total=abcd",
        "total=abcd a b c d",
        "a b 合計=abcd c d",
        "a b c d Kokku=abcd",
        "a b Drinks=ab c d Food=cd Everything=abcd",
        "Drinks=ab a b Food=cd c d",
        "a b c d North_total=ac South_total=bd",
        "a b c d Grand_Total=abcde",
        "n/a n/b n/Σ=ab s/c s/d s/Σ=cd Σ/Σ=abcd",
        "n/x=a n/y=b s/x=c s/y=d both/x=ac both/y=bd",
        "a b Colgate_Total=c Total=d",
    ],
)
def test_rows_that_add_up_others_do_not_count_as_products(blended, layout):
    """A row is `id=parts`, or an id that ends with its one part. Each is rounded by itself."""
    sold = dict(zip("abcde", np.random.default_rng(0).normal(500, 40, (5, 20)), strict=True))
    rows = [
        (row.split("=")[0], row.split("=")[1] if "=" in row else row[-1]) for row in layout.split()
    ]
    items = [
        {"id": id.replace("_", " "), "values": sum(sold[part] for part in parts).round()}
        for id, parts in rows
    ]
    found = blended.forecast(items, horizon=1, totals=True)["forecasts"]
    (total,) = (each for each in found if each["id"] == "total")
    assert total["point"][0] == pytest.approx(2000, rel=0.1)


def test_a_total_names_the_series_that_it_leaves_out(blended):
    items = [[1, 5, 2], [4, 1, 9], [5, 6, 11], [None]]
    total = blended.forecast(items, horizon=1, totals=True, on_error="skip")["forecasts"][-1]
    assert [warning[-6:] for warning in total["warnings"]] == ["['4'].", "['3']."]


def test_a_period_that_has_begun_has_its_totals(blended):
    found = blended.predict(stores(months=30), horizon=6, per="Y", totals=True, id="store,product")
    means = found.set_index("id")["mean"]
    assert list(means.index[6:]) == ["n/total", "s/total", "total"]
    assert means["total"] == pytest.approx(means.iloc[:6].sum())


def test_what_cannot_be_added_up_is_refused(blended):
    with pytest.raises(InputError, match="other channels"):
        blended.forecast([[1, 2], [[1, 2], [3, 4]]], totals=True)
    with pytest.raises(InputError, match="name of a total"):
        blended.forecast([{"id": "total", "values": [1, 2]}], totals=True)


def test_the_verdict_on_rare_sales_does_not_flatter(chronos_bundle, tmp_path):
    table = stores(rate=0.35, months=80)
    table.to_csv(file := tmp_path / "parts.csv", index=False)
    flags = ["--id", "store,product", "--horizon", 6, "--split", "74,0,6", "--json"]
    scores = json.loads(command("evaluate", chronos_bundle, file, *flags))
    values = table["y"].to_numpy().reshape(6, 80)
    for name, first in (("mean", 0), ("recent_mean", 62)):
        excess = values[:, first:74].mean(1, keepdims=True) - values[:, 74:]
        assert scores["baselines"][name]["mse"] == pytest.approx(np.square(excess).mean())
        assert scores["baselines"][name]["bias"] == pytest.approx(
            excess.sum() / values[:, 74:].sum()
        )
    assert scores["baselines"]["zero"]["wape"] == pytest.approx(1)
    notes = " ".join(scores["notes"])
    assert "loses to the mean of the history: MSE" in notes
    assert "too low" in notes
    assert "no worse" not in notes


@pytest.mark.parametrize("weeks", [60, 90, 120])
def test_weekly_data_has_a_season_of_52_unless_it_clearly_shows_another(blended, weeks):
    rng = np.random.default_rng(0)
    dates = pd.date_range("2020-01-05", periods=weeks + 1, freq="W")
    for strength, season in ((0, 52), (0.7, 52), (5, 5)):
        values = rng.normal(size=weeks) + strength * np.sin(np.arange(weeks) * 2 * np.pi / 5)
        table = pd.DataFrame({"ds": dates, "y": [*values, 0]})
        assert blended.evaluate(table, horizon=1, split=f"{weeks},0,1")["season"] == season
