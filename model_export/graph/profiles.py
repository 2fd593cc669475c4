"""Median profiles: the guides that a trained forecaster takes from a long history.

The other guides are means over the network's window, which a holiday or a spike moves. A median of
many weeks ignores both, and the recent distances from it tell how unusual the present is.
"""

import numpy as np

from .builder import Builder, Expr, Operator, Value, concat
from .guides import LEAST_MEMORY, LIMIT, inverse_sinh, take_newest_steps

# Of each profile. A surprise is a step's distance from the median of the cycles before it.
FEATURES = ("median", "spread", "newest surprise", "recent surprise", "the season's surprise")
PROFILE_FEATURES = 2 * len(FEATURES)
SHORT_CYCLES = 3
LAST = 1e300  # sorts after any value


def append_profiles(
    graph: Builder,
    values: Value,
    lengths: Value,
    future: Value,
    base: Value,
    unit: Value,
    log_unit: Value | None,
    *,
    context: int,
    season: int,
    period: int,
    cycles: int,
) -> list[Value]:
    """Appends to `future` the profile of `cycles` periods, and then that of three seasons.

    `future`, `base` and `unit` are outputs of `frame_windows`.
    """
    x = take_newest_steps(graph, values, lengths, context)
    if log_unit:
        x = inverse_sinh(x / Expr(graph, log_unit))
    ahead, scale = Expr(graph, graph.count(base, 2)).cast(), Expr(graph, unit).unsqueeze(2)
    memory = max(season, LEAST_MEMORY)
    recent = np.arange(context - memory, context)
    weights = (memory / (memory + LEAST_MEMORY)) ** np.arange(memory)[::-1]
    features = []
    for lag, count in ((period, cycles), (season, SHORT_CYCLES)):
        median, spread = take_medians(x, context - lag + ahead % lag, lag, count)
        surprises = x.at(recent) - take_medians(x, x.wrap_term(recent - lag), lag, count)[0]
        seen = surprises.mark_seen()
        newest = surprises.at((seen * np.arange(1, memory + 1)).max() - 1)
        faded = (surprises.fill_missing() * weights).sum() / (seen * weights).sum()
        features += [median - Expr(graph, base), spread, newest, faded, surprises.mean_seen()]
    stacked = concat([((each + 0 * ahead) / scale).unsqueeze(3) for each in features])
    scaled = (scale > 0).unsqueeze(3).where(stacked, 0).fill_missing().clip_size(LIMIT)
    shape = graph.op("Concat", graph.op("Shape", future, end=2), [PROFILE_FEATURES], axis=0)
    rows = graph.op("Reshape", scaled.cast(np.float32).value, shape, allowzero=1)
    return [graph.op("Concat", future, rows, axis=2)]


def take_medians(x: Expr, places: Expr, period: int, cycles: int) -> tuple[Expr, Expr]:
    """Takes the median of each place and those whole periods before it, and the spread around it.

    Both are [batch, targets, places]. With no value, the median is NaN and the spread is 0.
    """
    graph = x.graph
    phases = concat([x.at(places - period * age).unsqueeze(3) for age in range(cycles)])
    count = phases.mark_seen().sum()
    filled = phases.fill_missing(LAST).value
    ordered = Expr(graph, graph.node("TopK", [filled, [cycles]], 2, largest=0)[0])
    median = (ordered.at((count + 1) // 2 - 1) + ordered.at(count // 2)) / 2
    return median.op("Squeeze", [3]), abs(phases - median).mean_seen().op("Squeeze", [3])


PROFILES = Operator("ForecastProfilesV1", append_profiles)
