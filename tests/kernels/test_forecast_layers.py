"""The layer on patches and the readout, on every instruction set and as bodies."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from .running import build, error, load

ITEMS = 150  # several blocks of rows


def check(emit, inputs, expected, each_isa, precision="fp32", tolerance=1e-5):
    graph, expected = build(emit, inputs, precision), expected.detach().numpy()
    assert error(load(graph, kernels=False)(inputs), expected) < tolerance
    for _ in each_isa():
        together, run = load(graph, threads=2)(inputs), load(graph)
        assert together.shape == expected.shape and error(together, expected) < tolerance
        for item in (0, 77, ITEMS - 1):
            alone = run({name: array[item : item + 1] for name, array in inputs.items()})
            np.testing.assert_array_equal(alone[0], together[item])


@pytest.mark.parametrize(("steps", "before"), [(18, 0), (19, 0), (19, 15), (1, 4)])
def test_patches_with_positions(steps, before, each_isa):
    layer, x, table = nn.Linear(18, 20), torch.randn(ITEMS, steps, 3), torch.randn(9, 20)
    padded = functional.pad(x.flatten(1), (before, -(before + 3 * steps) % 18))
    y = layer(padded.unflatten(1, (-1, 18)))

    def emit(graph, x):
        return graph.add_positions(table, graph.patch_linear(layer, x, 3 * steps, before=before))

    check(emit, {"x": x.numpy()}, y + table[: y.shape[1]], each_isa)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("int8", 0.03)])
def test_one_patch_cut_into_tokens_with_a_residual(precision, tolerance, each_isa):
    layer, x, residual = nn.Linear(40, 36), torch.randn(ITEMS, 5, 8), torch.randn(ITEMS, 3, 12)

    def emit(graph, x, residual):
        return graph.add_residual(residual, graph.patch_linear(layer, x, 40, width=12))

    expected = layer(x.flatten(1)).view_as(residual) + residual
    inputs = {"x": x.numpy(), "residual": residual.numpy()}
    check(emit, inputs, expected, each_isa, precision, tolerance)


@pytest.mark.parametrize("steps", [9, 12])
def test_readout(steps, each_isa):
    layer, fixed = nn.Linear(10, 3 * 4 + 19), torch.randn(steps, 19)
    x, future = torch.randn(ITEMS, 3, 10), torch.randn(ITEMS, steps, 19)
    offsets, changes = layer(x).split([12, 19], 2)
    expected = offsets.reshape(ITEMS, -1, 3)[:, :steps]
    expected[..., 0] += ((changes.repeat_interleave(4, 1)[:, :steps] + fixed) * future).sum(2)

    def emit(graph, x, future):
        return graph.readout(layer, x, fixed, future, steps, 4)

    check(emit, {"x": x.numpy(), "future": future.numpy()}, expected, each_isa)
