"""Each form of attention: its kernel on a GPU, its memory, and its values against torch."""

import numpy as np
import pytest
import torch

from seqserve.model_export.blocks import EncoderConfig, Layout
from seqserve.model_export.graph.cuda import CONTRIB, CudaGraph
from seqserve.model_export.models.encoder import Encoder
from tests.cuda.dispatch import attention_kernels
from tests.cuda.exposed import run_exposed
from tests.model_export.test_variants import SIZES, VARIANTS

CHRONOS_2 = {"positions": "rotary", "channel_attention": True, "score_scale": 1.0}
WINDOWS = {"windows": [6, 40], "global_tokens": 3, "positions": "relative"}


def make_inputs(lengths, holes=False, groups=None):
    rng, shape = np.random.default_rng(0), (len(lengths), max(lengths))
    inputs = {
        "x": rng.standard_normal((*shape, SIZES["width"]), np.float32),
        "lengths": np.int32(lengths),
    }
    if holes:
        inputs["key_mask"] = rng.random(shape) < 0.7
        inputs["key_mask"][:, 0] = True
    if groups is not None:
        inputs["groups"] = np.int32(groups)
    return inputs


def layout_of(inputs):
    return Layout(*(inputs.get(name) for name in ("lengths", "key_mask", "groups")))


def run_encoder(settings, inputs, folder):
    """The encoder, and the nodes and values of its CUDA graph."""
    torch.manual_seed(0)
    encoder, graph = Encoder(EncoderConfig(**SIZES | settings)).eval(), CudaGraph("fp16")
    if encoder.bias:
        torch.nn.init.normal_(encoder.bias.weight)
    declared = {name: graph.input(name, x.dtype, [None] * x.ndim) for name, x in inputs.items()}
    graph.output("y", encoder.emit(graph, declared["x"], layout_of(declared)), [None] * 3)
    graph.save(folder / "graph.onnx")
    nodes, values = run_exposed(folder / "graph.onnx", inputs)
    return encoder, nodes, values


def check(settings, inputs, folder):
    """Compares the tokens that are read with torch, and gives the kernels."""
    encoder, nodes, values = run_encoder(settings, inputs, folder)
    tensors = {name: torch.tensor(array) for name, array in inputs.items()}
    expected = encoder(tensors["x"], layout_of(tensors)).detach().numpy()
    read = np.arange(expected.shape[1]) < inputs["lengths"][:, None]
    read &= inputs.get("key_mask", True)
    np.testing.assert_allclose(values["y"][read], expected[read], atol=0.02)
    return set(attention_kernels(nodes, values))


@pytest.mark.parametrize("head_width", [8, 10])
@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize("settings", [{}, {"positions": "relative"}, WINDOWS], ids=str)
def test_padding_holes_biases_and_odd_heads_are_fused(settings, holes, head_width, tmp_path):
    inputs = make_inputs([101, 1, 64, 9], holes)
    assert check(settings | {"head_width": head_width}, inputs, tmp_path) == {"memory-efficient"}


@pytest.mark.parametrize("tokens", [1, 2, 8, 33, 64])
def test_windows_fit_a_row_of_any_length(tokens, tmp_path):
    assert check(WINDOWS, make_inputs([tokens, 1]), tmp_path) == {"memory-efficient"}


def test_the_channels_of_a_series_see_each_other_and_no_more(tmp_path):
    groups = np.arange(300).repeat(np.arange(300) % 3 + 1) * 2**16  # any ids will do
    inputs = make_inputs([5] * len(groups), holes=True, groups=groups)
    assert check(CHRONOS_2, inputs, tmp_path) == {"memory-efficient", "flash"}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_is_fused(name, tmp_path):
    _, nodes, values = run_encoder(VARIANTS[name], make_inputs([41, 1, 18]), tmp_path)
    kernels = attention_kernels(nodes, values)
    assert kernels
    assert "unfused" not in kernels


@pytest.mark.parametrize("mask", [np.int32([3, 2]), np.ones((2, 3), np.int32)], ids=["1d", "2d"])
def test_the_check_notices_a_mask_that_rules_the_kernels_out(mask):
    graph = CudaGraph("fp16")
    x, given = graph.input("x", np.float16, None), graph.input("mask", np.int32, None)
    x.op("MultiHeadAttention", x, x, None, given, None, num_heads=1, domain=CONTRIB)
    values = {"x": np.zeros((2, 3, 8), np.float16), "mask": mask}
    assert attention_kernels(graph.nodes, values) == ["unfused"]


@pytest.mark.parametrize(
    ("settings", "inputs"),
    [
        (WINDOWS | {"windows": [6]}, lambda n: make_inputs([n])),
        (CHRONOS_2, lambda n: make_inputs([n], holes=True, groups=[0])),
        (CHRONOS_2, lambda n: make_inputs([2] * n, holes=True, groups=[0] * n)),
    ],
    ids=["windows", "chronos-2 steps", "chronos-2 channels"],
)
def test_memory_grows_with_the_tokens_and_not_with_their_square(settings, inputs, tmp_path):
    """A fused kernel stores no scores, so a run's memory is that of the graph's values."""
    sizes = []
    for count in (256, 1024):
        _, nodes, values = run_encoder(settings | {"layers": 1}, inputs(count), tmp_path)
        assert "unfused" not in attention_kernels(nodes, values)
        sizes.append(max(value.nbytes for value in values.values()))
    assert sizes[1] <= 4 * sizes[0]
