"""Chooses each channel's season: the calendar's own, unless the values clearly show another.

The history is folded at every length that fits twice. A length gains by how much a mean for each
phase explains, less a cost for each such mean, as in Akaike's criterion. So a cycle wins over its
multiples unless they explain more.
"""

import numpy as np

from ..builder import Builder, Value
from ..expression import Expr, concat
from ..operator import Operator
from .window import Window, ratio, scan

LONGEST = 366
COMMON = (4, 7, 12, 24, 52)
COMMON_COST, RARE_COST = 3, 12  # one of hundreds of lengths will look good by chance
PHASE_COST = 2
OUTLIER = 4  # in mean distances
LEAST_UNEXPLAINED = 1e-3  # or rounding would decide between an exact cycle and its multiples
CLEAR_RATIO, CLEAR_MARGIN = 1.2, 10  # by which another season must beat the calendar's


def surprises(window: Window) -> Expr:
    """Each step's distance from a fast moving average: centred, with outliers pulled in.

    Plain differences would bury a smooth cycle in noise, and levels would show false ones.
    """
    used = window.known * (window.time > 0).cast()

    def step(level: Expr, x: Expr, known: Expr) -> list[Expr]:
        distance = (x - level) * known
        return [level + distance / 2, distance.op("Squeeze", [-1])]

    def centred(z: Expr) -> Expr:
        return z - ratio(z.sum(), window.count - 1) * used

    z = centred(scan(step, [window.at(window.x, 0)], [window.x, used])[1])
    limit = OUTLIER * ratio(abs(z).sum(), window.count - 1)
    return centred(z.at_most(limit).at_least(0 - limit))


def explained(window: Window, z: Expr, seasons: Expr) -> Expr:
    """[batch, channels, seasons]: the sum of squares that a mean for each phase explains."""

    def fold(season: Expr) -> list[Expr]:
        age, x, size = (Expr(season.graph, each.value) for each in (window.age, z, window.size))
        sums = x.scatter(age % season, LONGEST)
        longer = (size % season > np.arange(LONGEST)).cast()
        return [ratio(sums * sums, size // season + longer).sum().op("Squeeze", [-1])]

    return scan(fold, [], [seasons])[0]


def choose_season(
    graph: Builder, values: Value, lengths: Value, calendar_season: Value, *, window: int
) -> list[Value]:
    """int32 [batch, channels]. `calendar_season` is int32 [batch or 1], and 0 where unknown."""
    recent = Window(graph, values, lengths, window)
    z = surprises(recent)
    most = (recent.age.max() // 2 + 1).at_least(2).at_most(LONGEST)
    places = graph.op("Range", 2, (most + 1).cast(np.int64).op("Squeeze").value, 1)
    seasons = Expr(graph, places).cast()
    share = explained(recent, z, seasons) / ((z * z).sum() + 1e-12)
    fit = (1 + seasons / 2 - recent.count) * (1 + LEAST_UNEXPLAINED - share).log()
    gains = (2 * seasons <= recent.count).where(fit - PHASE_COST * (seasons - 1), 0)

    calendar = Expr(graph, calendar_season).cast().unsqueeze(1, 2)
    calendar_gain = seasons.equals(calendar).where(gains, 0).max().at_least(0)
    costs = np.where(np.isin(np.arange(LONGEST + 1), COMMON), COMMON_COST, RARE_COST)
    gains = concat([recent.count * 0, gains - z.like(costs).at(seasons)])  # no season gains 0
    best = gains.op("ArgMax", axis=-1).cast() + 1
    overrules = (calendar < 1) | (gains.max() > CLEAR_RATIO * calendar_gain + CLEAR_MARGIN)
    chosen = overrules.where(best, (calendar <= recent.size).where(calendar, 1))
    return [chosen.op("Squeeze", [-1]).cast(np.int32).value]


CHOOSE_SEASON = Operator("ChooseSeasonV1", choose_season)
