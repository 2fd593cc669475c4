"""Small bodies that ask for much work, sent to a worker that may use 1 GB."""

import base64
import gzip
import io
import json
import resource
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import msgspec
import numpy as np
import pandas as pd
import pytest
from pyarrow import parquet

from tests.servers import serve, wait_until
from tests.service.calls import SINE, answer, connect, problem
from tests.service.untrained import export_seasonal
from tests.table_bodies import CSV, EXCEL, PARQUET, encoded

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="limits another process")

JSON = "application/json"
MAX_STALL_SECONDS = 0.5  # of CPU time, which a busy machine does not stretch
MANY_QUANTILES = np.linspace(0.1, 0.9, 998).round(6).tolist()
LONG = {"horizon": 10_000, "sequences": [[1, 2, 3]]}
LONG_ID = LONG | {"sequences": [{"id": "x" * 200_000, "values": [1, 2, 3]}]}


class Counted(msgspec.Struct):
    forecasts: list[msgspec.Raw]


@pytest.fixture(scope="module")
def capped(tmp_path_factory, series_bundle):
    """The `seasonal` starter, an image classifier, and a classifier at 100 Hz."""
    models = tmp_path_factory.mktemp("capped")
    export_seasonal(models / "seasonal")
    shutil.copytree(Path(__file__).parents[1] / "released/format-2/image", models / "image")
    file = shutil.copytree(series_bundle, models / "waves") / "1/manifest.json"
    manifest = json.loads(file.read_text())
    manifest["contract"]["sample_rate"] = 100
    file.write_text(json.dumps(manifest))
    with serve(models, "--timeout", 3600) as server:
        server.workers()[0].rlimit(resource.RLIMIT_DATA, (10**9, 10**9))
        yield server


def cpu_seconds(worker):
    return sum(worker.cpu_times()[:2])


def post_while_asking_for_health(server, body, route="/forecast", **headers):
    (worker,) = server.workers()

    def loop_seconds():
        (main,) = (each for each in worker.threads() if each.id == worker.pid)
        return main.user_time + main.system_time

    content = body if isinstance(body, bytes) else msgspec.json.encode(body)
    headers = {"content-type": JSON} | {
        key.replace("_", "-"): each for key, each in headers.items()
    }
    with ThreadPoolExecutor(1) as thread:
        posting = thread.submit(
            server.client.post, route, content=content, headers=headers, timeout=3600
        )
        while True:
            on_loop, on_any_thread = loop_seconds(), cpu_seconds(worker)
            answer(server.client.get("/health/live"))
            assert cpu_seconds(worker) - on_any_thread < MAX_STALL_SECONDS
            done, _ = wait([posting], 0.1)
            assert loop_seconds() - on_loop < MAX_STALL_SECONDS
            if done:
                return posting.result()


@pytest.mark.parametrize(
    ("item", "items", "horizon", "said"),
    [([1, 2, 3], 20_000, 10_000, "800,000,000 numbers"), ([[1] * 4096], 600, 1, "2,457,600 chan")],
    ids=["160 KB", "5 MB"],
)
def test_too_much_work_is_refused_before_any_run(capped, item, items, horizon, said):
    runs = capped.metric("seqserve_batch_size_count")
    body = {"sequences": [item] * items, "horizon": horizon}
    assert said in problem(post_while_asking_for_health(capped, body), 413)
    assert capped.metric("seqserve_batch_size_count") == runs


@pytest.mark.parametrize(
    ("items", "channels", "horizon"), [(7, 4096, 1), (2000, 50, 24)], ids=["57 KB", "208 KB"]
)
def test_many_channels_are_answered(capped, items, channels, horizon):
    """The first body is small enough to pass for light. The second's reply is near the limit."""
    body = {"sequences": [[[1] * channels]] * items, "horizon": horizon}
    reply = post_while_asking_for_health(capped, body)
    assert reply.status_code == 200, reply.text
    assert len(msgspec.json.decode(reply.content, type=Counted).forecasts) == items


