"""Blends a network's quantiles with the classical forecasts and the recent values' own quantiles.

Each member weighs by a prior, over the fourth power of its error up to that step of the horizon.
The classical errors come from their backtest. The network runs only once, so its band stands in
for its error. The constants were fitted on origins before the test horizons of public panels.
"""

from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from seqserve.core.arrays import Floats
from seqserve.forecaster.quantiles import weigh_levels

from .builder import Port, Value, concat, operator
from .classical import BACKTEST, HUGE, WINDOW, Methods, Window, choose_season, divide_or_zero

# Priors, where Theta's is 1.
DAMPED_STEPS = 100  # of history, at which damped smoothing's is 1 for the first step ahead
NAIVE_PRIOR = 0.75
NETWORK_STEPS = 125  # of history, at which the network's is 1
SEASONAL_NETWORK = 0.3  # what is left of it where the classical methods have a season to use
RECENT_PRIOR, RECENT_FADES = 0.45, 100  # past that many steps, the network knows more

NETWORK_SHARE = 0.1  # that it always keeps
BAND_TO_ERROR = 3.2  # a normal 80% band, in mean absolute errors
LEAST_ERROR = 1e-5  # of the range
RECENT_STEPS = 96
ZERO_WEIGHT = 0.3  # of the recent values, past which a quantile of theirs that is 0 stays 0

# The band's parts: the network's own, what it lends to the classical members, their errors, and
# how far the members disagree.
OWN_BAND, LENT_BAND = 0.75, 0.3
ERROR_BAND, SEASONAL_ERROR_BAND, DISAGREEMENT_BAND = 1.05, 0.85, 0.7
LEAN, MOST_LEAN = 4, 0.8  # a positive series' band leans upward as it widens, like a log-normal
TINY_BAND = 0.2  # of a lone value. Under five values say too little of their own spread

BLEND_INPUTS = {
    "calendar_season": Port(np.int32, ["calendar_batch"], default=np.zeros(1, np.int32)),
    "alone": Port(np.bool_, ["alone_batch"], default=np.zeros(1, np.bool_)),
}


def fourth_power(x: Value) -> Value:
    square = x * x
    return square * square


class Recent:
    """The newest values as a distribution, in which older ones count for less.

    It is the member for sparse and spiky series. Each array is [batch, channels, levels or 1, 1].
    """

    def __init__(self, window: Window, levels: Value, middle: int) -> None:
        decay = 1 - 1 / (window.count / 4).at_least(14).at_most(48)
        newer = window.count - window.known.cumsum()
        weights = window.known * (newer < RECENT_STEPS).cast() * decay**newer
        weights = divide_or_zero(weights, weights.sum())

        ordered, order = (weights > 0).where(window.x, HUGE).top(window.x.size(2), largest=0)
        reached = weights.take_along(order).cumsum()[:, :, None] >= levels
        self.quantiles = reached.where(ordered[:, :, None], HUGE).min()
        self.median = self.quantiles[:, :, [middle]]

        distances = abs(window.x - self.median.squeeze(2))
        lately, mean = (weights * distances).sum(), (weights * window.x).sum()
        # The whole window counts too: a long night of zeros says nothing of the next day.
        overall = divide_or_zero((window.known * distances).sum(), window.count)
        error = (lately + overall) / 2 + LEAST_ERROR
        zeros = (weights * (window.x.equals(0) & (window.low >= 0)).cast()).sum()
        skew = (mean - self.median.squeeze(2)) / (lately + LEAST_ERROR)  # from -1 to 1
        prior = RECENT_PRIOR * (RECENT_FADES / window.count).at_most(1)
        prior = prior * fourth_power((1 + zeros) * (1 + zeros) * skew.exp())
        self.mean, self.prior, self.error = (each[:, :, None] for each in (mean, prior, error))
        # Rare sales cost every forecast about this much, though they lie outside an 80% band.
        self.least_error = (fourth_power(zeros) * error)[:, :, None]


def weigh_members(
    sums: Value, recent: Recent, count: Value, seasonal: Value, steps: Value
) -> Value:
    """Weighs the classical members, the network and recent values: [batch, channels, 5, horizon].

    `sums` has the errors of the first four, added up over the steps so far.
    """
    usual = sums[:, :, :2].sum(2) / 2
    ones = 1 + 0 * usual
    damped = DAMPED_STEPS / count.at_least(16) / steps.sqrt()
    network = count / NETWORK_STEPS * seasonal.where(SEASONAL_NETWORK, 1)
    priors = concat([ones, damped, NAIVE_PRIOR * ones, network * ones], axis=2)
    flat = recent.prior * fourth_power(usual[..., :1] / recent.error) * ones
    weights = concat([priors * fourth_power(usual / sums), flat], axis=2)
    kept = weights.like(NETWORK_SHARE * (np.arange(5) == 3)[:, None])
    return weights * (1 - NETWORK_SHARE) / weights.sum(2) + kept


