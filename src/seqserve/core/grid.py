"""Puts series on their grids: in order, one step a row, with missing values in the holes."""

from dataclasses import replace

import numpy as np

from .arrays import Array
from .calendar.following import Following, following
from .calendar.holes import MAX_FILLED_CELLS, fill_holes, row_cells
from .calendar.spacing import even_frequency, infer_frequency
from .calendar.steps import fit
from .frequency import ALIASES, IRREGULAR, WEEKDAYS, Frequency
from .panel import Panel, ranges
from .times import Times

__all__ = ["Following", "arrange", "following"]

REPEATED_SHARE = 0.1  # of a series' rows. More suggest several series, or transactions

Choices = dict[Frequency | None, list[int]]  # the series that have each frequency


def arrange(
    panel: Panel,
    *,
    expected: Frequency | None = None,
    stated: Frequency | None = None,
    keep: int | None = None,
    together: bool = False,
    repeats: bool = False,
) -> list[Panel]:
    """One panel for each frequency found, without the series that were refused.

    `expected` is a model's frequency, which series keep where they fit it, and `stated` is the
    user's. With `keep`, a series with holes has only that many of its newest steps. A series'
    result depends on it alone, unless they are `together` in a table and share its frequency.
    With `repeats`, a series that repeats a few times is taken row by row, and not refused.
    """
    if panel.times is None or not len(panel):
        return [panel] if len(panel) else []
    wanted = stated or expected
    if panel.times.epoch and wanted and wanted.unit == "number":  # steps counted in its units
        panel = replace(panel, times=panel.times.as_given())
    even = even_frequency(times_of(panel), panel.offsets)
    if even is None and (in_order := sort_rows(panel, repeats)):
        ordered, *by_row = in_order
        on_grids = arrange(ordered, expected=expected, stated=stated, keep=keep, together=together)
        return on_grids + by_row
    if even and (even == wanted if wanted else together or len(panel) == 1 or no_lone_rows(panel)):
        panel.frequency = even
        return [panel]
    if stated:
        choices: Choices = {as_meant(stated, panel): list(range(len(panel)))}
    else:
        choices = table_choices(panel, expected) if together else own_choices(panel, expected)
    panels, room = [], MAX_FILLED_CELLS
    for frequency, series in choices.items():
        part = panel if len(series) == len(panel) else panel.take(np.array(sorted(series)))
        filled = fill_holes(replace(part, frequency=frequency), keep, together, room)
        if filled.given is not None:
            room -= int(np.count_nonzero(~filled.given)) * row_cells(panel)
        panels.append(filled)
    return [each for each in panels if len(each)]


def no_lone_rows(panel: Panel) -> bool:
    return bool(panel.lengths.min() > 1)


def times_of(panel: Panel, series: int | None = None) -> Times:
    assert panel.times is not None
    if series is None:
        return panel.times
    return panel.times[panel.offsets[series] : panel.offsets[series + 1]]


def after_no_earlier(ticks: Array, starts: Array) -> Array:
    """[rows]: whether a row is no later than the one before it in its series."""
    early = np.empty(len(ticks), bool)
    np.less_equal(ticks[1:], ticks[:-1], out=early[1:])
    early[starts] = False
    return early


def sort_rows(panel: Panel, few_repeats: bool) -> list[Panel]:
    """The sorted series, then any that may keep their `few_repeats`. Nothing if all were in order.

    Other series that repeat a time are refused.
    """
    ticks, starts, stops = times_of(panel).ticks, panel.starts, panel.stops
    if not (early := after_no_earlier(ticks, starts)).any():
        return []
    descents = np.add.reduceat(early, starts, dtype=np.int64)
    order = np.arange(len(ticks))
    backwards = descents == panel.lengths - 1  # newest first, which needs no sort
    rows = ranges(starts[backwards], stops[backwards])
    order[rows] = np.repeat((starts + stops - 1)[backwards], panel.lengths[backwards]) - rows
    for series in np.flatnonzero((descents > 0) & ~backwards).tolist():
        start, stop = starts[series], stops[series]
        order[start:stop] = start + ticks[start:stop].argsort(kind="stable")
    ordered = panel.with_rows(order, panel.offsets)
    repeats = after_no_earlier(times_of(ordered).ticks, starts)
    repeated = np.logical_or.reduceat(repeats, starts)

    def name_repeat(series: int) -> str:
        step = int(repeats[starts[series] : stops[series]].argmax())
        time = times_of(ordered, series).label(step)
        return (
            f"the time {time} appears more than once. Keep one row for each time, or give times "
            "their offsets where a clock change repeats an hour."
        )

    ordered.warn("sorted", (descents > 0) & ~repeated, "The steps were sorted by time.")
    counts = np.add.reduceat(repeats, starts, dtype=np.int64)
    kept = repeated & (counts <= REPEATED_SHARE * panel.lengths) & few_repeats
    if not kept.any():
        return [ordered.refuse(repeated, name_repeat)]
    message = "{} row(s) repeat a time, so each row counts as one step, in order of time."
    ordered.warn("repeats", kept, lambda series: message.format(counts[series]))
    ordered.refuse(repeated & ~kept, name_repeat)
    by_row = replace(ordered.take(np.flatnonzero(kept)), frequency=IRREGULAR)
    return [ordered.take(np.flatnonzero(~repeated)), by_row]


