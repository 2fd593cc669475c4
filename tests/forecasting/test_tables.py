"""Forecasting tables in each layout, and as people save them."""

import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from seqserve import InputError
from seqserve.io import series
from seqserve.io.formats import delimited
from seqserve.io.options import Body, Reading
from seqserve.io.series import read_dataset, read_series

WIDE = "date,load,temp\n2024-01-30,1200.5,3\n2024-01-31,,4\n2024-02-01,1100,5\n"


def read(text, **flags):
    return read_dataset(Body(text.encode()), Reading(**flags))


def by_id(panel):
    series = np.split(panel.values[:, 0], panel.stops[:-1])
    return {panel.id(index): values.tolist() for index, values in enumerate(series)}


def assert_wide(dataset):
    np.testing.assert_array_equal(dataset.panel.values, [[1200.5, 3], [np.nan, 4], [1100, 5]])
    assert dataset.panel.times.labels(days=True) == ["2024-01-30", "2024-01-31", "2024-02-01"]


@pytest.mark.parametrize(
    "text",
    [
        WIDE,
        "\ufeff" + WIDE.replace("\n", "\r\n"),
        "Plant report\n\n" + WIDE + "\n,,\n",
        WIDE.replace(",", "\t"),
        WIDE.replace(",,", ",NA,").replace("1200.5", '"1,200.5"'),
        "date;load;temp\n30.01.2024;1.200,5;3\n31.01.2024;;4\n01.02.2024;1100;5\n",
        "date,load,temp\n2/1/2024,1100,5\n1/31/2024,,4\n1/30/2024,1200.5,3\n",
        "No,year,month,day,load,temp\n1,2024,1,30,1200.5,3\n2,2024,1,31,,4\n3,2024,2,1,1100,5\n",
    ],
)
def test_a_wide_table_reads_alike_however_it_was_saved(text):
    assert_wide(read(text))


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_excel_and_parquet(tmp_path, suffix):
    days = pd.date_range("2024-01-30", periods=3)
    frame = pd.DataFrame({"load": [1200.5, None, 1100], "temp": [3, 4, 5]}, days).rename_axis(
        "date"
    )
    (frame.to_excel if suffix == ".xlsx" else frame.to_parquet)(path := tmp_path / f"wide{suffix}")
    assert_wide(read_dataset(path, Reading()))


def test_a_long_table_names_its_roles(shops):
    dataset = read_dataset(shops.sample(frac=1, random_state=0), Reading(future=("promo",)))
    assert {id: len(values) for id, values in by_id(dataset.panel).items()} == {
        "north": 300,
        "south": 240,
        "=east": 200,
    }
    assert dataset.describe() == (
        "Read 3 series of 200 to 300 steps. "
        "Layout: time: 'ds'; id: 'unique_id'; targets: 'y'; past covariates: 'weather'; "
        "known in advance: 'promo'; frequency: 1D."
    )


def test_an_id_is_inferred_from_repeated_times():
    dataset = read("day,shop,sold\n2024-01-01,a,1\n2024-01-01,b,2\n2024-01-02,a,3\n2024-01-02,b,4")
    assert by_id(dataset.panel) == {
        "a": [1, 3],
        "b": [2, 4],
    }


def test_one_series_a_row():
    dataset = read("V1,V2,V3,V4,V5\nH1,1,2,3,4\nH2,5,6,,\n")
    assert by_id(dataset.panel) == {
        "H1": [1, 2, 3, 4],
        "H2": [5, 6],
    }


@pytest.mark.parametrize("name", ["sales", "no"])
def test_a_lone_column_that_counts_up_is_still_the_target(name):
    assert read(f"date,{name}\n2024-01-01,1\n2024-02-01,2\n2024-03-01,3").columns.targets == (name,)


