"""Puts series on their grids of time: in order, one step a row, and with the times that follow.

What happens to a series depends on its own rows alone, except in a data set.
"""

import re
from dataclasses import dataclass, replace
from datetime import UTC, timedelta, timezone
from functools import cache, cached_property, lru_cache
from typing import Any, Literal

import numpy as np

from . import calendar
from .arrays import Array, Floats
from .calendar import find_habits, fit, shift
from .errors import InputError, TooLargeError
from .frequency import ALIASES, IRREGULAR, Frequency, parse_frequency, parse_period_start
from .panel import Panel, offsets_of, ranges
from .times import DAY, HOUR, MOMENT, Times, has_rules

CLOSED_WORDS = {"1": 1, "true": 1, "yes": 1, "y": 1, "0": 0, "false": 0, "no": 0, "n": 0}
MAX_SPARSITY = 20  # steps for each row given, once a series has more than `FREE_STEPS`
FREE_STEPS = 2000
MAX_FILLED_CELLS = 30_000_000  # in the steps that have no row, their times included
TIME_CELLS = 4  # what making one such step's time costs, in cells
REPEATED_SHARE = 0.1  # of a series' rows. More suggest several series, or transactions
OPEN_ALIASES = ("sm", "tm", "bh")  # these leave the dates or the hours to the data
DAILY, MONTHLY = ALIASES["d"], ALIASES["m"]
SHARED_FREQUENCY = "shared frequency"  # a kind of warning
EVENT_NAME = re.compile(
    "amount|total|paid|payment|quantity|qty|revenue|sales|spen[dt]|receipt|invoice|order|"
    "transaction|purchase|betrag|umsatz",
    re.IGNORECASE,
)
LATE_ROWS = 5  # a period that usually has this many rows still to come is unfinished
LAST_MOMENT = np.datetime64("9999-12-30", "us").astype(np.int64).item()
KEPT_HORIZON = 256  # the longest whose times are kept from one call to the next


def arrange(
    panel: Panel,
    *,
    expected: Frequency | None = None,
    frequency: str | None = None,
    aggregate: str | None = None,
    fill: float | None = None,
    closed: str | None = None,
    keep: int | None = None,
    repeats: bool = False,
    in_table: bool = False,
    shared: Literal["training", "scoring"] | None = None,
) -> list[Panel]:
    """Returns a panel for each frequency found, without the series that were refused.

    `expected` is a model's frequency, which series keep if they fit it. `frequency`, `aggregate`,
    `fill` and `closed` are the user's options. With `keep`, a series with holes has only that many
    of its newest steps; `in_table`, it is refused all the same if it is nearly all holes. With
    `repeats`, a series that repeats a few times is taken row by row. With `shared`, the series are
    one data set: see `share_frequency`.
    """
    stated = parse_frequency(frequency) if frequency else None
    if aggregate and not (stated := stated or expected):
        raise InputError("--aggregate needs the length of a period. Add --frequency, such as D.")
    if panel.times is None and (aggregate or fill is not None):
        panel = panel.refuse(True, "it has no times, which --aggregate and --fill need.")
    if panel.times is None or not len(panel):
        return [panel] if len(panel) else []
    wanted = stated or expected
    if panel.times.epoch and wanted and wanted.unit == "number":  # steps counted in its units
        panel = replace(panel, times=panel.times.as_given())
    if aggregate and stated:
        first = parse_period_start(frequency or "")
        panel = aggregate_rows(panel, stated, aggregate, first, closed)
        fill = 0 if fill is None and aggregate in ("sum", "count") else fill
        panel = fill_holes(panel, keep, fill, in_table, MAX_FILLED_CELLS)
        if len(panel) and not panel.future:  # an unfinished period has no value
            empty = np.isnan(panel.values[panel.stops - 1]).all(1) & (panel.lengths > 1)
            panel = panel.cut_series(panel.starts, panel.stops - empty)
        return [panel] if len(panel) else []
    even = calendar.find_even_frequency(times_of(panel), panel.offsets)
    if even and (
        even == wanted
        if wanted
        else fill is None and (shared or len(panel) == 1 or panel.lengths.min() > 1)
    ):
        panel.frequency = even
        return [panel]
    panel, by_row = (panel, []) if even else settle_repeats(panel, repeats)
    if not len(panel):
        return by_row
    if stated:
        choices = apply_stated(panel, stated, (frequency or "").strip().lower() in OPEN_ALIASES)
    elif shared:
        choices = share_frequency(panel, expected, fill is not None, shared == "training")
    else:
        choices = choose_frequencies(panel, expected, fill is not None)
    panels, room = [], MAX_FILLED_CELLS
    for chosen, part in panel.group_by(choices).items():
        if chosen == IRREGULAR and fill is not None:
            part.refuse(True, "its times are irregular. Name the steps to fill with --frequency.")
            continue
        own = check_irregular(part) if chosen == IRREGULAR != wanted and not repeats else part
        panels.append(fill_holes(replace(own, frequency=chosen), keep, fill, in_table, room))
        room -= max(len(panels[-1].values) - len(own.values), 0) * count_row_cells(panel)
    return [each for each in panels if len(each)] + by_row


