"""Sets the quantiles from the errors on held-out windows."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from seqserve.data.arrays import Floats
from seqserve.routes.forecast.trained.contract import LOWER_LEVELS, Calibration

from ...models.network import Network
from ..batching import Batch, as_batch
from .objective import BAND_TAIL, ForecastObjective, split_output

PARTS = 4  # of the horizon, each stretched on its own
NARROWEST = 1e-3
PRIOR_WINDOWS = 30  # what the training errors weigh, in held-out windows
TRAINING_BATCHES = 30


def calibrate(network: Network, objective: ForecastObjective, windows: float) -> Calibration:
    """`windows` counts the held-out horizons that do not overlap, since the errors within one rise
    and fall together. Few of them move the band only part way from the one that fits training.
    """
    rng = np.random.default_rng(0)
    training = [as_batch(objective.draw(rng)) for _ in range(TRAINING_BATCHES)]
    prior = fit_calibration(band_scores(network, training), 1.0, Calibration())
    if not objective.validation:
        return prior
    trust = windows / (windows + PRIOR_WINDOWS)
    return fit_calibration(band_scores(network, objective.validation), trust, prior)


@torch.no_grad()
def band_scores(network: Network, batches: list[Batch]) -> Floats:
    """[windows, horizon] of errors, where -1 and 1 are the edges of the network's band."""
    median, below, above = split_output(torch.cat([network(each)["forecast"] for each in batches]))
    target, weight = (torch.cat([each[name] for each in batches]) for name in ("target", "weight"))
    error = target - median
    scores = torch.where(weight > 0, error / torch.where(error < 0, below, above), torch.nan)
    return scores.double().numpy()


def fit_calibration(scores: Floats, trust: float, prior: Calibration) -> Calibration:
    """The result lies `trust` of the way from `prior` to the band that fits these errors."""
    horizon = scores.shape[1]
    widths = np.ones(min(PARTS, horizon))
    part_of = np.arange(horizon) * len(widths) // horizon
    for part in range(len(widths)):
        if len(sizes := not_nan(np.abs(scores[:, part_of == part]))):
            widths[part] = max(np.quantile(sizes, 1 - 2 * BAND_TAIL), NARROWEST)
    if not len(pooled := not_nan(scores / widths[part_of])):
        return prior

    def blend(fitted: Floats, own: ArrayLike) -> tuple[float, ...]:
        return tuple((trust * fitted + (1 - trust) * np.asarray(own)).tolist())

    tails = 1 - np.array(LOWER_LEVELS)
    below, above = (np.quantile(side * pooled, tails).clip(0) for side in (-1, 1))
    return Calibration(
        below=blend(below, prior.below),
        above=blend(above, prior.above),
        widths=blend(widths, prior.widths),
    )


def not_nan(values: Floats) -> Floats:
    return values[~np.isnan(values)]
