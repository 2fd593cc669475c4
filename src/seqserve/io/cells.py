"""Whole columns as strings, ids, labels, sets of labels, and cells that go back with the answers.

Python sees only distinct values.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.arrays import Array
from ..core.errors import InputError
from ..core.items import Id, PassthroughColumns
from .options import Reading
from .table import (
    Table,
    as_arrow,
    as_numpy,
    is_nested,
    is_text,
    restore_type,
    simplify_name,
    text_array,
    texts_at,
)

RUN_SAMPLE = 1024  # rows that show whether equal cells come in runs


def encode_cells(column: pa.Array) -> tuple[Array, pa.Array]:
    """Numbers the distinct cells in the order met. Gives each row's number, or -1, and those."""
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if column.null_count == len(column):
        return np.full(len(column), -1, np.int32), pa.nulls(0, pa.string())
    runs = None
    is_long = len(column) > RUN_SAMPLE and not column.null_count
    if is_long and 4 * len(find_run_starts(column[:RUN_SAMPLE])) < RUN_SAMPLE:
        starts = find_run_starts(column)  # comparing neighbours is three times as fast as hashing
        runs, column = np.diff(starts, append=len(column)), column.take(as_arrow(starts))
    encoded = column.dictionary_encode()
    codes, distinct = merge_accents(as_numpy(encoded.indices, -1), encoded.dictionary)
    return codes if runs is None else codes.repeat(runs), distinct


def merge_accents(codes: Array, distinct: pa.Array) -> tuple[Array, pa.Array]:
    """Gives one code to texts that differ only in how an accent is stored, as on a Mac."""
    if not is_text(distinct) or as_numpy(pc.string_is_ascii(distinct)).all():
        return codes, distinct
    composed = [normalize("NFC", cell) for cell in distinct.to_pylist()]
    if len(set(composed)) == len(composed):
        return codes, distinct
    merged = text_array(composed).dictionary_encode()
    return np.append(as_numpy(merged.indices), np.int32(-1))[codes], merged.dictionary


def find_run_starts(column: pa.Array) -> Array:
    changes = as_numpy(pc.indices_nonzero(pc.not_equal(column[1:], column[:-1])))
    return np.concatenate([[0], changes.view(np.int64) + 1])


def get_flat_column(table: Table, name: str) -> pa.Array:
    if is_nested(table[name]):
        raise InputError(f"Column {name!r} holds lists. It takes one value a row.")
    return table[name]


def row_codes(table: Table, names: Sequence[str]) -> Array:
    """Numbers the rows from 0 in the order met, alike where they are equal in these columns."""
    codes = np.zeros(len(table), np.int32)
    for name in names:
        own, distinct = encode_cells(get_flat_column(table, name))
        codes = encode_cells(as_arrow(codes * np.int64(len(distinct) + 1) + own))[0]
    return codes


def count_distinct(table: Table, *names: str) -> int:
    if len(names) == 1:
        codes, distinct = encode_cells(get_flat_column(table, names[0]))
        return len(distinct) + int(codes.min() < 0)
    return int(row_codes(table, names).max()) + 1


def is_unique(table: Table, *names: str) -> bool:
    parts = (table.select(names).take(slice(RUN_SAMPLE)), table)
    return all(count_distinct(part, *names) == len(part) for part in parts)


def list_ids(distinct: pa.Array) -> list[Id]:
    """Lists cells as ids. Strings and whole numbers keep their type, and the rest become text."""
    cells = distinct.to_pylist()
    if is_text(distinct) or pa.types.is_signed_integer(distinct.type):
        return list(cells)
    if pa.types.is_integer(distinct.type) and max(cells, default=0) < 2**63:
        return list(cells)
    return [None if cell != cell else label_text(cell) for cell in cells]


def encode_ids(table: Table, names: Sequence[str]) -> tuple[Array, list[Id]]:
    """Gives each row's place among the distinct ids, and those. Slashes join several columns.

    The id is None where a cell is empty.
    """
    if len(names) == 1:
        codes, distinct = encode_cells(get_flat_column(table, names[0]))
        if not table[names[0]].null_count:
            return codes, list_ids(distinct)
        return np.where(codes < 0, len(distinct), codes), [*list_ids(distinct), None]
    codes = row_codes(table, names)
    firsts = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
    examples = table.select(names).take(firsts)
    parts = list(zip(*(row_ids(examples, (name,)) for name in names), strict=True))
    ids: list[Id] = [None if None in each else "/".join(map(str, each)) for each in parts]
    for place, id in enumerate(ids if len(counts := Counter(ids)) < len(ids) else ()):
        if id and counts[id] > 1:  # a/b and c, beside a and b/c
            ids[place] = "/".join(f'"{p}"' if "/" in p else p for p in map(str, parts[place]))
    return codes, ids or [None]


