"""Writes ONNX nodes as array expressions, for whole graphs and for the bodies of our operators."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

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
END = np.iinfo(np.int64).max  # of a slice with no stop

Operand: TypeAlias = "Value | Tensor | Array | np.generic | float | Sequence[int]"
Size: TypeAlias = "Value | int"  # a value is int64 [1], or [n] for several sizes
Shape = Sequence[int | str | None]


def element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def as_array(data: Operand) -> Array:
    return data.detach().cpu().numpy() if isinstance(data, Tensor) else np.asarray(data)


def make_binary(
    kind: str, dtype: DTypeLike | None = None, *, reflected: bool = False
) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        first, second = (self.like(other), self) if reflected else (self, self.like(other))
        return first.op(kind, second, dtype=dtype)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. Arithmetic and indexing read as in NumPy, and add nodes to the graph.

    A number or an array beside a value takes that value's type. Reductions keep their axis, which
    is the last one by default. A value is always true, so `if lengths:` asks whether there are any.
    """

    graph: "Builder"
    name: str
    dtype: np.dtype[Any]

    __array_ufunc__ = __iter__ = None  # so that `array * value` comes here, and no loop is endless
    __add__, __radd__ = make_binary("Add"), make_binary("Add", reflected=True)
    __sub__, __rsub__ = make_binary("Sub"), make_binary("Sub", reflected=True)
    __mul__, __rmul__ = make_binary("Mul"), make_binary("Mul", reflected=True)
    __truediv__, __rtruediv__ = make_binary("Div"), make_binary("Div", reflected=True)
    __pow__, __rpow__ = make_binary("Pow"), make_binary("Pow", reflected=True)
    __lt__, __le__ = make_binary("Less", bool), make_binary("LessOrEqual", bool)
    __gt__, __ge__ = make_binary("Greater", bool), make_binary("GreaterOrEqual", bool)
    __and__, __or__, __matmul__ = make_binary("And"), make_binary("Or"), make_binary("MatMul")
    equals, at_least, at_most = make_binary("Equal", bool), make_binary("Max"), make_binary("Min")

    def op(self, kind: str, *others: "Operand | None", **attributes: Any) -> "Value":
        """Adds any ONNX node, with this as its first input."""
        return self.graph.op(kind, self, *others, **attributes)

    def like(self, other: Operand) -> "Value":
        """Makes a constant of this value's type. Another value stays as it is."""
        return self.graph.value(other, self.dtype)

    def __mod__(self, other: Operand) -> "Value":
        """Gives the remainder. For floats it has the sign of this operand, as in C."""
        return self.op("Mod", self.like(other), fmod=1 if self.dtype.kind == "f" else None)

    def __floordiv__(self, other: Operand) -> "Value":
        """Divides and rounds down. Neither number may be negative."""
        return (self - self % other if self.dtype.kind == "f" else self) / other

    def __neg__(self) -> "Value":
        return self.op("Neg")

    def __invert__(self) -> "Value":
        return self.op("Not")

    def __abs__(self) -> "Value":
        return self.op("Abs")

    def __getitem__(self, index: Any) -> "Value":
        """Takes `None`, slices with no step, `...`, and at most one integer or array of them."""
        items = index if isinstance(index, tuple) else (index,)
        dots = next((place for place, each in enumerate(items) if each is ...), len(items))
        by_axis = {place - len(items) * (place > dots): each for place, each in enumerate(items)}
        new = [axis for axis, each in by_axis.items() if each is None]
        x = self.op("Unsqueeze", new) if new else self
        for axis, each in by_axis.items():
            if isinstance(each, slice) and each != slice(None):
                ends = each.start or 0, END if each.stop is None else each.stop
                x = x.op("Slice", *map(self.graph.join_sizes, ends), [axis])
        for axis, each in by_axis.items():
            if not (each is None or each is ... or isinstance(each, slice)):
                x = x.op("Gather", each, axis=axis)
        return x

    def sqrt(self) -> "Value":
        return self.op("Sqrt")

    def log(self) -> "Value":
        return self.op("Log")

    def exp(self) -> "Value":
        return self.op("Exp")

    def clip(self, low: Operand, high: Operand) -> "Value":
        return self.op("Clip", self.like(low), self.like(high))

    def cast(self, dtype: DTypeLike = np.float64) -> "Value":
        return self.op("Cast", to=element_type(dtype), dtype=dtype)

    def where(self, chosen: Operand, otherwise: Operand) -> "Value":
        """Chooses by this condition. Two plain numbers give float64."""
        typed = (each.dtype for each in (chosen, otherwise) if isinstance(each, Value | np.generic))
        dtype = next(typed, np.dtype(np.float64))
        sides = (self.graph.value(each, dtype) for each in (chosen, otherwise))
        return self.op("Where", *sides, dtype=dtype)

    def sum(self, axis: int = -1) -> "Value":
        return self.op("ReduceSum", [axis])

    def mean(self, axis: int = -1) -> "Value":
        return self.op("ReduceMean", [axis])

    def min(self, axis: int = -1) -> "Value":
        return self.op("ReduceMin", [axis])

    def max(self, axis: int = -1) -> "Value":
        return self.op("ReduceMax", [axis])

    def argmax(self, **attributes: int) -> "Value":
        return self.op("ArgMax", axis=-1, dtype=np.int64, **attributes)

    def cumsum(self, axis: int = -1) -> "Value":
        return self.op("CumSum", axis)

    def top(self, count: Size, **attributes: int) -> list["Value"]:
        """Gives the largest values in order, and their places. `largest=0` gives the smallest."""
        operands = self, self.graph.join_sizes(count)
        return self.graph.node("TopK", operands, [self.dtype, np.int64], **attributes)

    # Shapes.

    def shape(self, start: int | None = None, end: int | None = None) -> "Value":
        return self.op("Shape", start=start, end=end, dtype=np.int64)

    def size(self, axis: int) -> "Value":
        """Gives the length of one axis, as int64 [1]."""
        return self.shape(axis, axis + 1 or None)

    def count(self, axis: int) -> "Value":
        """Numbers the places along one axis from 0, as int64 [n]."""
        return arange(self.size(axis).squeeze())

    def squeeze(self, *axes: int) -> "Value":
        return self.op("Squeeze", axes) if axes else self.op("Squeeze")

    def transpose(self, *order: int) -> "Value":
        return self.op("Transpose", perm=order)

    def reshape(self, *sizes: Size, **attributes: int) -> "Value":
        """A size of 0 keeps that axis as it is, unless `allowzero` is set."""
        return self.op("Reshape", self.graph.join_sizes(*sizes), **attributes)

    def expand(self, *sizes: Size) -> "Value":
        return self.op("Expand", self.graph.join_sizes(*sizes))

    def broadcast(self, other: "Value", kept: int = 1) -> "Value":
        """Repeats this over the axes of `other`, except its last `kept`."""
        return self.expand(other.shape(end=-kept), *[1] * kept)

    def pad(self, *widths: "Size | tuple[Size, Size]", value: "Operand | None" = None) -> "Value":
        """Takes a width for each axis: what is added after it, or (before, after)."""
        before, after = zip(*(w if isinstance(w, tuple) else (0, w) for w in widths), strict=True)
        filling = [] if value is None else [self.like(value)]
        return self.op("Pad", self.graph.join_sizes(*before, *after), *filling)

    def split(self, parts: int | list[int], axis: int) -> list["Value"]:
        """Splits into so many equal parts, or into parts of these sizes."""
        if isinstance(parts, list):
            return self.graph.node("Split", [self, parts], [self.dtype] * len(parts), axis=axis)
        return self.graph.node("Split", [self], [self.dtype] * parts, axis=axis, num_outputs=parts)

    def take_along(self, places: "Value", axis: int = -1) -> "Value":
        return self.op("GatherElements", places, axis=axis)

    # Series in float64, with NaN for a missing value. Their places are float64 too.

    def is_missing(self) -> "Value":
        return self.op("IsNaN", dtype=bool)

    def mark_seen(self) -> "Value":
        """Gives 1 where there is a value, and 0 for NaN."""
        return self.is_missing().where(0, 1)

    def fill_missing(self, otherwise: Operand = 0) -> "Value":
        return self.is_missing().where(otherwise, self)

    def mean_seen(self) -> "Value":
        """Averages the values that are not NaN. With none, it gives 0."""
        return self.fill_missing().sum() / self.mark_seen().sum().at_least(1)

    def clip_size(self, limit: Operand) -> "Value":
        return self.at_least(-self.like(limit)).at_most(limit)

    def at(self, places: Operand) -> "Value":
        """Takes the values at `places` along the last axis, and NaN where a place is negative."""
        padded = concat([self.like(np.nan).broadcast(self), self])
        return padded.take_along((self.like(places) + 1).at_least(0).cast(np.int64).broadcast(self))

    def scatter(self, places: "Value", size: Size, reduction: str = "add") -> "Value":
        """Combines the values that share a place, into a last axis of `size` that starts at 0."""
        zeros = self.like(0).expand(self.shape(end=-1), size)
        indices = places.cast(np.int64).broadcast(self)
        return zeros.op("ScatterElements", indices, self, axis=-1, reduction=reduction)


