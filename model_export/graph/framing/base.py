"""The wiring of a network between its framing operators, for a graph and for arrays alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np

from seqserve.core.arrays import Array, Tensors

from ..graph import Graph
from ..operator import Operator
from ..operator import Port as Port

T = TypeVar("T")  # a value in a graph, or an array
Call = Callable[..., list[T]]  # `Graph.call` or `Operator.run`
Inner = Callable[[dict[str, T]], dict[str, T]]  # the network: framed inputs to its outputs


def series_inputs(channels: int | str) -> dict[str, Port]:
    """Values in the user's units, with NaN for missing ones, padded on the right with anything."""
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
    def around(self, call: Call[T], network: Inner[T], inputs: Mapping[str, T]) -> dict[str, T]:
        """The whole model's outputs. Constant operands of `call` are numpy arrays."""

    @abstractmethod
    def in_network_units(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """The outputs on the network's own scale, where a large level cannot hide an error.

        The first one is what INT8 is judged by when there are no answers to score.
        """

    def emit(self, graph: Graph, network: Callable[[Graph], None]) -> None:
        """Declares the whole graph, given the network's `emit`."""
        inputs: dict[str, Any] = {
            name: graph.input(name, port.dtype, port.shape, port.default)
            for name, port in self.inputs.items()
        }
        outputs = self.around(graph.call, partial(graph.splice, network), inputs)
        for name, port in self.outputs.items():
            graph.output(name, outputs[name], port.shape, port.dtype)
        graph.metadata.update(self.metadata)

    def run(self, network: Inner[Array], inputs: Tensors) -> Tensors:
        """What the graph computes, with any function of arrays as the network."""
        return self.around(Operator.run, network, self.with_defaults(inputs))

    def with_defaults(self, inputs: Tensors) -> Tensors:
        ports = self.inputs.items()
        return {name: port.default for name, port in ports if port.default is not None} | inputs
