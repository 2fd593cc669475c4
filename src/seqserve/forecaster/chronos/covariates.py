"""Covariates as further channels, the way Chronos-2 was given them."""

import numpy as np

from ...core.arrays import Array, Floats
from ...core.windows import Windows


def with_covariates(windows: Windows, targets: Floats, horizon: int) -> tuple[Floats, Floats]:
    """The past [windows, steps, channels] and the future [windows, horizon, channels].

    The targets come first. What is not known of the future is NaN.
    """
    panel, (count, steps, first) = windows.panel, targets.shape
    columns = panel.past | panel.future
    channels = np.full((count, steps + horizon, first + len(columns)), np.nan)
    channels[:, :steps, :first] = targets
    for place, (name, column) in enumerate(columns.items(), first):
        cells = windows.past(column, steps)
        if name in panel.future:
            cells = np.concatenate([cells, windows.ahead(name, horizon)], axis=1)
        if column.dtype == object:
            cells = encode_category(cells, targets, windows.lengths)
        channels[:, : cells.shape[1], place] = cells
    return np.ascontiguousarray(channels[:, :steps]), channels[:, steps:]


def encode_category(cells: Array, targets: Floats, lengths: Array) -> Floats:
    """[windows, steps and any more] of text as numbers. `targets`: [windows, steps, channels].

    With one target, a category stands for that target's smoothed mean in it. With several, it
    stands for its place in the alphabet, among those in its window. Missing is a category too.
    """
    count, steps, channels = targets.shape
    flat = cells.ravel().tolist()
    names = [*sorted(set(flat) - {None}), None]
    places = {name: place for place, name in enumerate(names)}
    firsts = np.arange(count)[:, None] * len(names)  # so that each window has keys of its own
    keys = firsts + np.fromiter(map(places.__getitem__, flat), np.int64).reshape(cells.shape)
    real = np.arange(steps) < lengths[:, None]
    present = np.union1d(keys[:, :steps][real], firsts + places[None])
    slots = present.searchsorted(keys)
    unseen = present[slots] != keys
    if channels > 1:
        return np.where(unseen, np.nan, slots - present.searchsorted(firsts))
    known = real & ~np.isnan(targets[..., 0])
    values, rows, own = targets[..., 0][known], known.nonzero()[0], slots[:, :steps][known]
    means = (np.bincount(rows, values, count) / known.sum(1).clip(1))[:, None]
    sums, counts = np.bincount(own, values, len(present)), np.bincount(own, None, len(present))
    return np.asarray(np.where(unseen, means, (sums[slots] + means) / (counts[slots] + 1)))