def times_of(panel: Panel, series: int | None = None) -> Times:
    assert panel.times is not None
    if series is None:
        return panel.times
    return panel.times[panel.offsets[series] : panel.offsets[series + 1]]


def split_by_offset(panel: Panel) -> list[Panel]:
    """Gives back its own offset from UTC to each series that has one throughout.

    A column whose offsets differ is read in UTC.
    """
    times = panel.times
    if times is None or times.zone != UTC or not len(panel):
        return [panel]
    offsets = times.wall.view(np.int64) - times.ticks
    own = np.minimum.reduceat(offsets, panel.starts)
    own[own != np.maximum.reduceat(offsets, panel.starts)] = 0
    return [
        replace(part, times=replace(times_of(part), zone=timezone(timedelta(microseconds=offset))))
        for offset, part in panel.group_by(own.tolist()).items()
    ]


def sort_rows(panel: Panel) -> tuple[Panel, Array]:
    """Sorts each series by time, stably. Also returns which series were out of order."""
    ticks, starts, stops = times_of(panel).ticks, panel.starts, panel.stops
    early = np.r_[False, ticks[1:] < ticks[:-1]]
    early[starts] = False
    descents = np.add.reduceat(early, starts, dtype=np.int64)
    if not descents.any():
        return panel, descents > 0
    order = np.arange(len(ticks))
    backwards = descents == panel.lengths - 1  # newest first, which needs no sort
    rows = ranges(starts[backwards], stops[backwards])
    order[rows] = np.repeat((starts + stops - 1)[backwards], panel.lengths[backwards]) - rows
    for series in np.flatnonzero((descents > 0) & ~backwards).tolist():
        start, stop = starts[series], stops[series]
        order[start:stop] = start + ticks[start:stop].argsort(kind="stable")
    return panel.with_rows(order, panel.offsets), descents > 0


