"""The ways of doing less work give the answers of the plain ways."""

import numpy as np
import pytest
import torch
from torch import nn

from seqserve.model_export.blocks import (
    Attention,
    ChannelAttention,
    EncoderConfig,
    FeedForward,
    Layout,
    convolve,
)
from seqserve.model_export.graph.weights import LinearPlan
from seqserve.model_export.models.filters import Filters
from seqserve.model_export.models.series import Differences, StretchedPositions
from tests.kernels.running import answers, batch, build, error, load, randomize, real, tensors

pytestmark = pytest.mark.usefixtures("without_gradients")
each_precision = pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-5), ("int8", 0.03)]
)


@pytest.mark.parametrize("plan", [LinearPlan(), LinearPlan(torch.full((530,), 2.0), fine=True)])
def test_silent_units_are_skipped_with_the_same_bits(plan, each_isa):
    """Alone, the quiet rows take the sparse product. Among busy ones, they take the dense one."""
    config = EncoderConfig(width=44, ff_width=530, activation="relu", norm_position="post")
    block = FeedForward(config).eval()
    block.up.bias -= 1.2
    quiet = torch.randn(1, 9, 44)
    quiet[0, 4] = 0
    assert 0 < (block.up(quiet) > 0).float().mean() < 0.04
    alone = {"x": quiet.numpy()}
    mixed = {"x": torch.cat([quiet, 50 * torch.randn(1, 60, 44)], 1).numpy()}
    graph = build(
        lambda graph, x: graph.feed_forward(block, x, None), alone, "int8", {block.down: plan}
    )
    for _ in each_isa():
        run = load(graph)
        assert np.array_equal(run(alone), run(mixed)[:, :9])
        assert error(run(alone), block(quiet).numpy()) < 0.01


@each_precision
def test_a_lone_token_attends_without_projecting_the_memory(precision, tolerance, each_isa):
    block = randomize(Attention(EncoderConfig(width=40, heads=3, head_width=23)))
    keys = batch([70, 1, 9], 40)
    inputs = {"x": torch.randn(3, 1, 40).numpy(), "memory": keys["x"]}
    inputs |= {"lengths": keys["lengths"], "mask": np.arange(210).reshape(3, 70) % 7 != 3}
    given = tensors(inputs)
    expected = block(given["x"], Layout(given["lengths"], given["mask"]), None, given["memory"])
    graph = build(
        lambda graph, x, memory, lengths, mask: graph.lone_cross_block(
            block, x, memory, Layout(lengths, mask)
        ),
        inputs,
        precision,
    )
    for y in answers(graph, inputs, each_isa):
        assert error(y - inputs["x"], (expected - given["x"]).numpy()) < tolerance


@each_precision
@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_layer_adds_its_residual(activation, precision, tolerance, each_isa):
    layer, lengths = nn.Conv1d(21, 21, 3, dilation=2), [110, 1, 30]
    inputs = batch(lengths, 21)
    inputs["x"][np.arange(110) >= inputs["lengths"][:, None]] = 0
    x = torch.tensor(inputs["x"])
    expected = x + (convolve(layer, x).relu() if activation else convolve(layer, x))
    graph = build(
        lambda graph, x, lengths: graph.add_residual(
            x, graph.linear(layer, x, lengths, activation=activation)
        ),
        inputs,
        precision,
    )
    assert "ResidualLinearV1" in graph.operators()
    for y in answers(graph, inputs, each_isa):
        assert error(real(y, lengths), real(expected.numpy(), lengths)) < tolerance


def test_differences_and_stretched_positions(each_isa):
    differences, positions, lengths = Differences(3), StretchedPositions(5, 6), [40, 1, 2, 7]
    differences.gain.uniform_(1, 9)
    inputs = batch(lengths, 3)
    x, given = tensors(inputs).values()
    expected = positions(differences(x), given).numpy()
    graph = build(
        lambda graph, x, lengths: positions.emit(graph, differences.emit(graph, x), lengths), inputs
    )
    for y in answers(graph, inputs, each_isa):
        assert error(real(y, lengths), real(expected, lengths)) < 1e-6


