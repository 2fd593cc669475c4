"""Writes tables of answers as CSV, Excel, Parquet or Arrow, and replaces files whole.

CSV and Excel are written here, a column at a time. Arrow's own CSV writer quotes every string and
is slower, and the libraries for Excel run Python for each cell.
"""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from html import escape
from itertools import chain, groupby
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from ..core.arrays import Array
from ..core.errors import InputError, quote_value, stop_if_abandoned
from ..core.times import Times
from .answers import skip_empty
from .options import ARROW, CSV, EXCEL, PARQUET
from .table import FLOAT_DIGITS, as_arrow, as_numpy, is_text, simplify_type, text_array, with_nulls

BATCH_CELLS = 131_072  # that are turned into text at once
SEPARATOR, NOTHING = text_array([",", ""])


def time_column(times: Times, labels: list[Any] | None = None) -> pa.Array:
    """Makes a column of real dates or numbers; or, given the times' JSON `labels`, of those."""
    if labels is not None:
        return text_array([str(label) for label in labels])
    times = times.as_given()
    if times.dated:
        return as_arrow(times.instants).view(pa.timestamp("us", times.zone))
    numbers = times.instants
    whole = (numbers == np.round(numbers)).all() and np.abs(numbers).max() < 2**63
    return as_arrow(numbers.astype(np.int64) if whole else numbers)


