"""The one reader of tables: delimited text, JSON Lines, Excel, Parquet and data frames."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from ..data.errors import InputError
from .delimited import Row, delimited_rows, open_text
from .header import first_row, is_header, simple
from .numbers import column_numbers, decimal_mark, holds_numbers
from .options import Source

CHUNK_CELLS = 200_000
SAMPLE_ROWS = 100
MAX_COLUMNS = 100_000
MAX_PADDING = 50  # a table may be this many times larger than the cells it was given
JSON_LINES = (".jsonl", ".ndjson")


def read_table(source: Source, *, text: bool = False, header: bool | None = None) -> pd.DataFrame:
    """A table whose index holds each row's number in the file.

    With `text`, a file's cells keep their spelling, and an empty one is None. Without it, columns
    that hold only numbers become float64. Where no header names the columns, they are "1", "2",
    ... and `attrs["header"]` is False.
    """
    table = join_chunks(list(read_chunks(source, header=header)))
    if text:
        return table
    columns: dict[str, Any] = {}
    for name, column in table.items():
        columns[str(name)] = column
        if column.dtype == object and holds_numbers(column):
            with suppress(InputError):
                columns[str(name)] = column_numbers(column)
    typed = pd.DataFrame(columns, table.index)
    typed.attrs = table.attrs
    return typed


def join_chunks(chunks: list[pd.DataFrame]) -> pd.DataFrame:
    if len(chunks) == 1:
        return chunks[0]
    width = max(chunk.shape[1] for chunk in chunks)
    check_padding(sum(map(len, chunks)), width, sum(chunk.size for chunk in chunks))
    table = pd.concat(chunks)
    table.attrs = chunks[0].attrs
    return table


def read_chunks(source: Source, *, header: bool | None = None) -> Iterator[pd.DataFrame]:
    """`read_table(text=True)` in pieces of bounded size: at least one, and none empty."""
    name = str(source) if isinstance(source, Path) else "The table"
    empty = True
    try:
        for chunk in chunks_of(source, header):
            if len(chunk):
                empty = False
                yield chunk
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text. Save it as CSV UTF-8.") from None
    if empty:
        raise InputError(f"{name} has no rows of data. Check that it was saved whole.")


def chunks_of(source: Source, header: bool | None) -> Iterable[pd.DataFrame]:
    if isinstance(source, pd.DataFrame):
        return [adopt(source)]
    if isinstance(source, Path):
        suffix = source.suffix.lower()
        if suffix in (".parquet", ".pq"):
            return parquet_chunks(source)
        if suffix in JSON_LINES:
            return json_chunks(source)
        if suffix in (".xlsx", ".xlsm"):
            return text_chunks(excel_rows(source), header, ".")
        if suffix in (".xls", ".ods"):
            raise InputError(f"{source} is in a format that is not read. Save it as .xlsx or CSV.")
    separator, rows = delimited_rows(source)
    return text_chunks(rows, header, "." if separator == "," else None)


def adopt(frame: pd.DataFrame, first: int = 1) -> pd.DataFrame:
    """A user's frame, with its dates or named index as columns. The frame is left unchanged."""
    dated = isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex)
    names = [name for name in frame.index.names if name is not None]
    if dated and not names and "time" not in frame.columns:
        frame, names = frame.rename_axis("time"), ["time"]
    frame = frame.reset_index(drop=not names or any(name in frame.columns for name in names))
    header = not frame.columns.equals(pd.RangeIndex(frame.shape[1]))
    frame.columns = pd.Index(column_names([str(name).strip() for name in frame.columns]))
    frame.index = pd.RangeIndex(first, first + len(frame))
    frame.attrs = {"header": header, "decimal": None}
    return frame