@pytest.mark.parametrize(("spread", "operator"), [(900, "Int16RatesV1"), (9000, "RatesV1")])
def test_rates_in_16_bits_survive_long_series_and_extreme_values(spread, operator, each_isa):
    layer = nn.Conv1d(1, 1, 1, bias=False)
    layer.weight.fill_(1)
    thresholds = 5000 + torch.tensor([[-spread], [0.0], [spread]])
    x = torch.tensor([1e30] * 4501 + [5000.5] * 300 + [-1e30] * 200)[None, :, None]
    inputs = {"x": x.numpy(), "lengths": np.array([5001], np.int32)}
    graph = build(
        lambda graph, x, lengths: graph.firing_rates(layer, x, lengths, thresholds), inputs, "int8"
    )
    assert graph.operators() == [operator]
    for y in answers(graph, inputs, each_isa):
        np.testing.assert_allclose(y * 5001, [[4801, 4651, 4501]], rtol=1e-5)


def test_rates_in_16_bits_count_each_step_once_at_any_length(each_isa):
    layer = nn.Conv1d(1, 1, 1, bias=False)
    layer.weight.fill_(1)
    thresholds, lengths = torch.tensor([[-2.0], [3.0]]), np.arange(1, 41, dtype=np.int32)
    x = np.zeros((40, 40, 1), np.float32)
    x[lengths - 1, lengths - 1] = 9  # only an item's last step passes the higher threshold
    inputs = {"x": x, "lengths": lengths}
    graph = build(
        lambda graph, x, lengths: graph.firing_rates(layer, x, lengths, thresholds), inputs, "int8"
    )
    assert graph.operators() == ["Int16RatesV1"]
    for y in answers(graph, inputs, each_isa):
        np.testing.assert_allclose(y, np.stack([np.ones(40), 1 / lengths], 1), rtol=1e-5)


@pytest.mark.parametrize("channels", [1, 2])
def test_a_lone_channel_attends_through_one_layer_of_low_rank(channels, each_isa):
    block = randomize(ChannelAttention(EncoderConfig(width=200, heads=2)))
    block.norm.weight[60:] = block.norm.bias[60:] = 0  # as weight decay leaves most of them
    block.out.weight *= 10
    inputs = batch([9, 9, 5, 5], 200) | {"groups": np.arange(4, dtype=np.int32) // channels}
    given, lengths = tensors(inputs), inputs["lengths"]
    expected = block.attend_across(given["x"], Layout(groups=given["groups"])).numpy()

    def emit(graph, x, lengths, groups):
        return graph.channel_block(block, x, Layout(lengths, None, groups))

    graph = build(emit, inputs, "int8")
    assert "FeedForwardBlockV1" in graph.operators()
    for y in answers(graph, inputs, each_isa):
        assert error(real(y, lengths), real(expected, lengths)) < 0.03
    run, first = load(graph), {name: each[:channels] for name, each in inputs.items()}
    assert np.array_equal(run(first), run(inputs)[:channels])


@each_precision
@pytest.mark.parametrize("channels", [2, 11])
def test_filters_skip_their_zeros_at_any_length(channels, precision, tolerance, each_isa):
    """Filters have from no weight to all of them, and lengths end in every size of tile."""
    filters, lengths = Filters(channels, 21, dilation=3), [400, *range(193, 0, -16), 64, 96]
    shares = torch.linspace(0, 1, 21)[:, None, None]
    filters.layer.weight *= 3 * (torch.rand_like(filters.layer.weight) < shares)
    filters.thresholds.normal_()
    inputs = batch(lengths, 2 * channels)
    expected = filters(*tensors(inputs).values()).numpy()
    graph = build(filters.emit, inputs, precision)
    for y in answers(graph, inputs, each_isa):
        assert error(y, expected) < tolerance
    for _ in each_isa():
        run = load(graph)
        for row, (length, rates) in enumerate(zip(lengths, run(inputs), strict=True)):
            alone = {"x": inputs["x"][[row], :length], "lengths": inputs["lengths"][[row]]}
            assert np.array_equal(run(alone)[0], rates)


@each_precision
@pytest.mark.parametrize(("taps", "dilation"), [(9, 1), (3, 9), (5, 95), (3, 1000)])
def test_a_convolution_reads_only_its_own_item(taps, dilation, precision, tolerance, each_isa):
    layer, lengths = nn.Conv1d(24, 5, taps, dilation=dilation), [96, 300, 1, 10, 2]
    inputs = batch(lengths, 24)
    padding = np.arange(300) >= inputs["lengths"][:, None]
    expected = convolve(layer, torch.tensor(inputs["x"] * ~padding[..., None])).numpy()
    graph = build(lambda graph, x, lengths: graph.linear(layer, x, lengths), inputs, precision)
    for y in answers(graph, inputs, each_isa):
        assert error(real(y, lengths), real(expected, lengths)) < tolerance
