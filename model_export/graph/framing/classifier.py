"""The softmax after every classifier, and the inputs of those for texts and images."""

import json
from collections.abc import Mapping, Sequence

import numpy as np

from seqserve.data.arrays import Tensors
from seqserve.routes.classify.image.task import ImageContract
from seqserve.routes.classify.text.task import TextContract

from ..builder import Builder, Value
from ..operator import Operator
from .base import Call, Framing, Inner, Port, T


def probabilities(g: Builder, logits: Value, temperature: Value) -> list[Value]:
    """The softmax of logits / temperature, in float64."""
    return [g.op("Softmax", g.op("Div", g.cast(logits, np.float64), temperature))]


PROBABILITIES = Operator("ProbabilitiesV1", probabilities)


class ClassifierFraming(Framing):
    """Passes the inputs to the network as they are, and adds `probabilities` to its `logits`."""

    def __init__(
        self, inputs: dict[str, Port], labels: Sequence[str], temperature: float = 1.0
    ) -> None:
        self.inputs, self.temperature = inputs, np.array(temperature, np.float64)
        self.outputs = {
            "probabilities": Port(np.float64, ["batch", len(labels)]),
            "logits": Port(np.float32, ["batch", len(labels)]),
        }
        self.metadata = {"labels": json.dumps(labels)}

    def around(self, call: Call[T], network: Inner[T], inputs: Mapping[str, T]) -> dict[str, T]:
        logits = network(dict(inputs))["logits"]
        (shares,) = call(PROBABILITIES, logits, self.temperature)
        return {"probabilities": shares, "logits": logits}

    def in_network_units(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return {"logits": outputs["logits"], "probabilities": outputs["probabilities"]}


class TextFraming(ClassifierFraming):
    def __init__(self, contract: TextContract) -> None:
        tokens = Port(np.int32, ["batch", "tokens"])
        inputs = {"ids": tokens, "lengths": Port(np.int32, ["batch"])}
        if contract.types:
            inputs["types"] = tokens
        super().__init__(inputs, contract.labels, contract.temperature)


class ImageFraming(ClassifierFraming):
    def __init__(self, contract: ImageContract) -> None:
        pixels = Port(np.uint8, ["batch", contract.height, contract.width, 3])
        super().__init__({"pixels": pixels}, contract.labels)
