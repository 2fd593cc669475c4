"""Forecast errors and baselines. Missing values count nowhere."""

from collections import defaultdict

import numpy as np

from ...data.arrays import Floats

DECILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
LEVELS = np.array(DECILES)[:, None]


def naive(past: Floats, horizon: int, season: int) -> Floats:
    """[horizon, channels]: the newest value at each phase of the season, else the newest of all."""
    cycle = past[-season:]
    if len(cycle) < season or np.isnan(cycle).any():
        padding = np.full((-len(past) % season, past.shape[1]), np.nan)
        cycles = np.concatenate([padding, past]).reshape(-1, season, past.shape[1])
        cycle = newest(cycles)
        cycle = np.where(np.isnan(cycle), newest(past), cycle)
    return cycle[np.arange(horizon) % season]


def newest(values: Floats) -> Floats:
    """The last value along axis 0 that is not missing."""
    place = len(values) - 1 - np.isnan(values[::-1]).argmin(0)
    return np.asarray(np.take_along_axis(values, place[None], 0)[0])


def seasonal_error(past: Floats, season: int) -> Floats:
    """[channels]: the in-sample error of seasonal naive, which MASE divides by. NaN if it is 0."""
    lag = season if len(past) > season else 1
    errors = np.abs(past[lag:] - past[:-lag])
    error = np.nansum(errors, 0) / np.maximum((~np.isnan(errors)).sum(0), 1)
    return np.where(error > 0, error, np.nan)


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
        error = np.abs(actual - point)
        self.count("mse", (error / unit) ** 2)
        self.count("mae", error / unit)
        self.count("mase", error / scale)
        self.count("smape", 200 * error / np.maximum(np.abs(actual) + np.abs(point), 1e-300))
        if deciles is not None:
            under = ((actual - deciles) / unit).reshape(len(deciles), -1)
            self.count("pinball", np.maximum(LEVELS * under, (LEVELS - 1) * under))
            inside = (deciles[0] <= actual) & (actual <= deciles[-1])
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
