"""Works out what each column of a forecasting table is for."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, combinations

import numpy as np
import pyarrow as pa

from ..core.errors import InputError
from ..core.frequency import Frequency
from ..core.panel import Columns
from .cells import count_distinct, is_unique
from .formats.reading import FILE_COLUMN, read_pieces
from .numbers import holds_numbers, is_empty
from .options import Reading, Source
from .roles import (
    NUMBERED,
    SERIES_IDS,
    Names,
    find_series_id,
    in_step_order,
    is_counter,
    other_columns,
    role_columns,
)
from .table import Remarks, Table, as_arrow, is_nested, quote_names, simplify_name
from .tidying import drop_empty_series, tidy_pieces
from .time_columns import find_parts, holds_dates, time_part
from .time_finding import STEP_NAMES, TIME_NAMES, find_restated_times, find_time, with_clock
from .times import MONTH_DOT_YEAR, looks_like_date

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

    def describe(self, frequency: Frequency | None) -> str:
        """What was inferred, for the user to check."""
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
        parts += [f"frequency: {frequency}"] if frequency else []
        return f"Layout: {'; '.join(parts + self.remarks.describe())}."


def open_series(
    source: Source | Table, reading: Reading, model: Columns | None
) -> tuple[Layout, Iterator[Table]]:
    """The layout that the first piece of a table shows, and all of its pieces."""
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
    used = first.select(other_columns(first, unused)) if unused else first
    layout = find_layout(used, reading, model)
    layout = replace(layout, ignored=(*layout.ignored, *unused))
    if layout.times and layout.row_id:
        pieces = (drop_empty_series(piece, layout.steps, layout.row_id) for piece in pieces)
    return layout, pieces


def add_count(table: Table) -> Table:
    return replace(table, columns=table.columns | {COUNT: as_arrow(np.ones(len(table)))})


def find_unused(table: Table, reading: Reading, model: Columns | None) -> list[str]:
    """The columns to leave out: restated times, and what describes a single transaction."""
    flags = (*reading.target, *reading.future, *reading.static)
    stored = (*model.id, *model.time, *model.channels, *model.categorical) if model else ()
    time = role_columns(table, reading.time)
    named = {*map(table.match, (*flags, *stored)), *role_columns(table, reading.id), *time}
    ends = [name for name in find_restated_times(table.columns) if name not in named]
    free = table.select(other_columns(table, (*ends, *map(table.match, flags))))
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
    """The fewest columns that tell the rows apart, such as a country and an indicator."""
    words = [name for name in labels if not is_empty(table[name]) and not is_nested(table[name])]
    choices = chain(zip(words), combinations(words[:8], 2), combinations(words[:8], 3))
    return next((names for names in choices if is_unique(table, *names)), labels[:1])


def find_years(table: Table) -> dict[str, str]:
    """The columns that are named by a year or a month in digits, and those digits."""
    found = [match for match in map(YEAR_NAME.fullmatch, table.names) if match]
    if len(found) < 3 or not table.header or f"{found[0][1] or ''}1599" in table.columns:
        return {}  # the last case is a long count of steps
    return {match[0]: match[2] for match in found}


def names_time(name: str) -> bool:
    """Whether a column is named by a time. As a cell, `01.2024` could be an amount."""
    return looks_like_date(name) or bool(MONTH_DOT_YEAR.fullmatch(name))


def find_step_columns(table: Table) -> list[str]:
    """The columns that hold the steps, if the table has one series a row."""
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


def infer_columns(table: Table, reading: Reading, model: Columns | None) -> Columns:
    """The table's own names for its columns. Flags come first, then what the model had."""
    targets = tuple(dict.fromkeys(map(table.find, reading.target)))
    future = tuple(dict.fromkeys(map(table.find, reading.future)))
    static = tuple(dict.fromkeys(map(table.find, reading.static)))
    flat = table.select(name for name in table.names if not is_nested(table[name]))
    taken = (*targets, *future, *static, *role_columns(table, reading.id))
    time = role_columns(table, reading.time, model.time if model else ())
    if model and len(time) == 1 and not reading.time:  # the model's dates, with this table's clocks
        used = filter(None, map(table.match, (*model.id, *model.channels, *model.categorical)))
        time = with_clock(time[0], flat.select(other_columns(flat, (*taken, *used))).columns)
    time = time or role_columns(table, None, usual=["TIME_PERIOD"] * ("OBS_VALUE" in table.columns))
    time = time or find_time(list_time_candidates(flat.select(other_columns(flat, taken))))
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
    numeric, words = find_value_columns(table, free, targets, (*future, *static))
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
    """The columns that name the series, with those of a folder that its first rows cannot show."""
    keys = [name for name, count in table.partitions.items() if count > 1]
    if keys == [FILE_COLUMN]:  # the files are series if they share their times, and else periods
        ids = find_series_id(table.select(other_columns(table, keys)), time, taken)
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
    ids = find_series_id(table.select(other_columns(table, {*unrelated} - {*time})), time, taken)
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
    """The columns that may hold times: no numbers in the middle of a very wide table, and no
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
    table: Table, free: Sequence[str], targets: Names, named: Names
) -> tuple[list[str], list[str]]:
    """The columns of numbers, without row counters, and those of categories.

    `named` are the covariates that a flag names.
    """
    numeric, words = [], []
    for name in free:
        if name in targets:
            numeric.append(name)
        elif is_empty(table[name]):
            continue
        elif holds_numbers(table[name]):
            numeric.append(name)
        elif name in named or 1 < count_distinct(table, name) <= MAX_CATEGORIES:
            words.append(name)
    measured = [
        name for name in numeric if name in (*targets, *named) or not is_counter(table, name)
    ]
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
