"""Generated tasks. Each gives values [items, steps], where NaN is padding, and class numbers."""

import numpy as np

from seqserve.core.arrays import Array, Floats

Task = tuple[Floats, Array]
EVENT_PLACES = (0.3, 0.8)  # shares of the length


def modulated_waves(count: int, seed: int, steps: int = 256) -> Task:
    """Sine against square, with a period of 12 to 32 steps; amplitude and frequency both swing."""
    rng, classes = np.random.default_rng(seed), np.arange(count) % 2

    def swing(depth: float) -> Floats:
        turns = np.arange(steps) / rng.uniform(48, 200, (count, 1)) + rng.random((count, 1))
        return np.asarray(1 + depth * np.sin(2 * np.pi * turns))

    turns = (swing(0.3) / rng.uniform(12, 32, (count, 1))).cumsum(1) + rng.random((count, 1))
    waves = np.sin(2 * np.pi * turns)
    waves = np.where(classes[:, None], np.sign(waves), waves) * swing(0.5)
    return waves * rng.uniform(0.5, 1.5, (count, 1)) + rng.normal(0, 0.2, waves.shape), classes


def two_events(count: int, seed: int, steps: int = 1000) -> Task:
    """Two bumps in noise, each up or down. The class is whether they agree: one says nothing."""
    rng = np.random.default_rng(seed)
    signs = rng.choice([-1, 1], (2, count, 1))
    values = rng.normal(0, 0.3, (count, steps))
    for place, sign in zip(EVENT_PLACES, signs, strict=True):
        centres = place * steps + rng.uniform(-20, 20, (count, 1))
        bump = np.exp(-0.5 * ((np.arange(steps) - centres) / 5) ** 2)
        values += sign * rng.uniform(1.2, 2, (count, 1)) * bump
    return values, (signs[0] == signs[1])[:, 0].astype(int)


def shapes(count: int, seed: int, *, classes: int, steps: int, shortest: int | None = None) -> Task:
    """Each class is a random curve. An item is its curve, warped in time, scaled, and in noise."""
    knots = 16
    curves = np.random.default_rng([classes, steps]).normal(0, 1, (classes, knots))
    rng, targets = np.random.default_rng(seed), np.arange(count) % classes
    values = np.full((count, steps), np.nan)
    for row, target in zip(values, targets, strict=True):
        length = rng.integers(shortest or steps, steps + 1)
        moments = rng.uniform(0.4, 1.6, knots).cumsum()
        heights = curves[target] * rng.uniform(0.7, 1.3) + rng.normal(0, 0.5, knots)
        curve = np.interp(np.linspace(moments[0], moments[-1], length), moments, heights)
        row[:length] = curve + rng.normal(0, 0.4, length)
    return values, targets
