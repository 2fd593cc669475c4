"""Blends a network's quantiles with the classical forecasts and the recent values' own quantiles.

Each member weighs by a prior, over the cube of its error up to that step of the horizon. The
classical errors come from their backtest. The network runs only once, so its band stands in for
its error. The constants were fitted on origins before the test horizons of public panels.
"""

from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np

from seqserve.data.arrays import Floats

from ..builder import Builder, Value
from ..framing.base import Call, Port, T
from ..framing.forecast.expression import Expr, concat
from ..operator import Operator
from .forecasts import BACKTEST, CLASSICAL_FORECASTS
from .season import CHOOSE_SEASON
from .window import HUGE, WINDOW, Window, positions, ratio, running_sum

CLASSICAL_PRIORS = np.array([[1], [1], [1 / 3]])
EVEN_STEPS = 200  # of history, at which the network's prior is Theta's
NETWORK_SHARE = 0.15  # that it always keeps
BAND_TO_ERROR = 3.2  # a normal 80% band, in mean absolute errors
LEAST_ERROR = 1e-5  # of the range

RECENT_STEPS = 96
RECENT_PRIOR, RECENT_FADES = 0.15, 100  # past that many steps, the network knows more
ZERO_WEIGHT = 0.3  # of the recent values, past which a quantile of theirs that is 0 stays 0

# The band's parts: the network's own, what it lends to the classical members, and their errors.
OWN_BAND, LENT_BAND, ERROR_BAND = 0.85, 0.45, 0.45
TINY_BAND = 0.2  # of a lone value. Under five values say too little of their own spread

BLEND_INPUTS = {
    "calendar_season": Port(np.int32, ["calendar_batch"], default=np.zeros(1, np.int32)),
    "allow_negative": Port(np.bool_, ["negative_batch"], default=np.zeros(1, np.bool_)),
}


def cube(x: Expr) -> Expr:
    return x * x * x


class Recent:
    """The newest values as a distribution, in which older ones count for less.

    It is the member for mostly-zero series. `quantiles` is [batch, channels, levels, 1].
    """

    def __init__(self, window: Window, levels: Expr, middle: int) -> None:
        decay = 1 - 1 / (window.count / 4).at_least(14).at_most(48)
        newer = window.count - running_sum(window.known)
        weights = window.known * (newer < RECENT_STEPS).cast() * decay.op("Pow", newer)
        weights = ratio(weights, weights.sum())

        graph, x = window.x.graph, (weights > 0).where(window.x, HUGE)
        ordered, order = graph.node("TopK", [x.value, graph.size(x.value, 2)], 2, largest=0)
        below = running_sum(weights.op("GatherElements", Expr(graph, order), axis=-1))
        reached = below.unsqueeze(2) >= levels
        self.quantiles = reached.where(Expr(graph, ordered).unsqueeze(2), HUGE).min()
        self.median = self.quantiles.slice(middle, middle + 1, axis=2)

        # The whole window counts too: a long night of zeros says nothing of the next day.
        distances = abs(window.x - self.median.op("Squeeze", [2]))
        overall = ratio((window.known * distances).sum(), window.count)
        error = ((weights * distances).sum() + overall) / 2 + LEAST_ERROR
        zeros = (weights * (window.x.equals(0) & (window.low >= 0)).cast()).sum()
        prior = RECENT_PRIOR * (RECENT_FADES / window.count).at_most(1) * cube(cube(1 + zeros))
        self.prior, self.error = prior.unsqueeze(2), error.unsqueeze(2)


def member_weights(errors: Expr, band: Expr, recent: Recent, count: Expr) -> Expr:
    """[batch, channels, 5, horizon]: the three classical members, the network, recent values."""
    sums = running_sum(concat([errors, abs(band) / BAND_TO_ERROR], axis=2) + LEAST_ERROR)
    usual = sums.slice(0, 2, axis=2).sum(2) / 2
    priors = concat([CLASSICAL_PRIORS + 0 * count, count / EVEN_STEPS], axis=2)
    flat = recent.prior * cube(usual.slice(0, 1) / recent.error) + 0 * usual
    weights = concat([priors * cube(usual / sums), flat], axis=2)
    kept = NETWORK_SHARE * (np.arange(5) == 3)[:, None]
    return weights * (1 - NETWORK_SHARE) / weights.sum(2) + kept


