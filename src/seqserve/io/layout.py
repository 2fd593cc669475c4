"""Works out what each column of a forecasting table is for."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, combinations

import numpy as np
import pyarrow as pa

from ..core.arrays import Array
from ..core.calendar import infer_frequency
from ..core.errors import InputError
from ..core.frequency import IRREGULAR
from ..core.panel import Columns, Panel
from ..core.times import DAY, HOUR, MOMENT, Times
from .cells import count_distinct, is_unique
from .formats.reading import FILE_COLUMN, read_pieces
from .numbers import holds_numbers, is_empty
from .options import Reading, Source
from .roles import (
    NUMBERED,
    SERIES_IDS,
    Names,
    drop_columns,
    find_series_id,
    in_step_order,
    is_counter,
    other_columns,
    role_columns,
)
from .table import Remarks, Table, as_arrow, is_nested, is_text, quote_names, simplify_name
from .tidying import drop_empty_series, tidy_pieces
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
from .times import CLOCK_START, MONTH_DOT_YEAR, NUMBER, ON_DAY, looks_like_date, split_time

ROW_COLUMNS = Columns(targets=("y",), channels=("y",))
MAX_CATEGORIES = 64
EDGE_COLUMNS = 50
DATE_PARTS = ("year", "quarter", "month", "week", "day")
USUAL_TARGETS = ("y", "target", "OBS_VALUE")
OUTCOME_NAME = re.compile(
    r"sales|sold|demand|units|quantity|qty|orders|revenue|load|consumption|usage|visit|bookings"
)
COVARIATE_NAME = re.compile(
    r"price|promo|discount|holiday|event|campaign|spend|budget|open|closed|weekend"
    r"|temp|humid|wind|rain|precip|weather|forecast"
)
PRICE_NAME = re.compile(r"^(?!.*forecast).*price")
# A year or a month as a column's name: 2023, X2023 from R, 2023 [YR2023], 202301.
YEAR_NAME = re.compile(
    r"([XY]|YR)?((?:1[6-9]|20)\d\d(?:(?:0[1-9]|1[0-2])(?:[0-3]\d)?)?)(?:\.0| \[YR\d+])?"
)
BUCKET = re.compile(r".*(bucket|shard|part|partition|batch|chunk)(id|no)?")  # they name no series
COUNT = "count"  # the target that counts a table's rows
LABEL_NAME = re.compile(  # of a column of numbers that are not amounts
    r"(?i:(^|[ _.-])(id|key|no|nr|number|code)$|^(receipt|invoice|order|customer)$)"
    r"|[a-z](Id|ID|No)$"
)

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


@dataclass(frozen=True)
class Layout:
    own: Columns  # by the table's names
    columns: Columns  # the same by the model's names, where it has several
    ignored: Names = ()
    steps: Names = ()  # with one series a row: the columns of its values,
    times: Names = ()  # their times as texts, unless their names only count,
    labels: Names = ()  # the other columns,
    row_id: Names = ()  # and those of them that name a row
    remarks: Remarks = field(default_factory=Remarks, compare=False)

    def describe(self, panels: Sequence[Panel]) -> str:
        """Says what was inferred, for the user to check."""
        roles = {
            "time": self.columns.time,
            "id": self.columns.id,
            "targets": () if self.steps else self.columns.targets,
            "past covariates": self.columns.past,
            "known in advance": self.columns.future,
            "ignored": self.ignored,
        }
        parts = [f"{role}: {quote_names(names)}" for role, names in roles.items() if names]
        parts = parts or ["one series a row"]
        parts += [f"id: {quote_names(self.row_id)}"] if self.row_id else []
        if steps := list(dict.fromkeys(str(each.frequency) for each in panels if each.frequency)):
            parts.append(f"frequency: {', '.join(steps[:4])}{', ...' if steps[4:] else ''}")
        return f"Layout: {'; '.join(parts + self.remarks.describe())}."


def open_series(
    source: Source | Table, reading: Reading, model: Columns | None
) -> tuple[Layout, Iterator[Table]]:
    """Gives the layout that the first piece of a table shows, and all of its pieces."""
    lone = not model or len(model.channels) == 1
    if isinstance(source, Table):
        pieces = iter([source])
    else:
        pieces = tidy_pieces(
            read_pieces(source, reading, lone=lone, name_files=True), reading, lone
        )
    if reading.aggregate == "count" and not reading.target:
        pieces, reading = map(add_count, pieces), reading.model_copy(update={"target": (COUNT,)})
    first = next(pieces)
    unused, pieces = find_unused(first, reading, model), chain([first], pieces)
    layout = find_layout(drop_columns(first, unused), reading, model)
    layout = replace(layout, ignored=(*layout.ignored, *unused))
    if layout.times and layout.row_id:
        pieces = (drop_empty_series(piece, layout.steps, layout.row_id) for piece in pieces)
    return layout, pieces


def add_count(table: Table) -> Table:
    return replace(table, columns=table.columns | {COUNT: as_arrow(np.ones(len(table)))})


def find_unused(table: Table, reading: Reading, model: Columns | None) -> list[str]:
    """Finds the columns to leave out: restated times, and what describes a single transaction."""
    flags = (*reading.target, *reading.future, *reading.static)
    stored = (*model.id, *model.time, *model.channels, *model.categorical) if model else ()
    time = role_columns(table, reading.time)
    named = {*map(table.match, (*flags, *stored)), *role_columns(table, reading.id), *time}
    ends = [name for name in find_restated_times(table.columns) if name not in named]
    free = drop_columns(table, (*ends, *map(table.match, flags)))
    if not reading.aggregate or not (time := time or find_time(free.columns)):
        return ends
    usual = table.match(*SERIES_IDS)
    if usual and count_distinct(table, usual) <= len(table) / 2:
        named.add(usual)
    details = [
        name
        for name in other_columns(table, (*named, *time, *ends))
        if COUNT in reading.target or LABEL_NAME.search(name) or not holds_numbers(table[name])
    ]
    # Labels name series only where the table has about one row for each label and time.
    times = count_distinct(table, *time)
    labels = [
        name
        for name in details
        if not is_nested(table[name]) and count_distinct(table, name) * times <= 2 * len(table)
    ]
    if times > 0.8 * len(table) or not is_unique(table, *labels, *time):
        labels = []
    return ends + [name for name in details if name not in labels]


def find_layout(table: Table, reading: Reading, model: Columns | None) -> Layout:
    steps = [] if reading.target or reading.time else find_step_columns(table)
    if not steps:
        own = infer_columns(table, reading, model)
        used = (name for names in own.model_dump().values() for name in names)
        columns = model if model and len(model.channels) > 1 else own
        return Layout(own, columns, tuple(other_columns(table, used)), remarks=table.remarks)
    if model and (len(model.channels) > 1 or model.categorical):
        raise InputError(
            f"The table has one series a row, and the model takes {quote_names(model.channels)}. "
            "Give it a column for each."
        )
    labels = tuple(other_columns(table, steps))
    layout = Layout(
        ROW_COLUMNS, ROW_COLUMNS, (), tuple(steps), labels=labels, remarks=table.remarks
    )
    times = tuple(find_years(table).values())
    if not times and (names_time(steps[0]) or not NUMBERED.fullmatch(steps[0])):
        times = layout.steps
    row_id = role_columns(table, reading.id) or find_row_id(table, labels)
    return replace(layout, times=times, row_id=row_id)


def find_row_id(table: Table, labels: Names) -> Names:
    """Finds the fewest columns that tell the rows apart, such as a country and an indicator."""
    words = [name for name in labels if not is_empty(table[name]) and not is_nested(table[name])]
    choices = chain(zip(words), combinations(words[:8], 2), combinations(words[:8], 3))
    return next((names for names in choices if is_unique(table, *names)), labels[:1])


def find_years(table: Table) -> dict[str, str]:
    """Finds the columns that are named by a year or a month in digits, and those digits."""
    found = [match for match in map(YEAR_NAME.fullmatch, table.names) if match]
    if len(found) < 3 or not table.header or f"{found[0][1] or ''}1599" in table.columns:
        return {}  # the last case is a long count of steps
    return {match[0]: match[2] for match in found}


def names_time(name: str) -> bool:
    """Whether a column is named by a time. As a cell, `01.2024` could be an amount."""
    return looks_like_date(name) or bool(MONTH_DOT_YEAR.fullmatch(name))


def find_step_columns(table: Table) -> list[str]:
    """Finds the columns that hold the steps, if the table has one series a row."""
    names = table.names
    if len(names) < 4:
        return []
    if years := list(find_years(table)):
        timed = has_time_column(table, other_columns(table, years))
        return years if not timed or len(years) > len(table) else []
    if sum(map(names_time, names[-5:])) > 1:
        return list(filter(names_time, names))
    names = in_step_order(names)
    numbered = [NUMBERED.fullmatch(name) for name in names]
    start = len(names) - 1
    while start and (one := numbered[start - 1]) and (other := numbered[start]):
        if one[1] != other[1] or int(one[2]) + 1 != int(other[2]):
            break
        start -= 1
    while start < len(names) and not holds_numbers(table[names[start]]):
        start += 1
    labels, steps = names[:start], names[start:]
    if len(steps) < 3 or has_time_column(table, labels):
        return []
    named = any(
        not holds_numbers(table[name]) or simplify_name(name) in SERIES_IDS for name in labels
    )
    return steps if (named and is_unique(table, *labels)) or len(steps) > len(table) else []


def has_time_column(table: Table, names: Sequence[str]) -> bool:
    usual = (*TIME_NAMES, *STEP_NAMES)
    return any(simplify_name(name) in usual or holds_dates(name, table[name]) for name in names)


def choose_time(table: Table, reading: Reading, model: Columns | None, taken: Names) -> Names:
    """Chooses the time columns: a flag's, the model's, or the likeliest that are not `taken`."""
    time = role_columns(table, reading.time, model.time if model else ())
    nested = [name for name in table.names if is_nested(table[name])]
    free = drop_columns(table, (*taken, *nested))
    if model and len(time) == 1 and not reading.time:  # the model's dates, with this table's clocks
        used = map(table.match, (*model.id, *model.channels, *model.categorical))
        return with_clock(time[0], drop_columns(free, used).columns)
    time = time or role_columns(table, None, usual=["TIME_PERIOD"] * ("OBS_VALUE" in table.columns))
    return time or find_time(list_time_candidates(free))


def infer_columns(table: Table, reading: Reading, model: Columns | None) -> Columns:
    """Gives the table's own names their roles. Flags come first, then what the model had."""
    flags = reading.target, reading.future, reading.static
    targets, future, static = (tuple(dict.fromkeys(map(table.find, names))) for names in flags)
    flat = table.select(name for name in table.names if not is_nested(table[name]))
    taken = (*targets, *future, *static, *role_columns(table, reading.id))
    time = choose_time(table, reading, model, taken)
    ids = role_columns(table, reading.id, model.id if model else ())
    ids = ids or find_series(flat, time, (*targets, *future))
    for name in (
        {*targets} & {*future, *time, *ids}
        | {*future} & {*time, *ids}
        | {*static} & {*targets, *future, *time}
    ):
        raise InputError(f"The column {name!r} was given two roles. Give it one.")
    free = other_columns(flat, (*time, *(name for name in ids if name not in static)))
    free = [name for name in free if name not in table.partitions or name in taken]
    if model and (len(model.channels) > 1 or model.categorical):
        return match_model_columns(table, model, time, ids, free)
    if time and not targets:  # a date's own year and month are nothing to forecast
        parts = {name: time_part(name) for name in free}
        if "year" in parts.values():
            found = find_parts({name: table[name] for name in free}, checked=True)
            parts |= {name: part for part, name in found.items()}
        free = [n for n in free if n in taken or parts[n] not in DATE_PARTS] or free
    numeric, words = find_value_columns(table, free, targets, future, static)
    candidates = [name for name in numeric if name not in (*future, *static)]
    usual = table.match(*(model.targets if model else ()), *USUAL_TARGETS)
    targets = targets or ((usual,) if usual and usual in candidates else tuple(candidates))
    if not targets or not set(targets) <= set(numeric):
        raise InputError(
            f"No column holds numbers to forecast. The columns are {quote_names(table.names)}. "
            "Check the first rows of the table, name the column with --target, or count the "
            "rows with --aggregate count." + table.remarks.explain()
        )
    if model:
        if len(targets) > 1:
            raise InputError(
                f"The model forecasts one channel, and the table has {quote_names(targets)}. "
                "Choose one with --target."
            )
        return Columns(id=ids, time=time, targets=targets, channels=targets)
    for name in {*future} - {*numeric, *words}:
        raise InputError(f"The column {name!r} holds lists. A covariate takes one value a row.")
    chosen = {*targets, *future}
    return Columns(
        id=ids,
        time=time,
        targets=targets,
        past=tuple(name for name in (*numeric, *words) if name not in chosen),
        future=future,
        categorical=tuple(words),
        channels=tuple(numeric),
    )


