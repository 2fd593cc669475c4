"""Classical forecasting as graph operators: the season, Theta, smoothing and the floor at zero.

These are the standard bodies of the kernels in `kernels/classical/`.
"""

import numpy as np

from .builder import Operand, Port, Value, arange, concat, operator, scan, stack

WINDOW = 1024  # steps: two cycles of the longest season, with room to spare
HUGE = np.finfo(np.float64).max


def divide_or_zero(a: Value, b: Operand) -> Value:
    """Divides a by b, and gives 0 where b is not positive."""
    return (a.like(b) > 0).where(a / b, 0)


def spread_per_item(numbers: Value) -> Value:
    """Reshapes int32 [batch] to float64 [batch, 1, 1]."""
    return numbers.cast()[:, None, None]


class Window:
    """The newest steps as arrays of [batch, channels, steps], each channel ending at the last.

    `x` is divided by `unit`, the channel's range, so that no square overflows. It is 0 where
    `known` is. `time` counts from the first known step, and `size` is the steps from there on.
    """

    def __init__(self, values: Value, lengths: Value, window: int) -> None:
        steps = values.size(1).at_most(window).at_least(2)
        self.age = (steps - 1 - arange(steps.squeeze())).cast()
        raw = values.transpose(0, 2, 1).at(spread_per_item(lengths) - 1 - self.age)
        known = abs(raw).fill_missing(np.inf) < np.inf
        self.known = known.cast()
        self.count = self.known.sum()
        low = (self.count > 0).where(known.where(raw, HUGE).min(), 0)
        high = (self.count > 0).where(known.where(raw, -HUGE).max(), 0)
        self.unit = (high > low).where(high - low, 1)
        self.x = known.where(raw, 0) / self.unit
        self.low, self.high = low / self.unit, high / self.unit
        self.size = (self.known * (self.age + 1)).max()
        self.time = self.size - 1 - self.age
        self.start, self.last = steps.cast() - self.size, steps.cast() - 1

    def at(self, x: Value, time: Operand) -> Value:
        """Takes x at these times, and 0 before the window."""
        return x.at((self.start + time).at_most(self.last)).fill_missing()


def shift_right(x: Value) -> Value:
    """Gives each step the value of the one before, and the first step 0."""
    return x[..., :-1].pad(0, 0, (1, 0))


LONGEST = 366
COMMON = (4, 7, 12, 24, 52)
COMMON_COST, RARE_COST = 3, 12  # one of hundreds of lengths will look good by chance
PHASE_COST = 2
SURPRISE_LIMIT = 4  # in mean distances
LEAST_UNEXPLAINED = 1e-3  # or rounding would decide between an exact cycle and its multiples
CLEAR_RATIO, CLEAR_MARGIN = 1.2, 10  # by which another season must beat the calendar's


def measure_surprises(window: Window) -> Value:
    """Measures each step's distance from a fast moving average, centred and without outliers.

    Plain differences would bury a smooth cycle in noise, and levels would show false ones.
    """
    used = window.known * (window.time > 0).cast()

    def step(level: Value, x: Value, known: Value) -> list[Value]:
        distance = (x - level) * known
        return [level + distance / 2, distance.squeeze(-1)]

    def subtract_mean(z: Value) -> Value:
        return z - divide_or_zero(z.sum(), window.count - 1) * used

    z = subtract_mean(scan(step, [window.at(window.x, 0)], [window.x, used])[1])
    limit = SURPRISE_LIMIT * divide_or_zero(abs(z).sum(), window.count - 1)
    return subtract_mean(z.clip_size(limit))


