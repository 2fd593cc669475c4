"""The timestamps of a forecast, through a real model."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

from seqserve import InputError
from tests import tiny


def forecast(model, timestamps, horizon, values=None):
    values = values or [float(step % 5) for step in range(len(timestamps))]
    item = {"values": values, "timestamps": timestamps}
    return model.forecast([item], horizon=horizon)["forecasts"][0]


@pytest.mark.parametrize(
    ("given_times", "following"),
    [
        (["2019-10-31", "2019-11-30", "2019-12-31"], ["2020-01-31", "2020-02-29", "2020-03-31"]),
        (["2004-12-01", "2005-01-01", "2005-02-01"], ["2005-03-01", "2005-04-01"]),
        (["1949-11", "1949-12"], ["1950-01-01"]),
        (["2023-06-30", "2023-09-30", "2023-12-31"], ["2024-03-31", "2024-06-30"]),
        (["2023Q3", "2023Q4"], ["2024-01-01"]),
        (["2021-12-31", "2022-12-31", "2023-12-31"], ["2024-12-31"]),
        (["2024-01-15", "2024-02-15", "2024-03-15"], ["2024-04-15"]),
        (["2024-02-12", "2024-02-19", "2024-02-26"], ["2024-03-04"]),
        (["2024-02-27", "2024-02-28"], ["2024-02-29", "2024-03-01"]),
        (["2024-01-01 23:30", "2024-01-01 23:45"], ["2024-01-02T00:00:00"]),
        (["2024-01-01T10:00+05:30", "2024-01-01T11:00+05:30"], ["2024-01-01T12:00:00+05:30"]),
        (["30/01/2024", "31/01/2024"], ["2024-02-01"]),
        ([2019, 2020, 2021], [2022, 2023]),
    ],
)
def test_the_next_times_follow_the_calendar(sales_model, given_times, following):
    assert forecast(sales_model, given_times, len(following))["timestamps"] == following


def test_a_repeated_hour_at_a_clock_change_is_regular(sales_model):
    hours = ["00:00+02:00", "01:00+02:00", "02:00+02:00", "02:00+01:00", "03:00+01:00"]
    answer = forecast(sales_model, [f"2022-10-30T{hour}" for hour in hours], 1)
    assert pd.Timestamp(answer["timestamps"][0]) == pd.Timestamp("2022-10-30T03:00Z")
    assert not [each for each in answer["warnings"] if "irregular" in each or "no row" in each]


def test_local_days_keep_their_hour_across_a_clock_change(sales_model):
    days = pd.date_range("2024-03-25 08:00", periods=6, freq="D", tz="Europe/Berlin")
    answer = sales_model.forecast([pd.Series(np.arange(6.0), days)], horizon=1)["forecasts"][0]
    assert answer["timestamps"] == ["2024-03-31T08:00:00+02:00"]


def test_trading_days_skip_weekends_and_tolerate_holidays(sales_model):
    days = pd.bdate_range("2017-12-18", "2018-01-19").strftime("%Y-%m-%d")
    days = [day for day in days if day not in ("2017-12-25", "2018-01-01", "2018-01-15")]
    assert forecast(sales_model, days, 2)["timestamps"] == ["2018-01-22", "2018-01-23"]


def test_newest_first_is_sorted(sales_model):
    days, values = ["2024-01-01", "2024-02-01", "2024-03-01"], [1.0, 5.0, 2.0]
    sorted_, reversed_ = (forecast(sales_model, days[::by], 2, values[::by]) for by in (1, -1))
    assert reversed_["point"] == sorted_["point"]
    assert reversed_["timestamps"] == ["2024-04-01", "2024-05-01"]
    assert "The steps were sorted by time." in reversed_["warnings"]


@pytest.mark.parametrize(
    "spell",
    [
        lambda days: days.strftime("%Y-%m-%d"),
        lambda days: days.strftime("%b %Y"),
        lambda days: days.to_period("M"),
        lambda days: days.date,
    ],
)
def test_an_item_is_ordered_by_an_index_of_dates_in_any_form(sales_model, spell):
    dated = pd.Series([2.0, 5.0, 1.0], pd.date_range("2024-01-01", periods=3, freq="MS")[::-1])
    found = sales_model.forecast([dated.set_axis(spell(dated.index))], horizon=2)
    assert found == sales_model.forecast([dated], horizon=2)
    assert found["forecasts"][0]["timestamps"] == ["2024-04-01", "2024-05-01"]


def test_an_item_is_ordered_by_a_column_of_date_strings(sales_model):
    table = pd.DataFrame({"date": ["2024-03-01", "2024-02-01", "2024-01-01"], "sales": [2, 5, 1]})
    dated = table.assign(date=pd.to_datetime(table["date"]))
    assert sales_model.forecast([table]) == sales_model.forecast([dated])


@pytest.mark.parametrize("index", [["c", "b", "a"], [("a", 2), ("a", 1), ("b", 1)], [9, 8, 7]])
def test_any_other_index_is_not_read(sales_model, index):
    values = [2.0, 5.0, 1.0]
    item = pd.Series(values, pd.Index(index))
    assert sales_model.forecast([item]) == sales_model.forecast([values])


def test_a_hole_counts_as_a_missing_value(sales_model):
    months = [f"2024-{month:02}-01" for month in range(1, 7)]
    values = [1.0, 2.0, None, 4.0, 3.0, 5.0]
    holed = forecast(sales_model, months[:2] + months[3:], 2, values[:2] + values[3:])
    assert holed["point"] == forecast(sales_model, months, 2, values)["point"]
    assert any("1 step(s) of 1M have no row" in each for each in holed["warnings"])


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["2024-01-01", "2024-02-01", "2024-02-01"], "2024-02-01 appears more than once"),
        (["2024-01-01", "soon", "2024-03-01"], r"timestamps\[1\] is 'soon'"),
        (["2024-01-01", None], r"timestamps\[1\] has no time"),
        (["2024-01-01T00:00Z", "2024-01-01T01:00"], "no offset"),
        (["01/02/2024", "01/03/2024"], "whether the day or the month comes first"),
        (["9999-10-01", "9999-11-01"], "past the year 9999"),
    ],
)
def test_a_bad_time_is_named(sales_model, times, message):
    with pytest.raises(InputError, match=message):
        forecast(sales_model, times, 6)


def predicted(model, path):
    """The times that `seqserve predict` writes for a file, by series."""
    output = path.with_name("forecast.csv")
    tiny.command("predict", model, path, "--horizon", 2, "--output", output)
    return pd.read_csv(output, dtype=str)["time"].tolist()


@pytest.mark.parametrize(
    ("header", "step", "spelling", "following"),
    [
        ("date", "SMS", "%Y-%m-%d", ["2022-09-01", "2022-09-15"]),
        ("date", "D", "%y-%m-%d", ["2021-11-21", "2021-11-22"]),
        ("week", "7D", "%G%V", ["2022-03-21", "2022-03-28"]),
        ("week", "7D", "%G-W%V", ["2022-03-21", "2022-03-28"]),
        ("year,week", "7D", "%G,%V", ["2022-03-21", "2022-03-28"]),
        ("month", "MS", "%Y.%m", ["2023-07-01", "2023-08-01"]),
        ("OrderDateKey", "D", "%Y%m%d", ["2021-11-21", "2021-11-22"]),
        ("year", "YS", "FY%y", ["2042", "2043"]),
        ("time", "bh", "%Y-%m-%d %H:%M", ["2021-11-03T13:00:00", "2021-11-03T14:00:00"]),
        ("time", "h", "%F %R CET", ["2021-11-01T20:00:00+01:00", "2021-11-01T21:00:00+01:00"]),
        ("date,hour", "h", "%Y-%m-%d,%H", ["2021-11-01T20:00:00", "2021-11-01T21:00:00"]),
    ],
)
def test_a_file_is_continued_on_its_own_calendar(
    forecaster_bundle, tmp_path, header, step, spelling, following
):
    times = pd.date_range("2021-11-01", periods=20, freq=step).strftime(spelling)
    rows = [f"{time},{50 + row % 7}" for row, time in enumerate(times)]
    (path := tmp_path / "sales.csv").write_text("\n".join([f"{header},sales", *rows]))
    assert predicted(forecaster_bundle, path) == following


def test_a_sheet_with_a_date_and_a_time_column_is_one_series(forecaster_bundle, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Date", "Time", "Sales"])
    for row, hour in enumerate(pd.date_range("2021-11-01 01:00", periods=72, freq="h")):
        early = hour - pd.Timedelta(milliseconds=2)  # as Excel's sums of 1/24 come out
        book.active.append([early.date(), early.time(), 50 + row % 24])
    book.save(path := tmp_path / "sales.xlsx")
    assert predicted(forecaster_bundle, path) == ["2021-11-04T01:00:00", "2021-11-04T02:00:00"]


def test_a_saved_period_index_gives_the_times(forecaster_bundle, tmp_path):
    quarters = pd.period_range("2020Q1", periods=9, freq="Q")
    pd.DataFrame({"sales": np.arange(9.0)}, quarters).to_parquet(path := tmp_path / "sales.parquet")
    assert predicted(forecaster_bundle, path) == ["2022-04-01", "2022-07-01"]


def test_each_series_of_a_file_keeps_its_own_frequency(forecaster_bundle, tmp_path):
    frames = [
        pd.DataFrame({"id": step, "date": pd.date_range("2021-11-01", periods=rows, freq=step)})
        for step, rows in (("D", 30), ("MS", 5))
    ]
    pd.concat(frames).assign(sales=np.arange(35)).to_csv(path := tmp_path / "two.csv", index=False)
    following = ["2021-12-01", "2021-12-02", "2022-04-01", "2022-05-01"]
    assert predicted(forecaster_bundle, path) == following
