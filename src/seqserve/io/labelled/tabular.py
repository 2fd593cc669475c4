"""Tables of sequences: one sequence a row, one step a row, or one list of values a cell."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from ...core.arrays import Array
from ...core.errors import InputError
from ...core.panel import offsets_of
from ...core.times import Times
from ..arrow import as_numpy, is_nested
from ..cells import keys, row_ids
from ..formats.reading import read_pieces, read_table
from ..label_sets import with_label_sets
from ..numbers import holds_numbers, noting, numbers
from ..options import Reading, Source
from ..passthrough import carried_names, carry
from ..roles import in_step_order, other_columns, own_id
from ..sequences import parse_values
from ..table import Table, join_tables, listed
from ..times.columns import table_times
from .columns import (
    USUAL_NAMES,
    SequenceColumns,
    choose_columns,
    is_stepwise,
    pick,
    row_numbers,
    step_columns,
    value_columns,
)
from .example import Example, Expected
from .recordings import Recordings, from_grid, packed

NUMBERED = re.compile(r"(.*?)(\d+)")


def read_tabular(source: Source, reading: Reading, expected: Expected) -> Iterator[Recordings]:
    pieces = read_pieces(
        source, reading, lone=len(expected.channels) == 1 and not expected.labelled
    )
    if expected.multi_label:
        pieces, reading = read_label_sets(pieces, reading, expected)
    first = next(pieces)
    if nested := [name for name in first.names if is_nested(first[name])]:
        label, id = (pick(first, role, reading, expected) for role in ("label", "id"))
        id = id or own_id(first, label, labelled=expected.labelled)
        columns = SequenceColumns(label, id, (), ["values" if "values" in nested else nested[0]])
        names = carried_names(first, reading, id)
        for piece in chain([first], pieces):
            done = 0
            for part in read_lists(piece, columns):
                yield part.carrying(carry(piece, names, np.arange(done, done + len(part))))
                done += len(part)
        return
    if expected.labelled:  # a file may be sorted by label, so its start says too little
        first = join_tables([first, *pieces])
    columns = choose_columns(first, reading, expected)
    if is_stepwise(first, columns, reading, expected):
        expected.tell(f"Reading one step a row; {columns.describe()}.")
        found = iter([read_steps(join_tables([first, *pieces]), columns, reading, expected)])
    else:
        id = columns.id or own_id(first, columns.label, labelled=expected.labelled)
        steps = step_columns([name for name in columns.values if name not in id], expected)
        columns = replace(columns, id=id, values=in_step_order(steps))
        names = carried_names(first, reading, id)
        expected.tell(f"Reading one sequence a row; {columns.describe()}.")
        found = (
            read_rows(piece, columns).carrying(carry(piece, names))
            for piece in chain([first], pieces)
        )
    for recordings in found:
        for remark in first.remarks.sentences():
            expected.tell(remark)
        yield recordings


def read_label_sets(
    pieces: Iterator[Table], reading: Reading, expected: Expected
) -> tuple[Iterator[Table], Reading]:
    """The pieces with their labels in one column, and a reading that names it."""
    if not expected.labelled:  # a 0/1 column for each label is no channel
        return (each.select(other_columns(each, expected.labels)) for each in pieces), reading
    table = join_tables(list(pieces))
    taken = [*expected.channels, *reading.target]
    taken += chain(*(pick(table, role, reading, expected) for role in ("id", "time")))
    trained = expected.columns.get("label", "")
    flag = reading.label or table.match(trained)
    table, names = with_label_sets(table, flag, taken, expected.labels)
    if len(names) > 1:
        expected.tell(f"Reading a label from each of {listed(names)}.")
    return iter([table]), reading.model_copy(update={"label": names[0]})


def read_recording(source: Source, reading: Reading, expected: Expected) -> Recordings:
    """A file in a class's folder: one step a row, unless it has just one row."""
    table = read_table(source, reading)
    found = {role: pick(table, role, reading, expected) for role in USUAL_NAMES}
    skipped = {*chain(*found.values()), *row_numbers(table)}
    columns = SequenceColumns((), (), found["time"], value_columns(table, skipped, expected))
    one_row = len(table) == 1
    whole = read_rows(table, columns) if one_row else read_steps(table, columns, reading, expected)
    for remark in table.remarks.sentences():
        expected.tell(remark)
    return whole


def read_lists(table: Table, columns: SequenceColumns) -> Iterator[Recordings]:
    """From JSON Lines, Parquet or a data frame. A cell holds what a request's `values` would."""
    column = table[columns.values[0]]
    classes, ids = columns.labels(table), row_ids(table, columns.id)
    if (found := plain_lists(column, ids, classes)) is not None:
        return iter([found])
    cells = column.to_pylist()
    cells = list(map(json.loads, cells)) if isinstance(column.type, pa.JsonType) else cells

    def example(row: int, cell: object, label: str | None, id: str | None) -> Example:
        try:
            series = parse_values(cell)
        except InputError as error:
            raise InputError(f"Row {row}: {error}") from None
        if series.categories:
            raise InputError(f"Row {row}: {listed(series.categories)} holds text. Give numbers.")
        return Example(series.values, label, id, series.names)

    return packed(map(example, table.rows, cells, classes, ids))