def blend(
    graph: Builder,
    values: Value,
    lengths: Value,
    quantiles: Value,
    forecasts: Value,
    errors: Value,
    levels: Value,
    allow_negative: Value,
    *,
    window: int,
    low: int,
    middle: int,
    high: int,
) -> list[Value]:
    """[batch, levels, horizon, channels], as `quantiles` is. `levels` is a `level_table`.

    `low`, `middle` and `high` are the places of the levels 0.1, 0.5 and 0.9. A channel that was
    never negative gets nothing below 0, unless `allow_negative` [batch or 1] is set.
    """
    history = Window(graph, values, lengths, window)
    count, unit, least, most = (
        each.unsqueeze(2) for each in (history.count, history.unit, history.low, history.high)
    )
    given = Expr(graph, quantiles).transpose(0, 3, 1, 2)
    network = given / unit
    classical, misses = (Expr(graph, x).transpose(0, 3, 1, 2) / unit for x in (forecasts, errors))
    table = Expr(graph, levels).transpose(1, 0)
    recent, scores = Recent(history, table.slice(0, 1), middle), table.slice(1, 2)
    lower, median, upper = (network.slice(i, i + 1, axis=2) for i in (low, middle, high))

    weights = member_weights(misses, upper - lower, recent, count)
    of_classical, of_network, of_recent = (
        weights.slice(first, end, axis=2) for first, end in ((0, 3), (3, 4), (4, 5))
    )
    points = concat([classical, median, recent.median + 0 * median], axis=2)
    point = (weights * points).sum(2)
    disagreement = (weights * abs(points - point)).sum(2)
    optimism = 1 + 15 / count.at_least(8)  # a short history's backtest has seen its own targets
    spread = ERROR_BAND * optimism * (of_classical * misses).sum(2) + (1 - of_recent) * disagreement
    shape = OWN_BAND * of_network + LENT_BAND * of_classical.sum(2)
    result = point + shape * (network - median) + of_recent * (recent.quantiles - recent.median)
    result = result + scores * spread
    sparse = (least >= 0) & (of_recent > ZERO_WEIGHT)
    result = sparse.where(recent.quantiles.equals(0).where(0, result.at_least(0)), result)

    size = abs(least).at_least(abs(most))
    tiny = (count < 5).where((size > 0).where(TINY_BAND * size, 1) / (count * count), 0)
    steps = positions(median.op("Squeeze", [2])) + 1
    result = (result + scores * tiny * steps.sqrt()) * unit
    result = ((count > 0) & (unit < np.inf)).where(result, given)
    free = Expr(graph, allow_negative).unsqueeze(1, 2, 3) | history.ever_negative.unsqueeze(2)
    result = (free.op("Not") & (result < 0)).where(0, result)
    return [result.transpose(0, 2, 3, 1).value]


BLEND = Operator("BlendV1", blend)


def level_table(levels: Sequence[float]) -> Floats:
    """[2, levels]: each level, and its normal score over that of 0.9."""
    score = NormalDist().inv_cdf
    return np.array([levels, [score(level) / score(0.9) for level in levels]])


def blended(
    call: Call[T], inputs: Mapping[str, T], quantiles: T, levels: Sequence[float], horizon: int
) -> T:
    """Wires the three operators after a network. `inputs` includes `BLEND_INPUTS`."""
    history = inputs["values"], inputs["lengths"]
    (seasons,) = call(CHOOSE_SEASON, *history, inputs["calendar_season"], window=WINDOW)
    classical = call(
        CLASSICAL_FORECASTS, *history, seasons, window=WINDOW, horizon=horizon, backtest=BACKTEST
    )
    low, middle, high = map(levels.index, (0.1, 0.5, 0.9))
    operands = *history, quantiles, *classical, level_table(levels), inputs["allow_negative"]
    return call(BLEND, *operands, window=WINDOW, low=low, middle=middle, high=high)[0]
