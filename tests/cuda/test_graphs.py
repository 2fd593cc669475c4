"""What can be known about the CUDA graphs without a GPU."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers

from seqserve.kinds import open_task
from seqserve.model_export.blocks import EncoderConfig
from seqserve.model_export.export.calibration import find_fp16_overflows, record_ranges
from seqserve.model_export.export.verify import Reference
from seqserve.model_export.graph.builder import DOMAIN
from seqserve.model_export.graph.cuda import CudaGraph
from seqserve.model_export.models.text import TextClassifier, TextConfig
from seqserve.model_export.pretrained import read_pretrained
from seqserve.model_export.pretrained.checkpoint import open_checkpoint
from seqserve.runtime.bundle import open_bundle
from seqserve.runtime.plan import Rows, collate
from seqserve.runtime.session import Session, onnxruntime, session_options
from tests.checkpoints import save_text_model
from tests.cuda.dispatch import attention_kernels
from tests.cuda.exposed import run_exposed

TYPE_NAMES = {"float32": "float", "float64": "double"}


@pytest.fixture(scope="module")
def cuda_kernels(gpu_runtime):
    script = Path(__file__).with_name("list_kernels.py")
    listed = subprocess.run([sys.executable, script, gpu_runtime], capture_output=True, check=True)
    return json.loads(listed.stdout)


@cache
def schema(domain, name):
    schemas = onnxruntime.capi._pybind_state.get_all_operator_schema()
    fitting = (s for s in schemas if (s.domain, s.name) == (domain, name) and s.since_version <= 21)
    return max(fitting, key=lambda each: each.since_version)


def has_kernel(node, values, kernels):
    rules = schema(node.domain, node.op_type)
    types = {
        (formal.typeStr, f"tensor({TYPE_NAMES.get(values[name].dtype.name, values[name].dtype)})")
        for formals, names in ((rules.inputs, node.input), (rules.outputs, node.output))
        for formal, name in zip(formals, names, strict=False)
        if name
    }
    return any(
        (domain, name) == (node.domain, node.op_type)
        and first <= rules.since_version <= last
        and all(kind in allowed.get(symbol, [kind]) for symbol, kind in types)
        for domain, name, (first, last), allowed in kernels
    )


def run_checked(path, rows):
    """The network's nodes and all values, once it is known that no kernel is a slow one."""
    nodes, values = run_exposed(path, collate([each for each in rows if each.key == rows[0].key]))
    assert all(np.isfinite(v).all() for v in values.values() if v.dtype == np.float16)
    assert "unfused" not in attention_kernels(nodes, values)
    assert "Conv" not in {node.op_type for node in nodes}  # cuDNN plans again for each shape
    return [node for node in nodes if node.domain != DOMAIN], values  # framing runs on the host


def without_kernels(path, rows, kernels):
    nodes, values = run_checked(path, rows)
    return {node.op_type for node in nodes if not has_kernel(node, values, kernels)}


@cache
def run_family(model):
    bundle = open_bundle(model)
    task = open_task(bundle)
    return run_checked(bundle.folder / "cuda-fp16.onnx", task.first_rows(task.probes()))


def test_every_family_has_fused_attention(any_bundle):
    assert set(attention_kernels(*run_family(any_bundle))) & {"flash", "memory-efficient"}


def test_every_node_of_every_family_has_a_cuda_kernel(any_bundle, cuda_kernels):
    nodes, values = run_family(any_bundle)
    assert not {node.op_type for node in nodes if not has_kernel(node, values, cuda_kernels)}


def test_a_run_crosses_to_the_device_once_and_comes_back_once(any_bundle):
    graph = onnx.load(open_bundle(any_bundle).folder / "cuda-fp16.onnx").graph
    _, values = run_family(any_bundle)
    on_device, returned = set(), set()
    for node in graph.node:
        if node.domain != DOMAIN and node.op_type != "Identity":  # that one only names an output
            assert returned.isdisjoint(node.input), f"{node.name} takes a value back to the device"
            assert all(values[name].dtype != np.float64 for name in node.input if name)
            on_device.update(node.output)
        elif (on_device | returned).intersection(node.input):
            returned.update(node.output)
    assert returned


