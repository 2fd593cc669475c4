"""A table of feedback as rows of the record: ids with labels, with values, or with times too."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..core.arrays import LARGEST, Array
from ..core.errors import InputError, quote_value
from ..evaluate.items import respell
from ..io.cells import (
    encode_ids,
    join_label_columns,
    join_labels,
    label_text,
    spell_labels,
    split_labels,
)
from ..io.formats.frames import from_cells
from ..io.layout import find_time
from ..io.numbers import holds_numbers, is_empty, parse_numbers
from ..io.options import Reading
from ..io.roles import (
    SERIES_IDS,
    TEXT_IDS,
    TEXT_LABELS,
    Names,
    find_id_column,
    find_label_sets,
    find_series_id,
    other_columns,
    role_columns,
)
from ..io.table import Table, is_nested, quote_names
from ..io.time_columns import table_times
from .pairs import (
    ACTUALS,
    LONE_ID,
    TEXT,
    ActualIndex,
    encode_times,
    fill_table,
    make_storable,
    name_clock,
)

USUAL_IDS = ("id", *SERIES_IDS, *TEXT_IDS)
USUAL_VALUES = ("actual", "value", "y", "target")
USUAL_TIMES = ("time", "timestamp", "ds", "date")
STEP_LISTS = {"timestamps": "time", "times": "time", "values": "value"}

Contract = dict[str, Any]  # as a manifest stores it
Cells = tuple[dict[str, Any], Array]  # some columns of `ACTUALS`, and which rows hold an actual


class Subject(NamedTuple):
    """The model that feedback is for."""

    name: str
    contract: Contract
    find_channels: Callable[[str], dict[str, str]]  # for an id: each target's recorded `channel`


ReadActuals = Callable[[Table, Reading, Subject], Cells]


def tabulate_json(actuals: object) -> pa.Table:
    """Makes a row of each object, or of each step where it has lists of times and values."""
    if not isinstance(actuals, list) or not actuals or set(map(type, actuals)) != {dict}:
        raise InputError('actuals: it takes a list of objects, such as {"id": 7, "label": "spam"}.')
    rows = [row for place, each in enumerate(actuals) for row in split_steps(each, place)]
    names = dict.fromkeys(name for row in rows for name in row)
    if len(names) > 1000:
        raise InputError("actuals: the objects have over 1,000 different fields. Name them alike.")
    return pa.table({name: from_cells([row.get(name) for row in rows]) for name in names})


def split_steps(entry: dict[str, Any], place: int) -> list[dict[str, Any]]:
    if not entry.keys() & STEP_LISTS.keys():
        return [entry]
    lists = {STEP_LISTS[name]: entry.pop(name) for name in STEP_LISTS if name in entry}
    if isinstance(lists.get("value"), dict):  # named channels
        lists |= lists.pop("value")
    sizes = {len(each) if isinstance(each, list) else -1 for each in lists.values()}
    if "time" not in lists or len(lists) < 2 or len(sizes) > 1 or -1 in sizes or len(entry) > 8:
        raise InputError(
            f"actuals[{place}]: it takes an `id`, and `timestamps` and `values` of one length."
        )
    return [
        entry | dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)
    ]


def guess_route(table: Table, reading: Reading) -> str:
    """Guesses from its columns which route's answers a table is for."""
    if reading.label or table.match("label", "labels"):
        return "classify"
    return "forecast" if reading.time or find_time(table.columns) else "regress"


def find_trained_columns(contract: Contract, role: str) -> list[str]:
    """Gives the columns that training took for a role, such as `id`, `time` or `targets`."""
    found = ((contract.get("tuning") or contract).get("columns") or {}).get(role) or []
    return found.split(",") if isinstance(found, str) else list(found)


def tabulate_actuals(
    read: ReadActuals, table: Table, reading: Reading, subject: Subject
) -> tuple[pa.Table, int]:
    """Gives the rows to store, with the last of any repeats, and counts the empty cells."""
    columns, known = read(table, reading, subject)
    columns |= {"model": subject.name, "received": time.time()}
    rows = fill_table(ACTUALS, columns, len(known)).filter(known)
    return ActualIndex(rows).drop_repeats(), len(known) - len(rows)


def split_ids(table: Table, reading: Reading, contract: Contract) -> tuple[pa.Array, Table]:
    """Gives the ids of a table with a row for each item, and its other columns."""
    names = role_columns(table, reading.id, find_trained_columns(contract, "id"), USUAL_IDS)
    if not (names := names or find_id_column(table, [reading.label])):
        raise InputError(
            f"None of {quote_names(table.names)} holds the ids of the answers. Name it with `id`."
        )
    return read_ids(table, names), table.select(other_columns(table, names))


def read_ids(table: Table, names: Names) -> pa.Array:
    codes, ids = encode_ids(table, names)
    if names and None in ids:
        row = table.rows[(codes == ids.index(None)).argmax()]
        raise InputError(f"Row {row} has no {quote_names(names)}. Give the id of its answer.")
    return make_storable(pa.array(list(map(str, ids)) if names else [LONE_ID], TEXT)).take(codes)


def choose_column(table: Table, flag: str | None, usual: Names, name: str) -> str:
    if flag:
        return table.find(flag)
    if found := table.match(*usual) or (len(table.names) == 1 and table.names[0]):
        return found
    raise InputError(
        f"It is unclear which of {quote_names(table.names) or 'no columns'} holds the actuals. "
        f"Call it `actual`, or name it with `{name}`."
    )


