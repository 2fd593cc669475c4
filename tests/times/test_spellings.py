"""Times as people and programs write them, in the columns of a table."""

from datetime import date, datetime, time, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from seqserve import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def read(model):
    """The times of a table's rows in order, as the answers for each of its steps have them."""

    def read(columns, *, named=True, **flags):
        rows = len(next(iter(columns.values())))
        table = pa.table({**columns, "y": np.arange(rows) + 0.5})
        flags |= {"time": ",".join(columns)} if named else {}
        found = model.predict(table, route="anomalies", frequency="irregular", **flags)["time"]
        dated = pa.types.is_timestamp(found.type)
        return (found.cast(pa.timestamp("us")) if dated else found).to_pylist()

    return read


def read_item(model, cells):
    item = {"values": [1.0] * len(cells), "timestamps": cells}
    found = model.anomalies([item])["anomalies"][0]["timestamps"]
    if not isinstance(found[0], str):
        return found
    return np.array([pd.Timestamp(each).to_datetime64() for each in found], "M8[us]").tolist()


def moments(texts):
    return np.array(texts.split(), "M8[us]").tolist()


@pytest.mark.parametrize(
    ("name", "cells", "meant"),
    [
        ("t", ["2020-W53", "2021-W01"], "2020-12-28 2021-01-04"),
        ("t", ["2020W53", "2021W1"], "2020-12-28 2021-01-04"),
        ("t", ["2021-W01-7", "2021-W02-1"], "2021-01-10 2021-01-11"),
        ("t", ["Week 9, 2021", "Week 10, 2021"], "2021-03-01 2021-03-08"),
        ("t", ["KW 09/2021", "KW 10/2021"], "2021-03-01 2021-03-08"),
        ("t", ["2021-12", "2021-13"], "2021-03-22 2021-03-29"),
        ("week", ["2021-01", "2021-02"], "2021-01-04 2021-01-11"),
        ("YearWeek", [202101, 202102], "2021-01-04 2021-01-11"),
        ("week", [2021.09, 2021.1], "2021-03-01 2021-03-08"),
        ("period", [202152, 202201], "2021-12-27 2022-01-03"),
        ("period", [202112, 202201], "2021-12 2022-01"),
        ("period", [2021.09, 2021.1], "2021-09 2021-10"),
        ("period", ["2021,12", "2022,01"], "2021-12 2022-01"),
        ("month", ["2021.9", "2021.10"], "2021-09 2021-10"),
        ("month", [12.2019, 1.202], "2019-12 2020-01"),
        ("month", ["12.2019", "01.2020"], "2019-12 2020-01"),
        ("month", ["11/23", "12/23", "01/24"], "2023-11 2023-12 2024-01"),
        ("month", ["2021M12", "2022M01"], "2021-12 2022-01"),
        ("month", ["Sept. 2021", "Okt 2021"], "2021-09 2021-10"),
        ("month", ["2011-12", "2012-01"], "2011-12 2012-01"),
        ("quarter", [20214, 20221], "2021-10 2022-01"),
        ("t", [2021.4, 2022.1], "2021-10 2022-01"),
        ("t", ["4Q99", "1Q00"], "1999-10 2000-01"),
        ("t", ["Q4 FY23", "Q1 FY24"], "2023-10 2024-01"),
        ("t", ["2022-23 Q4", "2023-24 Q1"], "2022-10 2023-01"),
        ("t", ["2021 H2", "2022 H1"], "2021-07 2022-01"),
        ("t", [20210228, 20210301], "2021-02-28 2021-03-01"),
        ("t", [2021022823, 2021022824], "2021-02-28T23 2021-03-01"),
        ("t", ["20210228233000", "20210301000000"], "2021-02-28T23:30 2021-03-01"),
        ("t", ["20210228T2330", "20210301T0000"], "2021-02-28T23:30 2021-03-01"),
        ("date", [211230, 211231, 220101], "2021-12-30 2021-12-31 2022-01-01"),
        ("date", [200130, 200131, 200201], "2020-01-30 2020-01-31 2020-02-01"),
        ("date", [31122021, 1012022], "2021-12-31 2022-01-01"),
        ("month", [2112, 2201], "2021-12 2022-01"),
        ("month", [122021, 12022], "2021-12 2022-01"),
        ("month", ["21-Dec", "22-Jan"], "2021-12 2022-01"),
        ("week", [2152, 2201], "2021-12-27 2022-01-03"),
        ("t", ["21-Dec-30", "21-Dec-31", "22-Jan-01"], "2021-12-30 2021-12-31 2022-01-01"),
        ("date", [2020366, 2021001], "2020-12-31 2021-01-01"),
        ("Order Date", [44197, 44197.0416666], "2021-01-01 2021-01-01T01"),
        ("t", ["Dec-68", "Jan-69"], "1968-12 1969-01"),
        ("t", ["Jan-49", "Dec-60"], "1949-01 1960-12"),
        ("t", ["31/12/99", "01/01/00"], "1999-12-31 2000-01-01"),
        ("t", ["21-03-05", "21-03-06", "21-03-07"], "2021-03-05 2021-03-06 2021-03-07"),
        ("t", ["13-03-21", "14-03-21", "15-03-21"], "2021-03-13 2021-03-14 2021-03-15"),
        ("t", ["Monday, March 1st, 2021", "Tue, Mar 2, 2021"], "2021-03-01 2021-03-02"),
        ("t", ["2021-12-31 23:00", "2021-12-31 24:00"], "2021-12-31T23 2022-01-01"),
        ("t", ["3/31/2021 11 PM", "4/1/2021 12 AM"], "2021-03-31T23 2021-04-01"),
        ("t", ["31.03.2021 23:00 - 01.04.2021 00:00"], "2021-03-31T23"),
        ("t", ["2021-10-31 02:00 CEST", "2021-10-31 02:00 CET"], "2021-10-31T00 2021-10-31T01"),
        ("t", ["2021-11-07 1:00 AM CDT", "2021-11-07 1:00 AM CST"], "2021-11-07T06 2021-11-07T07"),
        ("t", ["2021-01-01 08:00 IST", "2021-01-01 09:00 IST"], "2021-01-01T08 2021-01-01T09"),
        ("t", ["2021-01-01 08:00 GMT+2"], "2021-01-01T06"),
        ("t", ["2021-01-01T08:00Z", "2021-01-01T10:00+01:00"], "2021-01-01T08 2021-01-01T09"),
        ("t", ["2021-01-01 23:00:00.001", "2021-01-01 23:59:59.998"], "2021-01-01T23 2021-01-02"),
        ("t", ["2021-01-01 00:00:00.001", "2021-01-01 00:00:00.002"], None),
    ],
)
def test_a_column_is_read_as_it_was_meant(read, name, cells, meant):
    meant = meant or " ".join(cell.replace(" ", "T") for cell in cells)
    assert read({name: cells}) == moments(meant)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["2006-07", "2007-08"], [2006, 2007]),
        (["1999/00", "2000/01"], [1999, 2000]),
        (["2019-2020", "2020-2021"], [2019, 2020]),
        (["99/00", "00/01"], [1999, 2000]),
        (["FY99", "FY00"], [1999, 2000]),
        (["FY 2022-23", "FY 2023-24"], [2022, 2023]),
        ([2019, 2020], [2019, 2020]),
        ([2019.25, 2019.5], [2019.25, 2019.5]),
        ([2019.1, 2019.2, 2019.3], [2019.1, 2019.2, 2019.3]),
        ([0, 500_000_000], [0, 500_000_000]),
        ([44197, 44198], [44197, 44198]),
    ],
)
def test_years_and_counts_are_numbers(read, cells, numbers):
    assert read({"t": cells}) == numbers