Values = dict[str, Value]


def concat(parts: Sequence[Value], axis: int = -1) -> Value:
    return parts[0].op("Concat", *parts[1:], axis=axis)


def stack(parts: Sequence[Value], axis: int = -1) -> Value:
    return concat([each.op("Unsqueeze", [axis]) for each in parts], axis)


def arange(stop: Value, step: Value | int = 1) -> Value:
    """Counts from 0 to the int64 scalar `stop`."""
    return stop.graph.op("Range", 0, stop, step)


def scan(
    step: Callable[..., Sequence[Value]], states: Sequence[Value], inputs: Sequence[Value]
) -> list[Value]:
    """Runs `step(*states, *slices)` along the inputs' last axis, which each slice keeps.

    It returns the new states, then any outputs. Those come back stacked on a new last axis.
    """
    graph, operands = inputs[0].graph, [*states, *(each[..., None] for each in inputs)]
    body, types = graph.make_subgraph(step, operands)
    axes = {"scan_input_axes": [-2] * len(inputs)}
    if len(types) > len(states):
        axes["scan_output_axes"] = [-1] * (len(types) - len(states))
    return graph.node("Scan", operands, types, body=body, num_scan_inputs=len(inputs), **axes)


def collect_inputs(node: onnx.NodeProto) -> set[str]:
    """Collects the node's inputs, and those of the nodes in its subgraphs."""
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return set(filter(None, node.input)).union(*map(collect_inputs, inner))


