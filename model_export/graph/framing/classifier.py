"""What follows the logits of a classifier or a regressor, and the inputs for texts and images."""

import json
from collections.abc import Mapping

import numpy as np

from seqserve.core.arrays import Tensors
from seqserve.encoder.contract import EncoderContract
from seqserve.encoder.image import ImageContract
from seqserve.encoder.text import TextContract

from ..builder import Builder, Value
from ..operator import Operator
from .base import Call, Framing, Inner, Port, T


def probabilities(g: Builder, logits: Value, temperature: Value) -> list[Value]:
    """The softmax of logits / temperature, in float64."""
    return [g.op("Softmax", g.op("Div", g.cast(logits, np.float64), temperature))]


def target_value(g: Builder, logits: Value, terms: Value) -> list[Value]:
    """A regressor's value, in float64. `terms` are its target's mean, std, low and high."""
    mean, std, low, high = g.node("Split", [terms], 4, num_outputs=4)
    value = g.op("Add", g.op("Mul", g.cast(logits, np.float64), std), mean)
    return [g.op("Min", g.op("Max", value, low), high)]


def against_zero(g: Builder, logits: Value) -> list[Value]:
    """[batch, labels] -> [batch * labels, 2]. The softmax of a logit and a zero is its sigmoid."""
    return [g.op("Pad", g.op("Reshape", logits, [-1, 1]), [0, 0, 0, 1])]


def first_shares(g: Builder, pairs: Value, logits: Value) -> list[Value]:
    return [g.op("Reshape", g.op("Slice", pairs, [0], [1], [1]), g.op("Shape", logits))]


# These two only move numbers, so the sigmoid has the bits of the softmax kernel in any batch.
AGAINST_ZERO = Operator("AgainstZeroV1", against_zero)
FIRST_SHARES = Operator("FirstSharesV1", first_shares)
PROBABILITIES = Operator("ProbabilitiesV1", probabilities)
TARGET_VALUE = Operator("TargetValueV1", target_value)  # too little work for a native kernel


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

    def around(self, call: Call[T], network: Inner[T], inputs: Mapping[str, T]) -> dict[str, T]:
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


class ImageFraming(ClassifierFraming):
    def __init__(self, contract: ImageContract) -> None:
        pixels = Port(np.uint8, ["batch", contract.height, contract.width, 3])
        super().__init__({"pixels": pixels}, contract, embeds=False)
