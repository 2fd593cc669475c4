"""Times written as text: a day, perhaps a clock, and perhaps a zone."""

import re
from contextlib import suppress
from datetime import datetime, timedelta

import numpy as np

from ...core.errors import InputError, brief
from ...core.times import MOMENT, Times
from ..numbers import MISSING
from .clocks import CLOCK_START, parse_clock
from .days import is_day, parse_days
from .errors import CellError, no_time, unreadable
from .fields import as_times, whole_years
from .numbered import from_numbers
from .zones import SUFFIX, with_offsets, with_suffixes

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
