"""The CUDA session's settings, its check of placement and its budget, with the CPU standing in."""

import numpy as np
import pytest

import seqserve
from seqserve.model import Model
from seqserve.model_export.graph.builder import DOMAIN, Operator
from seqserve.model_export.graph.cuda import CudaGraph
from seqserve.runtime import session as runtime
from seqserve.runtime.bundle import open_bundle
from seqserve.runtime.plan import BATCH_TOKENS
from seqserve.runtime.session import CudaSession, Session, onnxruntime


class StandIn(CudaSession):
    """All of a CUDA session but its provider."""

    def _open(self, path, options):
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return Session._open(self, path, options)


def graph_file(model):
    return open_bundle(model).folder / "cuda-fp16.onnx"


def stand_in(model):
    return Model(open_bundle(model), StandIn(graph_file(model), "fp16", threads=1))


def test_the_provider_gets_no_tf32_and_no_cudnn_attention(series_bundle, monkeypatch):
    asked = []

    def refuse(path, options, providers, **more):
        asked.extend(providers)
        raise RuntimeError("no device")

    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", refuse)
    with pytest.raises(ValueError, match="CUDA did not start"):
        CudaSession(graph_file(series_bundle), "fp16")
    ((name, options),) = asked
    assert (name, options["use_tf32"]) == (runtime.CUDA, "0")
    flash, efficient, cudnn = 1, 2, 8  # `AttentionBackend` in ONNX Runtime's attention_common.h
    assert int(options["sdpa_kernel"]) & (flash | efficient | cudnn) == flash | efficient


def test_the_gpu_package_knows_those_options(gpu_runtime):
    provider = (gpu_runtime / "onnxruntime/capi/libonnxruntime_providers_cuda.so").read_bytes()
    for name in runtime.PROVIDER_OPTIONS:
        assert f"{name}\0".encode() in provider


def test_framing_runs_on_the_native_kernels_and_outputs_arrive(forecaster_bundle):
    path, task = graph_file(forecaster_bundle), seqserve.load(forecaster_bundle).task
    session = StandIn(path, "fp16", threads=1)
    assignment = session._session.get_provider_graph_assignment_info()
    assert any(node.domain == DOMAIN for part in assignment for node in part.get_nodes())
    inputs = task.first_rows(task.probes())[0].inputs
    np.testing.assert_equal(session.run(inputs), Session(path, "fp16", threads=1).run(inputs))


def test_only_the_networks_products_are_refused_on_the_host(tmp_path):
    """Without the native kernels, a framing operator's body stands there, products and all."""
    graph = CudaGraph("fp16")
    x = graph.input("x", np.float32, [2, 2])
    (framed,) = Operator("SquareV1", lambda x: [x @ x])(x)
    graph.output("y", product := framed @ x, [2, 2])
    graph.save(path := tmp_path / "graph.onnx")
    assignment = StandIn(path, "fp16")._session.get_provider_graph_assignment_info()
    assert [node.op_type for part in assignment for node in part.get_nodes()] == ["MatMul"] * 2
    assert [node.name for node in runtime.find_misplaced(assignment)] == [product.name]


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
    assert runtime.choose_budget(lambda copies: launch + per_token * 64 * copies, 64) == budget


def test_every_family_measures_its_budget_on_real_runs(any_bundle, monkeypatch):
    monkeypatch.setattr(runtime, "MAX_BATCH_TOKENS", 1024)
    monkeypatch.setattr(runtime, "RUN_SECONDS", 60)  # so that a busy machine gives the same
    assert 512 < stand_in(any_bundle).session.batch_tokens <= 1024


@pytest.mark.parametrize("bundle", ["series_bundle", "forecaster_bundle"])
@pytest.mark.parametrize(("budget", "runs"), [(1, 3), (10**6, 1)])
def test_runs_fill_the_measured_budget(bundle, budget, runs, request, monkeypatch):
    monkeypatch.setattr("seqserve.pipeline.measure_budget", lambda run, samples: budget)
    model, sizes = stand_in(request.getfixturevalue(bundle)), []
    run = model.run_graph
    model.run_graph = lambda inputs: sizes.append(len(inputs["lengths"])) or run(inputs)
    probe = model.task.probes()[0]
    (rows,) = model.task.first_rows([probe])
    count = 3 if budget == 1 else BATCH_TOKENS // rows.tokens + 1  # more than a CPU's run takes
    model.ask(model.task.route, [probe] * count)
    assert sizes == [count // runs] * runs


def test_a_cpu_session_leaves_the_budget_to_its_caller(series_bundle):
    assert seqserve.load(series_bundle, device="cpu").session.batch_tokens is None
