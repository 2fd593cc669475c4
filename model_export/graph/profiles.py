"""Median profiles: the guides that a trained forecaster takes from a long history.

The other guides are means over the network's window, which a holiday or a spike moves. A median of
many weeks ignores both, and the recent distances from it tell how unusual the present is.
"""

import numpy as np

from .builder import Value, concat, operator, stack
from .guides import LEAST_MEMORY, LIMIT, inverse_sinh, take_newest_steps

# Of each profile. A surprise is a step's distance from the median of the cycles before it.
FEATURES = ("median", "spread", "newest surprise", "recent surprise", "the season's surprise")
PROFILE_FEATURES = 2 * len(FEATURES)
SHORT_CYCLES = 3
LAST = 1e300  # sorts after any value


@operator("ForecastProfilesV1")
def append_profiles(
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
    x = take_newest_steps(values, lengths, context)
    if log_unit:
        x = inverse_sinh(x / log_unit)
    ahead, scale = base.count(2).cast(), unit[:, :, None]
    memory = max(season, LEAST_MEMORY)
    recent = np.arange(context - memory, context)
    weights = (memory / (memory + LEAST_MEMORY)) ** np.arange(memory)[::-1]
    features = []
    for lag, count in ((period, cycles), (season, SHORT_CYCLES)):
        median, spread = take_medians(x, context - lag + ahead % lag, lag, count)
        surprises = x.at(recent) - take_medians(x, x.like(recent - lag), lag, count)[0]
        seen = surprises.mark_seen()
        newest = surprises.at((seen * np.arange(1, memory + 1)).max() - 1)
        faded = (surprises.fill_missing() * weights).sum() / (seen * weights).sum()
        features += [median - base, spread, newest, faded, surprises.mean_seen()]
    stacked = stack([(each + 0 * ahead) / scale for each in features])
    scaled = (scale > 0)[..., None].where(stacked, 0).fill_missing().clip_size(LIMIT)
    rows = scaled.cast(np.float32).reshape(future.shape(end=2), PROFILE_FEATURES, allowzero=1)
    return [concat([future, rows])]


def take_medians(x: Value, places: Value, period: int, cycles: int) -> tuple[Value, Value]:
    """Takes the median of each place and those whole periods before it, and the spread around it.

    Both are [batch, targets, places]. With no value, the median is NaN and the spread is 0.
    """
    phases = stack([x.at(places - period * age) for age in range(cycles)])
    count = phases.mark_seen().sum()
    ordered, _ = phases.fill_missing(LAST).top(cycles, largest=0)
    median = (ordered.at((count + 1) // 2 - 1) + ordered.at(count // 2)) / 2
    return median.squeeze(3), abs(phases - median).mean_seen().squeeze(3)
