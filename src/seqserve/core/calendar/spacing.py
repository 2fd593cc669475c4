"""Infers a frequency from the spacing of times."""

from collections.abc import Iterator

import numpy as np

from ..arrays import Array
from ..frequency import DURATIONS, EVERY_DAY, IRREGULAR, WEEKDAYS, Frequency
from ..times import DAY, HOUR, SECOND, Times
from . import months
from .steps import BLOCK, coordinates, fit, local_days, shared_anchors

MONTH = 30.44 * DAY
WEEKDAY_ANCHORS = 1 << months.FIRST_WEEKDAY | 1 << months.LAST_WEEKDAY
MAX_SHIFTS = 3  # in a working day


def even_frequency(times: Times, offsets: Array) -> Frequency | None:
    """The quick road: the frequency, if all series are sorted and have it with no hole.

    Each series of two rows or more would get the same from `infer_frequency`.
    """
    least, most = gap_range(times.ticks, offsets)
    if not 0 < least <= most:
        return None
    if not times.dated:
        return Frequency("number", tidy_number(least)) if least == most else None
    if most < 0.8 * DAY:
        return Frequency("us", least) if least == most else None
    if times.zone is not None:
        least, most = gap_range(times.wall.view(np.int64), offsets)
    if most < 25 * DAY:
        whole_days = least == most > 0 and least % DAY == 0
        return Frequency("day", least // DAY) if whole_days else None
    count = round(most / MONTH)
    if count > 12 or least < count * MONTH - 3.5 * DAY or most > count * MONTH + 3.5 * DAY:
        return None
    anchored = np.count_nonzero(shared_anchors(times, offsets) & ~WEEKDAY_ANCHORS)
    return Frequency("month", count) if anchored == len(offsets) - 1 else None


def gap_range(ticks: Array, offsets: Array) -> tuple[float, float]:
    """The least and the greatest gap within a series."""
    least, most = np.inf, -np.inf
    for start in range(0, len(ticks) - 1, BLOCK):
        block = ticks[start : start + BLOCK + 1]
        gaps = block[1:] - block[:-1]
        if len(offsets) > 2:
            first, stop = offsets.searchsorted((start + 1, start + len(block)))
            within = np.ones(len(gaps), bool)
            within[offsets[first:stop] - start - 1] = False
            if not within.any():
                continue
            gaps[~within] = gaps[within.argmax()]
        least, most = min(least, gaps.item(gaps.argmin())), max(most, gaps.item(gaps.argmax()))
    return least, most


def infer_frequency(times: Times) -> Frequency | None:
    """The frequency of sorted, distinct times. One time has none."""
    if len(times) < 2:
        return None
    offsets = np.array([0, len(times)])
    if even := even_frequency(times, offsets):
        return even
    for frequency in candidates(times):
        found = fit(frequency, times, offsets)
        # Mostly single steps. Otherwise any times would fit a grid that is fine enough.
        if found.fits[0] and 3 * found.singles[0] >= len(times) - 1:
            return frequency
    return IRREGULAR


def candidates(times: Times) -> Iterator[Frequency]:
    """Frequencies that the times may have, the likeliest first."""
    if not times.dated:
        yield from multiples(Frequency("number"), times)
        return
    days = local_days(times)
    gaps = days[1:] - days[:-1]
    least = int(gaps.min())
    if least < 1 or np.median(np.diff(times.ticks)) < 0.8 * DAY:
        yield from working_hours(times, days)
        yield from multiples(Frequency("us"), times)
        return
    if (least, gaps.max()) == (28, 35) and not (gaps % 7).any() and (gaps == 35).mean() >= 0.2:
        return  # months of four and five weeks, which steps of 28 days would fall behind
    if 8 <= least <= 10 < gaps.max() == 11 and (gaps == 11).mean() >= 0.1:
        return  # thirds of months, which steps of 10 days would fall behind
    fixed = len(gaps) > 3 and least == gaps.max() < 100  # 30 days each time is no month
    if least >= 25 and not fixed and (len(gaps) <= 2 or (gaps % 7).any()):
        yield from multiples(Frequency("month"), times)
    elif 10 <= least < 20 and (gaps % least).any() and (gaps % 7).any():
        yield from twice_a_month(days)
    elif least <= 3 and (week := working_days(days, least)) != EVERY_DAY:
        yield from multiples(Frequency("weekday", week=week), times)
        return
    yield from multiples(Frequency("day"), times)


def multiples(one: Frequency, times: Times) -> Iterator[Frequency]:
    """The median gap and the least, in units of `one`."""
    gaps = np.sort(np.diff(coordinates(one, times)[0]))
    for gap in dict.fromkeys(gaps[[(len(gaps) - 1) // 2, 0]].tolist()):
        count = gap
        if one.unit == "number":
            count = tidy_number(gap)
        elif one.unit == "us" and (gaps % gap).any():  # 60 s is behind a jittery 59.98 s
            rounded = (round(gap / length) * length for length in DURATIONS.values())
            count = next(each for each in rounded if abs(each - gap) <= 0.02 * gap)
        if count > 0:
            yield Frequency(one.unit, count, one.week)


def tidy_number(gap: float) -> float:
    return float(f"{gap:.6g}") if gap % 1 else gap


def twice_a_month(days: Array) -> Iterator[Frequency]:
    """The usual pairs of dates, and then the commonest date with the commonest far from it."""
    for dates in ((1, 15), (15, 31), (1, 16)):
        yield Frequency("half month", dates=dates)
    ends = (months.anchor_bits(days) >> months.LAST & 1).astype(bool)
    counts = np.bincount(np.where(ends, 31, months.day_of_month(days)), minlength=32)
    one = int(counts.argmax())
    other = int((counts * (np.abs(np.abs(np.arange(32) - one) - 15) <= 5)).argmax())
    if other and counts[other] > 1:
        yield Frequency("half month", dates=(min(one, other), max(one, other)))


def skipped_weekdays(days: Array) -> Array:
    """[7]: how often the dates pass over each day of the week; 0 if they ever fall on it."""
    first, last = int(days[0]), int(days[-1])
    passed = (last + 3 - np.arange(7)) // 7 - (first + 2 - np.arange(7)) // 7
    return np.where(np.bincount(months.weekday_of(days), minlength=7) > 0, 0, passed)


def week_without(closed: Array) -> str:
    return "".join("0" if each else "1" for each in closed.tolist())


def working_days(days: Array, least: int) -> str:
    """The week of dates that are `least` days apart or more.

    One other than Monday to Friday must show four times over.
    """
    skipped = skipped_weekdays(days)
    closed = skipped >= 4
    open_days = days[-1] - days[0] + 1 - skipped[closed].sum()
    weekends = least == 1 and skipped[5:].all()
    if (closed[:5].any() or not weekends) and len(days) >= 0.9 * open_days:
        return week_without(closed)
    return WEEKDAYS if weekends else EVERY_DAY


def working_hours(times: Times, days: Array) -> Iterator[Frequency]:
    """Steps at the same times of day, day after day, with nights or weekends left out."""
    gaps = np.sort(np.diff(times.ticks))
    step = int(gaps[(len(gaps) - 1) // 2])
    if step % SECOND or gaps[-1] < 1.5 * step:
        return
    slots, counts = np.unique(times.wall.view(np.int64) - days * DAY, return_counts=True)
    if counts.min() < 2 or len(slots) < 2 or np.diff(slots).min() < step or (slots % SECOND).any():
        return
    shifts = np.split(slots, np.flatnonzero(np.diff(slots) != step) + 1)
    days, idle = np.unique(days), DAY - len(slots) * step
    if len(shifts) > MAX_SHIFTS or (0 < idle < 4 * HOUR and len(days) < 7):  # may be chance holes
        return
    skipped = skipped_weekdays(days)
    closed = skipped >= 2
    if idle > 0:  # an office: one weekend is enough
        closed[5:] = skipped[5:] > 0
    weeks = 1 if idle > 0 else 2  # and so are whole weeks that only stop for weekends
    closed[5:] |= months.weekday_of(days).tolist() == [0, 1, 2, 3, 4] * weeks
    open_days = days[-1] - days[0] + 1 - skipped[closed].sum()
    whole_days = max(open_days - 1, 1)  # the first and the last may be parts
    if (idle > 0 or closed.any()) and len(times) >= 0.75 * whole_days * len(slots):
        hours = tuple((int(shift[0]), int(shift[-1])) for shift in shifts)
        yield Frequency("us", step, week_without(closed), hours)
