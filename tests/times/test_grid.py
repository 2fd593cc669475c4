"""Frequencies, holes and the times that follow."""

import numpy as np
import pandas as pd
import pytest

from seqserve import InputError
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OFFICE = pd.offsets.BusinessHour(start=["08:00", "13:00"], end=["12:00", "17:00"])
SIX_DAYS = pd.offsets.CustomBusinessDay(weekmask="Sat Sun Mon Tue Wed Thu")
THREE_DAYS = pd.offsets.CustomBusinessDay(weekmask="Mon Wed Fri")
STEPS = ("s", "15min", "h", "6h", "D", "B", "W", "2W", "SMS", "SME", "MS", "ME", "BME", "QS", "QE")


def table_of(*indexes):
    parts = (pd.DataFrame({"id": f"s{n}", "ds": index}) for n, index in enumerate(indexes))
    return pd.concat(parts, ignore_index=True).assign(y=lambda table: np.sin(table.index))


def following(model, *indexes, horizon=3, **options):
    """The times that follow each series of a table."""
    found = model.predict(table_of(*indexes), horizon=horizon, id="id", **options)
    return [times.tolist() for _, times in found.groupby("id")["time"]]


def item_of(times):
    return {"values": np.sin(np.arange(len(times))), "timestamps": times}


def frequency_of(sales_model, times):
    """A model that was trained on months names any other frequency."""
    warnings = sales_model.forecast([item_of(times)], horizon=1)["forecasts"][0]["warnings"]
    return next(each for each in warnings if "The steps are" in each).split(", and")[0][14:]


@pytest.mark.parametrize("step", [*STEPS, "YE", "bh", "30D", OFFICE, SIX_DAYS, THREE_DAYS], ids=str)
def test_shuffled_series_with_holes_continue_as_pandas_does(model, step):
    rng = np.random.default_rng(len(str(step)))
    starts = pd.Timestamp("1950-01-01") + pd.to_timedelta(rng.integers(40_000, size=6), "D")
    whole = [pd.date_range(start, periods=rng.integers(60, 90), freq=step) for start in starts]
    given = [index[:-3] for index in whole]
    given[1], given[2] = given[1][::-1], given[2][rng.permutation(len(given[2]))]
    given[3] = given[3].delete(rng.integers(1, len(given[3]) - 1, 2))
    expected = [index[-3:].tolist() for index in whole]
    assert following(model, *given) == expected
    answers = model.forecast(map(item_of, given), horizon=3)["forecasts"]
    assert [pd.to_datetime(each["timestamps"]).tolist() for each in answers] == expected
    # The warning about its holes names a frequency, which can also be stated.
    holes = next(each for each in answers[3]["warnings"] if "no row" in each)
    assert holes.startswith(f"{len(whole[3]) - 3 - len(given[3])} step(s) of ")
    named = holes.split(" of ")[1].split(" have ")[0]
    assert following(model, *given, frequency=named) == expected


def test_values_stay_with_their_times(model):
    days = pd.date_range("2022-02-01", periods=9)
    whole = pd.DataFrame({"ds": days, "y": [3, 1, 4, None, 5, 9, None, 2, 6]})
    holed = whole.iloc[[8, 0, 1, 2, 5, 4, 7]]
    assert model.predict(holed)["point"].equals(model.predict(whole)["point"])


@pytest.mark.parametrize(
    ("step", "season"),
    [("h", 24), ("bh", 8), ("D", 7), ("B", 5), ("W", 52), ("SMS", 24), ("QE", 4)],
)
def test_a_frequency_suggests_its_season(model, step, season):
    table = table_of(pd.date_range("2022-02-01", periods=200, freq=step))
    table["y"] = np.random.default_rng(0).normal(size=200)  # which shows no season of its own
    assert model.evaluate(table, horizon=2) == model.evaluate(table, horizon=2, season=season)


def test_series_of_different_frequencies_in_one_table_each_keep_their_own(model):
    steps = ("D", "MS", "W", "h")
    indexes = [pd.date_range("2022-02-01", periods=40 - 9 * n, freq=s) for n, s in enumerate(steps)]
    found = following(model, *(index[:-3] for index in indexes))
    assert found == [index[-3:].tolist() for index in indexes]


def test_the_layout_names_each_frequency_of_a_table(chronos_bundle, tmp_path):
    indexes = (pd.date_range("2022-02-01", periods=9, freq=step) for step in ("MS", "D", "MS"))
    table_of(*indexes).to_csv(path := tmp_path / "a.csv", index=False)
    said = tiny.run("predict", chronos_bundle, path, "--horizon", 1).stderr
    assert "frequency: 1M, 1D" in " ".join(said.split())


def test_an_empty_column_of_closed_steps_closes_none(model):
    table = table_of(pd.date_range("2022-02-01", periods=9))
    assert model.predict(table.assign(shut=None), closed="shut").equals(model.predict(table))
    with pytest.raises(InputError, match="'shut' holds lists"):
        model.predict(table.assign(shut=[[0]] * 9), future="shut")


