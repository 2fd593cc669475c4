"""Padded batches, handled so that a row's bits do not depend on its padding."""

import numpy as np

from ...core.arrays import Array, Floats


def steps_from(values: Floats, lengths: Array, firsts: Array, count: int) -> Floats:
    """[rows, count, channels]: each row from its step `firsts` on, and NaN outside its length."""
    steps = firsts[:, None] + np.arange(count)
    found = values[np.arange(len(values))[:, None], steps.clip(0, values.shape[1] - 1)]
    found[(steps < 0) | (steps >= lengths[:, None])] = np.nan
    return np.asarray(found)


def sum_steps(values: Floats) -> Floats:
    """[rows, 1, channels], without NaN. In order, since pairwise sums depend on the padding."""
    return np.nancumsum(values, axis=1)[:, -1:]


def by_channel(values: Array) -> Array:
    """[items, steps, channels] -> [items * channels, steps]."""
    return np.ascontiguousarray(values.swapaxes(1, 2)).reshape(-1, values.shape[1])
