"""Dates from their fields. Days count from 1970-01-01, and come with a mask of those that exist."""

import numpy as np

from ...core.arrays import Array
from ...core.calendar.months import FIRST, LAST, anchor_day, weekday_of
from ...core.times import DAY, MOMENT, Times

Days = tuple[Array, Array]  # int64 days, and bool: whether the fields make a date
USUAL_MIDDLE = 1945  # a run of two-digit years has its middle in the hundred years from this one

MONTH_NAMES = (  # English, German, French and Spanish
    "january januar janvier enero jänner",
    "february februar février febrero",
    "march märz mrz mars marzo",
    "april avril abril",
    "may mai mayo",
    "june juni juin junio",
    "july juli juillet julio",
    "august août agosto",
    "september septembre septiembre",
    "october oktober octobre octubre",
    "november novembre noviembre",
    "december dezember décembre diciembre",
)
MONTH_NUMBERS = {
    name[:letters]: number
    for number, names in enumerate(MONTH_NAMES, 1)
    for name in names.split()
    for letters in (3, 4, None)
    if name[:letters] != "jui"
}


def calendar_days(year: Array, month: Array | int = 1, day: Array | int = 1) -> Days:
    months = 12 * (year - 1970) + month - 1
    days = anchor_day(months, FIRST) + day - 1
    exists = (year >= 1) & (year <= 9999) & (month >= 1) & (month <= 12) & (day >= 1)
    return days, exists & (days <= anchor_day(months, LAST))


def ordinal_days(year: Array, day: Array) -> Days:
    first, exists = calendar_days(year)
    days = first + day - 1
    return days, exists & (day >= 1) & (days < calendar_days(year + 1)[0])


def week_days(year: Array, week: Array, weekday: Array | int = 1) -> Days:
    """ISO 8601: a week starts on Monday, and belongs to the year that has its Thursday."""
    fourth, exists = calendar_days(year, 1, 4)
    monday = fourth - weekday_of(fourth) + 7 * (week - 1)
    exists &= (week >= 1) & (monday + 3 < calendar_days(year + 1)[0])
    return monday + weekday - 1, exists


def whole_years(short: Array) -> Array:
    """Two-digit years as the shortest run of years that they can be: 68, 69 and 99, 00 are one."""
    distinct = np.unique(short)
    first = distinct[np.diff(distinct, prepend=distinct[-1] - 100).argmax()]
    years = first + (short - first) % 100
    middle = (first + years.max()) // 2
    return np.asarray(years + USUAL_MIDDLE + (middle - USUAL_MIDDLE) % 100 - middle)


def as_times(days: Array, clocks: Array | int = 0) -> Times:
    return Times.plain((days * DAY + clocks).view(MOMENT))
