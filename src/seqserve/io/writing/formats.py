"""The formats in which tables of answers leave: as files, and as the bodies of replies."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from typing import Any, BinaryIO

import pyarrow as pa

from ...core.errors import InputError
from ..arrow import text_array
from ..options import ARROW, CSV, EXCEL, PARQUET
from .delimited import write_csv

EXCEL_ROWS = 1_048_576


def write_pieces(
    open_writer: Callable[[BinaryIO, pa.Schema], Any], stream: BinaryIO, tables: Iterable[pa.Table]
) -> None:
    with ExitStack() as stack:
        writer = schema = None
        for table in tables:
            if writer is None:
                schema = table.schema
                writer = stack.enter_context(open_writer(stream, schema))
            try:
                writer.write_table(table.cast(schema))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                raise InputError(
                    "The items have ids or times of several kinds, and a column holds one. "
                    "Write CSV instead."
                ) from None


def write_parquet(stream: BinaryIO, tables: Iterable[pa.Table]) -> None:
    from pyarrow import parquet

    write_pieces(parquet.ParquetWriter, stream, tables)


def write_arrow(stream: BinaryIO, tables: Iterable[pa.Table]) -> None:
    write_pieces(pa.ipc.new_stream, stream, tables)


def write_excel(stream: BinaryIO, tables: Iterable[pa.Table]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    pieces = list(tables)
    if sum(map(len, pieces)) >= EXCEL_ROWS:
        raise InputError(f"Excel holds {EXCEL_ROWS:,} rows, and there are more. Write CSV instead.")
    book = Workbook(write_only=True)
    sheet = book.create_sheet("answers")

    def cell(value: object) -> object:
        if isinstance(value, datetime) and value.tzinfo:  # Excel has no time zones
            value = value.isoformat()
        if not isinstance(value, str):
            return value
        text = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\N{REPLACEMENT CHARACTER}", value))
        text.data_type = "s"  # never a formula
        return text

    sheet.append([cell(name) for name in pieces[0].column_names])
    for table in pieces:
        for row in zip(*(column.to_pylist() for column in table.columns), strict=True):
            sheet.append([cell(value) for value in row])
    book.save(stream)


@dataclass(frozen=True)
class TableFormat:
    suffix: str
    media_type: str
    writer: Callable[[BinaryIO, Iterable[pa.Table]], None]
    spelled: bool = False  # it takes times as text

    def write(self, stream: BinaryIO, tables: Iterable[pa.Table]) -> None:
        self.writer(stream, with_rows(tables))


FORMATS = (
    TableFormat(".csv", CSV, write_csv, spelled=True),
    TableFormat(".parquet", PARQUET, write_parquet),
    TableFormat(".arrows", ARROW, write_arrow),
    TableFormat(".xlsx", EXCEL, write_excel),
)
BY_MEDIA_TYPE = {each.media_type: each for each in FORMATS}


def with_rows(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Leaves out the pieces whose items were all skipped, unless every piece is one."""
    found = False
    for table in filter(len, tables):
        found = True
        yield table
    if not found:
        yield pa.Table.from_arrays([text_array([])], ["id"])


def encode_tables(tables: Iterable[pa.Table], media_type: str) -> bytes:
    BY_MEDIA_TYPE[media_type].write(stream := io.BytesIO(), tables)
    return stream.getvalue()