def settle_repeats(panel: Panel, allow_few: bool) -> tuple[Panel, list[Panel]]:
    """Returns the sorted series whose times are distinct, and any that may keep a few repeats.

    The hour that a clock change repeats is merged. Other series that repeat a time are refused.
    """
    panel, unsorted = sort_rows(panel)
    times, starts, stops = times_of(panel), panel.starts, panel.stops
    repeats = np.r_[False, times.ticks[1:] == times.ticks[:-1]]
    repeats[starts] = False
    counts = np.add.reduceat(repeats, starts, dtype=np.int64)
    panel.warn("sorted", unsorted & (counts == 0), "The steps were sorted by time.")
    if not counts.any():
        return panel, []

    def first_repeat(series: int) -> str:
        return times.label(starts[series] + repeats[starts[series] : stops[series]].argmax())

    def name_repeat(series: int) -> str:
        count = f", and {counts[series]:,} rows repeat a time" if counts[series] > 1 else ""
        return (
            f"the time {first_repeat(series)} appears more than once{count}. If the rows are "
            "transactions, add them up with --aggregate sum and --frequency, such as D. If they "
            "are of several series, name their column with --id. If a clock change repeats an "
            "hour, state --time-zone. Otherwise keep one row for each time."
        )

    kept = (counts > 0) & (counts <= REPEATED_SHARE * panel.lengths) & allow_few
    merged = repeats_clock_change(panel, repeats) & (counts > 0) & (not allow_few)
    message = (
        "{} row(s) repeat a time, so each row counts as one step, in order of time. For a clock "
        "change, state --time-zone."
    )
    panel.warn("repeats", kept, lambda series: message.format(counts[series]))
    panel.warn(
        "clock change",
        merged,
        lambda series: (
            f"The hour from {first_repeat(series)} comes twice, as when clocks go back, so its "
            "values were averaged. State --time-zone to keep both."
        ),
    )
    panel.refuse((counts > 0) & ~kept & ~merged, name_repeat)
    by_row = [replace(panel.take(np.flatnonzero(kept)), frequency=IRREGULAR)] if kept.any() else []
    if merged.any():
        values, twice = panel.values.copy(), np.flatnonzero(repeats)
        pair = values[twice - 1], values[twice]
        values[twice - 1] = np.fmin(*pair) / 2 + np.fmax(*pair) / 2
        panel = replace(panel, values=values).with_rows(
            ~repeats, offsets_of(panel.lengths - counts)
        )
    return panel.take(np.flatnonzero((counts == 0) | merged)), by_row


def repeats_clock_change(panel: Panel, repeats: Array) -> Array:
    """[series]: whether all its repeats lie in single hours in which clocks may have gone back.

    Those are at night on a weekend, in the autumn of either hemisphere.
    """
    times, rows = times_of(panel), np.flatnonzero(repeats)
    if not times.dated or times.zone is not None or times.epoch:
        return np.zeros(len(panel), bool)
    ticks, series = times.ticks[rows], panel.stops.searchsorted(rows, "right")
    days, clocks = np.divmod(ticks + HOUR, DAY)  # some clocks go back at midnight
    first = np.r_[True, (np.diff(ticks) > 100 * DAY) | (np.diff(series) > 0)]
    before = np.maximum(rows - 2, panel.starts[series])
    likely = (
        (calendar.weekday_of(days) == 6)
        & (clocks <= 5 * HOUR)
        & np.isin(calendar.month_of(days) % 12 + 1, (3, 4, 9, 10, 11))
        & (ticks - ticks[first][first.cumsum() - 1] < HOUR)
        & (times.ticks[before] < ticks)
        & (times.ticks[before] >= ticks - HOUR)
    )
    return np.isin(np.arange(len(panel)), series[~likely], invert=True)


def infer_frequencies(panel: Panel, choices: Array, wanted: Array, sparse: bool = False) -> Array:
    """Puts its own frequency in `choices` for each `wanted` series.

    `sparse` series may leave out most of their steps. Those with the same times share the work.
    """
    if np.count_nonzero(wanted) > 8:
        for frequency, shown in calendar.match_common_frequencies(times_of(panel), panel.offsets):
            choices[shown & wanted] = DAILY if sparse and frequency == IRREGULAR else frequency
            wanted = wanted & ~shown
    known: dict[bytes, Frequency | None] = {}
    for series in np.flatnonzero(wanted).tolist():
        times = times_of(panel, series)
        key = times.instants.tobytes() + (b"" if times.zone is None else times.wall.tobytes())
        if key not in known:
            known[key] = found = calendar.infer_frequency(times)
            if sparse and found and (found == IRREGULAR or (not found.season and len(times) < 5)):
                known[key] = calendar.find_coarsest_frequency(times)
        choices[series] = known[key]
    return choices


