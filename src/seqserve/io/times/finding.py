"""Finds the columns of a table that hold its times, from their names and first rows."""

import re
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa

from ...core.calendar import infer_frequency
from ...core.errors import InputError
from ...core.frequency import IRREGULAR
from ...core.times import DAY, HOUR, Times
from ..table import simplify_name
from .columns import (
    STEP_NAMES,
    TIME_NAMES,
    TIME_PARTS,
    WORDS,
    Column,
    find_parts,
    first_texts,
    head,
    holds_dates,
    is_clock,
    is_moment,
    is_text,
    named_unit,
    part_beside_year,
    read_clocks,
    read_column,
    restarts_yearly,
    time_part,
)
from .texts import CLOCK_START, NUMBER, ON_DAY, looks_like_date, split_time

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
SPAN_STARTS = {"start", "anfang", "begin", "beginning", "from", "von", "beginn", "debut", "inicio"}
SPAN_ENDS = {"end", "ending", "stop", "finish", "to", "until", "bis", "ende", "fin", "hasta"}
STEP_WORDS = {*TIME_PARTS, "time", "step", "timestep", "period", "tick", "tag", "woche", "monat"}
COUNT_WORDS = {"nth", "n", "index", "idx", "no", "nr", "num", "number", "id", "counter", "elapsed"}
COUNT_SUFFIX = re.compile(r"(?<=[a-z]{3})(num|number|index|idx|nr|no)$")  # as in `daynum`
EXCEL_DAYS = ("1899-12-3", "1900-01-01")  # the dates of a cell that holds only a clock


def holds_clocks(column: Column) -> bool:
    kind = head(column).type
    if not (is_text(kind) or is_moment(kind)):
        return is_clock(kind) and len(head(column)) > 0 and clock_span(column) is not None
    cells = first_texts(column)
    if is_moment(kind):
        return (
            bool(cells)
            and all(cell.startswith(EXCEL_DAYS) for cell in cells)
            and stays_on_one_day(column)
        )
    bare = [found[3] for found in map(ON_DAY.fullmatch, cells) if found]
    return bool(bare) and all(map(CLOCK_START.match, bare))


def stays_on_one_day(column: Column) -> bool:
    """Whether moments on Excel's first day stay there, unlike a series that starts in 1900."""
    return bool(np.ptp(read_column(head(column)).ticks) <= 2 * DAY)


def clock_span(column: Column) -> int | None:
    """How far apart the earliest and the latest clock are; None if these are no clocks."""
    with suppress(InputError):
        clocks = read_clocks(head(column))
        if 0 <= clocks.min() <= clocks.max() <= DAY + HOUR:
            return int(np.ptp(clocks))
    return None


def find_time(columns: Mapping[str, Column]) -> tuple[str, ...]:
    """The names of the time columns among these; none if the rows are just steps in order."""
    columns = {name: column for name, column in columns.items() if len(head(column))}
    clocks = [name for name, column in columns.items() if holds_clocks(column)]
    free = {name: column for name, column in columns.items() if name not in clocks}
    dated = [name for name, column in free.items() if holds_dates(name, column)]
    parts = find_parts(free, checked=True)
    if parts.keys() >= {"year", "period"} and not restarts_yearly(
        head(free[parts["year"]]), head(free[parts["period"]])
    ):
        del parts["period"]
    finest = next((part for part in YEAR_DIVISIONS if part in parts), None)
    if dated == [parts.get("year")] and finest:
        dated = [name for name in dated if holds_dates(name, free[name], years=False)]
    if dated:
        return with_clock(choose_date(dated, free), columns)
    if "year" in parts and finest and not numbers_dates(parts[finest], free[parts[finest]]):
        used = dict.fromkeys(("year", *(() if finest in TIME_PARTS else [finest]), *TIME_PARTS))
        return tuple(parts[part] for part in used if part in parts)
    named = [name for name in columns if simplify_name(name) in TIME_NAMES]
    numbered = [name for name, column in free.items() if numbers_dates(name, column)]
    numbered.sort(key=lambda name: -len(head(free[name]).unique()))  # the finest first
    for name in [*(name for name in named if name in free), *numbered][:1]:
        return with_clock(name, columns)
    steps = [name for name in free if simplify_name(name) in STEP_NAMES]
    steps = steps or [name for name in free if named_unit(name) == time_part(name) == "year"]
    if len(steps) != 1:
        steps = [
            name
            for name, column in free.items()
            if counts_steps(name, column, loosely=len(columns) > 1)
        ]
    return tuple(named[:1] or (steps if len(steps) == 1 else ()))


def name_words(name: str) -> set[str]:
    return set(map(str.lower, WORDS.findall(COUNT_SUFFIX.sub(r" \g<0>", name[:200]))))