def test_flags_settle_the_frequency_the_format_and_the_zone():
    assert len(read("t,y\n2024-01-01,1\n2024-01-03,2\n", frequency="D").panel.values) == 3
    days = read("t,y\n01/02/2024,1\n01/03/2024,2\n", date_format="%d/%m/%Y").panel.times
    assert days.labels(days=True) == ["2024-02-01", "2024-03-01"]
    hours = "t,y\n" + "".join(f"2022-10-30 0{hour}:00,1\n" for hour in (1, 2, 2, 3))
    assert str(read(hours, time_zone="Europe/Berlin").panel.frequency) == "1h"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WIDE + "2024-01-31,7,8\n", "2024-01-31 appears more than once"),
        (
            "date,sales\n2020-01-01,5\n2020-02-01,7\n2020-02-01,6",
            "2020-02-01 appears more than once",
        ),
        (WIDE + "Later,2300.5,12\n", "Row 5, column 'date' is 'Later'"),
        (WIDE.replace("1100", "11OO") + "2024-02-02,1,1\n", "Row 4, column 'load' holds '11OO'"),
        (WIDE + "2204-02-02,1,1\n", "between 2024-02-01 and 2204-02-02"),
        ("ordered,shipped,y\n2024-01-01,2024-01-02,1\n", "Choose one with --time"),
        ("date,note\n2024-01-01,fine\n", "No column holds numbers"),
        ("date,y\n", "no rows of data"),
        (
            "day,receipt,paid\n2024-03-01,r1,5\n2024-03-01,r2,6\n2024-03-02,r3,7\n2024-03-02,r4,8",
            "times in 'day' repeat, and every 'receipt' has one row",
        ),
        ("day,paid\n" + "2024-03-01,5\n2024-03-02,6\n" * 2, "2 rows repeat a time.*add them up"),
        ("id,t,y\nOslo,1,5\nOslo,2,6\noslo,3,7\noslo,4,7", "look like one series"),
    ],
)
def test_a_fault_is_named(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b,2024-01-02,lots", "Series 'b': Row 5, column 'y' holds 'lots'"),
        ("b,2024-02-31,4", "Series 'b': Row 5, column 'ds' is '2024-02-31'"),
        ("b,,4", "Series 'b': Row 5, column 'ds' has no time"),
        ("b,2024-01-01,4", "Series 'b': the time 2024-01-01 appears more than once"),
    ],
)
def test_a_bad_series_leaves_the_others(row, message):
    text = f"id,ds,y\na,2024-01-01,1\nb,2024-01-01,2\na,2024-01-02,3\n{row}\n"
    (piece,) = read_series(Body(text.encode()), Reading())
    assert [by_id(panel) for panel in piece.groups] == [{"a": [1, 3]}]
    assert list(piece.roster.errors) == [1]
    assert piece.roster.errors[1].startswith(message)


def test_an_id_of_two_columns_is_found_in_a_large_table():
    index = pd.MultiIndex.from_product([["x", "y"], range(60), range(200)])
    frame = index.to_frame(False, ["store", "item", "step"]).assign(y=np.arange(24_000.0))
    assert read_dataset(frame, Reading()).panel.roster.ids[59:61] == ["x/59", "y/0"]


def test_a_second_file_continues_each_series(tmp_path):
    history = Body(b"id,t,y,promo\na,1,5,0\na,3,6,1\nb,1,7,0\nb,2,8,0\n")
    (path := tmp_path / "next.csv").write_text("id,t,y,promo\nb,3,9,1\na,4,4,0\n")
    dataset = read_dataset(history, Reading(), test=path)
    assert dataset.panel.values[dataset.test_starts, 0].tolist() == [4, 9]
    path.write_text("id,t,promo\nb,3,1\n")
    (piece,) = read_series(history, Reading(future=("promo",), future_file=path))
    assert piece.groups[0].future["promo"].tolist() == [0, 0, 1]
    assert "has no such series" in piece.roster.errors[0]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 1000)
    monkeypatch.setattr(series, "PANEL_CELLS", 600)
    monkeypatch.setattr(series, "HELD_CELLS", 1200)


@pytest.mark.parametrize("order", [["id", "t"], ["t", "id"]])
@pytest.mark.parametrize("rising", [True, False])
def test_a_large_table_streams_the_newest_rows(small_pieces, tmp_path, order, rising):
    grid = [
        (f"s{series}", step, 1000 * series + step) for series in range(5) for step in range(600)
    ]
    frame = pd.DataFrame(grid, columns=["id", "t", "y"]).sort_values(order, ascending=rising)
    frame.to_csv(path := tmp_path / "long.csv", index=False)
    pieces = read_series(path, Reading(), keep=10)
    found = [each for piece in pieces for panel in piece.groups for each in by_id(panel).items()]
    assert [id for id, _ in found] == list(frame["id"].unique())
    for id, values in found:
        assert len(values) < 600
        assert [value - 1000 * int(id[1]) for value in values[-10:]] == list(range(590, 600))


@pytest.mark.parametrize(("cell", "value"), [("NA", np.nan), ('"$1,200"', 1200), (" 7 ", 7)])
def test_an_odd_cell_far_down_a_plain_file(small_pieces, cell, value):
    days = np.datetime64("2020-01-01") + np.arange(900)
    rows = [f"{day},{cell if step == 700 else step}\n" for step, day in enumerate(days)]
    panel = read("ds,y\n" + "".join(rows)).panel
    np.testing.assert_array_equal(panel.values[699:702, 0], [699, value, 701])
    np.testing.assert_array_equal(panel.times.instants, days)


@pytest.mark.parametrize("steps", [200, 10**6], ids=["many series", "one series"])
def test_streaming_needs_no_more_memory_for_a_longer_table(small_pieces, tmp_path, steps):
    def peak(rows):
        path = tmp_path / f"{rows}.csv"
        lines = (f"s{row // steps},{row % steps},{row % 7}\n" for row in range(rows))
        path.write_text("id,t,y\n" + "".join(lines))
        tracemalloc.start()
        arrow = max(
            pa.total_allocated_bytes()
            for _ in read_series(path, Reading(encoding="utf-8"), keep=10)
        )
        found = tracemalloc.get_traced_memory()[1] + arrow - pa.total_allocated_bytes()
        tracemalloc.stop()
        return found

    peak(2000)  # imports and caches
    assert peak(20_000) < 2 * peak(2000)