def drop_dead_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """Keeps the nodes that an output depends on, in order. Gives the names that they read too."""
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            live.append(node)
            needed.update(collect_inputs(node))
    return live[::-1], needed


class Port(NamedTuple):
    """An input of a graph. With a `default`, callers may leave it out.

    Its free axes then need names of their own: ONNX Runtime takes equal names for equal sizes.
    """

    dtype: DTypeLike
    shape: Shape | None
    default: Array | None = None


class Builder:
    """Collects the nodes and the constants of a model."""

    def __init__(self) -> None:
        self.inputs: dict[str, Port] = {}
        self.outputs: dict[str, Port] = {}
        self.nodes: list[onnx.NodeProto] = []
        # Nodes of constants alone, which ONNX Runtime computes once. They stay out of subgraphs.
        self.at_load: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}
        self.functions: dict[bytes, onnx.FunctionProto] = {}  # by their text
        self.domains: set[str] = set()
        self._stored: dict[int, str] = {}  # by an array's id, so that it is stored once
        self._numbers = itertools.count(1)

    def declare(self, hint: str, dtype: DTypeLike) -> Value:
        return Value(self, f"{hint}_{next(self._numbers)}", np.dtype(dtype))

    def input(
        self, name: str, dtype: DTypeLike, shape: Shape | None, default: Array | None = None
    ) -> Value:
        self.inputs[name] = Port(dtype, shape, default)
        return Value(self, name, np.dtype(dtype))

    def output(self, name: str, value: Value, shape: Shape | None = None) -> None:
        self.nodes.append(helper.make_node("Identity", [value.name], [name], name))
        self.outputs[name] = Port(value.dtype, shape)

    def value(self, operand: Operand, dtype: DTypeLike | None = None) -> Value:
        """Turns an operand into a constant, unless it is a value already."""
        if isinstance(operand, Value):
            return operand
        array = as_array(operand)
        array = array.astype(dtype or array.dtype, casting="same_kind", copy=False)
        name = self._stored.setdefault(id(array), self.declare("constant", array.dtype).name)
        self.constants[name] = array
        return Value(self, name, array.dtype)

    def join_sizes(self, *sizes: Size) -> Value:
        """Joins sizes into one int64 vector."""
        if not any(isinstance(each, Value) for each in sizes):
            return self.value(np.array(sizes, np.int64))
        parts = [each if isinstance(each, Value) else self.value([each]) for each in sizes]
        return concat(parts, 0) if parts[1:] else parts[0]

    def node(
        self, kind: str, operands: Sequence[Any], types: Sequence[DTypeLike], **attributes: Any
    ) -> list[Value]:
        """Adds one node with outputs of these types. An operand of None omits that input."""
        inputs = ["" if each is None else self.value(each).name for each in operands]
        outputs = [self.declare(kind, each) for each in types]
        names = [each.name for each in outputs]
        self.nodes.append(helper.make_node(kind, inputs, names, names[0], **attributes))
        self.domains.add(self.nodes[-1].domain)
        return outputs

    def op(self, kind: str, first: Operand, *others: "Operand | None", **attributes: Any) -> Value:
        """Adds a node with one output, which has the first input's type unless `dtype` is given."""
        first = self.value(first)
        dtype = attributes.pop("dtype", None) or first.dtype
        return self.node(kind, [first, *others], [dtype], **attributes)[0]

    @contextmanager
    def write_to(self, nodes: list[onnx.NodeProto]) -> Iterator[list[onnx.NodeProto]]:
        """Puts the nodes that are added inside the block into `nodes`."""
        outer, self.nodes = self.nodes, nodes
        yield nodes
        self.nodes = outer

    def make_subgraph(
        self, write: Callable[..., Sequence[Value]], inputs: Sequence[Value] = ()
    ) -> tuple[onnx.GraphProto, list[DTypeLike]]:
        """Makes the body of an If or a Scan, and lists its outputs' types.

        It can read this graph's values, and its weights stay in this graph.
        """
        inputs = [self.declare("scanned", each.dtype) for each in inputs]
        with self.write_to([]) as nodes:
            outputs = [each.op("Identity") for each in write(*inputs)]
        nodes, _ = drop_dead_nodes(nodes, [each.name for each in outputs])
        given, made = ([onnx.ValueInfoProto(name=x.name) for x in xs] for xs in (inputs, outputs))
        return helper.make_graph(nodes, made[0].name, given, made), [x.dtype for x in outputs]

    def choose(
        self, condition: Value, chosen: Callable[[], Value], otherwise: Callable[[], Value]
    ) -> Value:
        """Adds an If, so that only one of two parts runs."""
        first, types = self.make_subgraph(lambda: [chosen()])
        second, _ = self.make_subgraph(lambda: [otherwise()])
        return self.node("If", [condition], types, then_branch=first, else_branch=second)[0]

    def list_live(self, outputs: Sequence[str]) -> tuple[list[onnx.NodeProto], dict[str, Array]]:
        """Lists the nodes and the constants that the outputs depend on."""
        nodes, read = drop_dead_nodes(self.at_load + self.nodes, outputs)
        return nodes, {name: array for name, array in self.constants.items() if name in read}

    def make_model(self, name: str) -> tuple[onnx.ModelProto, dict[str, Array]]:
        """Makes the model, and gives the constants that it still needs as initializers."""
        nodes, constants = self.list_live(list(self.outputs))
        inputs, outputs = (
            [helper.make_tensor_value_info(n, element_type(p.dtype), p.shape) for n, p in ports]
            for ports in (self.inputs.items(), self.outputs.items())
        )
        defaults = [
            numpy_helper.from_array(port.default, key)
            for key, port in self.inputs.items()
            if port.default is not None
        ]
        model = helper.make_model(
            helper.make_graph(nodes, name, inputs, outputs, defaults),
            opset_imports=[helper.make_opsetid(d, 1 if d else OPSET) for d in sorted(self.domains)],
            functions=list(self.functions.values()),
            ir_version=IR_VERSION,
            producer_name="seqserve",
        )
        return model, constants


