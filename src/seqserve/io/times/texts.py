"""Times of day, and the rounding errors that spreadsheets leave in them."""

import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from numbers import Real
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from ...core.arrays import Array
from ...core.errors import InputError, brief
from ...core.panel import Panel
from ...core.times import DAY, HOUR, MOMENT, SECOND, Times, zone_offsets
from ..numbers import MISSING
from .dates import (
    CellError,
    as_times,
    from_numbers,
    is_day,
    merges,
    no_time,
    parse_days,
    unreadable,
    whole_years,
)

CLOCK = re.compile(
    r"(\d\d?)(?::(\d\d)(?::(\d\d)(?:[.,](\d{1,9}))?)?)? ?(?:([ap])\.?m\.?)?", re.IGNORECASE
)
CLOCK_START = re.compile(r"(?<![\d:])\d\d?(?::\d\d| ?[AaPp]\.?[Mm]\b)")
# A clock alone, as programs write it: after a count of days, or after Excel's day 0 or 1.
ON_DAY = re.compile(r"(?:(\d) days?,? |1899-12-3[01][T ]|(1900-01-01)[T ])?(.*)", re.DOTALL)
ROUNDINGS = ((SECOND, 10_000), (60 * SECOND, SECOND))  # a unit, and how far off it a time may be


def parse_clock(text: str) -> int | None:
    """Microseconds since midnight. 24:00 is the next midnight."""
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
    """A column of clocks alone. Of a span such as `08:00 - 09:00`, the start."""
    found = [each for each in map(ON_DAY.fullmatch, texts) if each]
    dateless = all(each[2] for each in found)  # strptime's date for a clock with none
    clocks = []
    for position, each in enumerate(found):
        clock = parse_clock(each[3].partition("-")[0].strip())
        if clock is None:
            raise unreadable(position, texts[position])
        clocks.append(clock + DAY * int(each[1] or bool(each[2] and not dateless)))
    return np.array(clocks)


def numbered_clocks(numbers: Array) -> Array:
    """Fractions of a day as Excel keeps them, hours up to 24, or numbers such as 930 for 09:30."""
    if numbers.max() <= 1 and (numbers % 1).any():
        clocks = numbers * 86_400
    elif numbers.max() < 100:
        clocks = numbers * 3600
    else:
        hours, minutes = np.divmod(numbers, 100)
        clocks = np.where(minutes < 60, 3600 * hours + 60 * minutes, -1)
    if (wrong := ~((clocks >= 0) & (clocks <= 86_400))).any():
        raise unreadable(wrong.argmax(), numbers[wrong.argmax()].item())
    return np.asarray(np.rint(clocks * 1000).astype(np.int64) * 1000)