@operator("BlendV1")
def blend_forecasts(
    values: Value,
    lengths: Value,
    quantiles: Value,
    seasons: Value,
    levels: Value,
    alone: Value,
    *,
    window: int,
    backtest: int,
    low: int,
    middle: int,
    high: int,
) -> list[Value]:
    """Blends quantiles [batch, levels, horizon, channels], and gives means without levels too.

    `tabulate_levels` makes `levels`. `low`, `middle` and `high` are the places of 0.1, 0.5 and
    0.9. Where `alone` [batch or 1] is set, the network's quantiles pass through.
    """
    history = Window(values, lengths, window)
    count, unit, least, most = (
        each[:, :, None] for each in (history.count, history.unit, history.low, history.high)
    )
    given = quantiles.transpose(0, 3, 1, 2)
    network = given / unit
    lower, median, upper = (network[:, :, [place]] for place in (low, middle, high))
    steps = network.count(3).cast() + 1
    methods = Methods(history, seasons.cast()[:, :, None])
    seasonal, misses = methods.season[:, :, None] > 1, methods.measure_errors(steps, backtest)
    wanted, scores, masses = (levels[row, :, None] for row in range(3))
    recent = Recent(history, wanted, middle)

    network_error = (abs(upper - lower) / BAND_TO_ERROR).at_least(recent.least_error)
    sums = (concat([misses, network_error], axis=2) + LEAST_ERROR).cumsum()
    weights = weigh_members(sums, recent, count, seasonal, steps)
    of_classical, of_network, of_recent = weights.split([3, 1, 1], 2)
    classical = methods.forecast(history.size - 1, steps)
    points = concat([classical, median, recent.median + 0 * median], axis=2)
    point = (weights * points).sum(2)

    positive = (least > 0) & (point > 0)
    growth = positive.where((point / recent.mean).at_least(0.5).at_most(3), 1)
    optimism = 1 + 4 / count.at_least(8)  # a short history's backtest has seen its own targets
    error = (of_classical * misses).sum(2) * growth * optimism
    disagreement = (1 - of_recent) * (weights * abs(points - point)).sum(2)
    spread = seasonal.where(SEASONAL_ERROR_BAND, ERROR_BAND) * error
    spread = spread + DISAGREEMENT_BAND * disagreement
    lean = positive.where((LEAN * spread / point).at_most(MOST_LEAN), 0)
    leaning = scores * lean
    # The network's band moves halfway to the best classical method's recent errors.
    best = sums[:, :, :3].min(2)
    stretch = (best / sums[:, :, 3:4]).at_least(1 / 3).at_most(3).sqrt()
    shape = OWN_BAND * stretch * of_network + LENT_BAND * of_classical.sum(2)
    result = point + shape * (network - median) + of_recent * (recent.quantiles - recent.median)
    result = result + spread * scores * (1 + leaning / 2 * (1 + leaning / 3))
    # The recent values' quantiles miss their rare large values, which their mean has.
    mean = (masses * (result + of_recent * (recent.mean - recent.quantiles))).sum(2)

    sparse = (least >= 0) & (of_recent > ZERO_WEIGHT)
    result = sparse.where(recent.quantiles.equals(0).where(0, result.at_least(0)), result)
    size = abs(least).at_least(abs(most))
    tiny = (count < 5).where((size > 0).where(TINY_BAND * size, 1) / (count * count), 0)
    result = result + scores * tiny * steps.sqrt()
    blends = (count > 0) & (unit < np.inf) & ~alone[:, None, None, None]
    result = blends.where(result * unit, given)
    mean = blends.where(mean * unit, (masses * given).sum(2))
    return [result.transpose(0, 2, 3, 1), mean.squeeze(2).transpose(0, 2, 1)]


def tabulate_levels(levels: Sequence[float]) -> Floats:
    """Tabulates each level, its normal score over that of 0.9, and its share of the mean."""
    score = NormalDist().inv_cdf
    scores = [score(level) / score(0.9) for level in levels]
    return np.array([levels, scores, weigh_levels(np.array(levels))])


def choose_seasons(inputs: Mapping[str, Any]) -> Any:
    """Gives int32 [batch, channels]: the `seasons` among the inputs, or else those found."""
    if "seasons" in inputs:
        return inputs["seasons"]
    history = inputs["values"], inputs["lengths"]
    return choose_season(*history, inputs["calendar_season"], window=WINDOW)[0]


def apply_blend(inputs: Mapping[str, Any], quantiles: Any, levels: Sequence[float]) -> list[Any]:
    """Blends a network's quantiles, and gives the means too. `inputs` includes `BLEND_INPUTS`."""
    history, seasons = (inputs["values"], inputs["lengths"]), choose_seasons(inputs)
    operands = *history, quantiles, seasons, tabulate_levels(levels), inputs["alone"]
    places = {"low": levels.index(0.1), "middle": levels.index(0.5), "high": levels.index(0.9)}
    return blend_forecasts(*operands, window=WINDOW, backtest=BACKTEST, **places)
