"""`(X, y)`, as scikit-learn has them, as one table; and a table as a second file."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.errors import InputError, brief
from ...core.panel import offsets_of
from ..options import ARROW, Body, is_table
from ..table import Table
from .frames import from_cells, from_frame, plain


def labelled_table(items: Any, answers: Any, name: str = "label") -> pa.Table:
    """`items` is a table, texts, or sequences of any lengths. `answers` are the column `name`."""
    if is_table(items):
        columns = from_frame(items, Table({}, np.arange(0))).columns
    else:
        columns = item_columns(items)
    count = len(next(iter(columns.values()), ()))
    if not hasattr(answers, "__len__") or len(answers) != count:
        raise InputError(f"X has {count:,} items. Give y one value for each of them.")
    if name in columns:
        raise InputError(f"X has a column {name!r}, where y would go. Give the table without y.")
    return pa.table(columns | {name: answer_column(answers)})


def answer_column(answers: Any) -> pa.Array:
    cells = answers if isinstance(answers, list) else np.asarray(answers).tolist()
    if getattr(answers, "shape", ())[1:] == (1,):  # a table of one column
        cells = [cell for (cell,) in cells]
    cells = [cell.item() if isinstance(cell, np.generic) else cell for cell in cells]
    return plain(from_cells([None if cell != cell else cell for cell in cells]))


def item_columns(items: Any) -> dict[str, pa.Array]:
    if isinstance(items, str | bytes | Mapping) or not hasattr(items, "__len__") or not len(items):
        raise InputError(f"X is {brief(items)}. It takes a table, or a list of sequences or texts.")
    if any(isinstance(item, str) for item in items):
        return {"text": from_cells([item if isinstance(item, str) else None for item in items])}
    try:
        arrays = [np.asarray(item, np.float64) for item in items]
    except (TypeError, ValueError) as error:
        raise InputError(f"X holds more than numbers or texts: {error}.") from None
    if len({each.shape[1:] for each in arrays}) > 1 or any(a.ndim not in (1, 2) for a in arrays):
        raise InputError(
            "X takes [items, steps], or [items, steps, channels] with the same channels in each."
        )
    steps = np.concatenate(arrays)
    if not steps.size:
        raise InputError("X holds no values. Give each item at least one step and one channel.")
    values = pa.array(steps.ravel(), from_pandas=True)  # NaN is missing
    if steps.ndim == 2 and steps.shape[1] > 1:
        values = pa.FixedSizeListArray.from_arrays(values, steps.shape[1])
    return {"values": pa.LargeListArray.from_arrays(offsets_of(list(map(len, arrays))), values)}


def as_body(frame: Any, name: str) -> Body:
    """For a table that stands where a second file would. Messages call it by `name`."""
    table = pa.table(from_frame(frame, Table({}, np.arange(0))).columns)
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return Body(sink.getvalue().to_pybytes(), ARROW, limit=sys.maxsize, name=f"`{name}`")
