"""The standard profile of the Numenta Anomaly Benchmark (Lavin and Ahmad, 2015)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..core.arrays import Array, Floats

FALSE_ALARM = 0.11  # its cost, where a window earns from -1 to 1
PROBATION_SHARE, PROBATION_STEPS = 0.15, 750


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
    """0 with no alarm above the threshold, and 100 with one at the start of each window."""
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