def test_the_weights_are_cast_once_and_not_in_each_run(any_bundle, tmp_path):
    """ONNX Runtime makes its basic optimizations before it gives any node to a device."""
    options = session_options(threads=1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    path = open_bundle(any_bundle).folder / "cuda-fp16.onnx"
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    stored, loaded = (
        onnx.load(each, load_external_data=False).graph for each in (path, tmp_path / "loaded.onnx")
    )
    weights = {each.name for each in stored.initializer} - {each.name for each in stored.input}
    at_load = set()
    for node in stored.node:
        if node.input and weights.issuperset(node.input):
            weights.update(node.output)
            at_load.add(node.name)
    assert at_load
    assert at_load.isdisjoint(node.name for node in loaded.node)


def test_the_check_notices_a_graph_that_would_fall_back(cuda_kernels, tmp_path):
    graph = CudaGraph("fp16")
    x = graph.input("lengths", np.int32, ["batch"]).cast(np.float32)
    graph.output(
        "y", graph.node("DynamicQuantizeLinear", [x], [np.uint8, np.float32, np.uint8])[1], []
    )
    graph.save(tmp_path / "graph.onnx")
    rows = [Rows({"lengths": np.ones(1, np.int32)}, 1, 1)]
    assert without_kernels(tmp_path / "graph.onnx", rows, cuda_kernels) == {"DynamicQuantizeLinear"}


def test_every_family_matches_fp32(any_bundle):
    (graph,) = (each for each in open_bundle(any_bundle).manifest.graphs if each.device == "cuda")
    assert graph.error < 0.02


def text_network(exits=(), **encoder):
    torch.manual_seed(0)
    design = {"vocabulary": 20, "classes": 3, "pooling": "first", "exits": exits}
    config = TextConfig(encoder=EncoderConfig(**encoder), **design)
    ids = np.random.default_rng(0).integers(20, size=(1, 29), dtype=np.int32)
    rows = [Rows({"ids": ids[:, :n], "lengths": np.int32([n])}, 1, n) for n in (7, 20, 29, 3)]
    return TextClassifier(config).eval(), rows


def test_early_exits_stay_on_the_device(cuda_kernels, tmp_path):
    network, rows = text_network([{"layers": layers, "units": 8} for layers in (0, 1)], layers=2)
    graph = CudaGraph("fp16")
    graph.add_network(network.emit, rows[0].inputs)
    graph.save(path := tmp_path / "graph.onnx")
    assert not without_kernels(path, rows, cuda_kernels)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize(
    "encoder",
    [
        {"norm_position": "post", "activation": "gelu_tanh"},
        {"norm_position": "post", "norm": "rms", "activation": "silu", "bias": False},
        {"positions": "rotary", "windows": (4, 6), "global_tokens": 1},
        {"positions": "relative", "windows": (4,), "activation": "relu"},
    ],
)
def test_every_encoder_option(encoder, precision, cuda_kernels, tmp_path):
    network, rows = text_network(**encoder)
    graph = CudaGraph(precision)
    graph.add_network(network.emit, rows[0].inputs)
    graph.save(path := tmp_path / "graph.onnx")
    assert Reference(network, rows).error(Session(path, precision).run) < 0.02
    assert any(node.op_type == "MatMulNBits" for node in graph.nodes) == (precision == "int8")
    assert not without_kernels(path, rows, cuda_kernels)


@pytest.mark.parametrize("family", ["mpnet", "deberta-v2"])
@pytest.mark.parametrize("head", ["Sequence", "Token"])
def test_imported_families_stay_on_the_device(family, head, request, tmp_path):
    kind = getattr(transformers, f"AutoModelFor{head}Classification")
    source = save_text_model(tmp_path / "source", family, kind)
    network, task = read_pretrained(open_checkpoint(str(source)))
    rows, graph = task.first_rows(task.probes()), CudaGraph("fp16")
    graph.add_network(network.emit, rows[0].inputs)
    graph.save(path := tmp_path / "graph.onnx")
    assert Reference(network, rows).error(Session(path, "fp16").run) < 0.02
    run_checked(path, rows)  # the next line skips where the list of CUDA kernels is absent
    assert not without_kernels(path, rows, request.getfixturevalue("cuda_kernels"))


def test_a_layer_that_would_overflow_stays_in_fp32(tmp_path):
    network, rows = text_network()
    with torch.no_grad():
        network.encoder.layers[0].feed_forward.down.weight *= 3e5
    with record_ranges(network) as ranges:
        Reference(network, rows)
    finite = []
    for wide in ((), find_fp16_overflows(ranges)):
        graph = CudaGraph("fp16", wide)
        graph.add_network(network.emit, rows[0].inputs)
        graph.save(path := tmp_path / f"{len(finite)}.onnx")
        _, values = run_exposed(path, collate(rows))
        finite.append(all(np.isfinite(value).all() for value in values.values()))
    assert finite == [False, True]
