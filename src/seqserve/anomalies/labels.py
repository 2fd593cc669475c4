"""Reads labelled windows, and finds the steps that they cover."""

import json
from pathlib import Path

import numpy as np

from ..core.errors import InputError, brief
from ..core.times import Times
from ..io.cells import strings
from ..io.formats.reading import read_table
from ..io.formats.streams import format_suffix, open_text
from ..io.options import Reading
from ..io.table import text_array
from ..io.times.columns import table_times

EVERY_SERIES = ""

Labels = dict[str, list[tuple[str, str]]]  # by series or file: each window's first and last time


def read_labels(path: Path) -> Labels:
    """A table with `start`, `end` and perhaps `id`; or JSON with [start, end] pairs by name."""
    if format_suffix(path) == ".json":
        return json_labels(path)
    table, labels = read_table(path, Reading()), Labels()
    starts, ends = (
        strings(table[table.match(f"{name}_time") or table.find(name)]) for name in ("start", "end")
    )
    named = table.match("id", "unique_id", "series", "file")
    names = strings(table[named]) if named else [EVERY_SERIES] * len(table)
    for name, start, end in zip(names, starts, ends, strict=True):
        labels.setdefault(name, []).append((start, end))
    return labels


def json_labels(path: Path) -> Labels:
    with open_text(path) as text:
        try:
            given = json.load(text)
            named = given if isinstance(given, dict) else {EVERY_SERIES: given}
            return {
                name: [(str(start), str(end)) for start, end in map(list.copy, pairs)]
                for name, pairs in named.items()
            }
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(
                f"{path} must hold a list of [start, end] pairs, or such a list for each series or "
                f"file by name ({error})."
            ) from None


def names_file(name: str, file: Path) -> bool:
    """Whether `name` is the end of the file's path, with or without a suffix such as `.gz`."""
    return any(each.as_posix().endswith(f"/{name}") for each in (file, file.with_suffix("")))


def covered_steps(
    windows: list[tuple[str, str]], times: Times, reading: Reading
) -> list[tuple[int, int]]:
    """The steps [start, stop) of each window, in order. Those that overlap become one."""
    if not windows:
        return []
    cells = text_array([each for window in windows for each in window])
    ends = table_times({"--windows": cells}, reading, lambda cell: cell // 2 + 1)
    if ends.dated != times.dated:
        ends, times = ends.as_given(), times.as_given()
    if ends.dated != times.dated:
        kind = "dates" if times.dated else "numbers"
        raise InputError(f"The series' times are {kind}, and a window is {brief(windows[0])}.")
    # A time with no zone is read on the series' own clock.
    own = np.maximum.accumulate(times.wall if ends.zone is None else times.instants)
    starts, stops = (
        own.searchsorted(ends.instants[::2]),
        own.searchsorted(ends.instants[1::2], "right"),
    )
    if (empty := stops <= starts).any():
        raise InputError(
            f"The window {brief(windows[empty.argmax()])} holds no step of its series, which runs "
            f"from {times.label(0)} to {times.label(-1)}."
        )
    found: list[tuple[int, int]] = []
    for start, stop in sorted(zip(starts.tolist(), stops.tolist(), strict=True)):
        if found and start < found[-1][1]:
            start, earlier_stop = found.pop()
            stop = max(stop, earlier_stop)
        found.append((start, stop))
    return found