def apply_stated(panel: Panel, stated: Frequency, is_open: bool) -> Array:
    """Gives each series the stated frequency; if that `is_open`, with its own dates or hours."""

    def kind(frequency: Frequency | None) -> object:
        return frequency and (
            frequency.unit,
            frequency.count,
            not frequency.hours,
            len(frequency.dates),
        )

    lone = (panel.lengths == 1) & (stated == IRREGULAR)  # one time has no gap to repeat
    choices = infer_frequencies(panel, np.full(len(panel), stated), lone | is_open)
    if is_open:
        choices[[kind(own) != kind(stated) for own in choices]] = stated
    return choices


def choose_frequencies(panel: Panel, expected: Frequency | None, sparse: bool) -> Array:
    """Gives each series the expected frequency if it suits, and else its own.

    It suits one that fits its grid, and has two rows one step apart or a single row.
    """
    times, lengths = times_of(panel), panel.lengths
    suited = (lengths > 1) & (expected == IRREGULAR)
    if expected and expected != IRREGULAR:
        found = fit(expected, times, panel.offsets)
        suited = found.fits & ((found.singles > 0) | (lengths == 1))
    if expected == MONTHLY and suited.any():  # dates on one weekday are a retail calendar's
        weekdays = np.bitwise_count(calendar.collect_weekdays(times.days, panel.starts))
        suited &= (weekdays > 1) | (lengths < 4)
    return infer_frequencies(panel, np.full(len(panel), expected), ~suited, sparse)


def share_frequency(
    panel: Panel, expected: Frequency | None, sparse: bool, training: bool
) -> Array:
    """Gives each series of a data set the frequency that a forecast of it would have.

    In `training`, the model will expect the longest series' frequency. A series that shows no
    clear frequency takes that one too, if it fits. Each that does not keep its own is warned.
    """
    alone = choose_frequencies(panel, expected, sparse)
    usual = alone[panel.lengths.argmax()]
    if usual is None or (alone == usual).all():
        return alone
    fits = fit(usual, times_of(panel), panel.offsets).fits
    if training and usual.unit == "weekday" and not fits.all():  # only some shops close then
        usual, fits = DAILY, fit(DAILY, times_of(panel), panel.offsets).fits
    choices = choose_frequencies(panel, usual, sparse) if training else alone.copy()
    for series in np.flatnonzero(fits & (choices != usual)).tolist():
        if not is_clear(choices[series], usual, times_of(panel, series)):
            choices[series] = usual
    panel.warn(
        SHARED_FREQUENCY,
        (choices == usual) & (alone != usual) & alone.astype(bool),
        lambda n: f"has steps of {alone[n]} alone, and is read in the table's steps of {usual}",
    )
    return choices


def is_clear(own: Frequency | None, usual: Frequency, times: Times) -> bool:
    """Whether a series shows its own frequency, and is not the usual one with holes by chance."""
    if own is None or own == IRREGULAR:
        return False
    singles = fit(own, times, np.array([0, len(times)])).singles[0]
    needed = 7 if own.season is None else 2 if own.days >= 20 * usual.days else 3
    return bool(singles >= max(needed, 0.75 * (len(times) - 1)))


def check_irregular(panel: Panel) -> Panel:
    """Warns of scattered days, and refuses scattered moments that are events and not readings."""
    times = times_of(panel)
    if not times.dated:
        return panel
    timed = np.logical_or.reduceat(times.clocks > 0, panel.starts)
    panel.warn("sparse", ~timed, "If the days with no row stand for none, use --fill 0.")
    named = any(map(EVENT_NAME.search, (*(panel.names or ()), *panel.past)))
    events = timed & (panel.lengths >= (8 if named else 100))
    for series in np.flatnonzero(events).tolist():
        rows = slice(*panel.offsets[series : series + 2])
        frequent = 3 * np.ptp(times.ticks[rows]) <= DAY * (rows.stop - rows.start)
        events[series] = (named or frequent) and any(
            holds_amounts(channel, named) for channel in panel.values[rows].T
        )
    return panel.refuse(
        events,
        "its rows look like transactions: their times are irregular, and a value says little about "
        "the next. Add them up with --aggregate sum and --frequency, such as D, or forecast the "
        "next rows with --frequency irregular.",
    )


