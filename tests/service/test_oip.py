"""The Open Inference Protocol, through NVIDIA's client."""

import numpy as np
import pytest
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.service.calls import SALES, SINE, SQUARE, answer, problem


@pytest.fixture
def oip(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def tensor(name, array, binary=True):
    given = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary_data=binary)


def test_health_and_metadata(oip, client):
    assert oip.is_server_live()
    assert oip.is_server_ready()
    assert oip.is_model_ready("waves")
    assert oip.is_model_ready("waves", "1")
    assert not oip.is_model_ready("waves", "2")
    assert not oip.is_model_ready("other")
    assert oip.get_server_metadata()["extensions"] == ["binary_tensor_data", "model_configuration"]
    assert answer(client.get("/v2/")) == oip.get_server_metadata()
    assert oip.get_model_metadata("motion", "1") == {
        "name": "motion",
        "versions": ["1"],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "sequences", "datatype": "FP32", "shape": [-1, -1, 3]}],
        "outputs": [
            {"name": "probabilities", "datatype": "FP32", "shape": [-1, 2]},
            {"name": "label", "datatype": "BYTES", "shape": [-1]},
        ],
    }
    shapes = [oip.get_model_metadata(name)["inputs"][0]["shape"] for name in ("sales", "zero-shot")]
    assert shapes == [[-1, -1, 1], [-1, -1, -1]]


@pytest.mark.parametrize("binary", [True, False])
def test_a_classifier_answers_as_on_its_own_route(oip, client, binary):
    values = np.array([SINE, SQUARE], np.float32)[:, :, None]
    inputs = [tensor("sequences", values, binary), tensor("lengths", np.array([64, 50]), binary)]
    outputs = [triton.InferRequestedOutput(name, binary) for name in ("label", "probabilities")]
    result = oip.infer("waves", inputs, "1", outputs, request_id="42")
    body = {"model": "waves", "sequences": [values[0].tolist(), values[1, :50].tolist()]}
    expected = answer(client.post("/classify", json=body))["predictions"]
    labels = client.get("/models/waves").json()["contract"]["labels"]
    chances = [[each["probabilities"][label] for label in labels] for each in expected]
    np.testing.assert_allclose(result.as_numpy("probabilities"), chances, atol=1e-6)
    assert result.as_numpy("label").astype(str).tolist() == ["sine", "square"]
    assert result.get_response()["id"] == "42"


@pytest.mark.parametrize("binary", [True, False])
def test_texts_and_pairs(oip, binary):
    texts = np.array(["The café was charming.", "The film was dull."], object)
    labels = oip.infer("reviews", [tensor("texts", texts, binary)]).as_numpy("label")
    assert labels.tolist() == [b"praise", b"complaint"]
    assert oip.infer("reviews", [tensor("texts", texts[None], binary)]).as_numpy("label").size == 1


def test_a_forecaster_takes_parameters(oip, client):
    values = np.array([SALES, SALES[::-1]])[:, :, None]
    values[0, 5] = np.nan
    parameters = {"horizon": 20, "quantiles": "0.2,0.8"}
    result = oip.infer("sales", [tensor("sequences", values)], parameters=parameters)
    items = np.where(np.isnan(values), None, values).tolist()
    body = {"model": "sales", "sequences": items, "horizon": 20, "quantiles": [0.2, 0.8]}
    expected = answer(client.post("/forecast", json=body))["forecasts"]
    assert result.as_numpy("point").tolist() == [each["point"] for each in expected]
    bands = [list(each["quantiles"].values()) for each in expected]
    assert result.as_numpy("quantiles").tolist() == bands
    assert "sequences[1]: The horizon 20" in result.get_response()["parameters"]["warnings"]


@pytest.mark.parametrize(
    ("model", "name", "array", "said"),
    [
        ("other", "sequences", np.zeros((1, 4, 1)), "known models"),
        ("waves", "values", np.zeros((1, 4, 1)), "takes `sequences`"),
        ("waves", "sequences", np.zeros(4), "batch, steps, channels"),
        ("motion", "sequences", np.zeros((1, 4, 2)), "2 channel"),
        ("waves", "sequences", np.full((1, 4, 1), np.inf), "infinite"),
        ("waves", "sequences", np.zeros((1, 4, 1), bool), "BOOL"),
        ("reviews", "texts", np.array([b"\xff"], object), "not UTF-8"),
    ],
)
def test_the_client_shows_the_cause_of_a_refusal(oip, model, name, array, said):
    with pytest.raises(InferenceServerException, match=said):
        oip.infer(model, [tensor(name, array)])


def test_a_shape_far_larger_than_its_data(client):
    huge = {"name": "sequences", "datatype": "FP32", "shape": [2**40, 2**40], "data": [1]}
    reply = client.post("/v2/models/waves/infer", json={"inputs": [huge]})
    assert "must agree" in problem(reply, 422) == reply.json()["error"]
