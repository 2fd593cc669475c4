"""The history and guides that a format 1 forecaster reads."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ...core.arrays import Array, Floats
from ...core.seasons import standardize

HISTORY_FEATURES = 3
TRENDS = slice(8, 10)  # their places among the guides
DECAYS = (0.5, 0.85, 1.0)  # of a cycle's weight in each profile, for each cycle of age
WEEK = 7  # cycles
GUIDE_SIZE = 2.0  # the root mean square that no guide exceeds, except the two trends
LIMIT = 12.0  # of any scaled input
TINY = 1e-9


@dataclass(slots=True)
class Frame:
    """Arrays are float32 and in units of `unit`, unless they say otherwise."""

    base: Floats  # [rows, horizon]: seasonal naive, in the user's units
    unit: Floats  # [rows, 1], in the user's units; 0 for a constant
    history: Array  # [rows, steps, 3]: the value, its change over a season, and 1 if it is missing
    guides: Array  # [rows, horizon, guides]


def cycles(x: Array, season: int) -> Array:
    """[..., steps] -> [..., cycles, season], ending at the newest step."""
    if short := -x.shape[-1] % season:
        x = np.concatenate([np.zeros((*x.shape[:-1], short), x.dtype), x], -1)
    return x.reshape(*x.shape[:-1], -1, season)


def changes(x: Array, seen: Array, lag: int) -> tuple[Array, Array]:
    """Each step minus the one `lag` before it, and 1 where both were seen."""
    change, both = np.zeros((2, *x.shape), np.float32)
    np.multiply(seen[..., lag:], seen[..., :-lag], both[..., lag:])
    np.multiply(x[..., lag:] - x[..., :-lag], both[..., lag:], change[..., lag:])
    return change, both


def newest(x: Array, seen: Array, otherwise: Array | float) -> Array:
    """[rows, cycles, season] -> [rows, season]: the newest value seen at each phase."""
    if seen[:, -1].all():
        return x[:, -1]
    place = seen.shape[1] - 1 - seen[:, ::-1].argmax(1, keepdims=True)
    return np.where(seen.any(1), np.take_along_axis(x, place, 1)[:, 0], otherwise)


@lru_cache(maxsize=256)
def cycle_weights(count: int) -> Array:
    """[decays, cycles]."""
    weights = np.array(DECAYS)[:, None] ** np.arange(count)[::-1]
    return np.asarray(weights.clip(1e-4), np.float32)


def profiles(x: Array, seen: Array, season: int, otherwise: Array) -> Array:
    """[rows, decays, season]: the weighted means of each phase."""
    values = cycles(x, season)
    weights = cycle_weights(values.shape[1])
    sums = weights @ values + TINY * otherwise[:, None]
    return np.asarray(sums / (weights @ cycles(seen, season) + TINY))


def mean_of(change: Array, both: Array) -> Array:
    return np.asarray(change.sum(1, keepdims=True) / (both.sum(1, keepdims=True) + TINY))


def stacked(guides: list[Array], horizon: int) -> Array:
    """float32 [rows, guides, horizon], from guides that are [rows, horizon or 1]."""
    found = np.empty((len(guides[0]), len(guides), horizon), np.float32)
    for place, guide in enumerate(guides):
        found[:, place] = guide
    return found


def frame(values: Floats, season: int, horizon: int) -> Frame:
    """values: [rows, steps], with NaN in the holes and before a short history."""
    x, seen, centre, spread = standardize(values)
    turns, phase = np.divmod(np.arange(horizon), season)
    change, both = changes(x, seen, season)
    # The spread counts as one more error, which keeps the unit of an exact cycle above 0.
    unit = (np.abs(change).sum(1, keepdims=True) + 1) / (both.sum(1, keepdims=True) + 1)
    last = newest(x[..., None], seen[..., None], 0.0)
    cycle = newest(cycles(x, season), cycles(seen, season), last)
    base = cycle[:, phase]

    usual = profiles(x, seen, season, cycle) - cycle[:, None]
    levels = usual.mean(2, keepdims=True)
    shapes = (usual - levels)[:, :, phase]
    trend = mean_of(change, both)
    recent = np.s_[:, -max(season, 4) :]
    recent_trend = mean_of(change[recent], both[recent])
    weekly_profile = weekly_change = np.zeros_like(base)
    if (week := WEEK * season) + season <= x.shape[1]:
        weekly = profiles(x, seen, week, np.tile(cycle, WEEK))[:, 0]
        weekly_profile = weekly[:, np.arange(horizon) % week] - base
        last_week = np.s_[:, -week - season :]
        weekly_change = changes(x[last_week], seen[last_week], week)[0][:, week + phase]
    forecasts = [
        *levels.swapaxes(0, 1),
        *shapes.swapaxes(0, 1),
        last - base,
        change[:, -1:],
        trend * (turns + 1),
        recent_trend * (turns + 1),
        weekly_profile,
        weekly_change,
    ]
    scaled = stacked(forecasts, horizon)
    sizes = np.sqrt(np.square(scaled).mean(2)) / GUIDE_SIZE
    sizes[:, TRENDS] *= GUIDE_SIZE / LIMIT
    scaled /= np.maximum(unit, sizes)[..., None]
    # Constants that say how well the cycle, the last value and a trend explain this window.
    step, pairs = changes(x, seen, 1)
    fits = [
        np.log(unit) / 2,
        np.log((mean_of(np.abs(step), pairs) + 0.01) / (unit + 0.01)) / 2,
        np.abs(trend) / (mean_of(np.abs(change), both) + 1e-4),
        np.log(seen.mean(1, keepdims=True) + 1e-3) / 4,
    ]
    guides = np.concatenate([scaled, stacked(fits, horizon)], axis=1)

    history = np.empty((*x.shape, HISTORY_FEATURES), np.float32)
    history[..., 0], history[..., 1], history[..., 2] = x, change / unit, 1 - seen
    history.clip(-LIMIT, LIMIT, history)
    return Frame(centre + spread * base, spread * unit, history, guides.transpose(0, 2, 1))