@pytest.mark.parametrize(
    ("body", "accept", "said"),
    [
        (LONG | {"quantiles": MANY_QUANTILES}, JSON, "too much for JSON"),
        (LONG | {"quantiles": MANY_QUANTILES[:200], "sequences": [[[1]]]}, JSON, "too much for"),
        (LONG | {"sequences": [{"values": {"x" * 100_000: [1]}}]}, CSV, "its channel's name"),
        (
            {
                "horizon": 2,
                "quantiles": MANY_QUANTILES,
                "sequences": [{"values": {"x" * 99_999: [1]}}] * 9,
            },
            JSON,
            "its channel's name",
        ),
        (LONG | {"quantiles": [], "sequences": [[1]] * 1000}, PARQUET, "10,000,000 rows"),
        (LONG | {"sequences": [[1]] * 200}, EXCEL, "limit is 1,048,575"),
    ],
    ids=["quantiles", "lists", "name in rows", "name in quantiles", "rows", "Excel's rows"],
)
def test_a_reply_that_options_multiply_is_refused_before_any_run(capped, body, accept, said):
    runs = capped.metric("seqserve_batch_size_count")
    assert said in problem(post_while_asking_for_health(capped, body, accept=accept), 413)
    assert capped.metric("seqserve_batch_size_count") == runs


def test_a_long_id_is_refused_in_a_long_table_and_comes_back_in_json(capped):
    for accept in (CSV, PARQUET, EXCEL):
        reply = post_while_asking_for_health(capped, LONG_ID, accept=accept)
        assert "2,000,000,000 bytes" in problem(reply, 413)
    (forecast,) = answer(post_while_asking_for_health(capped, LONG_ID))["forecasts"]
    assert (forecast["id"], len(forecast["point"])) == ("x" * 200_000, 10_000)


def test_many_quantiles_far_ahead_are_answered_as_a_table_and_as_tensors(capped):
    body = LONG | {"quantiles": MANY_QUANTILES}
    reply = post_while_asking_for_health(capped, body, accept=PARQUET)
    assert reply.status_code == 200, reply.text
    table = parquet.read_table(io.BytesIO(reply.content), columns=["q0.9", "warnings"])
    assert (len(table), table["warnings"].null_count) == (10_000, 0)
    body = {
        "parameters": {"horizon": 10_000, "quantiles": ",".join(map(str, MANY_QUANTILES[:50]))},
        "inputs": [{"name": "sequences", "shape": [1, 3], "datatype": "FP32", "data": [1, 2, 3]}],
        "outputs": [{"name": "quantiles"}] * 8,
    }
    reply = post_while_asking_for_health(capped, body, "/v2/models/seasonal/infer")
    assert [len(each["data"]) for each in answer(reply)["outputs"]] == [500_000]


def test_many_quantiles_far_ahead_are_answered_for_timegpt(capped):
    levels = [each / 10 for each in range(1, 500)]
    body = {"series": {"y": SINE, "sizes": [len(SINE)]}, "h": 10_000, "level": levels}
    reply = post_while_asking_for_health(capped, body, "/v2/forecast")
    assert reply.status_code == 200, reply.text
    fields = msgspec.json.decode(reply.content, type=dict[str, msgspec.Raw])
    assert len(msgspec.json.decode(fields["intervals"], type=dict[str, msgspec.Raw])) == 998


@pytest.mark.parametrize(("rate", "status"), [(0.000214, 422), (1e-300, 413), (0.0213, 200)])
def test_a_tiny_sample_rate(capped, rate, status):
    values = SINE[:4] if status == 200 else SINE
    body = {"sample_rate": rate, "sequences": [values]}
    reply = post_while_asking_for_health(capped, body, "/classify")
    assert reply.status_code == status
    assert ("Resampled" if status == 200 else "sample_rate") in reply.text
    route, table = f"/classify?sample_rate={rate}&window=true", pd.DataFrame({"value": values})
    reply = post_while_asking_for_health(capped, encoded(table, CSV), route, content_type=CSV)
    assert reply.status_code == status


@pytest.mark.parametrize(
    ("part", "said"), [(b"1\n", "8,388,608 rows"), (b"\n\n", "8,388,608 rows"), (b"1,", "A line")]
)
def test_a_packed_table_of_too_many_cells_is_refused(capped, part, said):
    body = gzip.compress(part * 30_000_000, 1)
    reply = post_while_asking_for_health(capped, body, content_type=CSV, content_encoding="gzip")
    assert said in problem(reply, 413)


