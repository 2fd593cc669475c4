"""Gives a series a row of missing values for each step that has none."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from .arrays import Array, Floats
from .calendar import even_frequency, fit, habits, infer_frequency, is_elapsed, shift
from .errors import TooLargeError
from .frequency import ALIASES, IRREGULAR, WEEKDAYS, Frequency
from .panel import Panel, offsets_of, ranges
from .times import DAY, MOMENT, Times, has_rules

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


LAST_MOMENT = np.datetime64("9999-12-30", "us").astype(np.int64).item()
KEPT_HORIZON = 256  # the longest whose times are kept from one call to the next


@dataclass(frozen=True)
class Following:
    times: Times  # [cases * horizon]
    which: Array  # int [forecasts]: each one's case
    too_late: Array  # bool [forecasts]: it would pass the year 9999, and its times mean nothing
    horizon: int
    frequency: Frequency

    def labels(self) -> list[list[Any]]:
        """For each case, its times as ISO 8601 strings or as numbers. Copy before changing."""
        return self._labels

    @cached_property
    def days(self) -> Floats:
        """[forecasts, horizon]: days since 1970 on the wall clock. Copy before changing."""
        return np.asarray(self.times.wall_days().reshape(-1, self.horizon)[self.which])

    @cached_property
    def _labels(self) -> list[list[Any]]:
        times, horizon, days = self.times, self.horizon, self.frequency.unit != "us"
        # Offsets name no zone. Elapsed steps are then in UTC, but a midnight must keep its date.
        local = not is_elapsed(self.frequency) and not has_rules(times.zone)
        labels = times.labels(days=days, local=local, starts=np.arange(0, len(times), horizon))
        return [labels[start : start + horizon] for start in range(0, len(labels), horizon)]


def following(panel: Panel, series: Array, origins: Array, horizon: int) -> Following | None:
    """The times of the `horizon` steps after the panel's row `origins[i] - 1`, in `series[i]`."""
    times, frequency = panel.times, panel.frequency
    if times is None or frequency is None:
        return None
    if frequency.unit == "irregular" and len(times) == len(panel):
        return None
    habit = habits(frequency, times, panel.offsets)
    if len(origins) == 1 and times.zone is None and horizon <= KEPT_HORIZON:
        own = None if habit is None else habit.item(series.item())
        tick = times.ticks.item(origins.item() - 1)
        return after_one(frequency, tick, times.dated, times.epoch, own, horizon)
    last = times[origins - 1]
    habit = None if habit is None else habit[series]
    cases, which = distinct([last.ticks, None if last.zone is None else last.wall, habit])
    return after(frequency, last[cases], None if habit is None else habit[cases], which, horizon)


@lru_cache(256, typed=True)
def after_one(
    frequency: Frequency, tick: float, dated: bool, epoch: int, habit: float | None, horizon: int
) -> Following:
    """Requests for one series mostly end at the same few times, so they share this work too."""
    last = np.array([tick], MOMENT if dated else np.float64)
    habits = None if habit is None else np.array([habit])
    return after(frequency, Times(last, last, epoch=epoch), habits, np.zeros(1, np.intp), horizon)


def after(
    frequency: Frequency, last: Times, habit: Array | None, which: Array, horizon: int
) -> Following:
    """`last` and `habit` have a row for each case."""
    late = np.zeros(len(last), bool)
    if last.dated:
        step = frequency.days * DAY if habit is None or frequency.unit == "month" else habit
        late = last.wall.view(np.int64) > LAST_MOMENT - float(horizon) * step
    steps = np.where(late[:, None], 0, np.arange(1, horizon + 1))
    column = np.arange(len(last))[:, None]
    grid = shift(frequency, last[column], steps, None if habit is None else habit[column])
    later = Times(grid.instants.ravel(), grid.wall.ravel(), grid.zone, grid.epoch)
    return Following(later, which, late[which], horizon, frequency)


def distinct(columns: list[Array | None]) -> tuple[Array, Array]:
    """A row for each distinct combination of the columns, and which of those each row equals."""
    keys = [column for column in columns if column is not None]
    order = np.lexsort(keys)
    new = np.arange(len(order)) == 0
    for key in keys:
        new[1:] |= key[order[1:]] != key[order[:-1]]
    which = np.empty(len(order), np.intp)
    which[order] = new.cumsum() - 1
    return order[new], which
