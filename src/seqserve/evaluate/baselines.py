"""The simple forecasts that a model has to beat. Missing values count nowhere."""

from collections.abc import Callable

import numpy as np

from ..core.arrays import Array, Floats, is_plain, mean_ranges, sum_ranges
from ..core.panel import Panel
from ..core.windows import Windows

RECENT_STEPS = 12  # or a season, if that is longer
CROSTON_GAIN = 0.1
DOUBLINGS = 9  # 0.9 ** 512 is below rounding

# Windows and a horizon -> [windows, horizon or 1, channels].
Baseline = Callable[[Windows, int], Floats]

DESCRIPTIONS = {
    "naive": "repeating the last value",
    "seasonal_naive": "repeating the last season",
    "mean": "the mean of the history",
    "recent_mean": "the mean of the latest steps",
    "zero": "forecasting zero",
    "croston": "Croston's method",
}


def make_baselines(panel: Panel, season: int) -> dict[str, Baseline]:
    firsts = panel.starts.repeat(panel.lengths)
    rates = np.column_stack([croston(channel, firsts) for channel in panel.values.T])
    return {
        "naive": NaiveForecaster(panel.values, 1),
        "seasonal_naive": NaiveForecaster(panel.values, season),
        "mean": MeanForecaster(panel, len(panel.values)),
        "recent_mean": MeanForecaster(panel, max(season, RECENT_STEPS)),
        "zero": lambda windows, _: np.zeros((len(windows), 1, panel.values.shape[1])),
        "croston": lambda windows, _: rates[windows.origins - 1, None],
    }


class NaiveForecaster:
    """Repeats the newest value at each phase of a season, or else the newest of all."""

    def __init__(self, values: Floats, season: int) -> None:
        self.values, self.season = values, season
        # [rows, channels]: the last row with a value, up to this one; and in the same phase.
        self.newest = self.newest_in_phase = rows = np.arange(len(values))[:, None]
        if is_plain(values):
            return
        seen = np.where(np.isnan(values), -1, rows)
        self.newest = np.maximum.accumulate(seen)
        cycles = np.pad(seen, ((0, -len(seen) % season), (0, 0))).reshape(-1, season, seen.shape[1])
        self.newest_in_phase = np.maximum.accumulate(cycles).reshape(-1, seen.shape[1])

    def __call__(self, windows: Windows, horizon: int) -> Floats:
        """Forecasts [windows, horizon, channels]."""
        last_cycle = windows.origins[:, None] - self.season + np.arange(horizon) % self.season
        rows = self.newest_in_phase[last_cycle.clip(0)]
        inside = (last_cycle >= 0)[..., None] & (rows >= windows.starts[:, None, None])
        rows = np.where(inside, rows, self.newest[windows.origins - 1, None])
        return np.asarray(self.values[rows, np.arange(self.values.shape[1])])


class MeanForecaster:
    """The mean of the newest `steps` steps, or the newest value where all of those are missing."""

    def __init__(self, panel: Panel, steps: int) -> None:
        self.starts, self.steps, self.naive = panel.starts, steps, NaiveForecaster(panel.values, 1)
        # Centred, one series' running sum ends near 0, and costs the next one no precision.
        self.centres = mean_ranges(panel.values, panel.starts, panel.stops)
        centred = panel.values - self.centres.repeat(panel.lengths, 0)
        self.sums = np.pad(np.nancumsum(centred, 0), ((1, 0), (0, 0)))
        self.counts = np.pad((~np.isnan(centred)).cumsum(0), ((1, 0), (0, 0)))

    def __call__(self, windows: Windows, horizon: int) -> Floats:
        stops = windows.origins
        starts = np.maximum(stops - self.steps, self.starts[windows.series])
        sums, counts = (each[stops] - each[starts] for each in (self.sums, self.counts))
        means = self.centres[windows.series] + sums / counts.clip(1)
        return np.where(counts[:, None] > 0, means[:, None], self.naive(windows, 1))


def croston(values: Floats, firsts: Array) -> Floats:
    """Gives Croston's forecast after each row. `firsts` has the first row of each row's series.

    It is the smoothed size of the values that are not zero, over the smoothed time between them.
    """
    known = ~np.isnan(values)
    sold = known & (values != 0)
    rows, clock = np.flatnonzero(sold), np.pad(known.cumsum(), (1, 0))
    previous = np.maximum(np.pad(rows + 1, (1, 0))[:-1], firsts[rows])
    opens = np.diff(firsts[rows], prepend=-1) > 0
    intervals = (clock[rows + 1] - clock[previous]).astype(np.float64)
    rates = np.pad(smooth_runs(values[rows], opens) / smooth_runs(intervals, opens), (1, 0))
    count = np.pad(sold.cumsum(), (1, 0))
    return np.where(count[1:] > count[firsts], rates[count[1:]], 0)


def smooth_runs(values: Floats, opens: Array) -> Floats:
    """Smooths exponentially, afresh where `opens`, as a scan over doubling distances."""
    carried = np.where(opens, 0, 1 - CROSTON_GAIN)
    levels = (1 - carried) * values
    for distance in 2 ** np.arange(DOUBLINGS):
        levels[distance:] += carried[distance:] * levels[:-distance]
        carried[distance:] *= carried[:-distance].copy()
    return np.asarray(levels)


def seasonal_errors(panel: Panel, stops: Array, season: int) -> Floats:
    """[series, channels]: seasonal naive's error up to `stops`, which MASE divides by.

    It is NaN where it is 0. A series no longer than the season is compared step by step.
    """

    def mean_change(lag: int) -> Floats:
        changes = np.zeros_like(panel.values)
        np.subtract(panel.values[lag:], panel.values[:-lag], out=changes[lag:])
        starts = np.minimum(panel.starts + lag, stops)
        if not is_plain(np.abs(changes, out=changes)):
            return mean_ranges(changes, starts, stops)
        return np.asarray(sum_ranges(changes, starts, stops) / (stops - starts).clip(1)[:, None])

    errors = mean_change(season)
    if (short := stops - panel.starts <= season).any():
        errors[short] = mean_change(1)[short]
    return np.where(errors > 0, errors, np.nan)
