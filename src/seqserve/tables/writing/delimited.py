"""Writes CSV a column at a time. Arrow's own writer quotes every string, and is slow on floats."""

import re
from collections.abc import Iterable
from typing import BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import compute

from ..arrow import as_numpy, is_text, text_array

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
NEEDS_QUOTES = re.compile(r'[",\r\n]')
BATCH_ROWS = 16_384
COMMA, NEWLINE = b",\n"


def write_csv(stream: BinaryIO, tables: Iterable[pa.Table]) -> None:
    for number, table in enumerate(tables):
        if number == 0:
            stream.write(",".join(map(text_cell, table.column_names)).encode() + b"\n")
        for batch in table.to_batches(BATCH_ROWS):
            if len(batch):
                stream.write(lines(batch))


def lines(batch: pa.RecordBatch) -> memoryview:
    rows = compute.binary_join_element_wise(*map(cells, batch.columns), text_array([""])[0])
    _, offsets, data = rows.buffers()
    ends = np.frombuffer(offsets, np.int64)[1 : len(rows) + 1]
    text = np.frombuffer(data, np.uint8)[: ends[-1]].copy()
    text[ends - 1] = NEWLINE  # in place of each row's last comma
    return text.data


def cells(column: pa.Array) -> pa.Array:
    """Each cell's text, with a comma after it."""
    if pa.types.is_floating(column.type):
        listed = msgspec.json.encode(as_numpy(column).tolist())
        if column.null_count:
            listed = listed.replace(b"null", b"")
        text = listed[1:-1] + b","
        ends = np.flatnonzero(np.frombuffer(text, np.uint8) == COMMA) + 1
        offsets = np.concatenate([[0], ends], dtype=np.int64)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
        return pa.Array.from_buffers(pa.large_string(), len(column), buffers)
    distinct = compute.dictionary_encode(column, null_encoding="encode")
    values = distinct.dictionary
    if is_text(values) and not values.null_count and not needs_care(values):
        comma, nothing = text_array([",", ""])
        spelled = compute.binary_join_element_wise(values.cast(comma.type), comma, nothing)
    else:
        spelled = text_array([text_cell(cell) + "," for cell in values.to_pylist()])
    return spelled.take(distinct.indices)


def needs_care(texts: pa.Array) -> bool:
    """Whether `text_cell` might change any of these."""
    return bool(compute.any(compute.match_substring_regex(texts, r'^[^\pL\pN]|[",\r\n]')).as_py())


def text_cell(cell: object) -> str:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe keeps it text."""
    if not isinstance(cell, str):
        return "" if cell is None else str(cell)
    if FORMULA.match(cell) and not NUMBER.fullmatch(cell):
        cell = f"'{cell}"
    return '"' + cell.replace('"', '""') + '"' if NEEDS_QUOTES.search(cell) else cell
