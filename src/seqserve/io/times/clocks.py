"""Times of day, and the rounding errors that spreadsheets leave in them."""

import re
from dataclasses import replace

import numpy as np

from ...core.arrays import Array
from ...core.times import DAY, HOUR, MOMENT, SECOND, Times
from .errors import unreadable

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


def merges(exact: Array, coarse: Array) -> bool:
    """Whether rounding made neighbours equal that were not."""
    return bool(((coarse[1:] == coarse[:-1]) & (exact[1:] != exact[:-1])).any())
