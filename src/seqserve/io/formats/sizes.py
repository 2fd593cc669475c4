"""What a request's Parquet, Arrow or Excel body would unpack to, found before it does."""

import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.errors import InputError, TooLargeError
from ..options import Body

VALUE_BYTES = 8  # the least that a cell takes once it is read


def check_size(source: Path | Body, size: int) -> None:
    if isinstance(source, Body) and size > source.limit:
        raise TooLargeError(
            f"The table unpacks to over {source.limit:,} bytes. Send it in several parts."
        )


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
    """Of an Arrow stream. A compressed buffer starts with its own length, which pyarrow hides."""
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
