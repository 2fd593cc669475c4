"""Seasonal indices by classical decomposition: factors for a positive series, else shifts."""

import numpy as np

from ..expression import Expr
from .window import Window, ratio, running_sum

CYCLE_DECAY = 0.75  # a cycle's weight beside the next one's, so that the pattern can change
EDGE_WEIGHT = 0.5  # of the steps at either end, which have no centred average of their own
OUTLIER = 3  # in mean distances
LEAST_FACTOR = 0.05


def detrend(window: Window, season: Expr) -> tuple[Expr, Expr]:
    """Each step's distance from the centred moving average, and its weight."""
    wide, narrow = season // 2, (season - 1) // 2
    centre = window.time.at_least(wide).at_most(window.size - 1 - wide)

    def around(x: Expr) -> Expr:
        sums = running_sum(x)
        wider, narrower = (
            window.at(sums, centre + half) - window.at(sums, centre - half - 1)
            for half in (wide, narrow)
        )
        return wider + narrower

    centred = (window.x - window.high) * window.known
    trend = window.high + ratio(around(centred), around(window.known))
    distance = (window.x - trend) * (window.low > 0).where(ratio(window.high, trend), 1)
    recency = CYCLE_DECAY ** (window.age // season)
    return distance, window.known * recency * centre.equals(window.time).where(1, EDGE_WEIGHT)


class Decomposition:
    """value = adjusted * factor + shift. With under one and a half cycles, there is no pattern.

    `leverage` is how much of each step's own noise its index has absorbed.
    """

    def __init__(self, window: Window, season: Expr) -> None:
        self.window = window
        self.season = season = (2 * window.count >= 3 * season).where(season, 1)
        distance, weight = detrend(window, season)
        phase = window.time.at_least(0) % season

        def by_phase(x: Expr) -> Expr:
            places = phase.cast(np.int64)
            return (window.known * 0).op("ScatterElements", places, x, axis=-1, reduction="add")

        totals = by_phase(weight)
        share = ratio(weight, totals.at(phase))
        usual = by_phase(share * distance).at(phase)
        limit = OUTLIER * ratio((weight * abs(distance - usual)).sum(), weight.sum())
        distance = usual + (distance - usual).at_most(limit).at_least(0 - limit)
        index = by_phase(share * distance)

        # The James-Stein estimator: a pattern that noise could explain shrinks to nothing.
        residual = distance - index.at(phase)
        noise = (weight * residual * residual).sum() / ((weight * (1 - share)).sum() + 1e-9)
        index = (totals > 0).where(index - index.sum() / season, 0)
        signal = (index * index).sum()
        kept = (signal - noise * (share * share).sum()).at_least(0) / (signal + 1e-12)
        self.index, self.leverage = kept * index, kept * share

    def at(self, time: Expr) -> tuple[Expr, Expr]:
        """The factors and shifts at these times, which may lie past the window."""
        index, positive = self.index.at(time.at_least(0) % self.season), self.window.low > 0
        factor = (1 + ratio(index, self.window.high)).at_least(LEAST_FACTOR)
        return positive.where(factor, 1), positive.where(0, index)
