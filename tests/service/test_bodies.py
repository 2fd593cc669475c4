"""A table in a request: its stated encoding, its damage, and what it unpacks to."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.service.calls import problem
from tests.table_bodies import ARROW, CSV, EXCEL, PARQUET

FRAME = pd.DataFrame({"month": ["2023-10-01", "2023-11-01", "2023-12-01"], "größe €": [4.5, 6, 5]})
LIMIT = 32_000_000  # four times the server's limit on a body


def post(client, content, media_type, **query):
    query["model"], headers = "zero-shot", {"content-type": media_type}
    return client.post(
        "/anomalies", content=content, params=query, headers=headers | {"accept": CSV}
    )


def assert_read(reply):
    steps = pd.read_csv(io.BytesIO(reply.raise_for_status().content))
    assert (set(steps.channel), steps.value.tolist()) == ({"größe €"}, [4.5, 6, 5])
    assert steps.time.str[:10].tolist() == FRAME.month.tolist()


def pack(table, media_type, compression):
    file = io.BytesIO()
    if media_type == PARQUET:
        parquet.write_table(table, file, compression=compression, store_schema=False)
    elif media_type == ARROW:
        options = pa.ipc.IpcWriteOptions(compression=compression)
        with pa.ipc.new_stream(file, table.schema, options=options) as writer:
            writer.write_table(table)
    else:
        table.to_pandas().to_excel(file, index=False)
    return file.getvalue()


def test_a_stated_encoding_wins(client):
    data = FRAME.to_csv(index=False).encode("iso-8859-15")
    assert_read(post(client, data, f"{CSV}; charset=iso-8859-15"))
    assert_read(post(client, data, f"{CSV}; charset=utf-8", encoding="iso-8859-15"))
    refusal = problem(post(client, data, f"{CSV}; charset=utf-8"), 422)
    assert "is not UTF-8 text" in refusal and "encoding" in refusal
    assert "no encoding 'zip'" in problem(post(client, data, CSV, encoding="zip"), 422)


@pytest.mark.parametrize("media_type", [PARQUET, ARROW, EXCEL])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_binary_body_is_read_unless_it_is_cut_short(client, media_type, compression):
    data = pack(pa.Table.from_pandas(FRAME), media_type, compression)
    assert_read(post(client, data, media_type))
    assert "is not a whole" in problem(post(client, data[:-40], media_type), 422)


def repeated():
    return pa.DictionaryArray.from_arrays(np.zeros(1100, np.int8), ["long " * 6000])


def viewed():
    """One text, which every cell points to."""
    _, view, text = pa.array(["long " * 6000], pa.string_view()).buffers()
    views = pa.py_buffer(view.to_pybytes()[:16] * 1100)
    return pa.Array.from_buffers(pa.string_view(), 1100, [None, views, text])


COLUMNS = {
    "zeros": lambda: np.zeros(LIMIT // 7),
    "nulls": lambda: pa.nulls(LIMIT // 7),
    "repeated": repeated,
    "viewed": viewed,
    "listed": lambda: pa.ListArray.from_arrays([0, 1100], repeated()),
    "record": lambda: pa.StructArray.from_arrays([repeated()], ["a"]),
}


@pytest.mark.parametrize(
    ("media_type", "column"),
    [
        *((kind, "zeros") for kind in (PARQUET, ARROW)),
        *((kind, "repeated") for kind in (PARQUET, ARROW, EXCEL)),
        *((ARROW, column) for column in ("nulls", "viewed", "listed", "record")),
    ],
    ids=lambda each: each[-8:],
)
def test_a_small_body_may_not_unpack_past_the_limit(client, media_type, column):
    data = pack(pa.table({"y": COLUMNS[column]()}), media_type, "zstd")
    assert len(data) < LIMIT / 20
    assert "unpacks to over" in problem(post(client, data, media_type), 413)