def split_batches(table: pa.Table) -> Iterator[list[pa.Array]]:
    """Yields the table's columns a few rows at a time, as numbers, times or text."""
    for batch in table.to_batches(max(1, BATCH_CELLS // table.num_columns)):
        stop_if_abandoned()
        if len(batch):
            yield list(map(simplify_type, batch.columns))


def join_cells(*parts: pa.Array | pa.Scalar) -> pa.Array:
    """Joins each row's texts end to end. A row is null where any of them is."""
    return pc.binary_join_element_wise(*parts, NOTHING)


def get_buffers(texts: pa.Array) -> tuple[Array, Array]:
    """Gives a `large_string` array's offsets [cells + 1], from 0, and its bytes."""
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    return edges - edges[0], np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]


def map_distinct(column: pa.Array, spell: Callable[[Any], str]) -> pa.Array:
    """Spells each cell, with one call for each distinct value."""
    distinct = pc.dictionary_encode(column, null_encoding="encode")
    return text_array(list(map(spell, distinct.dictionary.to_pylist()))).take(distinct.indices)


# CSV

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
NEEDS_QUOTES = re.compile(r'[",\r\n]')
COMMA, NEWLINE = b",\n"


def write_csv(stream: BinaryIO, tables: Iterable[pa.Table]) -> None:
    for number, table in enumerate(tables):
        if number == 0:
            stream.write(",".join(map(spell_csv_cell, table.column_names)).encode() + b"\n")
        for columns in split_batches(table):
            stream.write(spell_csv_lines(columns))


def spell_csv_lines(columns: list[pa.Array]) -> memoryview:
    parts: list[pa.Array | pa.Scalar] = []
    for are_floats, run in groupby(columns, lambda each: pa.types.is_floating(each.type)):
        if are_floats:
            parts.append(spell_csv_numbers(list(run)))
        else:
            parts += (part for each in run for part in (spell_csv_texts(each), SEPARATOR))
    ends, text = get_buffers(join_cells(*parts))
    text = text.copy()
    text[ends[1:] - 1] = NEWLINE  # in place of each row's last comma
    return text.data


def spell_csv_numbers(columns: list[pa.Array]) -> pa.Array:
    """Spells each row's numbers in these neighbouring columns, with a comma after each."""
    numbers = np.stack([as_numpy(each) for each in columns], axis=1, dtype=np.float64)
    listed = orjson.dumps(numbers.ravel(), option=orjson.OPT_SERIALIZE_NUMPY)
    if not np.isfinite(numbers).all():
        listed = listed.replace(b"null", b"")
    text = np.frombuffer(listed, np.uint8)[1:].copy()
    text[-1] = COMMA  # in place of the list's bracket
    ends = np.flatnonzero(text == COMMA)[len(columns) - 1 :: len(columns)] + 1
    offsets = np.concatenate([[0], ends], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.large_string(), len(numbers), buffers)


def spell_csv_texts(column: pa.Array) -> pa.Array:
    if is_text(column) and not column.null_count:
        column = column.cast(pa.large_string())
        if not needs_escaping(column):
            return column
    return map_distinct(column, spell_csv_cell)


def needs_escaping(texts: pa.Array) -> bool:
    """Whether `spell_csv_cell` might change any of these."""
    offsets, data = get_buffers(texts)
    firsts, whole = data[offsets[offsets < len(data)]].tobytes(), data.tobytes()
    return not firsts.isalnum() or any(mark in whole for mark in b'",\r\n')


def spell_csv_cell(cell: object) -> str:
    """Quotes a cell if it needs it. One that a spreadsheet would run gets an apostrophe first."""
    if not isinstance(cell, str):
        return "" if cell is None else str(cell)
    if FORMULA.match(cell) and not NUMBER.fullmatch(cell):
        cell = f"'{cell}"
    return '"' + cell.replace('"', '""') + '"' if NEEDS_QUOTES.search(cell) else cell


# Excel

EXCEL_ROWS, EXCEL_COLUMNS, EXCEL_CHARACTERS = 1_048_576, 16_384, 32_767
SHEET_BYTES = 2 * 10**9  # of XML. Spreadsheets do not all open the ZIP64 that more would take
EXCEL_1970 = 25_569  # days are counted from 1900, and rightly from day 61
NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
SCHEMAS = "http://schemas.openxmlformats.org"
MAIN = f'xmlns="{SCHEMAS}/spreadsheetml/2006/main"'
ROLES = f"{SCHEMAS}/officeDocument/2006/relationships"
PART_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml"
SHEET = "xl/worksheets/sheet1.xml"
WORKBOOK_PARTS = {  # all but the sheet, as ECMA-376 lays them out
    "[Content_Types].xml": f"""<Types xmlns="{SCHEMAS}/package/2006/content-types">
<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>
<Default Extension="xml" ContentType="application/xml"/>
<Override PartName="/xl/workbook.xml" ContentType="{PART_TYPE}.sheet.main+xml"/>
<Override PartName="/xl/styles.xml" ContentType="{PART_TYPE}.styles+xml"/>
<Override PartName="/{SHEET}" ContentType="{PART_TYPE}.worksheet+xml"/></Types>""",
    "_rels/.rels": f"""<Relationships xmlns="{SCHEMAS}/package/2006/relationships">
<Relationship Id="rId1" Type="{ROLES}/officeDocument" Target="xl/workbook.xml"/></Relationships>""",
    "xl/workbook.xml": f"""<workbook {MAIN} xmlns:r="{ROLES}">
<sheets><sheet name="answers" sheetId="1" r:id="rId1"/></sheets></workbook>""",
    "xl/_rels/workbook.xml.rels": f"""<Relationships xmlns="{SCHEMAS}/package/2006/relationships">
<Relationship Id="rId1" Type="{ROLES}/worksheet" Target="worksheets/sheet1.xml"/>
<Relationship Id="rId2" Type="{ROLES}/styles" Target="styles.xml"/></Relationships>""",
    "xl/styles.xml": f"""<styleSheet {MAIN}><numFmts count="2">
<numFmt numFmtId="164" formatCode="yyyy-mm-dd h:mm:ss"/>
<numFmt numFmtId="165" formatCode="yyyy-mm-dd"/></numFmts>
<fonts count="1"><font><sz val="11"/><name val="Calibri"/></font></fonts>
<fills count="2"><fill><patternFill patternType="none"/></fill>
<fill><patternFill patternType="gray125"/></fill></fills><borders count="1"><border/></borders>
<cellStyleXfs count="1"><xf/></cellStyleXfs><cellXfs count="3"><xf xfId="0"/>
<xf numFmtId="164" xfId="0" applyNumberFormat="1"/>
<xf numFmtId="165" xfId="0" applyNumberFormat="1"/></cellXfs>
<cellStyles count="1"><cellStyle name="Normal" xfId="0" builtinId="0"/></cellStyles>
</styleSheet>""",
}
SHEET_START = f"""<worksheet {MAIN}><sheetFormatPr defaultColWidth="20" defaultRowHeight="15"/>"""
TIME_WIDTH = 27  # characters; a time with an offset is text, and has 25
ROW_START, ROW_END, CELL_END = text_array(["<row>", "</row>", "</v></c>"])
AS_NUMBER, AS_FLAG, AS_MOMENT, AS_DATE = text_array(
    [f"<c{attribute}><v>" for attribute in ("", ' t="b"', ' s="1"', ' s="2"')]
)


def write_excel(stream: BinaryIO, tables: Iterable[pa.Table]) -> None:
    with ZipFile(stream, "w", ZIP_DEFLATED, compresslevel=1) as book:
        for name, part in WORKBOOK_PARTS.items():
            book.writestr(name, part)
        with book.open(SHEET, "w") as sheet:
            rows, size = 1, sheet.write(SHEET_START.encode())
            for number, table in enumerate(tables):
                rows += len(table)
                if number == 0:
                    names = "".join(map(spell_excel_text, table.column_names))
                    sheet.write(f"{widen_times(table)}<sheetData><row>{names}</row>".encode())
                for columns in split_batches(table):
                    check_excel_size(rows, len(columns), size)
                    lines = join_cells(ROW_START, *map(spell_excel_cells, columns), ROW_END)
                    size += sheet.write(get_buffers(lines)[1].data)
            sheet.write(b"</sheetData></worksheet>")


def widen_times(table: pa.Table) -> str:
    """Makes the XML that widens columns of times. Excel shows a date that does not fit as ####."""
    columns = "".join(
        f'<col min="{place}" max="{place}" width="{TIME_WIDTH}" customWidth="1"/>'
        for place, field in enumerate(table.schema, 1)
        if pa.types.is_temporal(field.type) or field.name.endswith("time")
    )
    return columns and f"<cols>{columns}</cols>"


def check_excel_size(rows: int, columns: int, size: int) -> None:
    if rows > EXCEL_ROWS or columns > EXCEL_COLUMNS or size > SHEET_BYTES:
        raise InputError(
            f"Excel holds {EXCEL_ROWS:,} rows, {EXCEL_COLUMNS:,} columns and 2 GB, and there is "
            "more. Write CSV instead."
        )


def spell_excel_cells(column: pa.Array) -> pa.Array:
    """Makes each cell's XML. A number or a time that Excel would change is written as text."""
    kind = column.type
    if pa.types.is_boolean(kind):
        start, numbers = AS_FLAG, as_numpy(column.cast(pa.float64()))
    elif pa.types.is_date(kind) or (pa.types.is_timestamp(kind) and not kind.tz):
        start = AS_DATE if pa.types.is_date(kind) else AS_MOMENT
        moments = as_numpy(column.cast(pa.timestamp("us"), safe=False))
        days = (moments - np.datetime64(0, "us")) / np.timedelta64(1, "D") + EXCEL_1970
        numbers = np.where(days >= 61, days, np.nan)
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
        start, numbers = AS_NUMBER, as_numpy(column.cast(pa.float64(), safe=False))
        most = 10.0**FLOAT_DIGITS if pa.types.is_integer(kind) else np.inf
        numbers = np.where(np.abs(numbers) < most, numbers, np.nan)
    else:
        return map_distinct(column, spell_excel_text)
    exact = ~np.isnan(numbers)
    values = with_nulls(numbers)
    values = values.cast(pa.int64()) if pa.types.is_integer(kind) else values
    cells = join_cells(start, values.cast(pa.large_string()), CELL_END)
    if exact.all():
        return cells
    others = as_arrow(~exact)
    return pc.replace_with_mask(
        cells, others, map_distinct(column.filter(others), spell_excel_text)
    )


def spell_excel_text(cell: object) -> str:
    """Makes the XML of a cell that holds text, and so never a formula."""
    if cell is None or cell != cell:
        return "<c/>"
    text = cell.isoformat() if isinstance(cell, datetime) else str(cell)
    if len(text) > EXCEL_CHARACTERS:
        raise InputError(
            f"A cell in Excel holds {EXCEL_CHARACTERS:,} characters, and {quote_value(text)} has "
            f"{len(text):,}. Write CSV instead."
        )
    text = NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", escape(text, quote=False))
    text = text.replace("\r", "&#13;")
    return f'<c t="inlineStr"><is><t xml:space="preserve">{text}</t></is></c>'


# Parquet and Arrow


def write_columnar(
    open_writer: Callable[[BinaryIO, pa.Schema], Any], stream: BinaryIO, tables: Iterable[pa.Table]
) -> None:
    remaining = iter(tables)
    first = next(remaining)
    with open_writer(stream, first.schema) as writer:
        for table in chain([first], remaining):
            stop_if_abandoned()
            try:
                writer.write_table(table.cast(first.schema))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                raise InputError(
                    "The items have ids or times of several kinds, and a column holds one. "
                    "Write CSV instead."
                ) from None


def write_parquet(stream: BinaryIO, tables: Iterable[pa.Table]) -> None:
    from pyarrow import parquet

    write_columnar(parquet.ParquetWriter, stream, tables)


def write_arrow(stream: BinaryIO, tables: Iterable[pa.Table]) -> None:
    write_columnar(pa.ipc.new_stream, stream, tables)


@dataclass(frozen=True)
class TableFormat:
    suffix: str
    media_type: str
    writer: Callable[[BinaryIO, Iterable[pa.Table]], None]
    spelled: bool = False  # it takes times as text

    def write(self, stream: BinaryIO, tables: Iterable[pa.Table]) -> None:
        self.writer(stream, skip_empty(tables))


FORMATS = (
    TableFormat(".csv", CSV, write_csv, spelled=True),
    TableFormat(".parquet", PARQUET, write_parquet),
    TableFormat(".arrows", ARROW, write_arrow),
    TableFormat(".xlsx", EXCEL, write_excel),
)
BY_SUFFIX = {each.suffix: each for each in FORMATS}
BY_MEDIA_TYPE = {each.media_type: each for each in FORMATS}


@contextmanager
def replace_file(path: Path) -> Iterator[BinaryIO]:
    """Opens a stream that replaces the file when it closes. Permissions and links are kept."""
    if path.exists() and not path.is_file():  # a pipe or a device
        with path.open("wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise InputError(f"There is no folder {path.parent}. Make it, or choose another name.")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as stream:
            if target.exists():
                shutil.copymode(target, partial)
            yield stream
        partial.replace(target)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
