"""What is fitted without gradients: the linear model before training, and the band after it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from seqserve.core.arrays import Array, Floats
from seqserve.forecaster.quantiles import level_mass
from seqserve.forecaster.trained import LEVELS, LOWER_LEVELS, Calibration

from ...graph.guides import CLASSICAL_GUIDES, GUIDES
from ...models.forecaster import Forecaster
from ...models.network import Network
from ..loop import Batch, as_batch
from .objective import BAND_TAIL, ForecastObjective, compute_losses, join_labels, split_output

WINDOWS = 10_000
DESIGN_CELLS = 12_000_000  # bounds time and memory
ROUNDS = 6
RIDGE = 10.0  # in training values
SMALLEST_ERROR = 0.1  # below it the loss is quadratic
CLASSICAL = [len(GUIDES) + CLASSICAL_GUIDES.index(name) for name in ("theta", "damped")]
CLEAR_GAIN = 0.04  # over the classical forecasts; a model that gains this much keeps half
LEAST_TRUST = 0.3


def make_curves(horizon: int) -> Array:
    """Makes four curves [horizon, 4]. Each weight changes along the horizon as a sum of them."""
    steps = np.arange(horizon)
    shapes = np.ones(horizon), np.exp(-steps / 2), np.exp(-steps / 12), steps / horizon
    return np.stack(shapes, axis=1, dtype=np.float32)


def fit_fixed_weights(
    network: Forecaster, objective: ForecastObjective, seed: int, *, classical: bool = False
) -> None:
    """Fits the readout's fixed weights: a linear model that the network then learns to correct.

    It minimizes the absolute error, by reweighted least squares on a sample of the training steps.

    With `classical` guides, a small file stays near their mean, and else near seasonal naive.
    """
    rng, shapes = np.random.default_rng(seed), make_curves(network.config.horizon)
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
    readout.fixed *= trust
    readout.fixed[..., CLASSICAL] += (1 - trust) / len(CLASSICAL)


NARROWEST = 1e-3
PRIOR_WINDOWS = 30  # what the training errors weigh, in held-out windows
TRAINING_WINDOWS = 2000
STEP_ERRORS = 1000  # a step with fewer independent ones borrows those of its neighbours
MOST_NEIGHBOURS = 1 / 8  # of the horizon, on each side
THINNEST_STEP = 0.1  # of the fullest step's errors, for a step to be measured
CENSORED_ROUNDS, FEWEST_UNCENSORED = 4, 20
STRETCHES = np.geomspace(0.5, 2, 15)  # that may be needed for the means to add up


@dataclass(frozen=True)
class BandScores:
    """Errors [windows, horizon], on a scale where -1 and 1 are the edges of the network's band."""

    errors: Floats  # NaN where there is no value
    floors: Floats | None = None  # where 0 lies, for a model of mostly-zero series

    @property
    def count(self) -> int:
        return int(np.count_nonzero(~np.isnan(self.errors)))

    def steps(self, steps: slice) -> Self:
        floors = None if self.floors is None else self.floors[:, steps]
        return type(self)(self.errors[:, steps], floors)

    def divide_by(self, widths: Floats) -> Self:
        floors = None if self.floors is None else self.floors / widths
        return type(self)(self.errors / widths, floors)

    def quantile(self, level: float, usual: float) -> float:
        """Finds a quantile of the errors, or gives `usual` where they say nothing.

        A forecast that stops at its floor shows nothing of how far below it the quantile lies, so
        only the others count. Which those are depends on the answer, hence the rounds.
        """
        seen = ~np.isnan(self.errors)
        if self.floors is None:
            return float(np.quantile(self.errors[seen], level)) if seen.any() else usual
        for _ in range(CENSORED_ROUNDS):
            if len(free := self.errors[seen & (self.floors < usual)]) >= FEWEST_UNCENSORED:
                usual = float(np.quantile(free, level))
        return usual


