"""Arrays between Arrow and NumPy.

pyarrow's own conversions (`pa.array`, `to_numpy`, a Python scalar as an argument) import pandas,
which takes longer than reading most files.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.arrays import Array

FLOAT_DIGITS = 15  # that a float, and so a spreadsheet, holds exactly
HEX_MARK = "\\x"  # starts the text for bytes that are no text, as in PostgreSQL
NOT_PLAIN_TEXT = r"^\\x|[\x00-\x08\x0b\x0c\x0e-\x1f]"


def as_numpy(array: pa.Array | pa.ChunkedArray, null: float = np.nan) -> Array:
    """Numbers, booleans or timestamps; `null` stands for a missing number. May be read-only."""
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
    """A flat array of numbers, booleans or datetime64."""
    data = np.packbits(array, bitorder="little") if array.dtype == bool else array
    buffer = pa.py_buffer(np.ascontiguousarray(data).view(np.uint8))
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), [None, buffer])


def with_nulls(numbers: Array) -> pa.Array:
    """A flat array of floats, with a null for each NaN."""
    return mask_nulls(as_arrow(numbers), ~np.isnan(numbers))


def mask_nulls(column: pa.Array, valid: Array) -> pa.Array:
    """A column from `as_arrow` or `text_array`, with a null where `valid` is false."""
    buffers = [as_arrow(valid).buffers()[1], *column.buffers()[1:]]
    return pa.Array.from_buffers(column.type, len(column), buffers)


def cell_bytes(column: pa.Array) -> Array:
    """int64 [cells]: the size of each text, or 16 for a cell of any other type."""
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
    """UUIDs, bytes and decimals as text or floats, with nothing lost. `restore_type` undoes it."""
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
    """Cells that hold UTF-8 text as that text, and the others in hexadecimal."""
    unusual = pc.match_substring_regex(column, NOT_PLAIN_TEXT)
    if not unusual.true_count:
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.large_string())

    def spell(cell: bytes, is_unusual: bool) -> str:
        with suppress(UnicodeDecodeError):
            if not is_unusual:
                return cell.decode()
        return HEX_MARK + cell.hex()

    distinct = column.dictionary_encode()
    cells, flags = (
        distinct.dictionary,
        pc.match_substring_regex(distinct.dictionary, NOT_PLAIN_TEXT),
    )
    return text_array(list(map(spell, cells.to_pylist(), flags.to_pylist()))).take(distinct.indices)


def restore_type(column: pa.Array, kind: pa.DataType | None) -> pa.Array:
    """The column in the type that it was stored in, or unchanged if its cells do not fit that."""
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