def rounded(times: Times) -> Times:
    """Whole seconds, if all times are a hair off them: Excel's 23:59:59.998 is midnight."""
    # A second is a multiple of 64 microseconds, and an error of a few milliseconds is not.
    if not times.dated or times.epoch or not np.bitwise_or.reduce(times.ticks) & 63:
        return times
    for unit, slack in ROUNDINGS:
        whole = (times.ticks + unit // 2) // unit * unit
        if np.abs(whole - times.ticks).max() <= slack and not merges(times.ticks, whole):
            instants = whole.view(MOMENT)
            wall = instants if times.zone is None else instants + (times.wall - times.instants)
            return replace(times, instants=instants, wall=wall)
    return times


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


def offset_minutes(suffix: str, others: set[str]) -> int | None:
    if found := OFFSET.fullmatch(suffix):
        return int(f"{found[1]}1") * (60 * int(found[2]) + int(found[3] or 0))
    partner, paired = PAIRED.get(suffix, (None, 0))
    hours = paired if partner in others else HOURS.get(suffix)
    return None if hours is None else int(60 * hours)


def with_suffixes(wall: Array, suffixes: list[str], texts: list[str]) -> Times:
    """Times that each end in an offset or an abbreviation, or that all end in none."""
    distinct = set(suffixes)
    minutes = {suffix: offset_minutes(suffix, distinct) for suffix in distinct}
    if None not in minutes.values():
        return with_offsets(wall, np.array([minutes[suffix] for suffix in suffixes]))
    if len(distinct) == 1:  # one clock throughout, whichever it is
        return Times.plain(wall)
    at = next(place for place, suffix in enumerate(suffixes) if minutes[suffix] is None)
    if not suffixes[at]:
        raise CellError(at, f"is {texts[at]!r}, with no offset. Give all times one, or none.")
    raise CellError(
        at,
        f"is {texts[at]!r}, and the offset of {suffixes[at]} is not known. Write offsets such as "
        "+02:00, or leave them out and state --time-zone.",
    )


def with_offsets(wall: Array, minutes: Array) -> Times:
    # Offsets that change name no zone, so what follows them is written in UTC.
    zone = timezone(timedelta(minutes=int(minutes[0]))) if (minutes == minutes[0]).all() else UTC
    return Times(wall - minutes.astype("m8[m]"), wall, zone)


def find_zone(name: str) -> tzinfo:
    if name == "UTC" or OFFSET.fullmatch(name):
        return timezone(timedelta(minutes=offset_minutes(name, set()) or 0))
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InputError(
            f"There is no time zone {brief(name)}. Try Europe/Berlin or UTC."
        ) from None


def in_zone(instants: Array, zone: tzinfo) -> Times:
    return Times(instants, instants + zone_offsets(zone, instants), zone)


def localized(times: Times, name: str) -> Times:
    """Times with no zone as this zone's wall clock, and others converted to it."""
    zone, wall = find_zone(name), times.wall
    if times.zone is not None or times.epoch:
        return replace(in_zone(times.instants, zone), epoch=times.epoch)
    # Near a clock change, the offset is that of the day before or that of the day after.
    early, late = (wall - zone_offsets(zone, wall + days) for days in (-ONE_DAY, ONE_DAY))
    early_fits, late_fits = (in_zone(each, zone).wall == wall for each in (early, late))
    if (skipped := ~early_fits & ~late_fits).any():
        raise CellError(
            skipped.argmax(),
            f"is {times.label(int(skipped.argmax()))}, which the clocks of {name} skip. Check the "
            "zone, or give each time its offset.",
        )
    is_late = ~early_fits
    twice = np.flatnonzero(early_fits & late_fits & (early != late))
    for rows in np.split(twice, np.flatnonzero(np.diff(twice) > 1) + 1) if len(twice) else ():
        newest_first = wall[max(rows[0] - 1, 0)] > wall[min(rows[-1] + 1, len(wall) - 1)]
        for clock in np.unique(wall[rows]):  # the second half of its rows came after the change
            same = rows[wall[rows] == clock][:: -1 if newest_first else 1]
            is_late[same[(len(same) + 1) // 2 :]] = True
    return Times(np.where(is_late, late, early), wall, zone)


LONGEST = 64  # characters in a time
NUMBER = re.compile(r"[+-]?(?:\d+[.,]?\d*|\.\d+)(?:[eE][+-]?\d+)?")
MONTH_DOT_YEAR = re.compile(r"[01]\d\.(19|20)\d\d")
# ISO 8601 with no colons, or with the hour alone.
BARE_CLOCK = re.compile(r"(\d{4}-?\d\d-?\d\d)[T _](\d\d?)(\d\d)?(\d\d)?(?=$|[Z+.-])")
GUESSED = ("ISO8601", "mixed")  # pandas' names for no one format


def parse_texts(cells: list[str], unit: str = "", date_format: str | None = None) -> Times:
    """`unit` is what the column's name says that the times are, such as `week`."""
    texts = [cell.strip() for cell in cells]
    for position, text in enumerate(texts):
        if len(text) > LONGEST:
            raise unreadable(position, text)
        if text.lower() in MISSING or text == "NaT":
            raise no_time(position)
    if date_format and date_format not in GUESSED:
        return from_format(texts, date_format)
    if NUMBER.fullmatch(texts[0]) and not MONTH_DOT_YEAR.fullmatch(texts[0]):
        times = from_numerals(texts, unit)
        if times.dated or unit != "month" or "." not in texts[0]:
            return times
        with suppress(CellError):  # 2024.1 for January, and 2024.10 for October
            return from_words(texts, unit)
        return times
    return from_words(texts, unit)


def from_numerals(texts: list[str], unit: str) -> Times:
    for position, text in enumerate(texts):
        if not NUMBER.fullmatch(text):
            raise unreadable(position, text)
    return from_numbers(np.array([float(text.replace(",", ".")) for text in texts]), unit)


def split(text: str) -> tuple[str, str, str]:
    """The day, the clock and the zone. Of a span such as `08:00 - 09:00`, the start."""
    if bare := BARE_CLOCK.match(text):
        text = f"{bare[1]} {bare[2]}:{bare[3] or '00'}:{bare[4] or '00'}{text[bare.end() :]}"
    if (start := CLOCK_START.search(text)) is None:
        return text, "", ""
    day = text[: start.start()].removesuffix("T").removesuffix(" at ")
    clock = text[start.start() :].partition(" - ")[0].replace("\N{NARROW NO-BREAK SPACE}", " ")
    zone = SUFFIX.search(clock)
    return (day, clock[: zone.start()], zone["zone"]) if zone else (day, clock, "")


def from_words(texts: list[str], unit: str) -> Times:
    days, clocks, suffixes = map(list, zip(*map(split, texts), strict=True))
    places = {day: place for place, day in enumerate(dict.fromkeys(days))}
    try:
        found = parse_days(list(places), unit)
    except CellError as error:
        at = days.index(list(places)[error.position])
        raise CellError(at, str(error).replace(repr(days[at]), repr(texts[at]), 1)) from None
    since_midnight = {clock: parse_clock(clock or "0") for clock in dict.fromkeys(clocks)}
    for clock, time in since_midnight.items():
        if time is None:
            raise unreadable(clocks.index(clock), texts[clocks.index(clock)])
    own_days = found.days[[places[day] for day in days]]
    if found.fiscal:  # its first day is not known, so it is a number, as other years are
        return Times.plain(own_days.astype("M8[D]").astype("M8[Y]").astype(np.int64) + 1970.0)
    wall = as_times(own_days, np.array([since_midnight[clock] for clock in clocks])).wall
    return with_suffixes(wall, suffixes, texts)


def from_format(texts: list[str], date_format: str) -> Times:
    layout, first_day = with_weekday(date_format)
    local, suffixes = texts, [""] * len(texts)
    if layout.endswith("%Z"):  # strptime knows only this machine's abbreviations
        layout = layout.removesuffix("%Z").rstrip()
        local, _, suffixes = map(list, zip(*(each.rpartition(" ") for each in texts), strict=True))
    moments: list[datetime] = []
    try:
        moments.extend(strptime(text + first_day, layout) for text in local)
    except (ValueError, OverflowError, re.error) as error:
        if isinstance(error, re.error) or re.search("directive|stray %", str(error)):
            message = f"The date format {brief(date_format)} is not valid: {error}."
            raise InputError(message) from None
        at = len(moments)
        raise CellError(at, f"is {texts[at]!r}, which does not fit {date_format!r}.") from None
    wall = np.array([each.replace(tzinfo=None) for each in moments], MOMENT)
    if "%y" in layout:
        years, month = np.array([each.year for each in moments]), wall.astype("M8[M]")
        wall = (month + 12 * (whole_years(years % 100) - years)) + (wall - month)
    if "%z" not in layout:
        return with_suffixes(wall, suffixes, texts)
    offsets = [each.utcoffset() or timedelta() for each in moments]
    return with_offsets(wall, np.array(offsets, "m8[m]").astype(np.int64))


def with_weekday(layout: str) -> tuple[str, str]:
    """strptime needs a day to go with a week. Returns the format, and what to add to each text."""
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
    return is_day(split(text)[0])


ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
ISO_SHAPE = re.compile(rb"0000-00(?:-00(?:[T ]00:00(?::00(?:\.0{1,6})?)?(Z|[+-]00:00)?)?)?")


def with_timestamps(panel: Panel, stamps: Sequence[Any]) -> list[Panel]:
    """A panel for each kind of time and zone, without the items whose times cannot be read.

    Each item is read on its own, so that its neighbours never decide what its dates mean.
    """
    known: dict[Hashable, Times | None] = {}
    alike: dict[Hashable, dict[int, Times]] = {}
    for index, cells in enumerate(stamps):
        try:
            times = iso_times(cells, known) or parse_stamps(cells)
        except CellError as error:
            message = f"timestamps[{error.position}] {error}"
            panel.roster.refuse(int(panel.places[index]), message, panel.noun)
        else:
            zone = repr(times.zone)  # some kinds of zone have no hash
            alike.setdefault((times.dated, zone, times.epoch), {})[index] = times
    panels = []
    for group in alike.values():
        part = panel if len(group) == len(stamps) else panel.take(np.array(list(group)))
        part.times = Times.join(list(group.values()))
        panels.append(part)
    return panels


def iso_times(cells: Any, known: dict[Hashable, Times | None]) -> Times | None:
    """The quick road, for strings in one ISO form. Items with the same times share the work."""
    if type(cells) is not list:
        return None
    try:
        key = len(cells), "\n".join(cells).encode("ascii")
    except (TypeError, UnicodeError):
        return None
    if key not in known:
        known[key] = parse_iso(cells, key[1])
    return known[key]


def parse_iso(cells: list[str], joined: bytes) -> Times | None:
    first, shapes = cells[0], joined.translate(ZEROS) + b"\n"
    if len(first) > 32 or (width := offset_width(shapes[: len(first)])) is None:
        return None
    if shapes != shapes[: len(first) + 1] * len(cells):
        return None
    if len(first) == 7 and (int(first[:4]) + 1) % 100 == int(first[5:]):  # perhaps a fiscal year
        return None
    try:
        wall = np.array([cell[:-width] for cell in cells] if width else cells, MOMENT)
    except ValueError:
        return None
    if b"0000-" in joined:  # NumPy has a year 0
        return None
    if not width:
        return Times(wall, wall)
    suffixes = [cell[-width:] for cell in cells]
    minutes = {suffix: offset_minutes(suffix, set()) for suffix in set(suffixes)}
    if None in minutes.values():
        return None
    return with_offsets(wall, np.array([minutes[suffix] for suffix in suffixes]))


@lru_cache(64)
def offset_width(shape: bytes) -> int | None:
    """The characters in the offset of an ISO time with 0 for each digit; None for any other."""
    found = ISO_SHAPE.fullmatch(shape)
    return len(found[1] or b"") if found else None


def parse_stamps(cells: Any) -> Times:
    """Takes strings, numbers, and the date types of Python, NumPy and pandas."""
    dtype: Any = getattr(cells, "dtype", None)
    if str(dtype).startswith("period"):
        return parse_stamps(getattr(cells, "dt", cells).to_timestamp())
    if getattr(dtype, "kind", "") == "M":
        moments = np.asarray(cells, MOMENT)  # in UTC
        if (missing := np.isnat(moments)).any():
            raise no_time(missing.argmax())
        zone = getattr(dtype, "tz", None)
        return Times.plain(moments) if zone is None else in_zone(moments, zone)
    cells = cells.tolist() if isinstance(cells, np.ndarray) else list(cells)
    if set(map(type, cells)) <= {int, float} and -(2**63) < min(cells) <= max(cells) < 2**63:
        return from_numbers(np.array(cells, np.float64))
    return parse_texts([as_text(position, cell) for position, cell in enumerate(cells)])


def as_text(position: int, cell: object) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, list | dict | bool) or (type(cell) is int and abs(cell) >= 2**63):
        raise unreadable(position, cell)
    return f"{cell:.17g}" if isinstance(cell, Real) else str(cell)
