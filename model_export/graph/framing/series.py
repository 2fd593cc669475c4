"""Gap filling and scaling before a series classifier."""

import json
from collections.abc import Mapping

import numpy as np

from seqserve.core.arrays import Array, Floats
from seqserve.encoder.series import SeriesContract, Statistics

from ..builder import Builder, Value
from ..operator import Operator
from ..stock import real_tokens
from .base import Call, Inner, Port, T, series_inputs
from .classifier import ClassifierFraming

# Items between these multiples of the usual amplitude keep theirs. Others are drawn in on a log
# scale, so that a signal 1,000 times as loud or as faint still shows its shape and its size.
QUIET, LOUD, SLOPE = np.float64(0.5), np.float64(2), np.float64(0.25)
SILENT, LOUDEST = np.float64(1e-7), np.float64(1e300)  # below the first is only rounding noise
FARTHEST_LEVEL = np.float64(20)  # in training standard deviations
ZERO, ONE = np.float64(0), np.float64(1)


def fill_gaps(g: Builder, values: Value, real: Value, fallback: Value) -> Value:
    """Straight lines over the gaps of [batch, steps, channels], and flat ones at its ends.

    A channel with no known value takes its `fallback`.
    """
    op = g.op
    known = op("And", real, op("Not", op("IsNaN", values)))
    steps = op("Expand", op("Unsqueeze", g.count(values, 1), [1]), op("Shape", values))
    seen = op("CumSum", g.cast(known, np.int64), 1)  # known steps so far
    total = op("Slice", seen, [-1], g.size(values, 1), [1])
    # A stable sort that brings the known steps to the front.
    rank = op("Where", known, op("Sub", seen, 1), op("Add", total, op("Sub", steps, seen)))
    known_steps = op("ScatterElements", steps, rank, steps, axis=1)
    last = op("Sub", total, 1)
    before, after = (
        op("GatherElements", known_steps, op("Max", op("Min", place, last), 0), axis=1)
        for place in (op("Sub", seen, 1), seen)
    )
    low, high = (op("GatherElements", values, each, axis=1) for each in (before, after))
    span = g.cast(op("Max", op("Sub", after, before), 1), np.float64)
    slope = op("Div", op("Sub", high, low), span)
    line = op("Add", op("Mul", slope, g.cast(op("Sub", steps, before), np.float64)), low)
    return op("Where", op("Greater", total, 0), op("Where", known, values, line), fallback)


def gain_for(g: Builder, sizes: Value) -> Value:
    """The factor for items whose channels have `sizes` times the usual amplitude."""
    op = g.op
    largest = op("Max", op("ReduceMax", sizes, [2]), SILENT)
    shares = op("Div", sizes, largest)  # so that no square overflows
    size = op("Mul", largest, op("Sqrt", op("ReduceMean", op("Mul", shares, shares), [2])))
    size = op("Clip", size, SILENT, LOUDEST)
    above, below = (op("Mul", SLOPE, op("Log", op("Div", size, each))) for each in (LOUD, QUIET))
    loud = op("Mul", LOUD, op("Add", ONE, above))
    quiet = op("Div", QUIET, op("Sub", ONE, below))
    wanted = op("Where", op("Less", size, QUIET), quiet, size)
    return op("Div", op("Where", op("Greater", size, LOUD), loud, wanted), size)


def scale_series(
    g: Builder, values: Value, lengths: Value, reference: Value | None, statistics: Value
) -> list[Value]:
    """float32 [batch, steps, channels] with zeros as padding, and `levels` [batch, channels].

    An item's level is its mean in training z-scores, and its shape is scaled by the usual
    amplitude. Both are measured on `reference`, unless that is absent or has no rows.
    `statistics` is [3, channels]: the mean, the standard deviation and the amplitude.
    """
    op = g.op
    mean, std, amplitude = g.node("Split", [statistics], 3, num_outputs=3)
    real = op("Unsqueeze", real_tokens(g, values, lengths), [2])
    counts = op("Unsqueeze", g.cast(op("Max", lengths, np.int32(1)), np.float64), [1, 2])

    def average(x: Value) -> Value:
        return op("Div", op("ReduceSum", op("Where", real, x, ZERO), [1]), counts)

    measured = filled = fill_gaps(g, values, real, mean)
    if reference:
        given, absent = g.nested(), g.nested()
        (measured,) = g.node(
            "If",
            [op("Greater", g.size(reference, 0), [0])],
            then_branch=given.as_subgraph([], [fill_gaps(given, reference, real, mean)]),
            else_branch=absent.as_subgraph([], [filled]),
        )
    first = op("Slice", measured, [0], [1], [1])  # makes a flat channel's mean exact
    centres = op("Add", first, average(op("Sub", measured, first)))
    distances = op("Sub", measured, centres)
    deviations = op("Sqrt", average(op("Mul", distances, distances)))
    factors = op("Div", gain_for(g, op("Div", deviations, amplitude)), amplitude)
    levels = op("Clip", op("Div", op("Sub", centres, mean), std), -FARTHEST_LEVEL, FARTHEST_LEVEL)
    scaled = op("Add", op("Mul", op("Sub", filled, centres), factors), levels)
    return [g.cast(op("Where", real, scaled, ZERO), np.float32), op("Squeeze", levels, [1])]


SCALE_SERIES = Operator("ScaleSeriesV1", scale_series)


def statistics_operand(statistics: Statistics) -> Floats:
    return np.array([statistics.mean, statistics.std, statistics.amplitude])


def scale_batch(values: Floats, lengths: Array, statistics: Statistics) -> Array:
    """[batch, steps, channels] as a served network reads it."""
    operands = np.asarray(values, np.float64), np.asarray(lengths, np.int32)
    return SCALE_SERIES.run(*operands, None, statistics_operand(statistics))[0]


def scale_item(values: Floats, statistics: Statistics) -> Array:
    return np.asarray(scale_batch(values[None], np.array([len(values)]), statistics)[0])


class SeriesFraming(ClassifierFraming):
    def __init__(self, contract: SeriesContract) -> None:
        channels = len(contract.channels)
        shape: list[int | str] = ["reference_batch", "reference_steps", channels]
        reference = Port(np.float64, shape, default=np.zeros((0, 0, channels)))
        inputs = series_inputs(channels) | {"reference": reference}
        super().__init__(inputs, contract)
        self.statistics = statistics_operand(contract)
        self.outputs["levels"] = Port(np.float64, ["batch", channels])
        self.metadata["channels"] = json.dumps(contract.channels)

    def around(self, call: Call[T], network: Inner[T], inputs: Mapping[str, T]) -> dict[str, T]:
        values, lengths, reference = inputs["values"], inputs["lengths"], inputs["reference"]
        scaled, levels = call(SCALE_SERIES, values, lengths, reference, self.statistics)
        outputs = super().around(call, network, {"values": scaled, "lengths": lengths})
        return outputs | {"levels": levels}
