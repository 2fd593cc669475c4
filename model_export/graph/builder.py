"""Writes ONNX nodes: by name, as array expressions, and as the bodies of our operators."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper
from torch import Tensor

from seqserve.core.arrays import Array
from seqserve.runtime.session import (  # type: ignore[attr-defined]
    kernel_library,
    onnxruntime,
    session_options,
)

OPSET = 21
IR_VERSION = 10
DOMAIN = "seqserve"
ZERO, ONE = np.float64(0), np.float64(1)  # a plain float would become a float32 constant

Value = str  # the name of a tensor in the graph
Operand = Value | Tensor | Array | np.generic | float | Sequence[int] | None


def element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def as_array(data: Tensor | Array | np.generic | float | Sequence[int]) -> Array:
    """Converts to an array: a Python float to float32, and an integer to int64."""
    if isinstance(data, Tensor):
        return data.detach().cpu().numpy()
    return np.asarray(data, np.float32 if type(data) is float else None)


class Builder:
    """Collects nodes and constants, for a whole graph or for the body of a function."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[Value, Array] = {}
        self._numbers = itertools.count(1)

    def make_name(self, hint: str) -> Value:
        return f"{hint}_{next(self._numbers)}"

    def constant(self, data: Tensor | Array | np.generic | float | Sequence[int]) -> Value:
        name = self.make_name("constant")
        self.constants[name] = as_array(data)
        return name

    def value(self, operand: Operand) -> Value | None:
        """Turns an operand into a constant, unless it is a value already or None."""
        return operand if operand is None or isinstance(operand, str) else self.constant(operand)

    def node(
        self, kind: str, operands: Sequence[Operand], outputs: int = 1, **attributes: Any
    ) -> list[Value]:
        """Adds one node. Operands that are not values become constants; None omits an input."""
        inputs = [self.value(each) or "" for each in operands]
        names = [self.make_name(kind) for _ in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, names[0], **attributes))
        return names

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> Value:
        return self.node(kind, operands, 1, **attributes)[0]

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        return self.op("Cast", x, to=element_type(dtype))

    def size(self, x: Value, axis: int) -> Value:
        """Gives the length of one axis, counted from the front, as int64 [1]."""
        return self.op("Shape", x, start=axis, end=axis + 1)

    def count(self, x: Value, axis: int) -> Value:
        """Numbers the places along one axis from 0, as int64 [n]."""
        return self.op("Range", 0, self.op("Squeeze", self.size(x, axis)), 1)

    def make_inner(self) -> "Builder":
        """Makes a builder for the body of an If, Loop or Scan, which can read this one's values."""
        inner = Builder()
        inner._numbers = self._numbers
        return inner

    def as_subgraph(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> onnx.GraphProto:
        """Wraps the nodes as a graph attribute, whose types follow from the node that holds it."""
        results = [self.op("Identity", each) for each in outputs]
        return helper.make_graph(
            self._list_nodes(),
            self.make_name("subgraph"),
            [onnx.ValueInfoProto(name=name) for name in inputs],
            [onnx.ValueInfoProto(name=name) for name in results],
        )

    def as_function(
        self, name: str, inputs: Sequence[Value], outputs: Sequence[Value], attributes: list[str]
    ) -> onnx.FunctionProto:
        """Wraps the nodes as the body of one of our operators."""
        opsets = [helper.make_opsetid("", OPSET)]
        nodes = self._list_nodes()
        return helper.make_function(DOMAIN, name, inputs, outputs, nodes, opsets, attributes)

    def _list_nodes(self) -> list[onnx.NodeProto]:
        """Lists the nodes, after a Constant node for each constant."""
        constants = [
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
            for name, array in self.constants.items()
        ]
        return constants + self.nodes


Term: TypeAlias = "Expr | Array | float"  # a number or an array becomes a float64 constant


def make_binary(kind: str, *, reflected: bool = False) -> Callable[["Expr", Term], "Expr"]:
    def apply(self: "Expr", other: Term) -> "Expr":
        return self.wrap_term(other).op(kind, self) if reflected else self.op(kind, other)

    return apply


@dataclass(frozen=True)
class Expr:
    """A float64 tensor, or a boolean one from a comparison. Whole numbers are float64 too.

    Reductions keep their axis, which is the last one by default.
    """

    graph: Builder
    value: Value

    __array_ufunc__ = None  # so that `array * expr` comes here
    __add__, __radd__ = make_binary("Add"), make_binary("Add", reflected=True)
    __sub__, __rsub__ = make_binary("Sub"), make_binary("Sub", reflected=True)
    __mul__, __rmul__ = make_binary("Mul"), make_binary("Mul", reflected=True)
    __truediv__, __rtruediv__ = make_binary("Div"), make_binary("Div", reflected=True)
    __rpow__, __matmul__ = make_binary("Pow", reflected=True), make_binary("MatMul")
    __lt__, __le__ = make_binary("Less"), make_binary("LessOrEqual")
    __gt__, __ge__ = make_binary("Greater"), make_binary("GreaterOrEqual")
    __and__, __or__, equals = make_binary("And"), make_binary("Or"), make_binary("Equal")
    at_least, at_most = make_binary("Max"), make_binary("Min")

    def wrap_term(self, term: Term) -> "Expr":
        if isinstance(term, Expr):
            return term
        return Expr(self.graph, self.graph.constant(np.asarray(term, np.float64)))

    def op(self, kind: str, *others: "Term | list[int]", **attributes: Any) -> "Expr":
        """Adds a node with this as its first input. A list becomes an int64 constant."""
        operands = [
            each if isinstance(each, list) else self.wrap_term(each).value for each in others
        ]
        return Expr(self.graph, self.graph.op(kind, self.value, *operands, **attributes))

    def __mod__(self, other: Term) -> "Expr":
        """Gives the remainder with the sign of this operand, as C does."""
        return self.op("Mod", other, fmod=1)

    def __floordiv__(self, other: Term) -> "Expr":
        """Divides and rounds down. Neither number may be negative."""
        return (self - self % other) / other

    def __abs__(self) -> "Expr":
        return self.op("Abs")

    def sqrt(self) -> "Expr":
        return self.op("Sqrt")

    def log(self) -> "Expr":
        return self.op("Log")

    def clip_size(self, limit: float) -> "Expr":
        return self.at_least(-limit).at_most(limit)

    def cast(self, dtype: DTypeLike = np.float64) -> "Expr":
        return Expr(self.graph, self.graph.cast(self.value, dtype))

    def round_to_float32(self) -> "Expr":
        """Rounds to the nearest float32, and stays float64."""
        return self.cast(np.float32).cast()

    def where(self, chosen: Term, otherwise: Term) -> "Expr":
        return self.op("Where", chosen, otherwise)

    def is_missing(self) -> "Expr":
        return self.op("IsNaN")

    def mark_seen(self) -> "Expr":
        """Gives 1 where there is a value, and 0 for NaN."""
        return self.is_missing().where(0, 1)

    def fill_missing(self, otherwise: Term = 0) -> "Expr":
        return self.is_missing().where(otherwise, self)

    def sum(self, axis: int = -1) -> "Expr":
        return self.op("ReduceSum", [axis])

    def min(self) -> "Expr":
        return self.op("ReduceMin", [-1])

    def max(self) -> "Expr":
        return self.op("ReduceMax", [-1])

    def mean_seen(self) -> "Expr":
        """Averages the values that are not NaN. With none, it gives 0."""
        return self.fill_missing().sum() / self.mark_seen().sum().at_least(1)

    def slice(self, start: int, stop: int, axis: int = -1) -> "Expr":
        return self.op("Slice", [start], [stop], [axis])

    def unsqueeze(self, *axes: int) -> "Expr":
        return self.op("Unsqueeze", list(axes))

    def transpose(self, *order: int) -> "Expr":
        return self.op("Transpose", perm=list(order))

    def broadcast(self, other: "Expr", kept: int = 1) -> "Expr":
        """Repeats this over the axes of `other`, except its last `kept`."""
        graph = self.graph
        shape = graph.op("Concat", graph.op("Shape", other.value, end=-kept), [1] * kept, axis=0)
        return self.op("Expand", Expr(graph, shape))

    def at(self, places: Term) -> "Expr":
        """Takes the values at `places` along the last axis, and NaN where a place is negative."""
        padded = concat([self.wrap_term(np.full(1, np.nan)).broadcast(self), self])
        indices = (self.wrap_term(places) + 1).at_least(0).cast(np.int64).broadcast(self)
        return padded.op("GatherElements", indices, axis=-1)

    def scatter(self, places: "Expr", size: int, reduction: str = "add") -> "Expr":
        """Combines the values that share a place, into a last axis of `size` that starts at 0."""
        zeros = self.wrap_term(np.zeros(size)).broadcast(self)
        indices = places.cast(np.int64).broadcast(self)
        return zeros.op("ScatterElements", indices, self, axis=-1, reduction=reduction)


def concat(parts: Sequence[Expr], axis: int = -1) -> Expr:
    return parts[0].op("Concat", *parts[1:], axis=axis)


ArrayType = tuple[int, int] | None  # the element type and the rank; None for an omitted input


@dataclass(frozen=True)
class Port:
    """An input or an output of a graph. An input with a default is optional."""

    dtype: DTypeLike
    shape: Sequence[int | str]
    default: Array | None = None


@dataclass(frozen=True)
class Operator:
    """One of our operators: the name of its native kernel, and its standard body.

    `body(builder, *inputs, **attributes)` returns the outputs, made of standard nodes.

    Its positional parameters are the kernel's inputs in order, and None is an omitted one. Its
    keyword-only parameters are the node's attributes.
    """

    name: str
    body: Callable[..., Sequence[str]]

    @cached_property
    def inputs(self) -> list[str]:
        return inspect.getfullargspec(self.body).args[1:]

    def function(self, given: Sequence[bool], attributes: Mapping[str, Any]) -> onnx.FunctionProto:
        """Builds the body for one choice of attributes and of inputs that are given."""
        builder = Builder()
        inputs = [name if there else None for name, there in zip(self.inputs, given, strict=True)]
        results = self.body(builder, *inputs, **attributes)
        outputs = [builder.op("Identity", each) for each in results]  # a result may be an input
        return builder.as_function(self.name, self.inputs, outputs, sorted(attributes))

    def run(self, *arrays: Array | None, native: bool = True, **attributes: Any) -> list[Array]:
        """Runs the operator on arrays, with the bits that a served graph computes."""
        types = tuple(None if a is None else (element_type(a.dtype), a.ndim) for a in arrays)
        session = _open_session(self, types, tuple(attributes.items()), native)
        named = zip(self.inputs, arrays, strict=True)
        feed = {name: np.asarray(array, order="C") for name, array in named if array is not None}
        return list(session.run(None, feed))


@cache
def _open_session(
    operator: Operator,
    types: tuple[ArrayType, ...],
    settings: tuple[tuple[str, Any], ...],
    native: bool,
) -> onnxruntime.InferenceSession:
    """Opens a graph that has only this operator's node."""
    attributes = dict(settings)
    function = operator.function([each is not None for each in types], attributes)
    named = list(zip(operator.inputs, types, strict=True))
    inputs = [helper.make_tensor_value_info(n, t[0], [None] * t[1]) for n, t in named if t]
    outputs = [onnx.ValueInfoProto(name=f"output_{i}") for i in range(len(function.output))]
    node = helper.make_node(
        operator.name,
        [name if given else "" for name, given in named],
        [each.name for each in outputs],
        domain=DOMAIN,
        **attributes,
    )
    model = helper.make_model(
        helper.make_graph([node], operator.name, inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, 1)],
        functions=[function],
        ir_version=IR_VERSION,
    )
    options = session_options(threads=1)
    if native and (library := kernel_library()):
        options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
