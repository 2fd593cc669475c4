"""The first sheet of an Excel workbook."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from ...core.errors import InputError
from ..options import Body
from ..table import Table
from .columnar import check_size
from .header import SAMPLE_ROWS, Row, find_heading, row_pieces
from .streams import open_seekable, source_name

DAMAGE = (
    BadZipFile,
    LookupError,
    SyntaxError,
    ValueError,
    TypeError,
    OSError,
    EOFError,
    zlib.error,
)
CELL_BYTES = 8  # what an empty cell counts for, since a sheet need not store it


def excel_pieces(source: Path | Body, header: bool | None, blank: Table) -> Iterator[Table]:
    blank = replace(blank, decimal=blank.decimal or ".")
    rows = excel_rows(source, blank.decimal or ".")
    sample = list(islice(rows, SAMPLE_ROWS))
    if heading := find_heading(sample, header, blank):
        yield from row_pieces(chain(sample[heading.first_line - 1 :], rows), heading)


def excel_rows(source: Path | Body, decimal: str) -> Iterator[Row]:
    import openpyxl

    def spelled(cell: object) -> str:
        if isinstance(cell, float):
            return str(cell).replace(".", decimal)
        return "" if cell is None else str(cell)

    with open_seekable(source) as file:
        try:
            with ZipFile(file) as archive:
                check_size(source, sum(entry.file_size for entry in archive.infolist()))
            sheet = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets[0]
            sheet.reset_dimensions()  # some writers state a wrong size
            size = 0
            for line, row in enumerate(sheet.iter_rows(values_only=True), 1):
                cells = list(map(spelled, row))
                size += CELL_BYTES * (1 + len(cells)) + sum(map(len, cells))
                check_size(source, size)  # many cells may share one stored string
                yield line, cells
        except InputError:
            raise
        except DAMAGE as error:
            raise InputError(
                f"{source_name(source)} is not a whole workbook ({error}). Save it again."
            ) from None
