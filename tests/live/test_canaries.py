"""A canary takes its share on every protocol, and a key keeps its side."""

import shutil
from collections import Counter

import numpy as np
import pytest
from tritonclient import grpc as triton

import seqserve
from tests.servers import serve, wait_until
from tests.service.calls import SALES, SINE, answer

TENSOR = {"name": "sequences", "shape": [1, 64, 1], "datatype": "FP32", "data": SINE}
SERIES = {"y": SALES, "sizes": [len(SALES)]}
CALLS = {
    "oip": ("waves", "/v2/models/waves/infer", {"inputs": [TENSOR]}),
    "grpc": ("waves", None, None),
    "openai": ("reviews", "/v1/embeddings", {"model": "reviews", "input": "Fine."}),
    "timegpt": (
        "sales",
        "/v2/forecast",
        {"model": "sales", "series": SERIES, "freq": "MS", "h": 3},
    ),
}


@pytest.fixture(scope="module")
def service(make_models):
    models = make_models("waves", "sales", "reviews")
    for model in (models / "sales", models / "reviews"):
        shutil.copytree(model / "1", model / "2")
        seqserve.promote(model, 2, canary=0.5)
    with serve(models, "--grpc-port", 0, "--record", models / "record.db") as server:
        yield server


@pytest.mark.parametrize("protocol", CALLS)
def test_a_canary_takes_its_share(service, protocol):
    server, (model, path, body) = service, CALLS[protocol]
    direct = [("grpc.enable_http_proxy", 0)]
    grpc = triton.InferenceServerClient(f"127.0.0.1:{server.grpc_port}", channel_args=direct)
    tensor = triton.InferInput("sequences", TENSOR["shape"], "FP32")
    tensor.set_data_from_numpy(np.reshape(SINE, TENSOR["shape"]).astype(np.float32))
    headers = [{"x-request-key": f"user-{number % 20}"} for number in range(40)] + [{}] * 40
    with grpc:
        for number, own in enumerate(headers):
            own = own | {"x-request-id": f"{protocol}-{number}"} if own else own
            if path:
                answer(server.client.post(path, json=body, headers=own))
            else:
                found = grpc.infer(model, [tensor], headers=own)
                is_right = found.as_numpy("label").tolist() == [b"sine"]
                assert found.get_response().model_version == ("1" if is_right else "2")

    def read_versions():
        route = {"oip": "infer", "grpc": "grpc"}.get(protocol) or path[1:]
        found = [line["version"] for line in server.log() if line.get("route") == route]
        return len(found) == len(headers) and found

    versions = wait_until(read_versions)
    assert versions[:20] == versions[20:40]
    for part in (versions[:20], versions[40:]):
        assert min(Counter(part)[version] for version in "12") >= 4
    if protocol != "openai":  # a vector has no actual, and is not recorded
        actual = {"label": "sine"} if model == "waves" else {"time": 1, "value": 9}
        first = {"id": f"{protocol}-0/1"} | actual
        sent = server.client.post("/feedback", json={"model": model, "actuals": [first]})
        assert answer(sent)["matched"] == 1
