"""Two simple detectors to compare with. Each gives a step's distance in standard deviations."""

import numpy as np

from ..core.arrays import Floats
from ..runtime.format1 import found_season
from .nab import probation

ROLLING_STEPS, LEAST_STEPS = 1000, 10


def rolling_z(values: Floats) -> Floats:
    """[steps, channels] -> [steps]: the furthest channel's distance from its newest steps' mean."""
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
    """`rolling_z` of the change over one season: the calendar's, or that of the first steps."""
    season = calendar or found_season([values[: max(probation(len(values)), 3)]])
    changes = np.full(values.shape, np.nan)
    changes[season:] = values[season:] - values[:-season]
    return rolling_z(changes)
