"""Sets the quantiles from the errors on held-out windows."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from seqserve.arrays import Floats
from seqserve.forecasting.contract import LOWER_LEVELS, USUAL_FACTORS, Calibration

from ..models.network import Network
from .forecast_objective import BAND_TAIL, ForecastObjective, split_output

PARTS = 4  # of the horizon, each stretched on its own
NARROWEST = 1e-3
PRIOR_VALUES = 30  # what the network's own band weighs, in held-out values


def calibrate(network: Network, objective: ForecastObjective, values: int) -> Calibration:
    """`values` counts the distinct values held out. Few of them move the band only part way."""
    if not objective.validation:
        return Calibration()
    median, below, above = split_output(torch.cat(objective.forecasts(network)))
    target, weight = objective.held_out().values()
    error = target - median
    scores = torch.where(weight > 0, error / torch.where(error < 0, below, above), torch.nan)
    return fit_calibration(scores.double().numpy(), values / (values + PRIOR_VALUES))


def fit_calibration(scores: Floats, trust: float) -> Calibration:
    """scores: [windows, horizon] of errors, where -1 and 1 are the edges of the network's band.

    The result lies `trust` of the way from that band to the one that fits these errors.
    """
    horizon = scores.shape[1]
    widths = np.ones(min(PARTS, horizon))
    part_of = np.arange(horizon) * len(widths) // horizon
    for part in range(len(widths)):
        if len(sizes := seen(np.abs(scores[:, part_of == part]))):
            widths[part] = max(np.quantile(sizes, 1 - 2 * BAND_TAIL), NARROWEST)
    if not len(pooled := seen(scores / widths[part_of])):
        return Calibration()

    def blend(fitted: Floats, own: ArrayLike) -> tuple[float, ...]:
        return tuple((trust * fitted + (1 - trust) * np.asarray(own)).tolist())

    tails = 1 - np.array(LOWER_LEVELS)
    below, above = (
        blend(np.quantile(side * pooled, tails).clip(0), USUAL_FACTORS) for side in (-1, 1)
    )
    return Calibration(below=below, above=above, widths=blend(widths, 1.0))


def seen(values: Floats) -> Floats:
    return values[~np.isnan(values)]
