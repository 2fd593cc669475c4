"""What each fused operator computes, in standard operators: it runs where the kernels do not."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .builder import Builder, Value
from .stock import real_tokens, stock_patches, stock_pool, stock_rates, stock_readout
from .weights import COLUMNS, Matrix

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
        return self.with_positions(self.activate(self.convolve()))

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
        y = self.project("layer", stock_patches(self, "x", size, before, inputs))
        y = self.op("Reshape", y, [0, -1, self.attributes["width"]])
        if "residual" in self.given:
            return self.op("Add", y, "residual")
        return self.with_positions(y)

    def readout(self) -> Value:
        steps, patch = self.attributes["steps"], self.attributes["patch"]
        return stock_readout(self, self.project("layer", "x"), "fixed", "future", steps, patch)

    def rates(self) -> Value:
        return stock_rates(self, self.convolve(), "thresholds", "lengths")

    def int16_rates(self) -> Value:
        ramp = float(self.attributes["ramp"])
        response = self.op("Div", self.op("Round", self.convolve()), ramp)
        return stock_rates(self, response, self.op("Div", "thresholds", ramp), "lengths")

    def norm(self) -> Value:
        return self.normalize(self.without_padding("x"))

    def pool(self) -> Value:
        return stock_pool(self, "x", "lengths", self.attributes["mode"], self.attributes["span"])

    def feed_forward(self) -> Value:
        x = self.without_padding("x")
        hidden = self.activate(self.project("up", self.enter(x)))
        return self.leave(x, self.project("down", hidden))

    def attention_block(self) -> Value:
        if "memory" in self.given:
            x, source = "x", self.without_padding("memory")
        else:
            x = self.without_padding("x")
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
        if self.attributes["rotary_base"]:
            q, k = self.rotate(q, queries), self.rotate(k, self.op("Unsqueeze", keys, [1]))
        rules = self.key_rules(source) + self.position_rules(queries, keys)
        bias = self.relative_bias(queries, keys) if "bias" in self.given else None
        return self.leave(x, self.project("out", self.mix(q, k, v, rules, bias)))

    def channel_block(self) -> Value:
        x = self.without_padding("x")
        across = self.op("Transpose", self.enter(x), perm=[1, 0, 2])  # [tokens, batch, width]
        q, k, v = (self.split_heads(self.project(n, across)) for n in ("query", "key", "value"))
        rules = [self.op("Equal", self.op("Unsqueeze", "groups", [1]), "groups")]
        if "key_mask" in self.given:
            rules.append(self.op("Unsqueeze", self.op("Transpose", "key_mask"), [1, 2]))
        mixed = self.op("Transpose", self.mix(q, k, v, rules), perm=[1, 0, 2])
        return self.leave(x, self.project("out", mixed))

    def attention(self) -> Value:
        k, v = (self.split_heads(self.without_padding(name)) for name in ("k", "v"))
        return self.mix(self.split_heads("q"), k, v, self.key_rules("k"))

    # Their parts.

    def without_padding(self, x: Value) -> Value:
        if "lengths" not in self.given:
            return x
        return self.op("Where", self.op("Unsqueeze", real_tokens(self, x, "lengths"), [2]), x, 0.0)

    def with_positions(self, y: Value) -> Value:
        if "positions" not in self.given:
            return y
        return self.op("Add", y, self.op("Slice", "positions", [0], self.size(y, 1), [0]))

    def convolve(self) -> Value:
        x = self.without_padding("x")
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
        """Each token as uint8 levels, with its own step and the level that stands for zero."""
        low = self.op("Min", self.op("ReduceMin", x, [-1]), 0.0)
        high = self.op("Max", self.op("ReduceMax", x, [-1]), 0.0)
        step = self.op("Max", self.op("Div", self.op("Sub", high, low), 255.0), 1e-30)
        zero = self.op("Round", self.op("Div", self.op("Neg", low), step))
        levels = self.op("Round", self.op("Add", self.op("Div", x, step), zero))
        return self.cast(self.op("Clip", levels, 0.0, 255.0), np.uint8), step, zero

    def split_heads(self, x: Value) -> Value:
        """[batch, tokens, inner] -> [batch, heads, tokens, head]."""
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
        masks = [real_tokens(self, source, "lengths")] if "lengths" in self.given else []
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
        """Softmax attention over the keys that every rule shows -> [batch, queries, inner]."""
        q = self.op("Mul", q, self.attributes["scale"])
        scores = self.op("MatMul", q, self.op("Transpose", k, perm=[0, 1, 3, 2]))
        if bias:
            scores = self.op("Add", scores, bias)
        for visible in rules:
            scores = self.op("Where", visible, scores, HIDDEN_SCORE)
        mixed = self.op("MatMul", self.op("Softmax", scores), v)
        return self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