def read_labels(table: Table, reading: Reading, subject: Subject) -> Cells:
    ids, table = split_ids(table, reading, contract := subject.contract)
    known, flag = contract["labels"], reading.label or table.match("actual")
    if is_set := bool(contract.get("thresholds")):
        names = find_label_sets(table, flag, (), known)
        table, name = join_label_columns(table, names), names[0]
    else:
        name = choose_column(
            table, flag, (*find_trained_columns(contract, "label"), *TEXT_LABELS), "label"
        )
    if is_nested(table[name]):
        raise InputError(f"{subject.name} gives an item one label, and {name!r} holds lists.")
    codes, distinct = encode_ids(table, [name])
    cells = ["" if cell is None else label_text(cell).strip(" ") for cell in distinct]
    if is_set:
        cells = [join_labels(sorted({*respell(split_labels(cell), known)})) for cell in cells]
    else:
        cells = respell(cells, known)
    given = np.array([bool(cell) for cell in cells])[codes]
    return {"id": ids, "label": make_storable(pa.array(cells, TEXT)).take(codes)}, given


def read_numbers(table: Table, names: list[str]) -> Array:
    values = parse_numbers(table, names)
    if len(large := np.argwhere(np.abs(values) > LARGEST)):
        row, column = large[0]
        raise InputError(
            f"Row {table.rows[row]}, column {names[column]!r} holds {values[row, column]:g}. "
            f"It takes sizes up to {LARGEST:g}."
        )
    return values.ravel()


def read_values(table: Table, reading: Reading, subject: Subject) -> Cells:
    ids, table = split_ids(table, reading, contract := subject.contract)
    usual = ("actual", *contract["labels"], *USUAL_VALUES, "label")
    name = choose_column(table, reading.label or next(iter(reading.target), None), usual, "target")
    values = read_numbers(table, [name])
    return {"id": ids, "value": values}, ~np.isnan(values)


def holds_values(column: pa.Array) -> bool:
    return holds_numbers(column) or is_empty(column)


def find_step_keys(
    table: Table, reading: Reading, contract: Contract
) -> tuple[Names, Names, str | None]:
    """Finds the columns of the id and of the time, and any that names the channel."""
    ids = role_columns(table, reading.id, find_trained_columns(contract, "id"), USUAL_IDS)
    channel = table.match("channel") if table.match("channel") not in ids else None
    free = table.select(other_columns(table, (*ids, channel, *map(table.find, reading.target))))
    times = role_columns(table, reading.time, find_trained_columns(contract, "time"))
    times = times or find_time(free.columns) or role_columns(free, None, usual=USUAL_TIMES)
    if not times:
        raise InputError(
            f"None of {quote_names(table.names)} holds times, which join actuals to forecasts. "
            "Name it with `time`."
        )
    if not ids:
        values = (*find_trained_columns(contract, "targets"), "actual", *reading.target)
        taken = [name for name in map(table.match, values) if name]
        covariates = map(table.match, find_trained_columns(contract, "categorical"))
        free = table.select(other_columns(table, (channel, *covariates)))
        words = [n for n in other_columns(free, (*times, *taken)) if not holds_values(free[n])]
        ids = (
            find_series_id(free, times, taken)
            or tuple(words)
            or find_id_column(free, (*times, *taken))
        )
    return ids, times, channel


def read_steps(table: Table, reading: Reading, subject: Subject) -> Cells:
    """Reads a long table, with a column for each target or with one that names the `channel`."""
    ids, times, channel = find_step_keys(table, reading, subject.contract)
    others = other_columns(table, (*ids, *times, channel))
    numeric = [name for name in others if holds_values(table[name])]
    cells = read_ids(table, ids)

    trained = find_trained_columns(subject.contract, "targets")
    known = {name: name if len(trained) > 1 else "" for name in trained}
    known = subject.find_channels(cells[0].as_py()) or known
    own = table.select(numeric or others)
    targets = choose_targets(own, list(map(table.find, reading.target)), known, bool(channel))
    values, rows = read_numbers(table, targets), np.arange(len(table)).repeat(len(targets))
    if channel:
        given = spell_labels(table, [channel])
        is_lone = not any(known.values()) and len(set(given)) == 1
        names = pa.array(np.where(is_lone, "", given), TEXT).fill_null("")
    else:
        by_column = {table.match(target): name for target, name in known.items()}
        own_names = [by_column.get(name, name if len(targets) > 1 else "") for name in targets]
        names = pa.array(own_names, TEXT).take(np.tile(np.arange(len(targets)), len(table)))
    moments = table_times(table.select(times), reading)
    columns = {
        "id": cells.take(rows),
        "channel": make_storable(names),
        "clock": name_clock(moments),
        "time": encode_times(moments)[rows],
        "value": values,
    }
    return columns, ~np.isnan(values)


def choose_targets(table: Table, named: list[str], known: dict[str, str], long: bool) -> list[str]:
    """Chooses the columns of actuals: those that were named, or else those that were forecast."""
    if long:
        return [named[0] if named else choose_column(table, None, USUAL_VALUES, "target")]
    forecast = [name for name in map(table.match, known) if name]
    if any(known.values()):
        if not named and not forecast:
            raise InputError(
                f"The forecasts are of {quote_value(sorted(known))}. Name the columns of actuals "
                "so, or add a column `channel`."
            )
        return named or forecast
    if named or (not known and len(table.names) > 1 and not table.match(*USUAL_VALUES)):
        return named or table.names
    return [choose_column(table, None, ("actual", *forecast, *USUAL_VALUES), "target")]
