"""Typed tables: pandas, polars and Arrow in memory, and Parquet and Arrow files.

The caller's table is left unchanged. A request's body is measured before it is unpacked.
"""

import json
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.errors import InputError, quote_value
from ...core.panel import offsets_of
from ..options import ARROW, Body, is_table
from ..table import (
    PIECE_CELLS,
    Table,
    as_arrow,
    check_width,
    column_names,
    is_text,
    one_array,
    simplify_type,
)
from ..times.columns import period_starts, unwrap_column
from ..times.finding import holds_dates
from .streams import check_size, open_seekable, source_name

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
    """Makes a column of Python objects. Mixed kinds become text, and mixed containers JSON."""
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
    """Makes one array of a column, with no dictionary or other wrapping."""
    kind = column.type
    if isinstance(kind, pa.ExtensionType):  # such as pandas' periods
        column = one_array(unwrap_column(column))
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
    """Makes a table of a table, texts or sequences, with `answers` as the column `name`."""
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
        raise InputError(
            f"X is {quote_value(items)}. It takes a table, or a list of sequences or texts."
        )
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
    """Wraps a table as an Arrow body, in place of a second file. Messages call it by `name`."""
    table = pa.table(from_frame(frame, Table({}, np.arange(0))).columns)
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return Body(sink.getvalue().to_pybytes(), ARROW, limit=sys.maxsize, name=f"`{name}`")


VALUE_BYTES = 8  # the least that a cell takes once it is read


def parquet_size(metadata: "pa.parquet.FileMetaData") -> int:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(place) for group in groups for place in range(group.num_columns))
    return sum(max(each.total_uncompressed_size, VALUE_BYTES * each.num_values) for each in chunks)


def decoded_size(column: pa.Array) -> int:
    """Bytes of a column once the strings that it stores once are repeated in every row."""
    kind, least = column.type, VALUE_BYTES * len(column)
    if isinstance(column, pa.ExtensionArray):
        return decoded_size(column.storage)
    if pa.types.is_dictionary(kind) and not pa.types.is_nested(kind.value_type):
        if pa.types.is_primitive(kind.value_type) or not len(column.dictionary):
            return least
        return least + int(
            pc.sum(text_lengths(column.dictionary).take(column.indices)).as_py() or 0
        )
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return least + int(pc.sum(text_lengths(column)).as_py() or 0)
    if pa.types.is_struct(kind):
        return least + sum(map(decoded_size, column.flatten()))
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return least + decoded_size(column.flatten())
    if pa.types.is_nested(kind) or pa.types.is_dictionary(kind):
        raise InputError(f"A column of {kind} is not read. Send plain columns or lists.")
    return max(least, int(column.nbytes))


def text_lengths(column: pa.Array) -> pa.Array:
    if pa.types.is_string_view(column.type) or pa.types.is_binary_view(column.type):
        views = np.frombuffer(
            column.buffers()[1], np.uint32
        )  # four words each; the length is first
        return pa.array(views[4 * column.offset :: 4][: len(column)])
    return pc.binary_length(column)


def stream_size(data: bytes) -> int:
    """Bytes of an Arrow stream once unpacked. pyarrow hides that, but each buffer states it."""
    size = 0
    for message in pa.ipc.MessageReader.open_stream(data):
        if message.type == "schema":
            continue
        # Field numbers are those of Message.fbs in the Arrow format.
        metadata = message.metadata.to_pybytes()
        batch = flatbuffer_field(metadata, struct.unpack_from("<I", metadata)[0], 2)
        if message.type == "dictionary":
            batch = flatbuffer_field(metadata, batch, 1)
        if not flatbuffer_field(metadata, batch, 3):  # no compression
            size += message.body.size
            continue
        buffers = flatbuffer_field(metadata, batch, 2)
        count = struct.unpack_from("<I", metadata, buffers)[0]
        for start, length in struct.iter_unpack("<qq", metadata[buffers + 4 :][: 16 * count]):
            if length:
                size += max(length, struct.unpack_from("<q", message.body, start)[0])
    return size


def flatbuffer_field(data: bytes, table: int, field: int) -> int:
    """Where a table's field points to, or 0 if it has no such field."""
    fields = table - struct.unpack_from("<i", data, table)[0]
    entry = 4 + 2 * field
    if entry >= struct.unpack_from("<H", data, fields)[0]:
        return 0
    offset = struct.unpack_from("<H", data, fields + entry)[0]
    return int(offset and table + offset + struct.unpack_from("<I", data, table + offset)[0])


def read_columnar(source: Path | Body, kind: str, blank: Table) -> Iterator[Table]:
    """Reads Parquet or Arrow in pieces. Small batches are joined: the first shows the layout."""
    held: list[pa.RecordBatch] = []
    first, cells, size = 1, 0, 0
    with open_seekable(source) as file:
        try:
            batches = parquet_batches if kind == "Parquet" else arrow_batches
            for batch in batches(source, file, blank.most_columns):
                if isinstance(source, Body):
                    batch.validate(full=True)
                    size += sum(map(decoded_size, batch.columns))
                    check_size(source, size)
                held += [batch] if batch.num_columns else []
                cells += batch.num_rows * batch.num_columns
                if 2 * cells > PIECE_CELLS:
                    yield (piece := from_arrow(pa.Table.from_batches(held), blank, first))
                    held, first, cells = [], first + len(piece), 0
            if held:
                yield from_arrow(pa.Table.from_batches(held), blank, first)
        except (pa.ArrowException, OSError, struct.error, UnicodeError) as error:
            raise InputError(
                f"{source_name(source)} is not a whole {kind} file ({str(error)[:200]}). "
                "Save it again."
            ) from None


def parquet_batches(
    source: Path | Body, file: IO[bytes], most_columns: int
) -> Iterator[pa.RecordBatch]:
    from pyarrow import parquet

    reader = parquet.ParquetFile(file)
    check_width(len(reader.schema), most_columns)
    if isinstance(source, Body):
        check_size(source, parquet_size(reader.metadata))
        # As dictionaries, repeated strings can be counted before they take up room.
        texts = [each.path for each in reader.schema if each.physical_type == "BYTE_ARRAY"]
        reader = parquet.ParquetFile(file, read_dictionary=texts)
    rows = max(1, PIECE_CELLS // max(1, len(reader.schema)))
    yield from reader.iter_batches(rows, use_threads=False)


def arrow_batches(
    source: Path | Body, file: IO[bytes], most_columns: int
) -> Iterator[pa.RecordBatch]:
    indexed = file.read(6) == b"ARROW1"  # the file format, which Feather is too
    file.seek(0)
    if isinstance(source, Body):
        stream = source.data[8:] if indexed else source.data  # a file holds a stream
        check_size(source, stream_size(stream))
        batches = pa.ipc.open_stream(stream)
        check_width(len(batches.schema), most_columns)
        yield from batches
    elif indexed:
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(file)
