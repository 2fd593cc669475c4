"""Works out what each column of a forecasting table is for."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from ...core.errors import InputError
from ...core.frequency import Frequency
from ...core.panel import Columns
from ..arrow import is_nested
from ..cells import count_distinct, is_unique
from ..numbers import holds_numbers, is_empty
from ..options import Reading
from ..roles import (
    NUMBERED,
    SERIES_IDS,
    Names,
    in_step_order,
    is_counter,
    other_columns,
    role_columns,
)
from ..table import Table, listed, simple
from ..times.finding import (
    STEP_NAMES,
    TIME_NAMES,
    find_time,
    holds_dates,
    looks_like_date,
    with_clock,
)
from .ids import find_id

ROW_COLUMNS = Columns(targets=("y",), channels=("y",))
MAX_CATEGORIES = 64
EDGE_COLUMNS = 50


@dataclass(frozen=True)
class Layout:
    own: Columns  # by the table's names
    columns: Columns  # the same by the model's names, where it has several
    ignored: Names = ()
    steps: Names = ()  # with one series a row: the columns of its values,
    labels: Names = ()  # and the others, the id first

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
        parts = [f"{role}: {listed(names)}" for role, names in roles.items() if names]
        layout = "; ".join(parts) or "one series a row"
        return f"Layout: {layout}" + (f"; frequency: {frequency}." if frequency else ".")


def find_layout(table: Table, reading: Reading, model: Columns | None) -> Layout:
    steps = [] if reading.target or reading.time else steps_in_columns(table)
    if not steps:
        own = infer_columns(table, reading, model)
        used = (name for names in own.model_dump().values() for name in names)
        columns = model if model and len(model.channels) > 1 else own
        return Layout(own, columns, tuple(other_columns(table, used)))
    if model and (len(model.channels) > 1 or model.categorical):
        raise InputError(
            f"The table has one series a row, and the model takes {listed(model.channels)}. "
            "Give it a column for each."
        )
    labels = sorted(other_columns(table, steps), key=lambda name: not is_unique(table, name))
    return Layout(ROW_COLUMNS, ROW_COLUMNS, steps=tuple(steps), labels=tuple(labels))


def steps_in_columns(table: Table) -> list[str]:
    """The columns that hold the steps, if the table has one series a row."""
    names = table.names
    if len(names) < 4:
        return []
    if sum(map(looks_like_date, names[-5:])) > 1:
        return list(filter(looks_like_date, names))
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
    if len(steps) < 3 or any(holds_dates(name, table[name]) for name in labels):
        return []
    if any(simple(name) in (*TIME_NAMES, *STEP_NAMES) for name in labels):
        return []
    named = any(not holds_numbers(table[name]) or simple(name) in SERIES_IDS for name in labels)
    return steps if (named and is_unique(table, *labels)) or len(steps) > len(table) else []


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
    time = time or find_time(time_candidates(flat.select(other_columns(flat, taken))))
    ids = role_columns(table, reading.id, model.id if model else ())
    ids = ids or find_id(flat, time, (*targets, *future))
    for name in (
        {*targets} & {*future, *time, *ids}
        | {*future} & {*time, *ids}
        | {*static} & {*targets, *future, *time}
    ):
        raise InputError(f"The column {name!r} was given two roles. Give it one.")
    free = other_columns(flat, (*time, *(name for name in ids if name not in static)))
    if model and (len(model.channels) > 1 or model.categorical):
        return model_columns(table, model, time, ids, free)
    numeric, words = value_columns(table, free, targets, (*future, *static))
    candidates = [name for name in numeric if name not in (*future, *static)]
    usual = table.match(*(model.targets if model else ()), "y", "target")
    targets = targets or ((usual,) if usual and usual in candidates else tuple(candidates))
    if not targets or not set(targets) <= set(numeric):
        raise InputError(
            f"No column holds numbers to forecast. The columns are {listed(table.names)}. "
            "Check the first rows of the table, or name the column with --target."
        )
    if model:
        if len(targets) > 1:
            raise InputError(
                f"The model forecasts one channel, and the table has {listed(targets)}. "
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


def time_candidates(table: Table) -> dict[str, pa.Array]:
    """In the middle of a very wide table, a column of numbers is taken to hold values."""
    middle = set(table.names[EDGE_COLUMNS:-EDGE_COLUMNS])
    return {
        name: column
        for name, column in table.columns.items()
        if name not in middle or simple(name) in TIME_NAMES or not holds_numbers(column)
    }


def value_columns(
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


def model_columns(
    table: Table, model: Columns, time: Names, ids: Names, free: list[str]
) -> Columns:
    if not table.header and len(free) == len(model.channels) and not model.categorical:
        own = dict(zip(model.channels, free, strict=True))
    else:
        own = {name: table.find(name) for name in (*model.channels, *model.categorical)}
    roles = model.model_dump(exclude={"id", "time"})
    renamed = {role: tuple(own[name] for name in names) for role, names in roles.items()}
    return Columns(id=ids, time=time, **renamed)
