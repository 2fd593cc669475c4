"""What a trained forecaster's network reads: its window, the guides and the covariates.

A window is [batch, columns, steps], with NaN in the holes.
"""

import math

import numpy as np

from .builder import Value, concat, operator, scan, stack
from .classical import Methods, Window, spread_per_item

LIMIT = 12.0  # of any scaled input
LARGEST_RATIO = 1e150  # its square is finite


def take_newest_steps(values: Value, lengths: Value, count: int) -> Value:
    """Takes the window at the end of padded [batch, steps, columns]. NaN fills a short one."""
    places = spread_per_item(lengths) + np.arange(-count, 0)
    return values.transpose(0, 2, 1).at(places)


def inverse_sinh(x: Value) -> Value:
    """Computes asinh: a logarithm that takes 0 and negative values too."""
    size = abs(x).at_most(LARGEST_RATIO)
    return x.is_missing().where(x, x.op("Sign") * (size + (size * size + 1).sqrt()).log())


def round_to_float32(x: Value) -> Value:
    """Rounds to the nearest float32, and stays float64."""
    return x.cast(np.float32).cast()


def take_newest_value(x: Value, steps: int) -> Value:
    """Takes the last value that is not NaN, or 0."""
    return x.at((x.mark_seen() * np.arange(1, steps + 1)).max() - 1).fill_missing()


def measure_spread(x: Value, steps: int) -> tuple[Value, Value]:
    """Gives the mean, and the mean distance from it."""
    newest = take_newest_value(x, steps)  # measured from it, a constant has a spread of exactly 0
    centre = newest + (x - newest).mean_seen()
    return centre, abs(x - centre).mean_seen()


def standardize(values: Value, steps: int) -> tuple[Value, Value, Value]:
    """Scales the values, and gives their mean and spread too."""
    centre, spread = measure_spread(values, steps)
    return round_to_float32((values - centre) / (spread > 0).where(spread, 1)), centre, spread


class Phases:
    """Groups the steps of a window and of its horizon by their place in a cycle."""

    def __init__(self, period: Value, context: int, horizon: int) -> None:
        ages = period.like(np.arange(context)[::-1])
        self.cycles_ago = ages // period
        self.cycles_ahead = period.like(np.arange(horizon)) // period + 1
        # A slot is the age of a phase's newest step. Phases older than the window share the last.
        self.slots = context + 1
        self.past = ages % period
        self.ahead = (period * self.cycles_ahead - np.arange(1, horizon + 1)).at_most(context)

    def mean(self, x: Value, weights: Value | float = 1, tiny: float = 1e-9) -> Value:
        """Averages each slot with these weights. An empty one gives 0."""
        total = (x.fill_missing() * weights).scatter(self.past, self.slots)
        return total / ((x.mark_seen() * weights).scatter(self.past, self.slots) + tiny)

    def take_newest(self, x: Value) -> Value:
        """Takes the newest value of each slot, or NaN."""
        numbered = x.mark_seen() * np.arange(1, self.slots)
        return x.at(numbered.scatter(self.past, self.slots, "max") - 1)


# The seasonal naive forecast of a window, and the guides.
#
# The network corrects the seasonal naive forecast, in units of that forecast's own recent error. It
# is handed simple alternatives to weigh, called guides, so it has little to learn from a small
# file, and it stays precise on a series whose cycle is far larger than its noise.
#
# Stored weights rely on the order of `GUIDES`. A new guide goes after the others, here and in
# kernels/forecast/guides.h, and makes a new version of the operator.


DECAYS = {"recent": 0.5, "middle": 0.85, "overall": 1.0}  # of a cycle's weight, for each of age
LEAST_WEIGHT = 1e-4
WEEK = 7  # cycles
GUIDE_SIZE = 2.0  # the root mean square that no guide exceeds, except the trends
LEAST_MEMORY = 8  # steps, over which recent errors fade
USUAL_ERRORS = 2  # imagined ones, that join the recent errors