def holds_amounts(values: Floats, named: bool) -> bool:
    """Whether values are unrelated to their neighbours, and `named` or scattered as amounts are."""
    values = values[np.isfinite(values)]
    if len(values) < 8 or not (largest := np.abs(values).max()):
        return False
    values = values / largest
    unrelated = np.square(np.diff(values)).mean() > (1 if named else 1.5) * values.var()
    return bool(unrelated and (named or (values.min() > 0 and values.std() > 0.3 * values.mean())))


def aggregate_rows(
    panel: Panel, frequency: Frequency, how: str, first: int, closed: str | None
) -> Panel:
    """Makes one row of each series' rows in a period, dated at the period's start.

    The values become their `sum`, `mean`, `count` or `last`; covariates their mean, or their last
    text. An unfinished last period gets no value. `first` is a period's first weekday or month.
    In the column `closed`, a period is closed only if all its rows are.
    """
    if (dated := times_of(panel).dated) == (frequency.unit == "number"):
        kind, example = ("dates", "D") if dated else ("numbers", "7step")
        return panel.refuse(
            True, f"its times are {kind}, which take a frequency such as {example}."
        )
    panel, _ = sort_rows(panel)
    floors = calendar.floor_times(frequency, times_of(panel), panel.offsets, first)
    keys = floors.instants if frequency.is_elapsed else floors.wall
    opens = np.r_[True, keys[1:] != keys[:-1]]
    opens[panel.starts] = True
    firsts = np.flatnonzero(opens)

    def is_closed(name: str) -> bool:
        return name.casefold() == closed.casefold() if closed else False

    def reduce_covariate(name: str, column: Array) -> Array:
        if is_closed(name):
            least_first = np.lexsort((read_flags(column), opens.cumsum()))
            return np.asarray(column[least_first[firsts]])
        return reduce_rows(column, firsts, "last" if column.dtype == object else "mean")

    periods = replace(
        panel,
        values=reduce_rows(panel.values, firsts, how),
        offsets=offsets_of(np.add.reduceat(opens, panel.starts, dtype=np.int64)),
        past={name: reduce_covariate(name, column) for name, column in panel.past.items()},
        future={name: reduce_covariate(name, column) for name, column in panel.future.items()},
        times=(times := floors[firsts]),
        frequency=frequency,
    )
    anchor = np.array(calendar.FIRST) if frequency.unit == "month" else None
    ends = shift(frequency, times, np.ones(len(times), np.int64), anchor)
    unfinished, last = find_unfinished(panel, opens.cumsum() - 1, ends)
    periods.values[last[unfinished]] = np.nan
    for name in filter(is_closed, periods.future):  # with no coming rows, the rest of it is open
        has_no_more = ~np.isnan(panel.values[panel.stops - 1]).all(1)
        periods.future[name][last[unfinished & has_no_more]] = None
    message = "The period from {} is unfinished, so it was left out."
    periods.warn("unfinished", unfinished, lambda series: message.format(times.label(last[series])))
    return periods


def reduce_rows(column: Array, firsts: Array, how: str) -> Array:
    """Reduces the rows from each of `firsts` to the next, without their missing values."""
    seen = np.not_equal(column, np.array(None)) if column.dtype == object else ~np.isnan(column)
    if how == "last":
        rows = np.arange(len(column)).reshape(-1, *[1] * (column.ndim - 1))
        newest = np.maximum.reduceat(np.where(seen, rows, 0), firsts)
        return np.take_along_axis(column, np.maximum(newest, rows[firsts]), 0)
    counts = np.add.reduceat(seen, firsts, dtype=np.float64)
    counts[counts == 0] = np.nan
    if how == "count":
        return np.asarray(counts)
    sums = np.add.reduceat(np.where(seen, column, 0), firsts)
    return np.asarray(sums / (counts if how == "mean" else np.sign(counts)))


