"""Fits the models that read single steps, before the Transformer: the linear one, and a network."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ...graph.guides import CLASSICAL_GUIDES, GUIDES
from ...models.forecaster import FIRST_DISTANCE, Forecaster, make_curves
from ...models.network import Network
from ..loop import Batch, Objective, as_batch, fit
from ..settings import TrainingConfig, override
from .objective import SHARES, ForecastObjective, compute_losses

WINDOWS = 10_000
DESIGN_CELLS = 12_000_000  # bounds time and memory
ROUNDS = 6
RIDGE = 10.0  # in training values
SMALLEST_ERROR = 0.1  # below it the loss is quadratic
CLASSICAL = [len(GUIDES) + CLASSICAL_GUIDES.index(name) for name in ("theta", "damped")]
CLEAR_GAIN = 0.04  # over the classical forecasts; a model that gains this much keeps half
LEAST_TRUST = 0.3
STEP_BATCH = 1024
STEP_TRAINING = {"learning_rate": 6e-3, "schedule": "linear", "accumulation": 1}


class StepSample(Objective):
    """Single steps of the training windows, drawn once, and the step network's loss on them."""

    steps_per_epoch = 125

    def __init__(self, network: Forecaster, objective: ForecastObjective, seed: int) -> None:
        self.values, self.curves = objective.values, make_curves(network.config.horizon).numpy()
        self.terms = self.curves.shape[1] * network.config.future_features  # of the linear model
        rng, parts = np.random.default_rng(seed), []
        batches = min(WINDOWS, 8 * objective.values) // objective.batch_rows + 1
        for _ in range(batches):
            batch = objective.draw(rng)
            counted = rng.permutation(np.argwhere(batch["weight"]))
            rows, steps = counted[: DESIGN_CELLS // self.terms // batches + 1].T
            names = batch.keys() & {"future", "target", "weight", "floor"}
            own = {name: batch[name][rows, steps] for name in names}
            parts.append(own | {"widening": batch["widening"][rows, 0], "steps": steps})
        self.arrays = {name: np.concatenate([each[name] for each in parts]) for name in parts[0]}

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        shape = self.steps_per_epoch, STEP_BATCH, 1
        for rows in rng.integers(len(self.arrays["steps"]), size=shape):
            yield as_batch({name: each.take(rows, 0) for name, each in self.arrays.items()})

    def loss(self, network: Network, batch: Batch) -> Tensor:
        assert isinstance(network, Forecaster) and network.steps
        inputs = batch["future"], batch["steps"]
        linear = network.apply_linear_model(*inputs)[..., None]
        start = torch.nn.functional.pad(linear, (0, 2), value=FIRST_DISTANCE)
        return compute_losses(start + network.steps(*inputs), batch)[0]

    def validate(self, network: Network) -> None:
        return None


def fit_fixed_weights(network: Forecaster, sample: StepSample, *, classical: bool = False) -> None:
    """Fits the readout's fixed weights: a linear model that the networks then learn to correct.

    It minimizes the absolute error, by reweighted least squares.

    With `classical` guides, a small file stays near their mean, and else near seasonal naive.
    """
    future, steps, target, weight = (
        sample.arrays[name] for name in ("future", "steps", "target", "weight")
    )
    design = (sample.curves[steps, :, None] * future[:, None]).reshape(-1, sample.terms)
    ridge = np.eye(sample.terms) * (RIDGE * len(target) / sample.values + 1e-3)
    prior, found = np.zeros((2, sample.terms), np.float32)
    if classical:
        prior[CLASSICAL] = 1 / len(CLASSICAL)
    target = target - design @ prior
    for _ in range(ROUNDS):
        roots = np.sqrt(weight / np.abs(target - design @ found).clip(SMALLEST_ERROR))
        rows = design * roots[:, None]
        found = np.linalg.solve(rows.T @ rows + ridge, (roots * target) @ rows).astype(np.float32)
    weights = sample.curves @ (prior + found).reshape(sample.curves.shape[1], -1)
    network.head.readout.fixed.flatten(0, 1)[: len(weights)] = torch.from_numpy(weights)


def fit_step_network(network: Forecaster, sample: StepSample, config: TrainingConfig) -> None:
    """Trains the step network alone, and leaves it frozen.

    An update costs a tenth of the Transformer's, and its steps come from many more windows.
    """
    assert network.steps
    network.requires_grad_(False)
    network.steps.requires_grad_()
    fit(network, sample, override(config, STEP_TRAINING))
    network.requires_grad_()
    network.steps.requires_grad_(False)


@torch.no_grad()
def choose_step_share(network: Forecaster, objective: ForecastObjective) -> float:
    """Chooses how much of the step network's correction to keep, before the Transformer trains."""
    if not objective.validation:
        return 1.0
    linear = [network.apply_linear_model(each["future"]) for each in objective.validation]
    forecast = torch.cat(objective.forecasts(network))
    return objective.score_shares(forecast, torch.cat(linear), SHARES)["correction"]


def choose_network_weight(network: Forecaster, objective: ForecastObjective) -> float:
    """Chooses how much of the way from the classical forecasts to the network's own to go.

    A small gain on validation is often a pattern of those years alone, and a mean of the two then
    does better later. A large gain is kept whole.
    """
    if not objective.validation:
        return 1.0
    forecast, held = torch.cat(objective.forecasts(network)), objective.join_validation()
    own = compute_losses(forecast, held)[1].item()
    forecast[..., 0] = torch.cat(
        [each["future"][..., CLASSICAL].mean(2) for each in objective.validation]
    )
    classical = compute_losses(forecast, held)[1].item()
    gain = max(0, 1 - own / classical) if classical else 0
    return max(LEAST_TRUST, gain**2 / (gain**2 + CLEAR_GAIN**2))


@torch.no_grad()
def lean_to_classical(network: Forecaster, trust: float) -> None:
    if trust == 1:  # the network may have no such guides
        return
    readout = network.head.readout
    readout.scale_correction(trust)
    if network.steps:
        network.steps.scale_correction(trust)
    readout.fixed *= trust
    readout.fixed[..., CLASSICAL] += (1 - trust) / len(CLASSICAL)
