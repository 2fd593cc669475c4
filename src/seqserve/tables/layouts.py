"""Works out what each column of a forecasting table is for."""

import re
from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from ..data.errors import InputError
from ..routes.forecast.history import Columns
from .dates import CLOCK, looks_like_date
from .header import NUMBERED, in_step_order, simple
from .numbers import column_numbers, holds_numbers, is_missing
from .options import Reading
from .table import find_column, listed, match_column

TIME_NAMES = ("ds", "timestamp", "datetime", "date", "time")
STEP_NAMES = ("t", "step", "period", "epoch", "timeidx", "year", "month", "week", "day", "hour")
TIME_PARTS = ("year", "quarter", "month", "day", "hour", "minute", "second")
ID_NAMES = ("unique_id", "item_id", "series_id", "series", "id", "ticker", "symbol")
COUNTER_NAMES = ("no", "nr", "index", "id", "row", "#", "1", "unnamed:0")
MAX_CATEGORIES = 64


def first_cells(table: pd.DataFrame, name: str, count: int = 5) -> list[object]:
    return [cell for cell in table[name].iloc[:200] if not is_missing(cell)][:count]


def holds_dates(table: pd.DataFrame, name: str) -> bool:
    if table[name].dtype.kind == "M" or isinstance(table[name].dtype, pd.PeriodDtype):
        return True
    cells = first_cells(table, name)
    return 2 * sum(map(looks_like_date, cells)) > len(cells)


def steps_in_columns(table: pd.DataFrame) -> list[str]:
    """The columns that hold the steps, if the table has one series a row."""
    names = [str(name) for name in table.columns]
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
    if len(steps) < 3 or any(holds_dates(table, name) for name in labels):
        return []
    if any(simple(name) in (*TIME_NAMES, *STEP_NAMES) for name in labels):
        return []
    named = any(not holds_numbers(table[name]) or simple(name) in ID_NAMES for name in labels)
    return (
        steps if (named and not table.duplicated(labels).any()) or len(steps) > len(table) else []
    )


def named_columns(table: pd.DataFrame, names: str) -> tuple[str, ...]:
    """One name, or several with commas between them."""
    parts = [names] if match_column(table, names) else names.split(",")
    return tuple(find_column(table, part) for part in parts)


def known_columns(table: pd.DataFrame, names: Iterable[str]) -> tuple[str, ...]:
    """All of these columns if the table has them, else none."""
    found = [match_column(table, name) for name in names]
    return tuple(filter(None, found)) if all(found) else ()


def find_time(table: pd.DataFrame, taken: Sequence[str]) -> tuple[str, ...]:
    free = [str(name) for name in table.columns if name not in taken]
    dated = [name for name in free if holds_dates(table, name)]
    usual = [name for name in dated if simple(name) in TIME_NAMES]
    if len(dated) > 1 and len(usual) != 1:
        raise InputError(f"The columns {listed(dated)} all hold times. Choose one with --time.")
    if dated:
        chosen = (usual or dated)[0]
        clocks = [name for name in free if all_match(CLOCK, first_cells(table, name))]
        has_clock = any(CLOCK.search(str(cell)) for cell in first_cells(table, chosen))
        return (chosen, clocks[0]) if len(clocks) == 1 and not has_clock else (chosen,)
    parts = {simple(name): name for name in free if simple(name) in TIME_PARTS}
    if "year" in parts and parts.keys() & {"month", "quarter"}:
        return tuple(parts[part] for part in TIME_PARTS if part in parts)
    steps = [name for name in free if simple(name) in STEP_NAMES]
    named = [name for name in free if simple(name) in TIME_NAMES]
    return tuple(named[:1] or (steps if len(steps) == 1 else ()))


def all_match(pattern: re.Pattern[str], cells: Sequence[object]) -> bool:
    return bool(cells) and all(pattern.fullmatch(str(cell)) for cell in cells)