def test_paydays_that_move_off_weekends_are_twice_a_month(model):
    due = pd.date_range("2022-01-01", "2023-01-31", freq="SME")
    paid = pd.DatetimeIndex([pd.offsets.BDay().rollback(day) for day in due[:-2]])
    assert following(model, paid, horizon=2) == [due[-2:].tolist()]


def retail_ends(pattern, month, method, years=12):
    """The last days of the periods of years that end on a Saturday, as pandas has those."""
    year = pd.offsets.FY5253(weekday=5, startingMonth=month, variation=method)
    ends = pd.date_range("2010-01-01", periods=years, freq=year)
    weeks = pd.to_timedelta(7 * np.cumsum([0, *pattern * 4])[:-1], "D")
    return pd.DatetimeIndex([end + later for end in ends for later in weeks])


@pytest.mark.parametrize(
    "dates",
    [
        retail_ends([4, 5, 4], 1, "nearest"),
        retail_ends([4, 4, 5], 12, "nearest") + pd.Timedelta(days=1),
        retail_ends([5, 4, 4], 9, "last"),
        pd.Timestamp("2012-03-05") + pd.to_timedelta(np.cumsum([28, 35, 28] * 48), "D"),
        pd.date_range("2010-01-01", periods=144, freq="WOM-1FRI"),
    ],
    ids=["4-5-4", "4-4-5 starts", "5-4-4", "no 53rd week", "first Fridays"],
)
def test_months_of_four_and_five_weeks_go_on_with_their_calendar(model, sales_model, dates):
    given = dates[:110].delete([30, 100, 101])
    assert following(model, given, horizon=34) == [dates[110:].tolist()]
    assert following(model, dates[:14], frequency="4-4-5") == [dates[14:17].tolist()]
    assert frequency_of(sales_model, given) == "4-4-5"


@pytest.mark.parametrize(
    ("days", "name"), [((1, 11, 21), "TM"), ((10, 20, 31), "TME"), ((5, 15, 25), "TM 5,15,25")]
)
def test_thirds_of_months_go_on_with_their_days(model, sales_model, days, name):
    months = pd.date_range("2023-01-01", periods=16, freq="MS")
    dates = pd.DatetimeIndex([month + pd.DateOffset(day=day) for month in months for day in days])
    given = dates[:37].delete(7)
    for options in ({}, {"frequency": name}):
        assert following(model, given, horizon=11, **options) == [dates[37:].tolist()]
    assert frequency_of(sales_model, given) == name


def test_unix_times_follow_the_calendar_and_are_written_back_as_numbers(model):
    months = pd.date_range("2021-01-01", periods=9, freq="MS").as_unit("ms").asi8.tolist()
    assert following(model, months[:6]) == [months[6:]]
    hours = [1_600_000_000 + 3600 * step for step in range(6)]
    for frequency in (None, "3600step"):
        assert following(model, hours[:3], frequency=frequency) == [hours[3:]]


def test_a_repeat_or_a_misfit_refuses_only_its_own_series(model):
    days = pd.date_range("2022-02-07", periods=12)
    table = table_of(days[:5], days[[0, 1, 1]], days)
    with pytest.warns(UserWarning) as caught:
        found = model.predict(table, frequency="B", on_error="skip")
    assert set(found.dropna(subset="point")["id"]) == {"s0"}
    told = " ".join(str(each.message) for each in caught)
    assert "2022-02-08 appears more than once" in told
    assert "not whole steps of 1B" in told


def test_a_far_stray_time_is_never_filled_up_to(model):
    seconds = pd.date_range("2022-02-07", periods=12, freq="s").insert(0, pd.Timestamp("1970"))
    [answer] = model.forecast([item_of(seconds)], horizon=1)["forecasts"]
    assert answer["timestamps"] == ["2022-02-07T00:00:12"]
    for options in ({}, {"fill": 0}, {"aggregate": "sum", "frequency": "s"}):
        with pytest.raises(InputError, match="between 1970-01-01 and 2022-02-07"):
            following(model, seconds, **options)


def test_too_many_holes_are_refused_before_they_are_filled(model):
    table = table_of(*[np.arange(4) * 5000] * 500)
    with pytest.raises(InputError, match="too many to fill"):
        model.predict(table, route="anomalies", time="ds", frequency="1step", fill=0)


@pytest.mark.parametrize("text", ["1h", "15min", "1D", "7D", "1B", "3M", "0.25step"])
def test_a_frequency_is_named_as_it_is_stated(sales_model, text):
    step = {"3M": "QS"}.get(text, text)
    times = np.arange(30) / 4 if "step" in text else pd.date_range("2022", periods=30, freq=step)
    assert frequency_of(sales_model, times) == text
    assert following(sales_model, times, frequency=text) == following(sales_model, times)


@pytest.mark.parametrize(
    "text", [" ", "fortnight", "0D", "2SM", "1M Mon-Fri", "1h 17:00-09:00", "TM 1,2,3"]
)
def test_an_unknown_frequency_is_refused(model, text):
    with pytest.raises(InputError, match="is not known"):
        following(model, [1, 2, 3], frequency=text)
