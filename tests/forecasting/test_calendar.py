"""Calendars, holidays, closed days, bounds, periods and components, around any forecaster."""

import json
import subprocess
import sys
import warnings

import holidays
import numpy as np
import pandas as pd
import pytest

import seqserve
from seqserve import InputError
from seqserve.model_export import train_forecaster
from tests.servers import serve

pytestmark = pytest.mark.filterwarnings("ignore:For ")


@pytest.fixture(scope="module")
def model(chronos_bundle):
    return seqserve.load(chronos_bundle)


def series(start, end, factor=lambda days: 1, freq="D", seed=0, id="a"):
    days = pd.date_range(start, end, freq=freq)
    noise = np.random.default_rng(seed).normal(1, 0.03, len(days))
    return pd.DataFrame({"unique_id": id, "ds": days, "y": 200 * noise * factor(days)})


def december(days):
    return np.where((days.month == 12) & (days.day <= 23), 2.5, 1)


def month_end(days):
    return np.where(days.is_month_end, 5, 1)


def rush(days):
    return np.where((days.month == 12) & (days.day == 23), 3, 1)


def black_friday(days):
    return np.where(
        (days.month == 11) & (days.day_of_week == 4) & (days.day // 23 > days.day // 30), 4, 1
    )


def around_easter(days):
    mondays = [
        d
        for d, name in holidays.CZ(years=range(2020, 2026), language="en_US").items()
        if "Easter M" in name
    ]
    before = np.isin(days + pd.Timedelta(days=4), pd.to_datetime(mondays))
    return np.where(np.isin(days, pd.to_datetime(mondays)), 0.4, np.where(before, 2, 1))


def item(table, **more):
    return {"values": table.y.tolist(), "timestamps": table.ds.astype(str).tolist(), **more}


@pytest.mark.parametrize(
    ("start", "end", "factor", "freq", "horizon"),
    [
        ("2021-10-01", "2024-11-30", december, "D", 28),
        ("2022-10-01", "2024-12-15", december, "D", 14),
        ("2024-01-01", "2025-01-28", month_end, "D", 5),
        (
            "2024-01-01",
            "2024-08-27",
            lambda d: 1 + 3 * (d.month != (d + pd.offsets.BDay()).month),
            "B",
            5,
        ),
        ("2024-01-01", "2024-09-30 12:00", month_end, "h", 24),
        ("2021-01-01", "2024-12-20", rush, "D", 5),
        ("2020-01-01", "2024-11-20", black_friday, "D", 12),
        (
            "2019-01-01",
            "2024-12-08",
            lambda d: 1 + 2 * ((d.month == 12) & (abs(d.day - 20) < 4)),
            "W",
            3,
        ),
    ],
)
def test_a_pattern_of_the_calendar_comes_at_its_full_size(model, start, end, factor, freq, horizon):
    found = model.predict(series(start, end, factor, freq), horizon=horizon)
    np.testing.assert_allclose(found.point, 200 * factor(pd.DatetimeIndex(found.time)), rtol=0.12)


def test_noise_and_single_events_get_no_effect(model):
    tables = [series("2021-01-01", "2024-06-30", seed=n, id=f"s{n}") for n in range(12)]
    for seed, table in enumerate(tables[:6]):
        table["y"] += np.random.default_rng(seed).normal(0, 3, len(table)).cumsum()
        table.loc[table.ds == "2023-07-04", "y"] = 2000
    found = model.predict(pd.concat(tables), horizon=14, explain=True, holidays="US")
    assert not found[["component_calendar", "component_holidays"]].any(axis=None)


def test_no_batch_changes_an_answer(model):
    tables = [
        series("2021-10-01", "2024-11-30", december),
        series("2024-01-01", "2024-11-27", month_end),
        series("2023-05-01", "2024-08-11"),
        series("2024-10-01", "2024-11-30"),
        series("2020-01-01", "2024-03-25", around_easter),
    ]
    items = [
        item(each, holidays=code)
        for each, code in zip(tables, ["DE", None, "US", "US", "CZ"], strict=True)
    ]
    alone = [model.forecast([each], horizon=9, explain=True)["forecasts"][0] for each in items]
    assert model.forecast(items, horizon=9, explain=True)["forecasts"] == alone


def test_each_series_has_the_holidays_of_its_country(model):
    tables = [series("2020-01-01", "2024-03-25", around_easter, id=id) for id in ("prague", "ohio")]
    table = pd.concat([tables[0].assign(country="cz"), tables[1].assign(country="US")])
    found = model.predict(table, horizon=8, holidays="country", explain=True)
    czech, other = (found[found.id == id] for id in ("prague", "ohio"))
    wanted = 200 * around_easter(pd.DatetimeIndex(czech.time))
    np.testing.assert_allclose(czech.point, wanted, rtol=0.1)
    np.testing.assert_allclose(czech.component_holidays, wanted - 200, atol=25)
    assert not other.component_holidays.any() and "country" not in found
    assert model.predict(tables[0], horizon=8, holidays="CZ").point.tolist() == czech.point.tolist()
    kept = model.predict(table.assign(size="big"), holidays="country", keep="size,Country")
    assert list(kept)[1:3] == ["size", "country"]
    with pytest.raises(InputError, match="ISO code"):
        model.forecast([item(tables[0], holidays="Atlantis")])
    assert "unused" in model.forecast([[1, 2, 3]], holidays="US")["forecasts"][0]["warnings"][0]


def test_without_the_kernels_a_forecast_warns_that_it_has_no_calendar(forecaster_bundle):
    script = (
        "import json, sys, seqserve; from seqserve.runtime import kernels;"
        "kernels.LIBRARY = 'absent.so';"
        "print(json.dumps(seqserve.load(sys.argv[1]).forecast(json.load(sys.stdin))))"
    )
    items = [item(series(start, "2025-01-28", month_end)) for start in ("2024-01", "2025-01")]
    command = [sys.executable, "-c", script, forecaster_bundle]
    reply = subprocess.check_output(command, input=json.dumps(items), text=True)
    long, short = json.loads(reply)["forecasts"]
    assert np.isfinite(long["point"]).all()
    assert "did not load" in str(long["warnings"]) and "did not load" not in str(short)


def test_a_backtest_learns_only_from_before_each_origin(model):
    table = series("2021-01-01", "2024-04-02", around_easter)
    rows = model.backtest(table, horizon=4, split=f"{len(table) - 8},0,8", stride=4, holidays="CZ")
    cuts = (model.predict(table[:-n], horizon=4, holidays="CZ").point for n in (8, 4))
    assert rows.point.tolist() == pd.concat(cuts).tolist() and rows.point.max() > 350


def test_a_trained_model_counts_the_rush_once_and_ignores_a_last_outlier(tmp_path):
    table = series(
        "2021-01-01", "2024-12-20", lambda d: rush(d) * np.where(d.day_of_year == 1, 0.5, 1)
    )
    train_forecaster(table, tmp_path / "m", horizon=7, holidays="CZ", epochs=1)
    trained = seqserve.load(tmp_path / "m")
    np.testing.assert_allclose(trained.predict(table).point, [200, 200, 600, *[200] * 4], rtol=0.08)
    spiked = table[table.ds <= "2024-10-10"].copy()
    spiked.loc[spiked.index[-1], "y"] *= 10
    np.testing.assert_allclose(trained.predict(spiked).point, 200, rtol=0.05)


@pytest.mark.parametrize("bundle", ["chronos_bundle", "forecaster_bundle"])
def test_closed_steps_teach_nothing_and_are_forecast_as_zero(bundle, request):
    model, table = (
        seqserve.load(request.getfixturevalue(bundle)),
        series("2024-01-01", "2024-02-14"),
    )
    name = model.task.spec.columns.targets[0] if model.task.spec.columns else "y"
    table["shut"] = np.isin(np.arange(45), [10, 37, 38, 39, 41]).astype(int)
    table["y"] = table.y.mask(table.shut == 1, 0).mask(table.index >= 40)
    found = model.predict(table.rename(columns={"y": name}), horizon=7, closed="shut", mean=True)
    past = table[:40]
    blank = item(past.assign(y=past.y.mask(past.shut == 1)))
    wanted = np.ravel(model.forecast([blank], horizon=7)["forecasts"][0]["point"])
    wanted[1] = 0
    assert found.point.tolist() == wanted.tolist() and str(found.time[0].date()) == "2024-02-10"
    assert not found.loc[1, ["q0.1", "q0.9", "mean"]].any()
    named = blank | {"values": {name: past.y.tolist(), "shut": past.shut.tolist()}}
    reply = model.forecast([named | {"future": {"shut": [0, 1]}}, named], horizon=7, closed="shut")
    assert reply["forecasts"][0]["point"] == {name: wanted.tolist()}
    assert min(reply["forecasts"][1]["point"][name]) > 0
    with pytest.raises(InputError, match="takes 1 for a closed step"):
        model.forecast([named | {"future": {"shut": [2]}}], closed="shut")


@pytest.mark.parametrize("words", [(0, 1), ("no", "yes"), (False, True)])
def test_an_aggregated_period_is_closed_only_if_all_its_rows_are(model, words):
    table = series("2024-01-01", "2024-04-07")  # 12 weeks, and two that are coming
    shut = (table.ds.dt.day_of_week == 6) | table.ds.dt.isocalendar().week.isin([5, 14])
    table = table.assign(y=table.y.mask(shut, 0), shut=np.take(words, shut.astype(int)))
    table.loc[84:, "y"], past = np.nan, table[:84]
    weekly = {"horizon": 2, "aggregate": "sum", "frequency": "W"}
    blank = past.drop(columns="shut").assign(y=past.y.mask(past.index // 7 == 4))
    wanted = model.predict(blank, **weekly).point.tolist()
    assert model.predict(table, closed="shut", **weekly).point.tolist() == [wanted[0], 0]
    named = item(past) | {"values": {"y": past.y.tolist(), "shut": (1 * shut[:84]).tolist()}}
    (answer,) = model.forecast([named], closed="shut", **weekly)["forecasts"]
    assert answer["point"] == {"y": wanted}
    monday = table[84:85].assign(y=0.0, shut=words[1])  # closed, in a week that has just begun
    begun = model.predict(pd.concat([past, monday]), closed="shut", **weekly)
    assert begun.point.tolist() == wanted


@pytest.mark.parametrize("fill", [0, 1, 150])
def test_fill_gives_no_value_to_the_closed_channel(model, fill):
    table = series("2024-01-01", "2024-03-01").drop([20, 33])
    table = table.assign(shut=1 * (table.ds.dt.day_of_week == 6))
    asked = {"horizon": 3, "closed": "shut", "fill": fill}
    values = {"y": table.y.tolist(), "shut": table.shut.tolist()}
    (answer,) = model.forecast([item(table) | {"values": values}], **asked)["forecasts"]
    assert answer["point"] == {"y": model.predict(table, **asked).point.tolist()}
    with pytest.raises(InputError, match="has no value"):
        model.forecast([item(table) | {"values": values | {"y": [None] * len(table)}}], **asked)


def test_bounds_hold_for_every_line(model):
    table = series("2024-01-01", "2024-03-01")
    found = model.predict(table, horizon=5, minimum=199, maximum=201, mean=True)
    lines = found[["point", "q0.1", "q0.9", "mean"]].to_numpy()
    assert (lines.min(), lines.max()) == (199, 201)
    with pytest.raises(InputError, match="above"):
        model.predict(table, minimum=2, maximum=1)


def test_sudden_zeros_and_early_ends_are_named(model):
    sold = series("2024-01-01", "2024-02-29").y.round().tolist()
    stopped, weekends = model.forecast([sold + [0] * 4, [9, 8, 9, 7, 9, 0, 0] * 9])["forecasts"]
    assert "The last 4 values are a sudden run of zeros" in stopped["warnings"][0]
    assert "warnings" not in weekends
    table = pd.concat(
        [series("2024-01-01", "2024-02-20"), series("2024-01-01", "2024-03-01", id="b")]
    )
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(UserWarning, match=r"'a'.*ends at 2024-02-20"),
    ):
        model.predict(table, horizon=2)


@pytest.mark.parametrize(
    ("per", "firsts"), [("M", ["03-01", "04-01"]), ("W", ["03-18", "03-25", "04-01"])]
)
def test_periods_are_whole_and_agree_with_the_days(model, per, firsts):
    table = series("2023-01-01", "2024-03-20", month_end)
    found = model.predict(table, horizon=14, per=per, mean=True, total=True, explain=True)
    assert found.time.dt.strftime("%m-%d").tolist() == firsts
    days = model.predict(table, horizon=41, mean=True).set_index("time")
    sums = pd.concat([table.set_index("ds").y, days["mean"]]).to_period(per).groupby(level=0).sum()
    wanted = sums[found.time.dt.to_period(per)].to_numpy()
    np.testing.assert_allclose(found["mean"], wanted, rtol=1e-6)
    np.testing.assert_allclose(found.point, wanted, rtol=0.02)
    np.testing.assert_allclose(found.total_mean, wanted.sum(), rtol=1e-6)
    np.testing.assert_allclose(found.filter(like="component_").sum(axis=1), found.point)
    widths = (days["q0.9"] - days["q0.1"]).to_period(per).groupby(level=0).sum()[: len(found)]
    assert ((found["q0.9"] - found["q0.1"]).between(1, widths.to_numpy())).all()
    with pytest.raises(InputError, match="needs dates"):
        model.forecast([[1, 2, 3]], per=per)


def test_the_level_of_an_undated_series_leaves_out_its_own_cycle(model):
    items = [np.resize([9.0, 9, 30, *[9] * more], 90).tolist() for more in (2, 6)]
    found = model.forecast(items, horizon=18, explain=True)["forecasts"]
    for each, cycle in zip(found, (5, 9), strict=True):
        means = np.convolve(each["point"], np.ones(cycle) / cycle, "valid")
        np.testing.assert_allclose(each["components"]["level"][cycle // 2 : -(cycle // 2)], means)


def test_components_add_up_and_show_a_promotion(shops, shops_bundle):
    model, table = seqserve.load(shops_bundle), shops[shops.unique_id == "north"].copy()
    table.loc[table.index[-7:], "y"] = np.nan
    table.loc[table.index[-7:], "promo"] = [0, 1, 0, 0, 0, 1, 0]
    found = model.predict(table, explain=True)
    assert found.point.tolist() == model.predict(table).point.tolist()
    np.testing.assert_allclose(found.filter(like="component_").sum(axis=1), found.point)
    np.testing.assert_allclose(found.component_promo, 30 * table.promo[-7:], atol=6)
    assert np.ptp(found.component_level) < 10 < np.ptp(found.component_season)
    assert len(model.plot(table, explain=True).axes) == 2
    assert len(model.plot(table, per="W").axes) == 1


def test_a_served_table_is_read_with_its_holidays_and_closed_steps(chronos_bundle, model):
    table = series("2021-01-01", "2024-03-31", around_easter).assign(shut=0, land="CZ")
    table.loc[table.index[-7:], "y"], table.loc[table.index[-1], "shut"] = np.nan, 1
    options = {"horizon": 7, "holidays": "land", "closed": "shut"}
    headers = {"content-type": "text/csv"}
    with serve(chronos_bundle) as server:
        body = table.to_csv(index=False)
        reply = server.client.post("/forecast", params=options, content=body, headers=headers)
    (answer,) = reply.json()["forecasts"]
    assert answer["point"] == pytest.approx(model.predict(table, **options).point.tolist())
