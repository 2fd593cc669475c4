"""Calibrates a trained forecaster's band on the validation part."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from seqserve.core.arrays import Floats
from seqserve.forecaster.quantiles import weigh_levels
from seqserve.forecaster.trained import LEVELS, LOWER_LEVELS, Calibration

from ...models.forecaster import Forecaster
from ..loop import Batch, as_batch
from .objective import BAND_TAIL, ForecastObjective, forecast_batches, join_labels, split_output

NARROWEST = 1e-3
PRIOR_WINDOWS = 30  # what the training errors weigh, in held-out windows
TRAINING_WINDOWS = 2000
STEP_ERRORS = 1000  # a step with fewer independent ones borrows those of its neighbours
MOST_NEIGHBOURS = 1 / 8  # of the horizon, on each side
THINNEST_STEP = 0.1  # of the fullest step's errors, for a step to be measured
CENSORED_ROUNDS, FEWEST_UNCENSORED = 4, 20
STRETCHES = np.geomspace(0.5, 2, 15)  # that may be needed for the means to add up
FULL_LEVERAGE = 0.25  # the percent by which the means move, for each percent of width


def calibrate(network: Forecaster, objective: ForecastObjective, windows: float) -> Calibration:
    """Sets the quantiles, step by step, from the errors at held-out origins.

    `windows` counts the held-out horizons that do not overlap, since the errors within one rise and
    fall together. Few of them move the band only part way from the one that fits training.
    In long series they may only widen it: smaller errors than in training show a calm spell.
    """
    rng = np.random.default_rng(0)
    training = [
        as_batch(objective.draw(rng)) for _ in range(TRAINING_WINDOWS // objective.batch_rows + 1)
    ]
    prior = fit_calibration(score_band(network, training), 0, Calibration(), trust=1)
    if not objective.validation:
        return prior
    scores = score_band(network, objective.validation)
    found = fit_calibration(scores, windows, prior, trust=weigh_held_out(windows))
    if objective.contract.profile:
        found = stretch_band(found, np.divide(prior.widths, found.widths).clip(1))
    return match_totals(found, network, objective, windows) if objective.contract.sparse else found


def carry_over_widths(
    calibration: Calibration, before: Forecaster, after: Forecaster, objective: ForecastObjective
) -> Calibration:
    """Gives the network `after` a refit the mean width that the band had at each step.

    No held-out errors are left to measure it by, and its own errors would make it too narrow.
    """
    if not objective.validation:
        return calibration
    old, new = (forecast_batches(each, objective.validation)[..., 1:] for each in (before, after))
    change = old.logsumexp(2) - new.logsumexp(2)
    return stretch_band(calibration, change.mean(0).exp().numpy())


def match_totals(
    calibration: Calibration, network: Forecaster, objective: ForecastObjective, windows: float
) -> Calibration:
    """Stretches the band of mostly-zero series until the means add up to the held-out values.

    Their median lies below 0, so a band of the usual width can still hold too little above it.
    Where the zeros are nights or weekends, the width hardly moves the means, and it is left alone.
    """
    if not objective.validation:
        return calibration
    held = objective.held
    counted = (held["weight"] > 0) & held["floor"].isfinite()
    outputs = split_output(forecast_batches(network, objective.validation), held)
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
    mass, sold = unit * weigh_levels(np.array(LEVELS)), (unit * (actual - floor)).sum()
    totals = [(mass * (median + each * offsets - floor).clip(0)).sum() for each in STRETCHES]
    if not (sold > 0 and totals[-1] > totals[0]):
        return calibration
    leverage = np.log(totals[-1] / max(totals[0], 1e-9 * sold)) / np.ptp(np.log(STRETCHES))
    trust = weigh_held_out(windows) * min(leverage / FULL_LEVERAGE, 1) ** 2
    return stretch_band(calibration, np.interp(sold, totals, STRETCHES) ** trust)


def weigh_held_out(windows: float) -> float:
    return windows / (windows + PRIOR_WINDOWS)


def stretch_band(calibration: Calibration, factors: ArrayLike) -> Calibration:
    widths = np.multiply(calibration.widths, factors)
    return calibration.model_copy(update={"widths": tuple(widths.tolist())})


def score_band(network: Forecaster, batches: list[Batch]) -> Floats:
    """Places the targets on a scale where -1 and 1 are the edges of the network's band.

    Gives [1, windows, horizon], with NaN where there is no value. For mostly-zero series, a second
    entry says where 0 lies.
    """
    labels = join_labels(batches)
    median, below, above = split_output(forecast_batches(network, batches), labels)
    errors = torch.stack([labels[name] - median for name in ("target", "floor") if name in labels])
    scores = errors / torch.where(errors < 0, below, above)
    return torch.where(labels["weight"] > 0, scores, torch.nan).double().numpy()


def find_quantile(scores: Floats, level: float, usual: float) -> float:
    """Finds a quantile of `score_band`'s errors, or gives `usual` where they say nothing.

    A forecast that stops at its floor shows nothing of how far below it the quantile lies, so
    only the others count. Which those are depends on the answer, hence the rounds.
    """
    errors, *floors = scores[:, ~np.isnan(scores[0])]
    if not floors:
        return float(np.quantile(errors, level)) if len(errors) else usual
    for _ in range(CENSORED_ROUNDS):
        if len(free := errors[floors[0] < usual]) >= FEWEST_UNCENSORED:
            usual = float(np.quantile(free, level))
    return usual


def fit_calibration(
    scores: Floats, windows: float, prior: Calibration, *, trust: float
) -> Calibration:
    """Moves the band `trust` of the way from `prior` to the one that fits these errors."""
    horizon = scores.shape[2]
    reach = int(min(STEP_ERRORS / (2 * windows + 1), MOST_NEIGHBOURS * horizon))
    # Neighbouring steps share most of their errors, so a few of them stand for the rest.
    knots = np.unique([*range(0, horizon, reach // 2 + 1), horizon - 1])
    near = {step: scores[..., max(0, step - reach) : step + reach + 1] for step in knots}
    counts = {step: np.count_nonzero(~np.isnan(each[0])) for step, each in near.items()}
    # Short series hold out less than a horizon. The steps past that keep the last width measured.
    enough = max(counts.values()) * THINNEST_STEP
    sizes = {
        step: find_quantile(each, 1 - BAND_TAIL, 1) - find_quantile(each, BAND_TAIL, -1)
        for step, each in near.items()
        if counts[step] >= enough
    }
    widths = np.interp(np.arange(horizon), list(sizes), list(sizes.values())).clip(NARROWEST) / 2
    pooled = scores / widths
    below = [-find_quantile(pooled, level, -prior.below[n]) for n, level in enumerate(LOWER_LEVELS)]
    above = [
        find_quantile(pooled, 1 - level, prior.above[n]) for n, level in enumerate(LOWER_LEVELS)
    ]

    def blend(fitted: ArrayLike, own: ArrayLike) -> tuple[float, ...]:
        return tuple((trust * np.clip(fitted, 0, None) + (1 - trust) * np.asarray(own)).tolist())

    return Calibration(
        below=blend(below, prior.below),
        above=blend(above, prior.above),
        widths=blend(widths, prior.widths),
    )