GUIDES = (
    # Forecasts, as distances from the seasonal naive one.
    *(f"{name}_level" for name in DECAYS),  # the mean of a profile: the weighted mean cycle
    *(f"{name}_shape" for name in DECAYS),  # that profile, less its mean
    "last_value",
    "last_change",  # over a season
    "trend",  # the mean change over a season, for each cycle ahead
    "recent_trend",  # the same, from the newest cycle
    "weekly_profile",  # the recent profile of a period of seven cycles
    "weekly_change",  # how the newest cycle differs from the one a week before it
    # Constants that say how well the cycle, the last value and a trend explain the window.
    "cycle_error",
    "step_error",
    "trend_share",
    "coverage",
)
# A model with classical guides reads these next.
CLASSICAL_GUIDES = (
    "theta",
    "damped",  # exponential smoothing with a damped trend
    "mean",  # of the window
    "recent_error",  # a constant: the log of seasonal naive's recent error over its usual one
    "zero_share",  # a constant; 0 in a window with a negative value
)


class SeasonalWindow:
    """A window of targets with its seasonal naive forecast, from which the guides are made.

    `values` is [batch, targets, context], and `season` [batch or 1, 1, 1].
    """

    def __init__(self, values: Value, season: Value, context: int, horizon: int) -> None:
        self.values, self.season, self.context, self.horizon = values, season, context, horizon
        self.x, self.centre, self.spread = standardize(values, context)
        self.phases = Phases(season, context, horizon)
        self.change = self.measure_changes(season)
        # The spread counts as one more error, which keeps the unit of an exact cycle above 0.
        errors = abs(self.change).fill_missing().sum()
        self.error = (errors + 1) / (self.change.mark_seen().sum() + 1)
        self.last = take_newest_value(self.x, context)
        cycle = self.phases.take_newest(self.x).fill_missing(self.last)
        self.naive = cycle.at(self.phases.ahead)
        self.deviation = self.x - cycle.at(self.phases.past)

    def measure_changes(self, lag: Value | int) -> Value:
        return self.x - self.x.at(np.arange(self.context) - lag)

    def forecast_naively(self) -> Value:
        """Gives the seasonal naive forecast in the user's units: [batch, targets, horizon]."""
        return self.centre + self.spread * self.naive

    def measure_unit(self) -> Value:
        """Gives that forecast's mean error in the user's units, 0 for a constant.

        It is [batch, targets, 1].
        """
        return self.spread * self.error

    def encode_history(self) -> Value:
        """Gives each step's value, its change over a season, and 1 for a hole.

        It is [batch, targets, context, 3].
        """
        features = (
            self.x.fill_missing(),
            (self.change / self.error).fill_missing(),
            1 - self.x.mark_seen(),
        )
        return stack(features).clip_size(LIMIT)

    def measure_recent_error(self) -> Value:
        """Measures the newest errors as a multiple of the unit: [batch, targets, 1]."""
        decay = 1 - 1 / self.season.at_least(LEAST_MEMORY)
        weights = decay ** np.arange(self.context)[::-1]
        weights = (weights > LEAST_WEIGHT).where(weights, 0) * self.change.mark_seen()
        errors = (weights * abs(self.change).fill_missing()).sum() / self.error
        return (errors + USUAL_ERRORS) / (weights.sum() + USUAL_ERRORS)

    def make_guides(self, classical: Window | None) -> Value:
        """Makes [batch, targets, horizon, guides]. `classical` holds the same values."""
        bounded = self.make_profile_guides() | self.make_last_guides() | self.make_weekly_guides()
        guides = {name: self.scale_guide(each, GUIDE_SIZE) for name, each in bounded.items()}
        guides |= self.make_trend_guides() | self.make_constant_guides()
        guides |= self.make_classical_guides(classical) if classical else {}
        names = GUIDES + CLASSICAL_GUIDES if classical else GUIDES
        return stack([guides[name] + np.zeros(self.horizon) for name in names])

    def make_classical_guides(self, window: Window) -> dict[str, Value]:
        methods = Methods(window, (self.season <= window.size).where(self.season, 1))
        made = methods.forecast(window.size - 1, window.x.like(np.arange(1, self.horizon + 1)))

        def make_guide(method: int) -> Value:
            forecast = made[:, :, method] * window.unit
            distance = (forecast - self.centre) / self.spread - self.naive
            return self.scale_guide((self.spread > 0).where(distance, 0), LIMIT)

        zeros = self.values.equals(0).cast().sum() / window.count.at_least(1)
        return {
            "theta": make_guide(0),
            "damped": make_guide(1),
            "mean": self.scale_guide(0 - self.naive, GUIDE_SIZE),
            "recent_error": self.measure_recent_error().log(),
            "zero_share": (window.low < 0).where(0, zeros),
        }

    def scale_guide(self, guide: Value, largest: float) -> Value:
        """Divides a guide by the unit, or by more where its size would pass `largest`."""
        size = (guide * guide).mean_seen().sqrt()
        return guide / self.error.at_least(size / largest)

    def average_cycles(self, phases: Phases, decay: float) -> Value:
        return phases.mean(self.deviation, (decay**phases.cycles_ago).at_least(LEAST_WEIGHT))

    def make_profile_guides(self) -> dict[str, Value]:
        guides = {}
        for name, decay in DECAYS.items():
            profile = self.average_cycles(self.phases, decay)
            guides[f"{name}_level"] = level = profile.sum() / self.season
            guides[f"{name}_shape"] = profile.at(self.phases.ahead) - level
        return guides

    def make_last_guides(self) -> dict[str, Value]:
        last_change = self.change[..., -1:].fill_missing()
        return {"last_value": self.last - self.naive, "last_change": last_change}

    def make_trend_guides(self) -> dict[str, Value]:
        recent = self.season.at_least(4) > np.arange(self.context)[::-1]
        recent_change = recent.where(self.change, np.nan)
        return {
            name: self.scale_guide(change.mean_seen() * self.phases.cycles_ahead, LIMIT)
            for name, change in {"trend": self.change, "recent_trend": recent_change}.items()
        }

    def make_weekly_guides(self) -> dict[str, Value]:
        week = WEEK * self.season
        phases, fits = Phases(week, self.context, self.horizon), week + self.season <= self.context
        profile = self.average_cycles(phases, DECAYS["recent"]).at(phases.ahead)
        change = self.measure_changes(week).at(self.context - 1 - self.phases.ahead).fill_missing()
        return {"weekly_profile": fits.where(profile, 0), "weekly_change": fits.where(change, 0)}

    def make_constant_guides(self) -> dict[str, Value]:
        step_error = abs(self.measure_changes(1)).mean_seen()
        return {
            "cycle_error": self.error.log() / 2,
            "step_error": ((step_error + 0.01) / (self.error + 0.01)).log() / 2,
            "trend_share": abs(self.change.mean_seen()) / (abs(self.change).mean_seen() + 1e-4),
            "coverage": (self.x.mark_seen().sum() / self.context + 1e-3).log() / 4,
        }


