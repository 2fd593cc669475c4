"""Finds the columns of a table that hold its times, from their names and first rows."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa

from ..core.arrays import Array
from ..core.calendar import infer_frequency
from ..core.errors import InputError
from ..core.frequency import IRREGULAR
from ..core.times import DAY, HOUR, MOMENT, Times
from .table import is_text, quote_names, simplify_name
from .time_columns import (
    TIME_PARTS,
    WORDS,
    Cells,
    as_moments,
    find_parts,
    holds_dates,
    is_clock,
    is_moment,
    list_first_texts,
    named_unit,
    read_clocks,
    read_column,
    take_sample,
    time_part,
)
from .times import CLOCK_START, NUMBER, ON_DAY, split_time

TIME_NAMES = ("ds", "timestamp", "datetime", "date", "time")
STEP_NAMES = ("t", "step", "period", "epoch", "timeidx", "year", "month", "week", "day", "hour")
YEAR_DIVISIONS = ("week", "month", "quarter", "ordinal", "period")  # in order of preference
SPAN_STARTS = {"start", "anfang", "begin", "beginning", "from", "von", "beginn", "debut", "inicio"}
SPAN_ENDS = {"end", "ending", "stop", "finish", "to", "until", "bis", "ende", "fin", "hasta"}
STEP_WORDS = {*TIME_PARTS, "time", "step", "timestep", "period", "tick", "tag", "woche", "monat"}
COUNT_WORDS = {"nth", "n", "index", "idx", "no", "nr", "num", "number", "id", "counter", "elapsed"}
COUNT_SUFFIX = re.compile(r"(?<=[a-z]{3})(num|number|index|idx|nr|no)$")  # as in `daynum`
PERIOD_NUMBER = re.compile(r"[A-Za-z ]{0,7}\d\d?(\.0)?")
EXCEL_DAYS = np.array(["1899-12-30", "1900-01-02"], MOMENT)  # where a cell with only a clock lies


def name_words(name: str) -> set[str]:
    return set(map(str.lower, WORDS.findall(COUNT_SUFFIX.sub(r" \g<0>", name[:200]))))


def find_time(columns: Cells) -> tuple[str, ...]:
    """Finds the time columns among these; none if the rows are just steps in order."""
    columns = {name: column for name, column in columns.items() if len(take_sample(column))}
    free = {name: column for name, column in columns.items() if not holds_clocks(column)}
    parts = find_parts(free, checked=True)
    if parts.keys() >= {"year", "period"} and not restarts_yearly(
        free[parts["year"]], free[parts["period"]]
    ):
        del parts["period"]
    finest = next((part for part in YEAR_DIVISIONS if part in parts), None)
    dated = [name for name, column in free.items() if holds_dates(name, column)]
    if dated == [parts.get("year")] and finest:
        dated = [name for name in dated if holds_dates(name, free[name], years=False)]
    if dated:
        return with_clock(choose_date(dated, free), columns)
    if "year" in parts and finest and not numbers_dates(parts[finest], free[parts[finest]]):
        used = dict.fromkeys(("year", *(() if finest in TIME_PARTS else [finest]), *TIME_PARTS))
        return tuple(parts[part] for part in used if part in parts)
    named = [name for name in columns if simplify_name(name) in TIME_NAMES]
    numbered = [name for name, column in free.items() if numbers_dates(name, column)]
    numbered.sort(key=lambda name: -len(take_sample(free[name]).unique()))  # the finest first
    if dated := [name for name in named if name in free] + numbered:
        return with_clock(dated[0], columns)
    steps = [name for name in free if simplify_name(name) in STEP_NAMES]
    steps = steps or [name for name in free if named_unit(name) == time_part(name) == "year"]
    if len(steps) != 1:
        steps = [name for name in free if counts_steps(name, free[name], loosely=len(columns) > 1)]
    return tuple(named[:1] or (steps if len(steps) == 1 else ()))


def holds_clocks(column: pa.Array) -> bool:
    if is_text(column):
        bare = [found[3] for found in map(ON_DAY.fullmatch, list_first_texts(column)) if found]
        return bool(bare) and all(map(CLOCK_START.match, bare))
    if is_moment(column) and len(moments := as_moments(take_sample(column))):
        return bool(EXCEL_DAYS[0] <= moments.min() <= moments.max() < EXCEL_DAYS[1])
    return is_clock(column) and len(sample_clocks(column)) > 0


def sample_clocks(column: pa.Array) -> Array:
    """Reads the first rows as clocks. Gives none if they are no clocks."""
    with suppress(ValueError):
        clocks = read_clocks(take_sample(column))
        if 0 <= clocks.min() <= clocks.max() <= DAY + HOUR:
            return clocks
    return np.zeros(0, np.int64)


def restarts_yearly(years: pa.Array, periods: pa.Array) -> bool:
    """Whether these are numbers within a year, and not amounts, categories or one long count."""
    pairs = set(
        zip(
            take_sample(years).to_pylist(), map(str, take_sample(periods).to_pylist()), strict=False
        )
    )
    own_years, own_periods = map(set, zip(*pairs, strict=True))
    restarts = len(own_years) == 1 or len(own_periods) < len(pairs)
    return restarts and len(own_periods) > 1 and all(map(PERIOD_NUMBER.fullmatch, own_periods))


def counts_steps(name: str, column: pa.Array, *, loosely: bool) -> bool:
    """Whether a column counts steps, as `Nth day`, `week_index` or `Days since launch` do.

    `loosely`, the name may have any other word, if the rows count up without fail.
    """
    words = name_words(name)
    units = {word for word in words if word.removesuffix("s") in STEP_WORDS}
    plain = words - units <= COUNT_WORDS or "since" in words
    if not units or not (plain or loosely) or (len(units) > 1 and "of" in words):
        return False
    try:
        numbers = read_column(take_sample(column.unique() if plain else column)).ticks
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


def find_restated_times(columns: Cells) -> list[str]:
    """Finds what only restates the time: an end beside a start, or a counter beside dates."""
    words = {name: name_words(name) for name in columns}
    spans = any(own & SPAN_STARTS for own in words.values())
    ends = [name for name, own in words.items() if spans and own & SPAN_ENDS]
    counters = [name for name, own in words.items() if own & COUNT_WORDS and own & {"day", "week"}]
    counters = [name for name in counters if counts_steps(name, columns[name], loosely=False)]
    if counters and not any(holds_dates(*each, years=False) for each in columns.items()):
        counters = []
    return [n for n in ends if holds_clocks(columns[n]) or is_date(n, columns[n])] + counters


def choose_date(dated: list[str], columns: Cells) -> str:
    """Chooses the column with a usual name, the start of a span, or much the finest one."""
    usual = [name for name in dated if simplify_name(name) in TIME_NAMES]
    dated = find_span_start(dated)
    if len(dated) == 1 or len(usual) == 1:
        return (usual if len(usual) == 1 else dated)[0]
    counts = sorted((len(take_sample(columns[name]).unique()), name) for name in dated)
    if counts[-1][0] < 2 * counts[-2][0]:
        raise InputError(
            f"The columns {quote_names(dated)} all hold times. Choose one with --time."
        )
    return counts[-1][1]


def numbers_dates(name: str, column: pa.Array) -> bool:
    """Whether a column's numbers are dates, and not amounts that could be read as such."""
    unit, cells = named_unit(name), [] if is_moment(column) else list_first_texts(column, 1)
    if not cells or not NUMBER.fullmatch(cells[0]) or not (unit or len(cells[0]) >= 6):
        return False
    try:
        times = read_column(take_sample(column), unit)
    except InputError:
        return False
    if not times.dated or (times.epoch and unit not in ("date", "time")):
        return False
    distinct = np.unique(times.instants)
    if len(distinct) < (3 if unit or len(cells[0]) >= 8 else 6):
        return bool(unit) and not times.epoch and len(times) > 2 * len(distinct)
    stamped = unit in ("date", "time") and len(cells[0].partition(".")[0]) >= 8  # as events are
    return stamped or infer_frequency(Times.from_naive(distinct)) != IRREGULAR