def parquet_chunks(path: Path) -> Iterator[pd.DataFrame]:
    from pyarrow import ArrowException, parquet

    try:
        with path.open("rb") as raw, parquet.ParquetFile(raw) as file:
            first = 1
            for batch in file.iter_batches(max(1, CHUNK_CELLS // max(1, len(file.schema)))):
                yield adopt(batch.to_pandas(), first)
                first += len(batch)
    except ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Save it again.") from None


def excel_rows(path: Path) -> Iterator[Row]:
    import openpyxl

    with path.open("rb") as file:
        try:
            sheet = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets[0]
            sheet.reset_dimensions()  # some writers state a wrong size
            for line, cells in enumerate(sheet.iter_rows(values_only=True), 1):
                yield line, ["" if cell is None else str(cell).strip() for cell in cells]
        except (BadZipFile, KeyError, SyntaxError, ValueError) as error:
            raise InputError(f"{path} is not a whole workbook ({error}). Save it again.") from None


def json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Each line's number and value."""
    with open_text(path) as file:
        for line, text in enumerate(file, 1):
            if text.strip():
                try:
                    yield line, json.loads(text)
                except (ValueError, RecursionError) as error:
                    raise InputError(
                        f"Line {line} of {path} is not JSON ({error}). Put one value on each line."
                    ) from None


def json_chunks(path: Path) -> Iterator[pd.DataFrame]:
    lines = json_lines(path)
    while records := dict(islice(lines, CHUNK_CELLS // 20)):
        for line, record in records.items():
            if not isinstance(record, dict):
                raise InputError(f'Line {line} of {path} is not an object. Write {{"name": ...}}.')
        width = len({name for record in records.values() for name in record})
        check_padding(len(records), width, sum(map(len, records.values())))
        chunk = pd.DataFrame(list(records.values()), index=list(records), dtype=object)
        chunk = chunk.where(chunk.notna(), None)
        chunk.columns = pd.Index(column_names(list(chunk.columns)))
        chunk.attrs = {"header": True, "decimal": None}
        yield chunk


def text_chunks(
    rows: Iterator[Row], header: bool | None, mark: str | None
) -> Iterator[pd.DataFrame]:
    """`mark` is the decimal mark where no cell shows it."""
    sample = list(islice(rows, SAMPLE_ROWS))
    sample = [row for row in sample[first_row([cells for _, cells in sample]) :] if any(row[1])]
    if not sample:
        return
    first, *below = (cells for _, cells in sample)
    if header is None:
        header = is_header(first, below)
    mark = decimal_mark(chain.from_iterable(below if header else [first, *below])) or mark
    names = None
    if header:
        used = max(len(trimmed(cells)) for cells in (first, *below))
        names = column_names(first[:used])
    batch: list[Row] = []
    size = 0
    for line, cells in chain(sample[header:], rows):
        if cells := trimmed(cells):
            batch.append((line, cells))
            size += len(cells)
        if size >= CHUNK_CELLS:
            yield text_chunk(batch, names, mark)
            batch, size = [], 0
    if batch:
        yield text_chunk(batch, names, mark)


def trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells.pop()
    return cells


def text_chunk(rows: list[Row], names: list[str] | None, mark: str | None) -> pd.DataFrame:
    line, widest = max(rows, key=lambda row: len(row[1]))
    if names and len(widest) > len(names):
        raise InputError(
            f"Row {line} has {len(widest)} cells, and the header has {len(names)}. "
            "Put quotes around a cell that holds the separator."
        )
    columns = names or column_names([""] * len(widest))
    check_padding(len(rows), len(columns), sum(len(cells) for _, cells in rows))
    grid = np.full((len(rows), len(columns)), None)
    for index, (_, cells) in enumerate(rows):
        grid[index, : len(cells)] = cells
    grid[grid == ""] = None
    chunk = pd.DataFrame(grid, [line for line, _ in rows], columns, dtype=object)
    chunk.attrs = {"header": names is not None, "decimal": mark}
    return chunk


def check_padding(rows: int, width: int, cells: int) -> None:
    if rows * width > MAX_PADDING * max(cells, CHUNK_CELLS):
        raise InputError(
            f"The table has {width:,} columns, and most rows fill under 2% of them. "
            "Write one value a row instead, with a column that names its series."
        )


def column_names(cells: list[str]) -> list[str]:
    if len(cells) > MAX_COLUMNS:
        raise InputError(f"The table has over {MAX_COLUMNS:,} columns. Write one step a row.")
    names = [cell or str(position) for position, cell in enumerate(cells, 1)]
    if cells[:1] == [""] and "1" in cells:  # pandas' row numbers, beside numbered columns
        names[0] = "Unnamed: 0"
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InputError(f"{count} columns are named {name!r}. Give each its own name.")
    return names


def match_column(table: pd.DataFrame, *names: str) -> str | None:
    """The column with the first of these names that is there, in any case and spacing."""
    loose = {simple(column): str(column) for column in reversed(table.columns)}
    found = (name if name in table.columns else loose.get(simple(name)) for name in names)
    return next(filter(None, found), None)


def find_column(table: pd.DataFrame, name: str) -> str:
    if (found := match_column(table, name)) is None:
        raise InputError(f"There is no column {name!r}. The columns are {listed(table.columns)}.")
    return found


def listed(names: Iterable[object], limit: int = 12) -> str:
    """Names for a message."""
    shown = [repr(str(name)[:40]) for name in islice(names, limit + 1)]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "")