def counts_steps(name: str, column: Column, *, loosely: bool) -> bool:
    """Whether a column counts steps, as `Nth day`, `week_index` or `Days since launch` do.

    `loosely`, the name may have any other word, if the rows count up without fail.
    """
    words = name_words(name)
    units = {word for word in words if word.removesuffix("s") in STEP_WORDS}
    plain = words - units <= COUNT_WORDS or "since" in words
    if not units or not (plain or loosely) or (len(units) > 1 and "of" in words):
        return False
    try:
        numbers = read_column(head(column.unique() if plain else column)).ticks
    except (InputError, pa.ArrowException):
        return False
    gaps, moves = np.diff(np.unique(numbers)), np.diff(numbers)
    if len(gaps) < 2 or (numbers % 1).any():
        return False
    return bool((np.abs(moves[moves != 0]) == gaps.min()).mean() >= (0.6 if plain else 0.95))


def find_span_start(names: list[str]) -> list[str]:
    """Picks the start among columns for the start and the end of each step. Else gives them all."""
    others = [name for name in names if not name_words(name) & SPAN_ENDS]
    starts = [name for name in others if name_words(name) & SPAN_STARTS]
    return starts if starts and len(others) < len(names) else others or names


def find_restated_times(columns: Mapping[str, Column]) -> list[str]:
    """The columns that only restate the time: an end beside a start, or a counter beside dates."""
    words = {name: name_words(name) for name in columns}
    spans = any(own & SPAN_STARTS for own in words.values())
    ends = [name for name, own in words.items() if spans and own & SPAN_ENDS]
    counters = [name for name, own in words.items() if own & COUNT_WORDS and own & {"day", "week"}]
    counters = [name for name in counters if counts_steps(name, columns[name], loosely=False)]
    if counters and not any(holds_dates(*each, years=False) for each in columns.items()):
        counters = []
    return [
        name for name in ends if holds_clocks(columns[name]) or is_date(name, columns)
    ] + counters


def choose_date(dated: list[str], columns: Mapping[str, Column]) -> str:
    """The column with a usual name, the start of a span, or the one that is much the finest."""
    usual = [name for name in dated if simplify_name(name) in TIME_NAMES]
    dated = find_span_start(dated)
    if len(dated) == 1 or len(usual) == 1:
        return (usual if len(usual) == 1 else dated)[0]
    counts = sorted((len(head(columns[name]).unique()), name) for name in dated)
    if counts[-1][0] < 2 * counts[-2][0]:
        names = ", ".join(map(repr, dated[:12]))
        raise InputError(f"The columns {names} all hold times. Choose one with --time.")
    return counts[-1][1]


def numbers_dates(name: str, column: Column) -> bool:
    """Whether a column's numbers are dates, and not amounts that could be read as such."""
    unit, cells = named_unit(name), first_texts(column, 1)
    if not cells or not NUMBER.fullmatch(cells[0]) or not (unit or len(cells[0]) >= 6):
        return False
    try:
        times = read_column(head(column), unit)
    except InputError:
        return False
    if not times.dated or (times.epoch and unit not in ("date", "time")):
        return False
    distinct = np.unique(times.instants)
    if len(distinct) < (3 if unit or len(cells[0]) >= 8 else 6):
        return bool(unit) and not times.epoch and len(times) > 2 * len(distinct)
    stamped = unit in ("date", "time") and len(cells[0].partition(".")[0]) >= 8  # as events are
    return stamped or infer_frequency(Times.from_naive(distinct)) != IRREGULAR


def with_clock(date: str, columns: Mapping[str, Column]) -> tuple[str, ...]:
    """A date column, and the column that gives its rows their time of day if there is one."""
    clocks = [name for name in columns if name != date and holds_clocks(columns[name])]
    if not (hours := clocks or [name for name in columns if name != date and names_clock(name)]):
        return (date,)
    if len(hours) > 1:
        hours = [name for name in hours if names_clock(name)] or find_span_start(hours)
    if len(hours) != 1 or not is_date(date, columns) or has_own_clock(columns[date]):
        return (date,)
    if clocks:
        return date, hours[0]
    # Numbers under `hour` are clocks only if they tell the rows of one date apart.
    dates = head(columns[date])
    if len(dates.unique()) == len(dates) or not clock_span(columns[hours[0]]):
        return (date,)
    clock = read_clocks(head(columns[hours[0]]))
    if (clock % (HOUR // 12)).any():  # measured amounts
        return (date,)
    minutes = [name for name in columns if time_part(name) == "minute"]
    return date, hours[0], *minutes[:1]


def is_date(name: str, columns: Mapping[str, Column]) -> bool:
    column = columns.get(name)
    return column is not None and (holds_dates(name, column) or numbers_dates(name, column))


def names_clock(name: str) -> bool:
    return part_beside_year(name) == "hour" or simplify_name(name) == "time"


def has_own_clock(column: Column) -> bool:
    """Whether dates come with a time of day other than midnight."""
    if is_moment(head(column).type):
        return bool((read_column(head(column)).wall.view(np.int64) % DAY).any())
    clocks = (split_time(cell)[1] for cell in first_texts(column, 25))
    return any(clock.strip("0:.") and not clock.startswith("12:00") for clock in clocks)