@pytest.mark.parametrize("unit", [1, 10**9])
def test_unix_times_are_dates(model, unit):
    table = pa.table({"t": [1609459200 * unit, 1612137600 * unit], "y": [1, 2]})
    assert model.predict(table, horizon=1)["time"].to_pylist() == [1614556800 * unit]  # 1 March


def test_thirteen_periods_are_fractions_of_a_year(read):
    assert read({"year": [2021, 2021, 2022], "period": [1, 13, 1]}) == [2021, 2021 + 12 / 13, 2022]


@pytest.mark.parametrize("periods", [[1, 2, 3, 4], ["am", "pm"] * 2, [3.52, 1.2] * 2])
def test_a_period_that_does_not_divide_the_year_is_no_time(model, periods):
    table = pa.table({"year": [2021, 2021, 2022, 2022], "period": periods, "y": [5.5, 3, 8, 1]})
    assert pa.types.is_integer(model.predict(table, horizon=1)["time"].type)


DAYS = [datetime(2021, 5, 3), datetime(2021, 5, 3)]


@pytest.mark.parametrize(
    ("columns", "meant"),
    [
        ({"Year": [2020, 2021], "Week No": [53, 1]}, "2020-12-28 2021-01-04"),
        ({"year": [2021, 2021], "month": [1, 1], "week": ["W1", "W2"]}, "2021-01-04 2021-01-11"),
        ({"FY": ["FY23", "FY24"], "Qtr": ["Q4", "Q1"]}, "2023-10 2024-01"),
        ({"FY": [2022, 2022, 2023], "Period": ["P1", "P12", "P1"]}, "2022-01 2022-12 2023-01"),
        ({"year": [2022, 2022, 2023], "period": [1, 4, 1]}, "2022-01 2022-10 2023-01"),
        ({"year": [2020, 2021], "Day of year": [366, 1]}, "2020-12-31 2021-01-01"),
        ({"year": [99, 0], "month": ["December", "Jan"]}, "1999-12 2000-01"),
        ({"year": [2021], "month": [2], "day": [28], "hour": [24]}, "2021-03-01"),
        ({"Date": DAYS, "Time": [time(23), time(23, 59, 59, 998000)]}, "2021-05-03T23 2021-05-04"),
        ({"Date": DAYS, "Time": [timedelta(0.5), timedelta(1)]}, "2021-05-03T12 2021-05-04"),
        ({"Date": DAYS, "Time": [0.25, 0.5]}, "2021-05-03T06 2021-05-03T12"),
        ({"Date": DAYS, "Time": [930, 1000]}, "2021-05-03T09:30 2021-05-03T10"),
        ({"Date": DAYS, "Time": ["23:00:00", "1900-01-01 00:00:00"]}, "2021-05-03T23 2021-05-04"),
        (
            {"Date": DAYS, "Time": [datetime(1899, 12, 30, 8), datetime(1899, 12, 30, 9)]},
            "2021-05-03T08 2021-05-03T09",
        ),
        (
            {"Date": ["2021-05-03 00:00:00"] * 2, "Time": ["8:00 AM", "9:00 AM"]},
            "2021-05-03T08 2021-05-03T09",
        ),
        ({"date": ["13/05/2021"] * 2, "hour": [23, 24]}, "2021-05-13T23 2021-05-14"),
        ({"date": DAYS, "hour": [8, 9], "minute": [30, 0]}, "2021-05-03T08:30 2021-05-03T09"),
        ({"date": ["2021-05-03"], "time": ["08:00:00+02:00"]}, "2021-05-03T06"),
        ({"DateKey": [20210503, 20210504, 20210505]}, "2021-05-03 2021-05-04 2021-05-05"),
        ({"event_date": [20210503, 20210611, 20210709]}, "2021-05-03 2021-06-11 2021-07-09"),
        ({"k": [20210503, 20210504, 20210505]}, "2021-05-03 2021-05-04 2021-05-05"),
        ({"fiscal_week": [202101, 202102, 202103]}, "2021-01-04 2021-01-11 2021-01-18"),
    ],
)
def test_time_columns_are_found_and_combined(read, columns, meant):
    assert read(columns) == read(columns, named=False) == moments(meant)


