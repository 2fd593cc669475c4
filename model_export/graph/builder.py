"""A small writer of ONNX nodes, for whole graphs and for function bodies."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper
from torch import Tensor

from seqserve.core.arrays import Array

OPSET = 21
IR_VERSION = 10
DOMAIN = "seqserve"

Value = str  # the name of a tensor in the graph
Operand = Value | Tensor | Array | np.generic | float | Sequence[int] | None


def element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def as_array(data: Tensor | Array | np.generic | float | Sequence[int]) -> Array:
    """Python floats become float32, and Python integers int64."""
    if isinstance(data, Tensor):
        return data.detach().cpu().numpy()
    return np.asarray(data, np.float32 if type(data) is float else None)


class Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[Value, Array] = {}
        self._numbers = itertools.count(1)

    def fresh(self, hint: str) -> Value:
        return f"{hint}_{next(self._numbers)}"

    def constant(self, data: Tensor | Array | np.generic | float | Sequence[int]) -> Value:
        name = self.fresh("constant")
        self.constants[name] = as_array(data)
        return name

    def value(self, operand: Operand) -> Value | None:
        """A value or None as it is, and anything else as a constant."""
        return operand if operand is None or isinstance(operand, str) else self.constant(operand)

    def node(
        self, kind: str, operands: Sequence[Operand], outputs: int = 1, **attributes: Any
    ) -> list[Value]:
        """Adds one node. Operands that are not values become constants; None omits an input."""
        inputs = [self.value(each) or "" for each in operands]
        names = [self.fresh(kind) for _ in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, names[0], **attributes))
        return names

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> Value:
        return self.node(kind, operands, 1, **attributes)[0]

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        return self.op("Cast", x, to=element_type(dtype))

    def size(self, x: Value, axis: int) -> Value:
        """int64 [1]: the length of one axis (counted from the front)."""
        return self.op("Shape", x, start=axis, end=axis + 1)

    def count(self, x: Value, axis: int) -> Value:
        """int64 [n]: 0, 1, ... along one axis."""
        return self.op("Range", 0, self.op("Squeeze", self.size(x, axis)), 1)

    def nested(self) -> "Builder":
        """A builder for the body of an If, Loop or Scan, which can read this one's values."""
        inner = Builder()
        inner._numbers = self._numbers
        return inner

    def as_subgraph(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> onnx.GraphProto:
        """The nodes as a graph attribute. Its types are inferred from the node that holds it."""
        results = [self.op("Identity", each) for each in outputs]
        return helper.make_graph(
            self._closed_nodes(),
            self.fresh("subgraph"),
            [onnx.ValueInfoProto(name=name) for name in inputs],
            [onnx.ValueInfoProto(name=name) for name in results],
        )

    def as_function(
        self, name: str, inputs: Sequence[Value], outputs: Sequence[Value], attributes: list[str]
    ) -> onnx.FunctionProto:
        """The nodes as the body of one of our operators."""
        opsets = [helper.make_opsetid("", OPSET)]
        nodes = self._closed_nodes()
        return helper.make_function(DOMAIN, name, inputs, outputs, nodes, opsets, attributes)

    def _closed_nodes(self) -> list[onnx.NodeProto]:
        """The nodes, after a Constant node for each constant."""
        constants = [
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
            for name, array in self.constants.items()
        ]
        return constants + self.nodes
