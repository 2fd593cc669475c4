"""A graph's weights: packed as the kernels read them, and stored so that they can be mapped."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from seqserve.core.arrays import Array
from seqserve.runtime.bundle import WEIGHTS

from .builder import as_array, element_type

PANEL = 16  # output channels stored side by side
COLUMNS = 32  # output channels are padded to a multiple of this
QUAD = 4  # input channels that one 32-bit lane multiplies at once
BURST = 4  # quads whose products a CPU without VNNI adds up in 16 bits
LANE_BUDGET = 128  # 255 * 128 fits an int16
INT8_BLOCK = 64  # input channels that share a weight scale in `MatMulNBits`

INLINE_BYTES = 1024  # smaller constants stay in the graph, where shape inference can read them
CACHE_LINE = 64  # arrays start on one, so that no vector load of mapped weights straddles two

StoredOffsets = Mapping[bytes, int]  # of the arrays in a bundle's `WEIGHTS`, by `digest_array`


@dataclass(frozen=True)
class LinearPlan:
    """How one layer of an INT8 graph departs from the default."""

    smoothing: Tensor | None = None  # [in], positive: divides the input, multiplies the weights
    fine: bool = False  # about one more bit a weight; a quarter slower on CPUs without VNNI
    exact: bool = False  # stays in fp32


@dataclass(frozen=True)
class Matrix:
    """A linear layer as the CPU kernels read it."""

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


def pack_blocks(weight: Tensor) -> list[Tensor]:
    """Packs [out, in] for a GPU: uint8 [out, blocks, block] around 128, and fp16 scales."""
    blocks = weight.detach().unflatten(1, (-1, INT8_BLOCK))
    scales = (blocks.abs().amax(2) / 127).clamp(min=torch.finfo(torch.float16).tiny).half()
    levels = (blocks / scales[..., None]).round().clamp(-127, 127) + 128
    return [levels.to(torch.uint8), scales]


def digest_array(array: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).data).digest()


def write_weights(
    constants: Mapping[str, Array], path: Path, stored: StoredOffsets | None
) -> list[onnx.TensorProto]:
    """Makes the initializers. Large ones go into a new file at `path`, unless they are `stored`."""
    tensors = []
    with path.open("wb") as file:
        for name, array in constants.items():
            if array.nbytes < INLINE_BYTES:
                tensors.append(numpy_helper.from_array(array, name))
                continue
            if stored and (digest := digest_array(array)) in stored:
                location, offset = WEIGHTS, stored[digest]
            else:
                file.write(bytes(-file.tell() % CACHE_LINE))
                location, offset = path.name, file.tell()
                file.write(array.tobytes())
            tensor = onnx.TensorProto(
                name=name,
                dims=array.shape,
                data_type=element_type(array.dtype),
                data_location=onnx.TensorProto.EXTERNAL,
            )
            place = {"location": location, "offset": offset, "length": array.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            tensors.append(tensor)
    return tensors