def read_flags(cells: Array) -> Array:
    """Gives 1 for a closed step, 0 for an open one or an empty cell, and -1 for anything else."""
    if cells.dtype != object:
        return np.where(cells == 1, 1, np.where(np.isnan(cells) | (cells == 0), 0, -1))
    flat = cells.ravel().tolist()
    flags = {each: CLOSED_WORDS.get(each.lower(), -1) if each else 0 for each in set(flat)}
    return np.fromiter(map(flags.__getitem__, flat), np.int64, cells.size).reshape(cells.shape)


def find_unfinished(panel: Panel, periods: Array, ends: Times) -> tuple[Array, Array]:
    """[series]: whether its last period with a value is unfinished, and that period.

    It is if its rows stop earlier than in nearly all the periods before it, or if those had several
    later rows each. `periods` has each row's period, and `ends` each period's end.
    """
    starts, lengths = panel.starts, panel.lengths
    seen = ~np.isnan(panel.values).all(1)
    left = ends.ticks[periods] - times_of(panel).ticks
    newest = np.maximum.reduceat(np.where(seen, np.arange(len(periods)), 0), starts).clip(starts)
    last = periods[newest]
    earlier = seen & (periods < last.repeat(lengths))
    later = earlier & (left < left[newest].repeat(lengths))

    def count_periods(rows: Array) -> Array:
        has_one = np.bincount(periods[rows], minlength=len(ends)) > 0
        return np.add.reduceat(has_one, periods[starts], dtype=np.int64)

    before = count_periods(earlier)
    many = np.add.reduceat(later, starts, dtype=np.int64) > LATE_ROWS * before
    return (count_periods(later) > 0.95 * before) | many, last


def count_row_cells(panel: Panel) -> int:
    return int(panel.values.shape[1]) + len(panel.past) + len(panel.future) + TIME_CELLS


def fill_holes(
    panel: Panel, keep: int | None, fill: float | None, in_table: bool, room: int
) -> Panel:
    """Gives sorted series a row for every step of their frequency, within `room` new cells.

    The new rows hold `fill`, or else missing values.
    """
    frequency, times = panel.frequency, panel.times
    if times is None or frequency is None or frequency == IRREGULAR or not len(panel):
        return panel
    found = fit(frequency, times, panel.offsets)
    if not found.fits.all():
        message = (
            f"the times are not whole steps of {frequency} apart. Choose another frequency or "
            "`irregular`, or make one step of the rows in each period with --aggregate."
        )
        return fill_holes(panel.refuse(~found.fits, message), keep, fill, in_table, room)
    steps, lengths = found.steps, panel.lengths
    if (found.singles == lengths - 1).all():
        return panel
    spans = np.add.reduceat(steps, panel.starts)
    sparse = spans > np.maximum(FREE_STEPS, MAX_SPARSITY * lengths)
    if fill is not None:  # more steps may be empty, but one long hole still suggests a slip
        sparse &= np.maximum.reduceat(steps, panel.starts) > 0.9 * spans
        sparse |= spans > 10 * np.maximum(FREE_STEPS, MAX_SPARSITY * lengths)
    if (keep is None or in_table or fill is not None) and sparse.any():

        def name_hole(series: int) -> str:
            start, stop = panel.offsets[series : series + 2]
            row = start + steps[start:stop].argmax()
            return (
                f"at steps of {frequency}, over 95% are missing, the most between "
                f"{times.label(row - 1)} and {times.label(row)}. Correct those times, or choose "
                "a longer frequency or `irregular`."
            )

        return fill_holes(panel.refuse(sparse, name_hole), keep, fill, in_table, room)
    if keep is not None and (spans[spans > lengths] > keep).any():
        positions = steps.cumsum()
        ages = np.repeat(positions[panel.stops - 1], lengths) - positions
        if fill is not None:  # the holes before the oldest row that is kept are values too
            ages -= np.r_[steps[1:], 1]
        kept = (ages < keep) | np.repeat(spans == lengths, lengths)
        lengths = np.add.reduceat(kept, panel.starts, dtype=np.int64)
        panel, steps = panel.with_rows(kept, offsets_of(lengths)), steps[kept]
        steps[panel.starts] = 1
        spans = np.add.reduceat(steps, panel.starts)
    holes = spans - lengths
    if (total := int(holes.sum())) * count_row_cells(panel) > room:
        raise TooLargeError(
            f"{total:,} steps of {frequency} have no row, which is too many to fill. Send fewer "
            "series at a time, or choose a longer frequency or `irregular`."
        )
    if not total:
        return panel
    panel = insert_rows(panel, frequency, steps, spans)
    if fill is not None:
        return fill_new_rows(panel, fill)
    message = (
        "{} step(s) of {} have no row, and count as missing values. If they stand for none, as "
        "days without sales do, use --fill 0."
    )
    describe = cache(lambda count: message.format(count, frequency))
    panel.warn("holes", holes > 0, lambda series: describe(holes.item(series)))
    return panel


