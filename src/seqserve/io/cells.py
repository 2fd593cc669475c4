"""Whole columns as strings, categories and ids. Python sees only their distinct values."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.arrays import Array
from ..core.errors import InputError
from ..core.items import Id
from .arrow import as_arrow, as_numpy, is_nested, is_text
from .numbers import is_missing, is_number
from .spellings import label_text, respellings
from .table import Table

RUN_SAMPLE = 1024  # rows that show whether equal cells come in runs


def first_cells(column: pa.Array, count: int) -> list[str]:
    """The first cells of a column of text that are not missing."""
    cells = [cell for cell in column[: 2 * count].to_pylist() if cell and not is_missing(cell)]
    if len(cells) < count < len(column):
        distinct = column.unique()[: 2 * count].to_pylist()
        cells = [cell for cell in distinct if cell and not is_missing(cell)]
    return cells[:count]


def holds_numbers(column: pa.Array) -> bool:
    """Whether a column is meant as numbers: most of its first filled cells are."""
    if is_text(column):
        with suppress(pa.ArrowInvalid):
            if not column[:20].cast(pa.float64()).null_count:
                return True
        cells = first_cells(column, 20)
        return 2 * sum(map(is_number, cells)) >= len(cells)
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null)
    return any(is_kind(column.type) for is_kind in kinds)


def is_empty(column: pa.Array) -> bool:
    if is_text(column):
        return not first_cells(column[:1], 1) and not first_cells(column, 20)
    if pa.types.is_floating(column.type):
        return all(np.isnan(as_numpy(part)).all() for part in (column[:1], column))
    return bool(column.null_count == len(column))


def coded(column: pa.Array) -> tuple[Array, pa.Array]:
    """Each row's place among the distinct cells, or -1 for a null; and those, in the order met."""
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if column.null_count == len(column):
        return np.full(len(column), -1, np.int32), pa.nulls(0, pa.string())
    runs = None
    if not column.null_count and len(column) > RUN_SAMPLE > 4 * len(
        run_starts(column[:RUN_SAMPLE])
    ):
        starts = run_starts(column)  # comparing neighbours is three times as fast as hashing
        runs, column = np.diff(starts, append=len(column)), column.take(as_arrow(starts))
    encoded = column.dictionary_encode()
    codes = as_numpy(encoded.indices, -1)
    return codes if runs is None else codes.repeat(runs), encoded.dictionary


def run_starts(column: pa.Array) -> Array:
    changes = as_numpy(pc.indices_nonzero(pc.not_equal(column[1:], column[:-1])))
    return np.concatenate([[0], changes.view(np.int64) + 1])


def flat_column(table: Table, name: str) -> pa.Array:
    if is_nested(table[name]):
        raise InputError(f"Column {name!r} holds lists. It takes one value a row.")
    return table[name]


def row_codes(table: Table, names: Sequence[str]) -> Array:
    """Numbers from 0, in the order met, that are equal where rows are equal in these columns."""
    codes = np.zeros(len(table), np.int32)
    for name in names:
        own, distinct = coded(flat_column(table, name))
        codes = coded(as_arrow(codes * np.int64(len(distinct) + 1) + own))[0]
    return codes


def count_distinct(table: Table, *names: str) -> int:
    if len(names) == 1:
        codes, distinct = coded(flat_column(table, names[0]))
        return len(distinct) + int(codes.min() < 0)
    return int(row_codes(table, names).max()) + 1


def is_unique(table: Table, *names: str) -> bool:
    parts = (table.select(names).take(slice(RUN_SAMPLE)), table)
    return all(count_distinct(part, *names) == len(part) for part in parts)


def distinct_ids(distinct: pa.Array) -> list[Id]:
    """Strings and whole numbers keep their type. Anything else becomes text."""
    cells = distinct.to_pylist()
    if is_text(distinct) or pa.types.is_signed_integer(distinct.type):
        return list(cells)
    if pa.types.is_integer(distinct.type) and max(cells, default=0) < 2**63:
        return list(cells)
    return [None if cell != cell else label_text(cell) for cell in cells]


def keys(table: Table, names: Sequence[str]) -> tuple[Array, list[Id]]:
    """Each row's place among the distinct ids, and those. Several columns are joined by slashes.

    The id is None where a cell is empty.
    """
    if len(names) == 1:
        codes, distinct = coded(flat_column(table, names[0]))
        if not table[names[0]].null_count:
            return codes, distinct_ids(distinct)
        return np.where(codes < 0, len(distinct), codes), [*distinct_ids(distinct), None]
    codes = row_codes(table, names)
    firsts = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
    examples = table.select(names).take(firsts)
    parts = zip(*(row_ids(examples, (name,)) for name in names), strict=True)
    return codes, [None if None in each else "/".join(map(str, each)) for each in parts] or [None]


def row_ids(table: Table, names: Sequence[str]) -> Array:
    """[rows] of ids."""
    codes, ids = keys(table, names)
    return np.array(ids, object)[codes]


def labels(table: Table, names: Sequence[str], *, unified: bool = False) -> Array:
    """[rows] of str, or None where a cell is empty. `unified` respells slips of the pen."""
    codes, ids = keys(table, names)
    texts = [None if id in (None, "") else label_text(id) for id in ids]
    if unified:
        counts = zip(texts, np.bincount(codes, minlength=len(texts)).tolist(), strict=True)
        slips = respellings({text: count for text, count in counts if text})
        texts = [text and slips.get(text, text) for text in texts]
    return np.array(texts, object)[codes]


def strings(column: pa.Array) -> list[str]:
    """Every cell as it is spelled. An empty one is ""."""
    cells = column.to_pylist()
    if is_text(column) and not column.null_count:
        return list(cells)
    return ["" if cell is None or cell != cell else str(cell) for cell in cells]
