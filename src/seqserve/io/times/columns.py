"""Times that a table holds in its header, or in one or more of its columns."""

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.errors import InputError
from ...core.times import DAY, MOMENT, Times
from ..options import Reading
from .arrow import (
    Column,
    as_texts,
    column_clocks,
    column_times,
    is_moment,
    period_starts,
    unwrapped,
)
from .clocks import rounded
from .errors import CellError
from .fields import as_times
from .finding import holds_dates
from .names import named_unit, part_beside_year, time_part
from .parts import from_parts
from .texts import parse_texts, split
from .zones import localized

__all__ = ["header_times", "period_starts", "table_times"]


def header_times(names: list[str], reading: Reading) -> Times | None:
    """The times of a table with one step a column. None if the names only count the steps."""
    try:
        return finished(parse_texts(names, date_format=reading.date_format), reading)
    except CellError as error:
        if not any(mark in names[-1] for mark in "-/. "):
            return None  # V1, V2, ...
        raise InputError(f"The name of column {names[error.position]!r} {error}") from None


def table_times(
    columns: Mapping[str, Column],
    reading: Reading,
    row_name: Callable[[int], object] = lambda row: row + 1,
) -> Times:
    """The times in one column, in a date and a clock column, or in columns of year, month, ..."""
    if not len(next(iter(columns.values()))):
        return Times.plain(np.empty(0, MOMENT))
    try:
        return finished(combined(columns, reading.date_format), reading)
    except CellError as error:
        names = ", ".join(map(repr, columns))
        raise InputError(f"Row {row_name(error.position)}, column {names} {error}") from None


def finished(times: Times, reading: Reading) -> Times:
    times = rounded(times)
    return localized(times, reading.time_zone) if reading.time_zone and times.dated else times


def combined(columns: Mapping[str, Column], date_format: str | None) -> Times:
    (name, first), *others = columns.items()
    if not others:
        return column_times(first, named_unit(name), date_format)
    if all(map(part_beside_year, columns)) and not holds_dates(name, first, years=False):
        return from_parts(columns)
    if len(others) == 1 and not holds_dates(name, first) and holds_dates(*others[0]):
        (name, first), others = others[0], [(name, first)]
    clocks = dict(others)
    has_clock = date_format and any(code in date_format for code in ("%H", "%I"))
    if (len(clocks) == 1 or are_parts(clocks)) and (is_moment(first.type) or not has_clock):
        days = column_times(first, "date", date_format)
        if days.dated and days.zone is None and not split(str(others[0][1][0]))[2]:
            clock = others[0][1] if len(clocks) == 1 else joined(clocks, ":", width=2)
            return as_times(days.ticks // DAY, column_clocks(clock))
    return column_times(joined(columns, " "), date_format=date_format)


def are_parts(columns: Mapping[str, Column]) -> bool:
    return list(map(time_part, columns)) in (["hour", "minute"], ["hour", "minute", "second"])


def joined(columns: Mapping[str, Column], mark: str, width: int = 0) -> Column:
    """Each row's cells as one text, with zeros before those that are not `width` long."""
    texts = [pc.utf8_lpad(as_texts(unwrapped(each)), width, "0") for each in columns.values()]
    return pc.binary_join_element_wise(*texts, pa.scalar(mark, pa.large_string()))
