"""Arrays between Arrow and NumPy.

pyarrow's own conversions (`pa.array`, `to_numpy`, a Python scalar as an argument) import pandas,
which takes longer than reading most files.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from ..core.arrays import Array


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
    valid = as_arrow(~np.isnan(numbers)).buffers()[1]
    whole = as_arrow(numbers)
    return pa.Array.from_buffers(whole.type, len(whole), [valid, whole.buffers()[1]])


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
