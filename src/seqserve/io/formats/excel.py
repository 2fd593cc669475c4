"""Excel workbooks: which sheet holds the table, and its cells as text."""

from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import IO, Any
from unicodedata import normalize
from zipfile import ZipFile

from ...core.errors import InputError, quote_value, stop_if_abandoned
from ..options import Body
from ..roles import TEXTS
from ..table import Table, quote_names, simplify_name
from .header import SAMPLE_ROWS, STARTS_AS_NUMBER, Row, find_heading, gather_rows
from .streams import check_size, explain_damage, open_seekable

OTHER_ARCHIVES = {  # by a file in them
    "word/document.xml": "a Word document",
    "ppt/presentation.xml": "a PowerPoint presentation",
    "xl/workbook.bin": "a binary workbook (.xlsb)",
    "content.xml": "an OpenDocument file",
    "Index/Document.iwa": "an Apple Numbers or Pages file",
}
SETTINGS = "xl/workbook.xml"
CELL_BYTES = 8  # what an empty cell counts for, since a sheet need not store it
TABLE_ROWS = 20  # a sheet with this many rows is a table, even with no numbers


def read_shown(cell: Any) -> object:
    """Reads a cell's value, with the leading zeros of a format such as 00000 for postal codes."""
    if type(cell.value) is int and cell.has_style and not cell.number_format.strip("0"):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


class Workbook:
    def __init__(self, source: Path | Body, file: IO[bytes], blank: Table) -> None:
        self.source, self.file, self.blank = source, file, blank
        self.size = 0  # bytes of the cells read so far; many cells may share one stored string
        with ZipFile(file) as archive:
            check_size(source, sum(entry.file_size for entry in archive.infolist()))
            names = archive.namelist()
            other = next(filter(None, map(OTHER_ARCHIVES.get, names)), None)
            if other or "[Content_Types].xml" not in names:
                kind = other or "a zip archive"
                raise InputError(f"{source} is {kind}. Save its table as CSV or .xlsx.")
            # XlsxWriter stores 0 for each formula, and asks Excel to work them out.
            settings = archive.read(SETTINGS) if SETTINGS in names else b""
            self.uncalculated = b'fullCalcOnLoad="1"' in settings
        self.book, self.results = self.load(results=False), None

    def load(self, *, results: bool) -> Any:
        """Opens the workbook with either its formulas or their stored results."""
        import openpyxl

        return openpyxl.load_workbook(self.file, read_only=True, data_only=results)

    def read_rows(self, name: str, *, warn: bool = True) -> Iterator[Row]:
        (sheet := self.book[name]).reset_dimensions()  # some writers state a wrong size
        results: Iterator[Any] | None = None  # read alongside, from the first formula on
        for line, row in enumerate(sheet.iter_rows(), 1):
            stop_if_abandoned()
            if results is None and any(cell.data_type == "f" for cell in row):
                self.results = self.results or self.load(results=True)
                (twin := self.results[name]).reset_dimensions()
                results = twin.iter_rows(min_row=line)
            if results is None:
                values = list(map(read_shown, row))
            else:
                pairs = zip(row, next(results), strict=False)
                values = [self.read_stored(cell, result, warn) for cell, result in pairs]
            cells = list(map(self.spell_cell, values))
            self.size += CELL_BYTES * (1 + len(cells)) + sum(map(len, cells))
            check_size(self.source, self.size)
            yield line, cells

    def read_stored(self, cell: Any, result: Any, warn: bool) -> object:
        if cell.data_type != "f" or result.data_type == "str":  # a stored "" stays so
            return read_shown(result)
        self.uncalculated &= not result.value
        if result.value is not None and not self.uncalculated:
            return result.value
        if warn:
            self.blank.remarks.warn(
                "formula",
                f"Formulas such as the one in {cell.coordinate} have no stored value, and were "
                "read as missing. Open the workbook in a spreadsheet program, and save it.",
            )
        return None

    def spell_cell(self, value: object) -> str:
        if isinstance(value, float) and 1e16 <= abs(value) < 1e21:  # a long id, with no exponent
            return format(Decimal(repr(value)), "f")
        if isinstance(value, float):
            return str(value).replace(".", self.blank.decimal or ".")
        return "" if value is None else normalize("NFC", str(value))

    def rank_sheet(self, name: str) -> int:
        """Ranks a sheet: 2 for a table, 1 for a few notes, and 0 if it is empty."""
        rows = islice(self.read_rows(name, warn=False), SAMPLE_ROWS)
        filled = [cells for _, cells in rows if any(cells)]
        for line in chain(filled, zip_longest(*filled, fillvalue="")):
            if sum(bool(STARTS_AS_NUMBER.match(cell)) for cell in line) > 2:
                return 2
        has_texts = any(simplify_name(cell) in TEXTS for cells in filled[:-1][:3] for cell in cells)
        return 2 if has_texts or len(filled) >= TABLE_ROWS else int(bool(filled))

    def choose_sheet(self, asked: str | None) -> str:
        """Chooses the sheet that was asked for, else the one that opens, or the only table."""
        names: list[str] = [sheet.title for sheet in self.book.worksheets]
        shown = [name for name in names if self.book[name].sheet_state == "visible"] or names
        opened = getattr(self.book.active, "title", None)
        if asked:
            alike = [name for name in names if simplify_name(name) == simplify_name(asked)]
            fitting = [asked] if asked in names else alike
        elif len(shown) == 1:
            fitting = shown
        elif opened in shown and self.rank_sheet(opened) == 2:
            fitting = [opened]
        else:
            ranks = {name: (self.rank_sheet(name), name == opened) for name in shown}
            fitting = [name for name in shown if ranks[name] == max(ranks.values())]
        if not fitting:
            raise InputError(
                f"There is no sheet {quote_value(asked)}. It has {quote_names(names)}."
            )
        if len(fitting) > 1:
            raise InputError(
                f"The sheets {quote_names(fitting)} hold tables. Choose one with --sheet."
            )
        others = [] if asked else [name for name in shown if name != fitting[0]]
        advice = f" (--sheet picks another: {quote_names(others)})" if others else ""
        self.blank.remarks.choices["sheet"] = quote_names(fitting) + advice
        return fitting[0]


def read_workbook(
    source: Path | Body, sheet: str | None, header: bool | None, blank: Table
) -> Iterator[Table]:
    blank, fault = replace(blank, decimal=blank.decimal or "."), "is not a whole workbook"
    with open_seekable(source) as file, explain_damage(source, fault, "Save it again."):
        book = Workbook(source, file, blank)
        rows = book.read_rows(book.choose_sheet(sheet))
        sample = list(islice(rows, SAMPLE_ROWS))
        if heading := find_heading(sample, header, blank):
            yield from gather_rows(chain(sample[heading.first_line - 1 :], rows), heading)