def find_likely_target(names: Names) -> str | None:
    """Finds the one column that is named as an outcome, if all others are named as covariates.

    Empty last cells alone cannot tell a target from a product or a sensor that stopped. A price
    is the outcome only where it has nothing else to explain.
    """
    rest = [name for name in names if not COVARIATE_NAME.search(simplify_name(name))]
    pattern = OUTCOME_NAME if rest else PRICE_NAME
    outcomes = [name for name in rest or names if pattern.search(simplify_name(name))]
    return outcomes[0] if len(rest) <= len(outcomes) == 1 < len(names) else None


def find_series(table: Table, time: Names, taken: Names) -> Names:
    """Finds the columns that name the series, with a folder's that its first rows cannot show."""
    keys = [name for name, count in table.partitions.items() if count > 1]
    if keys == [FILE_COLUMN]:  # the files are series if they share their times, and else periods
        ids = find_series_id(drop_columns(table, keys), time, taken)
        if time and count_distinct(table, *ids, *time) > 0.8 * len(table):
            return ids
        named = tuple(dict.fromkeys((*keys, *(ids or find_series_id(table, time, taken)))))
        return named if not time or is_unique(table, *named, *time) else ids
    unrelated = [
        name
        for name in keys
        if time_part(name)
        or BUCKET.fullmatch(simplify_name(name))
        or holds_dates(name, table[name])
    ]
    ids = find_series_id(drop_columns(table, {*unrelated} - {*time}), time, taken)
    hidden = [
        name
        for name in keys
        if name not in (*unrelated, *time, *taken)
        and (not time or count_distinct(table, name) < table.partitions[name])
    ]
    return (
        ids if ids == ("unique_id",) or {*hidden} <= {*ids} else (*dict.fromkeys((*hidden, *ids)),)
    )


