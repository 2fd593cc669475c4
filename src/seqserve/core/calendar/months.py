"""Months as integers, and the day of the month that a monthly series keeps to: its anchor.

Days and months count from January 1970. The calendar repeats every 400 years, weekdays included,
so tables of one such cycle serve every date, and are much quicker than NumPy's conversions.
"""

from functools import cache

import numpy as np

from ..arrays import Array

CYCLE_DAYS, CYCLE_MONTHS = 146_097, 4800
# The anchors, in order of preference. The anchor `FIXED + n` is n days after the first.
FIRST, LAST, FIRST_WEEKDAY, LAST_WEEKDAY, FIXED = range(5)
ANCHORS = FIXED + 31
MOSTLY = 0.75  # of the dates keep to an anchor; a holiday may move the rest


def weekday_of(days: Array) -> Array:
    """Monday is 0."""
    return np.asarray((days + 3) % 7)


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
    """The first is 1."""
    return np.asarray(days - anchor_day(month_of(days), FIRST) + 1)


def anchor_bits(days: Array) -> Array:
    """For each day, a bit for each anchor that falls on it."""
    return _day_anchors().take(days, mode="wrap")


def lowest_bit(bits: Array) -> Array:
    return np.asarray(np.bitwise_count((bits - 1) & ~bits))


def usual_anchor(days: Array) -> int:
    """The anchor of dates that do not all share one."""
    shares = (anchor_bits(days)[:, None] >> np.arange(FIXED) & 1).mean(axis=0)
    if shares.max() >= MOSTLY:
        return int(shares.argmax())
    return FIXED + int(np.sort(day_of_month(days))[len(days) // 2]) - 1
