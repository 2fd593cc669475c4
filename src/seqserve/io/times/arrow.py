"""One Arrow column as times. Python sees each distinct spelling once, and plain ISO never."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.arrays import Array
from ...core.errors import InputError, brief
from ...core.frequency import DURATIONS
from ...core.times import DAY, MOMENT, SECOND, Times
from ..arrow import as_numpy
from .clocks import numbered_clocks, parse_clocks
from .errors import CellError, no_time, unreadable
from .numbered import from_numbers
from .texts import NUMBER, parse_texts
from .zones import find_zone, in_zone, offset_minutes, with_offsets

Column = Any  # a pyarrow Array or ChunkedArray
Parsed = TypeVar("Parsed", Times, Array)

ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(Z|[+-]\d\d:\d\d)?)?")
FIRST_MOMENT, LAST_MOMENT = -62_135_596_800 * SECOND, 253_402_300_800 * SECOND  # years 1 to 9999
PERIOD = re.compile(r"\d*([A-Za-z]+)(?:-([A-Z]{3}))?")
MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")


def is_numeric(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_moment(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def is_clock(kind: pa.DataType) -> bool:
    return bool(pa.types.is_time(kind) or pa.types.is_duration(kind))


def unwrapped(column: Column) -> Column:
    """Periods as their starts, and a dictionary as its values."""
    if getattr(column.type, "extension_name", "") == "pandas.period":
        frequency = json.loads(column.type.__arrow_ext_serialize__())["freq"]
        chunks = [chunk.storage for chunk in getattr(column, "chunks", [column])]
        return period_starts(pa.chunked_array(chunks, pa.int64()), frequency)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    return column.cast(pa.large_string()) if column.type == pa.string_view() else column


def period_starts(ordinals: Column, frequency: str) -> pa.Array:
    """The first moments of pandas' periods, which a file stores as counts from 1970."""
    found = PERIOD.fullmatch(frequency)
    name, end = found.groups() if found else ("", None)
    counts = ordinals.fill_null(0).to_numpy()
    if length := {"M": 1, "Q": 3, "Y": 12, "A": 12}.get(name.removesuffix("E")):
        early = 11 - MONTHS.index(end) if end in MONTHS else 0  # a fiscal year ends before December
        starts = (counts * length - early).astype("M8[M]")
    elif name == "W":
        starts = (7 * counts - 10 + (WEEKDAYS.index(end) if end in WEEKDAYS else 0)).astype("M8[D]")
    elif name == "B":
        starts = np.busday_offset(np.datetime64("1970-01-01"), counts)
    elif length := {"d": DAY, "t": 60 * SECOND, **DURATIONS}.get(name.lower()):
        starts = (counts * length).view(MOMENT)
    else:
        raise InputError(f"Periods of {brief(frequency)} are not known. Save them as timestamps.")
    return pa.array(starts.astype(MOMENT), mask=np.asarray(ordinals.is_null()))


def filled(column: Column) -> Column:
    """The unwrapped column, if each of its rows has one value."""
    column = unwrapped(column)
    if column.null_count:
        raise no_time(np.asarray(column.is_null()).argmax())
    if pa.types.is_nested(column.type):
        raise unreadable(0, column[0].as_py())
    return column


def by_distinct(column: Column, parse: Callable[[Column], Parsed]) -> Parsed:
    """Parses a column's distinct values, and gives each row its result."""
    whole = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    encoded = whole.dictionary_encode()
    which: Array = as_numpy(encoded.indices)
    try:
        return parse(encoded.dictionary)[which]
    except CellError as error:
        raise CellError((which == error.position).argmax(), str(error)) from None


def as_texts(column: Column) -> Column:
    try:
        return column.cast(pa.large_string())
    except pa.ArrowException:
        raise unreadable(0, column[0].as_py()) from None


def texts_of(column: Column) -> list[str]:
    return list(as_texts(column).to_pylist())


def floats_of(column: Column) -> Array:
    return as_numpy(column.cast(pa.float64(), safe=False))


def column_times(column: Column, unit: str = "", date_format: str | None = None) -> Times:
    """`unit` is what the column's name says that the times are, such as `week`."""
    column = filled(column)
    if is_moment(column.type):
        return moments(column)
    if pa.types.is_duration(column.type):  # since the start of a recording
        return Times.plain(microseconds(column) / SECOND)
    if is_numeric(column.type) and not date_format:
        return by_distinct(column, lambda each: from_numbers(floats_of(each), unit))
    if is_text(column.type) and not date_format and (times := iso_column(column)):
        return times
    return by_distinct(column, lambda each: parse_texts(texts_of(each), unit, date_format))


def moments(column: Column) -> Times:
    zone = getattr(column.type, "tz", None)
    instants = as_numpy(column.cast(pa.timestamp("us", zone), safe=False))
    ticks = instants.view(np.int64)
    if ticks.min() < FIRST_MOMENT or ticks.max() >= LAST_MOMENT:
        at = ((ticks < FIRST_MOMENT) | (ticks >= LAST_MOMENT)).argmax()
        raise unreadable(at, str(instants[at]))
    return Times.plain(instants) if zone is None else in_zone(instants, find_zone(zone))


def iso_column(column: Column) -> Times | None:
    """The quick road, on which Arrow does the parsing."""
    if (found := ISO.fullmatch(column[0].as_py())) is None:
        return None
    with suppress(pa.ArrowInvalid):
        if len(found[0]) == len("2024-01-31"):
            return moments(column.cast(pa.date32()))
        if not (width := len(found[1] or "")):
            return moments(column.cast(pa.timestamp("us")))
        column.cast(pa.timestamp("us", "UTC"))  # all have an offset
        wall = moments(pc.utf8_slice_codeunits(column, 0, -width).cast(pa.timestamp("us"))).wall
        minutes = by_distinct(pc.utf8_slice_codeunits(column, -width), offsets_of)
        return None if np.isnan(minutes).any() else with_offsets(wall, minutes.astype(np.int64))
    return None


def offsets_of(suffixes: Column) -> Array:
    return np.array([offset_minutes(each, set()) for each in texts_of(suffixes)], np.float64)


def microseconds(column: Column) -> Array:
    kind = pa.time64("us") if pa.types.is_time(column.type) else pa.duration("us")
    return as_numpy(column.cast(kind, safe=False).cast(pa.int64()))


def column_clocks(column: Column) -> Array:
    """int64: the microseconds since midnight that a column of clocks or hours holds."""
    column = filled(column)
    if is_clock(column.type):
        return microseconds(column)
    if is_moment(column.type):  # a spreadsheet's clock lies on a day that means nothing
        return np.asarray(moments(column).wall.view(np.int64) % DAY)
    return by_distinct(column, spelled_clocks)


def spelled_clocks(distinct: Column) -> Array:
    texts = [text.strip() for text in texts_of(distinct)]
    if all(map(NUMBER.fullmatch, texts)):
        return numbered_clocks(np.array([float(text.replace(",", ".")) for text in texts]))
    return parse_clocks(texts)
