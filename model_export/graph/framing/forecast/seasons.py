"""Finds the length of a series' cycle from its values.

A cycle shows as a dip in the variance of `x[t] - x[t - lag]`, relative to the mean of that
variance over all shorter lags. This is how the YIN method finds a sound's pitch.
"""

import numpy as np

from ...builder import Builder, Value
from ...expression import Expr, concat
from .window import newest_steps, per_item, standardize

TAIL_STEPS, SAMPLED_CHANNELS = 2048, 200
CHANCE = 3.5  # standard errors by which a dip must beat noise
CLEAR, SHALLOWEST = 0.02, 0.9  # a dip that needs no such proof, and one that is too slight to use
NEAR_BEST = 0.15  # a cycle wins over its multiples unless their dip is this much deeper
FEW_CYCLES = 5
ROUNDING = 1e-9
NEVER = 1e30  # more than any lag, ratio or variance


def item_seasons(
    graph: Builder,
    values: Value,
    lengths: Value,
    season: Value,
    calendar_season: Value,
    *,
    context: int,
) -> list[Value]:
    """int32 [batch]: `season`, or where that is 0, the cycle that the values show.

    A few noisy cycles prove nothing either way, so such a series keeps its `calendar_season`.
    """
    size = max(4, min(context, TAIL_STEPS))
    length = per_item(graph, lengths).at_most(context)
    tail = newest_steps(graph, values, lengths, size).slice(0, SAMPLED_CHANNELS, axis=1)
    found = found_season(tail, length.at_most(size), size)
    given, usual = per_item(graph, season), per_item(graph, calendar_season)
    few_cycles = (usual < length) & (length < FEW_CYCLES * usual)
    chosen = (given > 0).where(given, (found.equals(1) & few_cycles).where(usual, found))
    return [chosen.op("Squeeze", [1, 2]).cast(np.int32).value]


def found_season(tail: Expr, steps: Expr, size: int) -> Expr:
    """[batch, channels, size], whose newest `steps` are real -> [batch, 1, 1]; 1 for no cycle."""
    # Levels show a cycle under noise; differences show one under a wandering level.
    levels = LagVariances(tail, steps, size)
    changes = LagVariances(tail - tail.at(np.arange(size) - 1), (steps - 1).at_least(0), size)
    of_levels = levels.deepest_dip(levels.variance, levels.pairs, steps)
    # Differencing inflates the variance at the first lag.
    tamed = changes.lags.equals(1).where(changes.median(), NEVER).at_most(changes.variance)
    of_changes = changes.deepest_dip(tamed, changes.pairs / 1.5, steps)
    # A wandering level can make a multiple of the cycle look best.
    multiple = (of_changes > 1) & (of_levels % of_changes).equals(0)
    found = (multiple | of_levels.equals(1)).where(of_changes, of_levels)
    straight = levels.real.where(levels.variance, 0).max() < 10 * ROUNDING
    return (straight | (steps < 4)).where(1, found)


class LagVariances:
    """For the lags 1, 2, ...: the variance pooled over channels, and the pairs that it rests on.

    Each is [batch, 1, lags]. Only an item's first `count` lags are real.
    """

    def __init__(self, values: Expr, steps: Expr, size: int) -> None:
        self.size, self.count = 2 * size // 3 + 1, 2 * steps // 3 + 1
        self.lags = values.like(np.arange(1, self.size + 1))
        self.real = self.lags <= self.count
        pairs, total, squared = lag_sums(standardize(values, size)[0], size, self.size)
        pairs = pairs.op("Round").at_least(1)
        pooled = (squared - total * total / pairs).sum(1) / (pairs - 1).sum(1).at_least(1)
        self.variance = pooled.at_least(ROUNDING)
        channels = Expr(values.graph, values.graph.size(values.value, 1)).cast()
        self.pairs = pairs.sum(1) / channels * channels.sqrt()

    def median(self) -> Expr:
        graph, variance = self.lags.graph, self.real.where(self.variance, NEVER)
        ordered = Expr(graph, graph.node("TopK", [variance.value, [self.size]], 2, largest=0)[0])
        return (ordered.at((self.count - 1) // 2) + ordered.at(self.count // 2)) / 2

    def deepest_dip(self, variance: Expr, pairs: Expr, steps: Expr) -> Expr:
        graph, lags, first = variance.graph, self.lags, variance.slice(0, 1)
        usual = Expr(graph, graph.op("CumSum", variance.value, 2)) / lags
        ratio = variance / usual
        error = ((usual / first).sqrt().at_least(1) / pairs).sqrt()  # smooth values prove less
        before, after = variance.at(lags - 2), variance.at(lags.at_most(self.size - 1))
        dips = (variance < before) & (variance <= after) & (lags < self.count) & (pairs > 3)
        dips &= ratio < (1 - CHANCE * error).at_least(CLEAR).at_most(SHALLOWEST)
        # A random walk has dips at long lags too, but they never come down to its single steps.
        dips &= (variance < 1.5 * first) | (ratio < CLEAR) | (2 * FEW_CYCLES * lags <= steps)

        def shortest(chosen: Expr) -> Expr:
            lag = (dips & chosen).where(lags, NEVER).min()
            return (lag < NEVER).where(lag, 1)

        least = dips.where(ratio * (1 + CHANCE * error), NEVER).min()
        best = shortest(ratio <= least + 1e-4)
        return shortest((best % lags).equals(0) & (ratio <= ratio.at(best - 1) + NEAR_BEST))


def lag_sums(x: Expr, steps: int, lags: int) -> tuple[Expr, Expr, Expr]:
    """For each lag: the count of pairs of values, their differences' sum, and that of squares."""
    length = 1 << (steps + lags).bit_length()  # so that no lag wraps around

    def spectrum(signal: Expr) -> tuple[Expr, Expr]:
        padded = signal.op("Pad", [0, 0, 0, 0, 0, length - steps])
        both = padded.unsqueeze(3).op("DFT")
        return both.slice(0, 1), both.slice(1, 2)

    def inverse(real: Expr, imaginary: Expr) -> Expr:
        signal = concat([real, imaginary]).op("DFT", inverse=1)
        return signal.slice(0, 1).op("Squeeze", [3]).slice(1, lags + 1)

    def dot(a: tuple[Expr, Expr], b: tuple[Expr, Expr]) -> Expr:
        return a[0] * b[0] + a[1] * b[1]

    ones, values, squares = map(spectrum, (x.seen(), x.filled(), (x * x).filled()))
    zero = 0 * ones[0]
    return (
        inverse(dot(ones, ones), zero),
        inverse(zero, 2 * (values[1] * ones[0] - values[0] * ones[1])),
        inverse(2 * (dot(squares, ones) - dot(values, values)), zero),
    )
