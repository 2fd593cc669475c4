"""Histories that would mislead a forecaster: launches, codes, outliers, meters and future rows."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import seqserve
from seqserve.model_export import train_forecaster

STORED = Path(__file__).parents[1] / "released"
NEAR_300 = [301, 320, 318, 292, 296, 292]


@pytest.fixture(scope="module", params=["chronos_bundle", "chronos2_bundle", "forecaster_bundle"])
def model(request):
    return seqserve.load(request.getfixturevalue(request.param))


@pytest.fixture(scope="module")
def blended(chronos_bundle):
    return seqserve.load(chronos_bundle)


def forecast(model, *items, horizon=3):
    return model.forecast(list(items), horizon=horizon, mean=True)["forecasts"]


def noise(steps, level=1000):
    return np.random.default_rng(0).normal(level, level / 50, steps).round(1).tolist()


def monthly(values, name="y"):
    dates = pd.date_range("2020-01-01", periods=len(values), freq="MS")
    return pd.DataFrame({"ds": dates, name: values})


@pytest.mark.parametrize(
    ("zeros", "sold"),
    [
        ([0] * 24, NEAR_300),
        ([0] * 3, NEAR_300),
        ([0] * 10 + [1] + [0] * 13, NEAR_300),
        ([None, 0, 0, None, 0, 0], NEAR_300[:2]),
        ([0] * 20, [5, 40, 120]),
        ([0] * 18, [0.3, 0.4, 0.3]),
        ([0] * 18, [90, 80, 0, 85, 95, 0, 70, 90]),
    ],
)
def test_a_launched_product_is_forecast_as_without_its_zeros(model, zeros, sold):
    launched, plain, _ = forecast(model, zeros + sold, sold, noise(40))
    assert launched == plain


@pytest.mark.parametrize("name", ["format-1/chronos-bolt", "format-2/chronos-bolt"])
def test_a_stored_bundle_sees_a_launch_too(name):
    launched, plain = forecast(seqserve.load(STORED / name), [0] * 24 + NEAR_300, NEAR_300)
    assert launched == plain


def test_each_channel_and_each_backtest_window_has_its_own_launch(blended):
    (both,) = forecast(blended, {"values": {"old": noise(30), "new": [0] * 24 + NEAR_300}})
    assert both["point"]["new"] == pytest.approx(forecast(blended, NEAR_300)[0]["point"], rel=0.02)
    table = monthly([0] * 24 + NEAR_300 * 2)
    assert blended.evaluate(table, horizon=2, split="30,0,6")["mae"] < 30


def test_training_does_not_learn_the_zeros_before_a_launch(tmp_path):
    bundle = train_forecaster(monthly([0] * 40 + noise(30)), tmp_path / "m", horizon=3, epochs=1)
    assert not bundle.manifest.contract["sparse"]
    assert bundle.manifest.contract["mean"][0] == pytest.approx(1000, rel=0.02)


@pytest.mark.parametrize(
    "values",
    [
        [0] * 24 + [1, 2],
        [0] * 20 + [2, 0, 1, 0, 0, 1],
        [0] * 9 + [400, 0, 0, 0, 0, 0, 0, 250, 0, 0],
        ([0] * 12 + [20, 50, 80, 90, 80, 50, 20]) * 3,
    ],
)
def test_the_zeros_of_slow_sellers_and_of_nights_still_count(blended, values):
    whole, cut = forecast(blended, values, np.trim_zeros(values, "f"))
    assert whole["mean"] != cut["mean"]


@pytest.mark.parametrize("last", [180, 0, 9000])
def test_a_far_off_newest_value_waits_for_another(model, last):
    doubted, missing = forecast(model, [*noise(29), last], [*noise(29), None])
    assert doubted["point"] == missing["point"]
    assert f"The last value, {last}," in doubted["warnings"][-1]
    assert "last value" not in str(forecast(model, [*noise(28), last, last]))


def test_a_seasonal_peak_is_no_outlier_and_hides_none(blended):
    values = np.multiply(noise(38), np.where(np.arange(38) % 12 == 11, 2.5, 1))
    with warnings.catch_warnings(action="error"):
        for months in (24, 25, 36, 37):
            blended.predict(monthly(values[:months]), horizon=1)
    with pytest.warns(UserWarning, match="180 at 2022-12-01"):
        blended.predict(monthly([*values[:35], 180]), horizon=1)
    with pytest.warns(UserWarning, match="180 at 2023-02-01"):
        blended.predict(monthly([*values[:37], 180]), horizon=1)


@pytest.mark.parametrize("code", [-9999, -999.9, -99, 9999, 65535])
def test_a_code_for_no_value_is_missing(model, code):
    coded, missing = forecast(model, *([*noise(20, 15), gap, 15, gap] for gap in (code, None)))
    assert coded["point"] == missing["point"]
    assert f"{code} lies far" in coded["warnings"][0]


def test_such_a_number_among_its_like_is_a_value(blended):
    items = [*noise(20, 10_000), 9999], [*np.subtract(noise(20), 1090), -99], [9999] * 5
    assert "warnings" not in str(forecast(blended, *items))


@pytest.mark.parametrize("horizon", [3, 30])
def test_a_meter_does_not_fall(model, horizon):
    readings = np.random.default_rng(0).exponential(2, 60).cumsum() + 5000
    readings[-20:-12] = np.nan
    if model.task.spec.context < 44:
        readings = readings[:40]
    (answer,) = forecast(model, readings, horizon=horizon)
    assert min(answer["quantiles"]["0.1"] + answer["mean"]) >= readings[-1]


def test_a_percentage_stays_under_100(blended):
    rising = np.linspace(40, 98, 30)
    tables = monthly([f"{each:.1f}%" for each in rising]), monthly(rising, "uptime_pct")
    for table in tables:
        assert blended.predict(table, horizon=8)["q0.9"].max() == 100
    for table in (monthly(rising), monthly(rising + 10, "growth %")):
        assert blended.predict(table, horizon=8)["point"].max() > 100


def test_empty_last_cells_mark_a_target_or_a_stopped_column(chronos2_bundle):
    model = seqserve.load(chronos2_bundle)
    table = monthly([*noise(27), None, None, None], "sales").assign(price=np.arange(30) % 5, id="a")
    flagged = model.predict(table, target="sales", future="price", horizon=3)
    other = table[:20].assign(id="b")
    with pytest.warns(UserWarning, match=r"last 3 row\(s\) have \['price'\]"):
        found = model.predict(pd.concat([table, other]), horizon=3)
    pd.testing.assert_frame_equal(found[:3][["time", "point"]], flagged[["time", "point"]])
    assert found.point[3:].tolist() == model.predict(other, horizon=3).point.tolist()
    stopped = r"last 3 row\(s\) have no value in \['sales'\].*--target"
    with pytest.warns(UserWarning, match=stopped):
        assert len(model.predict(table.rename(columns={"price": "returns"}), horizon=3)) == 6
    with pytest.warns(UserWarning, match=stopped):
        assert len(model.predict(table, target=["sales", "price"], horizon=3)) == 6


def test_a_price_that_ends_before_its_forecast_drivers_is_the_target(chronos2_bundle):
    model = seqserve.load(chronos2_bundle)
    drivers = {"Grid load forecast": np.arange(30) % 5, "wind": np.arange(30) % 3}
    table = monthly([*noise(27), None, None, None], "Price").assign(**drivers)
    flagged = model.predict(table, target="Price", future=list(drivers), horizon=3)
    with pytest.warns(UserWarning, match="so the forecast starts with them"):
        found = model.predict(table, horizon=3)
    pd.testing.assert_frame_equal(found[["time", "point"]], flagged[["time", "point"]])
    with pytest.warns(UserWarning, match=r"no value in \['Price'\].*--target"):
        assert len(model.predict(table.assign(gas_price=np.arange(30) % 4), horizon=3)) == 12


def test_last_rows_with_no_target_are_the_future(chronos2_bundle):
    model = seqserve.load(chronos2_bundle)
    table = monthly([*noise(27), None, None, None]).assign(heat=np.arange(30) % 5, id="a")
    flagged = model.predict(table, target="y", future="heat", horizon=3)
    with pytest.warns(UserWarning, match=r"last 3 row\(s\) have \['heat'\]"):
        found = model.predict(pd.concat([table, table[:20].assign(id="b")]), target="y", horizon=3)
    pd.testing.assert_frame_equal(found[:3][flagged.columns], flagged)
    alone = model.predict(table[:20].assign(id="b"), target="y", horizon=3)
    assert found.point[3:].tolist() == alone.point.tolist()