def as_meant(stated: Frequency, panel: Panel) -> Frequency:
    """`SM` and `bh` leave the dates and the hours to the data."""
    if stated not in (ALIASES["sm"], ALIASES["bh"]):
        return stated
    own = infer_frequency(times_of(panel, int(panel.lengths.argmax()))) or stated
    alike = (own.unit, own.count, bool(own.hours)) == (
        stated.unit,
        stated.count,
        bool(stated.hours),
    )
    return own if alike else stated


def suits(frequency: Frequency, times: Times, offsets: Array) -> tuple[Array, Array]:
    """[series]: whether it fits the grid, and whether it also takes a single step on it."""
    found = fit(frequency, times, offsets)
    return found.fits, found.fits & ((found.singles > 0) | (np.diff(offsets) == 1))


def inferred(panel: Panel, series: Array) -> list[Frequency | None]:
    """The own frequency of each of these series. Those with the same times share the work."""
    known: dict[bytes, Frequency | None] = {}
    found = []
    for each in series.tolist():
        times = times_of(panel, each)
        key = times.instants.tobytes() + (b"" if times.zone is None else times.wall.tobytes())
        if key not in known:
            known[key] = infer_frequency(times)
        found.append(known[key])
    return found


def own_choices(panel: Panel, expected: Frequency | None) -> Choices:
    choices: Choices = {}
    suited = np.zeros(len(panel), bool)
    if expected is not None:
        suited = suits(expected, times_of(panel), panel.offsets)[1]
        if expected == IRREGULAR:  # one time has no gap to repeat
            suited &= panel.lengths > 1
        if suited.any():
            choices[expected] = np.flatnonzero(suited).tolist()
    others = np.flatnonzero(~suited)
    for series, own in zip(others.tolist(), inferred(panel, others), strict=True):
        choices.setdefault(own, []).append(series)
    return choices


def table_choices(panel: Panel, expected: Frequency | None) -> Choices:
    """The frequency of the longest series, but for series that clearly have another."""
    lengths = panel.lengths
    longest = times_of(panel, int(lengths.argmax()))
    usual = expected
    if expected is None or not suits(expected, longest, np.array([0, len(longest)]))[1][0]:
        usual = infer_frequency(longest)
    if usual is None or usual == expected == IRREGULAR:
        return {usual: list(range(len(panel)))}
    fits, suited = suits(usual, times_of(panel), panel.offsets)
    if usual.unit == "weekday" and usual.week != WEEKDAYS and not fits.all():
        usual = Frequency("day")  # only some of the shops close on that day
        fits, suited = suits(usual, times_of(panel), panel.offsets)
    others = np.flatnonzero(~suited if usual != IRREGULAR else lengths > 2)
    unlike: dict[int, Frequency] = {}
    for series, own in zip(others.tolist(), inferred(panel, others), strict=True):
        if own is None or own in (usual, IRREGULAR):
            continue
        if not fits[series] or is_clear(own, usual, times_of(panel, series)):
            unlike[series] = own
    panel.warn(
        "frequency",
        np.isin(np.arange(len(panel)), list(unlike)),
        lambda series: f"Its steps are {unlike[series]}, and the longest series has {usual}.",
    )
    choices: Choices = {usual: [each for each in range(len(panel)) if each not in unlike]}
    for series, own in unlike.items():
        choices.setdefault(own, []).append(series)
    return choices


def is_clear(own: Frequency, usual: Frequency, times: Times) -> bool:
    """Whether a series shows its own frequency, and is not the usual one with holes by chance."""
    singles = fit(own, times, np.array([0, len(times)])).singles[0]
    if usual == IRREGULAR:  # which suits any times but those of the calendar
        return own.unit in ("month", "half month", "weekday") and singles == len(times) - 1 >= 5
    needed = 7 if own.season is None else 2 if own.days >= 20 * usual.days else 3
    return bool(singles >= max(needed, 0.75 * (len(times) - 1)))
