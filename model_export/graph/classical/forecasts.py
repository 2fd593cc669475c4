"""Theta, damped smoothing and seasonal naive, each with its errors in a backtest."""

import numpy as np

from ..builder import Builder, Value
from ..expression import Expr, concat
from ..operator import Operator
from .decomposition import Decomposition
from .smoothing import DAMPING, Smoothers
from .window import Window, ratio

METHODS = ("theta", "damped", "seasonal_naive")
BACKTEST = 48  # recent steps that are forecast again, spaced out to cover two seasons
TARGET_DECAY = 0.95  # so that the errors follow a change in behaviour
LEAST_FREEDOM = 0.3


class Methods:
    """The three methods, fitted to a window. A season that is longer than it counts as 1."""

    def __init__(self, window: Window, season: Expr) -> None:
        season = ((season >= 1) & (season <= window.size)).where(season, 1)
        self.window, self.season = window, season
        self.seasonal = Decomposition(window, season)
        factor, shift = self.seasonal.at(window.time)
        adjusted = ((window.x - shift) / factor - window.high) * window.known
        self.smooth = Smoothers(adjusted, window)
        fitted = (self.smooth.theta_level + window.high) * factor + shift
        self.filled = (window.known > 0).where(window.x, fitted)

    def forecast(self, origins: Expr, leads: Expr) -> Expr:
        """[batch, channels, methods, n], from `origins` and `leads` along a last axis of n."""
        window, smooth, times = self.window, self.smooth, origins + leads
        factor, shift = self.seasonal.at(times)
        drift = window.high + smooth.slope * leads
        damped_steps = DAMPING * (1 - DAMPING**leads) / (1 - DAMPING)
        bend = window.at(smooth.damped_trend, origins) * damped_steps
        theta = (window.at(smooth.theta_level, origins) + drift) * factor + shift
        damped = (window.at(smooth.damped_level, origins) + drift + bend) * factor + shift
        sources = times - ((leads - 1) // self.season + 1) * self.season
        naive = window.at(self.filled, (sources >= 0).where(sources, origins))
        return concat([each.unsqueeze(2) for each in (theta, damped, naive)], axis=2)

    def errors(self, steps: Expr, count: int) -> Expr:
        """[batch, channels, methods, horizon]: mean absolute errors over rolling origins.

        `steps` is 1, 2, ... horizon, and each is tried on `count` recent targets.
        """
        window = self.window
        leads = (steps.unsqueeze(1) + np.zeros(count)).op("Reshape", [-1])
        ages = (0 * steps.unsqueeze(1) + np.arange(count)).op("Reshape", [-1])
        targets = window.size - 1 - ages * (2 * self.season // count).at_least(1)
        origins = targets - leads
        weights = window.at(window.known, targets) * (origins >= 0).cast() * TARGET_DECAY**ages
        # The seasonal indices have seen the targets, which flatters the first two methods.
        freedom = (1 - window.at(self.seasonal.leverage, targets)).at_least(LEAST_FREEDOM)
        inflated = weights / freedom
        scaled = concat([each.unsqueeze(2) for each in (inflated, inflated, weights)], axis=2)
        made = self.forecast(origins, leads)
        misses = scaled * abs(made - window.at(window.x, targets).unsqueeze(2))
        sums, totals = (
            each.op("Reshape", [0, 0, 0, -1, count]).sum().op("Squeeze", [-1])
            for each in (misses, weights.unsqueeze(2))
        )
        # One imagined origin, whose error grows like a random walk's, covers leads with few others.
        first = ratio(sums, totals).slice(0, 1)
        return (sums + first * steps.sqrt()) / (totals + 1)


def classical_forecasts(
    graph: Builder,
    values: Value,
    lengths: Value,
    seasons: Value,
    *,
    window: int,
    horizon: int,
    backtest: int,
) -> list[Value]:
    """Forecasts and errors, both [batch, methods, horizon, channels] in the user's units.

    `seasons` is int32 [batch or 1, channels or 1]. A channel with no known value gets zeros, and
    so do all errors when `backtest` is 0.
    """
    recent = Window(graph, values, lengths, window)
    methods = Methods(recent, Expr(graph, seasons).cast().unsqueeze(2))
    steps = recent.x.like(np.arange(1, horizon + 1))
    forecasts = methods.forecast(recent.size - 1, steps)
    results = forecasts, methods.errors(steps, backtest) if backtest else 0 * forecasts
    return [(each * recent.unit.unsqueeze(2)).transpose(0, 2, 3, 1).value for each in results]


CLASSICAL_FORECASTS = Operator("ClassicalForecastsV1", classical_forecasts)
