"""Finds the length of a series' cycle from its values.

A cycle shows as a dip in the variance of `x[t] - x[t - lag]`, relative to the mean of that
variance over all shorter lags. This is how the YIN method finds a sound's pitch.
"""

import numpy as np

from .arrays import Array, Floats
from .panel import Panel

TAIL_STEPS, SAMPLED_ROWS = 2048, 200
CHANCE = 3.5  # standard errors by which a dip must beat noise
CLEAR, SHALLOWEST = 0.02, 0.9  # a dip that needs no such proof, and one that is too slight to use
NEAR_BEST = 0.15  # a cycle wins over its multiples unless their dip is this much deeper
FEW_CYCLES = 5
CLEARLY_LESS = 0.4  # of the variance over the calendar's season, for another to overrule it
ROUNDING = 1e-9


def standardize(values: Floats) -> tuple[Array, Array, Floats, Floats]:
    """Scaled values with 0 in the holes, 1 where seen, the means, and the mean deviations."""
    seen = ~np.isnan(values)
    count = np.maximum(seen.sum(-1, keepdims=True), 1)
    centre = np.where(seen, values, 0).sum(-1, keepdims=True) / count
    centred = np.where(seen, values - centre, 0)
    spread = np.abs(centred).sum(-1, keepdims=True) / count
    centred /= np.where(spread > 0, spread, 1)
    return centred.astype(np.float32), seen.astype(np.float32), centre, spread


def lag_variances(rows: Floats) -> tuple[Floats, Floats]:
    """For the lags 1, 2, ...: the variance pooled over the rows, and the pairs that it rests on."""
    x, seen = (each.astype(np.float64) for each in standardize(rows)[:2])
    steps = x.shape[1]
    ones, values, squares = np.fft.rfft([seen, x, x * x], 2 * steps)
    spectra = [
        np.abs(ones) ** 2,
        2j * (values * ones.conj()).imag,
        2 * (squares * ones.conj()).real - 2 * np.abs(values) ** 2,
    ]
    pairs, total, squared = np.fft.irfft(spectra)[:, :, 1 : 2 * steps // 3 + 2]
    pairs = pairs.round().clip(1)
    variance = (squared - total**2 / pairs).sum(0) / (pairs - 1).sum(0).clip(1)
    return variance.clip(0) + ROUNDING, pairs.mean(0) * len(rows) ** 0.5


def deepest_dip(variance: Floats, pairs: Floats, steps: int) -> int:
    lags = np.arange(1, len(variance) + 1)
    usual = variance.cumsum() / lags
    ratio = variance / usual
    error = np.sqrt(np.sqrt(usual / variance[0]).clip(1) / pairs)  # smooth values prove less
    dips = (ratio < (1 - CHANCE * error).clip(CLEAR, SHALLOWEST)) & (pairs > 3)
    dips &= (variance < np.r_[0, variance[:-1]]) & (variance <= np.r_[variance[1:], 0])
    # A random walk has dips at long lags too, but they never come down to its single steps.
    near = (variance < 1.5 * variance[0]) | (ratio < CLEAR)
    dips &= near | (2 * FEW_CYCLES * lags <= steps)
    if not dips.any():
        return 1
    least = (ratio * (1 + CHANCE * error))[dips].min()
    best = int((dips & (ratio <= least + 1e-4)).argmax())
    return int(lags[dips & (lags[best] % lags == 0) & (ratio <= ratio[best] + NEAR_BEST)][0])


def newest_rows(series: list[Floats]) -> Floats:
    """[steps, channels] each -> a row for each channel's newest steps, padded with NaN."""
    tails = [channel for each in series for channel in each[-TAIL_STEPS:].T[:SAMPLED_ROWS]]
    rows = np.full((len(tails), max(3, *map(len, tails))), np.nan)
    for row, tail in zip(rows, tails, strict=True):
        row[: len(tail)] = tail
    return rows


def found_season(series: list[Floats]) -> int:
    """The cycle that these [steps, channels] show, or 1."""
    rows = newest_rows(series)
    # Levels show a cycle under noise; differences show one under a wandering level.
    variance, pairs = lag_variances(rows)
    if variance.max() < 10 * ROUNDING:  # a straight line
        return 1
    of_levels = deepest_dip(variance, pairs, rows.shape[1])
    variance, pairs = lag_variances(np.diff(rows))
    variance[0] = min(variance[0], np.median(variance))  # differencing inflates it
    of_changes = deepest_dip(variance, pairs / 1.5, rows.shape[1])
    # A wandering level can make a multiple of the cycle look best.
    multiple = of_changes > 1 and of_levels % of_changes == 0
    return of_changes if multiple or of_levels == 1 else of_levels


def calendar_season(panel: Panel) -> int:
    """The steps in the cycle that the frequency suggests; 0 if it suggests none."""
    return (panel.frequency and panel.frequency.season) or 0


def usual_season(panel: Panel, stops: Array) -> int:
    """The season of a data set, for training and for MASE, from each series' rows up to `stops`.

    The calendar's own wins, unless the values clearly show another that is no multiple of it.
    """
    filled = np.flatnonzero(stops > panel.starts)
    sample = filled[:: len(filled) // SAMPLED_ROWS + 1]
    series = [panel.values[panel.starts[each] : stops[each]] for each in sample]
    found, calendar = found_season(series), calendar_season(panel)
    if not calendar:
        return found
    if found == 1 or (calendar > 1 and found % calendar == 0):
        return calendar
    variance, _ = lag_variances(newest_rows(series))
    rival = variance[calendar - 1] if calendar <= len(variance) else variance[0]
    return found if variance[found - 1] < CLEARLY_LESS * rival else calendar
