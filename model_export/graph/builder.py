"""A small writer of ONNX nodes, for whole graphs and for function bodies."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper
from torch import Tensor

from seqserve.data.arrays import Array

OPSET = 21
IR_VERSION = 10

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
        self._names = 0

    def fresh(self, hint: str) -> Value:
        self._names += 1
        return f"{hint}_{self._names}"

    def constant(self, data: Tensor | Array | np.generic | float | Sequence[int]) -> Value:
        name = self.fresh("constant")
        self.constants[name] = as_array(data)
        return name

    def node(
        self, kind: str, operands: Sequence[Operand], outputs: int = 1, **attributes: Any
    ) -> list[Value]:
        """Adds one node. Operands that are not values become constants; None omits an input."""
        inputs = [
            "" if each is None else each if isinstance(each, str) else self.constant(each)
            for each in operands
        ]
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
