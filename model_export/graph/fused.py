"""The fused operators' packed weights, and their bodies, which run where the kernels do not."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from seqserve.core.arrays import Array

from .builder import Builder, Value, as_array
from .graph import (
    emit_distances,
    emit_patches,
    emit_pool,
    emit_rates,
    emit_readout,
    emit_real_tokens,
)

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


# Finite, so that a query with no visible key gets a finite answer. No real token reads that answer.
HIDDEN_SCORE = -1e30


class Body(Builder):
    """The function for one configuration. Inputs and attributes go by the operator's names."""

    def __init__(
        self, given: set[str], matrices: Mapping[str, Matrix], attributes: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.given, self.matrices, self.attributes = given, matrices, attributes

    # The operators.

    def linear(self) -> Value:
        return self.add_positions(self.activate(self.convolve()))

    def residual_linear(self) -> Value:
        return self.op("Add", self.linear(), "residual")

    def head_linear(self) -> Value:
        heads, outputs = self.attributes["heads"], self.attributes["output_width"]
        # Every head goes through every matrix, and keeps the result of its own.
        pairs = self.op("Reshape", self.project("layer", "x"), [0, heads * heads, -1])
        own = self.op("Gather", pairs, np.arange(heads) * (heads + 1), axis=1)
        return self.op("Slice", own, [0], [outputs], [2])

    def patch_linear(self) -> Value:
        size, before, inputs = (self.attributes[n] for n in ("size", "before", "input_width"))
        y = self.project("layer", emit_patches(self, "x", size, before, inputs))
        y = self.op("Reshape", y, [0, -1, self.attributes["width"]])
        if "residual" in self.given:
            return self.op("Add", y, "residual")
        return self.add_positions(y)

    def readout(self) -> Value:
        steps, patch = self.attributes["steps"], self.attributes["patch"]
        return emit_readout(self, self.project("layer", "x"), "fixed", "future", steps, patch)

    def rates(self) -> Value:
        return emit_rates(self, self.convolve(), "thresholds", "lengths")

    def int16_rates(self) -> Value:
        ramp = float(self.attributes["ramp"])
        response = self.op("Div", self.op("Round", self.convolve()), ramp)
        return emit_rates(self, response, self.op("Div", "thresholds", ramp), "lengths")

    def norm(self) -> Value:
        return self.normalize(self.zero_padding("x"))

    def pool(self) -> Value:
        return emit_pool(self, "x", "lengths", self.attributes["mode"], self.attributes["span"])

    def feed_forward(self) -> Value:
        x = self.zero_padding("x")
        hidden = self.activate(self.project("up", self.enter(x)))
        return self.leave(x, self.project("down", hidden))

    def attention_block(self) -> Value:
        if "memory" in self.given:
            x, source = "x", self.zero_padding("memory")
        else:
            x = self.zero_padding("x")
            source = self.enter(x)
        keys = self.count(source, 1)
        if "queries" in self.given:
            positions = self.cast("queries", np.int64)
            x = self.op("GatherND", x, self.op("Unsqueeze", positions, [2]), batch_dims=1)
        else:
            positions = self.op("Unsqueeze", self.count(x, 1), [0])
        queries = self.op("Unsqueeze", positions, [1, 3])  # [batch or 1, 1, queries, 1]
        entered = self.enter(x) if self.given & {"memory", "queries"} else source

        q = self.split_heads(self.project("query", entered))
        k, v = (self.split_heads(self.project(name, source)) for name in ("key", "value"))
        if "distance_keys" in self.given:
            tables = "distance_keys", "distance_queries"
            terms = emit_distances(self, q, k, self.op("Sub", queries, keys), tables)
            terms = self.op("Mul", terms, self.attributes["scale"])
            return self.leave(
                x, self.project("out", self.mix(q, k, v, self.key_rules(source), terms))
            )
        if self.attributes["rotary_base"]:
            q, k = self.rotate(q, queries), self.rotate(k, self.op("Unsqueeze", keys, [1]))
        rules = self.key_rules(source) + self.position_rules(queries, keys)
        bias = self.relative_bias(queries, keys) if "bias" in self.given else None
        return self.leave(x, self.project("out", self.mix(q, k, v, rules, bias)))

    def channel_block(self) -> Value:
        x = self.zero_padding("x")
        across = self.op("Transpose", self.enter(x), perm=[1, 0, 2])  # [tokens, batch, width]
        q, k, v = (self.split_heads(self.project(n, across)) for n in ("query", "key", "value"))
        rules = [self.op("Equal", self.op("Unsqueeze", "groups", [1]), "groups")]
        if "key_mask" in self.given:
            rules.append(self.op("Unsqueeze", self.op("Transpose", "key_mask"), [1, 2]))
        mixed = self.op("Transpose", self.mix(q, k, v, rules), perm=[1, 0, 2])
        return self.leave(x, self.project("out", mixed))

    def attention(self) -> Value:
        k, v = (self.split_heads(self.zero_padding(name)) for name in ("k", "v"))
        return self.mix(self.split_heads("q"), k, v, self.key_rules("k"))

    # Their parts.

    def zero_padding(self, x: Value) -> Value:
        if "lengths" not in self.given:
            return x
        return self.op(
            "Where", self.op("Unsqueeze", emit_real_tokens(self, x, "lengths"), [2]), x, 0.0
        )

    def add_positions(self, y: Value) -> Value:
        if "positions" not in self.given:
            return y
        return self.op("Add", y, self.op("Slice", "positions", [0], self.size(y, 1), [0]))

    def convolve(self) -> Value:
        x = self.zero_padding("x")
        taps, dilation = self.attributes["taps"], self.attributes["dilation"]
        if taps > 1:
            reach = taps // 2 * dilation
            padded, steps = self.op("Pad", x, [0, reach, 0, 0, reach, 0]), self.size(x, 1)
            shifted = [
                self.op("Slice", padded, [start], self.op("Add", steps, [start]), [1])
                for start in range(0, taps * dilation, dilation)
            ]
            x = self.op("Concat", *shifted, axis=2)
        return self.project("layer", x)

    def normalize(self, x: Value) -> Value:
        gain, shift = (self.op("Gather", "norm", row) for row in (0, 1))
        epsilon = self.attributes["epsilon"]
        if not self.attributes["rms"]:
            return self.op("LayerNormalization", x, gain, shift, epsilon=epsilon)
        power = self.op("ReduceMean", self.op("Mul", x, x), [-1])
        return self.op(
            "Mul", self.op("Div", x, self.op("Sqrt", self.op("Add", power, epsilon))), gain
        )

    def enter(self, x: Value) -> Value:
        return x if self.attributes["post_norm"] else self.normalize(x)

    def leave(self, x: Value, update: Value) -> Value:
        x = self.op("Add", x, update)
        return self.normalize(x) if self.attributes["post_norm"] else x

    def activate(self, x: Value) -> Value:
        match self.attributes["activation"]:
            case "gelu":
                return self.op("Gelu", x)
            case "gelu_tanh":
                return self.op("Gelu", x, approximate="tanh")
            case "relu":
                return self.op("Relu", x)
            case "silu":
                return self.op("Mul", x, self.op("Sigmoid", x))
        return x

    def project(self, name: str, x: Value) -> Value:
        matrix = self.matrices[name]
        order = [1, 2, 4, 0, 3] if matrix.quantized else [1, 0, 2]
        columns = matrix.outputs + -matrix.outputs % COLUMNS
        weights = self.op("Reshape", self.op("Transpose", name, perm=order), [-1, columns])
        weights = self.op("Slice", weights, [0, 0], [matrix.inputs, matrix.outputs])
        terms = self.op("Slice", f"{name}_terms", [0], [matrix.outputs], [1])
        bias = self.op("Gather", terms, 2)
        if not matrix.quantized:
            return self.op("Add", self.op("MatMul", x, weights), bias)

        if matrix.smoothing is not None:
            x = self.op("Mul", x, f"{name}_smoothing")
        levels, step, zero = self.quantize(x)
        scale, total = (self.op("Gather", terms, row) for row in (0, 1))
        sums = self.cast(self.op("MatMulInteger", levels, weights), np.float32)
        centred = self.op("Sub", sums, self.op("Mul", zero, total))
        return self.op("Add", self.op("Mul", self.op("Mul", centred, step), scale), bias)

    def quantize(self, x: Value) -> tuple[Value, Value, Value]:
        """Rounds each token to uint8 levels. Gives them, its step, and its level for zero."""
        low = self.op("Min", self.op("ReduceMin", x, [-1]), 0.0)
        high = self.op("Max", self.op("ReduceMax", x, [-1]), 0.0)
        step = self.op("Max", self.op("Div", self.op("Sub", high, low), 255.0), 1e-30)
        zero = self.op("Round", self.op("Div", self.op("Neg", low), step))
        levels = self.op("Round", self.op("Add", self.op("Div", x, step), zero))
        return self.cast(self.op("Clip", levels, 0.0, 255.0), np.uint8), step, zero

    def split_heads(self, x: Value) -> Value:
        """Reshapes [batch, tokens, inner] to [batch, heads, tokens, head]."""
        heads = self.op("Reshape", x, [0, 0, self.attributes["heads"], -1])
        return self.op("Transpose", heads, perm=[0, 2, 1, 3])

    def rotate(self, x: Value, positions: Value) -> Value:
        head = self.attributes["head_width"]
        rates = float(np.float32(self.attributes["rotary_base"])) ** -(np.arange(0, head, 2) / head)
        angles = self.op("Mul", self.cast(positions, np.float64), rates)
        quarter_on = self.op("Add", angles, np.float64(math.pi / 2))
        sin, cos = (self.cast(self.op("Sin", each), np.float32) for each in (angles, quarter_on))
        low, high = self.node("Split", [x], 2, axis=3, num_outputs=2)
        return self.op(
            "Concat",
            self.op("Sub", self.op("Mul", low, cos), self.op("Mul", high, sin)),
            self.op("Add", self.op("Mul", high, cos), self.op("Mul", low, sin)),
            axis=3,
        )

    def key_rules(self, source: Value) -> list[Value]:
        masks = [emit_real_tokens(self, source, "lengths")] if "lengths" in self.given else []
        masks += ["key_mask"] if "key_mask" in self.given else []
        return [self.op("Unsqueeze", mask, [1, 2]) for mask in masks]

    def position_rules(self, queries: Value, keys: Value) -> list[Value]:
        rules = [self.op("LessOrEqual", keys, queries)] if self.attributes["causal"] else []
        if window := self.attributes["window"]:
            distance = self.op("Abs", self.op("Sub", keys, queries))
            near = self.op("LessOrEqual", distance, window // 2)
            first = self.op("Less", self.op("Min", keys, queries), self.attributes["global_tokens"])
            rules.append(self.op("Or", near, first))
        return rules

    def relative_bias(self, queries: Value, keys: Value) -> Value:
        reach = self.op("Div", self.size("bias", 1), [2])
        offsets = self.op("Squeeze", self.op("Sub", keys, queries), [1])
        clipped = self.op("Min", self.op("Max", offsets, self.op("Neg", reach)), reach)
        by_head = self.op("Gather", "bias", self.op("Add", clipped, reach), axis=1)
        return self.op("Transpose", by_head, perm=[1, 0, 2, 3])

    def mix(
        self, q: Value, k: Value, v: Value, rules: list[Value], bias: Value | None = None
    ) -> Value:
        """Attends over the keys that every rule shows, and gives [batch, queries, inner]."""
        q = self.op("Mul", q, self.attributes["scale"])
        scores = self.op("MatMul", q, self.op("Transpose", k, perm=[0, 1, 3, 2]))
        if bias:
            scores = self.op("Add", scores, bias)
        for visible in rules:
            scores = self.op("Where", visible, scores, HIDDEN_SCORE)
        mixed = self.op("MatMul", self.op("Softmax", scores), v)
        return self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])