@pytest.mark.parametrize(
    "name", ["CALMONTH", "0CALMONTH", "period", "Period ID", "TIME_PERIOD", "YRMO", "Mois"]
)
@pytest.mark.parametrize("with_year", [False, True])
def test_months_in_six_digits_are_the_time(model, name, with_year):
    months = pd.date_range("2022-06-01", periods=14, freq="MS")
    table = pd.DataFrame({name: 100 * months.year + months.month, "sold": np.arange(14) % 5})
    found = model.predict(table.assign(year=months.year) if with_year else table, horizon=1)
    assert found.set_index("channel")["time"]["sold"] == pd.Timestamp("2023-08-01")
    assert name not in found["channel"].tolist()


@pytest.mark.parametrize(
    "name", ["Nth day", "week_index", "Day No.", "daynum", "Days since launch", "timeStep"]
)
@pytest.mark.parametrize("shops", [1, 2])
def test_a_counter_of_steps_is_the_time(model, name, shops):
    steps = [f"{step:04}" for step in range(28)]
    table = pd.DataFrame({"shop": np.repeat(["a", "b"][:shops], 28), name: steps * shops})
    found = model.predict(table.assign(users=table.index % 7 * 3), horizon=2)
    assert found["time"].tolist() == [28, 29] * shops
    assert set(found["channel"]) == {"users"}