def fill_new_rows(panel: Panel, fill: float) -> Panel:
    """Gives the inserted rows a value, except those among the rows that only hold the future."""
    assert panel.given is not None
    rows, seen = np.arange(len(panel.given)), ~np.isnan(panel.values).all(1)
    newest = np.maximum.reduceat(np.where(seen, rows, -1), panel.starts).repeat(panel.lengths)
    history = np.maximum.accumulate(np.where(panel.given, rows, 0)) <= newest
    panel.values[history & ~panel.given] = fill
    given = panel.given | history
    return replace(panel, given=None if given.all() else given)


def insert_rows(panel: Panel, frequency: Frequency, steps: Array, spans: Array) -> Panel:
    """Moves each row to `steps` after the one before it. The series become `spans` long."""
    after = np.flatnonzero(steps > 1)  # the rows that have holes before them
    before = np.repeat(after - 1, steps[after] - 1)  # the row that each hole follows
    holes = before + np.arange(1, len(before) + 1)
    if (habit := find_habits(frequency, times_of(panel), panel.offsets)) is not None:
        habit = habit.repeat(spans - panel.lengths)
    later = ranges(np.ones_like(after), steps[after])
    made = shift(frequency, times_of(panel)[before], later, habit)
    wide = panel.with_rows(np.insert(np.arange(len(steps)), before, before), offsets_of(spans))
    times_of(wide).instants[holes], times_of(wide).wall[holes] = made.instants, made.wall
    for column in (wide.values, *wide.past.values(), *wide.future.values()):
        column[holes] = None  # which is NaN among numbers
    for name, column in panel.past.items():
        if column.dtype == object:  # a text that is fixed for a series, such as its region, stays
            same = column == column[panel.starts].repeat(panel.lengths)
            kept = np.logical_and.reduceat(same, panel.starts).repeat(panel.lengths)[before]
            wide.past[name][holes[kept]] = column[before[kept]]
    wide.given = np.ones(len(wide.values), bool)
    wide.given[holes] = False
    return wide