def sum_explained_squares(window: Window, z: Value, seasons: Value) -> Value:
    """Sums the squares that a mean for each phase explains: [batch, channels, seasons]."""

    def fold(season: Value) -> list[Value]:
        sums = z.scatter(window.age % season, LONGEST)
        longer = (window.size % season > np.arange(LONGEST)).cast()
        return [divide_or_zero(sums * sums, window.size // season + longer).sum().squeeze(-1)]

    return scan(fold, [], [seasons])[0]


@operator("ChooseSeasonV1")
def choose_season(
    values: Value, lengths: Value, calendar_season: Value, *, window: int
) -> list[Value]:
    """Chooses each channel's season: the calendar's own, unless the values clearly show another.

    The history is folded at every length that fits twice. A length gains by how much a mean for
    each phase explains, less a cost for each such mean, as in Akaike's criterion. So a cycle wins
    over its multiples unless they explain more.

    The result is int32 [batch, channels]. `calendar_season` is [batch or 1], and 0 where unknown.
    """
    recent = Window(values, lengths, window)
    z = measure_surprises(recent)
    most = (recent.age.max() // 2 + 1).at_least(2).at_most(LONGEST)
    seasons = arange(most.cast(np.int64).squeeze() - 1).cast() + 2
    share = sum_explained_squares(recent, z, seasons) / ((z * z).sum() + 1e-12)
    fit = (1 + seasons / 2 - recent.count) * (1 + LEAST_UNEXPLAINED - share).log()
    gains = (2 * seasons <= recent.count).where(fit - PHASE_COST * (seasons - 1), 0)

    calendar = spread_per_item(calendar_season)
    calendar_gain = seasons.equals(calendar).where(gains, 0).max().at_least(0)
    costs = np.where(np.isin(np.arange(LONGEST + 1), COMMON), COMMON_COST, RARE_COST)
    gains = concat([recent.count * 0, gains - z.like(costs).at(seasons)])  # no season gains 0
    best = gains.argmax().cast() + 1
    overrules = (calendar < 1) | (gains.max() > CLEAR_RATIO * calendar_gain + CLEAR_MARGIN)
    chosen = overrules.where(best, (calendar <= recent.size).where(calendar, 1))
    return [chosen.squeeze(-1).cast(np.int32)]


CYCLE_DECAY = 0.75  # a cycle's weight beside the next one's, so that the pattern can change
EDGE_WEIGHT = 0.5  # of the steps at either end, which have no centred average of their own
OUTLIER = 3  # in mean distances
LEAST_FACTOR = 0.05


def detrend(window: Window, season: Value) -> tuple[Value, Value]:
    """Gives each step's distance from the centred moving average, and its weight."""
    wide, narrow = season // 2, (season - 1) // 2
    centre = window.time.at_least(wide).at_most(window.size - 1 - wide)

    def sum_around(x: Value) -> Value:
        sums = x.cumsum()
        wider, narrower = (
            window.at(sums, centre + half) - window.at(sums, centre - half - 1)
            for half in (wide, narrow)
        )
        return wider + narrower

    centred = (window.x - window.high) * window.known
    trend = window.high + divide_or_zero(sum_around(centred), sum_around(window.known))
    distance = (window.x - trend) * (window.low > 0).where(divide_or_zero(window.high, trend), 1)
    recency = CYCLE_DECAY ** (window.age // season)
    return distance, window.known * recency * centre.equals(window.time).where(1, EDGE_WEIGHT)


class Decomposition:
    """Seasonal indices by classical decomposition: factors for a positive series, else shifts.

    value = adjusted * factor + shift. With under one and a half cycles, there is no pattern.
    `leverage` is how much of each step's own noise its index has absorbed.
    """

    def __init__(self, window: Window, season: Value) -> None:
        self.window = window
        self.season = season = (2 * window.count >= 3 * season).where(season, 1)
        distance, weight = detrend(window, season)
        phase = window.time.at_least(0) % season

        def by_phase(x: Value) -> Value:
            return x.scatter(phase, phase.size(-1))

        totals = by_phase(weight)
        share = divide_or_zero(weight, totals.at(phase))
        usual = by_phase(share * distance).at(phase)
        limit = OUTLIER * divide_or_zero((weight * abs(distance - usual)).sum(), weight.sum())
        distance = usual + (distance - usual).clip_size(limit)
        index = by_phase(share * distance)

        # The James-Stein estimator: a pattern that noise could explain shrinks to nothing.
        residual = distance - index.at(phase)
        noise = (weight * residual * residual).sum() / ((weight * (1 - share)).sum() + 1e-9)
        index = (totals > 0).where(index - index.sum() / season, 0)
        signal = (index * index).sum()
        kept = (signal - noise * (share * share).sum()).at_least(0) / (signal + 1e-12)
        self.index, self.leverage = kept * index, kept * share

    def at(self, time: Value) -> tuple[Value, Value]:
        """Gives the factors and shifts at these times, which may lie past the window."""
        index, positive = self.index.at(time.at_least(0) % self.season), self.window.low > 0
        factor = (1 + divide_or_zero(index, self.window.high)).at_least(LEAST_FACTOR)
        return positive.where(factor, 1), positive.where(0, index)


THETAS = 5  # the first smoothers, which have no local trend
LEVEL_GAINS = np.tile([0.1, 0.2, 0.4, 0.7, 1], 3)
TREND_GAINS = LEVEL_GAINS * np.repeat([0, 0.03, 0.3], THETAS)
DAMPING = 0.9
RIDGE = 2  # keeps two or three points from setting a slope
EVEN_EVIDENCE = 0.7  # the squared t statistic at which three quarters of the slope are kept
LEAST_SQUARES = 1e-8  # below this, smoothers differ by rounding alone


def fit_slope(y: Value, window: Window) -> Value:
    """Fits the least-squares slope. An unsteady series keeps half of it, as in the first Theta."""
    known = window.known
    offsets = known * (window.time - divide_or_zero((known * window.time).sum(), window.count))
    slope = (offsets * y).sum() / ((offsets * offsets).sum() + RIDGE)
    pairs, changes = known * shift_right(known), y - shift_right(y) - slope
    variance = divide_or_zero((pairs * changes * changes).sum(), pairs.sum())
    evidence = slope * slope * pairs.sum()
    return slope * (1 + evidence / (evidence + EVEN_EVIDENCE * variance + 1e-18)) / 2


class Smoothers:
    """Theta and damped exponential smoothing: the slope, and each one's state after every step.

    Theta is simple smoothing with a drift. The damped method also has a local trend, which fades
    back to that drift. Nothing is optimised: a grid of gains runs once, and is averaged by its
    likelihood. The values are seasonally adjusted.
    """

    def __init__(self, y: Value, window: Window) -> None:
        self.slope = fit_slope(y, window)
        started = (window.time > 0).cast()
        least_gains = 1 / window.known.cumsum().at_least(1)  # starts as the mean so far
        zeros = y.like(np.zeros(len(LEVEL_GAINS))).broadcast(y)
        states = [zeros + window.at(y, 0), zeros, zeros]
        inputs = [y, window.known * started, self.slope * started, least_gains]
        _, _, squares, levels, trends = scan(self.step, states, inputs)

        def average(states: Value, first: int, end: int) -> Value:
            own = squares[..., first:end] + LEAST_SQUARES
            weights = (own.min() / own) ** ((window.count - 1) / 2)
            weighted = (weights / weights.sum())[..., None] * states[:, :, first:end]
            return weighted.sum(2).squeeze(2)

        self.theta_level = average(levels, 0, THETAS)
        self.damped_level = average(levels, THETAS, len(LEVEL_GAINS))
        self.damped_trend = average(trends, THETAS, len(LEVEL_GAINS))

    @staticmethod
    def step(*arrays: Value) -> list[Value]:
        level, trend, squares, y, known, drift, least_gain = arrays
        damped = DAMPING * trend
        expected = level + drift + damped
        error = (y - expected) * known
        level = expected + least_gain.at_least(LEVEL_GAINS) * error
        trend = damped + TREND_GAINS * error
        return [level, trend, squares + error * error, level, trend]


BACKTEST = 48  # recent steps that are forecast again, spaced out to cover two seasons
TARGET_DECAY = 0.95  # so that the errors follow a change in behaviour
LEAST_FREEDOM = 0.3


class Methods:
    """Theta, damped smoothing and seasonal naive, fitted to a window. A longer season is 1."""

    def __init__(self, window: Window, season: Value) -> None:
        season = ((season >= 1) & (season <= window.size)).where(season, 1)
        self.window, self.season = window, season
        self.seasonal = Decomposition(window, season)
        factor, shift = self.seasonal.at(window.time)
        adjusted = ((window.x - shift) / factor - window.high) * window.known
        self.smooth = Smoothers(adjusted, window)
        fitted = (self.smooth.theta_level + window.high) * factor + shift
        self.filled = (window.known > 0).where(window.x, fitted)

    def forecast(self, origins: Value, leads: Value) -> Value:
        """Forecasts from `origins` at `leads`, n of each: [batch, channels, methods, n]."""
        window, smooth, times = self.window, self.smooth, origins + leads
        factor, shift = self.seasonal.at(times)
        drift = window.high + smooth.slope * leads
        damped_steps = DAMPING * (1 - DAMPING**leads) / (1 - DAMPING)
        bend = window.at(smooth.damped_trend, origins) * damped_steps
        theta = (window.at(smooth.theta_level, origins) + drift) * factor + shift
        damped = (window.at(smooth.damped_level, origins) + drift + bend) * factor + shift
        sources = times - ((leads - 1) // self.season + 1) * self.season
        naive = window.at(self.filled, (sources >= 0).where(sources, origins))
        return stack((theta, damped, naive), 2)

    def measure_errors(self, steps: Value, count: int) -> Value:
        """Measures mean absolute errors over rolling origins: [batch, channels, methods, horizon].

        `steps` is 1, 2, ... horizon, and each is tried on `count` recent targets.
        """
        window = self.window
        leads = (steps[:, None] + np.zeros(count)).reshape(-1)
        ages = (0 * steps[:, None] + np.arange(count)).reshape(-1)
        targets = window.size - 1 - ages * (2 * self.season // count).at_least(1)
        origins = targets - leads
        weights = window.at(window.known, targets) * (origins >= 0).cast() * TARGET_DECAY**ages
        # The seasonal indices have seen the targets, which flatters the first two methods.
        freedom = (1 - window.at(self.seasonal.leverage, targets)).at_least(LEAST_FREEDOM)
        inflated = weights / freedom
        scaled = stack((inflated, inflated, weights), 2)
        made = self.forecast(origins, leads)
        misses = scaled * abs(made - window.at(window.x, targets)[:, :, None])
        sums, totals = (
            each.reshape(0, 0, 0, -1, count).sum().squeeze(-1)
            for each in (misses, weights[:, :, None])
        )
        # One imagined origin, whose error grows like a random walk's, covers leads with few others.
        first = divide_or_zero(sums, totals)[..., :1]
        return (sums + first * steps.sqrt()) / (totals + 1)


@operator("ClassicalForecastsV1")
def forecast_classically(
    values: Value, lengths: Value, seasons: Value, *, window: int, horizon: int, backtest: int
) -> list[Value]:
    """Gives forecasts and errors, both [batch, methods, horizon, channels] in the user's units.

    `zero-shot` takes its small network's guide from them.

    `seasons` is int32 [batch or 1, channels or 1]. A channel with no known value gets zeros, and so
    do all errors when `backtest` is 0.
    """
    recent = Window(values, lengths, window)
    methods = Methods(recent, seasons.cast()[:, :, None])
    steps = recent.x.like(np.arange(1, horizon + 1))
    forecasts = methods.forecast(recent.size - 1, steps)
    results = forecasts, methods.measure_errors(steps, backtest) if backtest else 0 * forecasts
    return [(each * recent.unit[:, :, None]).transpose(0, 2, 3, 1) for each in results]


NEGATIVE_INPUT = {
    "allow_negative": Port(np.bool_, ["negative_batch"], default=np.zeros(1, np.bool_))
}


@operator("FloorV1")
def floor_at_zero(
    values: Value, lengths: Value, forecasts: Value, allow_negative: Value, *, context: int
) -> list[Value]:
    """Keeps the forecasts of a channel that was never negative at zero or above.

    `forecasts` is [batch, levels, horizon, channels], or has no levels, and keeps its shape.
    Only the newest `context` steps count. `allow_negative` is [batch or 1].
    """
    ages = spread_per_item(lengths) - values.count(1).cast()[:, None]
    negatives = ((values < 0) & (ages > 0) & (ages <= context)).cast().sum(1)
    free = (negatives > 0) | allow_negative[:, None, None]  # [batch, 1, channels]
    lines = forecasts.reshape(values.size(0), -1, values.size(2))
    return [(~free & (lines < 0)).where(0, lines).reshape(forecasts.shape())]