def test_a_counter_beside_dates_is_no_target(model):
    table = pd.DataFrame({"date": pd.date_range("2024", periods=20), "Nth day": range(20)})
    assert set(model.predict(table.assign(users=table.index % 7))["channel"]) == {"users"}


@pytest.mark.parametrize(
    "columns",
    [
        {"DATE": "%F", "START TIME": "%H:00", "END TIME": "%H:59"},
        {"To": "%H:59", "From": "%H:00", "Day": "%d.%m.%Y"},
        {"interval_start": "%F %H:00", "interval_end": "%F %H:59"},
        {"Start Date": "%F", "Start Time": "%H:00", "End Date": "%F", "End Time": "%H:59"},
    ],
)
def test_a_step_with_a_start_and_an_end_is_at_its_start(model, columns):
    hours = pd.date_range("2025-01-01", periods=72, freq="h")
    table = pd.DataFrame({name: hours.strftime(spelling) for name, spelling in columns.items()})
    table["kWh"] = hours.hour / 10
    found = model.predict(table, horizon=2)
    assert found.equals(model.predict(table[["kWh"]].set_axis(hours), horizon=2))


@pytest.mark.parametrize(
    "columns",
    [
        {"revenue": [1609459200, 1609459300, 1609459400]},
        {"sales_to_date": [44197, 45730, 52001, 52950, 61000]},
        {"weekly_sales": [202101, 202102, 202103]},
        {"age": ["10-11", "12-13", "14-15"]},
        {"day_of_week": [1, 2, 3, 4, 5, 6, 7, 1, 2]},
        {"delivery days": [3, 1, 2, 5, 4, 2, 3]},
    ],
)
def test_amounts_are_not_taken_for_dates(model, columns):
    rows = len(next(iter(columns.values())))
    found = model.predict(pa.table({**columns, "y": np.arange(rows) / 3}), horizon=1)
    assert found["time"].to_pylist() == [1]


