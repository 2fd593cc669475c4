"""A table, or a piece of one, as Arrow columns. Every format is read into this.

Its columns go to and from NumPy by hand. pyarrow's own conversions (`pa.array`, `to_numpy`, a
Python scalar as an argument) import pandas, which makes a short `predict` a quarter slower.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Self, TypeVar
from unicodedata import normalize
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.arrays import Array
from ..core.errors import InputError, TooLargeError

FLOAT_DIGITS = 15  # that a float, and so a spreadsheet, holds exactly
HEX_MARK = "\\x"  # starts the text for bytes that are no text, as in PostgreSQL
NOT_PLAIN_TEXT = r"^\\x|[\x00-\x08\x0b\x0c\x0e-\x1f]"

Part = TypeVar("Part")


def as_numpy(array: pa.Array | pa.ChunkedArray, null: float = np.nan) -> Array:
    """Converts numbers, booleans or timestamps, with `null` for a null. It may be read-only."""
    array = one_array(array)
    if pa.types.is_boolean(array.type):
        return as_numpy(array.cast(pa.uint8()), 0).view(bool)
    if pa.types.is_timestamp(array.type):
        ticks = as_numpy(array.view(pa.int64()), np.iinfo(np.int64).min)
        return ticks.view(f"M8[{array.type.unit}]")
    kind = "f" if pa.types.is_floating(array.type) else "i"
    kind = "u" if pa.types.is_unsigned_integer(array.type) else kind
    dtype = np.dtype(f"{kind}{array.type.byte_width}")
    if not len(array):
        return np.empty(0, dtype)
    values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    return np.where(as_numpy(array.is_null()), null, values) if array.null_count else values


def as_arrow(array: Array) -> pa.Array:
    """Converts a flat array of numbers, booleans or datetime64."""
    data = np.packbits(array, bitorder="little") if array.dtype == bool else array
    buffer = pa.py_buffer(np.ascontiguousarray(data).view(np.uint8))
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), [None, buffer])


def with_nulls(numbers: Array) -> pa.Array:
    """Converts a flat array of floats, with a null for each NaN."""
    return mask_nulls(as_arrow(numbers), ~np.isnan(numbers))


def mask_nulls(column: pa.Array, valid: Array) -> pa.Array:
    """Puts a null where `valid` is false, in a column from `as_arrow` or `text_array`."""
    buffers = [as_arrow(valid).buffers()[1], *column.buffers()[1:]]
    return pa.Array.from_buffers(column.type, len(column), buffers)


def cell_bytes(column: pa.Array) -> Array:
    """Counts the bytes of each text, or 16 for a cell of any other type."""
    if is_text(column) or is_bytes(column.type):
        return as_numpy(pc.binary_length(column), 0).astype(np.int64)
    return np.full(len(column), 16)


def text_array(texts: Sequence[str]) -> pa.Array:
    encoded = list(map(str.encode, texts))
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(encoded), buffers)


def texts_at(texts: Sequence[str], indices: Array) -> pa.Array:
    return text_array(texts).take(as_arrow(indices))


def table_of(columns: Mapping[str, Array | pa.Array]) -> pa.Table:
    arrays = [as_arrow(each) if isinstance(each, np.ndarray) else each for each in columns.values()]
    return pa.Table.from_arrays(arrays, list(columns))


def is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def is_nested(column: pa.Array) -> bool:
    """Whether the cells are lists or records. Those of mixed shapes are held as JSON."""
    return pa.types.is_nested(column.type) or isinstance(column.type, pa.JsonType)


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    if not column.num_chunks:
        return pa.nulls(0, column.type)
    return column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)


def is_bytes(kind: pa.DataType) -> bool:
    plain = (pa.binary(), pa.large_binary(), pa.binary_view())
    return kind in plain or bool(pa.types.is_fixed_size_binary(kind))


def simplify_type(column: pa.Array) -> pa.Array:
    """Turns UUIDs, bytes and decimals into text or floats, which `restore_type` undoes exactly."""
    kind = column.type
    if kind == pa.uuid():
        return pa.array([cell and str(cell) for cell in column.to_pylist()], pa.large_string())
    if is_bytes(kind):
        return spell_bytes(column.cast(pa.large_binary()))
    if not pa.types.is_decimal(kind):
        return column
    if kind.precision <= FLOAT_DIGITS:  # a direct cast may miss the nearest float
        return column.cast(pa.large_string()).cast(pa.float64())
    # Whole numbers lose the zeros after their point. Arrow writes some zeros as 0E-9.
    return pc.replace_substring_regex(
        column.cast(pa.large_string()), r"^(?:(-?\d+)\.0+|(0)E-\d+)$", r"\1\2"
    )


def spell_bytes(column: pa.Array) -> pa.Array:
    """Spells the cells that hold UTF-8 text as that text, and the others in hexadecimal."""
    if not pc.match_substring_regex(column, NOT_PLAIN_TEXT).true_count:
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.large_string())

    def spell(cell: bytes) -> str:
        with suppress(UnicodeDecodeError):
            if not re.search(NOT_PLAIN_TEXT, text := cell.decode()):
                return text
        return HEX_MARK + cell.hex()

    distinct = column.dictionary_encode()
    return text_array(list(map(spell, distinct.dictionary.to_pylist()))).take(distinct.indices)


def restore_type(column: pa.Array, kind: pa.DataType | None) -> pa.Array:
    """Converts a column to the type that it was stored in, if its cells fit that."""
    if kind is None or kind == column.type:
        return column

    def parse(cell: str) -> bytes:
        if kind == pa.uuid():
            return UUID(cell).bytes
        return bytes.fromhex(cell[2:]) if cell.startswith(HEX_MARK) else cell.encode()

    with suppress(ValueError, pa.ArrowNotImplementedError):
        if kind == pa.uuid() or is_bytes(kind):
            cells = [None if cell is None else parse(cell) for cell in column.to_pylist()]
            return pa.array(cells, kind)
        return column.cast(kind)
    return column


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
        """Marks the items with this warning. `offsets` says which of the `rows` each one has."""
        if kind in self.rows:
            counts = np.append(0, np.isin(rows, np.concatenate(self.rows[kind])).cumsum())
            return np.diff(counts[offsets]) > 0
        return np.arange(len(offsets) - 1) < (len(offsets) if kind in WARNINGS_FOR_ALL else 1)

    def describe(self) -> list[str]:
        return [f"{name}: {choice}" for name, choice in self.choices.items()]

    def sentences(self) -> list[str]:
        """Lists the warnings, after any choice that a user may want to change."""
        named = [name for name in ("sheet", "encoding") if name in self.choices]
        read = [f"Reading the {name} {self.choices[name]}." for name in named]
        return [*read, *self.warnings.values()]

    def explain(self) -> str:
        """Joins the remarks' sentences, to follow an error that they may explain."""
        return "".join(f" {each}" for each in self.sentences())


