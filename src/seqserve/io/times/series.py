"""The times of a table's series, each read as it would be in a table of its own.

`01/02/2024` and `2024-05` mean what the other cells of their series show, and never what a
neighbour's show. The column is parsed once as a whole. Only the series that might read otherwise
alone are parsed again, once for each distinct run of cells.
"""

import re
from dataclasses import dataclass, field
from datetime import UTC

import numpy as np

from ...core.arrays import Array
from ...core.calendar import day_of_month, local_days, month_of
from ...core.errors import InputError
from ...core.times import Times
from ..cells import row_codes
from ..options import Reading
from ..table import Table
from .columns import is_clock, is_moment, name_cell, read_columns, texts_of, unwrapped
from .dates import USUAL_MIDDLE, CellError
from .texts import localize, round_times, skipped_time, split_time

FIRST_FAILURES = 16  # if this many series fail before one is read, the format is at fault
MAX_FAILURES = 1000  # each costs a few more parses


def read_series_times(
    table: Table, offsets: Array, values: Array, reading: Reading
) -> tuple[Times, Array, dict[int, str]]:
    """Returns each row's time, a mask of the rows to keep, and the fault of each bad series.

    `table` has the time columns, with each series' rows between two `offsets`. A row that has
    no `values` is dropped if the clocks skip its time.
    """
    reader = SeriesTimes(table, offsets, reading.date_format)
    reader.read(0, len(offsets) - 1)
    starts = offsets[:-1]
    times, skipped = localize(round_times(reader.join(), starts), reading.time_zone, starts)
    kept = np.ones(len(table), bool)
    kept[skipped] = False
    owners = starts.searchsorted(skipped, "right") - 1
    wrong = ~np.isnan(values[skipped]).all(1) | ~np.logical_or.reduceat(kept, starts)[owners]
    for series, at in zip(*np.unique(owners[wrong], return_index=True), strict=True):
        reader.note(int(series), skipped_time(times, skipped[wrong][at]), 0)
    if len(reader.faults) == len(starts):
        reader.fail()
    for series in reader.faults:
        kept[offsets[series] : offsets[series + 1]] = False
    return times, kept, reader.faults


