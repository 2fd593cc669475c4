"""How far apart a series' steps are, and how that is spelled."""

import re
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from .arrays import Array
from .errors import InputError
from .times import DAY, HOUR, SECOND

Unit = Literal["us", "day", "weekday", "month part", "month", "retail", "number", "irregular"]

DURATIONS = {"h": HOUR, "min": 60 * SECOND, "s": SECOND, "ms": 1000, "us": 1}
DAY_NAMES = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
EVERY_DAY, WEEKDAYS = "1111111", "1111100"  # from Monday on, as NumPy takes them
MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH_PARTS = {(1, 15): "SMS", (15, 31): "SME", (1, 11, 21): "TM", (10, 20, 31): "TME"}


@dataclass(frozen=True, slots=True)
class Frequency:
    """`count` units from one step to the next. All but plain durations follow the wall clock."""

    unit: Unit
    count: float = 1
    week: str = WEEKDAYS  # the days that have steps, for weekdays and for working hours
    hours: tuple[tuple[int, int], ...] = ()  # working hours: each shift's first and last step
    dates: tuple[int, ...] = (1, 15)  # of halves or thirds of months; 31 is the last of any month

    def __str__(self) -> str:
        week = ",".join(
            "-".join(DAY_NAMES[day].title() for day in sorted({run.start(), run.end() - 1}))
            for run in re.finditer("1+", self.week)
        )
        if self.unit == "us":
            name, length = next(pair for pair in DURATIONS.items() if self.count % pair[1] == 0)
            step = f"{int(self.count // length)}{name}"
            shifts = ",".join("-".join(map(format_clock, shift)) for shift in self.hours)
            return f"{step} {shifts} {week}" if shifts else step
        if self.unit == "irregular":
            return self.unit
        if self.unit == "retail":
            return "4-4-5"
        if self.unit == "month part":
            name = "SM" if len(self.dates) == 2 else "TM"
            return MONTH_PARTS.get(self.dates, f"{name} {','.join(map(str, self.dates))}")
        count = np.format_float_positional(float(self.count), trim="-")
        if self.unit == "weekday" and self.week != WEEKDAYS:
            return f"{count}D {week}"
        return count + {"day": "D", "weekday": "B", "month": "M", "number": "step"}[self.unit]

    @property
    def is_elapsed(self) -> bool:
        """Whether a step is a length of time, whatever the wall clock does."""
        return self.unit in ("us", "irregular") and not self.hours

    @property
    def slots(self) -> Array:
        """The times of day at which working hours have a step."""
        step = int(self.count)
        return np.concatenate([np.arange(first, last + 1, step) for first, last in self.hours])

    @property
    def days(self) -> float:
        """About how long a step is; 0 where that has no meaning."""
        if self.hours:
            return 7 / self.week.count("1") / len(self.slots)
        if self.unit == "weekday":
            return self.count * 7 / self.week.count("1")
        if self.unit == "month part":
            return UNIT_DAYS["month"] / len(self.dates)
        return self.count * UNIT_DAYS.get(self.unit, 0)

    @property
    def season(self) -> int | None:
        """The steps in the cycle that such data usually has: an hour, day, week or year."""
        if self.hours:
            return len(self.slots) if 1 < len(self.slots) <= 288 else None
        if self.unit == "us":
            cycles = (length / self.count for length in (DAY, HOUR))
            return next((int(n) for n in cycles if n.is_integer() and 1 < n <= 288), None)
        if self.unit == "month part":
            return 12 * len(self.dates)
        if self.unit in ("month", "retail"):
            return int(12 // self.count) if 12 % self.count == 0 else None
        if self.unit == "weekday":
            return self.week.count("1") if self.count == 1 else None
        return {1: 7, 7: 52}.get(int(self.count)) if self.unit == "day" else None


IRREGULAR, RETAIL = Frequency("irregular"), Frequency("retail")
UNIT_DAYS = {"us": 1 / DAY, "day": 1, "month": 30.44, "retail": 30.44}
ALIASES: dict[str, Frequency] = {
    **{name: Frequency("us", length) for name, length in DURATIONS.items()},
    **dict.fromkeys(("m", "me", "bme", "bms"), Frequency("month")),
    **dict.fromkeys(("q", "qe", "qs"), Frequency("month", 3)),
    **dict.fromkeys(("y", "ye", "ys"), Frequency("month", 12)),
    **{name.lower(): Frequency("month part", dates=dates) for dates, name in MONTH_PARTS.items()},
    "sm": Frequency("month part"),
    "d": Frequency("day"),
    "w": Frequency("day", 7),
    "b": Frequency("weekday"),
    "bh": Frequency("us", HOUR, hours=((9 * HOUR, 16 * HOUR),)),
    "step": Frequency("number"),
    "irregular": IRREGULAR,
}
CLOCK = r"(?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d)?"
DAYS = "(?:{0})(?:-(?:{0}))?".format("|".join(DAY_NAMES))
SPELLING = re.compile(
    r"(?P<count>\d{0,20}(?:\.\d{1,40})?) ?(?P<alias>[a-z]+)(?:-[a-z]{3})?"
    r"(?: (?P<dates>\d\d?(?:,\d\d?){1,2}))?"
    rf"(?: (?P<hours>{CLOCK}-{CLOCK}(?:,{CLOCK}-{CLOCK}){{0,7}}))?"
    rf"(?: (?P<week>{DAYS}(?:,{DAYS}){{0,6}}))?",
    re.IGNORECASE | re.ASCII,
)


def parse_frequency(text: str) -> Frequency:
    """Reads pandas' aliases, and all that `str` makes of a frequency."""
    if text.strip().replace("-", "") in ("445", "454", "544"):
        return RETAIL
    found = SPELLING.fullmatch(text.strip())
    if found and (plain := parse_alias(found)) and (frequency := add_calendar(plain, found)):
        return frequency
    raise InputError(
        f"The frequency {text[:40]!r} is not known. Use s, min, h, D, B (weekdays), W, SM (twice a "
        "month), TM (thirds of months), M, Q or Y, with an optional count as in 15min; 4-4-5; "
        "working hours, as in '1h 09:00-16:00 Mon-Fri'; or `irregular`."
    )


def parse_period_start(text: str) -> int:
    """Gives the weekday or the month, from 0, on which the periods of a frequency start.

    As in pandas, `W-SAT` and `Q-MAR` name the end, and `QS-APR` names the start.
    """
    alias, _, name = text.strip().lower().partition("-")
    names = DAY_NAMES if alias.endswith("w") else MONTH_NAMES
    return (names.index(name) + (not alias.endswith("s"))) % len(names) if name in names else 0


def parse_alias(found: re.Match[str]) -> Frequency | None:
    one = ALIASES.get("m" if found["alias"] == "MS" else found["alias"].lower())
    if one is None:
        return None
    count = float(found["count"] or 1) * one.count
    if one.unit == "number":
        return Frequency("number", count) if count > 0 else None
    if not (1 <= count < 1e15 and count.is_integer()) or (one.unit == "month part" and count > 1):
        return None
    if one.unit == "us" and count % DAY == 0:
        return Frequency("day", count // DAY)
    return replace(one, count=count)


def add_calendar(frequency: Frequency, found: re.Match[str]) -> Frequency | None:
    """Adds the dates, hours and days that follow the alias. None if they do not suit it."""
    if found["dates"]:
        dates = tuple(map(int, found["dates"].split(",")))
        suited = frequency.unit == "month part" and len(dates) == len(frequency.dates)
        if not suited or not divides_month(dates):
            return None
        frequency = replace(frequency, dates=dates)
    if found["hours"]:
        ends = [parse_clock(each) for each in re.split("[-,]", found["hours"])]
        hours = tuple(zip(ends[::2], ends[1::2], strict=True))
        apart = len(set(ends[::2])) == len(hours) and not set(ends[1:-1:2]) & set(ends[2::2])
        if frequency.unit != "us" or frequency.count % SECOND or ends != sorted(ends) or not apart:
            return None
        frequency = replace(frequency, hours=hours, week=EVERY_DAY)
    if found["week"]:
        if frequency.unit not in ("day", "weekday") and not frequency.hours:
            return None
        unit: Unit = "us" if frequency.hours else "weekday"
        frequency = replace(frequency, unit=unit, week=parse_week(found["week"]))
    return frequency


def divides_month(dates: tuple[int, ...]) -> bool:
    """Whether these days cut a month into about equal halves or thirds."""
    least, most = (10, 20) if len(dates) == 2 else (8, 12)
    return 1 <= dates[0] <= dates[-1] <= 31 and all(least <= gap <= most for gap in np.diff(dates))


def parse_week(text: str) -> str:
    week = ["0"] * 7
    for run in text.lower().split(","):
        first, last = DAY_NAMES.index(run[:3]), DAY_NAMES.index(run[-3:])
        for later in range((last - first) % 7 + 1):
            week[(first + later) % 7] = "1"
    return "".join(week)


def parse_clock(text: str) -> int:
    hours, minutes, seconds, *_ = map(int, f"{text}:0".split(":"))
    return (3600 * hours + 60 * minutes + seconds) * SECOND


def format_clock(time: int) -> str:
    minutes, seconds = divmod(time // SECOND, 60)
    return f"{minutes // 60:02}:{minutes % 60:02}" + (f":{seconds:02}" if seconds else "")
