"""Fits the readout's fixed weights, a linear model that the network then learns to correct."""

import numpy as np
import torch

from seqserve.core.arrays import Array

from ...graph.framing.forecast.guides import CLASSICAL_GUIDES, GUIDES
from ...models.forecast.forecaster import Forecaster
from .objective import ForecastObjective, errors_of

WINDOWS = 10_000
DESIGN_CELLS = 12_000_000  # bounds time and memory
ROUNDS = 6
RIDGE = 10.0  # in training values
SMALLEST_ERROR = 0.1  # below it the loss is quadratic
CLASSICAL = [len(GUIDES) + CLASSICAL_GUIDES.index(name) for name in ("theta", "damped")]
CLEAR_GAIN = 0.04  # over the classical forecasts; a model that gains this much keeps half
LEAST_TRUST = 0.3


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
    samples, batches = [], min(WINDOWS, 8 * objective.values) // objective.batch_rows + 1
    for _ in range(batches):
        batch = objective.draw(rng)
        counted = rng.permutation(np.argwhere(batch["weight"]))
        rows, steps = counted[: DESIGN_CELLS // size // batches + 1].T
        terms = shapes[steps, :, None] * batch["future"][rows, steps, None]
        samples.append(
            (terms.reshape(-1, size), *(batch[n][rows, steps] for n in ("target", "weight")))
        )
    design, target, weight = map(np.concatenate, zip(*samples, strict=True))
    ridge = np.eye(size) * (RIDGE * len(target) / objective.values + 1e-3)
    prior, found = np.zeros((2, size), np.float32)
    if classical:
        prior[CLASSICAL] = 1 / len(CLASSICAL)
    target = target - design @ prior
    for _ in range(ROUNDS):
        weighted = design.T * (weight / np.abs(target - design @ found).clip(SMALLEST_ERROR))
        found = np.linalg.solve(weighted @ design + ridge, weighted @ target).astype(np.float32)
    weights = shapes @ (prior + found).reshape(shapes.shape[1], -1)
    network.head.readout.fixed.flatten(0, 1)[: len(weights)] = torch.from_numpy(weights)


def trust_in(network: Forecaster, objective: ForecastObjective) -> float:
    """How much of the way from the classical forecasts to the network's own to go.

    A small gain on validation is often a pattern of those years alone, and a mean of the two then
    does better later. A large gain is kept whole.
    """
    if not objective.validation:
        return 1.0
    forecast, held = torch.cat(objective.forecasts(network)), objective.held_out()
    own = errors_of(forecast, held)[1].item()
    forecast[..., 0] = torch.cat(
        [each["future"][..., CLASSICAL].mean(2) for each in objective.validation]
    )
    classical = errors_of(forecast, held)[1].item()
    gain = max(0, 1 - own / classical) if classical else 0
    return max(LEAST_TRUST, gain**2 / (gain**2 + CLEAR_GAIN**2))


@torch.no_grad()
def lean_to_classical(network: Forecaster, trust: float) -> None:
    if trust == 1:  # the network may have no such guides
        return
    readout = network.head.readout
    readout.scale_correction(trust)
    readout.fixed *= trust
    readout.fixed[..., CLASSICAL] += (1 - trust) / len(CLASSICAL)
