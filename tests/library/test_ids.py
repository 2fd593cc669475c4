"""An id comes back as it went in, and a table marks the rows that have a warning."""

import csv
import io
import json
from datetime import date, datetime
from decimal import Decimal
from uuid import UUID

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

import seqserve
from tests.tiny import command

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LONG = [2**62 + 1, 2**62 + 2]  # 19 digits, and equal as floats
UUIDS = [UUID(int=2**127 + 1), UUID(int=2**127 + 2)]
# Each kind of id, and its text where a format has no such type.
IDS = {
    "long": (pa.array(LONG), LONG),
    "int32": (pa.array([7, 3], pa.int32()), [7, 3]),
    "uint64": (pa.array([2**64 - 1, 5], pa.uint64()), [2**64 - 1, 5]),
    "zeros": (pa.array(["007", "7"]), ["007", "7"]),
    "like numbers": (pa.array(["1e3", "1.50"]), ["1e3", "1.50"]),
    "uuid": (pa.array(UUIDS), UUIDS),
    "bytes": (pa.array([b"\xff\x01", b"\xfe\x01"], pa.binary(2)), [r"\xff01", r"\xfe01"]),
    "bytes and text": (pa.array([b"\0\1", "Köln".encode()]), [r"\x0001", "Köln"]),
    "decimal": (pa.array(map(Decimal, LONG), pa.decimal128(19)), LONG),
    "numeric": (pa.array([Decimal(LONG[0]), Decimal(0)], pa.decimal128(38, 9)), [LONG[0], 0]),
}
WAVE = np.sin(np.arange(64) * np.pi / 8)


