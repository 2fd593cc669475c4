"""Forecasting tables in each layout, and as people save them."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import seqserve
from seqserve import InputError
from tests.tiny import command, run

WIDE = "date,load,temp\n2024-01-30,1200.5,3\n2024-01-31,,4\n2024-02-01,1100,5\n"


@pytest.fixture(scope="module")
def model(chronos2_bundle):
    return seqserve.load(chronos2_bundle)


@pytest.fixture
def save(tmp_path):
    def save(text, name="table.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


@pytest.fixture
def read(chronos2_bundle):
    """Reads a file. `seqserve anomalies` gives back each step's id, channel, time and value."""
    return lambda *arguments: pd.read_csv(
        io.StringIO(command("anomalies", chronos2_bundle, *arguments))
    )


def by_id(steps):
    return steps.groupby("id").value.agg(list).to_dict()


def assert_wide(steps):
    values = steps.pivot(index="time", columns="channel", values="value")
    np.testing.assert_array_equal(values, [[1200.5, 3], [np.nan, 4], [1100, 5]])
    assert list(steps.time.unique()) == ["2024-01-30", "2024-01-31", "2024-02-01"]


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
def test_a_wide_table_reads_alike_however_it_was_saved(read, save, text):
    assert_wide(read(save(text)))


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_excel_and_parquet(read, tmp_path, suffix):
    days = pd.date_range("2024-01-30", periods=3)
    frame = pd.DataFrame({"load": [1200.5, None, 1100], "temp": [3, 4, 5]}, days).rename_axis(
        "date"
    )
    (frame.to_excel if suffix == ".xlsx" else frame.to_parquet)(path := tmp_path / f"wide{suffix}")
    assert_wide(read(path))


def test_a_long_table_names_its_roles(chronos2_bundle, read, tmp_path, shops):
    shops.sample(frac=1, random_state=0).to_parquet(file := tmp_path / "shops.parquet")
    assert read(file).groupby("id").size().to_dict() == {"north": 300, "south": 240, "'=east": 200}
    printed = run("evaluate", chronos2_bundle, file, "--future", "promo", "--horizon", 8).stderr
    assert (
        "Read 3 series of 200 to 300 steps. "
        "Layout: time: 'ds'; id: 'unique_id'; targets: 'y'; past covariates: 'weather'; "
        "known in advance: 'promo'; frequency: 1D."
    ) in " ".join(printed.split())


def test_an_id_is_inferred_from_repeated_times(read, save):
    text = "day,shop,sold\n2024-01-01,a,1\n2024-01-01,b,2\n2024-01-02,a,3\n2024-01-02,b,4"
    assert by_id(read(save(text))) == {"a": [1, 3], "b": [2, 4]}


def test_one_series_a_row(read, save):
    text = "V1,V2,V3,V4,V5\nH1,1,2,3,4\nH2,5,6,,\n"
    assert by_id(read(save(text))) == {"H1": [1, 2, 3, 4], "H2": [5, 6]}


@pytest.mark.parametrize("name", ["sales", "no"])
def test_a_lone_column_that_counts_up_is_still_the_target(read, save, name):
    text = f"date,{name}\n2024-01-01,1\n2024-02-01,2\n2024-03-01,3"
    assert set(read(save(text)).channel) == {name}


def test_flags_settle_the_frequency_the_format_and_the_zone(model, read, save):
    table = pd.DataFrame({"t": ["2024-01-01", "2024-01-03"], "y": [1, 2]})
    with pytest.warns(UserWarning, match=r"1 step\(s\) of 1D have no row"):
        assert str(model.predict(table, horizon=1, frequency="D").time[0].date()) == "2024-01-04"
    days = read(save("t,y\n01/02/2024,1\n01/03/2024,2\n"), "--date-format", "%d/%m/%Y").time
    assert days.tolist() == ["2024-02-01", "2024-03-01"]
    hours = "t,y\n" + "".join(f"2022-10-30 0{hour}:00,1\n" for hour in (1, 2, 2, 3))
    times = pd.to_datetime(read(save(hours), "--time-zone", "Europe/Berlin").time, utc=True)
    assert times.tolist() == list(pd.date_range("2022-10-29 23:00Z", periods=4, freq="h"))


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
def test_a_fault_is_named(model, save, text, message):
    with pytest.raises(InputError, match=message):
        model.evaluate(save(text), horizon=1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b,2024-01-02,lots", "Series 'b': Row 5, column 'y' holds 'lots'"),
        ("b,2024-02-31,4", "Series 'b': Row 5, column 'ds' is '2024-02-31'"),
        ("b,,4", "Series 'b': Row 5, column 'ds' has no time"),
        ("b,2024-01-01,4", "Series 'b': the time 2024-01-01 appears more than once"),
    ],
)
def test_a_bad_series_leaves_the_others(chronos2_bundle, model, save, row, message):
    file = save(f"id,ds,y\na,2024-01-01,1\nb,2024-01-01,2\na,2024-01-02,3\n{row}\n")
    good, bad = predict_items(chronos2_bundle, file)
    assert good["id"] == "a"
    assert good["point"] == model.forecast([[1, 3]], horizon=1)["forecasts"][0]["point"]
    assert bad["error"].startswith(message)


def predict_items(bundle, file, *flags):
    out = file.with_suffix(".json")
    command("predict", bundle, file, "--horizon", 1, "--on-error", "skip", "--output", out, *flags)
    return json.loads(out.read_text())["forecasts"]


def test_an_id_of_two_columns_is_found_in_a_large_table(model):
    index = pd.MultiIndex.from_product([["x", "y"], range(60), range(200)])
    frame = index.to_frame(False, ["store", "item", "step"]).assign(y=np.arange(24_000.0))
    with pytest.warns(UserWarning, match="Only the newest"):
        assert model.predict(frame, horizon=1).id[59:61].tolist() == ["x/59", "y/0"]


def test_a_second_file_continues_each_series(chronos2_bundle, model, save):
    history = save("id,t,y,promo\na,1,5,0\na,3,6,1\nb,1,7,0\nb,2,8,0\n")
    test = save("id,t,y,promo\nb,3,9,1\na,4,4,0\n", "next.csv")
    assert model.backtest(history, test=test).actual.tolist() == [4, 9]
    future = save("id,t,promo\nb,3,1\n", "next.csv")
    bad, good = predict_items(
        chronos2_bundle, history, "--future", "promo", "--future-file", future
    )
    assert "has no such series" in bad["error"]
    item = {"values": {"y": [7, 8], "promo": [0, 0]}, "future": {"promo": [1]}}
    assert good["point"] == model.forecast([item], horizon=1)["forecasts"][0]["point"]["y"]
