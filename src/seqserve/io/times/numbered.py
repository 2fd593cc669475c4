"""Dates written as numbers: 20240131, 202405, 2024.05, Excel's day counts and Unix time."""

import re
from collections.abc import Iterator

import numpy as np

from ...core.arrays import Array
from ...core.times import DAY, MOMENT, SECOND, Times
from .clocks import merges
from .days import parse_days
from .errors import CellError, OrderError, no_such_week, no_time, unreadable
from .fields import Days, as_times, calendar_days, ordinal_days, week_days

FIRST_YEAR, LAST_YEAR = 1800, 2099
SERIAL_DAYS, SERIAL_EPOCH = (20_000, 80_000), 25_569  # 1954 to 2119, and Excel's 1970-01-01
EPOCH_SECONDS = (1e8, 4.2e9)  # 1973 to 2103
MAX_DATES = 100_000  # distinct ones; more numbers than that are a count
FIELD_WIDTHS = {  # by a column's name and the digits of its numbers
    ("date", 8): (2, 2, 4),
    ("date", 6): (2, 2, 2),
    ("month", 6): (2, 4),
    ("week", 6): (2, 4),
    ("month", 4): (2, 2),
    ("week", 4): (2, 2),
}


def from_numbers(numbers: Array, unit: str = "") -> Times:
    """Dates where all the numbers spell one, and else the numbers as they are.

    `unit` is what their column's name says that they are.
    """
    low, high = numbers.min().item(), numbers.max().item()
    if not -1e19 < low <= high < 1e19:
        at = (np.abs(numbers) < 1e19).argmin()
        raise no_time(at) if np.isnan(numbers[at]) else unreadable(at, numbers[at].item())
    if unit in ("date", "week", "month") and is_serial(low, high, numbers, unit):
        seconds = np.rint((numbers - SERIAL_EPOCH) * 86_400).astype(np.int64)
        return Times.plain((seconds * SECOND).view(MOMENT))
    found = packed(numbers, low, high, unit) or run_together(numbers, unit)
    return found or unix_times(numbers, low, high) or Times.plain(numbers)


def is_serial(low: float, high: float, numbers: Array, unit: str) -> bool:
    """A spreadsheet counts days, and shows that count once a cell has lost its format."""
    if not SERIAL_DAYS[0] <= low <= high <= SERIAL_DAYS[1]:
        return False
    return unit == "date" or np.diff(np.unique(numbers)).min(initial=7) >= 7


def packed(numbers: Array, low: float, high: float, unit: str) -> Times | None:
    """A year with more digits after it, or after its decimal point."""
    if FIRST_YEAR <= low <= high < LAST_YEAR + 1:
        return dotted(numbers, unit)
    if unit in ("month", "date") and 1 <= low <= high < 13:  # 01.2024
        return dated(calendar_days(*fraction(numbers, 4)[::-1]), earliest=FIRST_YEAR)
    digits = len(str(int(high))) - 4
    if digits < 1 or not FIRST_YEAR <= low // 10**digits <= high // 10**digits <= LAST_YEAR:
        return None
    if (numbers % 1).any():
        return None
    year, rest = np.divmod(numbers.astype(np.int64), 10**digits)
    if digits in (4, 6, 8, 10):
        times, exists = with_clock(year, rest * 10 ** (10 - digits))
        if unit == "date" and 0.9 <= exists.mean() < 1:  # a slip among dates
            raise unreadable(exists.argmin(), int(numbers[exists.argmin()]))
        return times if exists.all() else None
    if unit == "date" and rest.max() > 12 and (days := run_together(numbers, unit)):  # 200131
        return days
    if digits == 2 and unit == "week" and rest.max() <= 53:
        weeks = week_days(year, rest)
        if not weeks[1].all():
            raise no_such_week(weeks[1].argmin(), str(int(numbers[weeks[1].argmin()])))
    return next(filter(None, map(dated, periods(year, rest, digits, unit))), None)


def run_together(numbers: Array, unit: str) -> Times | None:
    """Dates that do not start with a whole year, such as 240131 and 31012024, by their name."""
    low, digits = numbers.min(), len(str(int(numbers.max())))
    widths = FIELD_WIDTHS.get((unit, digits + digits % 2))
    if widths is None or low < 1000 or len(numbers) > MAX_DATES or (numbers % 1).any():
        return None
    fields = re.compile("".join(rf"(\d{{{width}}})" for width in widths))
    texts = [f"{int(each):0{sum(widths)}}" for each in numbers.tolist()]
    try:
        found = parse_days(["-".join(fields.split(text)[1:-1]) for text in texts], unit)
    except OrderError:
        raise OrderError(texts[0]) from None
    except CellError:
        return None
    as_named = not found.fiscal and ("K" in found.template) == (unit == "week")
    return dated((found.days, found.exists), FIRST_YEAR) if as_named else None


def periods(year: Array, rest: Array, digits: int, unit: str) -> Iterator[Days]:
    if unit == "quarter" or (digits == 1 and year.min() < year.max() and rest.max() == 4):
        yield calendar_days(year, 3 * rest - 2)
    if digits == 2 and unit != "week":
        yield calendar_days(year, rest)
    if digits == 2 and unit != "month":
        yield week_days(year, rest)
    if digits == 3 and unit == "date":
        yield ordinal_days(year, rest)


def dotted(numbers: Array, unit: str) -> Times | None:
    """2024.3 for a quarter, and 2024.03 for a month or a week. 2024.25 is a fraction of a year."""
    for digits in (1, 2):
        year, rest = fraction(numbers, digits)
        # Weeks need their name, and 2024.01 to 2024.12 are not likely to be fractions.
        if rest.min() >= 1 and (unit == "week" or rest.max() <= 12):
            for days in periods(year, rest, digits, unit):
                if times := dated(days):
                    return times
    return None


def fraction(numbers: Array, digits: int) -> tuple[Array, Array]:
    """The whole part, and the decimals as a number: 0 where there are more than `digits`."""
    scaled = np.rint(numbers * 10**digits)
    whole, rest = np.divmod(scaled.astype(np.int64), 10**digits)
    return whole, np.where(np.abs(numbers * 10**digits - scaled) < 0.02, rest, 0)


def with_clock(year: Array, rest: Array) -> tuple[Times, Array]:
    """`rest` has two digits each for the month, day, hour, minute and second."""
    month, day, hour, minute, second = (rest // 100**place % 100 for place in range(4, -1, -1))
    days, exists = calendar_days(year, month, day)
    clocks = (3600 * hour + 60 * minute + second) * SECOND
    exists &= (minute < 60) & (second < 60) & (clocks <= DAY)
    return as_times(days, clocks), exists


def dated(found: Days, earliest: int = 1) -> Times | None:
    days, exists = found
    in_range = 365 * (earliest - 1971) <= days.min() <= days.max() <= 366 * (LAST_YEAR - 1969)
    return as_times(days) if in_range and exists.all() else None


def unix_times(numbers: Array, low: float, high: float) -> Times | None:
    """Seconds, milliseconds, microseconds or nanoseconds since 1970, by their size."""
    first, last = EPOCH_SECONDS
    for epoch in (1, 10**3, 10**6, 10**9):
        if not first <= max(high, -low) / epoch <= last:
            continue
        if low / epoch < first and (numbers % (86_400 * epoch)).any():  # a count from near 0
            return None
        ticks = np.rint(numbers * (SECOND / epoch)).astype(np.int64)
        moments = ticks.view(MOMENT)
        return None if merges(numbers, ticks) else Times(moments, moments, epoch=epoch)
    return None
