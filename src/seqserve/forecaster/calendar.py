"""Learns what the calendar does to each series, for any forecaster to leave out and put back.

A series is reduced to days, or taken as weeks. Its yearly profile and its special days, such as a
month's end or the eve of a holiday, are kept only where they predict the steps that they were not
learned from. Each row of an array is one channel of one series, and reads no other row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..core.arrays import Array, Floats
from ..core.frequency import Frequency
from ..core.panel import Panel, offsets_of, ranges
from ..core.times import DAY
from ..core.windows import Windows
from ..runtime.plan import blocks
from .history import is_code
from .holidays import COUNTRY, HOLIDAY_REACH, find_nearest_holidays
from .spec import ForecasterSpec

YEAR, YEARS, DATES = 365.25, 6, 366  # effects are learned from so many years at most
MOST_STEPS = 32_768  # and from so many steps
RELEARNED = 14  # days, so that the origins of a backtest share the work
LEAST_DAYS, LEAST_HOLIDAY_DAYS, LEAST_PROFILE_DAYS, LEAST_WEEKS = 120, 60, 500, 100
BLOCK_STEPS = 60_000  # that are learned from at once
MOST_COVARIATES = 16
CYCLE = 146_097  # days after which dates and weekdays repeat

PROFILE_DAYS, LEVEL_DAYS, LEVEL_WEEKS = 15, 29, 9  # the widths of running medians
LEAST_SHARE = 0.01  # of the mean: a smaller value counts as this on the log scale
IDLE = -1.5  # a log factor below which a step shows nothing of the level
LEFT_BY_PROFILE = 0.55  # of the level's changes over four weeks; a weaker profile does harm
ROUNDS = 4  # each adds the grouping of days that helps most
RIGHT_SHARE, CHANCE = 0.2, 3  # of the corrections that must be right, and by how many deviations
HOLIDAY_PRIORITY = 1.5  # a fixed holiday is a date too, and should be explained as a holiday

# Keys of `Panel.static` that mark the series whose history has lost these effects.
WITHOUT_CALENDAR, WITHOUT_HOLIDAYS = "calendar's effect removed", "holidays' effect removed"


@dataclass(frozen=True)
class Grouping:
    """A way to sort days into groups that may each have an effect."""

    keys: Array  # [rows, steps]
    strictness: float  # the squared standard errors that an effect must pass
    yearly: bool = False
    holidays: bool = False


@dataclass(frozen=True)
class Effects:
    """What the calendar adds to each step, or the logarithm of its factor."""

    past: Floats  # [windows, steps, channels]
    calendar: Floats  # this and the next: [windows, horizon, channels]
    holidays: Floats
    # The rest are [windows, 1, channels].
    factors: Array
    dated: Array  # the calendar has an effect
    yearly: Array  # some days of the year have an effect, which may be that of a holiday
    usual: Floats  # this and the next are of the values that were learned from
    highest: Floats

    @classmethod
    def make_empty(cls, windows: int, steps: int, horizon: int, channels: int) -> Self:
        numbers = (np.zeros((windows, n, channels)) for n in (steps, horizon, horizon))
        facts = (np.zeros((windows, 1, channels), kind) for kind in [bool] * 3 + [float] * 2)
        return cls(*numbers, *facts)

    def remove(self, windows: Windows) -> Windows:
        """Gives windows with histories of their own, as they would be with no calendar."""
        raw = windows.targets(self.past.shape[1])
        own = np.arange(raw.shape[1]) < windows.lengths[:, None]
        raw = np.where(own[..., None], raw, np.nan)
        logs = np.where(self.factors, self.past, 0)
        plain = raw * np.exp(-logs) - (self.past - logs)
        # An effect that failed to come must not leave a value unlike any that was seen.
        plain = np.where(self.factors, np.minimum(plain, np.maximum(raw, self.highest)), plain)
        plain = np.where((raw < 0).any(1, keepdims=True), plain, plain.clip(0))
        plain[logs < IDLE] = np.nan
        plain = np.where(np.isnan(plain).all(1, keepdims=True), self.usual, plain)
        found = copy_histories(windows, self.calendar.shape[1])
        found.panel.values = plain[own]
        found.panel.static[WITHOUT_CALENDAR] = np.asarray(self.dated.any((1, 2)))
        found.panel.static[WITHOUT_HOLIDAYS] = np.asarray(self.yearly.any((1, 2)))
        return found

    def restore(self, lines: Floats, *, holidays: bool = True) -> Floats:
        """Puts the effects into a forecast [windows, lines, horizon, channels]."""
        effect = self.calendar + self.holidays * holidays
        logs = np.where(self.factors, effect, 0)
        return np.asarray(lines * np.exp(logs)[:, None] + (effect - logs)[:, None])


def copy_histories(windows: Windows, horizon: int) -> Windows:
    """Gives each window a series of its own, since those of a backtest overlap."""
    panel, offsets = windows.panel, offsets_of(windows.lengths)
    own = panel.with_rows(ranges(windows.starts, windows.origins), offsets)
    own.places = windows.places
    own.ahead = {name: windows.take_covariate(name, horizon) for name in panel.future}
    own.static = {name: cells[windows.series] for name, cells in panel.static.items()}
    moved = (offsets[:-1] - windows.starts)[:, None, None]
    return replace(
        windows,
        panel=own,
        series=np.arange(len(windows)),
        starts=own.starts,
        origins=own.stops,
        readable=None if windows.readable is None else windows.readable + moved,
    )


@lru_cache(64)
def count_learned_steps(frequency: Frequency | None) -> int:
    """Counts the newest steps that the calendar reads, which is none for months and longer."""
    if frequency is None:
        return MOST_STEPS
    weekly = frequency == Frequency("day", 7)
    if not (weekly or frequency.unit == "us" or (0 < frequency.days < 7 and frequency.count == 1)):
        return 0
    steps = min(int((YEARS * YEAR + 2 * RELEARNED) / frequency.days), MOST_STEPS)
    return steps if (weekly or frequency.days < 2) and count_learned_days(frequency) > 0 else 0


def count_learned_days(frequency: Frequency) -> int:
    return int(min(YEARS * YEAR, MOST_STEPS * frequency.days - 2 * RELEARNED))


def leaves_dates_to_covariates(panel: Panel) -> bool:
    """Whether steps under a day have known covariates, which a day's mean would blur."""
    return bool(panel.future and panel.frequency and panel.frequency.unit == "us")


