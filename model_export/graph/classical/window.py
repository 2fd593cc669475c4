"""The newest steps of each channel, as the classical operators read them."""

from collections.abc import Callable, Sequence

import numpy as np

from ..builder import Builder, Value
from ..expression import Expr, Term, concat

WINDOW = 1024  # steps: two cycles of the longest season, with room to spare
HUGE = np.finfo(np.float64).max


def ratio(a: Expr, b: Term) -> Expr:
    """a / b, or 0 where there is nothing to divide by."""
    return (a.like(b) > 0).where(a / b, 0)


def running_sum(x: Expr, axis: int = -1) -> Expr:
    return Expr(x.graph, x.graph.op("CumSum", x.value, axis))


def positions(x: Expr) -> Expr:
    """0, 1, ... along the last axis of x [batch, channels, steps]."""
    return Expr(x.graph, x.graph.count(x.value, 2)).cast()


def scan(
    step: Callable[..., Sequence[Expr]], states: Sequence[Expr], inputs: Sequence[Expr]
) -> list[Expr]:
    """Runs `step(*states, *slices)` along the inputs' last axis, which each slice keeps.

    It returns the new states, then any outputs. Those come back stacked on a new last axis.
    """
    graph = inputs[0].graph
    inner = graph.nested()
    names = [inner.fresh("scanned") for _ in (*states, *inputs)]
    results = step(*(Expr(inner, name) for name in names))
    values = graph.node(
        "Scan",
        [*(each.value for each in states), *(each.unsqueeze(-1).value for each in inputs)],
        len(results),
        body=inner.as_subgraph(names, [each.value for each in results]),
        num_scan_inputs=len(inputs),
        scan_input_axes=[-2] * len(inputs),
        scan_output_axes=[-1] * (len(results) - len(states)),
    )
    return [Expr(graph, value) for value in values]


class Window:
    """Arrays of [batch, channels, steps], in which each channel ends at the last step.

    `x` is divided by `unit`, the channel's range, so that no square overflows. It is 0 where
    `known` is. `time` counts from the first known step, and `size` is the steps from there on.
    """

    def __init__(self, graph: Builder, values: Value, lengths: Value, window: int) -> None:
        history = Expr(graph, values).transpose(0, 2, 1)
        ends = Expr(graph, lengths).cast().unsqueeze(1, 2)
        steps = Expr(graph, graph.size(values, 1)).cast().at_most(window).at_least(2)
        places = Expr(graph, graph.op("Range", 0, steps.cast(np.int64).op("Squeeze").value, 1))
        self.age = steps - 1 - places.cast()
        raw = history.at(ends - 1 - self.age)
        known = abs(raw).filled(np.inf) < np.inf
        self.known = known.cast()
        self.count = self.known.sum()
        low = (self.count > 0).where(known.where(raw, HUGE).min(), 0)
        high = (self.count > 0).where(known.where(raw, -HUGE).max(), 0)
        self.unit = (high > low).where(high - low, 1)
        self.x = known.where(raw, 0) / self.unit
        self.low, self.high = low / self.unit, high / self.unit
        self.size = (self.known * (self.age + 1)).max()
        self.time = self.size - 1 - self.age
        self.start, self.last = steps - self.size, steps - 1

    def at(self, x: Expr, time: Term) -> Expr:
        """x at these times, and 0 before the window."""
        return x.at((self.start + time).at_most(self.last)).filled()


def previous(x: Expr) -> Expr:
    """x one step earlier, and 0 at the first step."""
    return concat([x.like(np.zeros(1)).broadcast(x), x.slice(0, -1)])
