"""Sets the quantiles, step by step, from the errors at held-out origins."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from seqserve.data.arrays import Floats
from seqserve.routes.forecast.trained.contract import LOWER_LEVELS, Calibration

from ...models.network import Network
from ..batching import Batch, as_batch
from .objective import BAND_TAIL, ForecastObjective, labels_of, split_output

NARROWEST = 1e-3
PRIOR_WINDOWS = 30  # what the training errors weigh, in held-out windows
TRAINING_WINDOWS = 2000
STEP_ERRORS = 1000  # a step with fewer independent ones borrows those of its neighbours
MOST_NEIGHBOURS = 1 / 8  # of the horizon, on each side
CENSORED_ROUNDS, FEWEST_UNCENSORED = 4, 20


@dataclass(frozen=True)
class BandScores:
    """[windows, horizon], on a scale where -1 and 1 are the edges of the network's band."""

    errors: Floats  # NaN where there is no value
    floors: Floats | None = None  # where 0 lies, for a model of mostly-zero series

    def steps(self, steps: slice) -> Self:
        floors = None if self.floors is None else self.floors[:, steps]
        return type(self)(self.errors[:, steps], floors)

    def over(self, widths: Floats) -> Self:
        floors = None if self.floors is None else self.floors / widths
        return type(self)(self.errors / widths, floors)

    def quantile(self, level: float, usual: float) -> float:
        """`usual` is the answer where the errors say nothing.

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
    """`windows` counts the held-out horizons that do not overlap, since the errors within one rise
    and fall together. Few of them move the band only part way from the one that fits training.
    """
    rng = np.random.default_rng(0)
    training = [
        as_batch(objective.draw(rng)) for _ in range(TRAINING_WINDOWS // objective.batch_rows + 1)
    ]
    prior = fit_calibration(band_scores(network, training), 0, Calibration(), trust=1)
    if not objective.validation:
        return prior
    trust = windows / (windows + PRIOR_WINDOWS)
    return fit_calibration(band_scores(network, objective.validation), windows, prior, trust=trust)


def carried_over(
    calibration: Calibration, before: Network, after: Network, objective: ForecastObjective
) -> Calibration:
    """For the network `after` a refit: keeps the mean width that the band had at each step.

    No held-out errors are left to measure it by, and its own errors would make it too narrow.
    """
    if not objective.validation:
        return calibration
    old, new = (torch.cat(objective.forecasts(each))[..., 1:] for each in (before, after))
    change = old.logsumexp(2) - new.logsumexp(2)
    widths = np.array(calibration.widths) * change.mean(0).exp().numpy()
    return calibration.model_copy(update={"widths": tuple(widths.tolist())})


@torch.no_grad()
def band_scores(network: Network, batches: list[Batch]) -> BandScores:
    labels = labels_of(batches)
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
    """The result lies `trust` of the way from `prior` to the band that fits these errors."""
    horizon = scores.errors.shape[1]
    reach = int(min(STEP_ERRORS / (2 * windows + 1), MOST_NEIGHBOURS * horizon))
    # Neighbouring steps share most of their errors, so a few of them stand for the rest.
    knots = np.unique([*range(0, horizon, reach // 2 + 1), horizon - 1])
    near = (scores.steps(slice(max(0, step - reach), step + reach + 1)) for step in knots)
    sizes = [each.quantile(1 - BAND_TAIL, 1) - each.quantile(BAND_TAIL, -1) for each in near]
    widths = np.interp(np.arange(horizon), knots, sizes).clip(NARROWEST) / 2
    pooled = scores.over(widths)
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
