"""One table in every format, compression, encoding and data frame library."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys
import warnings
import zipfile
from datetime import datetime, time
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

import seqserve
from seqserve import InputError
from seqserve.core.errors import TooLargeError
from seqserve.io.formats import delimited
from seqserve.io.formats.json import request_items
from seqserve.io.formats.reading import read_table
from seqserve.io.options import ARROW, EXCEL, PARQUET, Body, Reading
from seqserve.io.series import read_dataset
from seqserve.io.texts import read_texts
from tests.tiny import command

MONTHS = ["2023-10-01", "2023-11-01", "2023-12-01"]
FRAME = pd.DataFrame({"month": MONTHS, "größe €": [4.5, 6.0, 5.0]})
CSV = FRAME.to_csv(index=False)


def assert_body(body, **flags):
    panel = read_dataset(body, Reading(**flags)).panel
    assert (panel.names, panel.values[:, 0].tolist()) == (("größe €",), [4.5, 6, 5])
    assert panel.times.labels(days=True) == MONTHS


@pytest.fixture(scope="module")
def assert_months(forecaster_bundle):
    """Checks that a file or a data frame gives the forecast of FRAME."""
    model = seqserve.load(forecaster_bundle)

    def forecast(source):
        if isinstance(source, Path):
            printed = command("predict", forecaster_bundle, source, "--horizon", 1)
            table = pd.read_csv(io.StringIO(printed))
        else:
            with warnings.catch_warnings(action="ignore"):  # of so short a series
                table = pa.table(model.predict(source, horizon=1)).to_pandas()
        return table["channel"].item(), str(table["time"].item())[:10], table["point"].item()

    def check(source):
        assert forecast(source) == ("größe €", "2024-01-01", forecast(FRAME)[2])

    return check


def zipped(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/a.csv", data)
        archive.writestr("__MACOSX/._a.csv", "left by a Mac")
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("a.csv.gz", gzip.compress),
        ("a.csv", gzip.compress),
        ("a.csv.bz2", bz2.compress),
        ("a.csv.xz", lzma.compress),
        ("a.csv.zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
        ("a.zip", zipped),
    ],
)
def test_a_compressed_file_is_read_unless_it_is_cut_short(tmp_path, name, pack, assert_months):
    (path := tmp_path / name).write_bytes(pack(CSV.encode()))
    assert_months(path)
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(InputError, match="cannot be unpacked"):
        assert_months(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "windows-1252", "utf-16"])
def test_what_spreadsheets_save_needs_no_flag(tmp_path, encoding, assert_months):
    (path := tmp_path / "a.csv").write_text(CSV, encoding)
    assert_months(path)


def test_a_stated_encoding_wins():
    data = CSV.encode("iso-8859-15")
    assert_body(Body(data, charset="iso-8859-15"))
    assert_body(Body(data, charset="utf-8"), encoding="iso-8859-15")
    with pytest.raises(InputError, match=r"is not UTF-8 text.*--encoding"):
        assert_body(Body(data, charset="utf-8"))
    with pytest.raises(InputError, match="no encoding 'zip'"):
        assert_body(Body(data), encoding="zip")


@pytest.mark.parametrize(
    "text",
    [
        FRAME.to_json(orient="records"),
        FRAME.to_json(orient="records", lines=True),
        FRAME.to_json(orient="split"),
        FRAME.to_json(),
        FRAME.set_index("month").to_json(),
        json.dumps(FRAME.to_dict("list")),
        json.dumps({"count": 3, "data": FRAME.to_dict("records")}, indent=2),
    ],
)
def test_each_way_that_json_holds_a_table(tmp_path, text, assert_months):
    (path := tmp_path / "a.json").write_text(text)
    assert_months(path)


def test_a_json_file_may_hold_a_requests_items(tmp_path):
    (path := tmp_path / "a.json").write_text('{"sequences": [[1, 2], {"values": [3], "id": 7}]}')
    assert list(request_items(path, None)) == [{"values": [1, 2]}, {"values": [3], "id": 7}]
    path.write_text('["so good", "so dull"]')
    assert next(read_texts(path, Reading())).texts.tolist() == ["so good", "so dull"]


def test_a_sheet_with_a_date_and_a_time_column(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Date", "Time", "load"])
    for hour in range(48):
        book.active.append([datetime(2024, 5, 13 + hour // 24), time(hour % 24), hour / 2])
    book.save(path := tmp_path / "a.xlsx")
    panel = read_dataset(path, Reading(decimal=",")).panel
    assert (str(panel.frequency), panel.values[:, 0].tolist()) == ("1h", list(np.arange(48) / 2))


INDEXES = {
    "strings": pd.Index(MONTHS),
    "named": pd.Index(MONTHS, name="month"),
    "dates": pd.to_datetime(MONTHS),
    "periods": pd.PeriodIndex(MONTHS, freq="M"),
}


@pytest.mark.parametrize("index", INDEXES)
def test_an_index_of_times_counts(tmp_path, index, assert_months):
    series = FRAME["größe €"].set_axis(INDEXES[index]).iloc[::-1]
    series.to_frame().to_parquet(path := tmp_path / "a.parquet")
    for source in (series, series.to_frame(), path):
        assert_months(source)


def test_an_index_of_row_numbers_does_not(assert_months):
    shuffled = FRAME.iloc[[2, 0, 1]]
    for source in (shuffled, pa.Table.from_pandas(shuffled), pl.from_pandas(shuffled).lazy()):
        assert_months(source)


@pytest.mark.parametrize("ids", [[7, 12], ["07", "b"]])
def test_ids_keep_their_type(ids):
    frame = pd.DataFrame({"shop": np.repeat(ids, 3), "month": MONTHS * 2, "y": np.arange(6.0)})
    categories = frame.astype({"shop": "category"})
    for source in (frame.set_index(["shop", "month"]), categories, pl.from_pandas(frame)):
        assert read_dataset(source, Reading()).panel.roster.ids == ids


def body_of(table, media_type, compression, limit=1 << 20):
    file = io.BytesIO()
    if media_type == PARQUET:
        parquet.write_table(table, file, compression=compression, store_schema=False)
    elif media_type == ARROW:
        options = pa.ipc.IpcWriteOptions(compression=compression)
        with pa.ipc.new_stream(file, table.schema, options=options) as writer:
            writer.write_table(table)
    else:
        table.to_pandas().to_excel(file, index=False)
    return Body(file.getvalue(), media_type, limit=limit)


@pytest.mark.parametrize("media_type", [PARQUET, ARROW, EXCEL])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_binary_body_is_read_unless_it_is_cut_short(media_type, compression):
    body = body_of(pa.Table.from_pandas(FRAME), media_type, compression)
    assert_body(body)
    with pytest.raises(InputError, match="is not a whole"):
        assert_body(Body(body.data[:-40], media_type))


REPEATED = pa.DictionaryArray.from_arrays(np.zeros(200, np.int8), ["long " * 2000])


@pytest.mark.parametrize(
    ("media_type", "column"),
    [
        *((kind, np.zeros(200_000)) for kind in (PARQUET, ARROW)),
        *((kind, REPEATED) for kind in (PARQUET, ARROW, EXCEL)),
        (ARROW, pa.nulls(200_000)),
    ],
    ids=lambda each: each[-6:] if isinstance(each, str) else len(each),
)
def test_a_small_body_may_not_unpack_past_the_limit(media_type, column):
    body = body_of(pa.table({"y": column}), media_type, "zstd")
    assert len(body.data) < body.limit / 20
    with pytest.raises(TooLargeError, match="unpacks to over"):
        read_table(body, Reading())


@pytest.mark.parametrize("text", ["word " * 30_000 + "end", "a, b\n" * 30_000 + "end"], ids=len)
def test_a_cell_of_any_length(text):
    (found,) = read_texts(Body(f'id,text\n1,"{text}"\n2,short\n'.encode()), Reading())
    assert found.texts.tolist() == [text, "short"]


def test_a_line_of_any_length():
    names = [f"the temperature at the station numbered {number}" for number in range(4000)]
    body = Body(f"{','.join(names)}\n{'1,' * 3999}2\n".encode())
    assert read_table(body, Reading()).names == names


@pytest.mark.parametrize("odd", ["7", '7,"two\nlines"', "", '7, "a, b"', " , "])
def test_an_untidy_row_far_down_keeps_the_cells_and_their_line_numbers(monkeypatch, odd):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 100)
    rows = [f'{number},"w {number}"' for number in range(400)]
    text = "\n".join(["n,word", *rows[:300], odd, *rows[300:]])
    table = read_table(Body(text.encode()), Reading())
    found = [each for each in table["word"].to_pylist() if each and each[0] == "w"]
    assert found == [f"w {number}" for number in range(400)]
    assert (len(table), table.rows[-1]) == (400 + ("7" in odd), text.count("\n") + 1)


def test_a_quote_left_open_is_refused():
    with pytest.raises(InputError, match=r"Row 3 cannot be read.*quotes"):
        read_table(Body(b'n,word\n1,a\n2,"b\n3,c\n'), Reading())


def test_reading_a_plain_file_does_not_import_pandas(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "shop,ds,y\na,2024-01-01,1\nb,2024-01-01,NA\n" + "a,2024-01-02,2\nb,2024-01-02,3\n"
    )
    script = (
        "import sys, pathlib; from seqserve.io import options, series; "
        "list(series.read_series(pathlib.Path(sys.argv[1]), options.Reading())); "
        "sys.exit('pandas' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