@dataclass(frozen=True)
class Following:
    """The times of forecasts, made once for each distinct last time and habit."""

    times: Times  # [cases * horizon]
    which: Array  # int [forecasts]: each one's case
    too_late: Array  # bool [forecasts]: it would pass the year 9999, and its times mean nothing
    horizon: int
    frequency: Frequency

    def repeat(self, count: int) -> "Following":
        """Gives the times of one forecast to `count` of them."""
        many = replace(self, which=self.which.repeat(count), too_late=self.too_late.repeat(count))
        vars(many)["labels"] = self.labels
        return many

    @cached_property
    def days(self) -> Floats:
        """[forecasts, horizon]: days since 1970 on the wall clock. Copy before changing."""
        return np.asarray(self.times.wall_days().reshape(-1, self.horizon)[self.which])

    @cached_property
    def labels(self) -> list[list[Any]]:
        """Each case's times as ISO 8601 strings or as numbers. Copy before changing."""
        times, horizon, days = self.times, self.horizon, self.frequency.unit != "us"
        # Offsets name no zone. Elapsed steps are then in UTC, but a midnight must keep its date.
        local = not self.frequency.is_elapsed and not has_rules(times.zone)
        labels = times.labels(days=days, local=local, starts=np.arange(0, len(times), horizon))
        return [labels[start : start + horizon] for start in range(0, len(labels), horizon)]


def continue_times(panel: Panel, series: Array, origins: Array, horizon: int) -> Following | None:
    """Gives the times of the `horizon` steps after the row `origins[i] - 1` of `series[i]`."""
    times, frequency = panel.times, panel.frequency
    if times is None or frequency is None:
        return None
    if frequency.unit == "irregular" and len(times) == len(panel):
        return None
    habit = find_habits(frequency, times, panel.offsets)
    habit = None if habit is None else habit[series]
    if len(origins) and times.zone is None and horizon <= KEPT_HORIZON:
        ticks = times.ticks[origins - 1]
        if is_constant(ticks) and (habit is None or is_constant(habit)):
            own = None if habit is None else habit.item(0)
            one = follow_one(frequency, ticks.item(0), times.dated, times.epoch, own, horizon)
            return one if len(ticks) == 1 else one.repeat(len(ticks))
    last = times[origins - 1]
    cases, which = find_distinct([last.ticks, None if last.zone is None else last.wall, habit])
    return follow_cases(
        frequency, last[cases], None if habit is None else habit[cases], which, horizon
    )


def is_constant(column: Array) -> bool:
    return column.tobytes() == column[:1].tobytes() * len(column)


@lru_cache(256, typed=True)
def follow_one(
    frequency: Frequency, tick: float, dated: bool, epoch: int, habit: float | None, horizon: int
) -> Following:
    """Follows one series. It is cached, since requests mostly end at the same few times."""
    last = np.array([tick], MOMENT if dated else np.float64)
    habits = None if habit is None else np.array([habit])
    return follow_cases(
        frequency, Times(last, last, epoch=epoch), habits, np.zeros(1, np.intp), horizon
    )


def follow_cases(
    frequency: Frequency, last: Times, habit: Array | None, which: Array, horizon: int
) -> Following:
    """Gives the times after each distinct case. `last` and `habit` have a row for each."""
    late = np.zeros(len(last), bool)
    if last.dated:
        step = frequency.days * DAY if habit is None or frequency.days else habit
        late = last.wall.view(np.int64) > LAST_MOMENT - float(horizon) * step
    steps = np.where(late[:, None], 0, np.arange(1, horizon + 1))
    column = np.arange(len(last))[:, None]
    grid = shift(frequency, last[column], steps, None if habit is None else habit[column])
    later = Times(grid.instants.ravel(), grid.wall.ravel(), grid.zone, grid.epoch)
    return Following(later, which, late[which], horizon, frequency)


def find_distinct(columns: list[Array | None]) -> tuple[Array, Array]:
    """Finds a row for each distinct combination of cells, and which of those each row equals."""
    keys = [column for column in columns if column is not None]
    order = np.lexsort(keys)
    new = np.arange(len(order)) == 0
    for key in keys:
        new[1:] |= key[order[1:]] != key[order[:-1]]
    which = np.empty(len(order), np.intp)
    which[order] = new.cumsum() - 1
    return order[new], which
