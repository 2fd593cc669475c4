"""Typed tables: pandas, polars and Arrow in memory, and Parquet and Arrow files.

The caller's table is left unchanged. A request's body is measured before it is unpacked.
"""

import json
import re
import struct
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
from ..options import Body, is_table
from ..table import (
    PIECE_CELLS,
    Table,
    as_arrow,
    check_width,
    column_names,
    gather_parts,
    is_text,
    one_array,
    simplify_type,
)
from ..time_columns import holds_dates
from .streams import check_size, explain_damage, open_seekable

UNNAMED_INDEX = "__index_level_"  # how Arrow and Parquet name one of pandas'
NOT_A_TIME = np.iinfo(np.int64).min
OLD_PERIODS = {"A": "Y", "H": "h", "T": "min", "S": "s"}  # as pandas 1 named them in files
LONE_NAME = "y"  # of a Series that has none
VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
PLAIN_TYPES = VIEWS | {pa.float16(): pa.float64()}  # what each of these is read as
VALUE_BYTES = 8  # the least that a cell takes once it is read

Named = list[tuple[Any, pa.Array]]  # columns and their names; a level of an index may have None
Batches = Iterator[pa.RecordBatch]


def from_frame(frame: Any, blank: Table, first: int = 1) -> Table:
    """Makes a table of a data frame, whose first row has the number `first`.

    The index comes first. One with no name is the time if it holds dates, or else the id.
    """
    if hasattr(frame, "index"):
        if frame.ndim == 1:
            frame = frame.to_frame(LONE_NAME if frame.name is None else frame.name)
        blank = replace(blank, header=list(frame.columns) != list(range(frame.shape[1])))
        index, own = split_pandas(frame)
    else:
        index, own = split_arrow(convert_to_arrow(frame))
    names, columns = [name.strip() for name, _ in own], [column for _, column in own]
    for name, level in reversed(index):
        if name is None and holds_dates("time", level):
            name = "time"
        elif name is None and (is_text(level) or level.type == pa.uuid()):
            name = "id"
        if name is not None and str(name) not in names:
            names, columns = [str(name), *names], [level, *columns]
    stored = dict(zip(column_names(names), columns, strict=True))
    return replace(
        blank,
        columns={name: simplify_type(column) for name, column in stored.items()},
        rows=np.arange(first, first + (len(columns[0]) if columns else 0), dtype=np.uint32),
        stored_types={name: column.type for name, column in stored.items()},
    )


def split_pandas(frame: Any) -> tuple[Named, Named]:
    """Gives the levels of a frame's index, except row numbers, and its columns."""
    levels = map(frame.index.get_level_values, range(frame.index.nlevels))
    meaningful = [each for each in levels if each.name is not None or each.dtype.kind not in "iu"]
    own = [
        (" ".join(map(str, name)) if type(name) is tuple else str(name), pandas_column(column))
        for name, column in frame.items()
    ]
    return [(level.name, pandas_column(level)) for level in meaningful], own


def split_arrow(table: pa.Table | pa.RecordBatch) -> tuple[Named, Named]:
    """Gives the unnamed index that pandas stored, except row numbers, and the other columns."""
    index: Named = []
    own = []
    for field, column in zip(table.schema, table.columns, strict=True):
        notes = field.metadata or {}
        if notes.get(b"ARROW:extension:name") == b"pandas.period":  # pandas is not loaded
            column = find_period_starts(column, notes[b"ARROW:extension:metadata"])
        if not field.name.startswith(UNNAMED_INDEX):
            own.append((field.name, flatten_column(column)))
        elif not pa.types.is_integer(column.type):
            index.append((None, flatten_column(column)))
    return index, own


def convert_to_arrow(frame: Any) -> pa.Table | pa.RecordBatch:
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return frame
    import narwhals

    frame = narwhals.from_native(frame, allow_series=True)
    if isinstance(frame, narwhals.Series):
        frame = frame.alias(frame.name or LONE_NAME).to_frame()
    return frame.lazy().collect().to_arrow()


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


