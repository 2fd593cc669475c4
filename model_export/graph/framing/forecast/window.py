"""Windows of series and their scaling. Each is [batch, columns, steps], with NaN in the holes."""

import numpy as np

from ...builder import Builder, Value
from ...expression import Expr

LIMIT = 12.0  # of any scaled input
LARGEST_RATIO = 1e150  # its square is finite


def per_item(graph: Builder, numbers: Value) -> Expr:
    """int32 [batch] -> [batch, 1, 1]."""
    return Expr(graph, numbers).cast().unsqueeze(1, 2)


def newest_steps(graph: Builder, values: Value, lengths: Value, count: int) -> Expr:
    """The window at the end of padded `values` [batch, steps, columns]. A short one starts late."""
    places = per_item(graph, lengths) + np.arange(-count, 0)
    return Expr(graph, values).transpose(0, 2, 1).at(places)


def inverse_sinh(x: Expr) -> Expr:
    """A logarithm that takes 0 and negative values too."""
    size = abs(x).at_most(LARGEST_RATIO)
    return x.missing().where(x, x.op("Sign") * (size + (size * size + 1).sqrt()).log())


def newest_value(x: Expr, steps: int) -> Expr:
    """The last value that is not NaN, or 0."""
    return x.at((x.seen() * np.arange(1, steps + 1)).max() - 1).filled()


def moments(x: Expr, steps: int) -> tuple[Expr, Expr]:
    """The mean, and the mean distance from it."""
    newest = newest_value(x, steps)  # measured from it, a constant has a spread of exactly 0
    centre = newest + (x - newest).mean_seen()
    return centre, abs(x - centre).mean_seen()


def standardize(values: Expr, steps: int) -> tuple[Expr, Expr, Expr]:
    """The scaled values, and their `moments`."""
    centre, spread = moments(values, steps)
    return ((values - centre) / (spread > 0).where(spread, 1)).rounded(), centre, spread


class Phases:
    """Groups the steps of a window and of its horizon by their place in a cycle."""

    def __init__(self, period: Expr, context: int, horizon: int) -> None:
        ages = period.like(np.arange(context)[::-1])
        self.cycles_ago = ages // period
        self.cycles_ahead = period.like(np.arange(horizon)) // period + 1
        # A slot is the age of a phase's newest step. Phases older than the window share the last.
        self.slots = context + 1
        self.past = ages % period
        self.ahead = (period * self.cycles_ahead - np.arange(1, horizon + 1)).at_most(context)

    def mean(self, x: Expr, weights: Expr | float = 1, tiny: float = 1e-9) -> Expr:
        """The weighted mean of each slot, or 0."""
        total = (x.filled() * weights).scatter(self.past, self.slots)
        return total / ((x.seen() * weights).scatter(self.past, self.slots) + tiny)

    def newest(self, x: Expr) -> Expr:
        """The newest value of each slot, or NaN."""
        numbered = x.seen() * np.arange(1, self.slots)
        return x.at(numbered.scatter(self.past, self.slots, "max") - 1)
