"""The CUDA session's settings, its check of placement and its budget, with the CPU standing in."""

import numpy as np
import onnx
import pytest

from seqserve.model_export.graph.builder import DOMAIN
from seqserve.model_export.graph.cuda import CudaGraph
from seqserve.model_export.graph.framing.forecaster import ForecasterFraming
from seqserve.model_export.graph.operator import Operator
from seqserve.model_export.models.config import EncoderConfig
from seqserve.model_export.models.forecaster import Forecaster, ForecasterConfig
from seqserve.routes.forecast.contract import ForecasterContract
from seqserve.runtime import cuda
from seqserve.runtime.session import CudaSession, Session, onnxruntime

INPUTS = {"values": np.random.default_rng(0).normal(size=(2, 30, 1)), "lengths": np.int32([30, 21])}


class StandIn(CudaSession):
    """All of a CUDA session but its provider."""

    def _open(self, path, options):
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return Session._open(self, path, options)


@pytest.fixture(scope="module")
def forecaster(tmp_path_factory):
    framing = ForecasterFraming(ForecasterContract(context=24, horizon=4))
    sizes = {"context": 24, "horizon": 4, "patch": 6, "future_features": framing.future_features}
    network = Forecaster(ForecasterConfig(encoder=EncoderConfig(layers=1), **sizes)).eval()
    framing.emit(graph := CudaGraph("fp16"), network.emit)
    graph.save(path := tmp_path_factory.mktemp("cuda") / "graph.onnx")
    return path


def test_the_provider_gets_no_tf32_and_no_cudnn_attention(forecaster, monkeypatch):
    asked = []

    def refuse(path, options, providers, **more):
        asked.extend(providers)
        raise RuntimeError("no device")

    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", refuse)
    with pytest.raises(ValueError, match="CUDA did not start"):
        CudaSession(forecaster, "fp16")
    ((name, options),) = asked
    assert (name, options["use_tf32"]) == (cuda.CUDA, "0")
    flash, efficient, cudnn = 1, 2, 8  # `AttentionBackend` in ONNX Runtime's attention_common.h
    assert int(options["sdpa_kernel"]) & (flash | efficient | cudnn) == flash | efficient


def test_the_gpu_package_knows_those_options(gpu_runtime):
    provider = (gpu_runtime / "onnxruntime/capi/libonnxruntime_providers_cuda.so").read_bytes()
    for name in cuda.PROVIDER_OPTIONS:
        assert f"{name}\0".encode() in provider


def test_a_run_crosses_to_the_device_once_and_comes_back_once(forecaster):
    model = onnx.load(forecaster)
    stage = dict.fromkeys((each.name for each in model.graph.input), "before")
    for node in model.graph.node:
        read = {stage.get(name) for name in node.input}
        if node.domain == DOMAIN or node.output[0] in {each.name for each in model.graph.output}:
            own = "after" if read & {"network", "after"} else "before"
        else:
            assert "after" not in read, f"{node.name} takes a value back to the device"
            own = "network"
        stage |= dict.fromkeys(node.output, own)
    assert set(stage.values()) == {"before", "network", "after"}
    assert all("values" not in node.input for node in model.graph.node if node.domain != DOMAIN)


def test_framing_runs_on_the_native_kernels_and_outputs_arrive(forecaster):
    session = StandIn(forecaster, "fp16", threads=1)
    assignment = session._session.get_provider_graph_assignment_info()
    assert any(node.domain == DOMAIN for part in assignment for node in part.get_nodes())
    expected = Session(forecaster, "fp16", threads=1).run(INPUTS)
    np.testing.assert_equal(session.run(INPUTS), expected)


def test_only_the_networks_products_are_refused_on_the_host(tmp_path):
    """Without the native kernels, a framing operator's body stands there, products and all."""
    graph = CudaGraph("fp16")
    x = graph.input("x", np.float32, [2, 2])
    (framed,) = graph.call(Operator("SquareV1", lambda g, x: [g.op("MatMul", x, x)]), x)
    graph.output("y", product := graph.op("MatMul", framed, x), [2, 2])
    graph.save(path := tmp_path / "graph.onnx")
    assignment = StandIn(path, "fp16")._session.get_provider_graph_assignment_info()
    assert [node.op_type for part in assignment for node in part.get_nodes()] == ["MatMul"] * 2
    assert [node.name for node in cuda.misplaced(assignment)] == [product]


@pytest.mark.parametrize(
    ("launch", "per_token", "budget"),
    [
        (0.0005, 1e-8, 32_768),  # a small model: the cap
        (0.001, 2e-6, 4096),  # the largest run within 10 ms
        (0.015, 5e-6, 8192),  # launching alone passes 10 ms, and must not keep runs small
        (0.001, 1e-3, 256),  # a slow device
    ],
)
def test_the_budget_follows_the_devices_cost(launch, per_token, budget):
    assert cuda.choose_budget(lambda copies: launch + per_token * 64 * copies, 64) == budget


def test_a_session_measures_its_budget_on_real_runs(forecaster):
    session = StandIn(forecaster, "fp16", threads=1)
    assert session.batch_tokens is None
    session.measure_budget(INPUTS, tokens=8192)
    assert session.batch_tokens in (8192, 16_384, 32_768)
