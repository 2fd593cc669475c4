"""Tables of sequences: one sequence a row, or one step a row."""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from ..arrays import Array, Floats
from ..classification.holdout import loose
from ..errors import InputError
from .archives import without_padding
from .dates import CellError, parse_times
from .example import Example, Expected, label_text
from .numbers import column_numbers, holds_numbers, is_missing, numbers
from .options import Reading, Source
from .table import find_column, join_chunks, listed, match_column, read_chunks

LABEL_NAMES = ("label", "class", "target", "activity", "category", "class_label", "labels")
ID_NAMES = ("id", "unique_id", "series_id", "sequence_id", "sample_id", "item_id", "case_id")
ID_NAMES += ("series", "sequence", "recording", "recording_id", "case")
TIME_NAMES = ("time", "timestamp", "t", "step", "time_step", "ds", "date", "datetime")
NUMBERED = re.compile(r"(.*?)(\d+)")
SCIENTIFIC = re.compile(r"-?\d\.\d+e[+-]\d+")  # how the archive's .txt files spell a class number

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Columns:
    label: str | None
    id: str | None
    time: str | None
    values: list[str]


def read_tabular(source: Source, reading: Reading, expected: Expected) -> Iterator[Example]:
    chunks = read_chunks(source)
    if expected.labelled:  # a file may be sorted by label, so its start says too little
        chunks = iter([join_chunks(list(chunks))])
    first = next(chunks)
    columns = choose_columns(first, reading, expected)
    stepwise = is_stepwise(first, columns, reading, expected)
    log.info(
        "Reading one %s a row: values from %s%s.",
        "step" if stepwise else "sequence",
        listed(columns.values, 6),
        "".join(
            f", {role} from {name!r}"
            for role in ("label", "id", "time")
            if (name := getattr(columns, role))
        ),
    )
    if stepwise:
        yield from read_steps(chain([first], chunks), columns, reading)
    else:
        for chunk in chain([first], chunks):
            yield from read_rows(chunk, columns)


def read_recording(source: Source, reading: Reading, expected: Expected) -> Iterator[Example]:
    """A file in a class's folder: one step a row, unless it has just one row."""
    table = join_chunks(list(read_chunks(source)))
    time = pick(table, reading.time, TIME_NAMES)
    skipped = {
        time,
        row_numbers(table),
        pick(table, None, LABEL_NAMES),
        pick(table, None, ID_NAMES),
    }
    columns = Columns(None, None, time, value_columns(table, skipped))
    return read_rows(table, columns) if len(table) == 1 else read_steps([table], columns, reading)


def pick(table: pd.DataFrame, given: str | None, usual: Iterable[str]) -> str | None:
    return find_column(table, given) if given else match_column(table, *usual)


def row_numbers(table: pd.DataFrame) -> str | None:
    """The unnamed first column that pandas and R write."""
    name = str(table.columns[0])
    if table.attrs["header"] and name in ("1", "Unnamed: 0", "index") and table.shape[1] > 1:
        cells = [str(cell) for cell in table[name].head(100)]
        if all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells):
            return name if name != "1" or table.columns[1] != "2" else None
    return None


def value_columns(table: pd.DataFrame, skipped: set[str | None]) -> list[str]:
    others = [str(name) for name in table.columns if name not in skipped]
    values = [name for name in others if holds_numbers(table[name])]
    if not values:
        raise InputError(
            f"No column of {listed(table.columns)} holds a sequence's numbers. "
            "Give one sequence a row, or one step a row with an id column."
        )
    if len(values) < len(others):
        log.info("Leaving out %s: not numbers.", listed(sorted(set(others) - set(values))))
    return values


def choose_columns(table: pd.DataFrame, reading: Reading, expected: Expected) -> Columns:
    free = table.drop(columns=list(expected.channels), errors="ignore").iloc[:0]
    label, id, time = (
        pick(table if given else free, given, usual)
        for given, usual in (
            (reading.label, LABEL_NAMES),
            (reading.id, ID_NAMES),
            (reading.time, TIME_NAMES),
        )
    )
    id, time = (None if each == label else each for each in (id, time))
    skipped = {id, time, row_numbers(table), *expected.channels}
    label = label or guess_label(
        table, [str(n) for n in table.columns if n not in skipped], expected
    )
    if label is None and expected.labelled:
        raise InputError(
            f"No column of {listed(table.columns)} is clearly the label. Name it with --label."
        )
    return Columns(label, id, time, value_columns(table, {label, id, time, row_numbers(table)}))


