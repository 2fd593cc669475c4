"""Finds the length of a series' cycle from its values."""

from collections.abc import Sequence

import numpy as np

from ..arrays import Array, Floats
from .history import History

MIN_CORRELATION = 0.25
MIN_RISE = 0.3  # of a peak above the lowest correlation at a shorter lag
NEAR_BEST = 0.1  # a shorter cycle wins over its multiples unless they are this much stronger
TAIL_STEPS, SAMPLED_SERIES = 2048, 200


def autocorrelation(rows: Floats) -> Floats:
    """[rows, steps] with NaN -> [rows, lags], less each row's trend. A lag needs two cycles."""
    seen = ~np.isnan(rows)
    count = np.maximum(seen.sum(1, keepdims=True), 1)
    steps = np.arange(rows.shape[1]) * seen
    steps = (steps - steps.sum(1, keepdims=True) / count) * seen
    values = np.where(seen, rows, 0.0)
    values = (values - values.sum(1, keepdims=True) / count) * seen
    slope = (values * steps).sum(1, keepdims=True) / ((steps**2).sum(1, keepdims=True) + 1e-9)
    values -= slope * steps
    spectrum = np.fft.rfft(values, 2 * rows.shape[1])
    lags = np.arange(rows.shape[1] // 2 + 2)
    sums = np.fft.irfft(spectrum.real**2 + spectrum.imag**2)[:, : len(lags)]
    # Fewer pairs lie far apart. Making up for it keeps a peak at its true lag.
    correlation = sums / np.maximum(sums[:, :1], 1e-300) * count / np.maximum(count - lags, 1)
    return np.where(lags <= count // 2 + 1, correlation, np.nan)


def pick_seasons(correlation: Floats) -> Array:
    """[rows, lags] -> the season of each row, or 1."""
    inner = correlation[:, 1:-1]
    if inner.shape[1] == 0:
        return np.ones(len(correlation), np.intp)
    peaks = (inner > correlation[:, :-2]) & (inner >= correlation[:, 2:])
    peaks &= (inner > MIN_CORRELATION) & (inner - np.fmin.accumulate(inner, axis=1) > MIN_RISE)
    best = np.where(peaks, inner, 0.0).max(1, keepdims=True)
    return np.asarray((peaks & (inner >= best - NEAR_BEST)).argmax(1) + 1)


def usual_season(histories: Sequence[History]) -> int:
    """The season of a data set: what its frequency suggests, or else what its values show."""
    longest = max(map(len, histories))
    frequency = histories[0].frequency
    if frequency and frequency.season and 2 * frequency.season <= longest:
        return frequency.season
    sample = histories[:: len(histories) // SAMPLED_SERIES + 1]
    tails = [
        channel for each in sample for channel in each.targets[-TAIL_STEPS:].T[:SAMPLED_SERIES]
    ]
    rows = np.full((len(tails), max(2, *map(len, tails))), np.nan)
    for row, tail in zip(rows, tails, strict=True):
        row[: len(tail)] = tail
    # Differences show a cycle under a wandering level; levels show one under noise.
    for values in (np.diff(rows), rows):
        correlation = autocorrelation(values)
        counts = np.maximum((~np.isnan(correlation)).sum(0, keepdims=True), 1)
        if (season := int(pick_seasons(np.nansum(correlation, 0, keepdims=True) / counts)[0])) > 1:
            return season
    return 1
