"""Several labels for an item: joined in one cell, as a list, or in a 0/1 column each."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from ..core.arrays import Array
from ..core.errors import InputError
from .arrow import is_nested, texts_at
from .cells import keys, label_text, loose
from .table import Table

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
    codes, cells = keys(table, [name])
    spelled = (loose(str(cell or "")) for cell in cells)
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
        codes, cells = keys(table, names)
        sets = [split_labels("" if cell is None else label_text(cell)) for cell in cells]
    kept = {name: column for name, column in table.columns.items() if name not in names[1:]}
    return replace(table, columns=kept | {names[0]: texts_at(list(map(join_labels, sets)), codes)})