def calibrate(network: Network, objective: ForecastObjective, windows: float) -> Calibration:
    """Sets the quantiles, step by step, from the errors at held-out origins.

    `windows` counts the held-out horizons that do not overlap, since the errors within one rise and
    fall together. Few of them move the band only part way from the one that fits training.
    """
    rng = np.random.default_rng(0)
    training = [
        as_batch(objective.draw(rng)) for _ in range(TRAINING_WINDOWS // objective.batch_rows + 1)
    ]
    prior = fit_calibration(score_band(network, training), 0, Calibration(), trust=1)
    if not objective.validation:
        return prior
    scores = score_band(network, objective.validation)
    return fit_calibration(scores, windows, prior, trust=weigh_held_out(windows))


def carry_over_widths(
    calibration: Calibration, before: Network, after: Network, objective: ForecastObjective
) -> Calibration:
    """Gives the network `after` a refit the mean width that the band had at each step.

    No held-out errors are left to measure it by, and its own errors would make it too narrow.
    """
    if not objective.validation:
        return calibration
    old, new = (torch.cat(objective.forecasts(each))[..., 1:] for each in (before, after))
    change = old.logsumexp(2) - new.logsumexp(2)
    return stretch_band(calibration, change.mean(0).exp().numpy())


def match_totals(
    calibration: Calibration, network: Network, objective: ForecastObjective, windows: float
) -> Calibration:
    """Stretches the band of mostly-zero series until the means add up to the held-out values.

    Their median lies below 0, so a band of the usual width can still hold too little above it.
    """
    if not objective.validation:
        return calibration
    held = objective.join_validation()
    counted = (held["weight"] > 0) & held["floor"].isfinite()
    outputs = split_output(torch.cat(objective.forecasts(network)), held)
    median, below, above, actual, floor, unit, width = (
        each.expand_as(counted)[counted][:, None].double().numpy()
        for each in (
            *outputs,
            *(held[name] for name in ("target", "floor", "unit")),
            torch.tensor(calibration.widths),
        )
    )
    factors = calibration.factors
    offsets = width * factors * np.where(factors < 0, below, above)  # [values, levels]
    mass, sold = unit * level_mass(np.array(LEVELS)), (unit * (actual - floor)).sum()
    totals = [(mass * (median + each * offsets - floor).clip(0)).sum() for each in STRETCHES]
    found = np.interp(sold, totals, STRETCHES) if sold > 0 else 1
    return stretch_band(calibration, found ** weigh_held_out(windows))


def weigh_held_out(windows: float) -> float:
    return windows / (windows + PRIOR_WINDOWS)


def stretch_band(calibration: Calibration, factors: ArrayLike) -> Calibration:
    widths = np.multiply(calibration.widths, factors)
    return calibration.model_copy(update={"widths": tuple(widths.tolist())})


@torch.no_grad()
def score_band(network: Network, batches: list[Batch]) -> BandScores:
    labels = join_labels(batches)
    forecast = torch.cat([network(each)["forecast"] for each in batches])
    median, below, above = split_output(forecast, labels)

    def scores(name: str) -> Floats:
        error = labels[name] - median
        found = error / torch.where(error < 0, below, above)
        return torch.where(labels["weight"] > 0, found, torch.nan).double().numpy()

    return BandScores(scores("target"), scores("floor") if "floor" in labels else None)


def fit_calibration(
    scores: BandScores, windows: float, prior: Calibration, *, trust: float
) -> Calibration:
    """Moves the band `trust` of the way from `prior` to the one that fits these errors."""
    horizon = scores.errors.shape[1]
    reach = int(min(STEP_ERRORS / (2 * windows + 1), MOST_NEIGHBOURS * horizon))
    # Neighbouring steps share most of their errors, so a few of them stand for the rest.
    knots = np.unique([*range(0, horizon, reach // 2 + 1), horizon - 1])
    near = {step: scores.steps(slice(max(0, step - reach), step + reach + 1)) for step in knots}
    # Short series hold out less than a horizon. The steps past that keep the last width measured.
    enough = max(each.count for each in near.values()) * THINNEST_STEP
    sizes = {
        step: each.quantile(1 - BAND_TAIL, 1) - each.quantile(BAND_TAIL, -1)
        for step, each in near.items()
        if each.count >= enough
    }
    widths = np.interp(np.arange(horizon), list(sizes), list(sizes.values())).clip(NARROWEST) / 2
    pooled = scores.divide_by(widths)
    below = [
        -pooled.quantile(*each) for each in zip(LOWER_LEVELS, np.negative(prior.below), strict=True)
    ]
    above = [
        pooled.quantile(1 - level, usual)
        for level, usual in zip(LOWER_LEVELS, prior.above, strict=True)
    ]

    def blend(fitted: ArrayLike, own: ArrayLike) -> tuple[float, ...]:
        return tuple((trust * np.clip(fitted, 0, None) + (1 - trust) * np.asarray(own)).tolist())

    return Calibration(
        below=blend(below, prior.below),
        above=blend(above, prior.above),
        widths=blend(widths, prior.widths),
    )
