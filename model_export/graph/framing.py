"""The operators around a network, which take raw values in and give the user's units out.

This has the wiring that every model shares, and the framing of encoder models. The forecasters' is
in `forecaster.py` and `chronos.py`.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from seqserve.core.arrays import Array, Floats, Tensors
from seqserve.encoder.image import ImageContract
from seqserve.encoder.input import ANY_EXIT, NO_EXIT, EncoderContract
from seqserve.encoder.series import SeriesContract, Statistics
from seqserve.encoder.tokens import TextContract
from seqserve.runtime.plan import Rows

from .builder import Port, Shape, Value, operator
from .graph import Emit, Graph, mark_real

Named = dict[str, Any]  # values in a graph, or arrays: an `Operator` takes either
Inner = Callable[[Named], Named]  # the network: framed inputs to its outputs


def declare_series_inputs(channels: int | str) -> dict[str, Port]:
    """Declares values in the user's units, with NaN for missing ones and any right padding."""
    return {
        "values": Port(np.float64, ["batch", "steps", channels]),
        "lengths": Port(np.int32, ["batch"]),
    }


class Framing(ABC):
    """What a graph does before and after its network."""

    inputs: dict[str, Port]
    outputs: dict[str, Shape]
    metadata: dict[str, str]

    @abstractmethod
    def wrap_network(self, network: Inner, inputs: Named) -> Named:
        """Computes the whole model's outputs."""

    @abstractmethod
    def in_network_units(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """Puts the outputs on the network's own scale, where a large level cannot hide an error.

        The first one is what INT8 is judged by when there are no answers to score.
        """

    def emit(self, graph: Graph, network: Emit) -> None:
        """Declares the whole graph, given the network's `emit`."""
        inputs = {name: graph.input(name, *port) for name, port in self.inputs.items()}
        outputs = self.wrap_network(partial(network, graph), inputs)
        for name, shape in self.outputs.items():
            graph.output(name, outputs[name], shape)
        graph.metadata.update(self.metadata)

    def run(self, network: Inner, inputs: Tensors) -> Tensors:
        """Computes what the graph would, with any function of arrays as the network."""
        return self.wrap_network(network, self.with_defaults(inputs))

    def pin_choices(self, rows: Sequence[Rows]) -> Sequence[Rows]:
        """Gives rows to verify a graph on, which leave it no choice that rounding could tip."""
        return rows

    def with_defaults(self, inputs: Tensors) -> Tensors:
        """Adds the default of each optional input that is not given."""
        ports = self.inputs.items()
        return {name: port.default for name, port in ports if port.default is not None} | inputs


@operator("ProbabilitiesV1")
def compute_probabilities(logits: Value, temperature: Value) -> list[Value]:
    """Computes the softmax of logits / temperature, in float64."""
    return [(logits.cast() / temperature).op("Softmax")]


@operator("TargetValueV1")  # too little work for a native kernel
def unscale_target(logits: Value, terms: Value) -> list[Value]:
    """Computes a regressor's value in float64."""
    mean, std, low, high = terms.split(4, 0)
    return [(logits.cast() * std + mean).at_least(low).at_most(high)]


# These two only move numbers, so the sigmoid has the bits of the softmax kernel in any batch.
@operator("AgainstZeroV1")
def pair_with_zero(logits: Value) -> list[Value]:
    """Pairs each logit with 0, as [batch * labels, 2]. The softmax of a pair is the sigmoid."""
    return [logits.reshape(-1, 1).pad(0, 1)]


@operator("FirstSharesV1")
def take_first_shares(pairs: Value, logits: Value) -> list[Value]:
    return [pairs[:, :1].reshape(logits.shape())]


class ClassifierFraming(Framing):
    """Passes the inputs to the network as they are, and adds `probabilities` to its outputs.

    A regressor gets `value` in their place.
    """

    def __init__(self, inputs: dict[str, Port], contract: EncoderContract, *, embeds: bool = True):
        self.inputs, self.outputs, self.metadata, self.contract = inputs, {}, {}, contract
        if contract.labels:  # an embedder has none
            shape: Shape = ["batch", len(contract.labels)]
            self.outputs = {"value" if contract.target else "probabilities": shape, "logits": shape}
            self.metadata["labels"] = json.dumps(contract.labels)
        if contract.thresholds:
            self.metadata["thresholds"] = json.dumps(contract.thresholds)
        if embeds:
            self.outputs["embedding"] = ["batch", "width"]
        if contract.novelty:
            self.outputs["distance"] = ["batch", 1]

    def wrap_network(self, network: Inner, inputs: Named) -> Named:
        outputs, temperature = network(inputs), np.array(self.contract.temperature, np.float64)
        if (logits := outputs.get("logits")) is None:
            return outputs
        if target := self.contract.target:
            terms = np.array([target.mean, target.std, *target.bounds])
            return {"value": unscale_target(logits, terms)[0], **outputs}
        if self.contract.thresholds:  # each label has a probability of its own
            (pairs,) = compute_probabilities(*pair_with_zero(logits), temperature)
            return {"probabilities": take_first_shares(pairs, logits)[0], **outputs}
        return {"probabilities": compute_probabilities(logits, temperature)[0], **outputs}

    def in_network_units(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        names = ("logits", "probabilities", "embedding")
        found = {name: outputs[name] for name in names if name in outputs}
        if "distance" in outputs:  # it has no upper limit
            found["distance"] = np.log1p(outputs["distance"].astype(np.float64))
        if target := self.contract.target:
            found["value"] = (outputs["value"] - target.mean) / target.std
        return found


class TextFraming(ClassifierFraming):
    contract: TextContract

    def __init__(self, contract: TextContract) -> None:
        tokens = Port(np.int32, ["batch", "tokens"])
        inputs = {"ids": tokens, "lengths": Port(np.int32, ["batch"])}
        if contract.types:
            inputs["types"] = tokens
        super().__init__(inputs, contract)
        if contract.exits:
            self.inputs["depth"] = Port(np.int32, ["asked"], np.array([ANY_EXIT], np.int32))
            self.outputs["layers"] = ["batch", 1]

    def pin_choices(self, rows: Sequence[Rows]) -> Sequence[Rows]:
        """Sends each row to one of the exits in turn, and a copy of it through every layer."""
        set_depth, exits = self.contract.set_depth, self.contract.exits
        pairs = zip(rows, cycle(exits), strict=False)
        return [set_depth(row, each) for row, depth in pairs for each in (depth, NO_EXIT)] or rows


class TaggerFraming(TextFraming):
    """Gives the logits of each token. Words and entities take the text, so they are outside."""

    def __init__(self, contract: TextContract) -> None:
        super().__init__(contract)
        self.outputs = {"logits": ["batch", "tokens", len(contract.labels)]}

    def wrap_network(self, network: Inner, inputs: Named) -> Named:
        return network(inputs)


class ImageFraming(ClassifierFraming):
    def __init__(self, contract: ImageContract) -> None:
        pixels = Port(np.uint8, ["batch", contract.height, contract.width, 3])
        super().__init__({"pixels": pixels}, contract, embeds=False)


# Items between these multiples of the usual amplitude keep theirs. Others are drawn in on a log
# scale, so that a signal 1,000 times as loud or as faint still shows its shape and its size.
QUIET, LOUD, SLOPE = 0.5, 2, 0.25
SILENT, LOUDEST = 1e-7, 1e300  # below the first is only rounding noise
FARTHEST_LEVEL = 20  # in training standard deviations


def fill_gaps(values: Value, real: Value, fallback: Value) -> Value:
    """Draws straight lines over the gaps of [batch, steps, channels], and flat ones at its ends.

    A channel with no known value takes its `fallback`.
    """
    known = real & ~values.is_missing()
    steps = values.count(1)[:, None].expand(values.shape())
    seen = known.cast(np.int64).cumsum(1)  # known steps so far
    total = seen[:, -1:]
    # A stable sort that brings the known steps to the front.
    rank = known.where(seen - 1, total + steps - seen)
    known_steps = steps.op("ScatterElements", rank, steps, axis=1)
    before, after = (
        known_steps.take_along(place.at_most(total - 1).at_least(0), 1)
        for place in (seen - 1, seen)
    )
    low, high = values.take_along(before, 1), values.take_along(after, 1)
    line = (high - low) / (after - before).at_least(1).cast() * (steps - before).cast() + low
    return (total > 0).where(known.where(values, line), fallback)


def choose_gain(sizes: Value) -> Value:
    """Chooses the factor for items whose channels have `sizes` times the usual amplitude."""
    largest = sizes.max().at_least(SILENT)
    shares = sizes / largest  # so that no square overflows
    size = (largest * (shares * shares).mean().sqrt()).clip(SILENT, LOUDEST)
    loud = LOUD * (1 + SLOPE * (size / LOUD).log())
    quiet = QUIET / (1 - SLOPE * (size / QUIET).log())
    return (size > LOUD).where(loud, (size < QUIET).where(quiet, size)) / size


@operator("ScaleSeriesV1")
def scale_series(
    values: Value, lengths: Value, reference: Value | None, statistics: Value
) -> list[Value]:
    """Scales values to float32 with zeros as padding, and gives `levels` [batch, channels] too.

    An item's level is its mean in training z-scores, and its shape is scaled by the usual
    amplitude. Both are measured on `reference`, unless that is absent or has no rows.
    """
    mean, std, amplitude = statistics.split(3, 0)
    real = mark_real(values, lengths)[:, :, None]

    def average(x: Value) -> Value:
        return real.where(x, 0).sum(1) / lengths.at_least(1).cast()[:, None, None]

    measured = filled = fill_gaps(values, real, mean)
    if reference:
        given = partial(fill_gaps, reference, real, mean)
        measured = values.graph.choose(reference.size(0) > 0, given, lambda: filled)
    first = measured[:, :1]  # makes a flat channel's mean exact
    centres = first + average(measured - first)
    distances = measured - centres
    factors = choose_gain(average(distances * distances).sqrt() / amplitude) / amplitude
    levels = ((centres - mean) / std).clip(-FARTHEST_LEVEL, FARTHEST_LEVEL)
    scaled = real.where((filled - centres) * factors + levels, 0)
    return [scaled.cast(np.float32), levels.squeeze(1)]


def stack_statistics(statistics: Statistics) -> Floats:
    return np.array([statistics.mean, statistics.std, statistics.amplitude])


def scale_batch(values: Floats, lengths: Array, statistics: Statistics) -> Array:
    """Scales [batch, steps, channels] as a served graph does before its network."""
    operands = np.asarray(values, np.float64), np.asarray(lengths, np.int32)
    return scale_series.run(*operands, None, stack_statistics(statistics))[0]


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
        self.outputs["levels"] = ["batch", channels]
        self.metadata["channels"] = json.dumps(contract.channels)

    def wrap_network(self, network: Inner, inputs: Named) -> Named:
        values, lengths, reference = inputs["values"], inputs["lengths"], inputs["reference"]
        scaled, levels = scale_series(values, lengths, reference, self.statistics)
        outputs = super().wrap_network(network, {"values": scaled, "lengths": lengths})
        return outputs | {"levels": levels}
