"""Finds the columns of a table that hold its times, from their names and first rows."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from ...core.calendar import infer_frequency
from ...core.errors import InputError
from ...core.frequency import IRREGULAR
from ...core.times import DAY, HOUR, Times
from ..table import simple
from .columns import (
    STEP_NAMES,
    TIME_NAMES,
    TIME_PARTS,
    Column,
    column_clocks,
    column_times,
    first_texts,
    head,
    holds_dates,
    is_clock,
    is_moment,
    is_text,
    named_unit,
    part_beside_year,
    restarts_yearly,
    time_part,
)
from .texts import CLOCK_START, NUMBER, ON_DAY, looks_like_date, split

__all__ = [
    "STEP_NAMES",
    "TIME_NAMES",
    "TIME_PARTS",
    "find_time",
    "holds_dates",
    "looks_like_date",
    "with_clock",
]

YEAR_DIVISIONS = ("week", "month", "quarter", "ordinal", "period")  # in order of preference
EXCEL_DAYS = ("1899-12-3", "1900-01-01")  # the dates of a cell that holds only a clock


def holds_clocks(column: Column) -> bool:
    kind = head(column).type
    if not (is_text(kind) or is_moment(kind)):
        return is_clock(kind) and len(head(column)) > 0 and clock_span(column) is not None
    cells = first_texts(column)
    if is_moment(kind):
        return bool(cells) and all(cell.startswith(EXCEL_DAYS) for cell in cells) and varies(column)
    bare = [found[3] for found in map(ON_DAY.fullmatch, cells) if found]
    return bool(bare) and all(map(CLOCK_START.match, bare))


def varies(column: Column) -> bool:
    """Whether moments on Excel's first day stay there, unlike a series that starts in 1900."""
    return bool(np.ptp(column_times(head(column)).ticks) <= 2 * DAY)


def clock_span(column: Column) -> int | None:
    """How far apart the earliest and the latest clock are; None if these are no clocks."""
    with suppress(InputError):
        clocks = column_clocks(head(column))
        if 0 <= clocks.min() <= clocks.max() <= DAY:
            return int(np.ptp(clocks))
    return None


def find_time(columns: Mapping[str, Column]) -> tuple[str, ...]:
    """The names of the time columns among these; none if the rows are just steps in order."""
    columns = {name: column for name, column in columns.items() if len(head(column))}
    clocks = [name for name, column in columns.items() if holds_clocks(column)]
    free = {name: column for name, column in columns.items() if name not in clocks}
    dated = [name for name, column in free.items() if holds_dates(name, column)]
    parts = {part_beside_year(name): name for name in reversed(free)}
    if parts.keys() >= {"year", "period"} and not restarts_yearly(
        head(free[parts["year"]]), head(free[parts["period"]])
    ):
        del parts["period"]
    finest = next((part for part in YEAR_DIVISIONS if part in parts), None)
    if dated == [parts.get("year")] and finest:
        dated = [name for name in dated if holds_dates(name, free[name], years=False)]
    if dated:
        return with_clock(main_date(dated, free), columns)
    if "year" in parts and finest and not numbers_dates(parts[finest], free[parts[finest]]):
        used = dict.fromkeys(("year", *(() if finest in TIME_PARTS else [finest]), *TIME_PARTS))
        return tuple(parts[part] for part in used if part in parts)
    named = [name for name in columns if simple(name) in TIME_NAMES]
    numbered = [name for name, column in free.items() if numbers_dates(name, column)]
    for name in [*(name for name in named if name in free), *numbered][:1]:
        return with_clock(name, columns)
    steps = [name for name in free if simple(name) in STEP_NAMES]
    steps = steps or [name for name in free if named_unit(name) == time_part(name) == "year"]
    return tuple(named[:1] or (steps if len(steps) == 1 else ()))


def main_date(dated: list[str], columns: Mapping[str, Column]) -> str:
    """The column with a usual name, or the one that is much finer than the others."""
    usual = [name for name in dated if simple(name) in TIME_NAMES]
    if len(dated) == 1 or len(usual) == 1:
        return (usual or dated)[0]
    counts = sorted((len(head(columns[name]).unique()), name) for name in dated)
    if counts[-1][0] < 2 * counts[-2][0]:
        names = ", ".join(map(repr, dated[:12]))
        raise InputError(f"The columns {names} all hold times. Choose one with --time.")
    return counts[-1][1]


def numbers_dates(name: str, column: Column) -> bool:
    """Whether a column's numbers are dates, and not amounts that could be read as such."""
    unit, cells = named_unit(name), first_texts(column, 1)
    if not cells or not NUMBER.fullmatch(cells[0]) or not (unit or len(cells[0]) >= 8):
        return False
    try:
        times = column_times(head(column), unit)
    except InputError:
        return False
    if not times.dated or (times.epoch and unit not in ("date", "time")):
        return False
    distinct = np.unique(times.instants)
    if len(distinct) < 3:
        return bool(unit) and not times.epoch and len(times) > 2 * len(distinct)
    return infer_frequency(Times.plain(distinct)) != IRREGULAR


def with_clock(date: str, columns: Mapping[str, Column]) -> tuple[str, ...]:
    """A date column, and the column that gives its rows their time of day if there is one."""
    clocks = [name for name in columns if name != date and holds_clocks(columns[name])]
    if not (hours := clocks or [name for name in columns if name != date and names_clock(name)]):
        return (date,)
    if len(hours) > 1:
        hours = [name for name in hours if names_clock(name)]
    if len(hours) != 1 or not is_date(date, columns) or has_own_clock(columns[date]):
        return (date,)
    if clocks:
        return date, hours[0]
    # Numbers under `hour` are clocks only if they tell the rows of one date apart.
    dates = head(columns[date])
    if len(dates.unique()) == len(dates) or not clock_span(columns[hours[0]]):
        return (date,)
    clock = column_clocks(head(columns[hours[0]]))
    if (clock % (HOUR // 12)).any():  # measured amounts
        return (date,)
    minutes = [name for name in columns if time_part(name) == "minute"]
    return date, hours[0], *minutes[:1]


def is_date(name: str, columns: Mapping[str, Column]) -> bool:
    column = columns.get(name)
    return column is not None and (holds_dates(name, column) or numbers_dates(name, column))


def names_clock(name: str) -> bool:
    return time_part(name) == "hour" or simple(name) == "time"


def has_own_clock(column: Column) -> bool:
    """Whether dates come with a time of day other than midnight."""
    if is_moment(head(column).type):
        return bool((column_times(head(column)).wall.view(np.int64) % DAY).any())
    clocks = (split(cell)[1] for cell in first_texts(column, 25))
    return any(clock.strip("0:.") and not clock.startswith("12:00") for clock in clocks)
