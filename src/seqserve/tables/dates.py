"""Dates and times as people spell them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from numbers import Real
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd

from ..data.arrays import Array
from ..data.errors import InputError, brief
from ..data.times import MOMENT, Times
from .numbers import is_missing, is_number

DAY_FORMATS = (
    *(
        mark.join(order)
        for mark in "/-"
        for year in ("%Y", "%y")
        for order in (("%d", "%m", year), ("%m", "%d", year))
    ),
    *("%d.%m.%Y", "%d.%m.%y", "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y年%m月%d日"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d-%b-%Y", "%d-%b-%y"),
    *("%b %Y", "%B %Y", "%Y %b", "%b-%y", "%b-%Y", "%m/%Y", "%m.%Y", "%YM%m"),
)
CLOCK_FORMATS = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")
CLOCK = re.compile(r"(?<![\d:])\d{1,2}:\d\d.*")
OFFSET = re.compile(r"(:\d\d(?:\.\d+)?) ?(Z|UTC|GMT|[+-](?:[01]\d|2[0-3])(?::?[0-5]\d)?)$")
QUARTER = re.compile(r"(\d{4})[- ]?Q([1-4])|Q([1-4])[- /]?(\d{4})", re.IGNORECASE)
LONGEST = 64  # characters in a time


class CellError(InputError):
    """One time cannot be read. The caller knows what to call its position."""

    def __init__(self, position: int, message: str) -> None:
        super().__init__(message)
        self.position = position


def parse_times(
    cells: Sequence[Any] | Array | pd.Index | pd.Series,
    date_format: str | None = None,
    time_zone: str | None = None,
) -> Times:
    """Takes strings, numbers, and the date types of Python, NumPy and pandas."""
    dtype = getattr(cells, "dtype", None)
    if isinstance(dtype, pd.PeriodDtype):
        times = from_index(pd.PeriodIndex(cells).to_timestamp())  # type: ignore[arg-type]
    elif getattr(dtype, "kind", "") == "M":
        times = from_index(pd.DatetimeIndex(cells))  # type: ignore[arg-type]
    else:
        times = from_cells(list(cells), date_format)
    return localized(times, time_zone) if time_zone and times.dated else times


def from_index(index: pd.DatetimeIndex) -> Times:
    if index.hasnans:
        raise CellError(int(index.isna().argmax()), "has no time. Give it one, or remove it.")
    wall = index.tz_localize(None).to_numpy().astype(MOMENT)
    if index.tz is None:
        return Times(wall, wall)
    return Times(index.tz_convert(None).to_numpy().astype(MOMENT), wall, index.tz)


def localized(times: Times, name: str) -> Times:
    try:
        zone = ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InputError(
            f"There is no time zone {brief(name)}. Try Europe/Berlin or UTC."
        ) from None
    index = pd.DatetimeIndex(times.instants)
    if times.zone is not None:
        return from_index(index.tz_localize(UTC).tz_convert(zone))
    try:
        return from_index(index.tz_localize(zone, ambiguous="infer"))
    except ValueError as error:
        raise InputError(f"The times do not fit {name} ({error}). Give each its offset.") from None


def from_cells(cells: list[Any], date_format: str | None) -> Times:
    for position, cell in enumerate(cells):
        if is_missing(cell):
            raise CellError(position, "has no time. Give it one, or remove it.")
        if isinstance(cell, list | dict | bool) or (type(cell) is int and abs(cell) >= 2**63):
            raise unreadable(position, cell)
    texts = [f"{cell:.17g}" if isinstance(cell, Real) else str(cell).strip() for cell in cells]
    for position, text in enumerate(texts):
        if len(text) > LONGEST:
            raise unreadable(position, text)
    if date_format:
        return from_format(texts, date_format)
    if is_number(texts[0]) and not re.fullmatch(r"[01]\d\.(19|20)\d\d", texts[0]):
        return from_numbers(texts)
    offsets = [OFFSET.search(text) for text in texts]
    if not any(offsets):
        wall = wall_times(texts)
        return Times(wall, wall)
    local, shifts = [], []
    for position, (text, found) in enumerate(zip(texts, offsets, strict=True)):
        if found is None:
            raise CellError(position, f"is {text!r}, with no offset. Give all times one, or none.")
        local.append(text[: found.end(1)])
        shifts.append(offset_minutes(found[2]))
    wall = wall_times(local)
    # Offsets that change name no zone, so what follows them is written in UTC.
    zone = timezone(timedelta(minutes=shifts[0])) if len(set(shifts)) == 1 else UTC
    return Times(wall - np.array(shifts, "timedelta64[m]"), wall, zone)


def offset_minutes(offset: str) -> int:
    digits = offset[1:].replace(":", "")
    minutes = 60 * int(digits[:2]) + int(digits[2:] or 0) if digits.isdigit() else 0
    return -minutes if offset[0] == "-" else minutes


def from_format(texts: list[str], date_format: str) -> Times:
    try:
        index = pd.to_datetime(texts, format=date_format, errors="coerce", utc="%z" in date_format)
    except (ValueError, re.error) as error:
        raise InputError(f"The date format {brief(date_format)} is not valid: {error}.") from None
    if index.hasnans:
        position = int(index.isna().argmax())
        raise CellError(position, f"is {texts[position]!r}, which does not fit {date_format!r}.")
    return from_index(index)


def from_numbers(texts: list[str]) -> Times:
    for digits, packed in ((8, "%Y%m%d"), (6, "%Y%m"), (10, "%Y%m%d%H"), (12, "%Y%m%d%H%M")):
        if all(len(text) == digits and text[:2] in ("19", "20") for text in texts):
            with suppress(InputError):
                return from_format(texts, packed)
    values = np.asarray(pd.to_numeric(np.array(texts, object), errors="coerce"), np.float64)
    if not (fits := np.abs(values) < 1e19).all():
        raise unreadable(int(fits.argmin()), texts[fits.argmin()])
    return Times(values, values)


def wall_times(texts: list[str]) -> Array:
    if QUARTER.fullmatch(texts[0]):
        texts = [quarter_start(text) for text in texts]
    if re.match(r"\d{4}-\d\d", texts[0]):
        with suppress(ValueError):
            index = pd.to_datetime(texts, format="ISO8601")
            if index.tz is None and all(text[0].isdigit() for text in texts):
                return index.to_numpy().astype(MOMENT)
    clocks = [found[0] if (found := CLOCK.search(text)) else "" for text in texts]
    days = [
        " ".join(text.removesuffix(clock).removesuffix("T").replace(",", " ").split())
        for text, clock in zip(texts, clocks, strict=True)
    ]
    return np.asarray(parse_days(days, texts) + parse_clocks(clocks, texts))


def quarter_start(text: str) -> str:
    if (found := QUARTER.fullmatch(text)) is None:
        return text
    return f"{found[1] or found[4]}-{3 * int(found[2] or found[3]) - 2:02}-01"


def day_formats(day: str) -> list[str]:
    fitting = []
    for candidate in (*DAY_FORMATS, "%Y-%m"):
        with suppress(ValueError):
            datetime.strptime(day, candidate)
            fitting.append(candidate)
    return fitting


def parse_days(days: list[str], texts: list[str]) -> Array:
    readings = {
        candidate: pd.to_datetime(days, format=candidate, errors="coerce").to_numpy().astype(MOMENT)
        for candidate in day_formats(days[0])
    }
    wordy = np.array([day in ("now", "today") for day in days])  # pandas reads these in any format
    failures = {name: np.isnat(each) | wordy for name, each in readings.items()}
    whole = {name: each for name, each in readings.items() if not failures[name].any()}
    if not whole:
        position = max((int(failed.argmax()) for failed in failures.values()), default=0)
        raise unreadable(position, texts[position])
    first, *others = whole.values()
    if all((first == other).all() for other in others):
        return first
    if len(even := [each for each in whole.values() if evenly_spaced(each)]) == 1:
        return even[0]
    raise CellError(
        0,
        f"is {texts[0]!r}, and no date shows whether the day or the month comes first. Write dates "
        "as 2024-01-31, or state the format, as in --date-format '%d/%m/%Y'.",
    )


def evenly_spaced(days: Array) -> bool:
    gaps = np.diff(np.unique(days))
    return len(gaps) == 0 or bool(gaps.max() <= 4 * gaps.min())  # a long weekend is 4 days


def parse_clocks(clocks: list[str], texts: list[str]) -> Array:
    known = {"": timedelta()}
    for position, clock in enumerate(clocks):
        for candidate in () if clock in known else CLOCK_FORMATS:
            with suppress(ValueError):
                known[clock] = datetime.strptime(clock, candidate) - datetime(1900, 1, 1)
                break
        if clock not in known:
            raise unreadable(position, texts[position])
    return np.array([known[clock] for clock in clocks], "timedelta64[us]")


def unreadable(position: int, cell: object) -> CellError:
    return CellError(
        position,
        f"is {brief(cell)}, which is not a time like the others. Write it as 2024-01-31 or "
        "2024-01-31T08:00, or remove it.",
    )


def looks_like_date(cell: object) -> bool:
    text = str(cell).strip()
    if len(text) > LONGEST or is_number(text) or not re.search(r"\d\d", text):
        return False
    day = " ".join(CLOCK.sub("", text).removesuffix("T").replace(",", " ").split())
    return bool(QUARTER.fullmatch(text) or day_formats(day))
