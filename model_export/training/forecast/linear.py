"""Fits the readout's fixed weights, a linear model that the network then learns to correct."""

import numpy as np
import torch

from seqserve.data.arrays import Array

from ...graph.framing.forecast.guides import CLASSICAL_GUIDES, GUIDES
from ...models.forecaster import Forecaster
from .objective import ForecastObjective

BATCHES = 100
DESIGN_CELLS = 12_000_000  # bounds time and memory
ROUNDS = 6
RIDGE = 10.0  # in training values
SMALLEST_ERROR = 0.1  # below it the loss is quadratic


def curves(horizon: int) -> Array:
    """[horizon, 4]. Each weight changes along the horizon as a sum of these."""
    steps = np.arange(horizon)
    shapes = np.ones(horizon), np.exp(-steps / 2), np.exp(-steps / 12), steps / horizon
    return np.stack(shapes, axis=1, dtype=np.float32)


def fit_fixed_weights(
    network: Forecaster, objective: ForecastObjective, seed: int, *, classical: bool = False
) -> None:
    """Least absolute error, by reweighted least squares, on a sample of the training steps.

    With `classical` guides, a small file stays near their mean, and else near seasonal naive.
    """
    rng, shapes = np.random.default_rng(seed), curves(network.config.horizon)
    size = shapes.shape[1] * network.config.future_features
    samples = []
    for _ in range(BATCHES):
        batch = objective.draw(rng)
        counted = rng.permutation(np.argwhere(batch["weight"]))
        rows, steps = counted[: DESIGN_CELLS // size // BATCHES + 1].T
        terms = shapes[steps, :, None] * batch["future"][rows, steps, None]
        samples.append(
            (terms.reshape(-1, size), *(batch[n][rows, steps] for n in ("target", "weight")))
        )
    design, target, weight = map(np.concatenate, zip(*samples, strict=True))
    ridge = np.eye(size) * (RIDGE * len(target) / objective.values + 1e-3)
    prior, found = np.zeros((2, size), np.float32)
    if classical:
        prior[[len(GUIDES) + CLASSICAL_GUIDES.index(name) for name in ("theta", "damped")]] = 0.5
    target = target - design @ prior
    for _ in range(ROUNDS):
        weighted = design.T * (weight / np.abs(target - design @ found).clip(SMALLEST_ERROR))
        found = np.linalg.solve(weighted @ design + ridge, weighted @ target).astype(np.float32)
    weights = shapes @ (prior + found).reshape(shapes.shape[1], -1)
    network.head.readout.fixed.flatten(0, 1)[: len(weights)] = torch.from_numpy(weights)
