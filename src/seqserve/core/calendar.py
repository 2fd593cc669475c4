"""Calendar arithmetic for many series at once: counting steps, taking them, and inferring them.

Days and months count from January 1970. A monthly series keeps to one day of the month, its anchor.
The calendar repeats every 400 years, weekdays included, so tables of one such cycle serve every
date, and are much quicker than NumPy's conversions.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise

import numpy as np

from .arrays import Array
from .errors import InputError
from .frequency import (
    DURATIONS,
    EVERY_DAY,
    IRREGULAR,
    MONTH_PARTS,
    RETAIL,
    WEEKDAYS,
    Frequency,
    divides_month,
)
from .times import DAY, HOUR, SECOND, Times

CYCLE_DAYS, CYCLE_MONTHS = 146_097, 4800
# The anchors, in order of preference. The anchor `FIXED + n` is n days after the first.
FIRST, LAST, FIRST_WEEKDAY, LAST_WEEKDAY, FIXED = range(5)
MOSTLY = 0.75  # of the dates keep to an anchor; a holiday may move the rest
WEEKDAY_ANCHORS = 1 << FIRST_WEEKDAY | 1 << LAST_WEEKDAY
JITTER = 0.3  # of a step: how far a late reading, or a week cut short by a holiday, may be off
KEPT_MONTHS = 2048  # the longest series whose anchors are kept from one call to the next
# Passes over a table's times go by blocks of this many rows, whose temporary arrays stay in the
# cache. Whole columns would make a trained model's monthly table a fifth slower.
BLOCK = 32_768
MAX_SHIFTS = 3  # in a working day
MONTH = 30.44 * DAY
EPOCH = np.datetime64("1970-01-01")
ONE_SERIES = np.zeros(1, np.intp)  # as the `starts` of a function for many


def weekday_of(days: Array) -> Array:
    """Gives each date's day of the week, from 0 for Monday."""
    return np.asarray(days + 3 - (days + 3) // 7 * 7)  # much quicker than a remainder


@cache
def _anchor_days() -> Array:
    """int32 [months of a cycle, anchors]: the day on which each anchor falls."""
    starts = np.arange(CYCLE_MONTHS + 1).astype("M8[M]").astype("M8[D]").astype(np.int32)
    first, last = starts[:-1], starts[1:] - 1
    first_weekday = first + np.array([0, 0, 0, 0, 0, 2, 1], np.int32)[weekday_of(first)]
    last_weekday = last - np.array([0, 0, 0, 0, 0, 1, 2], np.int32)[weekday_of(last)]
    fixed = np.minimum(first[:, None] + np.arange(31, dtype=np.int32), last[:, None])
    return np.column_stack([first, last, first_weekday, last_weekday, fixed])


@cache
def _day_months() -> Array:
    days = _anchor_days()
    return np.repeat(np.arange(CYCLE_MONTHS, dtype=np.int16), days[:, LAST] - days[:, FIRST] + 1)


@cache
def _day_anchors() -> Array:
    anchors = np.zeros(CYCLE_DAYS, np.int64)
    for anchor, days in enumerate(_anchor_days().T):
        anchors[days] |= 1 << anchor
    return anchors


def month_of(days: Array) -> Array:
    cycles = days // CYCLE_DAYS
    return np.asarray(cycles * CYCLE_MONTHS + _day_months().take(days - cycles * CYCLE_DAYS))


def anchor_day(months: Array, anchors: Array | int) -> Array:
    cycles, within = np.divmod(months, CYCLE_MONTHS)
    return np.asarray(cycles * CYCLE_DAYS + _anchor_days()[within, anchors])


def day_of_month(days: Array) -> Array:
    """Gives each date's day of the month, from 1."""
    return np.asarray(days - anchor_day(month_of(days), FIRST) + 1)


def anchor_bits(days: Array) -> Array:
    """Gives each day a bit for each anchor that falls on it."""
    return _day_anchors().take(days, mode="wrap")


def find_shared_anchors(times: Times, starts: Array) -> Array:
    """[series]: a bit for each anchor on which all of its dates fall."""
    if len(starts) == 1 and len(times) <= KEPT_MONTHS:
        return find_own_anchors(times.wall.tobytes())
    wall, offsets = times.wall.view(np.int64), np.append(starts, len(times))
    firsts = np.unique(starts.searchsorted(np.arange(0, len(wall), BLOCK), "right") - 1).tolist()
    parts = []
    for first, stop in pairwise([*firsts, len(starts)]):
        bits = anchor_bits(wall[offsets[first] : offsets[stop]] // DAY)
        parts.append(np.bitwise_and.reduceat(bits, starts[first:stop] - starts[first]))
    return np.concatenate(parts)


@lru_cache(64)
def find_own_anchors(wall: bytes) -> Array:
    """Caches one series' anchors, which a small request needs twice. Leave them unchanged."""
    days = np.frombuffer(wall, np.int64) // DAY
    return np.asarray(np.bitwise_and.reduce(anchor_bits(days), keepdims=True))


def is_anchored(times: Times, starts: Array) -> Array:
    """[series]: whether its dates keep to one day of the month, or to the month's end."""
    return np.asarray(find_shared_anchors(times, starts) & ~WEEKDAY_ANCHORS, bool)


def collect_weekdays(days: Array, starts: Array) -> Array:
    """[series]: a bit for each day of the week on which it has a row."""
    return np.asarray(np.bitwise_or.reduceat(1 << weekday_of(days), starts))


def find_usual_anchor(days: Array) -> int:
    """Finds the anchor of dates that do not all share one."""
    shares = (anchor_bits(days)[:, None] >> np.arange(FIXED) & 1).mean(axis=0)
    if shares.max() >= MOSTLY:
        return int(shares.argmax())
    return FIXED + int(np.sort(day_of_month(days))[len(days) // 2]) - 1


@dataclass(frozen=True, slots=True)
class Fit:
    """How sorted series lie on the grid of a frequency."""

    steps: Array  # int64 [rows]: from the row before. 1 at a series' start, and where it misfits
    fits: Array  # bool [series]
    singles: Array  # int64 [series]: how many rows are one step after the row before


def fit(frequency: Frequency, times: Times, offsets: Array) -> Fit:
    lengths, steps = offsets[1:] - offsets[:-1], np.ones(len(times), np.int64)
    if frequency.unit == "irregular" or times.dated == (frequency.unit == "number"):
        return Fit(steps, np.full(len(lengths), frequency.unit == "irregular"), lengths - 1)
    rows, gaps, strays = find_odd_gaps(frequency, times)
    series = offsets.searchsorted(rows, "right") - 1
    within = rows > offsets[series]
    rows, gaps, series = rows[within], gaps[within], series[within]
    whole = np.rint(gaps * DAY / MONTH if frequency == RETAIL else gaps)
    wrong = gaps % 7 > 0 if frequency == RETAIL else np.abs(gaps - whole) > JITTER
    wrong |= (whole < 1) | (whole >= 1e12)
    whole[wrong] = 1
    steps[rows] = whole
    allowed = 1 - MOSTLY if frequency.unit == "month part" else 0
    fits = np.diff(strays.searchsorted(offsets)) <= allowed * lengths
    fits[series[wrong]] = False
    return Fit(steps, fits, lengths - 1 - np.bincount(series[whole > 1], minlength=len(lengths)))


def find_odd_gaps(frequency: Frequency, times: Times) -> tuple[Array, Array, Array]:
    """Finds the rows that are not one step after the row before, and how many steps they are.

    Last, it gives the rows that fall where the calendar has no step.
    """
    count = 1 if frequency.hours else frequency.count
    single = 28 if frequency == RETAIL else int(count) if times.dated else count
    rows, gaps, strays = [], [], []
    for start in range(0, len(times), BLOCK):
        units, off = count_units(frequency, times[start : start + BLOCK + 1])
        between = units[1:] - units[:-1]
        odd = (between != single).nonzero()[0]
        rows.append(start + 1 + odd)
        gaps.append(between[odd] / count)
        strays.append(start + np.ravel(off)[:BLOCK].nonzero()[0])
    return np.concatenate(rows), np.concatenate(gaps), np.concatenate(strays)


def count_units(frequency: Frequency, times: Times) -> tuple[Array, Array | bool]:
    """Gives each time as a count of units, and whether it falls where the calendar has no step."""
    if frequency.unit in ("number", "us") and not frequency.hours:
        return times.ticks, False
    days = times.days
    if frequency.unit in ("day", "retail"):
        return days, False
    if frequency.unit == "month":
        return month_of(days), False
    if frequency.unit == "month part":
        return find_month_part(frequency, days)
    is_open = np.array([day == "1" for day in frequency.week])
    weeks, weekdays = (days + 3) // 7, weekday_of(days)
    workdays, closed = weeks * is_open.sum() + is_open.cumsum()[weekdays], ~is_open[weekdays]
    if not frequency.hours:
        return workdays, closed
    slots, clocks = frequency.slots, times.clocks
    slot = slots.searchsorted(clocks).clip(max=len(slots) - 1)
    return workdays * len(slots) + slot, closed | (slots[slot] != clocks)


def month_part_day(frequency: Frequency, parts: Array) -> Array:
    months, part = np.divmod(parts, len(frequency.dates))
    return anchor_day(months, FIXED - 1 + np.array(frequency.dates)[part])


def find_month_part(frequency: Frequency, days: Array) -> tuple[Array, Array]:
    """Finds the nearest part of a month, and whether a date misses it by over a weekend."""
    count = len(frequency.dates)
    near = count * month_of(days)[..., None] + np.arange(-1, count + 1)
    parts = near[..., 0] + np.abs(month_part_day(frequency, near) - days[..., None]).argmin(-1)
    due = month_part_day(frequency, parts)
    return parts, np.abs(days - due) > np.where(weekday_of(due) >= 5, 2, 0)


@cache
def _retail_calendars() -> Array:
    """Calendars of four- and five-week months, the likeliest first, a row each.

    A row holds the months in a cycle, the month in which it starts, the earliest day on which it
    can start, counted from that month's first, and the weeks in a quarter's first two periods.
    A cycle's last period takes the week that is left over in some years. With 0 months, none is.
    """
    patterns, offsets = ((4, 4), (4, 5), (5, 4)), (-4, -3, -7, -6, 0, -1, -2, -5)
    rows = [(12, 1, offset, 4, 5) for offset in offsets[:2]]  # the National Retail Federation's
    rows += [(0, 0, day, 4, 4) for day in range(91)]
    rows += [(12, month, day, *w) for month in range(12) for day in offsets for w in patterns]
    rows += [(1, 0, day, 0, 0) for day in (*offsets, 7, 14, 21)]  # as each month's first Friday
    return np.array(rows)


def retail_day(calendars: Array, periods: Array, weekday: Array) -> Array:
    """Gives the day on which each period is dated. The arrays broadcast."""
    months, month, offset, first, second = np.moveaxis(_retail_calendars()[calendars], -1, 0)
    cycles, within = np.divmod(periods, np.where(months, months, 12))
    start = offset + np.where(months, anchor_day(month + months * cycles, FIRST), 364 * cycles)
    weeks = 13 * (within // 3) + first * (within % 3 > 0) + second * (within % 3 > 1)
    return np.asarray(start + (weekday - weekday_of(start)) % 7 + 7 * weeks)


def shift_retail(calendars: Array, days: Array, steps: Array | int) -> Array:
    """Gives the date of the period that is `steps` after the one nearest to each day."""
    length = np.where(_retail_calendars()[calendars, 0], CYCLE_DAYS / CYCLE_MONTHS, 364 / 12)
    weekday = weekday_of(days)
    periods = np.rint((days - retail_day(calendars, np.array(0), weekday)) / length)
    return retail_day(calendars, periods.astype(np.int64) + steps, weekday)


@lru_cache(256)
def find_retail_calendar(days: bytes) -> int:
    """Finds the likeliest calendar that fits the longest run of a series' newest dates."""
    newest = np.frombuffer(days, np.int64)[:-100:-1]
    fits = shift_retail(np.arange(len(_retail_calendars()))[:, None], newest, 0) == newest
    return int(fits.cumprod(1).sum(1).argmax())


def find_habits(frequency: Frequency, times: Times, offsets: Array) -> Array | None:
    """[series]: what a frequency leaves to each series: its anchor, calendar or median gap."""
    if frequency.unit == "month":
        shared = find_shared_anchors(times, offsets[:-1])
        if len(shared) == 1 and (bits := shared.item()):  # quicker for a small request
            return np.array([(bits & -bits).bit_length() - 1])
        anchors = np.bitwise_count((shared - 1) & ~shared)  # the lowest bit
        for series in (shared == 0).nonzero()[0].tolist():
            anchors[series] = find_usual_anchor(times[offsets[series] : offsets[series + 1]].days)
        return np.asarray(anchors)
    if frequency.unit == "retail":
        each_days = np.split(times.days, offsets[1:-1])
        return np.array([find_retail_calendar(days.tobytes()) for days in each_days])
    if frequency.unit != "irregular":
        return None
    gaps = [np.diff(each) for each in np.split(times.ticks, offsets[1:-1])]
    medians = np.array([np.median(each) if len(each) else np.nan for each in gaps])
    if (lone := np.isnan(medians)).any():  # only in a data set, whose series share a frequency
        medians[lone] = np.median(medians[~lone])
    return np.rint(medians).astype(np.int64) if times.dated else medians


def shift(frequency: Frequency, start: Times, steps: Array, habit: Array | None) -> Times:
    """Gives the times that lie `steps` after `start`. The arrays broadcast."""
    if not start.dated:
        return Times.from_naive(start.ticks + steps * (frequency.count if habit is None else habit))
    count = int(frequency.count)
    if frequency.is_elapsed:
        return start.move_to(
            start.ticks + steps * (count if habit is None else habit), on_wall=False
        )
    days, clocks = start.days, start.clocks
    if frequency.unit == "day":
        days = days + steps * count
    elif habit is not None and frequency == RETAIL:
        days = shift_retail(habit, days, steps)
    elif habit is not None:
        days = anchor_day(month_of(days) + steps * count, habit)
    elif frequency.unit == "month part":
        days = month_part_day(frequency, find_month_part(frequency, days)[0] + steps)
    else:
        workdays = steps * count
        if frequency.hours:
            slots = frequency.slots
            workdays, slot = np.divmod(slots.searchsorted(clocks) + steps, len(slots))
            clocks = slots[slot]
        days = np.busday_offset(EPOCH + days, workdays, weekmask=frequency.week).view(np.int64)
    return start.move_to(days * DAY + clocks, on_wall=True)


def floor_times(frequency: Frequency, times: Times, offsets: Array, first: int) -> Times:
    """Gives the start of the period that holds each time. `first` is its weekday or month."""
    count, unit = int(frequency.count), frequency.unit
    if unit == "number":
        return Times.from_naive(np.floor(times.instants / frequency.count + 1e-9) * frequency.count)
    if unit == "us" and not frequency.hours:  # aligned with the clock of each series' first row
        zone = (times.wall - times.instants)[offsets[:-1]].repeat(np.diff(offsets))
        past = (times.instants + zone).view(np.int64) % count
        return times.move_to(times.ticks - past, on_wall=False)
    days = times.days
    if unit == "day":
        days = days - (days + 3 - first) % count
    elif unit == "month":
        months = month_of(days)
        days = anchor_day(months - (months - first) % count, FIRST)
    elif unit == "weekday" and count == 1:
        days = np.busday_offset(EPOCH + days, 0, "backward", frequency.week).view(np.int64)
    elif unit == "month part" and frequency.dates[0] == 1:
        parts = find_month_part(frequency, days)[0]
        days = month_part_day(frequency, parts - (month_part_day(frequency, parts) > days))
    else:
        raise InputError(
            f"Rows cannot be aggregated to {frequency}. Use s, min, h, D, B, W, SMS, TM, M, Q or Y."
        )
    return times.move_to(days * DAY, on_wall=True)


def find_even_frequency(times: Times, offsets: Array) -> Frequency | None:
    """Finds the frequency, if all series are sorted and have it with no hole.

    Each series of two rows or more would get the same from `infer_frequency`.
    """
    if len(times) < len(offsets):  # no series has two rows
        return None
    least, most = find_gap_range(times.ticks, offsets)
    if least <= 0:
        return None
    if not times.dated:
        return Frequency("number", round_gap(least)) if least == most else None
    if most < 0.8 * DAY:
        return Frequency("us", least) if least == most else None
    if times.zone is not None:
        least, most = find_gap_range(times.wall.view(np.int64), offsets)
    if most < 25 * DAY:
        whole_days = least == most > 0 and least % DAY == 0
        return Frequency("day", least // DAY) if whole_days else None
    count = round(most / MONTH)
    if count > 12 or least < count * MONTH - 3.5 * DAY or most > count * MONTH + 3.5 * DAY:
        return None
    anchored = np.count_nonzero(is_anchored(times, offsets[:-1])) == len(offsets) - 1
    return Frequency("month", count) if anchored else None


def find_gap_range(ticks: Array, offsets: Array) -> tuple[float, float]:
    """Finds the least and the greatest gap within a series."""
    least, most = np.inf, -np.inf
    longest = offsets[np.diff(offsets).argmax()] if len(offsets) > 2 else 0
    for start in range(0, len(ticks) - 1, BLOCK):
        block = ticks[start : start + BLOCK + 1]
        gaps = block[1:] - block[:-1]
        if len(offsets) > 2:  # between two series, put the first gap of the longest
            first, stop = offsets.searchsorted((start + 1, start + len(block)))
            gaps[offsets[first:stop] - start - 1] = ticks[longest + 1] - ticks[longest]
        least, most = min(least, gaps.item(gaps.argmin())), max(most, gaps.item(gaps.argmax()))
    return least, most


def infer_frequency(times: Times) -> Frequency | None:
    """Infers the frequency of sorted, distinct times. One time has none."""
    if len(times) < 2:
        return None
    offsets = np.array([0, len(times)])
    if even := find_even_frequency(times, offsets):
        return even
    for frequency in guess_frequencies(times):
        found = fit(frequency, times, offsets)
        # Mostly single steps. Otherwise any times would fit a grid that is fine enough.
        if found.fits[0] and 3 * found.singles[0] >= len(times) - 1:
            return frequency
    return IRREGULAR


def match_common_frequencies(times: Times, offsets: Array) -> Iterator[tuple[Frequency, Array]]:
    """Yields common frequencies, each with the series to which `infer_frequency` would give it.

    This spares a table of many short series with holes an inference for each.
    """
    if not times.dated or times.zone is not None:
        return
    days, starts = times.days, offsets[:-1]
    gaps, spans = np.diff(offsets) - 1, days[offsets[1:] - 1] - days[starts]
    if (clocks := times.clocks).any():
        if (clocks % HOUR).any():
            return
        found = fit(hourly := Frequency("us", HOUR), times, offsets)
        # With every hour and no whole day left out, these are no working hours.
        shown = np.bitwise_count(np.bitwise_or.reduceat(1 << clocks // HOUR, starts)) == 24
        shown &= np.maximum.reduceat(found.steps, starts) < 24
        yield hourly, shown & (2 * found.singles > gaps)
        return
    weekdays, anchored = collect_weekdays(days, starts), is_anchored(times, starts)
    for frequency, shown in (
        (Frequency("day"), weekdays == 0b1111111),
        # With so many rows, some are one day apart and some a weekend.
        (Frequency("weekday"), (weekdays == 0b11111) & (gaps > 4) & (2 * gaps > spans)),
        (Frequency("day", 7), np.bitwise_count(weekdays) == 1),
        (Frequency("month"), anchored),
        (Frequency("month", 3), anchored),
    ):
        if shown.any():
            found = fit(frequency, times, offsets)
            stepped = shown & found.fits & (found.singles > 0)
            dense = 3 * found.singles >= gaps
            yield frequency, stepped & dense
            if frequency.days == 1:
                yield IRREGULAR, stepped & ~dense
            if (stepped & dense).all():
                return


def find_coarsest_frequency(times: Times) -> Frequency:
    """Finds the longest usual step that all the sorted times lie on, however few they are."""
    if not times.dated:
        return IRREGULAR if (times.ticks % 1).any() else Frequency("number")
    if not np.ptp(times.clocks):
        if is_anchored(times, ONE_SERIES)[0]:
            return Frequency("month")
        return Frequency("day", 1 if (np.diff(times.days) % 7).any() else 7)
    step = int(np.gcd.reduce(np.diff(times.ticks), initial=HOUR))
    return Frequency("us", step) if step % (300 * SECOND) == 0 else IRREGULAR


def guess_frequencies(times: Times) -> Iterator[Frequency]:
    """Yields frequencies that the times may have, the likeliest first."""
    if not times.dated:
        yield from guess_multiples(Frequency("number"), times)
        return
    days = times.days
    gaps = days[1:] - days[:-1]
    least = int(gaps.min())
    if least < 1 or np.median(np.diff(times.ticks)) < 0.8 * DAY:
        yield from guess_working_hours(times, days)
        yield from guess_multiples(Frequency("us"), times)
        return
    weekly = not (gaps % 7).any()
    fixed = len(gaps) > 3 and least == gaps.max() < 100  # 30 days each time is no month
    anchored = is_anchored(times, ONE_SERIES)[0]
    if weekly and not anchored and least == 28 and (gaps == 35).mean() >= 0.15:
        yield RETAIL
    elif least >= 25 and (anchored or (not fixed and (len(gaps) <= 2 or not weekly))):
        yield from guess_multiples(Frequency("month"), times)
    elif 6 <= least < 20 and (gaps % least).any() and not weekly:
        yield from guess_month_parts(days, 3 if np.median(gaps) <= 11 else 2)
    elif least <= 3 and (week := guess_working_days(days, least)) != EVERY_DAY:
        yield from guess_multiples(Frequency("weekday", week=week), times)
        return
    yield from guess_multiples(Frequency("day"), times)


def guess_multiples(one: Frequency, times: Times) -> Iterator[Frequency]:
    """Yields the median gap and the least, in units of `one`."""
    gaps = np.sort(np.diff(count_units(one, times)[0]))
    for gap in dict.fromkeys(gaps[[(len(gaps) - 1) // 2, 0]].tolist()):
        count = gap
        if one.unit == "number":
            count = round_gap(gap)
        elif one.unit == "us" and (gaps % gap).any():  # 60 s is behind a jittery 59.98 s
            rounded = (round(gap / length) * length for length in DURATIONS.values())
            count = next(each for each in rounded if abs(each - gap) <= 0.02 * gap)
        if count > 0:
            yield Frequency(one.unit, count, one.week)


def round_gap(gap: float) -> float:
    return float(f"{gap:.6g}") if gap % 1 else gap


def guess_month_parts(days: Array, count: int) -> Iterator[Frequency]:
    """Yields halves or thirds of months: on the usual dates, and then on the commonest ones."""
    ends = (anchor_bits(days) >> LAST & 1).astype(bool)
    counts = np.bincount(np.where(ends, 31, day_of_month(days)), minlength=32)
    commonest = []
    for _ in range(count):
        if counts[date := int(counts.argmax())] > 1:
            commonest.append(date)
        counts[max(date - 7, 0) : date + 8] = 0
    for dates in (*MONTH_PARTS, (1, 16), tuple(sorted(commonest))):
        if len(dates) == count and divides_month(dates):
            yield Frequency("month part", dates=dates)


def count_skipped_weekdays(days: Array) -> Array:
    """[7]: how often the dates pass over each day of the week; 0 if they ever fall on it."""
    first, last = int(days[0]), int(days[-1])
    passed = (last + 3 - np.arange(7)) // 7 - (first + 2 - np.arange(7)) // 7
    return np.where(np.bincount(weekday_of(days), minlength=7) > 0, 0, passed)


def format_week(closed: Array) -> str:
    return "".join("0" if each else "1" for each in closed.tolist())


def guess_working_days(days: Array, least: int) -> str:
    """Guesses the week of dates that are `least` days apart or more.

    One other than Monday to Friday must show four times over.
    """
    skipped = count_skipped_weekdays(days)
    closed = skipped >= 4
    open_days = days[-1] - days[0] + 1 - skipped[closed].sum()
    weekends = least == 1 and skipped[5:].all()
    if (closed[:5].any() or not weekends) and len(days) >= 0.9 * open_days:
        return format_week(closed)
    return WEEKDAYS if weekends else EVERY_DAY


def guess_working_hours(times: Times, days: Array) -> Iterator[Frequency]:
    """Yields steps at the same times of day, day after day, with nights or weekends left out."""
    gaps = np.sort(np.diff(times.ticks))
    step = int(gaps[(len(gaps) - 1) // 2])
    if step % SECOND or gaps[-1] < 1.5 * step:
        return
    slots, counts = np.unique(times.clocks, return_counts=True)
    if counts.min() < 2 or len(slots) < 2 or np.diff(slots).min() < step or (slots % SECOND).any():
        return
    shifts = np.split(slots, np.flatnonzero(np.diff(slots) != step) + 1)
    days, idle = np.unique(days), DAY - len(slots) * step
    if len(shifts) > MAX_SHIFTS or (0 < idle < 4 * HOUR and len(days) < 7):  # may be chance holes
        return
    skipped = count_skipped_weekdays(days)
    closed = skipped >= 2
    if idle > 0:  # an office: one weekend is enough
        closed[5:] = skipped[5:] > 0
    weeks = 1 if idle > 0 else 2  # and so are whole weeks that only stop for weekends
    closed[5:] |= weekday_of(days).tolist() == [0, 1, 2, 3, 4] * weeks
    open_days = days[-1] - days[0] + 1 - skipped[closed].sum()
    whole_days = max(open_days - 1, 1)  # the first and the last may be parts
    if (idle > 0 or closed.any()) and len(times) >= 0.75 * whole_days * len(slots):
        hours = tuple((int(shift[0]), int(shift[-1])) for shift in shifts)
        yield Frequency("us", step, format_week(closed), hours)