def table_for(kind, ids):
    """Two items with these ids."""
    if kind == "text":
        return pa.table({"ticket_id": ids, "text": ["a warm film", "a dull film"]})
    if kind == "series":
        return pa.table({"ticket_id": ids, "values": [WAVE, -WAVE]})
    steps = np.arange(60)
    return pa.table({"id": ids.take(steps // 30), "time": steps % 30, "sales": steps + 1.5})


def excel_rows(file):
    return list(openpyxl.load_workbook(file).active.values)


def csv_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize("kind", ["text", "series", "forecaster"])
def test_a_frames_ids_keep_their_type(request, kind):
    model = seqserve.load(request.getfixturevalue(f"{kind}_bundle"))
    options = {"horizon": 1} if kind == "forecaster" else {}
    for name, (ids, _) in IDS.items():
        table = table_for(kind, ids)
        assert model.predict(table, **options)["id"].combine_chunks().equals(ids), name
        assert model.predict(table.to_pandas(), **options)["id"].tolist() == ids.to_pylist(), name
        if name != "uuid":  # polars has no such type
            found = model.predict(frame := pl.from_arrow(table), **options)["id"]
            assert found.equals(frame[:, 0].unique(maintain_order=True), check_dtypes=True), name


@pytest.mark.parametrize("name", IDS)
def test_a_files_ids_and_kept_cells_come_back_in_every_format(forecaster_bundle, tmp_path, name):
    ids, texts = IDS[name]
    table = table_for("forecaster", ids)
    parquet.write_table(table.append_column("own", table["id"]), file := tmp_path / "in.parquet")

    def predict(suffix):
        flags = ["--horizon", 1, "--id", "id", "--time", "time", "--target", "sales"]
        output = tmp_path / f"out.{suffix}"
        command("predict", forecaster_bundle, file, *flags, "--keep", "own", "--output", output)
        return output

    found = parquet.read_table(predict("parquet"))
    assert found["id"].combine_chunks().equals(ids)
    assert found["own"].combine_chunks().equals(ids)
    expected = [(str(text), str(text)) for text in texts]
    assert [(row["id"], row["own"]) for row in csv_rows(predict("csv").read_text())] == expected
    assert [(str(row[0]), str(row[1])) for row in excel_rows(predict("xlsx"))[1:]] == expected
    records = map(json.loads, predict("jsonl").read_text().splitlines())
    assert [(str(each["id"]), str(each["kept"]["own"])) for each in records] == expected


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ({"ticket_id": ["7", "3", "9", "3"]}, ["7", "3", "9", "3"]),
        ({"ticket_id": ["7", "7", "7", "7"]}, ["7", "7", "7", "7"]),
        ({"ticket_id": ["7", "", "", "2"]}, ["7", "", "", "2"]),
        ({"shop_id": ["1", "1", "2", "2"], "Order ID": ["7", "3", "9", "3"]}, ["7", "3", "9", "3"]),
        ({"label_id": ["0", "1", "0", "1"]}, ["1", "2", "3", "4"]),
    ],
)
def test_repeated_and_missing_ids_are_not_replaced(text_bundle, tmp_path, ids, expected):
    pd.DataFrame(ids).assign(text="a warm film").to_csv(file := tmp_path / "in.csv", index=False)
    assert [row["id"] for row in csv_rows(command("predict", text_bundle, file))] == expected


def test_long_ids_beside_a_missing_one_are_not_rounded(text_bundle):
    table = pd.DataFrame({"id": pd.array([*LONG, None]), "text": "a warm film"})
    assert seqserve.load(text_bundle).predict(table)["id"].equals(table["id"])


def test_ids_whose_parts_join_alike_stay_two_series(forecaster_bundle):
    table = table_for("forecaster", pa.array(["a/b", "a"])).to_pandas()
    table["item"] = np.repeat(["c", "b/c"], 30)
    found = seqserve.load(forecaster_bundle).predict(table, id="id,item", horizon=1)
    assert found[["id", "item"]].to_numpy().tolist() == [['"a/b"/c', "c"], ['a/"b/c"', "b/c"]]


def test_totals_turn_typed_ids_into_text(forecaster_bundle):
    table = table_for("forecaster", IDS["uuid"][0])
    found = seqserve.load(forecaster_bundle).predict(table, horizon=1, totals=True)
    assert found["id"].to_pylist() == [*map(str, UUIDS), "total"]


def test_excel_holds_each_kind_of_kept_cell(text_bundle, tmp_path):
    kept = {
        "flag": [True, None],
        "count": [10**15 - 1, -(10**15)],
        "share": [0.1, None],
        "day": [date(2024, 2, 29), date(1850, 1, 1)],
        "moment": [datetime(2024, 2, 29, 13, 5, 7), None],
        "note": [" <a> & \r\n", "=1+1"],
    }
    parquet.write_table(pa.table({"text": ["warm", "dull"], **kept}), file := tmp_path / "in.pq")
    output = tmp_path / "out.xlsx"
    command("predict", text_bundle, file, "--keep", ",".join(kept), "--output", output)
    assert [row[1:7] for row in excel_rows(output)] == [
        tuple(kept),
        (True, 10**15 - 1, 0.1, datetime(2024, 2, 29), kept["moment"][0], kept["note"][0]),
        (None, str(-(10**15)), None, "1850-01-01", None, "=1+1"),
    ]


def test_each_row_with_a_warning_is_marked(series_bundle):
    model, holed = seqserve.load(series_bundle), np.where(np.arange(64) == 9, np.nan, WAVE)
    assert "warnings" not in model.predict(pa.table({"values": [WAVE]})).column_names
    with pytest.warns(UserWarning, match="missing value"):
        found = model.predict(pa.table({"values": [WAVE, holed, WAVE]}))
    warnings = model.classify([holed])["predictions"][0]["warnings"]
    assert found["warnings"].to_pylist() == [None, " ".join(warnings), None]


def test_a_warning_late_in_a_long_file_is_marked(forecaster_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(type(seqserve.load(forecaster_bundle).task), "piece_items", 1)
    items = [{"values": list(range(size))} for size in (30, 30, 30, 30, 5000)]
    (file := tmp_path / "in.json").write_text(json.dumps(items))
    rows = csv_rows(command("predict", forecaster_bundle, file, "--horizon", 2))
    assert [bool(row["warnings"]) for row in rows] == [False] * 8 + [True] * 2


def test_a_workbooks_ids_come_back_as_it_shows_them(text_bundle, tmp_path):
    book = openpyxl.Workbook()
    for row in (["ticket_id", "text"], [501, "warm"], [1.23456789012345e18, "dull"], [7, "dull"]):
        book.active.append(row)
    book.active["A2"].number_format = "00000"
    book.save(file := tmp_path / "in.xlsx")
    ids = [row["id"] for row in csv_rows(command("predict", text_bundle, file))]
    assert ids == ["00501", "1234567890123450000", "7"]


@pytest.mark.parametrize("kind", ["text", "series", "forecaster"])
@pytest.mark.parametrize("name", ["int32", "uuid", "decimal"])
def test_evaluate_gives_ids_back_in_their_type(request, tmp_path, kind, name):
    table, flags = table_for(kind, ids := IDS[name][0]), ("--horizon", 2)
    if kind != "forecaster":
        labels = ["praise", "complaint"] if kind == "text" else ["sine", "square"]
        table, flags = table.append_column("label", [labels]), ()
    parquet.write_table(table, file := tmp_path / "a.parquet")
    bundle, out = request.getfixturevalue(f"{kind}_bundle"), tmp_path / "out.parquet"
    json.loads(command("evaluate", bundle, file, *flags, "--json", "--output", out))
    found = parquet.read_table(out)["id"]
    assert (found.type, set(found.to_pylist())) == (ids.type, set(ids.to_pylist()))
