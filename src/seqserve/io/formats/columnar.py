"""Parquet and Arrow files."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa

from ...core.errors import InputError
from ..options import Body
from ..table import PIECE_CELLS, Table, check_width
from .frames import from_arrow
from .sizes import check_size, decoded_size, parquet_size, stream_size
from .streams import open_seekable, source_name


def columnar_pieces(source: Path | Body, kind: str, blank: Table) -> Iterator[Table]:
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
