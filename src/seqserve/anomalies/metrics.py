"""Scores alarms against labelled windows, and gives two simple detectors to compare with.

`nab` is the standard profile of the Numenta Anomaly Benchmark (Lavin and Ahmad, 2015).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..core.arrays import Array, Floats
from ..runtime.format1 import found_season

FALSE_ALARM = 0.11  # its cost, where a window earns from -1 to 1
PROBATION_SHARE, PROBATION_STEPS = 0.15, 750
BRIDGED_STEPS = 5  # unflagged steps in a row that an event may hold
ROLLING_STEPS, LEAST_STEPS = 1000, 10


def probation(steps: int) -> int:
    """The first steps of a series, which are not scored."""
    return min(int(PROBATION_SHARE * steps), PROBATION_STEPS)


def sigmoid(position: Floats) -> Floats:
    return np.where(position > 3, -1, 2 / (1 + np.exp(5 * position.clip(max=3))) - 1)


@dataclass
class Labelled:
    """One series' scores, with NaN for none, and its windows of steps [start, stop), in order."""

    scores: Floats
    windows: list[tuple[int, int]]

    @cached_property
    def counted(self) -> Floats:
        """The scores, with -inf where no alarm can be."""
        scores = np.where(np.isnan(self.scores), -np.inf, self.scores)
        scores[: probation(len(scores))] = -np.inf
        return scores

    @cached_property
    def inside(self) -> Array:
        inside = np.zeros(len(self.scores), bool)
        for start, stop in self.windows:
            inside[start:stop] = True
        return inside

    @cached_property
    def gains(self) -> Floats:
        """[steps]: what an alarm adds to those of the steps with higher scores."""
        gains = np.full(len(self.scores), -FALSE_ALARM)
        for start, stop in self.windows:
            width = stop - start
            after = np.arange(1, len(gains) - stop + 1) / max(width - 1, 1)
            gains[stop:] = FALSE_ALARM * sigmoid(after)
            # Only a window's earliest alarm counts. It lifts the window from -1.
            worth = 1 + sigmoid(np.arange(-width, 0) / width) / sigmoid(np.array(-1.0))
            order = np.argsort(-self.counted[start:stop], kind="stable")
            gains[start + order] = np.diff(np.maximum.accumulate(worth[order]), prepend=0)
        return gains


def score_at(series: Sequence[Labelled], threshold: float) -> float | None:
    """Gives NAB's score: 0 with no alarm, and 100 with one at the start of each window."""
    windows = sum(len(each.windows) for each in series)
    gain = sum(float(each.gains[each.counted > threshold].sum()) for each in series)
    return 50 * gain / windows if windows else None


def best_threshold(series: Sequence[Labelled]) -> float:
    """The one threshold for all series that scores best on them."""
    scores = np.concatenate([each.counted for each in series])
    gains = np.concatenate([each.gains for each in series])
    distinct, which = np.unique(scores, return_inverse=True)
    own = np.bincount(which, gains)
    above = own.sum() - own.cumsum()  # the gain of the scores above each
    return float(distinct[len(above) - 1 - above[::-1].argmax()])


def join_flags(flags: Array) -> list[tuple[int, int]]:
    """The steps [start, stop) of each event that these flags make."""
    flagged = np.flatnonzero(flags)
    opens = np.diff(flagged, prepend=-np.inf) > BRIDGED_STEPS + 1
    starts, lasts = flagged[opens], flagged[np.roll(opens, -1)]
    return list(zip(starts.tolist(), (lasts + 1).tolist(), strict=True))


def score_alarms(series: Sequence[Labelled], threshold: float) -> dict[str, Any]:
    """Scores the alarms at this threshold, and as `best_nab` at the best one for these series."""
    caught, real, flags = [], [], []
    for each in series:
        flags.append(flagged := each.counted > threshold)
        caught += [flagged[start:stop].any() for start, stop in each.windows]
        real += [each.inside[start:stop].any() for start, stop in join_flags(flagged)]
    return {
        "best_nab": score_at(series, best_threshold(series)),
        "nab": score_at(series, threshold),
        "window_recall": float(np.mean(caught)) if caught else None,
        "event_precision": float(np.mean(real)) if real else None,
        "flagged_share": float(np.concatenate(flags).mean()),
    }


def rolling_z(values: Floats) -> Floats:
    """Scores each step by the furthest channel's distance from the mean of its newest steps."""
    seen = ~np.isnan(values)
    first = values[seen.argmax(0), np.arange(values.shape[1])]
    centred = np.where(seen, values - first, 0)
    totals = np.pad(np.cumsum([seen, centred, centred**2], axis=1), ((0, 0), (1, 0), (0, 0)))
    steps = np.arange(len(values))
    count, total, squares = totals[:, steps] - totals[:, (steps - ROLLING_STEPS).clip(0)]
    mean = total / count.clip(1)
    deviation = np.sqrt((squares / count.clip(1) - mean**2).clip(0))
    distance = np.abs(centred - mean) / np.maximum(deviation, 1e-6 * np.abs(mean) + 1e-100)
    return np.asarray(np.fmax.reduce(np.where(seen & (count >= LEAST_STEPS), distance, np.nan), 1))


def seasonal_naive(values: Floats, calendar: int) -> Floats:
    """Applies `rolling_z` to the change over one season: the calendar's, or the first steps'."""
    season = calendar or found_season([values[: max(probation(len(values)), 3)]])
    changes = np.full(values.shape, np.nan)
    changes[season:] = values[season:] - values[:-season]
    return rolling_z(changes)
