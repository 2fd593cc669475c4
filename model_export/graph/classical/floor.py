"""Keeps the forecasts of a channel that was never negative at zero or above."""

import numpy as np

from ..builder import Builder, Value
from ..expression import Expr
from ..operator import Operator, Port
from .window import positions

NEGATIVE_INPUT = {
    "allow_negative": Port(np.bool_, ["negative_batch"], default=np.zeros(1, np.bool_))
}


def floor(
    graph: Builder,
    values: Value,
    lengths: Value,
    forecasts: Value,
    allow_negative: Value,
    *,
    context: int,
) -> list[Value]:
    """`forecasts` is [batch, levels, horizon, channels], or has no levels, and keeps its shape.

    Only the newest `context` steps count. `allow_negative` is [batch or 1].
    """
    history = Expr(graph, values).transpose(0, 2, 1)
    ages = Expr(graph, lengths).cast().unsqueeze(1, 2) - positions(history)
    negatives = ((history < 0) & (ages > 0) & (ages <= context)).cast().sum().transpose(0, 2, 1)
    free = (negatives > 0) | Expr(graph, allow_negative).unsqueeze(1, 2)  # [batch, 1, channels]
    shape = graph.op("Concat", graph.size(values, 0), [-1], graph.size(values, 2), axis=0)
    lines = Expr(graph, graph.op("Reshape", forecasts, shape))
    floored = (free.op("Not") & (lines < 0)).where(0, lines)
    return [graph.op("Reshape", floored.value, graph.op("Shape", forecasts))]


FLOOR = Operator("FloorV1", floor)