def with_clock(date: str, columns: Cells) -> tuple[str, ...]:
    """Gives a date column, and the column with its rows' time of day if there is one."""
    others = [name for name in columns if name != date]
    clocks = [name for name in others if holds_clocks(columns[name])]
    named = [
        n for n in others if time_part(n, beside_year=True) == "hour" or simplify_name(n) == "time"
    ]
    hours = clocks or named
    if len(hours) > 1:
        hours = [name for name in hours if name in named] or find_span_start(hours)
    if len(hours) != 1 or date not in columns or not is_bare_date(date, columns[date]):
        return (date,)
    if clocks:
        return date, hours[0]
    # Numbers under `hour` are clocks only if they tell one date's rows apart, and are round.
    dates, times = take_sample(columns[date]), sample_clocks(columns[hours[0]])
    if len(dates.unique()) == len(dates) or len(set(times)) < 2 or (times % (HOUR // 12)).any():
        return (date,)
    return date, hours[0], *[name for name in columns if time_part(name) == "minute"][:1]


def is_date(name: str, column: pa.Array) -> bool:
    return holds_dates(name, column) or numbers_dates(name, column)


def is_bare_date(name: str, column: pa.Array) -> bool:
    """Whether a column holds dates with no time of day other than midnight."""
    if is_moment(column):
        return not read_column(take_sample(column)).clocks.any()
    clocks = (split_time(cell)[1] for cell in list_first_texts(column, 25))
    timed = any(clock.strip("0:.") and not clock.startswith("12:00") for clock in clocks)
    return not timed and is_date(name, column)