# Covariates and the calendar as features, and regressions on the covariates known in advance.
#
# A track is one numeric column as z-scores, or 1 where a column holds one category.


TRACK_FEATURES = 3
SEASONAL_REGRESSIONS, REGRESSIONS = 2, 4  # features of each step
LEFTOVER_DECAY = 0.85
NUMBER, LOG_NUMBER = -1, -2  # in place of a category
LEAST_RATIO = 1e-6
RIDGE = 0.05
LEAST_VARIANCE = 1e-7


def encode_tracks(columns: Value, tracks: Value, first_column: int = 0) -> Value:
    """Turns [batch, columns, steps] into [batch, tracks, steps]. NaN stays.

    Each row of `tracks` holds a column, a mean, a deviation, and a category or a kind of number.
    Near the mean, a number on a log scale has the same score as a plain one.
    """
    column, mean, deviation, category = tracks.split(4, 1)
    raw = columns[:, (column - first_column).squeeze(1).cast(np.int64)]
    logged = mean * (raw / mean).at_least(LEAST_RATIO).log()
    distance = category.equals(LOG_NUMBER).where(logged, raw - mean)
    scores = (category < 0).where(distance / deviation, raw.equals(category).cast())
    return raw.is_missing().where(np.nan, round_to_float32(scores.clip_size(1e6)))


