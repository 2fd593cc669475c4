"""Transactions and other events: telling them from readings, and adding them up to steps."""

import re
from dataclasses import replace

import numpy as np

from .arrays import Array, Floats
from .calendar import FIRST, floor_times, is_elapsed, shift
from .frequency import Frequency
from .panel import Panel, offsets_of
from .times import DAY, Times

EVENT_NAME = re.compile(
    "amount|total|paid|payment|quantity|qty|revenue|sales|spen[dt]|receipt|invoice|order|"
    "transaction|purchase|betrag|umsatz",
    re.IGNORECASE,
)
LATE_ROWS = 5  # a period that usually has this many rows still to come is unfinished


def refuse_transactions(panel: Panel, timed: Array) -> Panel:
    """Refuses irregular series, `timed` within their days, that are events and not readings."""
    if panel.times is None or not panel.times.dated:
        return panel
    times = panel.times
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


def aggregate_rows(panel: Panel, frequency: Frequency, how: str, first: int) -> Panel:
    """Makes one row of each sorted series' rows in a period, dated at the period's start.

    The values become their `sum`, `mean`, `count` or `last`; covariates their mean, or their last
    text. An unfinished last period gets no value. `first` is a period's first weekday or month.
    """
    assert panel.times is not None
    floors = floor_times(frequency, panel.times, panel.offsets, first)
    keys = floors.instants if is_elapsed(frequency) else floors.wall
    opens = np.r_[True, keys[1:] != keys[:-1]]
    opens[panel.starts] = True
    firsts = np.flatnonzero(opens)

    def reduce_covariates(columns: dict[str, Array]) -> dict[str, Array]:
        return {
            name: reduce_rows(column, firsts, "last" if column.dtype == object else "mean")
            for name, column in columns.items()
        }

    periods = replace(
        panel,
        values=reduce_rows(panel.values, firsts, how),
        offsets=offsets_of(np.add.reduceat(opens, panel.starts, dtype=np.int64)),
        past=reduce_covariates(panel.past),
        future=reduce_covariates(panel.future),
        times=(times := floors[firsts]),
        frequency=frequency,
    )
    anchor = np.array(FIRST) if frequency.unit == "month" else None
    ends = shift(frequency, times, np.ones(len(times), np.int64), anchor)
    unfinished, last = find_unfinished(panel, opens.cumsum() - 1, ends)
    periods.values[last[unfinished]] = np.nan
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


def find_unfinished(panel: Panel, periods: Array, ends: Times) -> tuple[Array, Array]:
    """[series]: whether its last period with a value is unfinished, and that period.

    It is if its rows stop earlier than in nearly all the periods before it, or if those had several
    later rows each. `periods` has each row's period, and `ends` each period's end.
    """
    assert panel.times is not None
    starts, lengths = panel.starts, panel.lengths
    seen = ~np.isnan(panel.values).all(1)
    left = ends.ticks[periods] - panel.times.ticks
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