def guess_label(table: pd.DataFrame, free: list[str], expected: Expected) -> str | None:
    """The first or the last column, where just one of them looks like classes."""
    if not free or table.shape[1] == 1:
        return None
    none_spare = not expected.labelled and len(free) in (expected.steps, len(expected.channels))
    if none_spare and holds_numbers(table[free[0]]) and holds_numbers(table[free[-1]]):
        return None
    known = set(map(loose, expected.labels))

    def fits(name: str) -> bool:
        column = table[name]
        seen = {loose(label_text(cell)) for cell in column.unique() if not is_missing(cell)}
        if known and not expected.labelled:
            return bool(seen) and seen <= known and not column.isna().any()
        if known:
            return 2 * len(seen & known) > len(seen)
        whole = all(text or number.is_integer() for number, text in seen)
        return whole and 1 < len(seen) <= max(2, 0.8 * len(table))

    found = [name for name in dict.fromkeys([free[0], free[-1]]) if fits(name)]
    words = [name for name in found if not holds_numbers(table[name])]
    if len(found) == 2 and not words and not table.attrs["header"]:
        # Whole numbers throughout. Classes are far fewer than values; the archive puts them first.
        first, last = (table[name].nunique() for name in found)
        return found[0] if first <= last else found[1] if 2 * last <= first else None
    found = words or found
    return found[0] if len(found) == 1 else None


def is_stepwise(
    table: pd.DataFrame, columns: Columns, reading: Reading, expected: Expected
) -> bool:
    names, count = columns.values, len(expected.channels)
    named = bool(count) and all(match_column(table, name) for name in expected.channels)
    if named or len(names) == 1:
        return True
    numbered = all(re.search(r"\d", name) for name in names)
    if columns.id and table[columns.id].duplicated().any():
        # A long run of numbered columns is a sequence, and then the id names a group of them.
        return bool(reading.id or columns.time) or not numbered or len(names) <= max(count, 16)
    if count:
        return len(names) == count
    if reading.window:
        return len(names) < reading.window or not numbered
    if not numbered and not columns.id and (columns.time or len(names) <= 6):
        raise no_sequences(names)
    return False


def no_sequences(names: list[str]) -> InputError:
    return InputError(
        f"Each row seems to be one step of {listed(names)}. Name the column that tells the "
        "sequences apart with --id, or cut the rows into sequences with --window STEPS."
    )


def cell_texts(table: pd.DataFrame, name: str | None) -> Array:
    """[rows] of str, or None where the cell is empty."""
    if name is None:
        return np.full(len(table), None)
    codes, cells = pd.factorize(table[name])
    texts = [label_text(cell) for cell in cells.tolist()]
    plain = [label_text(float(text)) if SCIENTIFIC.fullmatch(text) else text for text in texts]
    return np.array([*plain, None], object)[codes]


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
        names = [n for n in table.columns[max(0, start) :] if n not in (columns.label, columns.id)]
    grid, groups = numbers(table[names]), channel_groups(names)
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
        stamps += [chunk[columns.time]] if columns.time else []
    values, rows, labels, ids = (np.concatenate(each) for each in zip(*parts, strict=True))
    codes = pd.factorize(ids)[0]
    if columns.id and codes.min() < 0:
        raise InputError(f"Row {rows[codes.argmin()]} has no {columns.id!r}. Fill it in.")
    times = time_order(pd.concat(stamps), reading) if stamps else rows
    order = np.lexsort((times, codes))
    same = np.diff(codes[order]) == 0
    if len(repeats := np.flatnonzero(same & (np.diff(times[order]) == 0))):
        first, second = rows[order[repeats[0] : repeats[0] + 2]]
        raise InputError(
            f"Rows {first} and {second} have the same {columns.time!r}. Delete one, or name the "
            "column that tells the sequences apart with --id."
        )
    channels = tuple(columns.values) if chunk.attrs["header"] else None
    for steps in np.split(order, np.flatnonzero(~same) + 1):
        seen = set(labels[steps]) - {None}
        changing = labels[steps] if len(seen) > 1 else None
        label = seen.pop() if len(seen) == 1 else None
        yield Example(values[steps], label, ids[steps[0]], channels, changing)


def time_order(column: "pd.Series[Any]", reading: Reading) -> Floats | Array:
    """Numbers that sort as the column's times do."""
    if column.isna().any():
        raise InputError(f"Row {column.isna().idxmax()} has no {column.name!r}. Fill it in.")
    if holds_numbers(column) and not reading.date_format:
        return column_numbers(column)
    try:
        return parse_times(column, reading.date_format, reading.time_zone).instants
    except CellError as error:
        raise InputError(f"Row {column.index[error.position]} {error}") from None
