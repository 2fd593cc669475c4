"""Writes CSV a column at a time. Arrow's own writer quotes every string, and is slow on floats."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import BinaryIO

import numpy as np
import orjson
import pyarrow as pa
from pyarrow import compute

from ...core.arrays import Array
from ..arrow import as_numpy, is_text, text_array

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
NEEDS_QUOTES = re.compile(r'[",\r\n]')
BATCH_ROWS = 16_384
COMMA, NEWLINE = b",\n"
SEPARATOR, NOTHING = text_array([",", ""])


def write_csv(stream: BinaryIO, tables: Iterable[pa.Table]) -> None:
    for number, table in enumerate(tables):
        if number == 0:
            stream.write(",".join(map(text_cell, table.column_names)).encode() + b"\n")
        for batch in table.to_batches(BATCH_ROWS):
            if len(batch):
                stream.write(lines(batch))


def lines(batch: pa.RecordBatch) -> memoryview:
    parts: list[pa.Array | pa.Scalar] = []
    for are_floats, columns in groupby(batch.columns, lambda each: pa.types.is_floating(each.type)):
        if are_floats:
            parts.append(number_cells(list(columns)))
        else:
            parts += (part for each in columns for part in (text_cells(each), SEPARATOR))
    ends, text = bytes_of(compute.binary_join_element_wise(*parts, NOTHING))
    text = text.copy()
    text[ends[1:] - 1] = NEWLINE  # in place of each row's last comma
    return text.data


def bytes_of(texts: pa.Array) -> tuple[Array, Array]:
    """A `large_string` array's offsets [cells + 1], from 0, and its bytes."""
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    return edges - edges[0], np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]


def number_cells(columns: list[pa.Array]) -> pa.Array:
    """Each row's numbers in these neighbouring columns, with a comma after each."""
    numbers = np.stack([as_numpy(each) for each in columns], axis=1, dtype=np.float64)
    listed = orjson.dumps(numbers.ravel(), option=orjson.OPT_SERIALIZE_NUMPY)
    if not np.isfinite(numbers).all():
        listed = listed.replace(b"null", b"")
    text = np.frombuffer(listed, np.uint8)[1:].copy()
    text[-1] = COMMA  # in place of the list's bracket
    ends = np.flatnonzero(text == COMMA)[len(columns) - 1 :: len(columns)] + 1
    offsets = np.concatenate([[0], ends], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.large_string(), len(numbers), buffers)


def text_cells(column: pa.Array) -> pa.Array:
    if is_text(column) and not column.null_count:
        column = column.cast(pa.large_string())
        if not needs_care(column):
            return column
    distinct = compute.dictionary_encode(column, null_encoding="encode")
    return text_array(list(map(text_cell, distinct.dictionary.to_pylist()))).take(distinct.indices)


def needs_care(texts: pa.Array) -> bool:
    """Whether `text_cell` might change any of these."""
    offsets, data = bytes_of(texts)
    firsts, whole = data[offsets[offsets < len(data)]].tobytes(), data.tobytes()
    return not firsts.isalnum() or any(mark in whole for mark in b'",\r\n')


def text_cell(cell: object) -> str:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe keeps it text."""
    if not isinstance(cell, str):
        return "" if cell is None else str(cell)
    if FORMULA.match(cell) and not NUMBER.fullmatch(cell):
        cell = f"'{cell}"
    return '"' + cell.replace('"', '""') + '"' if NEEDS_QUOTES.search(cell) else cell
