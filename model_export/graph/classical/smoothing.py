"""Theta and damped exponential smoothing, on seasonally adjusted values.

Theta is simple smoothing with a drift. The damped method also has a local trend, which fades back
to that drift. Nothing is optimised: a grid of gains runs once, and is averaged by its likelihood.
"""

import numpy as np

from ..expression import Expr
from .window import Window, previous, ratio, running_sum, scan

THETAS = 5  # the first smoothers, which have no local trend
LEVEL_GAINS = np.tile([0.1, 0.2, 0.4, 0.7, 1], 3)
TREND_GAINS = LEVEL_GAINS * np.repeat([0, 0.03, 0.3], THETAS)
DAMPING = 0.9
RIDGE = 2  # keeps two or three points from setting a slope
EVEN_EVIDENCE = 0.7  # the squared t statistic at which three quarters of the slope are kept
LEAST_SQUARES = 1e-8  # below this, smoothers differ by rounding alone


def long_run_slope(y: Expr, window: Window) -> Expr:
    """The least-squares slope. An unsteady series keeps half of it, as in the original Theta."""
    known = window.known
    offsets = known * (window.time - ratio((known * window.time).sum(), window.count))
    slope = (offsets * y).sum() / ((offsets * offsets).sum() + RIDGE)
    pairs, changes = known * previous(known), y - previous(y) - slope
    variance = ratio((pairs * changes * changes).sum(), pairs.sum())
    evidence = slope * slope * pairs.sum()
    return slope * (1 + evidence / (evidence + EVEN_EVIDENCE * variance + 1e-18)) / 2


class Smoothers:
    """The slope [batch, channels, 1], and each method's state after every step."""

    def __init__(self, y: Expr, window: Window) -> None:
        self.slope = long_run_slope(y, window)
        started = (window.time > 0).cast()
        least_gains = 1 / running_sum(window.known).at_least(1)  # starts as the mean so far
        zeros = y.like(np.zeros(len(LEVEL_GAINS))).broadcast(y)
        states = [zeros + window.at(y, 0), zeros, zeros]
        inputs = [y, window.known * started, self.slope * started, least_gains]
        _, _, squares, levels, trends = scan(self.step, states, inputs)

        def average(states: Expr, first: int, end: int) -> Expr:
            own = squares.slice(first, end) + LEAST_SQUARES
            weights = (own.min() / own).op("Pow", (window.count - 1) / 2)
            weighted = (weights / weights.sum()).unsqueeze(-1) * states.slice(first, end, axis=2)
            return weighted.sum(2).op("Squeeze", [2])

        self.theta_level = average(levels, 0, THETAS)
        self.damped_level = average(levels, THETAS, len(LEVEL_GAINS))
        self.damped_trend = average(trends, THETAS, len(LEVEL_GAINS))

    @staticmethod
    def step(*arrays: Expr) -> list[Expr]:
        level, trend, squares, y, known, drift, least_gain = arrays
        damped = DAMPING * trend
        expected = level + drift + damped
        error = (y - expected) * known
        level = expected + least_gain.at_least(LEVEL_GAINS) * error
        trend = damped + TREND_GAINS * error
        return [level, trend, squares + error * error, level, trend]
