"""A table, or a piece of one, as Arrow columns. Every format is read into this."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Self
from unicodedata import normalize

import numpy as np
import pyarrow as pa

from ..core.arrays import Array
from ..core.errors import InputError, TooLargeError
from .arrow import as_arrow, is_nested

PIECE_CELLS = 1_000_000
MAX_COLUMNS = 100_000
MAX_BODY_COLUMNS = 50_000  # each costs a few calls, however short it is
MAX_PADDING = 50  # a table may be this many times larger than the cells it was given
WARNINGS_FOR_ALL = ("decimal", "columns", "formula")  # others about a file go to its first item
FREE_CELLS = 10_000_000  # up to here, it may be as empty as it likes


@dataclass(frozen=True)
class Remarks:
    """What the reader tells the user about a source. All of its pieces share one."""

    choices: dict[str, str] = field(default_factory=dict)  # for the layout line, as `sheet`
    warnings: dict[str, str] = field(default_factory=dict)  # the first of each kind
    rows: dict[str, list[Array]] = field(default_factory=dict)  # where a kind concerns only some

    def warn(self, kind: str, message: str) -> None:
        self.warnings.setdefault(kind, message)

    def find_affected(self, kind: str, rows: Array, offsets: Array) -> Array:
        """Which items get this warning. `offsets` says which of the file's `rows` each one has."""
        if kind in self.rows:
            counts = np.append(0, np.isin(rows, np.concatenate(self.rows[kind])).cumsum())
            return np.diff(counts[offsets]) > 0
        return np.arange(len(offsets) - 1) < (len(offsets) if kind in WARNINGS_FOR_ALL else 1)

    def describe(self) -> list[str]:
        return [f"{name}: {choice}" for name, choice in self.choices.items()]

    def sentences(self) -> list[str]:
        """The warnings, after any choice that a user may want to change."""
        named = [name for name in ("sheet", "encoding") if name in self.choices]
        read = [f"Reading the {name} {self.choices[name]}." for name in named]
        return [*read, *self.warnings.values()]

    def explain(self) -> str:
        """Those sentences, to follow an error that they may explain."""
        return "".join(f" {each}" for each in self.sentences())


