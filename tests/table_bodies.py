"""A data frame as a request's body, in each format and compression that the service takes."""

import gzip
import io

import pyarrow as pa

CSV = "text/csv"
PARQUET, ARROW = "application/vnd.apache.parquet", "application/vnd.apache.arrow.stream"
EXCEL = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
PACKERS = {"gzip": gzip.compress, "zstd": lambda data: pa.compress(data, "zstd", asbytes=True)}


def encoded(frame, media_type):
    stream = io.BytesIO()
    if media_type == ARROW:
        table = pa.Table.from_pandas(frame)
        with pa.ipc.new_stream(stream, table.schema) as writer:
            writer.write(table)
    else:
        write = {CSV: frame.to_csv, PARQUET: frame.to_parquet, EXCEL: frame.to_excel}[media_type]
        write(stream, index=False)
    return stream.getvalue()