def list_time_candidates(table: Table) -> dict[str, pa.Array]:
    """Lists the columns that may hold times: no numbers in the middle of a very wide table, and no
    partitions by day where the files have times of their own."""
    own = other_columns(table, table.partitions) if table.partitions else []
    if any(
        re.search("time|^[dt]s$", simplify_name(name)) and holds_dates(name, table[name])
        for name in own
    ):
        table = table.select(own)
    middle = set(table.names[EDGE_COLUMNS:-EDGE_COLUMNS])
    return {
        name: column
        for name, column in table.columns.items()
        if name not in middle or simplify_name(name) in TIME_NAMES or not holds_numbers(column)
    }


def find_value_columns(
    table: Table, free: Sequence[str], targets: Names, future: Names, static: Names
) -> tuple[list[str], list[str]]:
    """Finds the columns of numbers, without row counters, and those of categories."""
    numeric, words, named = [], [], (*targets, *future, *static)
    for name in free:
        empty = is_empty(table[name])
        if name in targets or (name in future if empty else holds_numbers(table[name])):
            numeric.append(name)
        elif not empty and (name in named or 1 < count_distinct(table, name) <= MAX_CATEGORIES):
            words.append(name)
    measured = [name for name in numeric if name in named or not is_counter(table, name)]
    return measured or numeric, words


def match_model_columns(
    table: Table, model: Columns, time: Names, ids: Names, free: list[str]
) -> Columns:
    if not table.header and len(free) == len(model.channels) and not model.categorical:
        own = dict(zip(model.channels, free, strict=True))
    else:
        own = {name: table.find(name) for name in (*model.channels, *model.categorical)}
    roles = model.model_dump(exclude={"id", "time"})
    renamed = {role: tuple(own[name] for name in names) for role, names in roles.items()}
    return Columns(id=ids, time=time, **renamed)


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


def name_words(name: str) -> set[str]:
    return set(map(str.lower, WORDS.findall(COUNT_SUFFIX.sub(r" \g<0>", name[:200]))))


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
