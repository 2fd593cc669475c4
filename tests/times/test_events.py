"""Transactions that are added up to steps, and steps that are filled."""

import numpy as np
import pandas as pd
import pytest

import seqserve
from seqserve import InputError
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def receipts():
    """A shop that is open from 8 to 20, except on Sundays. Its file ends at noon."""
    rng = np.random.default_rng(0)
    seconds = rng.integers(136, size=4000) * 86_400 + rng.integers(8 * 3600, 20 * 3600, 4000)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.unique(seconds), "s")
    times = times[(times.day_of_week < 6) & (times < "2024-05-15 12:00")]
    rows = len(times)
    columns = {"receipt": [f"R{row}" for row in range(rows)], "time": times}
    columns |= {
        "customer_id": rng.integers(300, size=rows),
        "paid_by": rng.choice(["cash", "card"], rows),
    }
    return pd.DataFrame(columns | {"amount": rng.gamma(2, 10, rows).round(2)})


def steps_of(model, table, **options):
    found = model.predict(table, route="anomalies", **options)
    return found.set_index("time")["value"]


@pytest.mark.parametrize("how", ["sum", "mean", "count", "last"])
@pytest.mark.parametrize(
    ("frequency", "period"), [("D", "D"), ("W", "W"), ("W-SAT", "W-SAT"), ("M", "M")]
)
def test_rows_are_aggregated_as_pandas_does(model, receipts, how, frequency, period):
    expected = receipts.groupby(receipts["time"].dt.to_period(period))["amount"].agg(how)
    expected = expected.reindex(pd.period_range(expected.index[0], expected.index[-2]))
    expected = expected.fillna(0) if how in ("sum", "count") else expected.dropna()
    shuffled = receipts.sample(frac=1, random_state=0)
    with pytest.warns(UserWarning, match="is unfinished, so it was left out"):
        found = steps_of(model, shuffled, aggregate=how, frequency=frequency)
    assert found.index.tolist() == expected.index.to_timestamp().tolist()
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize(
    ("step", "frequency", "last", "following"),
    [
        ("h", "D", "2024-03-31 23:00", "2024-04-01"),
        ("h", "D", "2024-03-31 22:00", "2024-03-31"),
        ("D", "M", "2024-03-31", "2024-04-01"),
        ("D", "M", "2024-03-30", "2024-03-01"),
        ("B", "M", "2024-03-29", "2024-04-01"),
        ("D", "Q", "2024-03-31", "2024-04-01"),
        ("D", "TM", "2024-03-15", "2024-03-11"),
        ("10min", "h", "2024-03-31 08:50", "2024-03-31 09:00"),
    ],
)
def test_only_an_unfinished_last_period_is_left_out(model, step, frequency, last, following):
    table = pd.DataFrame({"ds": pd.date_range(end=last, periods=400, freq=step), "y": 1.0})
    found = model.predict(table, horizon=1, aggregate="sum", frequency=frequency)
    assert found["time"].tolist() == [pd.Timestamp(following)]


def test_local_days_are_summed_across_a_clock_change(model):
    hours = pd.date_range("2024-10-20", "2024-10-30 23:00", freq="h", tz="Europe/Berlin")
    table = pd.DataFrame({"ds": hours.tz_convert("UTC"), "y": 1.0})
    found = steps_of(model, table, aggregate="sum", frequency="D", time_zone="Europe/Berlin")
    assert found.tolist() == [24] * 7 + [25] + [24] * 3


def test_a_label_names_series_only_where_each_has_a_row_for_each_time(model, receipts):
    by_day = receipts.assign(time=receipts["time"].dt.normalize())
    options = {"aggregate": "sum", "frequency": "W", "horizon": 1}
    assert model.predict(by_day, **options)["channel"].tolist() == ["amount"]
    assert set(model.predict(by_day, id="paid_by", **options)["id"]) == {"cash", "card"}
    daily = by_day.groupby(["time", "paid_by"], as_index=False)["amount"].sum()
    assert set(model.predict(daily, **options)["id"]) == {"cash", "card"}


def test_events_with_no_number_are_counted(model, receipts):
    found = model.predict(
        receipts[["time", "paid_by"]], aggregate="count", frequency="D", horizon=1
    )
    assert found["channel"].tolist() == ["count"]


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table,
        lambda table: table[["time", "amount"]].set_axis(["ds", "y"], axis=1),
        lambda table: table[["time", "amount"]][::100],
        lambda table: table.assign(time=table["time"].dt.normalize()),
        lambda table: table[["time", "amount"]].assign(time=table["time"].dt.floor("min")),
    ],
)
def test_transactions_are_refused_with_the_flag_that_adds_them_up(model, receipts, change):
    with pytest.raises(InputError, match="--aggregate"):
        model.predict(change(receipts))


def test_irregular_readings_are_still_answered(model, receipts):
    hours = (receipts["time"] - receipts["time"][0]) / pd.Timedelta("1h")
    noise = np.random.default_rng(0).normal(size=len(hours))
    for name, values in (("total", 20 + 5 * np.sin(hours / 24) + noise), ("y", 20 + noise)):
        assert (
            len(model.predict(pd.DataFrame({"ds": receipts["time"], name: values}), horizon=2)) == 2
        )
    assert len(model.predict(receipts[["time", "amount"]], horizon=2, frequency="irregular")) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregate": "sum"}, "Add --frequency"),
        ({"aggregate": "sum", "frequency": "irregular"}, "cannot be aggregated to irregular"),
        ({"aggregate": "sum", "frequency": "2step"}, "its times are dates"),
        ({"aggregate": "median", "frequency": "D"}, "`aggregate` is 'median'"),
        ({"fill": 0}, "irregular. Name the steps to fill with --frequency"),
    ],
)
def test_options_that_cannot_be_met_are_named(model, receipts, options, message):
    with pytest.raises(InputError, match=message):
        model.predict(receipts[["time", "amount"]], **options)


@pytest.mark.parametrize("share", [0.6, 0.1])
def test_filled_steps_give_the_forecast_of_the_whole_table(model, share):
    rng = np.random.default_rng(0)
    sold = np.r_[1, rng.integers(1, 9, 698) * (rng.random(698) < share), 1].astype(float)
    sold[-3] = np.nan
    whole = pd.DataFrame({"date": pd.date_range("2022-01-01", periods=700), "sold": sold})
    assert model.predict(whole[sold != 0], fill=0).equals(model.predict(whole))
    assert model.evaluate(whole[sold != 0], fill=0) == model.evaluate(whole)
    with pytest.warns(UserWarning, match="--fill 0"):
        model.predict(whole[sold != 0])


def test_a_model_is_trained_and_scored_on_transactions(receipts, tmp_path):
    receipts.to_csv(path := tmp_path / "receipts.csv", index=False)
    flags = ["--aggregate", "sum", "--frequency", "D"]
    tiny.train("forecaster", receipts, tmp_path / "shop", "--horizon", 3, "--epochs", 1, *flags)
    tiny.command("predict", tmp_path / "shop", path, *flags[:2], "--output", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["time"][0] == "2024-05-15"
    early = receipts["time"] < "2024-05-12"
    rows = seqserve.load(tmp_path / "shop").backtest(
        receipts[early], test=receipts[~early], aggregate="sum"
    )
    assert rows["time"].tolist() == pd.date_range("2024-05-12", "2024-05-14").tolist()
