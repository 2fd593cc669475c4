"""Offsets, abbreviations and names of time zones."""

import re
from dataclasses import replace
from datetime import UTC, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from ...core.arrays import Array
from ...core.errors import InputError, brief
from ...core.times import Times, zone_offsets
from .errors import CellError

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
