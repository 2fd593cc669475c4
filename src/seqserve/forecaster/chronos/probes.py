"""Made-up series of many kinds, for checking a pretrained forecaster that comes with no data."""

import numpy as np


def made_up_series() -> list[list[float | None]]:
    """Each has 40 steps or more, but the last."""
    rng = np.random.default_rng(0)
    t = np.arange(700)
    day, week = np.sin(2 * np.pi * t / 24), np.sin(2 * np.pi * t / 168)
    noise = rng.normal(size=(4, len(t)))
    kinds = [
        (100 + t / 2 + 15 * np.sin(2 * np.pi * t / 12))[:60],
        50 + 12 * day + 5 * day**2 + 6 * week + noise[0],
        (20 + noise[1].cumsum())[:300],
        np.where(t % 7 < 5, 30 + 3 * noise[2], 8)[:200],
        (rng.poisson(4, len(t)) * (rng.random(len(t)) < 0.2))[:120],
        (np.exp(t / 60) * (1 + 0.2 * np.cos(2 * np.pi * t / 4)))[:90],
        np.where(rng.random(len(t)) < 0.15, np.nan, np.maximum(day, 0) * (9 + noise[3]))[:400],
        np.where(t < 100, 3.0, 7.0)[:150],
        np.array([5.0, 7, 6, 8, 7, 9, 8]),
    ]
    return [[None if np.isnan(x) else round(float(x), 2) for x in each] for each in kinds]