@dataclass(frozen=True)
class Table:
    """A text file's cells are strings as they were spelled, and an empty cell is null."""

    columns: dict[str, pa.Array]
    rows: Array  # each row's number in the file, for messages
    header: bool = True  # without one, the columns are named "1", "2", ...
    decimal: str | None = None  # the mark that the first rows or the separator suggest
    decimal_stated: bool = False  # by the user, so that no cell overrules it
    most_columns: int = MAX_COLUMNS
    # Of a typed source's columns, by name. Ids and kept columns go back in these types.
    stored_types: dict[str, pa.DataType] = field(default_factory=dict)
    separator: str = ""  # of a delimited file
    continental: bool = False  # its dates or currency suggest that a point groups thousands
    missing: tuple[str, ...] = ()  # the user's own markers
    partitions: dict[str, int] = field(default_factory=dict)  # a folder's keys: how many values
    remarks: Remarks = field(default_factory=Remarks)
    # Rows of empty cells are left out, but they count where items are numbered.
    empty_rows: list[int] = field(default_factory=list)  # the lines of those met so far, shared
    skipped: Array | None = None  # [rows]: how many came before each row. None if none did
    # Set by whoever reads the first piece: types that later pieces of text may be parsed into.
    wanted_types: dict[str, pa.DataType] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> pa.Array:
        """A later piece of a file may lack a column, which is then empty."""
        if name in self.columns:
            return self.columns[name]
        return pa.nulls(len(self), pa.string())

    @property
    def names(self) -> list[str]:
        return list(self.columns)

    def select(self, names: Iterable[str]) -> Self:
        return replace(self, columns={name: self[name] for name in names})

    def take(self, rows: Array | slice) -> Self:
        if isinstance(rows, slice):
            columns = {name: column[rows] for name, column in self.columns.items()}
        else:
            indices = as_arrow(rows)
            columns = {name: column.take(indices) for name, column in self.columns.items()}
        skipped = None if self.skipped is None else self.skipped[rows]
        return replace(self, columns=columns, rows=self.rows[rows], skipped=skipped)

    def pieces(self) -> Iterator[Self]:
        size = max(1, PIECE_CELLS // max(1, len(self.columns)))
        return (self.take(slice(start, start + size)) for start in range(0, len(self), size))

    @cached_property
    def _by_simple_name(self) -> dict[str, str]:
        return {simple(name): name for name in reversed(self.columns)}

    def match(self, *names: str) -> str | None:
        """The column with the first of these names that is there, in any case and spacing."""
        loose = self._by_simple_name
        found = (name if name in self.columns else loose.get(simple(name)) for name in names)
        return next(filter(None, found), None)

    def find(self, name: str) -> str:
        if (found := self.match(name)) is None:
            raise InputError(f"There is no column {name!r}. The columns are {listed(self.names)}.")
        return found


def join_tables(pieces: Sequence[Table]) -> Table:
    if len(pieces) == 1:
        return pieces[0]
    names = dict.fromkeys(name for piece in pieces for name in piece.columns)
    rows = np.concatenate([piece.rows for piece in pieces])
    check_padding(len(rows), len(names), sum(len(each) * len(each.columns) for each in pieces))
    columns = {name: join_columns(name, [piece[name] for piece in pieces]) for name in names}
    decimal = next((piece.decimal for piece in pieces if piece.decimal), None)
    skipped = None
    if any(piece.skipped is not None for piece in pieces):
        counts = [np.zeros(len(p), np.int64) if p.skipped is None else p.skipped for p in pieces]
        skipped = np.maximum.accumulate(np.concatenate(counts))
    return replace(pieces[0], columns=columns, rows=rows, decimal=decimal, skipped=skipped)


def join_columns(name: str, parts: list[pa.Array]) -> pa.Array:
    """Joins a column's pieces. Those of JSON or of several files may differ in type."""
    filled = [part for part in parts if part.null_count < len(part)] or parts[:1]
    kind = filled[0].type
    if any(part.type != kind for part in filled):
        if any(map(is_nested, filled)):
            raise InputError(f"Column {name!r} holds lists. It takes one value a row.")
        numeric = all(pa.types.is_integer(p.type) or pa.types.is_floating(p.type) for p in filled)
        whole = all(pa.types.is_integer(part.type) for part in filled)
        kind = pa.int64() if whole else pa.float64() if numeric else pa.large_string()
    return pa.concat_arrays(
        [
            part.cast(kind, safe=False)
            if part.null_count < len(part)
            else pa.nulls(len(part), kind)
            for part in parts
        ]
    )


def check_padding(rows: int, width: int, cells: int) -> None:
    """Refuses a table that would be nearly all empty cells once its rows are of one length."""
    if rows * width > max(MAX_PADDING * cells, FREE_CELLS):
        raise InputError(
            f"The table has {width:,} columns, and most rows fill under 2% of them. "
            "Write one value a row instead, with a column that names its series."
        )


def check_width(width: int, most: int = MAX_COLUMNS) -> None:
    if width > most:
        raise TooLargeError(f"The table has over {most:,} columns. Write one step a row.")


def column_names(cells: list[str]) -> list[str]:
    """A header's cells as names. An empty one becomes its position, from 1."""
    check_width(len(cells))
    names = [cell or str(position) for position, cell in enumerate(cells, 1)]
    if cells[:1] == [""] and "1" in cells:  # pandas' row numbers, beside numbered columns
        names[0] = "Unnamed: 0"
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InputError(f"{count} columns are named {name!r}. Give each its own name.")
    return names


def listed(names: Iterable[object], limit: int = 12) -> str:
    """Quotes the first names, for a message."""
    shown = [repr(str(name)[:40]) for name in islice(names, limit + 1)]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "")


def simple(name: object) -> str:
    """A column name without its case, spaces and underscores."""
    return re.sub(r"[\s_]+", "", normalize("NFKC", str(name)).casefold())
