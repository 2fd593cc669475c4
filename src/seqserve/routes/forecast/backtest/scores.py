"""Forecast errors and baselines. Missing values count nowhere."""

from collections import defaultdict

import numpy as np

from ....data.arrays import Array, Floats
from ....data.panel import Panel
from ....data.segments import mean_ranges
from ....data.windows import Windows

DECILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
LEVELS = np.array(DECILES)[:, None, None]


class NaiveForecaster:
    """Repeats the newest value at each phase of a season, or else the newest of all."""

    def __init__(self, values: Floats, season: int) -> None:
        self.values, self.season = values, season
        seen = np.where(np.isnan(values), -1, np.arange(len(values))[:, None])
        # [rows, channels]: the last row with a value, up to this one; and in the same phase.
        self.newest = np.maximum.accumulate(seen)
        cycles = np.pad(seen, ((0, -len(seen) % season), (0, 0))).reshape(-1, season, seen.shape[1])
        self.newest_in_phase = np.maximum.accumulate(cycles).reshape(-1, seen.shape[1])

    def __call__(self, windows: Windows, horizon: int) -> Floats:
        """[windows, horizon, channels]."""
        last_cycle = windows.origins[:, None] - self.season + np.arange(horizon) % self.season
        rows = self.newest_in_phase[last_cycle.clip(0)]
        inside = (last_cycle >= 0)[..., None] & (rows >= windows.starts[:, None, None])
        rows = np.where(inside, rows, self.newest[windows.origins - 1, None])
        return np.asarray(self.values[rows, np.arange(self.values.shape[1])])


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
    """Running means over every value forecast."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.counts: dict[str, int] = defaultdict(int)

    def add(
        self,
        actual: Floats,
        point: Floats,
        unit: Floats,
        scale: Floats,
        deciles: Floats | None = None,
    ) -> None:
        """Each is [windows, horizon or 1, channels], and `deciles` [windows, 9, ...]."""
        error = np.abs(actual - point)
        self.count("mse", (error / unit) ** 2)
        self.count("mae", error / unit)
        self.count("mase", error / scale)
        self.count("smape", 200 * error / np.maximum(np.abs(actual) + np.abs(point), 1e-300))
        if deciles is not None:
            under = (actual[:, None] - deciles) / unit[:, None]
            self.count("pinball", np.maximum(LEVELS * under, (LEVELS - 1) * under))
            inside = (deciles[:, 0] <= actual) & (actual <= deciles[:, -1])
            self.count("coverage", np.where(np.isnan(actual), np.nan, inside))

    def count(self, name: str, values: Floats) -> None:
        total = float(values.sum())
        if total != total:
            values = values[~np.isnan(values)]
            total = float(values.sum())
        self.sums[name] += total
        self.counts[name] += values.size

    def means(self) -> dict[str, float | None]:
        """None for a score that no value defines, such as the MASE of a constant."""
        return {name: self.sums[name] / n if n else None for name, n in self.counts.items()}