def test_the_finest_of_several_date_columns_is_the_time(read):
    days = [date(2021, 5, day) for day in range(3, 9)]
    assert [
        each.date() for each in read({"wk": ["2021-W18"] * 6, "sold": days}, named=False)
    ] == days
    with pytest.raises(InputError, match="all hold times"):
        read({"ordered": days, "shipped": days}, named=False)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"t": ["2021-01-01", "2021-01-01", "2021-02-30"]}, "Row 3, column 't' is '2021-02-30'"),
        ({"t": ["01/Jan/2024:00", "02/Jan/2024:00"]}, "Row 1.*known spelling.*--date-format"),
        ({"year": [2021, 2021], "period": ["M12", "M13"]}, "Row 2"),
        ({"t": ["2021-01-01", None]}, "Row 2, column 't' has no time"),
        ({"t": [1.0, float("nan")]}, "Row 2, column 't' has no time"),
        ({"t": ["2021-01-01 23:00", "2021-01-01 24:30"]}, "Row 2"),
        ({"t": ["2021-W52", "2021-W53"]}, "Row 2.*does not have in ISO 8601"),
        ({"week": [202152, 202153]}, "Row 2.*does not have in ISO 8601"),
        ({"year": [2021, 2021], "week": [0, 1]}, "Row 1.*does not have in ISO 8601"),
        ({"t": ["2021-01-01 08:00 CET", "2021-01-01 09:00 XYZ"]}, "offset of XYZ is not known"),
        ({"t": ["01/02/21", "01/03/21"]}, "--date-format"),
        ({"fiscal year": [2021, 2021], "month": ["Dec", "Jan"]}, "first month is not known"),
        ({"date": list(range(20210210, 20210230))}, "Row 20, column 'date' is 20210229"),
        ({"date": [1022021, 1032021]}, "--date-format"),
        ({"month": [1], "day": [2]}, "need a year"),
        ({"year": [2021, 2021], "month": [2, 2], "day": [28, 29]}, "Row 2.* is '2021 2 29'"),
    ],
)
def test_a_time_that_cannot_be_read_is_named(read, columns, message):
    with pytest.raises(InputError, match=message):
        read(columns)


@pytest.mark.parametrize(
    ("cells", "date_format", "meant"),
    [
        (["2020-W53", "2021-W01"], "%G-W%V", "2020-12-28 2021-01-04"),
        ([202101, 202102], "%Y%U", "2021-01-03 2021-01-10"),
        (["68/12/01", "69/01/01"], "%y/%m/%d", "1968-12 1969-01"),
        (["01/02/2021 24:00"], "%d/%m/%Y %H:%M", "2021-02-02"),
        (["01/07/2021 08:00 CEST"], "%d/%m/%Y %H:%M %Z", "2021-07-01T06"),
        (["01/07/2021 08:00 +0100"], "%d/%m/%Y %H:%M %z", "2021-07-01T07"),
    ],
)
def test_a_stated_format_wins(read, cells, date_format, meant):
    assert read({"t": cells}, date_format=date_format) == moments(meant)


@pytest.mark.parametrize("order", [1, -1])
def test_a_stated_zone_tells_the_repeated_hour_apart(read, order):
    index = pd.date_range("2021-10-29", periods=200, freq="30min", tz="Europe/Berlin")
    cells = index[::order].strftime("%Y-%m-%d %H:%M").tolist()
    instants = index.tz_convert(None).tolist()
    assert read({"t": cells}, time_zone="Europe/Berlin") == read({"t": index[::order]}) == instants
    with pytest.raises(InputError, match=r"Row 1.*which the clocks of Europe/Berlin skip"):
        read({"t": ["2021-03-28 02:30"]}, time_zone="Europe/Berlin")


@pytest.mark.parametrize("step", ["h", "15min"])
@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York", "Australia/Sydney"])
def test_a_whole_year_in_local_time_is_read_with_and_without_its_zone(model, zone, step):
    index = pd.date_range("2024-01-01", "2025-01-01", freq=step, tz=zone, inclusive="left")
    table = pd.DataFrame({"time": index.tz_localize(None), "load": index.hour + 50.0})
    skipped = pd.date_range("2024-01-01", "2024-12-31", freq=step).difference(table["time"])
    padded = pd.concat([table, pd.DataFrame({"time": skipped})])
    padded = padded.iloc[
        np.argsort(
            np.r_[table.index, [table["time"].searchsorted(skipped[0]) - 0.5] * len(skipped)],
            kind="stable",
        )
    ]
    exact = model.predict(table.assign(time=index), horizon=2)
    for given in (table, padded):
        assert model.predict(given, horizon=2, time_zone=zone).equals(exact)
        with pytest.warns(UserWarning, match="comes twice.*--time-zone"):
            found = model.predict(given, horizon=2)
        assert found["time"].tolist() == exact["time"].dt.tz_localize(None).tolist()


