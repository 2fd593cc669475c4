"""Array expressions that write standard ONNX nodes, so that a long body reads like numpy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from seqserve.core.arrays import Array

from .builder import Builder, Value

Term: TypeAlias = "Expr | Array | float"  # a number or an array becomes a float64 constant


def binary(kind: str, *, reflected: bool = False) -> Callable[["Expr", Term], "Expr"]:
    def apply(self: "Expr", other: Term) -> "Expr":
        return self.like(other).op(kind, self) if reflected else self.op(kind, other)

    return apply


@dataclass(frozen=True)
class Expr:
    """A float64 tensor, or a boolean one from a comparison. Whole numbers are float64 too.

    Reductions keep their axis, which is the last one by default.
    """

    graph: Builder
    value: Value

    __array_ufunc__ = None  # so that `array * expr` comes here
    __add__, __radd__ = binary("Add"), binary("Add", reflected=True)
    __sub__, __rsub__ = binary("Sub"), binary("Sub", reflected=True)
    __mul__, __rmul__ = binary("Mul"), binary("Mul", reflected=True)
    __truediv__, __rtruediv__ = binary("Div"), binary("Div", reflected=True)
    __rpow__, __matmul__ = binary("Pow", reflected=True), binary("MatMul")
    __lt__, __le__ = binary("Less"), binary("LessOrEqual")
    __gt__, __ge__ = binary("Greater"), binary("GreaterOrEqual")
    __and__, __or__, equals = binary("And"), binary("Or"), binary("Equal")
    at_least, at_most = binary("Max"), binary("Min")

    def like(self, term: Term) -> "Expr":
        if isinstance(term, Expr):
            return term
        return Expr(self.graph, self.graph.constant(np.asarray(term, np.float64)))

    def op(self, kind: str, *others: "Term | list[int]", **attributes: Any) -> "Expr":
        """A node with this as its first input. A list becomes an int64 constant."""
        operands = [each if isinstance(each, list) else self.like(each).value for each in others]
        return Expr(self.graph, self.graph.op(kind, self.value, *operands, **attributes))

    def __mod__(self, other: Term) -> "Expr":
        """Takes the sign of this operand, as C does."""
        return self.op("Mod", other, fmod=1)

    def __floordiv__(self, other: Term) -> "Expr":
        """Of numbers that are not negative."""
        return (self - self % other) / other

    def __abs__(self) -> "Expr":
        return self.op("Abs")

    def sqrt(self) -> "Expr":
        return self.op("Sqrt")

    def log(self) -> "Expr":
        return self.op("Log")

    def limited(self, limit: float) -> "Expr":
        return self.at_least(-limit).at_most(limit)

    def cast(self, dtype: DTypeLike = np.float64) -> "Expr":
        return Expr(self.graph, self.graph.cast(self.value, dtype))

    def rounded(self) -> "Expr":
        """The nearest float32, still as float64."""
        return self.cast(np.float32).cast()

    def where(self, chosen: Term, otherwise: Term) -> "Expr":
        return self.op("Where", chosen, otherwise)

    def missing(self) -> "Expr":
        return self.op("IsNaN")

    def seen(self) -> "Expr":
        """1 where there is a value, and 0 for NaN."""
        return self.missing().where(0, 1)

    def filled(self, otherwise: Term = 0) -> "Expr":
        return self.missing().where(otherwise, self)

    def sum(self, axis: int = -1) -> "Expr":
        return self.op("ReduceSum", [axis])

    def min(self) -> "Expr":
        return self.op("ReduceMin", [-1])

    def max(self) -> "Expr":
        return self.op("ReduceMax", [-1])

    def mean_seen(self) -> "Expr":
        """The mean of the values that are not NaN, or 0."""
        return self.filled().sum() / self.seen().sum().at_least(1)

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
        """The values at `places` along the last axis, and NaN where a place is negative."""
        padded = concat([self.like(np.full(1, np.nan)).broadcast(self), self])
        indices = (self.like(places) + 1).at_least(0).cast(np.int64).broadcast(self)
        return padded.op("GatherElements", indices, axis=-1)

    def scatter(self, places: "Expr", size: int, reduction: str = "add") -> "Expr":
        """Combines the values that share a place, into a last axis of `size` that starts at 0."""
        zeros = self.like(np.zeros(size)).broadcast(self)
        indices = places.cast(np.int64).broadcast(self)
        return zeros.op("ScatterElements", indices, self, axis=-1, reduction=reduction)


def concat(parts: Sequence[Expr], axis: int = -1) -> Expr:
    return parts[0].op("Concat", *parts[1:], axis=axis)