@dataclass(frozen=True)
class Table:
    """A piece of a table, as Arrow columns.

    A text file's cells are strings as they were spelled, and an empty cell is null.
    """

    columns: dict[str, pa.Array] = field(default_factory=dict)
    rows: Array = field(default_factory=lambda: np.arange(0))  # their numbers in the file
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
        """Gives a column. A later piece of a file may lack it, and then it is empty."""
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
        return {simplify_name(name): name for name in reversed(self.columns)}

    def match(self, *names: str) -> str | None:
        """Finds the first of these names that is a column's, in any case and spacing."""
        loose = self._by_simple_name
        found = (name if name in self.columns else loose.get(simplify_name(name)) for name in names)
        return next(filter(None, found), None)

    def find(self, name: str) -> str:
        if (found := self.match(name)) is None:
            raise InputError(
                f"There is no column {name!r}. The columns are {quote_names(self.names)}."
            )
        return found

    def find_all(self, flag: str) -> tuple[str, ...]:
        """Finds a flag's columns. It holds one name, or several with commas between them."""
        return tuple(map(self.find, [flag] if self.match(flag) else flag.split(",")))


def gather_parts(parts: Iterable[Part], count_cells: Callable[[Part], int]) -> Iterator[list[Part]]:
    """Gathers small parts into pieces: each has a fixed cost, and the first shows the layout."""
    held, cells = [], 0
    for part in parts:
        held.append(part)
        cells += count_cells(part)
        if 2 * cells > PIECE_CELLS:
            yield held
            held, cells = [], 0
    if held:
        yield held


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
        skipped = np.concatenate(counts)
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
    """Makes names of a header's cells. An empty one becomes its position, from 1."""
    check_width(len(cells))
    names = [cell or str(position) for position, cell in enumerate(cells, 1)]
    if cells[:1] == [""] and "1" in cells:  # pandas' row numbers, beside numbered columns
        names[0] = "Unnamed: 0"
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InputError(f"{count} columns are named {name!r}. Give each its own name.")
    return names


def quote_names(names: Iterable[object], limit: int = 12) -> str:
    """Quotes the first names, for a message."""
    shown = [repr(str(name)[:40]) for name in islice(names, limit + 1)]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "")


def simplify_name(name: object) -> str:
    """Strips a column's name of its case, spaces and underscores."""
    return "".join(normalize("NFKC", str(name)).casefold().split()).replace("_", "")
