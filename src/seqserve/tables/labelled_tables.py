"""Tables of sequences: one sequence a row, one step a row, or one list of values a cell."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd

from ..data.arrays import Array
from ..data.errors import InputError
from .archives import without_padding
from .example import Example, Expected, label_text
from .header import in_step_order
from .labelled_columns import (
    USUAL_NAMES,
    Columns,
    Names,
    choose_columns,
    is_stepwise,
    pick,
    row_numbers,
    step_columns,
    value_columns,
)
from .numbers import column_numbers, holds_numbers, numbers
from .options import Reading, Source
from .sequences import has_columns, is_list, parse_values
from .spellings import unify
from .table import join_chunks, listed, read_chunks
from .time_columns import table_times

NUMBERED = re.compile(r"(.*?)(\d+)")
SCIENTIFIC = re.compile(r"-?\d\.\d+e[+-]\d+")  # how the archive's .txt files spell a class number


def read_tabular(source: Source, reading: Reading, expected: Expected) -> Iterator[Example]:
    chunks = read_chunks(source)
    if expected.labelled:  # a file may be sorted by label, so its start says too little
        chunks = iter([join_chunks(list(chunks))])
    first = next(chunks)
    chunks = chain([first], chunks)
    if nested := [
        str(n) for n, cell in first.iloc[0].items() if is_list(cell) or has_columns(cell)
    ]:
        column = "values" if "values" in nested else nested[0]
        label, id = (pick(first, role, reading, expected) for role in ("label", "id"))
        for chunk in chunks:
            yield from read_lists(chunk, Columns(label, id, (), [column]))
        return
    columns = choose_columns(first, reading, expected)
    if is_stepwise(first, columns, reading, expected):
        expected.tell(f"Reading one step a row; {columns.describe()}.")
        yield from read_steps(chunks, columns, reading)
        return
    steps = step_columns(columns.values, expected)
    columns = replace(columns, values=in_step_order(steps))
    expected.tell(f"Reading one sequence a row; {columns.describe()}.")
    for chunk in chunks:
        yield from read_rows(chunk, columns)


def read_recording(source: Source, reading: Reading, expected: Expected) -> Iterator[Example]:
    """A file in a class's folder: one step a row, unless it has just one row."""
    table = join_chunks(list(read_chunks(source)))
    found = {role: pick(table, role, reading, expected) for role in USUAL_NAMES}
    skipped = {*chain(*found.values()), *row_numbers(table)}
    columns = Columns((), (), found["time"], value_columns(table, skipped, expected))
    return read_rows(table, columns) if len(table) == 1 else read_steps([table], columns, reading)


def cell_texts(table: pd.DataFrame, names: Names) -> Array:
    """[rows] of str, or None where a cell is empty. Several columns are joined by slashes."""
    if len(names) != 1:
        parts = [cell_texts(table, (name,)) for name in names] or [np.full(len(table), None)]
        return np.array(
            [None if None in row else "/".join(row) for row in zip(*parts, strict=True)], object
        )
    column = table[names[0]] if names[0] in table else pd.Series(None, table.index, object)
    try:
        codes, cells = pd.factorize(column)
    except TypeError:
        raise InputError(f"Column {names[0]!r} holds lists. It takes one value a row.") from None
    texts = [label_text(cell) for cell in cells.tolist()]
    plain = [label_text(float(text)) if SCIENTIFIC.fullmatch(text) else text for text in texts]
    return np.array([*plain, None], object)[codes]


def read_lists(table: pd.DataFrame, columns: Columns) -> Iterator[Example]:
    """From JSON Lines, Parquet or a data frame. A cell holds what a request's `values` would."""
    labels, ids = cell_texts(table, columns.label), cell_texts(table, columns.id)
    cells = table.reindex(columns=columns.values).iloc[:, 0]
    for (row, cell), label, id in zip(cells.items(), labels, ids, strict=True):
        try:
            series = parse_values(cell)
        except InputError as error:
            raise InputError(f"Row {row}: {error}") from None
        if series.categories:
            raise InputError(f"Row {row}: {listed(series.categories)} holds text. Give numbers.")
        yield Example(series.values, label, id, series.names)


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


def read_rows(table: pd.DataFrame, columns: Columns) -> Iterator[Example]:
    names = columns.values
    if not table.attrs["header"]:  # a later chunk may have longer or shorter rows
        start = table.columns.get_indexer(pd.Index(names[:1]))[0]
        names = [n for n in table.columns[max(0, start) :] if n not in columns.label + columns.id]
    grid, groups = numbers(table.reindex(columns=names)), channel_groups(names)
    items = grid[:, np.array(list(groups.values())).T] if groups else grid[..., None]
    labels, ids = cell_texts(table, columns.label), cell_texts(table, columns.id)
    for values, label, id in zip(items, labels, ids, strict=True):
        yield Example(without_padding(values), label, id, tuple(groups) or None)


def read_steps(
    chunks: Iterable[pd.DataFrame], columns: Columns, reading: Reading
) -> Iterator[Example]:
    """Sequences come in the order of their first rows, and steps in the order of time."""
    parts, stamps = [], []
    for chunk in chunks:
        texts = (cell_texts(chunk, name) for name in (columns.label, columns.id))
        values = numbers(chunk.reindex(columns=columns.values))
        parts.append((values, chunk.index.to_numpy(), *texts))
        stamps += [chunk.reindex(columns=columns.time)] if columns.time else []
    values, rows, labels, ids = (np.concatenate(each) for each in zip(*parts, strict=True))
    codes, labels = pd.factorize(ids)[0], np.array(unify(labels), object)
    if columns.id and codes.min() < 0:
        raise InputError(f"Row {rows[codes.argmin()]} has no {listed(columns.id)}. Fill it in.")
    times = time_order(pd.concat(stamps), reading) if stamps else rows
    order = np.lexsort((times, codes))
    same = np.diff(codes[order]) == 0
    if len(repeats := np.flatnonzero(same & (times[order[1:]] == times[order[:-1]]))):
        first, second = rows[order[repeats[0] : repeats[0] + 2]]
        raise InputError(
            f"Rows {first} and {second} have the same {listed(columns.time)}. Delete one, or name "
            "the column that tells the sequences apart with --id."
        )
    channels = tuple(columns.values) if chunk.attrs["header"] else None
    for steps in np.split(order, np.flatnonzero(~same) + 1):
        seen = set(labels[steps]) - {None}
        changing = labels[steps] if len(seen) > 1 else None
        label = seen.pop() if len(seen) == 1 else None
        yield Example(values[steps], label, ids[steps[0]], channels, changing)


def time_order(table: pd.DataFrame, reading: Reading) -> Array:
    """Values that sort as the times in these columns do."""
    column = table.iloc[:, 0]
    if table.shape[1] == 1 and holds_numbers(column) and not reading.date_format:
        if not np.isnan(steps := column_numbers(column)).any():
            return steps
        row = table.index[int(np.isnan(steps).argmax())]
        raise InputError(f"Row {row} has no {column.name!r}. Fill it in.")
    return table_times(table, reading).instants
