"""Times written as text: a day, perhaps a clock, and perhaps a zone.

Tables and requests share these functions, which need no pandas for usual spellings.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from numbers import Real
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from ..core.arrays import Array
from ..core.calendar import weekday_of
from ..core.errors import InputError, quote_value
from ..core.times import DAY, DURATION, HOUR, MOMENT, SECOND, Times, zone_offsets
from .dates import (
    FISCAL_YEARS,
    NO_TIME,
    CellError,
    SpellingError,
    add_clocks,
    expand_years,
    is_day,
    parse_days,
    parse_numbers,
)
from .numbers import is_missing

CLOCK = re.compile(
    r"(\d\d?)(?::(\d\d)(?::(\d\d)(?:[.,](\d{1,9}))?)?)? ?(?:([ap])\.?m\.?)?", re.IGNORECASE
)
CLOCK_START = re.compile(r"(?<![\d:])\d\d?(?::\d\d| ?[AaPp]\.?[Mm]\b)")
# A clock alone, as programs write it: after a count of days, or after Excel's day 0 or 1.
ON_DAY = re.compile(r"(?:(\d) days?,? |1899-12-3[01][T ]|(1900-01-01)[T ])?(.*)", re.DOTALL)
OFFSET = re.compile(r"(?:UTC|GMT)?([+-])([01]?\d|2[0-3])(?::?([0-5]\d))?")
SUFFIX = re.compile(rf" ?(?P<zone>{OFFSET.pattern}|Z|(?<![A-Z])(?![AP]M)[A-Z]{{3,5}})$")
HOURS = {
    **{"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "MEZ": 1},
    **{"MESZ": 2, "EET": 2, "EEST": 3, "MSK": 3, "SAST": 2, "HKT": 8, "SGT": 8, "JST": 9},
    **{"KST": 9, "AWST": 8, "ACST": 9.5, "ACDT": 10.5, "AEST": 10, "AEDT": 11, "NZST": 12},
    **{"NZDT": 13, "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
    **{"AKST": -9, "AKDT": -8, "HST": -10, "ADT": -3},
}
# Several countries use these. Each has one meaning beside its partner of the other season.
PAIRED = {"CST": ("CDT", -6), "AST": ("ADT", -4), "IST": ("GMT", 1)}
ONE_DAY = np.timedelta64(1, "D")
LONGEST = 64  # characters in a time
NUMBER = re.compile(r"[+-]?(?:\d+[.,]?\d*|\.\d+)(?:[eE][+-]?\d+)?")
MONTH_DOT_YEAR = re.compile(r"0?[01]\d\.(19|20)\d\d")
# ISO 8601 with no colons, or with the hour alone.
BARE_CLOCK = re.compile(r"(\d{4}-?\d\d-?\d\d)[T _](\d\d?)(\d\d)?(\d\d)?(?=$|[Z+.-])")
SEASON_NOTE = re.compile(r" \([A-Z]{3,5}\)$")  # (CEST), which some put only beside a clock change
GUESSED = ("ISO8601", "mixed")  # pandas' names for no one format
ISO_BLOCK = 500  # for more, NumPy lets go of the GIL, and then crashes on a bad date
ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
ISO_SHAPE = re.compile(rb"0000-00(?:-00(?:[T ]00:00(?::00(?:\.0{1,6})?)?(Z|[+-]00:00)?)?)?(\n?)")
ROUNDINGS = ((SECOND, 10_000), (60 * SECOND, SECOND))  # a unit, and how far off it a time may be


def parse_clock(text: str) -> int | None:
    """Gives the microseconds since midnight. 24:00 is the next midnight."""
    if (found := CLOCK.fullmatch(text)) is None:
        return None
    hours, minutes, seconds = (int(each or 0) for each in found.group(1, 2, 3))
    if found[5]:
        if not 0 <= hours <= 12:
            return None
        hours = hours % 12 + 12 * (found[5] in "pP")
    fraction = int((found[4] or "").ljust(6, "0")[:6])
    time = hours * HOUR + (60 * minutes + seconds) * SECOND + fraction
    return time if minutes < 60 and seconds < 60 and time <= DAY else None


def parse_clocks(texts: list[str]) -> Array:
    """Reads a column of clocks alone. Of a span such as `08:00 - 09:00`, the start."""
    if all(map(NUMBER.fullmatch, texts)):
        return parse_clock_numbers(as_floats(texts))
    found = [each for each in map(ON_DAY.fullmatch, texts) if each]
    clocks = [parse_clock(each[3].partition("-")[0].strip()) for each in found]
    dateless = all(each[2] for each in found)  # strptime's date for a clock with none
    days = [int(each[1] or bool(each[2] and not dateless)) for each in found]
    return np.asarray(require_all(clocks, texts) + DAY * np.array(days))


def require_all(found: list[int | None], texts: list[str]) -> Array:
    """Refuses the first text in which nothing was found."""
    if None in found:
        raise SpellingError(found.index(None), texts[found.index(None)])
    return np.array(found)


def as_floats(texts: list[str]) -> Array:
    return np.array([float(text.replace(",", ".")) for text in texts])


def parse_clock_numbers(numbers: Array) -> Array:
    """Reads fractions of a day as Excel keeps them, hours up to 25, or 930 for 09:30."""
    if numbers.max() <= 1 and (numbers % 1).any():
        clocks = numbers * 86_400
    elif numbers.max() < 100:
        clocks = numbers * 3600
    else:
        hours, minutes = np.divmod(numbers, 100)
        clocks = np.where(minutes < 60, 3600 * hours + 60 * minutes, -1)
    if (wrong := ~((clocks >= 0) & (clocks <= 86_400) | (numbers == 25))).any():
        raise SpellingError(wrong.argmax(), numbers[wrong.argmax()].item())
    return np.asarray(np.rint(clocks * 1000).astype(np.int64) * 1000)


def round_times(times: Times, starts: Array) -> Times:
    """Rounds each series whose times are all a hair off: Excel's 23:59:59.998 is midnight."""
    # A second is a multiple of 64 microseconds, and an error of a few milliseconds is not.
    if not times.dated or times.epoch or not np.bitwise_or.reduce(times.ticks) & 63:
        return times
    exact = ticks = times.ticks
    pending = np.bitwise_or.reduceat(exact, starts) & 63 > 0
    for unit, slack in ROUNDINGS:
        whole = (exact + unit // 2) // unit * unit
        merged = np.r_[False, (whole[1:] == whole[:-1]) & (exact[1:] != exact[:-1])]
        merged[starts] = False
        near = pending & ~np.logical_or.reduceat(merged | (np.abs(whole - exact) > slack), starts)
        ticks = np.where(near.repeat(np.diff(starts, append=len(exact))), whole, ticks)
        pending &= ~near
    return times.move_to(ticks, on_wall=False)


def parse_offset(suffix: str, others: set[str]) -> int | None:
    """Gives a zone's minutes from UTC. `others` are the suffixes of the series' other times."""
    if found := OFFSET.fullmatch(suffix):
        return int(f"{found[1]}1") * (60 * int(found[2]) + int(found[3] or 0))
    partner, paired = PAIRED.get(suffix, (None, 0))
    hours = paired if partner in others else HOURS.get(suffix)
    return None if hours is None else int(60 * hours)


def apply_suffixes(wall: Array, suffixes: list[str], texts: list[str]) -> Times:
    """Makes times that each end in an offset or an abbreviation, or that all end in none."""
    distinct = set(suffixes)
    minutes = {suffix: parse_offset(suffix, distinct) for suffix in distinct}
    if None not in minutes.values():
        return apply_offsets(wall, np.array([minutes[suffix] for suffix in suffixes]))
    if len(distinct) == 1:  # one clock throughout, whichever it is
        return Times.from_naive(wall)
    at = next(place for place, suffix in enumerate(suffixes) if minutes[suffix] is None)
    if not suffixes[at]:
        raise SpellingError(at, texts[at], "with no offset. Give all times one, or none.")
    advice = "Write offsets such as +02:00, or leave them out and state --time-zone."
    raise SpellingError(at, texts[at], f"and the offset of {suffixes[at]} is not known. {advice}")


def apply_offsets(wall: Array, minutes: Array) -> Times:
    # Offsets that change name no zone, so what follows them is written in UTC.
    zone = timezone(timedelta(minutes=int(minutes[0]))) if (minutes == minutes[0]).all() else UTC
    return Times(wall - minutes.astype("m8[m]"), wall, zone)


def find_zone(name: str) -> tzinfo:
    if name == "UTC" or OFFSET.fullmatch(name):
        return timezone(timedelta(minutes=parse_offset(name, set()) or 0))
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InputError(
            f"There is no time zone {quote_value(name)}. Try Europe/Berlin or UTC."
        ) from None


def localize(times: Times, name: str | None, starts: Array) -> tuple[Times, Array]:
    """Reads times with no zone as this zone's wall clock, and converts others to it.

    Also returns the rows whose time its clocks skip. `starts` are the first rows of the series.
    """
    if not name or not times.dated:
        return times, starts[:0]
    zone, wall = find_zone(name), times.wall
    if times.zone is not None or times.epoch:
        return Times.in_zone(times.instants, zone, times.epoch), starts[:0]
    # Near a clock change, the offset is that of the day before or that of the day after.
    early, late = (wall - zone_offsets(zone, wall + days) for days in (-ONE_DAY, ONE_DAY))
    early_fits, late_fits = (Times.in_zone(each, zone).wall == wall for each in (early, late))
    is_late, stops = ~early_fits, np.r_[starts[1:], len(wall)]
    twice = np.flatnonzero(early_fits & late_fits & (early != late))
    cuts = np.flatnonzero(np.diff(starts.searchsorted(twice, "right"))) + 1
    for rows in np.split(twice, cuts) if len(twice) else ():
        series = starts.searchsorted(rows[0], "right") - 1
        rows = rows[:: -1 if wall[starts[series]] > wall[stops[series] - 1] else 1]
        rows = rows[wall[rows].argsort(kind="stable")]
        first, stop = (wall[rows].searchsorted(wall[rows], side) for side in ("left", "right"))
        is_late[rows] = 2 * np.arange(len(rows)) >= first + stop  # the second half of a time's rows
    return Times(np.where(is_late, late, early), wall, zone), np.flatnonzero(is_late & ~late_fits)


def count_from_midnight(days: Array, clocks: Array, name: str | None) -> Array:
    """Gives the wall clock on days whose hours are numbered 1 to 25, or 1 to 23, as markets do.

    With no zone, only a Sunday may have 25, and its hour 3 repeats hour 2, as in Central Europe.
    """
    if (clocks.max() <= DAY and not name) or (clocks % HOUR).any():
        return clocks
    distinct, which = np.unique(days, return_inverse=True)
    hours = np.zeros(len(distinct), np.int64)  # a bit for each
    np.bitwise_or.at(hours, which, 1 << (clocks // HOUR).clip(0, 25))
    counted = ((hours >> 25 > 0) | (hours == 2**24 - 2))[which]
    if not name:
        wall = clocks - HOUR * (counted & (weekday_of(days) == 6) & (clocks > 2 * HOUR))
    else:
        zone, midnights = find_zone(name), (days * DAY).view(MOMENT)
        starts = midnights - zone_offsets(zone, midnights - ONE_DAY)
        counts = Times.in_zone(starts + clocks.view(DURATION), zone).wall - midnights
        changes = zone_offsets(zone, starts) != zone_offsets(zone, starts + ONE_DAY)
        wall = np.where(counted & changes, counts.view(np.int64), clocks)
    if (clocks > DAY).any() and (late := counted & (wall > DAY)).any():
        advice = "Correct it, or check --time-zone."
        raise CellError(late.argmax(), f"is hour 25 of a day with no change of clocks. {advice}")
    return np.asarray(wall)


def parse_iso(data: bytes, count: int) -> Times | None:
    """Reads ISO 8601 times of one shape and length, end to end or a line each. Else None."""
    width, shapes = len(data) // count, data.translate(ZEROS)
    if (found := ISO_SHAPE.fullmatch(shapes[:width])) is None:
        return None
    suffix = len(found[1] or b"")
    local = found.start(2) - suffix
    if shapes != shapes[:width] * count:  # perhaps offsets on both sides of UTC
        shapes = shapes.replace(b"+00:00", b"-00:00")
        if not suffix or shapes != shapes[:width] * count:
            return None
    if local == 7 and (int(data[:4]) + 1) % 100 == int(data[5:7]):  # perhaps a fiscal year
        return None
    if b"0000-" in data:  # NumPy has a year 0
        return None
    cells = np.ndarray(count, f"S{local}", data, strides=width)
    try:
        blocks = [cells[at : at + ISO_BLOCK].astype(MOMENT) for at in range(0, count, ISO_BLOCK)]
    except ValueError:
        return None
    wall = np.concatenate(blocks) if blocks[1:] else blocks[0]
    if not suffix:
        return Times.from_naive(wall)
    suffixes = np.ndarray(count, f"S{suffix}", data, local, width)
    runs = np.flatnonzero(np.r_[True, suffixes[1:] != suffixes[:-1]])
    distinct, which = np.unique(suffixes[runs], return_inverse=True)
    minutes = [parse_offset(each.decode(), set()) for each in distinct]
    if None in minutes:
        return None
    return apply_offsets(wall, np.array(minutes)[which].repeat(np.diff(runs, append=count)))


def parse_texts(cells: list[str], unit: str = "", date_format: str | None = None) -> Times:
    """Reads cells of one spelling. `unit` is what their column's name says, such as `week`."""
    lines = "\n".join(cells).encode("ascii", "replace") + b"\n"
    if not date_format and unit != "week" and (times := parse_iso(lines, len(cells))):
        return times
    texts = [cell.strip() for cell in cells]
    for position, text in enumerate(texts):
        if len(text) > LONGEST:
            raise SpellingError(position, text)
        if is_missing(text) or text == "NaT":
            raise CellError(position, NO_TIME)
    if date_format and date_format not in GUESSED:
        return parse_format(texts, date_format)
    if not NUMBER.fullmatch(texts[0]) or MONTH_DOT_YEAR.fullmatch(texts[0]):
        return parse_words(texts, unit)
    for position in (at for at, text in enumerate(texts) if not NUMBER.fullmatch(text)):
        raise SpellingError(position, texts[position])
    times = parse_numbers(as_floats(texts), unit)
    if not times.dated and unit == "month" and "." in texts[0]:
        with suppress(CellError):  # 2024.1 for January, and 2024.10 for October
            return parse_words(texts, unit)
    return times


@lru_cache(4096)
def split_time(text: str) -> tuple[str, str, str]:
    """Splits a time into its day, clock and zone. Of a span such as `08:00 - 09:00`, the start."""
    if bare := BARE_CLOCK.match(text):
        text = f"{bare[1]} {bare[2]}:{bare[3] or '00'}:{bare[4] or '00'}{text[bare.end() :]}"
    if (start := CLOCK_START.search(text)) is None:
        return text, "", ""
    day = text[: start.start()].removesuffix("T").removesuffix(" at ")
    clock = text[start.start() :].partition(" - ")[0].replace("\N{NARROW NO-BREAK SPACE}", " ")
    clock = SEASON_NOTE.sub("", clock)
    zone = SUFFIX.search(clock)
    return (day, clock[: zone.start()], zone["zone"]) if zone else (day, clock, "")


def parse_words(texts: list[str], unit: str) -> Times:
    days, clocks, suffixes = map(list, zip(*map(split_time, texts), strict=True))
    places = {day: place for place, day in enumerate(dict.fromkeys(days))}
    try:
        template, distinct = parse_days(list(places), unit)
    except SpellingError as error:
        at = days.index(list(places)[error.position])
        raise SpellingError(at, texts[at], error.reason) from None
    known = {clock: parse_clock(clock or "0") for clock in set(clocks)}
    own_clocks = require_all([known[clock] for clock in clocks], texts)
    own_days = distinct[[places[day] for day in days]]
    if template in FISCAL_YEARS:  # its first day is not known, so it is a number as other years are
        return Times.from_naive(own_days.astype("M8[Y]").astype(np.int64) + 1970.0)
    return apply_suffixes(add_clocks(own_days, own_clocks).wall, suffixes, texts)


def parse_format(texts: list[str], date_format: str) -> Times:
    layout, first_day = add_weekday(date_format)
    local, suffixes = texts, [""] * len(texts)
    if layout.endswith("%Z"):  # strptime knows only this machine's abbreviations
        layout = layout.removesuffix("%Z").rstrip()
        local, _, suffixes = map(list, zip(*(each.rpartition(" ") for each in texts), strict=True))
    moments: list[datetime] = []
    try:
        moments.extend(strptime(text + first_day, layout) for text in local)
    except (ValueError, OverflowError, re.error) as error:
        if isinstance(error, re.error) or re.search("directive|stray %", str(error)):
            message = f"The date format {quote_value(date_format)} is not valid: {error}."
            raise InputError(message) from None
        at = len(moments)
        raise SpellingError(at, texts[at], f"which does not fit {date_format!r}.") from None
    wall = np.array([each.replace(tzinfo=None) for each in moments], MOMENT)
    if "%y" in layout:
        years, month = np.array([each.year for each in moments]), wall.astype("M8[M]")
        wall = (month + 12 * (expand_years(years % 100) - years)) + (wall - month)
    if "%z" not in layout:
        return apply_suffixes(wall, suffixes, texts)
    offsets = [each.utcoffset() or timedelta() for each in moments]
    return apply_offsets(wall, np.array(offsets, "m8[m]").astype(np.int64))


def add_weekday(layout: str) -> tuple[str, str]:
    """Adds the weekday that strptime needs with a week. Returns the format and each text's end."""
    if "%V" in layout:
        layout = layout.replace("%Y", "%G")
    if not re.search("%[VWU]", layout) or re.search("%[aAuwdj]", layout):
        return layout, ""
    return f"{layout} %w", " 0" if "%U" in layout else " 1"


def strptime(text: str, layout: str) -> datetime:
    text, ends_day = re.subn(r"(?<![\d:])24:00(?!:(?!00))", "00:00", text, count=1)
    return datetime.strptime(text, layout) + timedelta(ends_day)


def looks_like_date(cell: object) -> bool:
    text = str(cell).strip()
    if len(text) > LONGEST or NUMBER.fullmatch(text) or not re.search(r"\d\d", text):
        return False
    return is_day(split_time(text)[0])


def parse_cells(cells: Any) -> Times:
    """Reads an item's `timestamps`: strings, numbers, or dates of Python, NumPy or pandas."""
    if type(cells) is list and type(cells[0]) is str:
        with suppress(TypeError):  # unless some are no strings
            return parse_texts(cells)
    dtype: Any = getattr(cells, "dtype", None)
    if str(dtype).startswith("period"):
        return parse_cells(getattr(cells, "dt", cells).to_timestamp())
    if getattr(dtype, "kind", "") == "M":
        moments = np.asarray(cells, MOMENT)  # in UTC
        if (missing := np.isnat(moments)).any():
            raise CellError(missing.argmax(), NO_TIME)
        return Times.in_zone(moments, getattr(dtype, "tz", None))
    cells = cells.tolist() if isinstance(cells, np.ndarray) else list(cells)
    if set(map(type, cells)) <= {int, float} and -(2**63) < min(cells) <= max(cells) < 2**63:
        return parse_numbers(np.array(cells, np.float64))
    for position, cell in enumerate(cells):
        if isinstance(cell, list | dict | bool) or (type(cell) is int and abs(cell) >= 2**63):
            raise SpellingError(position, cell)
        cells[position] = f"{cell:.17g}" if isinstance(cell, Real) else str(cell)
    return parse_texts(cells)
