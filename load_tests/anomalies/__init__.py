"""Benchmarks of `/anomalies`: `accuracy` and `speed`."""

import numpy as np

from seqserve.core.arrays import Floats


def seasonal_noise(count: int, steps: int, season: float, amplitude: float = 5) -> Floats:
    """[count, steps]: a sine in any phase, with standard normal noise."""
    rng = np.random.default_rng(0)
    angles = 2 * np.pi * (np.arange(steps) / season + rng.random((count, 1)))
    return 50 + amplitude * np.sin(angles) + rng.normal(size=(count, steps))