@dataclass
class SeriesTimes:
    """Reads runs of series together, and halves a run that fails until its bad series are found."""

    table: Table
    offsets: Array
    date_format: str | None
    parts: list[tuple[int, int, Times]] = field(default_factory=list)  # of the series [first, stop)
    faults: dict[int, str] = field(default_factory=dict)
    failures: int = 0

    def parse(self, first: int, stop: int) -> Times | CellError:
        rows = self.table.take(slice(self.offsets[first], self.offsets[stop]))
        try:
            return read_columns(rows.columns, self.date_format)
        except CellError as error:
            return error

    def note(self, series: int, error: CellError, start: int) -> None:
        row = self.table.rows[start + error.position]
        self.faults.setdefault(series, name_cell(error, self.table.names, row))

    def fail(self) -> None:
        raise InputError(self.faults[min(self.faults)])

    def read(self, first: int, stop: int) -> None:
        found = self.parse(first, stop)
        if isinstance(found, Times):
            self.parts.append((first, stop, found))
            if stop - first > 1:
                self.read_doubtful(first, stop, found)
        elif stop - first > 1:
            self.read(first, middle := (first + stop) // 2)
            self.read(middle, stop)
        else:
            self.note(first, found, self.offsets[first])
            self.failures += 1
            if self.failures >= (MAX_FAILURES if self.parts else FIRST_FAILURES):
                self.fail()

    def read_doubtful(self, first: int, stop: int, together: Times) -> None:
        """Reads alone the series whose cells could mean something else than they do `together`."""
        rows = self.table.take(slice(self.offsets[first], self.offsets[stop]))
        offsets = self.offsets[first : stop + 1] - self.offsets[first]
        doubtful = find_doubtful(rows, offsets[:-1], together, self.date_format)
        codes = row_codes(rows, rows.names) if doubtful.any() else offsets
        known: dict[bytes, Times | CellError | None] = {}  # None where it reads the same
        for index in np.flatnonzero(doubtful).tolist():
            series, own = first + index, slice(offsets[index], offsets[index + 1])
            if (key := codes[own].tobytes()) not in known:
                found = self.parse(series, series + 1)
                same = isinstance(found, Times) and is_same(found, together[own])
                known[key] = None if same else found
            if isinstance(alone := known[key], Times):
                self.parts.append((series, series + 1, alone))
            elif alone is not None:
                self.note(series, alone, self.offsets[series])

    def join(self) -> Times:
        """The times of all rows. A series with another kind than the longest one gets a fault."""
        if not self.parts:
            self.fail()
        if len(self.parts) == 1 and len(self.parts[0][2]) == len(self.table):
            return self.parts[0][2]
        kinds = np.full(len(self.offsets) - 1, "", object)
        for first, stop, times in self.parts:  # a later part overrules an earlier one
            kinds[first:stop] = name_kind(times)
        kinds[list(self.faults)] = ""
        usual = kinds[(np.diff(self.offsets) * (kinds != "")).argmax()]
        for series in np.flatnonzero((kinds != usual) & (kinds != "")).tolist():
            message = f"holds {kinds[series]}, and other series have {usual}. Give them one kind."
            self.note(series, CellError(0, message), self.offsets[series])
        alike = [part for part in self.parts if name_kind(part[2]) == usual] or self.parts[:1]
        sample, zones = alike[0][2], {times.zone for _, _, times in alike}
        instants, wall = (np.full(len(self.table), sample.instants[0]) for _ in range(2))
        for first, stop, times in alike:
            rows = slice(self.offsets[first], self.offsets[stop])
            instants[rows], wall[rows] = times.instants, times.wall
        zone = sample.zone if len(zones) == 1 else UTC
        return Times(instants, instants if zone is None else wall, zone, sample.epoch)


def name_kind(times: Times) -> str:
    if times.epoch:
        return f"Unix times at {times.epoch:,} a second"
    if not times.dated:
        return "plain numbers"
    return "dates with no offset" if times.zone is None else "dates with an offset"


def is_same(one: Times, other: Times) -> bool:
    return name_kind(one) == name_kind(other) and np.array_equal(one.instants, other.instants)


def find_doubtful(table: Table, starts: Array, times: Times, date_format: str | None) -> Array:
    """[series]: whether its cells might read otherwise alone than as these `times` of all."""
    doubtful = np.ones(len(starts), bool)
    column, *others = map(unwrapped, table.columns.values())
    if others:
        return doubtful
    if is_moment(column.type) or is_clock(column.type):
        return ~doubtful
    if not times.dated:  # small whole numbers spell no date
        return doubtful & bool(times.ticks.max() >= 1000 or (times.ticks % 1).any())
    day, _, zone = split_time(texts_of(column[:1])[0].strip())
    if times.epoch or (zone.isalpha() and zone not in ("Z", "UTC")):
        return doubtful
    widths = [len(digits) for digits in re.findall(r"\d+", day)]
    whole_year, lettered = max(widths, default=0) >= 4, any(map(str.isalpha, day))
    if whole_year and (date_format or lettered or (len(widths) == 3 and widths[0] == 4)):
        return ~doubtful
    days = local_days(times)
    years = 1970 + np.array([days.min(), days.max()]) / 365.25
    usual_century = years[0] > USUAL_MIDDLE and years[1] < min(USUAL_MIDDLE + 100, years[0] + 50)
    if not (whole_year or usual_century):
        return doubtful
    # Months could be fiscal years such as 2011-12, but not with two of them in one year.
    if len(widths) + lettered < 3 and widths != [8]:
        own = month_of(days) // 12
        span = np.maximum.reduceat(own, starts) - np.minimum.reduceat(own, starts)
        monthly = (whole_year or day[:1].isalpha()) and (day_of_month(days) == 1).all()
        return np.asarray(np.diff(starts, append=len(days)) <= span + 1) if monthly else doubtful
    # A day past the 12th is no month, and nearly all the days of a month are no years.
    seen = np.bitwise_or.reduceat(1 << day_of_month(days), starts)
    return np.asarray(seen >> 13 == 0 if whole_year else np.bitwise_count(seen) < 28)
