"""Gives a series a row of missing values for each step that has none."""

from dataclasses import replace

import numpy as np

from ..arrays import Array
from ..errors import TooLargeError
from ..frequency import IRREGULAR, Frequency
from ..panel import Panel, offsets_of, ranges
from ..times import Times
from .steps import fit, habits, shift

MAX_SPARSITY = 20  # steps for each row given, once a series has more than `FREE_STEPS`
FREE_STEPS = 2000
MAX_FILLED_CELLS = 30_000_000  # in the steps that have no row, their times included
TIME_CELLS = 4  # what making one such step's time costs, in cells


def row_cells(panel: Panel) -> int:
    return int(panel.values.shape[1]) + len(panel.past) + len(panel.future) + TIME_CELLS


def fill_holes(panel: Panel, keep: int | None, together: bool, room: int) -> Panel:
    """Gives sorted series a row for every step of their frequency, within `room` new cells."""
    frequency, times = panel.frequency, panel.times
    if times is None or frequency is None or frequency == IRREGULAR or not len(panel):
        return panel
    found = fit(frequency, times, panel.offsets)
    if not found.fits.all():
        message = (
            f"the times are not whole steps of {frequency} apart. Choose another frequency, or "
            "`irregular`."
        )
        return fill_holes(panel.refuse(~found.fits, message), keep, together, room)
    steps, lengths = found.steps, panel.lengths
    if (found.singles == lengths - 1).all():
        return panel
    spans = np.add.reduceat(steps, panel.starts)
    sparse = spans > np.maximum(FREE_STEPS, MAX_SPARSITY * lengths)
    if (keep is None or together) and sparse.any():

        def name_hole(series: int) -> str:
            start, stop = panel.offsets[series : series + 2]
            row = start + steps[start:stop].argmax()
            return (
                f"at steps of {frequency}, over 95% are missing, the most between "
                f"{times.label(row - 1)} and {times.label(row)}. Correct those times, or choose "
                "the frequency `irregular`."
            )

        return fill_holes(panel.refuse(sparse, name_hole), keep, together, room)
    if keep is not None and (spans[spans > lengths] > keep).any():
        positions = steps.cumsum()
        ages = np.repeat(positions[panel.stops - 1], lengths) - positions
        kept = (ages < keep) | np.repeat(spans == lengths, lengths)
        lengths = np.add.reduceat(kept, panel.starts, dtype=np.int64)
        panel, steps = panel.with_rows(kept, offsets_of(lengths)), steps[kept]
        steps[panel.starts] = 1
        spans = np.add.reduceat(steps, panel.starts)
    holes = spans - lengths
    if (total := int(holes.sum())) * row_cells(panel) > room:
        raise TooLargeError(
            f"{total:,} steps of {frequency} have no row, which is too many to fill. Send fewer "
            "series at a time, or choose the frequency `irregular`."
        )
    panel.warn(
        "holes",
        holes > 0,
        lambda at: f"{holes[at]} step(s) of {frequency} have no row, and count as missing values.",
    )
    assert panel.times is not None
    return spread(panel, panel.times, frequency, steps, spans) if total else panel


def spread(panel: Panel, times: Times, frequency: Frequency, steps: Array, spans: Array) -> Panel:
    """Moves each row to `steps` after the one before it. The series become `spans` long."""
    offsets = offsets_of(spans)
    after = np.flatnonzero(steps > 1)  # the rows that have holes before them
    missing = steps[after] - 1
    before = np.repeat(after - 1, missing)  # the row that each hole follows
    holes = before + np.arange(1, len(before) + 1)
    given = np.ones(offsets[-1], bool)
    given[holes] = False
    holed = np.flatnonzero(spans > panel.lengths)
    own = times[ranges(panel.starts[holed], panel.stops[holed])]
    habit = habits(frequency, own, offsets_of(panel.lengths[holed]))
    if habit is not None:
        habit = np.repeat(habit, (spans - panel.lengths)[holed])
    made = shift(frequency, times[before], ranges(np.ones_like(missing), missing + 1), habit)

    def moved(column: Array, filling: Array | None = None) -> Array:
        wider = np.empty((len(given), *column.shape[1:]), column.dtype)
        if column.ndim == 2 and column.shape[1] == 1:  # a mask is quick only in one dimension
            wider[:, 0][given] = column[:, 0]
        else:
            wider[given] = column
        wider[holes] = np.nan if filling is None and column.dtype != object else filling
        return wider

    instants = moved(times.instants, made.instants)
    wall = instants if times.zone is None else moved(times.wall, made.wall)
    return replace(
        panel,
        values=moved(panel.values),
        offsets=offsets,
        past={name: moved(column) for name, column in panel.past.items()},
        future={name: moved(column) for name, column in panel.future.items()},
        times=Times(instants, wall, times.zone, times.epoch),
        given=given,
    )