class Function(Builder):
    """One node of one of our operators, and its body of standard nodes while that is written.

    A body cannot cope with an omitted input, so each configuration has its own.
    """

    def __init__(self, outer: Builder, name: str) -> None:
        super().__init__()
        self.outer, self.name = outer, name
        self.attributes: dict[str, Any] = {}
        self._operands: dict[str, Value | None] = {}  # by their names in the body

    def read(self, *operands: "Operand | None") -> list[Any]:
        """Adds the node's next inputs, in the kernel's order, and gives them as the body's own."""
        found = []
        for operand in operands:
            given = None if operand is None else self.outer.value(operand)
            own = self.declare("input", given.dtype if given else bool)
            self._operands[own.name] = given
            found.append(given and own)
        return found

    def finish(self, *results: Value, **attributes: Any) -> list[Value]:
        """Adds the node to the outer graph, and the body too unless that has it already."""
        attributes |= self.attributes
        outputs = [each.op("Identity").name for each in results]  # a result may be an input
        nodes, constants = self.list_live(outputs)
        nodes[:0] = [
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
            for name, array in constants.items()
        ]
        inputs, opsets = list(self._operands), [helper.make_opsetid("", OPSET)]
        body = helper.make_function(
            DOMAIN, self.name, inputs, outputs, nodes, opsets, sorted(attributes)
        )
        functions = self.outer.functions
        if functions.setdefault(text := body.SerializeToString(), body) is body:
            body.overload = f"form{len(functions) - 1}"
        attributes |= {"domain": DOMAIN, "overload": functions[text].overload}
        types = [each.dtype for each in results]
        return self.outer.node(self.name, list(self._operands.values()), types, **attributes)


