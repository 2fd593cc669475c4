"""Parquet and Arrow files, and what a request's body would unpack to, found before it does."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.errors import InputError
from ..options import Body
from ..table import PIECE_CELLS, Table, check_width
from .frames import from_arrow
from .streams import check_size, open_seekable, source_name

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
    """`kind` is "Parquet" or "Arrow". Small batches are joined: the first shows the layout."""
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
