"""Masking and pooling in standard operators, for function bodies and for other devices."""

import math

import numpy as np

from .builder import Builder, Operand, Value


def real_tokens(nodes: Builder, x: Value, lengths: Value) -> Value:
    """bool [batch, tokens]."""
    ends = nodes.op("Unsqueeze", nodes.cast(lengths, np.int64), [1])
    return nodes.op("Less", nodes.count(x, 1), ends)


def stock_pool(nodes: Builder, x: Value, lengths: Value, mode: str, span: int) -> Value:
    """Pools each run of `span` real tokens, or with 0 the whole row. An empty run gives zeros.

    The mode is "mean", "max", or "mean_max" for the two side by side.
    """
    real = nodes.op("Unsqueeze", real_tokens(nodes, x, lengths), [2])

    def reduce(kind: str, values: Value, neutral: float) -> Value:
        values = nodes.op("Where", real, values, neutral)
        if span:
            missing = nodes.op("Mod", nodes.op("Neg", nodes.size(values, 1)), [span])
            shape = nodes.op("Concat", [0, -1, span], nodes.size(values, 2), axis=0)
            padded = nodes.op("Pad", values, nodes.op("Concat", [0], missing, axis=0), neutral, [1])
            values = nodes.op("Reshape", padded, shape)
        return nodes.op(kind, values, [-2], keepdims=0)

    counts = reduce("ReduceSum", nodes.constant(1.0), 0.0)
    parts = [
        reduce("ReduceMax", x, -math.inf)
        if part == "max"
        else nodes.op("Div", reduce("ReduceSum", x, 0.0), counts)
        for part in mode.split("_")
    ]
    pooled = nodes.op("Concat", *parts, axis=-1)
    return nodes.op("Where", nodes.op("Greater", counts, 0.0), pooled, 0.0)


def stock_rates(nodes: Builder, response: Value, thresholds: Operand, lengths: Value) -> Value:
    """[batch, steps, filters] and [levels, filters] -> [batch, levels * filters]."""
    excess = nodes.op("Sub", nodes.op("Unsqueeze", response, [2]), thresholds)
    fired = nodes.op("Reshape", nodes.op("Clip", excess, 0.0, 1.0), [0, 0, -1])
    return stock_pool(nodes, fired, lengths, "mean", 0)


def stock_patches(nodes: Builder, x: Value, size: int, before: int, inputs: int) -> Value:
    """[batch, ...], with `size` values in each item -> [batch, patches, inputs], zero-padded."""
    after = -(before + size) % inputs
    if before or after:
        x = nodes.op("Pad", nodes.op("Reshape", x, [0, size]), [0, before, 0, after])
    return nodes.op("Reshape", x, [0, (before + size + after) // inputs, inputs])


def stock_readout(
    nodes: Builder, projected: Value, fixed: Operand, future: Value, steps: int, patch: int
) -> Value:
    """[batch, patches, 3 * patch + features] -> [batch, steps, 3], as `Graph.readout` says."""
    offsets = nodes.op("Reshape", nodes.op("Slice", projected, [0], [3 * patch], [2]), [0, -1, 3])
    changes = nodes.op("Slice", projected, [3 * patch], nodes.size(projected, 2), [2])
    changes = nodes.op("Gather", changes, np.arange(steps) // patch, axis=1)
    guided = nodes.op("ReduceSum", nodes.op("Mul", nodes.op("Add", changes, fixed), future), [2])
    guided = nodes.op("Pad", guided, [0, 0, 0, 0, 0, 2])
    return nodes.op("Add", nodes.op("Slice", offsets, [0], [steps], [1]), guided)
