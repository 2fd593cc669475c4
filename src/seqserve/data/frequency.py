"""How far apart a series' steps are, and which times come next."""

import re
from dataclasses import dataclass
from datetime import UTC, timezone, tzinfo
from typing import Literal

import numpy as np

from .arrays import Array
from .errors import InputError
from .times import MOMENT, Times

Unit = Literal["us", "day", "weekday", "month", "number", "irregular"]

DAY = 86_400_000_000
DURATIONS = {"h": 3_600_000_000, "min": 60_000_000, "s": 1_000_000, "ms": 1000, "us": 1}
ALIASES: dict[str, tuple[Unit, int]] = {
    **{name: ("us", length) for name, length in DURATIONS.items()},
    **dict.fromkeys(("m", "me", "bme", "bms"), ("month", 1)),
    **dict.fromkeys(("q", "qe", "qs"), ("month", 3)),
    **dict.fromkeys(("y", "ye", "ys"), ("month", 12)),
    "d": ("day", 1),
    "w": ("day", 7),
    "b": ("weekday", 1),
    "step": ("number", 1),
    "irregular": ("irregular", 1),
}
JITTER = 0.3  # of a step: how far a late reading, or a week cut short by a holiday, may be off
LAST_MOMENT = np.datetime64("9999-12-30", "us")


