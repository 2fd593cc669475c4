"""Sets the quantiles from the errors on held-out windows."""

import numpy as np
import torch

from seqserve.arrays import Floats
from seqserve.forecasting.contract import LOWER_LEVELS, USUAL_FACTORS, Calibration

from ..models.network import Network
from .forecast_objective import BAND_TAIL, ForecastObjective, split_output

PARTS = 4  # of the horizon, each stretched on its own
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
    """scores: [windows, horizon] of errors, where -1 and 1 are the edges of the network's band."""
    horizon = scores.shape[1]
    parts = min(PARTS, horizon)
    part_of = np.arange(horizon) * parts // horizon
    widths = np.ones(parts)
    for part in range(parts):
        if len(sizes := seen(np.abs(scores[:, part_of == part]))):
            widths[part] += trust * (np.quantile(sizes, 1 - 2 * BAND_TAIL) - 1)
    if not len(pooled := seen(scores / widths[part_of])):
        return Calibration()
    tails = 1 - np.array(LOWER_LEVELS)
    # Which side the errors fell on is much less certain than their size, so it needs more values.
    below, above = (
        np.array(USUAL_FACTORS) * (1 - trust**PARTS)
        + np.quantile(side * pooled, tails).clip(0) * trust**PARTS
        for side in (-1, 1)
    )
    return Calibration(below=below.tolist(), above=above.tolist(), widths=widths.tolist())


def seen(values: Floats) -> Floats:
    return values[~np.isnan(values)]
