"""Brings a sequence to the range that the network reads, in float64."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import PositiveFloat

from ...data.arrays import Array, Floats
from ...data.errors import InputError
from ...data.record import Record

LARGEST_VALUE = 1e100
# Items between these multiples of the usual amplitude keep theirs. Others are drawn in on a log
# scale, so that a signal 1,000 times as loud or as faint still shows its shape and its size.
QUIET, LOUD, SLOPE = 0.5, 2.0, 0.25
SILENT = 1e-7  # below this there is only rounding noise
FARTHEST_LEVEL = 20.0  # in training standard deviations


class Statistics(Record):
    """Of the training part, one number a channel."""

    mean: tuple[float, ...]
    std: tuple[PositiveFloat, ...]
    amplitude: tuple[PositiveFloat, ...]  # the usual standard deviation within one item

    @classmethod
    def measure(cls, items: Sequence[Floats]) -> Self:
        """`items` are [steps, channels], with no missing values."""
        steps = np.array([len(item) for item in items])
        levels = np.stack([item.mean(0) for item in items])
        variances = np.stack([item.var(0) for item in items])
        mean = np.average(levels, 0, steps)
        std = np.sqrt(np.average(variances + (levels - mean) ** 2, 0, steps))
        std = np.where(std > 1e-13 * np.abs(mean) + 1e-100, std, 1.0)
        amplitude = np.sqrt(np.median(variances, 0))
        amplitude = np.where(amplitude > 1e-6 * std, amplitude, std)
        return cls(mean=mean.tolist(), std=std.tolist(), amplitude=amplitude.tolist())


class Scaler:
    """An item's level is scaled by the spread of all values, and its shape by `amplitude`."""

    def __init__(self, statistics: Statistics) -> None:
        self.mean, self.std = np.array(statistics.mean), np.array(statistics.std)
        self.amplitude = np.array(statistics.amplitude)
        self.first = statistics.mean[0], statistics.std[0], statistics.amplitude[0]

    def __call__(self, values: Floats) -> tuple[Array, Sequence[float]]:
        """float32 [steps, channels], and each channel's mean in training z-scores.

        `values` are finite and at most `LARGEST_VALUE` in size.
        """
        steps, channels = values.shape
        if channels == 1:  # the same sums on plain floats, which halves the time of a request
            mean, std, amplitude = self.first
            centre = float(np.add.reduce(values, None)) / steps
            shape = values - centre
            shape *= gain(math.sqrt(np.vdot(shape, shape) / steps) / amplitude) / amplitude
            level = max(-FARTHEST_LEVEL, min(FARTHEST_LEVEL, (centre - mean) / std))
            shape += level
            return shape.astype(np.float32), [level]
        values = np.ascontiguousarray(values)  # sums in one order, whatever form the item had
        centres = np.add.reduce(values) / steps
        shape = values - centres
        shape /= self.amplitude
        shape *= gain(math.sqrt(np.vdot(shape, shape) / shape.size))
        levels = ((centres - self.mean) / self.std).clip(-FARTHEST_LEVEL, FARTHEST_LEVEL)
        shape += levels
        return shape.astype(np.float32), levels.tolist()


def gain(size: float) -> float:
    """The factor for an item whose amplitude is `size` times the usual one."""
    if size > LOUD:
        size = min(size, 1e300)
        return LOUD * (1 + SLOPE * math.log(size / LOUD)) / size
    if size < QUIET:
        size = max(size, SILENT)
        return QUIET / (1 - SLOPE * math.log(size / QUIET)) / size
    return 1.0


def complete(values: Floats, fallback: Floats) -> tuple[Floats, int]:
    """The values with gaps filled by straight lines, and how many were missing.

    A channel with no value at all takes its `fallback`.
    """
    if np.vdot(values, values) <= LARGEST_VALUE**2:  # False for NaN too
        return values, 0
    missing = np.isnan(values)
    if missing.all():
        raise InputError("every value is missing. Give at least one number.")
    if (largest := np.nanmax(np.abs(values))) > LARGEST_VALUE:
        raise InputError(f"a value has size {largest:g}. The limit is {LARGEST_VALUE:g}.")
    values, steps = values.copy(), np.arange(len(values))
    for channel in np.flatnonzero(missing.any(0)):
        known = ~missing[:, channel]
        values[:, channel] = (
            np.interp(steps, steps[known], values[known, channel])
            if known.any()
            else fallback[channel]
        )
    return values, int(missing.sum())