@dataclass(frozen=True, slots=True)
class Frequency:
    """`count` units from one step to the next. Days and months follow the wall clock."""

    unit: Unit
    count: float = 1

    def __str__(self) -> str:
        if self.unit == "us":
            name, length = next(pair for pair in DURATIONS.items() if self.count % pair[1] == 0)
            return f"{int(self.count // length)}{name}"
        if self.unit == "irregular":
            return self.unit
        names = {"day": "D", "weekday": "B", "month": "M", "number": "step"}
        return np.format_float_positional(float(self.count), trim="-") + names[self.unit]

    @property
    def days(self) -> float:
        """About how long a step is; 0 where that has no meaning."""
        return self.count * {"us": 1 / DAY, "day": 1, "weekday": 1.4, "month": 30.44}.get(
            self.unit, 0
        )

    @property
    def season(self) -> int | None:
        """The steps in the cycle that such data usually has: an hour, day, week or year."""
        if self.unit == "us":
            cycles = (length / self.count for length in (DAY, DURATIONS["h"]))
            return next((int(n) for n in cycles if n.is_integer() and 1 < n <= 288), None)
        if self.unit == "month":
            return int(12 // self.count) if 12 % self.count == 0 else None
        return {("day", 1): 7, ("day", 7): 52, ("weekday", 1): 5}.get((self.unit, int(self.count)))

    def positions(self, times: Times) -> Array | None:
        """The step at which each sorted time falls, counted from 0; None if they do not fit."""
        if self.unit == "irregular":
            return np.arange(len(times))
        if times.dated == (self.unit == "number"):
            return None
        if self.unit == "weekday" and not np.is_busday(times.wall.astype("M8[D]")).all():
            return None
        steps = np.diff(coordinates(times, self.unit)) / self.count
        whole = np.rint(steps)
        if len(steps) and not 1 <= whole.min() <= whole.max() < 1e12:
            return None
        if (np.abs(steps - whole) > JITTER).any():
            return None
        return np.concatenate([[0], whole.cumsum()]).astype(np.int64)

    def shift(self, times: Times, origins: Array, steps: Array) -> Times:
        """The times that lie `steps` after `times[origins]`."""
        start = times[origins]
        if self.unit == "irregular":
            gap = np.median(np.diff(coordinates(times, "us" if times.dated else "number")))
            usual = Frequency("us", round(gap)) if times.dated else Frequency("number", float(gap))
            return usual.shift(times, origins, steps)
        if self.unit == "number":
            numbers = start.instants + steps * self.count
            return Times(numbers, numbers)
        room = (LAST_MOMENT - start.wall.max()) / np.timedelta64(1, "D")
        if steps.max() * self.days > room:
            raise InputError("the forecast would run past the year 9999. Shorten the horizon.")
        units = steps * int(self.count)
        if self.unit == "us":
            instants = start.instants + units.astype("m8[us]")
            return Times(instants, instants + offsets(start, instants), times.zone)
        days = start.wall.astype("M8[D]")
        if self.unit == "month":
            later = shift_months(times.wall.astype("M8[D]"), days, units)
        else:
            later = days + units if self.unit == "day" else np.busday_offset(days, units)
        return from_wall(start, later + (start.wall - days))

    def following(self, times: Times, horizon: int) -> Times:
        return self.shift(times, np.full(horizon, len(times) - 1), np.arange(1, horizon + 1))


IRREGULAR = Frequency("irregular")


def parse_frequency(text: str) -> Frequency:
    found = re.fullmatch(r"(\d{0,20}(?:\.\d{1,40})?) ?([a-zA-Z]+)(?:-[A-Za-z]{3})?", text.strip())
    alias = found and ("m" if found[2] == "MS" else found[2].lower())
    if found and alias in ALIASES:
        unit, length = ALIASES[alias]
        count = float(found[1] or 1) * length
        if unit == "number" and count > 0:
            return Frequency(unit, count)
        if 1 <= count < 1e15 and count.is_integer():
            whole_days = unit == "us" and count % DAY == 0
            return Frequency("day", count // DAY) if whole_days else Frequency(unit, count)
    raise InputError(
        f"The frequency {text[:40]!r} is not known. Use s, min, h, D, B (weekdays), W, M, Q or Y, "
        "with an optional count as in 15min, or `irregular`."
    )


def coordinates(times: Times, unit: Unit) -> Array:
    """Each time as a count of units."""
    if unit == "number":
        return times.instants
    if unit == "us":
        return times.instants.astype(np.int64)
    if unit == "weekday":
        return np.busday_count(np.datetime64("1970-01-01"), times.wall.astype("M8[D]"))
    return times.wall.astype("M8[M]" if unit == "month" else "M8[D]").astype(np.int64)


def infer_frequency(times: Times) -> Frequency | None:
    """The frequency of sorted, distinct times. One time has none."""
    if len(times) < 2:
        return None
    for unit in likely_units(times):
        gaps = np.sort(np.diff(coordinates(times, unit)))
        for gap in (gaps[(len(gaps) - 1) // 2], gaps[0]):
            count = tidy(float(gap), unit, exact=bool((gaps % max(gap, 1e-300) == 0).all()))
            positions = Frequency(unit, count).positions(times) if count > 0 else None
            # Mostly single steps. Otherwise any times would fit a grid that is fine enough.
            if positions is not None and 3 * (np.diff(positions) == 1).sum() >= len(gaps):
                return Frequency(unit, count)
    return IRREGULAR


def tidy(gap: float, unit: Unit, *, exact: bool) -> float:
    """The round step behind a gap that jitters, such as 60 s for 59.98 s."""
    if unit == "number":
        return float(f"{gap:.6g}") if gap % 1 else gap
    if unit != "us" or exact:
        return gap
    rounded = (round(gap / length) * length for length in DURATIONS.values())
    return next(each for each in rounded if abs(each - gap) <= 0.02 * gap)


def likely_units(times: Times) -> list[Unit]:
    if not times.dated:
        return ["number"]
    days = times.wall.astype("M8[D]")
    gaps = np.diff(days).astype(np.int64)
    if gaps.min() < 1 or np.median(np.diff(coordinates(times, "us"))) < 0.8 * DAY:
        return ["us"]
    whole_weeks = (gaps % 7 == 0).all() and len(gaps) > 2
    if gaps.min() >= 25 and not whole_weeks:
        return ["month", "day"]
    skips_weekend = (np.diff(coordinates(times, "weekday")) < gaps).any()
    if gaps.min() == 1 and skips_weekend and np.is_busday(days).all():
        return ["weekday"]
    return ["day"]


def shift_months(seen: Array, days: Array, months: Array) -> Array:
    """Keeps to month ends, or to first or last weekdays, where the dates `seen` do."""

    def first(month: Array) -> Array:
        return month.astype("M8[D]")

    def last(month: Array) -> Array:
        return first(month + 1) - 1

    def first_weekday(month: Array) -> Array:
        return np.busday_offset(first(month), 0, "forward")

    def last_weekday(month: Array) -> Array:
        return np.busday_offset(last(month), 0, "backward")

    later, seen_months = days.astype("M8[M]") + months, seen.astype("M8[M]")
    rules = (first, last, first_weekday, last_weekday)
    shares = [(rule(seen_months) == seen).mean() for rule in rules]
    if max(shares) >= 0.75:  # a holiday may move a few
        return rules[int(np.argmax(shares))](later)
    day = np.sort(seen - first(seen_months))[len(seen) // 2]
    return np.asarray(np.minimum(first(later) + day, last(later)))


def has_rules(zone: tzinfo | None) -> bool:
    return zone is not None and not isinstance(zone, timezone)


def offsets(start: Times, instants: Array) -> Array:
    """The wall clock minus UTC at these instants; that of `start` where no rules are known."""
    if not has_rules(start.zone):
        return np.asarray(start.wall - start.instants)
    local = (each.replace(tzinfo=UTC).astimezone(start.zone) for each in instants.tolist())
    return np.array([each.utcoffset() for each in local], "m8[us]")


def from_wall(start: Times, wall: Array) -> Times:
    wall, offset = wall.astype(MOMENT), start.wall - start.instants
    zone = start.zone
    if zone is not None and not has_rules(zone):  # so that a local midnight keeps its date
        zone = timezone(offset[-1].item())
    return Times(wall - offsets(start, wall - offset), wall, zone)