def plain_lists(column: pa.Array, ids: Array, classes: Array) -> Recordings | None:
    """Lists of numbers as they are; None if they are something else, or one may be at fault."""
    if not hasattr(column, "value_lengths") or column.null_count:
        return None
    flat, lengths = column.flatten(), as_numpy(column.value_lengths())
    if not (pa.types.is_floating(flat.type) or pa.types.is_integer(flat.type)):
        return None
    values, offsets = as_numpy(flat.cast(pa.float64(), safe=False)), offsets_of(lengths)
    if not lengths.all() or np.isinf(values).any():
        return None
    return Recordings(
        values=values[:, None].copy(),
        starts=offsets[:-1],
        stops=offsets[1:],
        ids=ids,
        labels=classes,
    )


def channel_groups(names: list[str]) -> dict[str, list[int]]:
    """x_1, x_2, y_1, y_2 are two channels. Gives each one's columns, or nothing for one channel."""
    groups: dict[str, dict[int, int]] = {}
    for place, name in enumerate(names):
        if not (found := NUMBERED.fullmatch(name)) or not found[1][:1].isalpha():
            return {}
        groups.setdefault(found[1].rstrip("_-. "), {})[int(found[2])] = place
    steps = {tuple(sorted(group)) for group in groups.values()}
    if len(groups) in (1, len(names)) or len(steps) > 1:
        return {}
    return {name: [group[step] for step in sorted(group)] for name, group in groups.items()}


def read_rows(table: Table, columns: SequenceColumns) -> Recordings:
    names = columns.values
    if not table.header and names[0] in table.columns:  # a later piece may have longer rows
        later = table.names[table.names.index(names[0]) :]
        names = [name for name in later if name not in columns.label + columns.id]
    faults: dict[int, str] = {}
    grid = numbers(table, names, noting(faults, np.arange(len(table))))
    groups = channel_groups(names)
    items = grid[:, np.array(list(groups.values())).T] if groups else grid[..., None]
    found = from_grid(items, row_ids(table, columns.id), columns.labels(table))
    return replace(found, names=tuple(groups) or None, faults=faults)


def read_steps(
    table: Table, columns: SequenceColumns, reading: Reading, expected: Expected
) -> Recordings:
    """Sequences come in the order of their first rows, and steps in the order of time."""
    codes, ids = keys(table, columns.id)
    if columns.id and None in ids:
        row = table.rows[(codes == ids.index(None)).argmax()]
        raise InputError(f"Row {row} has no {listed(columns.id)}. Fill it in.")
    faults: dict[int, str] = {}
    values = numbers(table, columns.values, noting(faults, codes))
    times = step_times(table.select(columns.time), reading) if columns.time else None
    moments = table.rows if times is None else times.instants
    rising = np.where(codes[1:] == codes[:-1], moments[1:] > moments[:-1], codes[1:] > codes[:-1])
    order = np.arange(len(table)) if rising.all() else np.lexsort((moments, codes))
    codes, moments, rows = codes[order], moments[order], table.rows[order]

    def repeat(row: int) -> str:
        return (
            f"Rows {rows[row]} and {rows[row + 1]} have the same {listed(columns.time)}. Delete "
            "one, or name the column that tells the sequences apart with --id."
        )

    repeats = np.flatnonzero((codes[1:] == codes[:-1]) & (moments[1:] == moments[:-1]))
    noting(faults, codes)(repeats, repeat)
    offsets = offsets_of(np.bincount(codes))
    step_labels = columns.labels(table, unified=True)[order]
    own, changing = sequence_labels(step_labels, codes, len(ids))
    carried = carry(table, carried_names(table, reading, columns.id), order)
    return Recordings(
        values=values[order],
        starts=offsets[:-1],
        stops=offsets[1:],
        ids=np.array(ids, object),
        labels=own,
        step_labels=step_labels if changing else None,
        names=tuple(columns.values) if table.header else None,
        times=times[order] if times is not None and times.dated else None,
        faults=faults,
        carried=carried,
        carried_rows=np.column_stack([offsets[:-1], offsets[1:] - 1]) if carried else None,
    )


def sequence_labels(step_labels: Array, sequences: Array, count: int) -> tuple[Array, bool]:
    """Each sequence's one label, or None; and whether any sequence has several."""
    filled = step_labels.astype(bool)
    given, owners = step_labels[filled], sequences[filled]
    own = np.full(count, None)
    own[owners] = given
    several = owners[given != own[owners]]
    own[several] = None
    return own, len(several) > 0


def step_times(table: Table, reading: Reading) -> Times:
    """Plain numbers stay as they are, however much they look like dates."""
    name, *others = table.names
    if others or reading.date_format or not holds_numbers(table[name]):
        return table_times(table.columns, reading, table.rows.item)
    steps = numbers(table, [name])[:, 0]
    if np.isnan(steps).any():
        raise InputError(f"Row {table.rows[np.isnan(steps).argmax()]} has no {name!r}. Fill it in.")
    return Times.plain(steps)