# An operator's body, and its inputs in the order that its kernel reads them.
# A name in brackets is a matrix, which takes three inputs: weights, terms and smoothing.
PROJECTIONS = "[query] [key] [value] [out]"
OPERATORS: dict[str, tuple[Callable[[Body], Value], str]] = {
    "LinearV1": (Body.linear, "x lengths [layer] positions"),
    "ResidualLinearV1": (Body.residual_linear, "x lengths [layer] residual"),
    "HeadLinearV1": (Body.head_linear, "x [layer]"),
    "PatchLinearV1": (Body.patch_linear, "x [layer] positions residual"),
    "ReadoutV1": (Body.readout, "x [layer] fixed future"),
    "RatesV1": (Body.rates, "x lengths [layer] thresholds"),
    "Int16RatesV1": (Body.int16_rates, "x lengths [layer] thresholds"),
    "NormV1": (Body.norm, "x lengths norm"),
    "PoolV1": (Body.pool, "x lengths"),
    "FeedForwardBlockV1": (Body.feed_forward, "x lengths norm [up] [down]"),
    "AttentionBlockV1": (
        Body.attention_block,
        f"x lengths norm {PROJECTIONS} key_mask bias memory queries",
    ),
    "DisentangledBlockV1": (
        Body.attention_block,
        f"x lengths norm {PROJECTIONS} distance_keys distance_queries queries",
    ),
    "ChannelBlockV1": (Body.channel_block, f"x lengths norm {PROJECTIONS} key_mask groups"),
    "AttentionV1": (Body.attention, "q k v lengths key_mask"),
}
