"""One table in every format, compression, encoding and data frame library."""

import bz2
import errno
import gzip
import io
import json
import lzma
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
from pyarrow import feather, parquet

import seqserve
from seqserve import InputError
from tests.tiny import command, run

MONTHS = ["2023-10-01", "2023-11-01", "2023-12-01"]
FRAME = pd.DataFrame({"month": MONTHS, "größe €": [4.5, 6.0, 5.0]})
CSV = FRAME.to_csv(index=False)


def read_answers(*arguments, piped=None):
    printed = run(*arguments, piped=piped).stdout
    return pd.read_csv(io.StringIO(printed), dtype={"id": str}, keep_default_na=False)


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


@pytest.mark.parametrize(
    ("name", "library", "function"),
    [
        ("a.csv.gz", gzip.GzipFile, "read"),
        ("a.zip", zipfile.ZipFile, "open"),
        ("a.xlsx", openpyxl, "load_workbook"),
        ("a.parquet", parquet, "ParquetFile"),
    ],
)
@pytest.mark.parametrize(
    ("kind", "arguments", "raised", "message"),
    [
        (MemoryError, (), InputError, "needs more memory"),
        (OSError, (errno.EIO, "Disk failed"), OSError, "Disk failed: .*a[.]"),
        (OSError, (errno.EACCES, "Denied"), PermissionError, "Denied: .*a[.]"),
        (InputError, ("Too large",), InputError, "^Too large$"),
    ],
)
def test_a_sound_file_is_not_called_damaged(
    tmp_path, monkeypatch, assert_months, name, library, function, kind, arguments, raised, message
):
    def fail(*_, **__):
        raise kind(*arguments)

    with pytest.raises(FileNotFoundError):
        assert_months(path := tmp_path / name)
    write = {".xlsx": FRAME.to_excel, ".parquet": FRAME.to_parquet}.get(path.suffix, FRAME.to_csv)
    write(path, index=False)
    monkeypatch.setattr(library, function, fail)
    with pytest.raises(raised, match=message):
        assert_months(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "windows-1252", "utf-16"])
def test_what_spreadsheets_save_needs_no_flag(tmp_path, encoding, assert_months):
    (path := tmp_path / "a.csv").write_text(CSV, encoding)
    assert_months(path)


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


def test_a_json_file_may_hold_a_requests_items(tmp_path, chronos_bundle, text_bundle):
    (path := tmp_path / "a.json").write_text('{"sequences": [[1, 2], {"values": [3], "id": 7}]}')
    steps = read_answers("anomalies", chronos_bundle, path)
    assert (steps.id.tolist(), steps.value.tolist()) == (["", "", "7"], [1, 2, 3])
    path.write_text('["so good", "so dull"]')
    found = read_answers("predict", text_bundle, path, "--keep", "text")
    assert found.text.tolist() == ["so good", "so dull"]


def test_a_sheet_with_a_date_and_a_time_column(tmp_path, chronos_bundle):
    book = openpyxl.Workbook()
    book.active.append(["Date", "Time", "load"])
    for hour in range(48):
        book.active.append([datetime(2024, 5, 13 + hour // 24), time(hour % 24), hour / 2])
    book.save(path := tmp_path / "a.xlsx")
    steps = read_answers("anomalies", chronos_bundle, path, "--decimal", ",")
    assert steps.value.tolist() == list(np.arange(48) / 2)
    assert list(pd.to_datetime(steps.time)) == list(
        pd.date_range("2024-05-13", periods=48, freq="h")
    )


def test_arrow_as_a_file_or_a_stream(tmp_path, assert_months):
    table = pa.table(FRAME).cast(pa.schema({"month": pa.string_view(), "größe €": pa.float16()}))
    feather.write_feather(table, tmp_path / "a.feather")
    with pa.ipc.new_stream(tmp_path / "a.arrows", table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    for path in tmp_path.iterdir():
        assert_months(path)


def test_a_column_may_mix_numbers_and_texts(tmp_path, assert_months):
    assert_months(FRAME.assign(**{"größe €": [4.5, 6, "5"]}))
    for number, cell in enumerate([4.5, 6, "5"]):
        FRAME[number:][:1].assign(**{"größe €": cell}).to_parquet(tmp_path / f"{number}.parquet")
    assert_months(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'{"y": [1, ', "a.json is not JSON"),
        ("a.jsonl", b'{"y": 1}\n{"y"\n', "Line 2 of .* is not JSON"),
        ("a.jsonl", b'{"y": 1}\n[2]\n', "Line 2 of .* is not an object"),
        ("a.csv", b"y,y\n1,2\n3,4\n", "2 columns are named 'y'"),
        ("a.csv", b"t,y\n1,2\n2,3\n3,4,5\n", "Row 4 has 3 cells, and the header has 2"),
        ("a.zip", b"PK\5\6" + bytes(18), "holds no file"),
        ("a.parquet", b"y\n1\n", "is not a whole Parquet file"),
    ],
)
def test_a_broken_file_is_explained(tmp_path, assert_months, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        assert_months(path)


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
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_ids_keep_their_type(forecaster_bundle, ids):
    model = seqserve.load(forecaster_bundle)
    frame = pd.DataFrame({"shop": np.repeat(ids, 3), "month": MONTHS * 2, "y": np.arange(6.0)})
    categories = frame.astype({"shop": "category"})
    for source in (frame.set_index(["shop", "month"]), categories, pl.from_pandas(frame)):
        assert list(model.predict(source, horizon=1)["id"]) == ids


@pytest.mark.parametrize("text", ["word " * 30_000 + "end", "a, b\n" * 30_000 + "end"], ids=len)
def test_a_cell_of_any_length(text_bundle, text):
    table = f'id,text\n1,"{text}"\n2,short\n'
    found = read_answers("predict", text_bundle, "-", "--keep", "text", piped=table)
    assert found.text.tolist() == [text, "short"]


def test_a_line_of_any_length(text_bundle):
    names = [f"the temperature at the station numbered {number}" for number in range(4000)]
    table = f"{','.join(names)},text\n{'1,' * 3999}2,warm\n"
    found = read_answers("predict", text_bundle, "-", "--keep", names[-1], piped=table)
    assert found[names[-1]].tolist() == [2]


@pytest.mark.parametrize("odd", ["7", '7,"two\nlines"', "", '7, "a, b"', " , "])
def test_an_untidy_row_far_down_keeps_the_cells_and_their_line_numbers(
    monkeypatch, text_bundle, forecaster_bundle, odd
):
    monkeypatch.setattr("seqserve.io.formats.delimited.BLOCK_CHARACTERS", 100)
    rows = [f'{number},"w {number}"' for number in range(400)]
    text = "\n".join(["y,text", *rows[:300], odd, *rows[300:]])
    flags = ("--keep", "text", "--top-k", 1)
    cells = read_answers("predict", text_bundle, "-", *flags, piped=text).text
    assert cells[cells.str.startswith("w")].tolist() == [f"w {number}" for number in range(400)]
    assert len(cells) == 400 + ("7" in odd)
    with pytest.raises(InputError, match=f"Row {len(text.splitlines()) + 1}, column 'y'"):
        run("predict", forecaster_bundle, "-", "--target", "y", piped=f"{text}\nclosed,w")


def test_a_quote_left_open_is_refused(text_bundle):
    with pytest.raises(InputError, match=r"Row 3 cannot be read.*quotes"):
        run("predict", text_bundle, "-", piped='n,text\n1,a\n2,"b\n3,c\n')