def find_id(table: pd.DataFrame, time: Sequence[str], taken: Sequence[str]) -> tuple[str, ...]:
    """The columns that tell apart the rows that share a time."""
    usual = match_column(table, *ID_NAMES)
    if usual and usual not in (*time, *taken) and not table[usual].astype(str).is_unique:
        return (usual,)
    if not time or table[list(time)].astype(str).duplicated().mean() < 0.2:
        return ()
    free = [str(name) for name in table.columns if name not in (*time, *taken)]
    cells = table.astype(str)
    words = [name for name in free if not holds_numbers(table[name])]
    most = 2 * cells.groupby(list(time)).size().max()  # series, going by the fullest time
    numeric = [name for name in free if name not in words]
    spare = numeric if len(numeric) > 1 or taken else []  # one must be left to forecast
    few = [name for name in spare if cells[name].nunique() <= min(most, len(table) / 2)]
    for candidates in (words[:8], [*words, *few][:8]):
        for count in (1, 2):
            fitting = [
                chosen
                for chosen in combinations(candidates, count)
                if cells.duplicated([*chosen, *time]).mean() < 0.05
            ]
            if len(fitting) > 1:
                raise InputError(
                    f"Times repeat, and any of {listed(map(','.join, fitting))} could name the "
                    "series. Choose with --id."
                )
            if fitting:
                return fitting[0]
    return ()


def is_counter(table: pd.DataFrame, name: str) -> bool:
    if simple(name) not in COUNTER_NAMES or len(table) < 2:
        return False
    steps = np.diff(column_numbers(table[name]))
    return bool((steps > 0).all() or (steps < 0).all()) and np.median(np.abs(steps)) == 1


def infer_columns(table: pd.DataFrame, reading: Reading, model: Columns | None = None) -> Columns:
    """The table's own names for its columns. Flags come first, then what the model had."""
    targets = tuple(dict.fromkeys(find_column(table, name) for name in reading.target))
    future = tuple(dict.fromkeys(find_column(table, name) for name in reading.future))
    ids = named_columns(table, reading.id) if reading.id else ()
    if reading.time:
        time = named_columns(table, reading.time)
    else:
        time = known_columns(table, model.time if model else ())
        time = time or find_time(table, (*targets, *future, *ids))
    ids = ids or known_columns(table, model.id if model else ())
    ids = ids or find_id(table, time, (*targets, *future))
    for name in {*targets} & {*future, *time, *ids} | {*future} & {*time, *ids}:
        raise InputError(f"The column {name!r} was given two roles. Give it one.")
    free = [str(name) for name in table.columns if name not in (*time, *ids)]
    if model and (len(model.channels) > 1 or model.categorical):
        return model_columns(table, model, time, ids, free)
    filled = [name for name in free if name in targets or not all(map(is_missing, table[name]))]
    numeric = [name for name in filled if name in targets or holds_numbers(table[name])]
    words = [name for name in filled if name not in numeric]
    counters = {
        name for name in numeric if name not in (*targets, *future) and is_counter(table, name)
    }
    numeric = [name for name in numeric if name not in counters] or numeric
    words = [
        n for n in words if n in future or 1 < table[n].astype(str).nunique() <= MAX_CATEGORIES
    ]
    candidates = [name for name in numeric if name not in future]
    usual = match_column(table, *(model.targets if model else ()), "y", "target")
    targets = targets or ((usual,) if usual and usual in candidates else tuple(candidates))
    if not targets:
        raise InputError(
            f"No column holds numbers to forecast. The columns are {listed(table.columns)}. "
            "Check the first rows of the table, or name the column with --target."
        )
    if model:
        if len(targets) > 1:
            raise InputError(
                f"The model forecasts one channel, and the table has {listed(targets)}. "
                "Choose one with --target."
            )
        return Columns(id=ids, time=time, targets=targets, channels=targets)
    return Columns(
        id=ids,
        time=time,
        targets=targets,
        past=tuple(name for name in (*numeric, *words) if name not in (*targets, *future)),
        future=future,
        categorical=tuple(words),
        channels=tuple(numeric),
    )


def model_columns(
    table: pd.DataFrame,
    model: Columns,
    time: tuple[str, ...],
    ids: tuple[str, ...],
    free: list[str],
) -> Columns:
    if not table.attrs["header"] and len(free) == len(model.channels) and not model.categorical:
        own = dict(zip(model.channels, free, strict=True))
    else:
        own = {name: find_column(table, name) for name in (*model.channels, *model.categorical)}
    roles = model.model_dump(exclude={"id", "time"})
    renamed = {role: tuple(own[name] for name in names) for role, names in roles.items()}
    return Columns(id=ids, time=time, **renamed)
