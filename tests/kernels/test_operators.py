"""Each operator against its torch twin, at sizes that fill no vector."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from seqserve.model_export.blocks import (
    ACTIVATIONS,
    Attention,
    EncoderConfig,
    FeedForward,
    Heads,
    Layout,
    pool,
    real_tokens,
)
from seqserve.model_export.graph.weights import LinearPlan
from tests.kernels.running import answers, batch, build, error, load, randomize, real, tensors

quick = settings(
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
sizes = st.integers(1, 150)
ragged = st.lists(st.integers(1, 90), min_size=1, max_size=4)
precisions = st.sampled_from([("fp32", 1e-5), ("int8", 0.05)])
pytestmark = pytest.mark.usefixtures("without_gradients")


def convolve(layer, inputs):
    given = tensors(inputs)
    x = given["x"] * real_tokens(given["lengths"], given["x"].shape[1])[..., None]
    return layer(x.mT).mT


@quick
@given(sizes, sizes, ragged, st.sampled_from([None, *ACTIVATIONS]), precisions)
def test_linear(each_isa, width, outputs, lengths, activation, precision):
    layer, inputs = nn.Linear(width, outputs + 8), batch(lengths, width)
    expected = ACTIVATIONS.get(activation, lambda x: x)(layer(torch.tensor(inputs["x"])))
    graph = build(
        lambda graph, x, lengths: graph.linear(layer, x, lengths, activation=activation),
        inputs,
        precision[0],
    )
    for y in answers(graph, inputs, each_isa):
        assert error(real(y, lengths), real(expected.numpy(), lengths)) < precision[1]


@quick
@given(st.sampled_from([1, 2, 7, 64]), st.sampled_from([3, 9]), sizes, ragged, precisions)
def test_convolution(each_isa, width, taps, dilation, lengths, precision):
    layer = nn.Conv1d(width, 19, taps, dilation=dilation, padding="same")
    inputs = batch(lengths, width)
    graph = build(lambda graph, x, lengths: graph.linear(layer, x, lengths), inputs, precision[0])
    expected = real(convolve(layer, inputs).numpy(), lengths)
    for y in answers(graph, inputs, each_isa):
        assert error(real(y, lengths), expected) < precision[1]


@quick
@given(st.integers(1, 5), sizes, st.integers(1, 40), ragged, st.sampled_from(["fp32", "int8"]))
def test_firing_rates(each_isa, width, filters, dilation, lengths, precision):
    layer = nn.Conv1d(width, filters, 9, dilation=dilation, padding="same", bias=False)
    inputs, thresholds = batch(lengths, width), torch.randn(3, filters) - 0.5
    fired = (convolve(layer, inputs)[:, :, None] - thresholds).clamp(0, 1).flatten(2)
    expected = pool(fired, torch.tensor(lengths), "mean").numpy()
    graph = build(
        lambda graph, x, lengths: graph.firing_rates(layer, x, lengths, thresholds),
        inputs,
        precision,
    )
    for y in answers(graph, inputs, each_isa):
        assert np.abs(y - expected).max() < {"fp32": 1e-5, "int8": 1 / 64}[precision]
    run = load(graph)
    last = {"x": inputs["x"][-1:, : lengths[-1]], "lengths": inputs["lengths"][-1:]}
    assert np.array_equal(run(last), run(inputs)[-1:])


@quick
@given(sizes, ragged, st.sampled_from(["mean", "max"]))
def test_pooling(each_isa, width, lengths, mode):
    inputs = batch(lengths, width)
    expected = pool(*tensors(inputs).values(), mode).numpy()
    graph = build(lambda graph, x, lengths: graph.pool(x, lengths, mode), inputs)
    for y in answers(graph, inputs, each_isa):
        assert np.abs(y - expected).max() < 1e-6


def test_segments_pool_only_real_tokens(each_isa):
    x = np.arange(10, dtype=np.float32).reshape(2, 5, 1)
    inputs = {"x": x, "lengths": np.array([5, 3], np.int32)}
    graph = build(lambda graph, x, lengths: graph.pool(x, lengths, "mean_max", 2), inputs)
    expected = [[[0.5, 1], [2.5, 3], [4, 4]], [[5.5, 6], [7, 7], [0, 0]]]
    for y in answers(graph, inputs, each_isa):
        assert y.tolist() == expected


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fp32_activations_are_accurate_to_fp32(activation, each_isa):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.fill_(1)
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e9, 1e9])])[:, None]
    graph = build(lambda graph, x: graph.linear(layer, x, activation=activation), {"x": x.numpy()})
    expected = ACTIVATIONS[activation](x.double()).numpy()
    for isa in each_isa():
        y = load(graph)({"x": x.numpy()})
        assert np.allclose(y, expected, rtol=5e-7, atol=5e-7), isa


@pytest.mark.parametrize("fine", [False, True])
def test_extreme_weights_and_activations_give_the_exact_sum(fine, each_isa):
    """Without VNNI, bytes multiply into 16-bit lanes, which saturate if the weights are too big."""
    width = 256
    layer = nn.Linear(width, 64, bias=False)
    layer.weight.copy_(torch.randint(-1, 2, (64, width)))
    layer.weight[:4] = torch.tensor([[1.0], [-1.0], [1.0], [-1.0]])
    layer.weight[2:4, 1::2] *= -1
    x = np.stack([np.full(width, 255), np.arange(width) % 2 * 255, np.full(width, -255)])
    inputs = {"x": x.astype(np.float32)}
    plan = {layer: LinearPlan(fine=fine)}
    graph = build(lambda graph, x: graph.linear(layer, x), inputs, "int8", plan)
    stored = next(array for array in graph.constants.values() if array.dtype == np.int8)
    assert np.abs(stored).max() >= 64 if fine else np.abs(stored).max() >= 16
    portable, *native = answers(graph, inputs, each_isa)  # the body adds in 32 bits
    assert np.allclose(portable[:, :4], (x @ layer.weight.numpy().T)[:, :4], rtol=1e-6)
    for y in native:
        assert np.allclose(y, portable, rtol=1e-6, atol=1e-2)  # one lost unit would be over 1


def test_smoothing_saves_a_layer_with_an_outlier_channel(each_isa):
    block = randomize(FeedForward(EncoderConfig(norm_position="post")))
    inputs, smoothing = batch([40], 64), torch.ones(64)
    inputs["x"][..., 5] *= 300
    block.up.weight[:, 5] /= 300
    smoothing[5] = 300
    expected = block(torch.tensor(inputs["x"])).numpy()

    def errors(plan):
        graph = build(
            lambda graph, x, lengths: graph.feed_forward(block, x, lengths), inputs, "int8", plan
        )
        return np.array([np.abs(y - expected).mean() for y in answers(graph, inputs, each_isa)])

    plan = {block.up: LinearPlan(smoothing), block.down: LinearPlan(torch.rand(256) + 0.5)}
    assert (errors(plan) < errors({}) / 2).all()


@pytest.mark.parametrize("queries", [1, 2, 70])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("int8", 0.02)])
def test_cross_attention(queries, precision, tolerance, each_isa):
    block = randomize(Attention(EncoderConfig(width=40, heads=2, head_width=23)))
    keys = batch([130, 1, 64], 40)
    inputs = {"x": torch.randn(3, queries, 40).numpy(), "memory": keys["x"]}
    inputs |= {"lengths": keys["lengths"], "mask": np.arange(390).reshape(3, 130) % 7 != 3}
    given = tensors(inputs)
    expected = block(given["x"], Layout(given["lengths"], given["mask"]), None, given["memory"])
    graph = build(
        lambda graph, x, memory, lengths, mask: graph.attention_block(
            block, x, Layout(lengths, mask), memory=memory
        ),
        inputs,
        precision,
    )
    for y in answers(graph, inputs, each_isa):
        assert error(y, expected.numpy()) < tolerance


@pytest.mark.parametrize("window", [0, 10])
def test_causal_attention(window, each_isa):
    block = randomize(Attention(EncoderConfig(), causal=True, rotary=True, window=window))
    lengths = [300, 5]
    inputs = batch(lengths, 64)
    expected = block(torch.tensor(inputs["x"]), Layout(torch.tensor(lengths))).numpy()
    graph = build(
        lambda graph, x, lengths: graph.attention_block(block, x, Layout(lengths)), inputs
    )
    for y in answers(graph, inputs, each_isa):
        assert error(real(y, lengths), real(expected, lengths)) < 1e-5


@quick
@given(st.integers(1, 3), st.integers(1, 70), sizes, sizes)
def test_bare_attention(each_isa, heads, head_width, queries, keys):
    q, k, v = (torch.randn(2, count, heads * head_width) for count in (queries, keys, keys))
    split = (each.unflatten(2, (heads, -1)).transpose(1, 2) for each in (q, k, v))
    expected = nn.functional.scaled_dot_product_attention(*split, scale=0.5).transpose(1, 2)
    inputs = {"q": q.numpy(), "k": k.numpy(), "v": v.numpy()}
    settings = Heads(heads, head_width, 0.5)
    graph = build(lambda graph, q, k, v: graph.attention(q, k, v, Layout(), settings), inputs)
    for y in answers(graph, inputs, each_isa):
        assert error(y, expected.flatten(2).numpy()) < 1e-5


@pytest.mark.parametrize("sharpness", [0.3, 3, 10])
@pytest.mark.parametrize(("heads", "head_width"), [(4, 16), (3, 7), (1, 70)])
def test_attention_in_bytes_follows_flat_and_sharp_scores(heads, head_width, sharpness, each_isa):
    """Compares the block's own update, since the residual would hide its error."""
    scale = sharpness / head_width**0.5
    block = Attention(EncoderConfig(heads=heads, head_width=head_width, score_scale=scale)).eval()
    block.key.bias += 20  # an offset that all keys share must cost no precision
    lengths = [203, 12, 64, 30]
    inputs = batch(lengths, 64) | {"mask": np.random.default_rng(0).random((4, 203)) > 0.2}
    graph = build(
        lambda graph, x, lengths, mask: graph.attention_block(block, x, Layout(lengths, mask)),
        inputs,
        "int8",
    )
    portable, *native = (real(y - inputs["x"], lengths) for y in answers(graph, inputs, each_isa))
    for update in native:
        assert 1e-4 < np.std(update - portable) / np.std(portable) < 0.04
