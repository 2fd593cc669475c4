"""The Open Inference Protocol over gRPC, through NVIDIA's client."""

import grpc
import numpy as np
import pytest
from tritonclient import grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.servers import serve
from tests.service.calls import SALES, SINE, SQUARE, answer


def connect(server):
    direct = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return triton.InferenceServerClient(f"127.0.0.1:{server.grpc_port}", channel_args=direct)


@pytest.fixture(scope="module")
def oip(server):
    with connect(server) as client:
        yield client


def tensor(name, array):
    given = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return [given.set_data_from_numpy(array)]


def test_health_and_metadata_are_those_of_rest(oip, client):
    assert oip.is_server_live()
    assert oip.is_server_ready()
    assert oip.is_model_ready("waves", "1")
    assert not oip.is_model_ready("waves", "2")
    assert oip.get_server_metadata(as_json=True) == answer(client.get("/v2"))
    metadata = oip.get_model_metadata("motion")
    assert (metadata.versions, metadata.inputs[0].shape) == (["1"], [-1, -1, 3])
    assert [each.name for each in metadata.outputs] == ["probabilities", "label"]


def test_a_forecast_takes_the_same_queue_and_gives_the_same_numbers(oip, server):
    def counts():
        rows = server.metric("seqserve_batch_size_sum", model="sales")
        return np.array(
            [rows, server.metric("seqserve_requests_total", route="grpc", status="200")]
        )

    before, values = counts(), np.array([SALES, SALES[::-1]])[:, :, None]
    parameters = {"horizon": 5, "quantiles": "0.2,0.8"}
    result = oip.infer("sales", tensor("sequences", values), request_id="7", parameters=parameters)
    assert (counts() - before).tolist() == [2, 1]
    body = {"model": "sales", "sequences": values.tolist(), "horizon": 5, "quantiles": [0.2, 0.8]}
    expected = answer(server.client.post("/forecast", json=body))["forecasts"]
    assert result.as_numpy("point").tolist() == [each["point"] for each in expected]
    assert result.as_numpy("quantiles")[1].tolist() == list(expected[1]["quantiles"].values())
    reply = result.get_response()
    assert (reply.id, reply.parameters["quantiles"].string_param) == ("7", "0.2,0.8")


def test_texts_with_one_output(oip):
    texts = tensor("texts", np.array(["The café was charming.", "The film was dull."], object))
    result = oip.infer("reviews", texts, outputs=[triton.InferRequestedOutput("label")])
    assert result.as_numpy("label").tolist() == [b"praise", b"complaint"]
    assert result.as_numpy("probabilities") is None


def test_typed_contents_as_kserve_sends_them_and_bytes_that_are_no_message(server):
    given = {"name": "sequences", "datatype": "FP32", "shape": [2, 64]}
    inputs = [given | {"contents": {"fp32_contents": SINE + SQUARE}}]
    request = service_pb2.ModelInferRequest(model_name="waves", inputs=inputs)
    direct = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", direct) as channel:
        reply = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
        with pytest.raises(grpc.RpcError, match="not a valid ModelInferRequest"):
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff")
    assert triton.InferResult(reply).as_numpy("label").tolist() == [b"sine", b"square"]


@pytest.mark.parametrize(
    ("model", "shape", "said"),
    [
        ("other", (1, 4, 1), "NOT_FOUND.*known models"),
        ("motion", (1, 4, 2), "INVALID_ARGUMENT.*2 channel"),
        ("waves", (20_001, 1, 1), "RESOURCE_EXHAUSTED.*20,000"),
    ],
)
def test_a_refusal_has_its_code_and_its_cause(oip, model, shape, said):
    with pytest.raises(InferenceServerException, match=said):
        oip.infer(model, tensor("sequences", np.zeros(shape)))


def test_workers_share_the_port_and_ask_for_the_key(one_model):
    waves = tensor("sequences", np.array([SINE]))
    with serve(one_model, "--grpc-port", 0, "--workers", 2, "--api-key", "k") as server:
        for worker in server.workers():
            ports = [
                each.laddr.port for each in worker.net_connections() if each.status == "LISTEN"
            ]
            assert server.grpc_port in ports
        with connect(server) as oip:
            assert oip.is_server_ready()
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                oip.infer("waves", waves)
            result = oip.infer("waves", waves, headers={"authorization": "Bearer k"})
            assert result.as_numpy("label").tolist() == [b"sine"]
            assert server.stop() == 0
