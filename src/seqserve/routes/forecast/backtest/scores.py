"""Forecast errors. Missing values count nowhere."""

from collections import defaultdict

import numpy as np

from ....data.arrays import Array, Floats
from ....data.panel import Panel
from ....data.segments import mean_ranges

DECILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
LEVELS = np.array(DECILES)[:, None, None]


def seasonal_errors(panel: Panel, stops: Array, season: int) -> Floats:
    """[series, channels]: seasonal naive's error up to `stops`, which MASE divides by.

    It is NaN where it is 0. A series no longer than the season is compared step by step.
    """

    def mean_change(lag: int) -> Floats:
        changes = np.full_like(panel.values, np.nan)
        changes[lag:] = np.abs(panel.values[lag:] - panel.values[:-lag])
        return mean_ranges(changes, np.minimum(panel.starts + lag, stops), stops)

    errors = np.where((stops - panel.starts > season)[:, None], mean_change(season), mean_change(1))
    return np.where(errors > 0, errors, np.nan)


def deviations(panel: Panel, stops: Array) -> Floats:
    """[series, channels]: the standard deviation up to `stops`."""
    means = mean_ranges(panel.values, panel.starts, stops)
    squares = np.square(panel.values - means.repeat(panel.lengths, 0))
    return np.sqrt(mean_ranges(squares, panel.starts, stops))


class Tally:
    """Running ratios over every value forecast: to their count, or to the sum of their sizes."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.divisors: dict[str, float] = defaultdict(float)

    def add(
        self,
        actual: Floats,
        point: Floats,
        unit: Floats,
        scale: Floats,
        deciles: Floats | None = None,
        mean: Floats | None = None,
    ) -> None:
        """Each is [windows, horizon or 1, channels], and `deciles` [windows, 9, ...]."""
        excess, sizes = point - actual, np.abs(actual)
        error, volume = np.abs(excess), float(np.nansum(sizes))
        self.count("mse", (error / unit) ** 2)
        self.count("mae", error / unit)
        self.count("mase", error / scale)
        self.count("smape", 200 * error / np.maximum(sizes + np.abs(point), 1e-300))
        self.count("wape", error, volume)
        self.count("bias", excess, volume)
        if mean is not None:
            self.count("mean_mse", ((mean - actual) / unit) ** 2)
            self.count("mean_bias", mean - actual, volume)
        if deciles is not None:
            under = actual[:, None] - deciles
            pinball = np.maximum(LEVELS * under, (LEVELS - 1) * under).mean(1)
            self.count("pinball", pinball / unit)
            self.count("wql", 2 * pinball, volume)
            inside = (deciles[:, 0] <= actual) & (actual <= deciles[:, -1])
            self.count("coverage", inside, int(np.count_nonzero(~np.isnan(actual))))

    def count(self, name: str, values: Array, divisor: float | None = None) -> None:
        total = float(values.sum())
        if total != total:
            values = values[~np.isnan(values)]
            total = float(values.sum())
        self.sums[name] += total
        self.divisors[name] += values.size if divisor is None else divisor

    def means(self) -> dict[str, float | None]:
        """None for a score that no value defines, such as the MASE of a constant."""
        return {name: self.sums[name] / n if n else None for name, n in self.divisors.items()}
