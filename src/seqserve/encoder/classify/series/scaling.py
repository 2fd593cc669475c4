"""What training measures of its series, for the graph to scale by."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import PositiveFloat

from ....core.arrays import Floats
from ....core.record import Record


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