def make_track_features(tracks: Value, context: int) -> Value:
    """Turns [batch, tracks, steps] into [batch, steps, 3 * tracks]. `context` steps are past.

    Each track comes in training z-scores, scaled by its own past, and as a flag on its holes.
    """
    centre, spread = measure_spread(tracks[..., :context], context)
    own = (tracks - centre) / (spread > 1e-6).where(spread, 1)
    found = concat([tracks, own, 1 - tracks.mark_seen()], axis=1)
    return found.fill_missing().clip_size(LIMIT / 2).transpose(0, 2, 1)


def encode_calendar(days: Value, cycle_days: Value) -> Value:
    """Turns days [batch, horizon] into a sine, then a cosine, for each cycle; 0 if undated."""
    turns = (days[:, :, None] / cycle_days % 1 + 1) % 1
    angles = (math.tau * turns).cast(np.float32)
    return concat([angles.op("Sin"), angles.op("Cos")]).cast().fill_missing()


def regress_on_covariates(
    target: Value, known: Value, season: Value, context: int, horizon: int, *, with_level: bool
) -> Value:
    """Regresses the target's coming surprises on those of `known`: [batch, targets, horizon, n].

    `target` is [batch, targets, context], and `known` [batch, tracks, context + horizon]. The fit
    is made on each window's own past, so it follows each series. A surprise is first the change
    over a season, then the distance from the mean profile. `with_level` adds the distance from the
    mean, and the recent mean of what that fit leaves over.
    """
    phases = Phases(season, context, horizon)
    past, ahead = known[..., :context], known[..., context:]
    profile = phases.mean(past, tiny=1e-30)

    def change(x: Value) -> Value:
        return x - x.at(np.arange(context) - season)

    def fit(effect: Value, causes: Value, coming: Value) -> Value:
        used = causes.fill_missing()[:, None] * target.mark_seen()[:, :, None]
        gram = used @ used.transpose(0, 1, 3, 2)
        slopes = solve_ridge(gram, used @ effect.fill_missing()[..., None])
        return coming.fill_missing().transpose(0, 2, 1)[:, None] @ slopes

    of_changes = fit(change(target), change(past), ahead - past.at(context - 1 - phases.ahead))
    of_distances = fit(
        target - phases.mean(target, tiny=1e-30).at(phases.past),
        past - profile.at(phases.past),
        ahead - profile.at(phases.ahead),
    )
    found = [of_changes, of_distances]
    if with_level:
        effect, causes = target - target.mean_seen(), known - past.mean_seen()
        fitted = fit(effect, causes[..., :context], causes)  # over the past and the horizon
        leftover = effect - fitted[:, :, :context].squeeze(3)
        weights = target.mark_seen() * LEFTOVER_DECAY ** np.arange(context)[::-1]
        level = (weights * leftover.fill_missing()).sum() / (weights.sum() + 1)
        found.append(fitted[:, :, context:])
        found.append((level + np.zeros(horizon))[..., None])
    return concat(found).clip_size(LIMIT)


def solve_ridge(gram: Value, right: Value) -> Value:
    """Solves a ridge regression, [..., n, n] and [..., n, 1], by Gauss-Jordan elimination."""
    places = gram.count(3).cast()
    identity = places[:, None].equals(places).cast()

    def eliminate(left: Value, solved: Value, chosen: Value) -> list[Value]:
        """`chosen` is [n, 1], with 1 in the pivot's row."""
        column = (left * chosen.transpose(1, 0)).sum()
        factors = (column - chosen) / (column * chosen).sum(-2)
        return [side - factors * (side * chosen).sum(-2) for side in (left, solved)]

    ridged = gram + identity * (RIDGE * gram + LEAST_VARIANCE)
    return scan(eliminate, [ridged, right], [identity])[1]


# Median profiles: the guides that a trained forecaster takes from a long history.
#
# The other guides are means over the network's window, which a holiday or a spike moves. A median
# of many weeks ignores both, and the recent distances from it tell how unusual the present is.


# Of each profile. A surprise is a step's distance from the median of the cycles before it.
PROFILE_PARTS = ("median", "spread", "newest surprise", "recent surprise", "the season's surprise")
PROFILE_FEATURES = 2 * len(PROFILE_PARTS)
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