def has_calendar(windows: Windows) -> Array:
    """Marks the windows whose series is dated, fine and long enough to show a calendar."""
    panel, frequency = windows.panel, windows.panel.frequency
    if not (frequency and panel.times and panel.times.dated and count_learned_steps(frequency)):
        return np.zeros(len(windows), bool)
    steps = (windows.origins - panel.offsets[windows.series]).clip(max=MOST_STEPS)
    least: Array | float = np.inf if leaves_dates_to_covariates(panel) else LEAST_DAYS
    if COUNTRY in panel.static:
        least = np.where(panel.static[COUNTRY][windows.series] != "", LEAST_HOLIDAY_DAYS, least)
    found = steps * frequency.days >= (7 * LEAST_WEEKS if frequency.days == 7 else least)
    if windows.bounds is not None:  # a meter's readings add up all earlier effects
        found &= np.isinf(windows.bounds[:, 0]).all(1)
    return np.asarray(found)


def learn_effects(windows: Windows, horizon: int, spec: ForecasterSpec) -> Effects | None:
    """Learns each window's effects from its series up to its origin. None if there are none."""
    panel, country = windows.panel, spec.country
    if not panel.frequency or len(panel.values) * panel.frequency.days < LEAST_HOLIDAY_DAYS:
        return None
    if spec.columns and any(each.dtype == object for each in panel.future.values()):
        return None  # the network has learned what such events do, and they would count twice
    if country and COUNTRY not in panel.static:
        static = panel.static | {COUNTRY: np.full(len(panel), country, object)}
        windows = replace(windows, panel=replace(panel, static=static))
    if not (able := has_calendar(windows)).any() or not (
        following := windows.continue_times(horizon)
    ):
        return None
    panel, chosen = windows.panel, np.flatnonzero(able & ~following.too_late)
    assert panel.times and panel.frequency
    step, channels = 7 if panel.frequency.days == 7 else 1, panel.values.shape[1]
    width = int(windows.lengths.max())
    rows = np.minimum(windows.starts[:, None] + np.arange(width), windows.origins[:, None] - 1)
    past, coming = panel.times.wall.view(np.int64)[rows] // DAY, np.floor(following.days)
    days = np.hstack([past, coming.astype(np.int64)])
    cuts = past[:, -1] if step == 7 else (days[:, width] // RELEARNED * RELEARNED - 1)
    _, firsts, shared = np.unique(
        windows.series[chosen] << 32 | (cuts[chosen] + 2**31), True, return_inverse=True
    )
    leaders, effects = chosen[firsts], None
    steps = (windows.origins - panel.offsets[windows.series])[leaders]
    steps = steps.clip(max=count_learned_steps(panel.frequency))
    reach = np.maximum(steps, (days[:, -1] - days[:, 0])[leaders] // step).repeat(channels)
    for block, _ in blocks(reach, BLOCK_STEPS):
        fit, channel = np.divmod(block, channels)
        # Each row of the block, once for every window that shares it.
        row, member = np.nonzero(fit[:, None] == shared)
        window, leader = chosen[member], leaders[fit]
        places = (days[window] - cuts[window, None]) // step
        span = int(places.min()), int(places.max())
        grid = Grid(windows.take(leader), channel, steps[fit], cuts[leader], step, span)
        calendar, holidays, yearly = grid.learn()
        if not (calendar.any() or holidays.any()):
            continue
        effects = effects or Effects.make_empty(len(windows), width, horizon, channels)
        dated: Array = np.asarray(calendar.any(1, keepdims=True))
        calendar, holidays = (x[row[:, None], places - grid.first] for x in (calendar, holidays))
        found = (calendar + holidays)[:, :width], calendar[:, width:], holidays[:, width:]
        facts = (x[row] for x in (grid.factors, dated, yearly[:, None], grid.usual, grid.highest))
        for whole, part in zip(vars(effects).values(), (*found, *facts), strict=True):
            whole[window, :, channel[row]] = part
    return effects


class Grid:
    """Histories as [rows, days or weeks], counted from `cuts`, their last days to learn from.

    It also covers the steps of `span`, whose effects are wanted. A step with no value is NaN.
    """

    def __init__(
        self,
        windows: Windows,
        channels: Array,
        steps: Array,
        cuts: Array,
        step: int,
        span: tuple[int, int],
    ) -> None:
        panel = windows.panel
        assert panel.times and panel.frequency
        self.step, self.frequency = step, panel.frequency
        self.countries = panel.static[COUNTRY][windows.series] if COUNTRY in panel.static else None
        rows, row = ranges(windows.origins - steps, windows.origins), np.arange(len(steps))
        row = row.repeat(steps)
        places = (panel.times.wall.view(np.int64)[rows] // DAY - cuts[row]) // step
        inside = (places <= 0) & (places * step > -count_learned_days(panel.frequency))
        rows, row, places = rows[inside], row[inside], places[inside]
        self.first = min(int(places.min(initial=0)), span[0]) - PROFILE_DAYS
        self.ages = -step * np.arange(self.first, max(span[1], 0) + PROFILE_DAYS)
        self.days = cuts[:, None] - self.ages
        cells = row * len(self.ages) + places - self.first
        values = panel.values[rows, channels[row]]
        if (values <= -99).any():
            values = np.where(is_code(values) & (values < 0), np.nan, values)
        self.values = self.rescale(self.average(cells, values))
        known = [each for each in panel.future.values() if each.dtype != object]
        for column in known[:MOST_COVARIATES]:
            self.discount(self.average(cells, column[rows]))
        self.only_holidays = leaves_dates_to_covariates(panel)

    def average(self, cells: Array, values: Floats) -> Floats:
        """Averages the values of each day that has most of its steps."""
        seen, size = ~np.isnan(values), self.days.size
        sums, counts = (np.bincount(cells[seen], x, size) for x in (values[seen], None))
        whole = len(self.frequency.slots) if self.frequency.hours else 1 / self.frequency.days
        found = np.where(counts >= 0.75 * whole, sums / counts.clip(1), np.nan)
        return found.reshape(self.days.shape)

    def rescale(self, x: Floats) -> Floats:
        """Takes logarithms where effects can be factors, and removes the weekly pattern."""
        x = np.where(np.logical_or.accumulate(np.abs(x) > 0, 1), x, np.nan)  # before a launch
        weekdays, self.highest = self.days % 7, np.fmax.reduce(x, 1, keepdims=True)
        positive = ~(x < 0).any(1, keepdims=True)
        # A weekday on which there is next to nothing has no effects.
        self.idle = positive & (average_groups(x, weekdays) < 0.03 * average_rows(x))
        self.idle &= average_rows(np.where(np.isnan(x), np.nan, x > 0)) > 0.5
        x[self.idle] = np.nan
        self.usual = average_rows(x)
        zeros = average_rows(np.where(np.isnan(x), np.nan, x == 0))
        self.factors: Array = positive & (zeros < 0.15) & (self.usual > 0)
        least = np.where(self.factors, LEAST_SHARE * self.usual, 1)
        x = np.where(self.factors, np.log(np.maximum(x, least) / least), x - self.usual)
        return x - average_groups(x, weekdays)

    def discount(self, covariate: Floats) -> None:
        """Leaves to the model what a covariate explains of the changes from week to week."""
        own, theirs = (subtract_earlier(x, 7 // self.step) for x in (self.values, covariate))
        slope = sum_rows(own * theirs) / sum_rows(theirs * theirs + 0 * own).clip(1e-300)
        self.values -= slope * np.nan_to_num(covariate - average_rows(covariate))

    def learn(self) -> tuple[Floats, Floats, Array]:
        """Gives the calendar's and the holidays' effects, and marks the rows with yearly ones."""
        x, stop = self.values, 1 - self.first
        level = running_median(x, LEVEL_WEEKS if self.step == 7 else LEVEL_DAYS)
        calendar, holidays, yearly = np.zeros(x.shape), np.zeros(x.shape), np.zeros(len(x), bool)
        if self.step == 1 and stop > LEAST_PROFILE_DAYS and not self.only_holidays:
            calendar, level = self.learn_profile(level)
        left = x - calendar - level
        floor = 1e-6 * average_rows(np.abs(x)) + 1e-12
        limit = 3 * measure_noise(left, floor)  # one huge value has moved its weekday's mean
        left -= average_groups(left.clip(-limit, limit), self.days % 7)
        if self.step == 7:
            calendar = self.learn_weeks(left, floor)
            left, yearly = left - calendar, np.asarray(calendar.any(1))
        groupings, rows = list(self.groupings()), np.arange(len(x))
        for _ in range(ROUNDS):
            noise = measure_noise(left[rows], floor[rows])
            tried = [try_grouping(left[rows], each, rows, noise) for each in groupings]
            gains = np.array([gain for gain, _ in tried])
            best, helped = gains.argmax(0), gains.max(0) > 0
            for place in np.unique(best[helped]):
                grouping, chosen = groupings[place], helped & (best == place)
                own = rows[chosen]
                effect = np.take_along_axis(tried[place][1][chosen], grouping.keys[own], 1)
                (holidays if grouping.holidays else calendar)[own] += effect
                left[own] -= effect
                yearly[own] |= grouping.yearly
            if not len(rows := rows[helped]):
                break
        calendar[self.idle] = holidays[self.idle] = 0
        return calendar, holidays, yearly

    def groupings(self) -> Iterator[Grouping]:
        places = self.days % CYCLE
        keys = {name: each.take(places) for name, each in tabulate_days().items()}
        if self.step == 7:
            yield Grouping(keys["turn of the month"], 9)
        elif not self.only_holidays:
            for name in ("day", "days left", "workday", "workdays left", "weekday of the month"):
                yield Grouping(keys[name], 8)
            for name in ("date", "date or weekend", "from a Monday", "from a Thursday"):
                yield Grouping(keys[name], 11, yearly=True)
        if self.countries is None:
            return
        names, offsets = np.zeros((2, *self.days.shape), np.int64)
        for country in set(self.countries.tolist()) - {""}:
            own = self.countries == country
            names[own], offsets[own] = find_nearest_holidays(country, self.days[own], self.step)
        near, weekend = names > 0, keys["date or weekend"] % 2 * (self.step == 1)
        places = (offsets + HOLIDAY_REACH + 1) * near
        named = names * 2 * (HOLIDAY_REACH + 1) + places
        for each, strictness in ((2 * places + weekend, 6), (named, 7), (2 * named + weekend, 7)):
            yield Grouping(each * near, strictness, yearly=True, holidays=True)

    def tabulate_years(self, x: Floats) -> tuple[Floats, Array, Array]:
        """Gives [rows, years, dates], and each step's year and date. Other years are `YEARS`."""
        years = np.where(self.ages < 0, YEARS, self.ages // YEAR).clip(max=YEARS).astype(np.intp)
        table = np.full((len(x), YEARS, DATES), np.nan)
        dates = tabulate_days()["date"][self.days % CYCLE] - 1
        row, step = np.nonzero(~np.isnan(x))
        table[row, years[step], dates[row, step]] = x[row, step]
        return table, years, dates

    def learn_profile(self, level: Floats) -> tuple[Floats, Floats]:
        """Gives the yearly profile where it helps, and the level that is then left.

        Each year gets the profile of the others, so what is left of it is as uncertain as the
        future will be.
        """
        x, row = self.values, np.arange(len(level))[:, None]
        table, years, dates = self.tabulate_years(x - fit_trend(x))
        others = running_median(leave_years_out(table)[row, years, dates], PROFILE_DAYS)
        whole = np.nan_to_num(running_median(take_median(table.mT)[row, dates], PROFILE_DAYS))
        profile = np.where(np.isnan(others), whole, others)
        left = running_median(x - profile, LEVEL_DAYS)
        tested = subtract_earlier(0 * (x + others), 28)
        before, after = (np.abs(subtract_earlier(y, 28) + tested) for y in (level, left))
        count = sum_rows(tested + 1)
        share = LEFT_BY_PROFILE - 60 / count.clip(1)  # few years may agree by chance
        helps = sum_rows(after) < share * sum_rows(before)
        helps |= sum_rows(after**2) < share**2 * sum_rows(before**2)  # a short, steep peak
        helps &= (count > 300) & (sum_rows(before) > 1e-6 * sum_rows(np.abs(x)))
        return np.where(helps, profile, 0), np.where(helps, left, level)

    def learn_weeks(self, left: Floats, floor: Floats) -> Floats:
        """Gives the effects of weeks that are fixed by a date, such as the last before Christmas.

        Seven runs of seven dates hold a week's date, and each year has one week in each run. The
        week takes the run on which the years agree best, so a year of 53 weeks shifts nothing.
        """
        table, years, dates = self.tabulate_years(left)
        table = np.fmax.reduce([np.roll(table, -later, 2) for later in range(7)])
        seen, table = ~np.isnan(table), np.nan_to_num(table)
        parts = (np.pad(x, ((0, 0), (0, 1), (0, 0))) for x in (1.0 * seen, table, table * table))
        counts, sums, squares = (x.cumsum(1)[:, -1:] - x for x in parts)
        noise, row = measure_noise(left, floor), np.arange(len(left))[:, None]
        effects = shrink_means(counts, sums, squares, 9 * noise[..., None] ** 2)
        spreads = (squares - sums * sums / counts.clip(1)) / (counts - 1).clip(1)
        spreads[counts < counts.max(2, keepdims=True) - 1] = np.inf
        runs = (dates[..., None] - np.arange(7)) % DATES

        def choose(year: Array | int) -> Floats:
            best = spreads[row[..., None], np.reshape(year, (-1, 1)), runs].argmin(2)
            return np.asarray(effects[row, year, (dates - best) % DATES])

        helps = judge_effects(left, choose(years), noise) > 0
        return np.where(helps[:, None], choose(YEARS), 0)


def try_grouping(
    x: Floats, grouping: Grouping, rows: Array, noise: Floats
) -> tuple[Floats, Floats]:
    """Gives each row's gain from these groups, and their effects [rows, keys]. Key 0 has none."""
    keys, size = grouping.keys[rows], int(grouping.keys.max()) + 1
    cells = keys + size * np.arange(len(x))[:, None]
    seen = ~np.isnan(x) & (keys > 0)
    own, limit = np.where(seen, x, 0), grouping.strictness * noise**2
    parts = 1.0 * seen, own, own * own
    totals = [np.bincount(cells.ravel(), each.ravel(), size * len(x)) for each in parts]
    counts, sums, squares = (each.reshape(-1, size) for each in totals)
    # What happened once on some date is no pattern, unless that was a holiday.
    effects = shrink_means(counts, sums, squares, limit) * (counts > (not grouping.holidays))
    gain = np.zeros(len(x))
    if len(some := np.flatnonzero(effects.any(1))):
        counts, sums, squares = (
            a[cells[some]] - b[some] for a, b in zip(totals, parts, strict=True)
        )
        others = shrink_means(counts, sums, squares, limit[some])
        gain[some] = judge_effects(x[some], others, noise[some])
    return gain * (HOLIDAY_PRIORITY if grouping.holidays else 1), effects


def shrink_means(counts: Array, sums: Array, squares: Array, limit: Floats) -> Floats:
    """Gives each group's mean: whole if it is clear, and 0 if noise or one value may explain it."""
    means = sums / np.maximum(counts, 1)
    energy = sums * means
    doubt = np.maximum(limit, 2 * (squares - energy) / np.maximum(counts - 1, 1))
    return np.asarray(means * (1 - np.square(doubt / np.maximum(energy, doubt))))


def judge_effects(x: Floats, predicted: Floats, noise: Floats) -> Floats:
    """Gives the absolute error that effects save on values they did not see, or 0 if too little."""
    row, step = np.nonzero(predicted * ~np.isnan(x))
    actual, effect = x[row, step], predicted[row, step]
    parts = np.abs(actual) - np.abs(actual - effect), np.abs(effect)
    saved, moved = (np.bincount(row, each, len(x)) for each in parts)
    chance = np.sqrt(np.bincount(row, np.minimum(parts[1], noise[row, 0]) ** 2, len(x)))
    return np.where(saved > np.maximum(RIGHT_SHARE * moved, CHANCE * chance), saved, 0.0)


def measure_noise(x: Floats, floor: Floats) -> Floats:
    return np.maximum(1.25 * average_rows(np.abs(x)), floor)


def fit_trend(x: Floats) -> Floats:
    """Averages the year around each day, and goes on in a straight line at both ends."""
    seen, half, steps = ~np.isnan(x), int(YEAR) // 2, np.arange(x.shape[1])
    first = seen.argmax(1)[:, None] + half
    last = np.maximum(x.shape[1] - 1 - seen[:, ::-1].argmax(1)[:, None] - half, first)
    sums, counts = (np.pad(y.cumsum(1), ((0, 0), (1, 0))) for y in (np.where(seen, x, 0), seen))

    def average_year(middle: Array) -> Floats:
        low, high = (np.clip(middle + side, 0, x.shape[1]) for side in (-half, half + 1))
        total, count = (
            np.take_along_axis(y, high, 1) - np.take_along_axis(y, low, 1) for y in (sums, counts)
        )
        return np.asarray(total / count.clip(1))

    apart = (last - first).clip(1, int(YEAR))
    early = (average_year(first + apart) - average_year(first)) / apart
    late = (average_year(last) - average_year(last - apart)) / apart
    middles = steps.clip(first, last)
    slopes = np.where(steps < first, early, late)
    return np.asarray(average_year(middles) + (steps - middles) * slopes)


def leave_years_out(table: Floats) -> Floats:
    """Gives for each year the median of the others, and then that of all: one more on axis 1."""
    own = np.eye(YEARS + 1, YEARS, dtype=bool)[:, None]
    return take_median(np.where(own, np.nan, table.mT[:, None]))


def take_median(x: Floats) -> Floats:
    """Takes the median of what is not NaN along the last axis."""
    return pick_middle(np.sort(x), np.count_nonzero(~np.isnan(x), -1))


def pick_middle(ordered: Floats, counts: Array) -> Floats:
    firsts = np.arange(0, ordered.size, ordered.shape[-1]).reshape(counts.shape)
    low, high = (ordered.take(firsts + each // 2) for each in (np.maximum(counts - 1, 0), counts))
    return np.asarray((low + high) / 2)


def running_median(x: Floats, width: int) -> Floats:
    padded = np.pad(x, ((0, 0), (width // 2 + 1, width // 2)), constant_values=np.nan)
    counts = (~np.isnan(padded)).cumsum(1)
    ordered = np.array(sliding_window_view(padded[:, 1:], width, 1), order="C")
    ordered.sort()
    return pick_middle(ordered, counts[:, width:] - counts[:, :-width])


def subtract_earlier(x: Floats, lag: int) -> Floats:
    return x[:, lag:] - x[:, :-lag]


def sum_rows(x: Floats) -> Floats:
    """Sums what is not NaN, to [rows, 1]. In order, so that padding cannot change the last bit."""
    return np.asarray(np.where(np.isnan(x), 0, x).cumsum(1)[:, -1:])


def average_rows(x: Floats) -> Floats:
    return np.asarray(sum_rows(x) / np.count_nonzero(~np.isnan(x), 1)[:, None].clip(1))


def average_groups(x: Floats, keys: Array) -> Floats:
    """Gives each step the mean of its row's steps with the same key."""
    size, seen = int(keys.max()) + 1, ~np.isnan(x)
    cells = keys + size * np.arange(len(x))[:, None]
    sums, counts = (np.bincount(cells[seen], y, size * len(x)) for y in (x[seen], None))
    return np.asarray((sums / counts.clip(1))[cells])


@cache
def tabulate_days() -> dict[str, Array]:
    """Gives the keys of each day of a `CYCLE` from 1970 on, by grouping. They start at 1."""
    starts = np.arange(400 * 12 + 1).astype("M8[M]").astype("M8[D]").astype(np.int32)
    lengths, days = np.diff(starts), np.arange(CYCLE, dtype=np.int32)
    first, after = starts[:-1].repeat(lengths), starts[1:].repeat(lengths)
    month, day, weekday = (np.arange(400 * 12) % 12).repeat(lengths), days - first, (days + 3) % 7
    date = np.cumsum([1, 31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30])[month] + day
    works = weekday < 5
    worked = np.r_[0, works.cumsum()]

    def count_from(anchor: int) -> Array:
        """The days since the month's first, second or later such weekday, as for Black Friday."""
        since = (weekday - anchor) % 7
        return np.asarray(1 + since + 7 * (5 * month + day // 7)[days - since])

    keys = {
        "day": 1 + day,
        "days left": after - days,
        "workday": works * (1 + worked[days] - worked[first]),
        "workdays left": works * (worked[after] - worked[days]),
        "weekday of the month": 1 + weekday + 7 * (day // 7),
        "turn of the month": (day < 7) + 2 * (after - days <= 7),
        "date": date,
        "date or weekend": 2 * date + ~works,
        "from a Monday": count_from(0),
        "from a Thursday": count_from(3),
    }
    return {name: each.astype(np.int16) for name, each in keys.items()}
