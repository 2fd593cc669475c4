"""The fused operators' packed weights, and their bodies, which run where the kernels do not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqserve.core.arrays import Array

from ..blocks import Norm
from .builder import Builder, Function, Value, as_array
from .graph import Graph, Linear, gather_taps, zero_padding

PANEL = 16  # output channels stored side by side
COLUMNS = 32  # output channels are padded to a multiple of this
QUAD = 4  # input channels that one 32-bit lane multiplies at once
BURST = 4  # quads whose products a CPU without VNNI adds up in 16 bits
LANE_BUDGET = 128  # 255 * 128 fits an int16


@dataclass(frozen=True)
class LinearPlan:
    """How one layer of an INT8 graph departs from the default."""

    smoothing: Tensor | None = None  # [in], positive: divides the input, multiplies the weights
    fine: bool = False  # about one more bit a weight; a quarter slower on CPUs without VNNI
    exact: bool = False  # stays in fp32


@dataclass(frozen=True)
class Matrix:
    weights: Array  # float32 [panels, in, 16], or int8 [panels, bursts, quads a burst, 16, 4]
    terms: Array  # float32 [3, padded out]: each channel's scale, sum of weights and bias
    smoothing: Array | None  # float32 [in]: multiplies the input before it is quantized
    inputs: int
    outputs: int


def pad_to(array: Array, axis: int, multiple: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths)


def measure_lane_load(weight: Array, burst: int) -> Array:
    """Finds each output's largest sum of same-signed weights that meet in one 16-bit lane."""
    lanes = weight.reshape(len(weight), -1, 2 * burst, 2)
    pairs = lanes[..., 0], lanes[..., 1]
    loads = []
    for side in (np.maximum, np.minimum):
        sums = (side(pairs[0], 0) + side(pairs[1], 0)).reshape(len(weight), -1, burst, 2)
        loads.append(np.abs(sum(sums[:, :, quad] for quad in range(burst))).max((1, 2)))
    return np.asarray(np.maximum(*loads))


def quantize(weight: Array, burst: int) -> tuple[Array, Array]:
    """Rounds [out, in] to whole numbers, at each channel's finest scale that overflows no lane."""
    scale = np.maximum(measure_lane_load(weight, burst) / LANE_BUDGET, np.abs(weight).max(1) / 127)
    scale[scale < np.finfo(np.float32).tiny] = 1
    levels = np.rint(weight / scale[:, None])
    over = np.arange(len(weight))
    while len(over := over[measure_lane_load(levels[over], burst) > LANE_BUDGET]):  # by rounding up
        scale[over] *= 1.005
        levels[over] = np.rint(weight[over] / scale[over, None])
    return levels, scale


def pack_matrix(weight: Tensor, bias: Tensor | None, plan: LinearPlan) -> Matrix:
    """Lays out `weight` [out, in] as the kernels read it, so that it is mapped and never copied."""
    outputs, inputs = weight.shape
    values = pad_to(as_array(weight.float()), 0, COLUMNS)
    terms = np.zeros((3, len(values)), np.float32)
    if bias is not None:
        terms[2, :outputs] = as_array(bias.float())
    if plan.exact:
        panels = values.reshape(-1, PANEL, inputs).transpose(0, 2, 1)
        return Matrix(np.ascontiguousarray(panels), terms, None, inputs, outputs)

    inverse = None
    if plan.smoothing is not None:
        smoothing = as_array(plan.smoothing.float())
        values, inverse = values * smoothing, 1 / smoothing
    burst = 1 if plan.fine else BURST
    levels, terms[0] = quantize(pad_to(values, 1, BURST * QUAD), burst)
    terms[1] = levels.sum(1)
    panels = levels.astype(np.int8).reshape(len(values) // PANEL, PANEL, -1, burst, QUAD)
    weights = np.ascontiguousarray(panels.transpose(0, 2, 3, 1, 4))
    return Matrix(weights, terms, inverse, inputs, outputs)


def quantize_table(table: Array) -> tuple[Array, Array]:
    """Rounds [rows, width] to int8, and gives float32 scales [rows, 1] too."""
    scale = np.maximum(np.abs(table).max(1, keepdims=True) / 127, np.finfo(np.float32).tiny)
    return np.rint(table / scale).astype(np.int8), scale


def quantize_tokens(x: Value) -> tuple[Value, Value, Value]:
    """Rounds each token to uint8 levels. Gives them, its step, and its level for zero."""
    low, high = x.min().at_most(0), x.max().at_least(0)
    step = ((high - low) / 255).at_least(1e-30)
    zero = (-low / step).op("Round")
    return (x / step + zero).op("Round").clip(0, 255).cast(np.uint8), step, zero


class Body(Function, Graph):
    """The body of a fused operator: what `Graph` writes, on the packed weights that it has read."""

    def __init__(self, outer: Builder, name: str) -> None:
        super().__init__(outer, name)
        self.layers: dict[nn.Module, Callable[[Value], Value]] = {}

    def read_rows(self, x: Value, lengths: Value | None) -> tuple[Value, Value | None]:
        """Reads x and `lengths`. The kernels never read padding, so here it becomes zeros."""
        x, lengths = self.read(x, lengths)
        return zero_padding(x, lengths), lengths

    def read_norm(self, layer: Norm, terms: Tensor) -> None:
        """Reads the gain and the shift [2, width] that `layer` has in this body."""
        given: Value = self.read(terms)[0]
        rms = isinstance(layer, nn.RMSNorm)
        epsilon = float(torch.finfo(torch.float32).eps if layer.eps is None else layer.eps)

        def normalize(x: Value) -> Value:
            if rms:
                return x / ((x * x).mean() + epsilon).sqrt() * given[0]
            return x.op("LayerNormalization", given[0], given[1], epsilon=epsilon)

        self.layers[layer] = normalize
        self.attributes |= {"rms": int(rms), "epsilon": epsilon}

    def read_matrix(self, layer: nn.Module, matrix: Matrix) -> None:
        """Reads the three inputs that hold the weights which `layer` has in this body."""
        panels, terms, smoothing = self.read(matrix.weights, matrix.terms, matrix.smoothing)
        exact = panels.dtype == np.float32
        weights = panels.transpose(1, 0, 2) if exact else panels.transpose(1, 2, 4, 0, 3)
        weights = weights.reshape(-1, matrix.terms.shape[1])[: matrix.inputs, : matrix.outputs]
        scale, total, bias = (terms[row, : matrix.outputs] for row in range(3))

        def multiply(x: Value) -> Any:
            if exact:
                return x @ weights + bias
            levels, step, zero = quantize_tokens(x * smoothing if smoothing else x)
            sums = levels.op("MatMulInteger", weights, dtype=np.int32).cast(np.float32)
            return (sums - zero * total) * step * scale + bias

        self.layers[layer] = multiply

    def multiply(self, layer: Linear, x: Value) -> Value:
        return self.layers[layer](gather_taps(layer, x) if isinstance(layer, nn.Conv1d) else x)

    def norm(self, layer: Norm, x: Value, lengths: Value | None = None) -> Value:
        return self.layers[layer](x)