def flatten_column(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Makes one array of a column, with no dictionary or other wrapping."""
    kind = column.type
    if isinstance(kind, pa.ExtensionType):  # such as pandas' periods
        stored = one_array(column).storage
        if kind.extension_name == "pandas.period":
            return find_period_starts(stored, kind.__arrow_ext_serialize__())
        return stored
    if pa.types.is_dictionary(kind):
        chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        parts = [flatten_column(chunk.dictionary).take(chunk.indices) for chunk in chunks]
        return one_array(pa.chunked_array(parts)) if parts else pa.nulls(0)
    if kind in PLAIN_TYPES:
        column = column.cast(PLAIN_TYPES[kind])
    elif pa.types.is_null(kind):
        return pa.nulls(len(column), pa.string())
    return one_array(column)


def find_period_starts(ordinals: pa.Array | pa.ChunkedArray, metadata: bytes) -> pa.Array:
    """Finds the first moments of pandas' periods, which a file stores as counts from 1970."""
    import pandas as pd

    frequency = json.loads(metadata)["freq"]
    alias = re.sub(r"(?<![^\d])[AHTS]\b", lambda old: OLD_PERIODS[old[0]], frequency)
    try:
        counts = ordinals.fill_null(pd.NaT.value).to_numpy()
        return pa.array(pd.PeriodIndex.from_ordinals(counts, freq=alias).to_timestamp())
    except (ValueError, OverflowError):
        message = f"Periods of {quote_value(frequency)} are not known. Save them as timestamps."
        raise InputError(message) from None


def labelled_table(items: Any, answers: Any, name: str = "label") -> pa.Table:
    """Makes a table of a table, texts or sequences, with `answers` as the column `name`."""
    columns = from_frame(items, Table()).columns if is_table(items) else item_columns(items)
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


def read_columnar(source: Path | Body, kind: str, blank: Table) -> Iterator[Table]:
    """Reads Parquet or Arrow in pieces."""
    fault, first = f"is not a whole {kind} file", 1
    with open_seekable(source) as file, explain_damage(source, fault, "Save it again."):
        read_batches = read_parquet if kind == "Parquet" else read_arrow
        batches = read_batches(source, file, blank.most_columns)
        batches = check_batches(source, batches) if isinstance(source, Body) else batches
        filled = (batch for batch in batches if batch.num_columns)
        for held in gather_parts(filled, lambda batch: batch.num_rows * batch.num_columns):
            yield (piece := from_frame(pa.Table.from_batches(held), blank, first))
            first += len(piece)


def read_parquet(source: Path | Body, file: IO[bytes], most_columns: int) -> Batches:
    from pyarrow import parquet

    reader = parquet.ParquetFile(file)
    check_width(len(reader.schema), most_columns)
    if isinstance(source, Body):
        check_size(source, measure_parquet(reader.metadata))
        # As dictionaries, repeated strings can be counted before they take up room.
        texts = [each.path for each in reader.schema if each.physical_type == "BYTE_ARRAY"]
        reader = parquet.ParquetFile(file, read_dictionary=texts)
    rows = max(1, PIECE_CELLS // max(1, len(reader.schema)))
    yield from reader.iter_batches(rows, use_threads=False)


def read_arrow(source: Path | Body, file: IO[bytes], most_columns: int) -> Batches:
    indexed = file.read(6) == b"ARROW1"  # the file format, which Feather is too
    file.seek(0)
    if isinstance(source, Body):
        stream = source.data[8:] if indexed else source.data  # a file holds a stream
        check_size(source, measure_stream(stream))
        batches = pa.ipc.open_stream(stream)
        check_width(len(batches.schema), most_columns)
        yield from batches
    elif indexed:
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(file)


def check_batches(body: Body, batches: Batches) -> Batches:
    """Refuses a request's batches if they are malformed, or too large once they are decoded."""
    size = 0
    for batch in batches:
        batch.validate(full=True)
        size += sum(map(measure_column, batch.columns))
        check_size(body, size)
        yield batch


def measure_parquet(metadata: "pa.parquet.FileMetaData") -> int:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(place) for group in groups for place in range(group.num_columns))
    return sum(max(each.total_uncompressed_size, VALUE_BYTES * each.num_values) for each in chunks)


def measure_column(column: pa.Array) -> int:
    """Counts a column's bytes once the strings that it stores once are repeated in every row."""
    kind, least = column.type, VALUE_BYTES * len(column)
    if isinstance(column, pa.ExtensionArray):
        return measure_column(column.storage)
    if pa.types.is_dictionary(kind) and not pa.types.is_nested(kind.value_type):
        if pa.types.is_primitive(kind.value_type) or not len(column.dictionary):
            return least
        lengths = measure_texts(column.dictionary).take(column.indices)
        return least + int(pc.sum(lengths, min_count=0).as_py())
    if kind in VIEWS:
        return least + int(pc.sum(measure_texts(column), min_count=0).as_py())
    if pa.types.is_struct(kind):
        return least + sum(map(measure_column, column.flatten()))
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return least + measure_column(column.flatten())
    if pa.types.is_nested(kind) or pa.types.is_dictionary(kind):
        raise InputError(f"A column of {kind} is not read. Send plain columns or lists.")
    return max(least, int(column.nbytes))


def measure_texts(column: pa.Array) -> pa.Array:
    if column.type not in VIEWS:
        return pc.binary_length(column)
    words = np.frombuffer(column.buffers()[1], np.uint32)  # four a cell; its length is the first
    return as_arrow(words[4 * column.offset :: 4][: len(column)])


def measure_stream(data: bytes) -> int:
    """Counts a stream's bytes once unpacked. pyarrow hides them, but each buffer states its own."""
    size = 0
    for message in pa.ipc.MessageReader.open_stream(data):
        if message.type == "schema":
            continue
        # Field numbers are those of Message.fbs in the Arrow format.
        metadata = message.metadata.to_pybytes()
        batch = find_field(metadata, struct.unpack_from("<I", metadata)[0], 2)
        if message.type == "dictionary":
            batch = find_field(metadata, batch, 1)
        if not find_field(metadata, batch, 3):  # no compression
            size += message.body.size
            continue
        buffers = find_field(metadata, batch, 2)
        count = struct.unpack_from("<I", metadata, buffers)[0]
        for start, length in struct.iter_unpack("<qq", metadata[buffers + 4 :][: 16 * count]):
            if length:
                size += max(length, struct.unpack_from("<q", message.body, start)[0])
    return size


def find_field(data: bytes, table: int, field: int) -> int:
    """Finds where a field of a FlatBuffers table points to, or 0 if it has no such field."""
    fields = table - struct.unpack_from("<i", data, table)[0]
    entry = 4 + 2 * field
    if entry >= struct.unpack_from("<H", data, fields)[0]:
        return 0
    offset = struct.unpack_from("<H", data, fields + entry)[0]
    return int(offset and table + offset + struct.unpack_from("<I", data, table + offset)[0])
