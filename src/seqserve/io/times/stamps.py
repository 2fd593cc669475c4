"""The `timestamps` of a request's items. Plain ISO 8601 needs neither pandas nor Arrow."""

import re
from collections.abc import Hashable, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from ...core.panel import Panel
from ...core.times import MOMENT, Times
from .errors import CellError, no_time, unreadable
from .numbered import from_numbers
from .texts import parse_texts
from .zones import in_zone, offset_minutes, with_offsets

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
