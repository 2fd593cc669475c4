"""`Model.predict`, `on_error`, and the formats in which a table of answers leaves."""

import csv
import io
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqserve
from seqserve import InputError
from tests.tiny import command, reviews, sales


@pytest.fixture(scope="module")
def model(forecaster_bundle):
    return seqserve.load(forecaster_bundle)


def shops(*names, months=30):
    tables = [sales(months).assign(shop=name) for name in names]
    return pd.concat(tables, ignore_index=True)[["shop", "date", "sales"]]


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_a_table_comes_back_in_its_own_kind_with_the_numbers_of_a_reply(model, kind):
    table = kind(shops("north", "south"))
    found = model.predict(table, horizon=2, quantiles=[0.9])
    assert type(found) is type(table)
    found = pa.table(found).to_pandas()
    assert list(found) == ["id", "channel", "time", "point", "q0.9"]
    assert found["id"].tolist() == ["north", "north", "south", "south"]
    assert found["time"].tolist() == list(pd.to_datetime(["2012-07-01", "2012-08-01"])) * 2
    dated = {"values": sales(30).sales.tolist(), "timestamps": sales(30).date.astype(str).tolist()}
    (answer,) = model.forecast([dated], horizon=2)["forecasts"]
    assert found["point"].tolist() == answer["point"] * 2


@pytest.mark.filterwarnings("ignore:.*unlike the training data")
def test_a_classifier_answers_a_table_too(text_bundle):
    model, table = seqserve.load(text_bundle), reviews().iloc[::20]
    found = model.predict(table[["text"]])
    predictions = model.classify(table.text.tolist())["predictions"]
    assert found["label"].tolist() == [each["label"] for each in predictions]
    assert found["confidence"].tolist() == pytest.approx([p["confidence"] for p in predictions])


def test_a_mistaken_keyword_or_input_is_named(model):
    with pytest.raises(InputError, match="`top_k` does not apply"):
        model.predict(sales(), top_k=1)
    with pytest.raises(InputError, match="pandas, polars or Arrow"):
        model.predict([[1, 2, 3]])


def test_each_kind_of_warning_comes_once(model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.predict(shops("a", "b", "c", months=60), horizon=13)
    assert [str(each.message)[:12] for each in caught] == ["For 3 items,"] * 2


def test_a_bad_series_is_named_by_its_id_and_can_be_skipped(model, forecaster_bundle, tmp_path):
    table = shops("north", "closed", "south")
    table.loc[table.shop == "closed", "sales"] = np.nan
    with pytest.raises(InputError, match=r"'closed'.*no value.*on_error"):
        model.predict(table)
    with pytest.warns(UserWarning, match="Skipped 1.*'closed'"):
        found = model.predict(table, on_error="skip")
    pd.testing.assert_frame_equal(found, model.predict(shops("north", "south")))
    table.to_csv(file := tmp_path / "shops.csv", index=False)
    printed = command("predict", forecaster_bundle, file, "--on-error", "skip")
    assert pd.read_csv(io.StringIO(printed))["point"].tolist() == pytest.approx(found["point"])


def test_a_skipped_item_keeps_its_place_in_a_reply(model):
    items = [[1, 2, 3], {"id": "x", "values": [None]}, "four", [4, 5, 6]]
    found = model.forecast(items, on_error="skip")["forecasts"]
    assert [found[0], found[3]] == model.forecast([items[0], items[3]])["forecasts"]
    assert (found[1].keys(), found[2].keys()) == ({"id", "error"}, {"error"})


@pytest.mark.parametrize(
    ("suffix", "read"), [("parquet", pd.read_parquet), ("xlsx", pd.read_excel)]
)
def test_predict_writes_real_dates_and_no_formula(model, forecaster_bundle, tmp_path, suffix, read):
    table = shops("north", "=1+1")
    table.to_csv(file := tmp_path / "shops.csv", index=False)
    command("predict", forecaster_bundle, file, "--output", output := tmp_path / f"out.{suffix}")
    pd.testing.assert_frame_equal(read(output), model.predict(table), check_dtype=False)


CELLS = st.text('ab,"\n é', min_size=1)
ROWS = st.tuples(CELLS, st.floats(allow_nan=False, allow_infinity=False))


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.lists(ROWS, min_size=30, max_size=30))
def test_csv_reads_back_exactly(text_bundle, tmp_path_factory, rows):
    table, file = pd.DataFrame(rows, columns=["name", "value"]), tmp_path_factory.mktemp("a") / "a"
    table.assign(text="a warm film").to_parquet(file)
    printed = command("predict", text_bundle, file, "--keep", "name,value")
    lines = csv.DictReader(io.StringIO(printed, newline=""))
    assert [(line["name"], float(line["value"])) for line in lines] == rows