def row_ids(table: Table, names: Sequence[str]) -> Array:
    """Reads each row's id."""
    codes, ids = encode_ids(table, names)
    return np.array(ids, object)[codes]


def item_ids(table: Table, names: Sequence[str], done: int) -> list[Id] | None:
    """Gives the ids of a table with one item a row, which follows `done` other items.

    Without id columns it is None, as the items' places then serve. After a row of empty cells
    they would not, so the ids are the rows' own numbers.
    """
    if names:
        return list(row_ids(table, names).tolist())
    if table.skipped is None:
        return None
    return list((done + 1 + np.arange(len(table)) + table.skipped).tolist())


def spell_labels(table: Table, names: Sequence[str], *, unified: bool = False) -> Array:
    """Reads each row's label, or None for an empty cell. `unified` respells slips of the pen."""
    codes, ids = encode_ids(table, names)
    texts = [None if id in (None, "") else label_text(id) for id in ids]
    if unified:
        counts = zip(texts, np.bincount(codes, minlength=len(texts)).tolist(), strict=True)
        slips = find_respellings({text: count for text, count in counts if text})
        texts = [text and slips.get(text, text) for text in texts]
    return np.array(texts, object)[codes]


def list_strings(column: pa.Array) -> list[str]:
    """Gives every cell as it is spelled. An empty one is ""."""
    cells = column.to_pylist()
    if is_text(column) and not column.null_count:
        return list(cells)
    return ["" if cell is None or cell != cell else str(cell) for cell in cells]


SLIP_SHARE = 1 / 3  # of the usual spelling's count; a commoner spelling is a class of its own
WHOLE = re.compile(r"(-?\d+)[.,]0+")
SCIENTIFIC = re.compile(r"-?\d\.\d+e[+-]\d+")  # how the archive's .txt files spell a class number

OnNote = Callable[[str], object]


def normalize_label(label: str) -> tuple[float, str]:
    """Makes a key that is equal for "1" and "1.0", or "Yes" and "yes". It sorts numbers first."""
    try:
        number = float(label)
    except ValueError:
        number = math.inf
    if math.isfinite(number):
        return number, ""
    return math.inf, normalize("NFKC", label).strip().casefold()


def label_text(label: object) -> str:
    """Spells a label that was stored as a number as people write it: 2.0 is "2"."""
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    if isinstance(label, str) and SCIENTIFIC.fullmatch(label):
        label = float(label)
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def find_respellings(
    counts: Mapping[str, int], on_note: OnNote = lambda note: None
) -> dict[str, str]:
    """Finds what each slip stands for: `1.0` beside `1`, `TRUE` beside `true`, a rare `Walk`."""
    usual: dict[str, str] = {}
    slips = {}
    for cell, count in Counter(counts).most_common():
        if (whole := WHOLE.fullmatch(cell)) and whole[1] in counts:
            slips[cell] = whole[1]
            continue
        meant = usual.setdefault(key := simplify_name(cell).rstrip("."), cell)
        rare = len(key) > 1 and count <= SLIP_SHARE * counts[meant]
        same = key in ("true", "false", "yes", "no") or cell.split() == meant.split()
        if meant != cell and (rare or same):
            slips[cell] = meant
    for cell, meant in list(slips.items())[:5]:
        on_note(f"Reading {cell[:40]!r} as {meant[:40]!r}.")
    return slips


def unify(cells: Iterable[Any], on_note: OnNote = lambda note: None) -> list[Any]:
    """Respells the slips among these cells. Those that are None stay so."""
    cells = list(cells)
    slips = find_respellings(Counter(filter(None, cells)), on_note)
    return list(map(slips.get, cells, cells))


# A set travels through the readers as one cell, with this after each label. A name may then hold a
# comma, and the empty set is not an empty cell.
END = "\x03"
SEPARATORS = re.compile(r"[,;|]")
QUOTED = re.compile(r"""(["'])(.*?)\1""")
TICKS = {"1": True, "true": True, "yes": True, "x": True}
TICKS |= {"0": False, "false": False, "no": False, "": False}


