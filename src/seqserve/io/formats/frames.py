"""Tables in memory: pandas, polars and Arrow. The caller's table is left unchanged."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.errors import InputError, brief
from ...core.panel import offsets_of
from ..arrow import as_arrow, is_text, one_array, simplify_type
from ..options import ARROW, Body, is_table
from ..table import Table, column_names
from ..times.columns import period_starts, unwrapped
from ..times.finding import holds_dates

UNNAMED_INDEX = "__index_level_"  # how Arrow and Parquet name one of pandas'
NOT_A_TIME = np.iinfo(np.int64).min
LONE_NAME = "y"  # of a Series that has none


def from_frame(frame: Any, blank: Table) -> Table:
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return from_arrow(frame, blank)
    if hasattr(frame, "index"):
        return from_pandas(frame, blank)
    import narwhals

    frame = narwhals.from_native(frame, allow_series=True)
    if isinstance(frame, narwhals.Series):
        frame = frame.alias(frame.name or LONE_NAME).to_frame()
    return from_arrow(frame.lazy().collect().to_arrow(), blank)


def from_pandas(frame: Any, blank: Table) -> Table:
    if frame.ndim == 1:
        frame = frame.to_frame(LONE_NAME if frame.name is None else frame.name)
    names = [" ".join(map(str, name)) if type(name) is tuple else str(name) for name in frame]
    columns = [pandas_column(column) for _, column in frame.items()]
    index = frame.index
    levels = [index.get_level_values(level) for level in range(index.nlevels)]
    meaningful = [each for each in levels if each.name is not None or each.dtype.kind not in "iu"]
    header = list(frame.columns) != list(range(len(columns)))
    indexes = [(level.name, pandas_column(level)) for level in meaningful]
    return assemble_table(indexes, names, columns, replace(blank, header=header), 1)


def pandas_column(column: Any) -> pa.Array:
    if column.dtype == np.float64:  # looking for NaN would take a pass, and it stays missing
        return as_arrow(column.to_numpy())
    if isinstance(column.dtype, np.dtype) and column.dtype.kind == "M" and len(column):
        moments = column.to_numpy()
        if moments.view(np.int64).min() > NOT_A_TIME:
            return as_arrow(moments)
    with suppress(pa.ArrowException, OverflowError, UnicodeError, TypeError):
        array = pa.array(column, from_pandas=True)
        if not pa.types.is_struct(array.type):  # which would give each record every key
            return flatten_column(array)
    return from_cells(column.astype(object).where(column.notna(), None).tolist())


def from_cells(cells: Sequence[Any]) -> pa.Array:
    """Python objects of any kind. Mixed kinds become text, and mixed lists or records JSON."""
    kinds = set(map(type, cells)) - {type(None)}
    if kinds <= {int, float} or kinds in ({bool}, {list}):
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(cells)
    try:
        if any(hasattr(kind, "__len__") and not issubclass(kind, str | bytes) for kind in kinds):
            texts = [json.dumps(cell, default=as_lists) for cell in cells]
            return pa.ExtensionArray.from_storage(pa.json_(), pa.array(texts))
        return pa.array([None if cell is None else str(cell) for cell in cells], pa.large_string())
    except UnicodeError:
        raise InputError("A text holds half of a surrogate pair. Give valid Unicode.") from None


def as_lists(cell: Any) -> object:
    if hasattr(cell, "columns"):
        return cell.to_dict("list")
    return cell.tolist() if hasattr(cell, "tolist") else str(cell)


def from_arrow(table: pa.Table | pa.RecordBatch, blank: Table, first: int = 1) -> Table:
    indexes, names, columns = [], [], []
    for field, column in zip(table.schema, table.columns, strict=True):
        notes = field.metadata or {}
        if notes.get(b"ARROW:extension:name") == b"pandas.period":  # pandas is not loaded
            column = period_starts(column, json.loads(notes[b"ARROW:extension:metadata"])["freq"])
        if not field.name.startswith(UNNAMED_INDEX):
            names.append(field.name)
            columns.append(flatten_column(column))
        elif not pa.types.is_integer(column.type):
            indexes.append((None, flatten_column(column)))
    return assemble_table(indexes, names, columns, blank, first)


def flatten_column(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array, with no dictionary or other wrapping."""
    kind = column.type
    if isinstance(kind, pa.ExtensionType):  # such as pandas' periods
        column = one_array(unwrapped(column))
        return getattr(column, "storage", column)
    if pa.types.is_dictionary(kind):
        chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        parts = [flatten_column(chunk.dictionary).take(chunk.indices) for chunk in chunks]
        return one_array(pa.chunked_array(parts)) if parts else pa.nulls(0)
    if pa.types.is_float16(kind):
        column = column.cast(pa.float64())
    elif kind == pa.string_view():
        column = column.cast(pa.large_string())
    elif kind == pa.binary_view():
        column = column.cast(pa.large_binary())
    elif pa.types.is_null(kind):
        return pa.nulls(len(column), pa.string())
    return one_array(column)


def assemble_table(
    indexes: list[tuple[Any, pa.Array]],
    names: list[str],
    columns: list[pa.Array],
    blank: Table,
    first: int,
) -> Table:
    """Puts the index first. One with no name is the time if it holds dates, or else the id."""
    names = [name.strip() for name in names]
    for name, level in reversed(indexes):
        if name is None and holds_dates("time", level):
            name = "time"
        elif name is None and (is_text(level) or level.type == pa.uuid()):
            name = "id"
        if name is not None and str(name) not in names:
            names, columns = [str(name), *names], [level, *columns]
    rows = np.arange(first, first + (len(columns[0]) if columns else 0), dtype=np.uint32)
    stored = dict(zip(column_names(names), columns, strict=True))
    return replace(
        blank,
        columns={name: simplify_type(column) for name, column in stored.items()},
        rows=rows,
        stored_types={name: column.type for name, column in stored.items()},
    )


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
    return flatten_column(from_cells([None if cell != cell else cell for cell in cells]))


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
