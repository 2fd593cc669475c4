"""What follows from a model's quantiles: other levels, moments, sums, bounds and the floor.

Each array of lines is [windows, lines, steps, channels].
"""

from functools import lru_cache
from statistics import NormalDist

import numpy as np

from ..core.arrays import Array, Floats

LEAST_CORRELATION = 0.25  # between the errors of two steps, where the band does not grow

Levels = tuple[float, ...]


def interpolate_levels(values: Floats, own: Levels, asked: Levels) -> Floats:
    """Turns a line for each of the model's own levels into one for each asked level."""
    below, above, share = find_neighbours(asked, own)
    low = values.take(below, axis=1)
    if share is None:
        return low
    high = values.take(above, axis=1)
    with np.errstate(invalid="ignore", over="ignore"):  # the route refuses what overflows
        return np.asarray(np.minimum(low + share * (high - low), high))


@lru_cache(maxsize=256)
def find_neighbours(asked: Levels, own: Levels) -> tuple[Array, Array, Floats | None]:
    """Finds the own levels on each side of those asked for, and how far between each lies."""
    places = np.interp(asked, own, np.arange(len(own)))
    below = places.astype(np.intp)
    share = (places - below)[:, None, None]
    return below, np.ceil(places).astype(np.intp), share if share.any() else None


def weigh_levels(levels: Floats) -> Floats:
    """Gives the share of probability that each level stands for."""
    edges = np.concatenate([[0], levels, [1]])
    widths = edges[2:] - edges[:-2]
    return np.asarray(widths / widths.sum())


def find_normal_scores(levels: Levels) -> Floats:
    return np.array([NormalDist().inv_cdf(level) for level in levels])[:, None, None]


def sum_in_order(values: Floats, axis: int) -> Floats:
    """Sums along an axis, and keeps it. The last bit of `np.sum` depends on the batch's shape."""
    return values.cumsum(axis).take([-1], axis)


def compute_moments(quantiles: Floats, levels: Levels, mean: Floats | None) -> Floats:
    """Gives two lines: the mean (the quantiles' average, unless given) and the deviation."""
    mass = weigh_levels(np.array(levels))[:, None, None]
    median = interpolate_levels(quantiles, levels, (0.5,))
    distances = quantiles - median
    shift = sum_in_order(mass * distances, 1)
    if mean is None:
        mean = median + shift
    else:  # what it has beyond the quantiles comes from rare values above the highest
        distances[:, -1:] += (mean - median - shift).clip(0) / mass[-1]
    variance = sum_in_order(mass * np.square(distances - (mean - median)), 1)
    # The levels leave out the tails: this is the share of a normal variance that they show.
    shown = float((mass * np.square(find_normal_scores(levels))).sum())
    return np.concatenate([mean, np.sqrt(variance / shown)], axis=1)


def pool_errors(sums: Floats, levels: Levels, kept: Floats, positive: Array) -> Floats:
    """Finds the quantiles, mean and deviation of a sum, from the sums of those of its parts.

    Quantiles add up only where the parts move together. Otherwise errors cancel, leaving the share
    `kept` of the deviation, and the shape tends to a normal one, or a gamma where `positive`.
    """
    quantiles, mean, deviation = sums[:, :-2], sums[:, -2:-1], kept * sums[:, -1:]
    # Wilson and Hilferty's cube, which is normal at a skew of 0.
    skew = np.where(positive & (mean > 0), deviation / np.maximum(3 * mean, 1e-300), 0).clip(0, 1)
    root = find_normal_scores(levels) - skew
    smooth = deviation * root * (1 + skew * root * (1 + skew * root / 3))
    together = kept * (quantiles - mean)
    found = mean + kept**2 * together + (1 - kept**2) * smooth
    found = np.where(kept < 1, np.where(positive, found.clip(0), found), quantiles)
    return np.concatenate([found, mean, deviation], axis=1)


def sum_over_horizon(
    lines: Floats, levels: Levels, positive: Array, first: Floats | None = None
) -> Floats:
    """Turns each step's quantiles, mean and deviation into those of their sum, as one step.

    A band that grows shows errors that persist, and so cancel less. The growth is measured from
    the `first` steps of the forecast, where `lines` are later ones.
    """
    steps = lines.shape[2]
    half, variance = max(steps // 2, 1), np.square(lines[:, -1:])
    early, late = sum_in_order(variance[:, :, :half], 2), sum_in_order(variance[:, :, -half:], 2)
    if first is not None:
        count = max(first.shape[2] // 2, 1)
        early = sum_in_order(np.square(first[:, -1:, :count]), 2) * (half / count)
        then = sum_in_order(np.square(first[:, -2:-1, :count]), 2) * (half / count)
        now = sum_in_order(np.square(lines[:, -2:-1, -half:]), 2)
        # A band that only widens with a peak shows no such errors.
        early *= np.where(positive & (then > 0), now / np.where(then > 0, then, 1), 1).clip(1)
    growth = (late - early).clip(0) / np.maximum(late, 1e-300)
    correlation = np.minimum(LEAST_CORRELATION + growth, 1)
    effective_steps = steps / (1 + (steps - 1) * correlation)
    found = pool_errors(sum_in_order(lines, 2), levels, effective_steps**-0.5, positive)

    # Where each step is likely to be 0, all of them may be.
    rising = np.array(levels)[:, None, None]
    always_zero = positive & (lines[:, :-2] == 0).all(2, keepdims=True)
    zero_chance = (always_zero * rising).max(1, keepdims=True) ** effective_steps
    found[:, :-2] = np.where(rising <= zero_chance, 0, found[:, :-2])
    return found


def is_never_negative(history: Floats) -> Array:
    """Marks the channels of [windows, steps, channels] with no value below zero, to suit lines."""
    return np.asarray(~(history < 0).any(1))[:, None, None]


def floor_at_zero(lines: Floats, history: Floats) -> Floats:
    """Applies the graphs' floor to lines that were made outside a graph.

    A band or a shift that starts from floored quantiles would be too narrow, so the runs that
    such lines come from are asked to `allow_negative`.
    """
    return np.where(is_never_negative(history) & (lines < 0), 0, lines)


def apply_bounds(own: Floats, levels: Levels, least: float | None, most: float | None) -> Floats:
    """Cuts a model's quantiles off at the bounds. Any mean after them loses what they do."""
    count = len(levels)
    cut = np.clip(own[:, :count], least, most)
    with np.errstate(invalid="ignore"):  # the route refuses what overflows
        lost = weigh_levels(np.array(levels))[:, None, None] * (cut - own[:, :count])
    return np.hstack([cut, np.clip(own[:, count:] + sum_in_order(lost, 1), least, most)])
