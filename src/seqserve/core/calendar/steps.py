"""Calendar arithmetic for many series at once: counting steps between times, and taking them."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from ..arrays import Array
from ..frequency import Frequency
from ..times import DAY, DURATION, MOMENT, Times, has_rules, zone_offsets
from . import months

JITTER = 0.3  # of a step: how far a late reading, or a week cut short by a holiday, may be off
BLOCK = 32_768  # rows whose temporary arrays stay in the cache
KEPT_MONTHS = 2048  # the longest series whose anchors are kept from one call to the next
EPOCH = np.datetime64("1970-01-01")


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
    rows, gaps, strays = exceptions(frequency, times)
    series = offsets.searchsorted(rows, "right") - 1
    within = rows != offsets[series]
    rows, gaps, series = rows[within], gaps[within], series[within]
    whole = np.rint(gaps)
    wrong = (whole < 1) | (whole >= 1e12) | (np.abs(gaps - whole) > JITTER)
    whole[wrong] = 1
    steps[rows] = whole
    allowed = 1 - months.MOSTLY if frequency.unit == "half month" else 0
    fits = np.diff(strays.searchsorted(offsets)) <= allowed * lengths
    fits[series[wrong]] = False
    return Fit(steps, fits, lengths - 1 - np.bincount(series[whole > 1], minlength=len(lengths)))


def exceptions(frequency: Frequency, times: Times) -> tuple[Array, Array, Array]:
    """The rows that are not exactly one step after the row before, and how many steps they are.

    Last, the rows that fall where the calendar has no step.
    """
    count = 1 if frequency.hours else frequency.count
    rows, gaps, strays = [], [], [np.empty(0, np.intp)]
    for start in range(0, len(times), BLOCK):
        units, off = coordinates(frequency, times[start : start + BLOCK + 1])
        between = units[1:] - units[:-1]
        odd = (between != (int(count) if times.dated else count)).nonzero()[0]
        rows.append(start + 1 + odd)
        gaps.append(between[odd] / count)
        if off is not None:
            strays.append(start + off[:BLOCK].nonzero()[0])
    return np.concatenate(rows), np.concatenate(gaps), np.concatenate(strays)


def local_days(times: Times) -> Array:
    return times.wall.view(np.int64) // DAY


def coordinates(frequency: Frequency, times: Times) -> tuple[Array, Array | None]:
    """Each time as a count of units, and which times fall where the calendar has no step."""
    if frequency.unit in ("number", "us") and not frequency.hours:
        return times.ticks, None
    days = local_days(times)
    if frequency.unit == "day":
        return days, None
    if frequency.unit == "month":
        return months.month_of(days), None
    if frequency.unit == "half month":
        return half_months(frequency, days)
    is_open = np.array([day == "1" for day in frequency.week])
    weeks = (days + 3) // 7
    weekdays = days + 3 - 7 * weeks  # much quicker than a remainder
    workdays, closed = weeks * is_open.sum() + is_open.cumsum()[weekdays], ~is_open[weekdays]
    if not frequency.hours:
        return workdays, closed
    slots, clocks = frequency.slots, times.wall.view(np.int64) - days * DAY
    slot = slots.searchsorted(clocks).clip(max=len(slots) - 1)
    return workdays * len(slots) + slot, closed | (slots[slot] != clocks)


def half_month_day(frequency: Frequency, halves: Array) -> Array:
    anchors = months.FIXED - 1 + np.array(frequency.dates)
    return months.anchor_day(halves // 2, anchors[halves % 2])


def half_months(frequency: Frequency, days: Array) -> tuple[Array, Array]:
    """The nearest half month. A date that was moved off a weekend is no stray."""
    near = 2 * months.month_of(days)[:, None] + np.arange(-1, 3)
    halves = near[:, 0] + np.abs(half_month_day(frequency, near) - days[:, None]).argmin(axis=1)
    due = half_month_day(frequency, halves)
    return halves, np.abs(days - due) > np.where(months.weekday_of(due) >= 5, 2, 0)


def shared_anchors(times: Times, offsets: Array) -> Array:
    """[series]: a bit for each anchor on which all of a series' dates fall."""
    if len(offsets) == 2 and len(times) <= KEPT_MONTHS:
        return lone_anchors(times.wall.tobytes())
    wall = times.wall.view(np.int64)
    if len(wall) <= BLOCK:
        return np.asarray(np.bitwise_and.reduceat(months.anchor_bits(wall // DAY), offsets[:-1]))
    firsts = np.unique(offsets.searchsorted(np.arange(0, len(wall), BLOCK), "right") - 1).tolist()
    parts = []
    for first, stop in zip(firsts, [*firsts[1:], len(offsets) - 1], strict=True):
        bits = months.anchor_bits(wall[offsets[first] : offsets[stop]] // DAY)
        parts.append(np.bitwise_and.reduceat(bits, offsets[first:stop] - offsets[first]))
    return np.concatenate(parts)


@lru_cache(64)
def lone_anchors(wall: bytes) -> Array:
    """For one series, whose frequency and whose coming times both ask. Do not change the result."""
    days = np.frombuffer(wall, np.int64) // DAY
    return np.asarray(np.bitwise_and.reduce(months.anchor_bits(days), keepdims=True))


def habits(frequency: Frequency, times: Times, offsets: Array) -> Array | None:
    """[series]: what a frequency leaves to each series: its anchor, or its median gap."""
    if frequency.unit == "month":
        shared = shared_anchors(times, offsets)
        if len(shared) == 1 and (bits := shared.item()):
            return np.array([(bits & -bits).bit_length() - 1])
        anchors = months.lowest_bit(shared).astype(np.int64)
        for series in (shared == 0).nonzero()[0].tolist():
            days = local_days(times[offsets[series] : offsets[series + 1]])
            anchors[series] = months.usual_anchor(days)
        return anchors
    if frequency.unit != "irregular":
        return None
    gaps = [np.diff(each) for each in np.split(times.ticks, offsets[1:-1])]
    medians = np.array([np.median(each) if len(each) else np.nan for each in gaps])
    if (lone := np.isnan(medians)).any():  # a table's series of one row goes by the others
        medians[lone] = np.median(medians[~lone])
    return np.rint(medians).astype(np.int64) if times.dated else medians


def shift(frequency: Frequency, start: Times, steps: Array, habit: Array | None) -> Times:
    """The times that lie `steps` after `start`. The arrays broadcast."""
    later = shift_plain(frequency, start, steps, habit)
    return replace(later, epoch=start.epoch) if start.epoch else later


def shift_plain(frequency: Frequency, start: Times, steps: Array, habit: Array | None) -> Times:
    if not start.dated:
        return Times.plain(start.instants + steps * (frequency.count if habit is None else habit))
    if not is_elapsed(frequency):
        wall = shift_wall(frequency, start, steps, habit).view(MOMENT)
        if start.zone is None:
            return Times.plain(wall)
        return Times(
            wall - offsets_at(start, wall - (start.wall - start.instants)), wall, start.zone
        )
    elapsed = steps * (int(frequency.count) if habit is None else habit)
    instants = start.instants + elapsed.view(DURATION)
    if start.zone is None:
        return Times.plain(instants)
    return Times(instants, instants + offsets_at(start, instants), start.zone)


def is_elapsed(frequency: Frequency) -> bool:
    """Whether a step is a length of time, whatever the wall clock does."""
    return frequency.unit in ("us", "irregular") and not frequency.hours


def shift_wall(frequency: Frequency, start: Times, steps: Array, anchors: Array | None) -> Array:
    wall, count = start.wall.view(np.int64), int(frequency.count)
    if frequency.unit == "day":
        return np.asarray(wall + steps * (count * DAY))
    days, clocks = np.divmod(wall, DAY)
    if anchors is not None:
        later = months.anchor_day(months.month_of(days) + steps * count, anchors)
    elif frequency.unit == "half month":
        halves = half_months(frequency, days.ravel())[0].reshape(days.shape)
        later = half_month_day(frequency, halves + steps)
    else:
        workdays = steps * count
        if frequency.hours:
            slots = frequency.slots
            workdays, slot = np.divmod(slots.searchsorted(clocks) + steps, len(slots))
            clocks = slots[slot]
        later = np.busday_offset(EPOCH + days, workdays, weekmask=frequency.week).view(np.int64)
    return np.asarray(later * DAY + clocks)


def offsets_at(start: Times, instants: Array) -> Array:
    """The wall clock minus UTC at these instants; that of `start` where no rules are known."""
    if start.zone is not None and has_rules(start.zone):
        return zone_offsets(start.zone, instants)
    return np.asarray(start.wall - start.instants)
