"""Times spread over columns such as `year`, `week` and `hour`."""

import re
from collections.abc import Mapping

import numpy as np

from ...core.arrays import Array
from ...core.errors import InputError, brief
from ...core.times import DAY, SECOND, Times
from .arrow import Column, by_distinct, column_clocks, filled, texts_of
from .errors import CellError, no_such_week, unreadable
from .fields import MONTH_NUMBERS, as_times, calendar_days, ordinal_days, week_days, whole_years
from .names import part_beside_year

COUNT = re.compile(r"[a-z .]{0,9}(\d{1,4})(?:\.0+)?([-/]\d{2,4})?")  # Q1, Week 5, FY2023-24
PERIOD = re.compile(r"[A-Za-z ]{0,7}\d\d?(\.0)?")


def from_parts(columns: Mapping[str, Column]) -> Times:
    named = {part_beside_year(name): (name, filled(column)) for name, column in columns.items()}
    if "year" not in named:
        raise InputError(f"The time columns {brief(list(columns))} need a year. Add it to --time.")
    if "month" in named:
        check_calendar_year(*named["year"], named["month"][1])
    clocks = column_clocks(named.pop("hour")[1]) if "hour" in named else 0
    parts = {part: by_distinct(column, counts) for part, (_, column) in named.items()}
    year = parts["year"] if parts["year"].max() > 99 else whole_years(parts["year"])
    if "period" in parts:
        periods = parts.pop("period")
        count = periods_a_year(year, periods, str(named["period"][1][0].as_py()))
        if count in (52, 53):
            parts["week"] = periods
        elif 12 % count == 0:
            parts["month"] = 12 // count * (periods - 1) + 1
        else:  # such as 13 of four weeks, whose dates are not known
            return Times.plain(year + (periods - 1) / count)
    if "ordinal" in parts:
        days, exists = ordinal_days(year, parts["ordinal"])
    elif "week" in parts and not parts.keys() >= {"month", "day"}:
        days, exists = week_days(year, parts["week"], parts.get("day", 1))
        if not exists[at := exists.argmin()]:
            raise no_such_week(at, f"{year[at]}-W{parts['week'][at]:02}")
    elif "day" in parts and not parts.keys() & {"month", "quarter"}:
        days, exists = ordinal_days(year, parts["day"])
    else:
        month = parts.get("month", 3 * parts.get("quarter", 1) - 2)
        days, exists = calendar_days(year, month, parts.get("day", 1))
    clocks = clocks + (60 * parts.get("minute", 0) + parts.get("second", 0)) * SECOND
    if not (exists := exists & (clocks <= DAY)).all():
        at = exists.argmin()
        raise unreadable(at, " ".join(str(each[at]) for each in parts.values()))
    return as_times(days, clocks)


def restarts_yearly(years: Column, periods: Column) -> bool:
    """Whether these are numbers within a year, and not amounts, categories or one long count."""
    pairs = set(zip(years.to_pylist(), map(str, periods.to_pylist()), strict=False))
    own_years, own_periods = map(set, zip(*pairs, strict=True))
    numbered = all(PERIOD.fullmatch(each) for each in own_periods)
    return (
        numbered and len(own_periods) > 1 and (len(own_years) == 1 or len(own_periods) < len(pairs))
    )


def periods_a_year(years: Array, periods: Array, first: str) -> int:
    """`M13`, a year's mean in some statistics, is no month. Part of one year shows no count."""
    most = int(periods.max())
    if first[:1] in "Mm":
        return 12
    return most if most > 12 or (most in (2, 4) and np.ptp(years)) else 12


def counts(distinct: Column) -> Array:
    found = []
    for position, text in enumerate(texts_of(distinct)):
        word = text.strip().lower().rstrip(".")
        count = COUNT.fullmatch(word)
        if count is None and word not in MONTH_NUMBERS:
            raise unreadable(position, text)
        found.append(int(count[1]) if count else MONTH_NUMBERS[word])
    return np.array(found)


def check_calendar_year(name: str, years: Column, months: Column) -> None:
    """In a fiscal year, January may come before April or after it."""
    year, month = str(years[0].as_py()), str(months[0].as_py())
    fiscal = re.search(r"^(fy|fiscal|financial)", name, re.IGNORECASE) or re.search("[-/Ff]", year)
    if fiscal and month.strip().lower() in MONTH_NUMBERS:
        raise CellError(
            0,
            f"has {brief(month)} of the fiscal year {brief(year)}, whose first month is not known. "
            "Give calendar years, or number the months from the start of the fiscal year.",
        )
