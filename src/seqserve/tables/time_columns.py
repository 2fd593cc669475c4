"""Times that a table holds in its header, or in one or more of its columns."""

from typing import Any

import numpy as np
import pandas as pd

from ..data.errors import InputError
from ..data.times import Times
from .dates import CellError, parse_times
from .header import simple
from .layouts import TIME_PARTS
from .numbers import column_numbers, holds_numbers, is_missing
from .options import Reading
from .table import listed

DATE_NAMES = ("date", "datetime", "ds")
SERIAL_DAYS = (20_000, 80_000)  # 1954 to 2119


def header_times(names: list[str], reading: Reading) -> Times | None:
    try:
        return parse_times(names, reading.date_format, reading.time_zone)
    except CellError as error:
        if not any(mark in names[-1] for mark in "-/. "):
            return None  # V1, V2, ...
        raise InputError(f"The name of column {names[error.position]!r} {error}") from None


def table_times(table: pd.DataFrame, reading: Reading) -> Times:
    """The times in one column, in a date and a clock column, or in columns of year, month, ..."""
    cells: Any = table.iloc[:, 0]
    if table.shape[1] > 1 and {simple(name) for name in table.columns} <= set(TIME_PARTS):
        cells = times_from_parts(table)
    elif table.shape[1] > 1:
        cells = [" ".join(map(str, row)) for row in table.itertuples(index=False)]
    elif simple(cells.name) in DATE_NAMES and holds_numbers(cells) and not reading.date_format:
        cells = from_serials(cells)
    try:
        return parse_times(cells, reading.date_format, reading.time_zone)
    except CellError as error:
        where = f"Row {table.index[error.position]}, column {listed(table.columns)}"
        raise InputError(f"{where} {error}") from None


def from_serials(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """A spreadsheet counts days, and shows that count once a cell has lost its format."""
    days = pd.to_numeric(column.astype(str).str.replace(",", "."), errors="coerce")
    if not days.between(*SERIAL_DAYS).all():
        return column
    return pd.to_datetime(days, unit="D", origin="1899-12-30").dt.round("s")


def times_from_parts(table: pd.DataFrame) -> "pd.Series[Any]":
    parts: dict[str, Any] = {"month": 1, "day": 1}
    for name, column in table.items():
        part = simple(name)
        if holds_numbers(column):
            parts[part] = column_numbers(column)
        elif part == "month":
            short = column.map(lambda cell: None if is_missing(cell) else str(cell)[:3])
            parts[part] = pd.to_datetime(short, format="%b", errors="coerce").dt.month.to_numpy()
        else:  # as in Q1
            parts[part] = column_numbers(column.map(lambda cell: str(cell).lstrip("Qq")))
    if (quarter := parts.pop("quarter", None)) is not None and np.isscalar(parts["month"]):
        parts["month"] = 3 * quarter - 2
    if "year" not in parts:
        raise InputError(f"The time columns {listed(table.columns)} need a year. Add it to --time.")
    frame = pd.DataFrame(parts)
    return pd.to_datetime(frame.where(frame.abs() < 10_000), errors="coerce")