@pytest.mark.parametrize(
    ("id", "rows"), [("a", 1_000_000), ("x" * 5000, 20_000)], ids=["many", "id"]
)
def test_a_table_is_not_cut_into_more_windows_than_fit(capped, id, rows):
    body = encoded(pd.DataFrame({"id": pd.Categorical([id] * rows), "value": 1.0}), PARQUET)
    reply = post_while_asking_for_health(capped, body, "/classify?window=1", content_type=PARQUET)
    assert f"{rows:,} windows" in problem(reply, 413)


def test_a_table_that_names_no_model_passes_over_one_for_images(capped):
    table, headers = encoded(pd.DataFrame({"value": SINE}), CSV), {"content-type": CSV}
    reply = capped.client.post("/classify", content=table, headers=headers)
    assert answer(reply)["model"] == "waves"
    reply = capped.client.post("/classify?model=image", content=table, headers=headers)
    assert "takes `images` in a JSON body" in problem(reply, 415)


@pytest.mark.parametrize(
    ("excess", "status", "said"),
    [(-2, 422, "images[0]: "), (3, 413, "images[1]: the file has 16,777,2")],
)
def test_an_image_in_base64_has_a_limit_on_its_bytes(capped, excess, status, said):
    images = [7, {"image": base64.b64encode(bytes(16 * 2**20 + excess)).decode()}]
    assert said in problem(capped.client.post("/classify", json={"images": images}), status)


@pytest.mark.parametrize(
    ("excess", "status", "said"),
    [(0, 422, "images[0]: "), (1, 413, "images[0]: the file has 16,777,217")],
)
def test_an_image_in_a_tensor_has_a_limit_on_its_bytes(capped, excess, status, said):
    size = 16 * 2**20 + excess
    tensor = {"name": "images", "datatype": "BYTES", "shape": [1]}
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": 4 + size}}]})
    reply = capped.client.post(
        "/v2/models/image/infer",
        content=head.encode() + size.to_bytes(4, "little") + bytes(size),
        headers={"inference-header-content-length": str(len(head))},
    )
    assert said in problem(reply, status)


def long_workbook():
    """Under 100 KB, and about a minute's reading."""
    packed, row = io.BytesIO(), b"<row><c><v>1</v></c><c><v>2</v></c></row>"
    short = ZipFile(io.BytesIO(encoded(pd.DataFrame({"a": [1], "b": [2]}), EXCEL)))
    with ZipFile(packed, "w", ZIP_DEFLATED) as book:
        for name in short.namelist():
            longer = row * 10**6 + b"</sheetData>"
            book.writestr(name, short.read(name).replace(b"</sheetData>", longer))
    return packed.getvalue()


@pytest.mark.parametrize("work", ["reading", "writing"])
def test_work_on_a_table_stalls_no_other_and_ends_when_its_client_leaves(capped, work):
    (worker,) = capped.workers()
    if work == "reading":
        kind, content = EXCEL, long_workbook()
    else:
        body = {"horizon": 24, "quantiles": MANY_QUANTILES, "sequences": [SINE] * 200}
        kind, content = JSON, json.dumps(body).encode()
    head = f"POST /forecast HTTP/1.1\r\nhost: localhost\r\ncontent-type: {kind}\r\naccept: {EXCEL}"
    left = capped.metric("seqserve_requests_total", status="499")
    with ExitStack() as clients:
        start = cpu_seconds(worker)
        for _ in range(2):
            request = f"{head}\r\ncontent-length: {len(content)}\r\n\r\n".encode() + content
            clients.enter_context(connect(capped)).sendall(request)
        wait_until(lambda: cpu_seconds(worker) > start + 1, "the work to be under way")
        headers = {"content-type": CSV, "accept": CSV}
        reply = capped.client.post("/forecast?horizon=2", content="y\n1\n2\n3", headers=headers)
        assert len(reply.text.splitlines()) == 3
    wait_until(lambda: capped.metric("seqserve_requests_total", status="499") == left + 2)
    start = cpu_seconds(worker)
    wait_until(lambda: worker.cpu_percent(0.3) < 5, "the worker to rest")
    assert cpu_seconds(worker) - start < 1
