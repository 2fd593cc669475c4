"""The operators around a network, which take raw values in and give the user's units out.

This has the wiring that every model shares, and the framing of encoder models. The forecasters' is
in `forecaster.py` and `chronos.py`.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any, TypeVar

import numpy as np

from seqserve.core.arrays import Array, Floats, Tensors
from seqserve.encoder.image import ImageContract
from seqserve.encoder.input import ANY_EXIT, NO_EXIT, EncoderContract
from seqserve.encoder.series import SeriesContract, Statistics
from seqserve.encoder.text import TextContract
from seqserve.runtime.plan import Rows

from .builder import ONE, ZERO, Builder, Operator, Port, Value
from .graph import Graph, emit_real_tokens

T = TypeVar("T")  # a value in a graph, or an array
Call = Callable[..., list[T]]  # `Graph.call` or `Operator.run`
Inner = Callable[[dict[str, T]], dict[str, T]]  # the network: framed inputs to its outputs


def declare_series_inputs(channels: int | str) -> dict[str, Port]:
    """Declares values in the user's units, with NaN for missing ones and any right padding."""
    return {
        "values": Port(np.float64, ["batch", "steps", channels]),
        "lengths": Port(np.int32, ["batch"]),
    }


class Framing(ABC):
    """What a graph does before and after its network."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]
    metadata: dict[str, str]

    @abstractmethod
    def wrap_network(
        self, call: Call[T], network: Inner[T], inputs: Mapping[str, T]
    ) -> dict[str, T]:
        """Computes the whole model's outputs. Constant operands of `call` are numpy arrays."""

    @abstractmethod
    def in_network_units(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """Puts the outputs on the network's own scale, where a large level cannot hide an error.

        The first one is what INT8 is judged by when there are no answers to score.
        """

    def emit(self, graph: Graph, network: Callable[[Graph], None]) -> None:
        """Declares the whole graph, given the network's `emit`."""
        inputs: dict[str, Any] = {
            name: graph.input(name, port.dtype, port.shape, port.default)
            for name, port in self.inputs.items()
        }
        outputs = self.wrap_network(graph.call, partial(graph.splice, network), inputs)
        for name, port in self.outputs.items():
            graph.output(name, outputs[name], port.shape, port.dtype)
        graph.metadata.update(self.metadata)

    def run(self, network: Inner[Array], inputs: Tensors) -> Tensors:
        """Computes what the graph would, with any function of arrays as the network."""
        return self.wrap_network(Operator.run, network, self.with_defaults(inputs))

    def pin_choices(self, rows: Sequence[Rows]) -> Sequence[Rows]:
        """Gives rows to verify a graph on, which leave it no choice that rounding could tip."""
        return rows

    def with_defaults(self, inputs: Tensors) -> Tensors:
        """Adds the default of each optional input that is not given."""
        ports = self.inputs.items()
        return {name: port.default for name, port in ports if port.default is not None} | inputs


def compute_probabilities(g: Builder, logits: Value, temperature: Value) -> list[Value]:
    """Computes the softmax of logits / temperature, in float64."""
    return [g.op("Softmax", g.op("Div", g.cast(logits, np.float64), temperature))]


def unscale_target(g: Builder, logits: Value, terms: Value) -> list[Value]:
    """Computes a regressor's value in float64. `terms` are its target's mean, std, low and high."""
    mean, std, low, high = g.node("Split", [terms], 4, num_outputs=4)
    value = g.op("Add", g.op("Mul", g.cast(logits, np.float64), std), mean)
    return [g.op("Min", g.op("Max", value, low), high)]


def pair_with_zero(g: Builder, logits: Value) -> list[Value]:
    """Pairs each logit with 0, as [batch * labels, 2]. The softmax of a pair is the sigmoid."""
    return [g.op("Pad", g.op("Reshape", logits, [-1, 1]), [0, 0, 0, 1])]


def take_first_shares(g: Builder, pairs: Value, logits: Value) -> list[Value]:
    return [g.op("Reshape", g.op("Slice", pairs, [0], [1], [1]), g.op("Shape", logits))]


# These two only move numbers, so the sigmoid has the bits of the softmax kernel in any batch.
AGAINST_ZERO = Operator("AgainstZeroV1", pair_with_zero)
FIRST_SHARES = Operator("FirstSharesV1", take_first_shares)
PROBABILITIES = Operator("ProbabilitiesV1", compute_probabilities)
TARGET_VALUE = Operator("TargetValueV1", unscale_target)  # too little work for a native kernel


class ClassifierFraming(Framing):
    """Passes the inputs to the network as they are, and adds `probabilities` to its outputs.

    A regressor gets `value` in their place.
    """

    def __init__(self, inputs: dict[str, Port], contract: EncoderContract, *, embeds: bool = True):
        self.inputs, self.metadata = inputs, {"labels": json.dumps(contract.labels)}
        self.answer, self.operator = "probabilities", PROBABILITIES
        self.operand = np.array(contract.temperature, np.float64)
        self.multi_label = bool(contract.thresholds)
        if self.multi_label:
            self.metadata["thresholds"] = json.dumps(contract.thresholds)
        if target := contract.target:
            self.answer, self.operator = "value", TARGET_VALUE
            self.operand = np.array([target.mean, target.std, *target.bounds])
        shape: list[int | str] = ["batch", len(contract.labels)]
        self.outputs = {self.answer: Port(np.float64, shape), "logits": Port(np.float32, shape)}
        if not contract.labels:  # an embedder
            self.outputs, self.metadata = {}, {}
        if embeds:
            self.outputs["embedding"] = Port(np.float32, ["batch", "width"])
        if contract.novelty:
            self.outputs["distance"] = Port(np.float32, ["batch", 1])

    def wrap_network(
        self, call: Call[T], network: Inner[T], inputs: Mapping[str, T]
    ) -> dict[str, T]:
        outputs = network(dict(inputs))
        if (logits := outputs.get("logits")) is None:
            return outputs
        if self.multi_label:
            (pairs,) = call(PROBABILITIES, *call(AGAINST_ZERO, logits), self.operand)
            (answer,) = call(FIRST_SHARES, pairs, logits)
        else:
            (answer,) = call(self.operator, logits, self.operand)
        return {self.answer: answer, **outputs}

    def in_network_units(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        names = ("logits", "probabilities", "embedding")
        found = {name: outputs[name] for name in names if name in outputs}
        if "distance" in outputs:  # it has no upper limit
            found["distance"] = np.log1p(outputs["distance"].astype(np.float64))
        if "value" in outputs:
            found["value"] = (outputs["value"] - self.operand[0]) / self.operand[1]
        return found


class TextFraming(ClassifierFraming):
    def __init__(self, contract: TextContract) -> None:
        tokens = Port(np.int32, ["batch", "tokens"])
        inputs = {"ids": tokens, "lengths": Port(np.int32, ["batch"])}
        if contract.types:
            inputs["types"] = tokens
        super().__init__(inputs, contract)
        self.contract = contract
        if contract.exits:
            self.inputs["depth"] = Port(np.int32, ["asked"], np.array([ANY_EXIT], np.int32))
            self.outputs["layers"] = Port(np.int32, ["batch", 1])

    def pin_choices(self, rows: Sequence[Rows]) -> Sequence[Rows]:
        """Sends each row to one of the exits in turn, and a copy of it through every layer."""
        set_depth, exits = self.contract.set_depth, self.contract.exits
        pairs = zip(rows, cycle(exits), strict=False)
        return [set_depth(row, each) for row, depth in pairs for each in (depth, NO_EXIT)] or rows


class TaggerFraming(TextFraming):
    """Gives the logits of each token. Words and entities take the text, so they are outside."""

    def __init__(self, contract: TextContract) -> None:
        super().__init__(contract)
        self.outputs = {"logits": Port(np.float32, ["batch", "tokens", len(contract.labels)])}

    def wrap_network(
        self, call: Call[T], network: Inner[T], inputs: Mapping[str, T]
    ) -> dict[str, T]:
        return network(dict(inputs))


class ImageFraming(ClassifierFraming):
    def __init__(self, contract: ImageContract) -> None:
        pixels = Port(np.uint8, ["batch", contract.height, contract.width, 3])
        super().__init__({"pixels": pixels}, contract, embeds=False)


# Items between these multiples of the usual amplitude keep theirs. Others are drawn in on a log
# scale, so that a signal 1,000 times as loud or as faint still shows its shape and its size.
QUIET, LOUD, SLOPE = np.float64(0.5), np.float64(2), np.float64(0.25)
SILENT, LOUDEST = np.float64(1e-7), np.float64(1e300)  # below the first is only rounding noise
FARTHEST_LEVEL = np.float64(20)  # in training standard deviations


def fill_gaps(g: Builder, values: Value, real: Value, fallback: Value) -> Value:
    """Draws straight lines over the gaps of [batch, steps, channels], and flat ones at its ends.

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


def choose_gain(g: Builder, sizes: Value) -> Value:
    """Chooses the factor for items whose channels have `sizes` times the usual amplitude."""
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
    """Scales values to float32 with zeros as padding, and gives `levels` [batch, channels] too.

    An item's level is its mean in training z-scores, and its shape is scaled by the usual
    amplitude. Both are measured on `reference`, unless that is absent or has no rows. `statistics`
    is [3, channels]: the mean, the standard deviation and the amplitude.
    """
    op = g.op
    mean, std, amplitude = g.node("Split", [statistics], 3, num_outputs=3)
    real = op("Unsqueeze", emit_real_tokens(g, values, lengths), [2])
    counts = op("Unsqueeze", g.cast(op("Max", lengths, np.int32(1)), np.float64), [1, 2])

    def average(x: Value) -> Value:
        return op("Div", op("ReduceSum", op("Where", real, x, ZERO), [1]), counts)

    measured = filled = fill_gaps(g, values, real, mean)
    if reference:
        given, absent = g.make_inner(), g.make_inner()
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
    factors = op("Div", choose_gain(g, op("Div", deviations, amplitude)), amplitude)
    levels = op("Clip", op("Div", op("Sub", centres, mean), std), -FARTHEST_LEVEL, FARTHEST_LEVEL)
    scaled = op("Add", op("Mul", op("Sub", filled, centres), factors), levels)
    return [g.cast(op("Where", real, scaled, ZERO), np.float32), op("Squeeze", levels, [1])]


SCALE_SERIES = Operator("ScaleSeriesV1", scale_series)


def stack_statistics(statistics: Statistics) -> Floats:
    return np.array([statistics.mean, statistics.std, statistics.amplitude])


def scale_batch(values: Floats, lengths: Array, statistics: Statistics) -> Array:
    """Scales [batch, steps, channels] as a served graph does before its network."""
    operands = np.asarray(values, np.float64), np.asarray(lengths, np.int32)
    return SCALE_SERIES.run(*operands, None, stack_statistics(statistics))[0]


def scale_item(values: Floats, statistics: Statistics) -> Array:
    return np.asarray(scale_batch(values[None], np.array([len(values)]), statistics)[0])


class SeriesFraming(ClassifierFraming):
    def __init__(self, contract: SeriesContract) -> None:
        channels = len(contract.channels)
        shape: list[int | str] = ["reference_batch", "reference_steps", channels]
        reference = Port(np.float64, shape, default=np.zeros((0, 0, channels)))
        inputs = declare_series_inputs(channels) | {"reference": reference}
        super().__init__(inputs, contract)
        self.statistics = stack_statistics(contract)
        self.outputs["levels"] = Port(np.float64, ["batch", channels])
        self.metadata["channels"] = json.dumps(contract.channels)

    def wrap_network(
        self, call: Call[T], network: Inner[T], inputs: Mapping[str, T]
    ) -> dict[str, T]:
        values, lengths, reference = inputs["values"], inputs["lengths"], inputs["reference"]
        scaled, levels = call(SCALE_SERIES, values, lengths, reference, self.statistics)
        outputs = super().wrap_network(call, network, {"values": scaled, "lengths": lengths})
        return outputs | {"levels": levels}


def append_differences(g: Builder, x: Value, gain: Value) -> list[Value]:
    """Appends each channel's change, times its `gain`, to x [batch, steps, channels]."""
    first, earlier = (g.op("Slice", x, [0], [end], [1]) for end in (1, -1))
    before = g.op("Concat", first, earlier, axis=1)
    change = g.op("Mul", g.op("Sub", x, before), gain)
    return [g.op("Concat", x, change, axis=2)]


def add_stretched_positions(g: Builder, x: Value, lengths: Value, table: Value) -> list[Value]:
    """Adds `table` [rows, width] to x, interpolated so that its ends meet each item's ends."""
    op = g.op
    last = op("Sub", g.cast(g.size(table, 0), np.float32), 1.0)
    ends = op("Max", op("Sub", g.cast(lengths, np.float32), 1.0), 1.0)
    tokens = op("Mul", g.cast(g.count(x, 1), np.float32), last)
    place = op("Min", op("Div", tokens, op("Unsqueeze", ends, [1])), last)
    below = op("Min", op("Floor", place), op("Sub", last, 1.0))
    rows, share = g.cast(below, np.int64), op("Unsqueeze", op("Sub", place, below), [2])
    low, high = op("Gather", table, rows), op("Gather", table, op("Add", rows, 1))
    return [op("Add", x, op("Add", low, op("Mul", op("Sub", high, low), share)))]


DIFFERENCES = Operator("DifferencesV1", append_differences)
STRETCHED_POSITIONS = Operator("StretchedPositionsV1", add_stretched_positions)
