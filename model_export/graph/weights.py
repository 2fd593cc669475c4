"""Weights in the layout that the kernels read, so that they are mapped and never copied."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from seqserve.core.arrays import Array

from .builder import as_array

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

    @property
    def quantized(self) -> bool:
        return bool(self.weights.dtype == np.int8)


def pad_to(array: Array, axis: int, multiple: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths)


def lane_load(weight: Array, burst: int) -> Array:
    """[out, in] -> [out]: the largest sum of same-signed weights that meet in one 16-bit lane."""
    lanes = weight.reshape(len(weight), -1, 2 * burst, 2)
    pairs = lanes[..., 0], lanes[..., 1]
    loads = []
    for side in (np.maximum, np.minimum):
        sums = (side(pairs[0], 0) + side(pairs[1], 0)).reshape(len(weight), -1, burst, 2)
        loads.append(np.abs(sum(sums[:, :, quad] for quad in range(burst))).max((1, 2)))
    return np.asarray(np.maximum(*loads))


def quantize(weight: Array, burst: int) -> tuple[Array, Array]:
    """[out, in] -> whole numbers, and the finest scale a channel at which no lane can overflow."""
    scale = np.maximum(lane_load(weight, burst) / LANE_BUDGET, np.abs(weight).max(1) / 127)
    scale[scale < np.finfo(np.float32).tiny] = 1
    levels = np.rint(weight / scale[:, None])
    over = np.arange(len(weight))
    while len(over := over[lane_load(levels[over], burst) > LANE_BUDGET]):  # by rounding up
        scale[over] *= 1.005
        levels[over] = np.rint(weight[over] / scale[over, None])
    return levels, scale


def pack(weight: Tensor, bias: Tensor | None, plan: LinearPlan) -> Matrix:
    """weight: [out, in]."""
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
    """[rows, width] -> int8 of the same shape, and float32 scales [rows, 1]."""
    scale = np.maximum(np.abs(table).max(1, keepdims=True) / 127, np.finfo(np.float32).tiny)
    return np.rint(table / scale).astype(np.int8), scale