def test_an_hour_that_no_clock_change_repeats_is_refused(model):
    hours = pd.date_range("2024-10-25", periods=90, freq="h")
    with pytest.raises(InputError, match=r"more than once.*--aggregate.*--id.*--time-zone"):
        model.predict(pd.DataFrame({"time": hours.insert(26, hours[26]), "y": 1.0}))


def test_one_bad_date_among_thousands_is_named(model, read):
    cells = [*pd.date_range("2010-01-01", periods=3000).strftime("%F 08:00"), "2021-02-31 08:00"]
    with pytest.raises(InputError, match="Row 3001"):
        read({"t": cells})
    with pytest.raises(InputError, match=r"timestamps\[3000]"):
        read_item(model, cells)


@pytest.mark.parametrize(
    "alias", ["M", "Q", "Q-MAR", "Y", "Y-JUN", "W", "W-WED", "D", "h", "15min"]
)
def test_periods_are_their_starts(model, read, alias):
    periods = pd.period_range("1969-11-05", periods=20, freq=alias)
    starts = periods.to_timestamp().tolist()
    assert read({"t": periods.array}) == starts
    assert read_item(model, periods) == starts


@pytest.mark.parametrize(
    ("names", "following"),
    [(["Sep-99", "Oct-99", "Nov-99"], datetime(1999, 12, 1)), (["V1", "V2", "V3"], 1)],
)
def test_a_header_holds_times_or_only_counts_steps(model, names, following):
    table = pa.table({"shop": ["a"], **{name: [1.5] for name in names}})
    assert model.predict(table, horizon=1)["time"].to_pylist() == [following]


def test_a_bad_time_in_a_header_is_named(model):
    table = pa.table({"shop": ["a"], **{f"2024-02-{day}": [1.5] for day in (27, 28, 29)}})
    with pytest.raises(InputError, match=r"The name of column '2024-02-27'.*does not fit"):
        model.predict(table, date_format="%d/%m/%Y")


FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m/%d/%y", "%d/%m/%y"),
    *("%y-%m-%d", "%y/%m/%d", "%d-%b-%y", "%B %d, %Y", "%a %d %b %Y", "%Y%m%d", "%G-W%V-%u"),
)
CLOCKS = ("", " %H:%M", " %I:%M:%S %p", "T%H:%M:%S")


@pytest.mark.parametrize("seed", range(4))
def test_any_run_of_days_is_read_back_from_any_spelling(model, read, seed):
    rng = np.random.default_rng(seed)
    for layout in FORMATS:
        start = datetime(1950, 1, 1) + timedelta(hours=int(rng.integers(88 * 8760)))
        clock, step = rng.choice(CLOCKS), rng.choice(["D", "B", "W"])
        index = pd.date_range(start, periods=rng.integers(35, 400), freq=step, normalize=not clock)
        cells = index[:: rng.choice([1, -1])].strftime(layout + clock).tolist()
        assert read({"t": cells}) == index.tolist(), cells[:3]
        assert read_item(model, cells) == index.tolist()


def test_damaged_cells_give_an_error_or_the_same_times_in_a_table_and_an_item(model, read):
    rng = np.random.default_rng(0)
    samples = ["2021-03-04", "2021-03-04T05:06:07+01:00", "2021-03", "2021-W05", "4 Mar 21 5:06 PM"]
    for _ in range(500):
        cell = list(rng.choice(samples))
        for place in rng.integers(len(cell), size=2):
            cell[place] = rng.choice(list("0001239-:. TZ\n²٣"))
        text, results = "".join(cell), []
        # A space after a cell keeps it from the parser for plain ISO 8601.
        for parse, cells in (
            (lambda cells: read({"t": cells}), [text]),
            (lambda cells: read_item(model, cells), [text]),
            (lambda cells: read_item(model, cells), [f"{text} "]),
        ):
            try:
                results.append(parse(cells))
            except InputError:
                results.append(None)
        assert results[0] == results[1] == results[2], text