def join_labels(names: Iterable[str]) -> str:
    return END.join(names) + END


def split_labels(cell: str) -> list[str]:
    """Lists the labels of `a;b`, of `['a', 'b']` as pandas saves a list, or of `join_labels`."""
    if cell.endswith(END):
        parts = cell.split(END)
    elif cell.startswith("[") and cell.endswith("]"):
        parts = [text for _, text in QUOTED.findall(cell)] or re.split(r"[,\s]", cell[1:-1])
    else:
        parts = SEPARATORS.split(cell)
    return list(dict.fromkeys(filter(None, map(str.strip, parts))))


def read_ticks(table: Table, name: str) -> Array | None:
    """Reads a column of 0 and 1, or of true and false, as bool [rows]. None for any other."""
    if is_nested(table[name]) or len(table[name][:50].unique()) > len(TICKS):
        return None
    codes, cells = encode_ids(table, [name])
    spelled = (normalize_label(str(cell or "")) for cell in cells)
    found = [TICKS.get(f"{number:g}" if np.isfinite(number) else text) for number, text in spelled]
    return None if None in found else np.array(found, bool)[codes]


def join_label_columns(table: Table, names: Sequence[str]) -> Table:
    """Moves all of each row's labels into the first of these columns, and drops the others."""
    if len(names) > 1:
        grid = np.empty((len(table), len(names)), bool)
        for place, name in enumerate(names):
            if (ticked := read_ticks(table, name)) is None:
                raise InputError(f"The label column {name!r} holds more than 0 and 1. Correct it.")
            grid[:, place] = ticked
        patterns, codes = np.unique(grid, axis=0, return_inverse=True)
        sets = [np.array(names)[pattern].tolist() for pattern in patterns]
    elif is_nested(column := table[names[0]]):
        codes = np.arange(len(table))
        sets = [list(map(label_text, cell or ())) for cell in column.to_pylist()]
    else:
        codes, cells = encode_ids(table, names)
        sets = [split_labels("" if cell is None else label_text(cell)) for cell in cells]
    kept = {name: column for name, column in table.columns.items() if name not in names[1:]}
    return replace(table, columns=kept | {names[0]: texts_at(list(map(join_labels, sets)), codes)})


def choose_kept_columns(
    table: Table, reading: Reading, id: Sequence[str]
) -> PassthroughColumns | None:
    """Names what goes back with the answers, from a file's first piece. None if nothing does.

    The columns have no cells yet: `copy_kept_cells` gives them those of each piece.
    """
    id_type = table.stored_types.get(id[0]) if len(id) == 1 else None
    if not reading.keep and len(id) < 2 and id_type in (None, pa.int64(), pa.large_string()):
        return None
    kept = dict.fromkeys(name for flag in reading.keep for name in table.find_all(flag))
    if list(id) == ["id"]:  # it comes back anyway
        kept.pop("id", None)
    return PassthroughColumns(kept, dict.fromkeys(id if len(id) > 1 else ()), id_type)


def copy_kept_cells(
    table: Table, chosen: PassthroughColumns | None, rows: Array | None = None
) -> PassthroughColumns | None:
    """Copies the chosen columns' cells in these rows, or in all."""
    if chosen is None:
        return None

    def copy_cells(name: str) -> pa.Array:
        column = get_flat_column(table, name)
        column = column if rows is None else column.take(as_arrow(rows))
        if pa.types.is_floating(column.type):  # NaN is an empty cell
            column = pc.if_else(pc.is_nan(column), pa.nulls(len(column), column.type), column)
        return restore_type(column, table.stored_types.get(name))

    kept, id_parts = (
        {name: copy_cells(name) for name in g} for g in (chosen.kept, chosen.id_parts)
    )
    return replace(chosen, kept=kept, id_parts=id_parts)


def take_carried(carried: PassthroughColumns, rows: Array) -> PassthroughColumns:
    indices, groups = as_arrow(rows), (carried.kept, carried.id_parts)
    kept, id_parts = ({name: cells.take(indices) for name, cells in g.items()} for g in groups)
    return replace(carried, kept=kept, id_parts=id_parts)


def newest_rows(offsets: Array, moments: Array | None) -> Array:
    """Finds each series' latest row, or without times its last. A series with no rows gets any."""
    lasts = (offsets[1:] - 1).clip(0)
    if moments is None:
        return lasts
    series = np.arange(len(lasts)).repeat(np.diff(offsets))
    return np.asarray(np.lexsort((moments, series))[lasts])