@dataclass(frozen=True)
class Operator:
    """One of our operators: the name of its native kernel, and its standard body.

    The body's positional parameters are the kernel's inputs in order, and None is an omitted one.
    Its keyword-only parameters are the node's attributes. It returns a list of outputs.
    """

    name: str
    body: Callable[..., Sequence[Value]]

    def __call__(self, *operands: Any, **attributes: Any) -> list[Any]:
        """Adds the node if the first operand is a `Value`, and else runs it at once on arrays."""
        if not isinstance(operands[0], Value):
            return self.run(*operands, **attributes)
        function = Function(operands[0].graph, self.name)
        return function.finish(*self.body(*function.read(*operands), **attributes), **attributes)

    def run(self, *arrays: Array | None, native: bool = True, **attributes: Any) -> list[Array]:
        """Runs the operator on arrays, with the bits that a served graph computes."""
        types = tuple(None if a is None else (a.dtype, a.ndim) for a in arrays)
        session = open_operator(self, types, tuple(attributes.items()), native)
        feed = {f"x{i}": np.asarray(a, order="C") for i, a in enumerate(arrays) if a is not None}
        return list(session.run(None, feed))


def operator(name: str) -> Callable[[Callable[..., Sequence[Value]]], Operator]:
    """Makes the decorated function the body of the operator with this name."""
    return partial(Operator, name)


@cache
def open_operator(
    operator: Operator,
    types: tuple[tuple[np.dtype[Any], int] | None, ...],  # and ranks
    attributes: tuple[tuple[str, Any], ...],
    native: bool,
) -> onnxruntime.InferenceSession:
    """Opens a graph that has only this operator's node."""
    graph = Builder()
    inputs = [t and graph.input(f"x{i}", t[0], [None] * t[1]) for i, t in enumerate(types)]
    for number, output in enumerate(operator(*inputs, **dict(attributes))):
        graph.output(f"y{number}", output)
    options = session_options(threads=1)
    if native and (library := kernel_library()):
        options.register_custom_ops_library(str(library))
    model = graph.make_model(operator.name)[0].SerializeToString()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
