"""The parsed rows of a long or wide table, and the series that they belong to."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, filterfalse

import numpy as np
import pyarrow as pa

from ...core.arrays import Array, Floats
from ...core.errors import InputError
from ...core.items import Id
from ...core.panel import Columns, ranges
from ...core.times import Times
from ..arrow import is_text
from ..cells import keys, row_codes
from ..numbers import noting, numbers, raise_first
from ..options import Reading
from ..table import Table, join_tables, listed
from ..times.columns import table_times

MAX_BAD_TIMES = 16  # distinct ones in a piece; each costs another parse


@dataclass(frozen=True, slots=True)
class SeriesRows:
    series: Array  # int32 [rows]: each row's series, numbered in the order met
    values: Floats  # [rows, channels]
    table: Table  # the other columns as written: only many dates together show their format

    def __len__(self) -> int:
        return len(self.series)

    @property
    def cells(self) -> int:
        return self.values.size + len(self) * (1 + len(self.table.columns))

    def take(self, rows: Array | slice) -> "SeriesRows":
        return SeriesRows(self.series[rows], self.values[rows], self.table.take(rows))

    def by_series(self) -> "SeriesRows":
        """Each series' rows together, in the order that they came."""
        if (self.series[1:] >= self.series[:-1]).all():
            return self
        return self.take(np.argsort(self.series, kind="stable"))

    def timed(
        self, columns: Columns, reading: Reading, faults: dict[int, str]
    ) -> tuple["SeriesRows", Times | None]:
        """The rows and their times, without the series that have a bad time. Those get a fault.

        If most have one, the fault is the whole table's, as with an unknown format.
        """
        rows, errors, blamed = self, list[InputError](), list[int]()

        def blame(row: int) -> int:
            blamed.append(row)
            return int(rows.table.rows[row])

        while True:
            try:
                clock = rows.table.select(columns.time).columns
                return rows, table_times(clock, reading, blame) if clock else None
            except InputError as error:
                errors.append(error)
            if len(blamed) < len(errors) or len(errors) > MAX_BAD_TIMES:
                raise errors[0]
            spellings = row_codes(rows.table, columns.time)
            alike = np.flatnonzero(spellings == spellings[blamed[-1]])
            fault = str(errors[-1]).partition(",")[2]
            noting(faults, rows.series)(alike, lambda n: f"Row {rows.table.rows[n]},{fault}")  # noqa: B023
            rows = rows.take(np.flatnonzero(~np.isin(rows.series, rows.series[alike])))
            if 4 * len(rows) < len(self):
                raise errors[0]

    def newest(self, times: Times | None, keep: int) -> "SeriesRows":
        """At most `keep` rows of each series. Without times, the last rows are the newest."""
        order = np.lexsort((self.series,) if times is None else (times.instants, self.series))
        counts = np.bincount(self.series)
        stops = counts.cumsum()
        return self.take(np.sort(order[ranges(stops - counts.clip(max=keep), stops)]))


def join_rows(parts: Sequence[SeriesRows]) -> SeriesRows:
    if len(parts) == 1:
        return parts[0]
    return SeriesRows(
        np.concatenate([part.series for part in parts]),
        np.concatenate([part.values for part in parts]),
        join_tables([part.table for part in parts]),
    )


@dataclass(slots=True)
class SeriesIndex:
    """The series met so far in a table. Each is known by its number."""

    columns: Columns
    date_format: str | None
    carried: Sequence[str] = ()  # columns that only go back with the answers
    numbers: dict[Id, int] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)  # the first bad cell of each
    last_piece: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    rows: int = 0
    pieces: int = 0

    def parse(self, table: Table) -> SeriesRows:
        """Takes the table's pieces in order."""
        columns, known = self.columns, self.numbers
        codes, ids = keys(table, columns.id)
        if columns.id and None in ids:
            row = table.rows[(codes == ids.index(None)).argmax()]
            raise InputError(
                f"Row {row} has no {listed(columns.id)}. Name its series, or delete it."
            )
        before = len(known)
        known.update(zip(list(filterfalse(known.__contains__, ids)), count(before)))
        own = np.fromiter(map(known.__getitem__, ids), np.int32, len(ids)) if before else None
        self.last_piece = np.pad(self.last_piece, (0, len(known) - before))
        if own is not None:
            self.last_piece[own] = self.pieces
        self.pieces, self.rows = self.pieces + 1, self.rows + len(table)
        series = codes if own is None else own.take(codes)
        on_fault = noting(self.faults, series) if columns.id else raise_first
        values = numbers(table, columns.channels, on_fault)
        others = table.select((*columns.time, *columns.categorical, *self.carried))
        if len(columns.time) == 1 and not self.date_format:
            others.columns[columns.time[0]] = compact_dates(others[columns.time[0]])
        if self.pieces == 1 and table.decimal == ".":
            table.wanted_types.update(dict.fromkeys(columns.channels, pa.float64()))
            dates = [name for name in columns.time if others[name].type == pa.date32()]
            table.wanted_types.update(dict.fromkeys(dates, pa.date32()))
        return SeriesRows(series, values, others)


def compact_dates(column: pa.Array) -> pa.Array:
    """ISO dates mean one thing, so they need not wait as text, which is three times as large."""
    if is_text(column):
        with suppress(pa.ArrowInvalid):
            column[:1].cast(pa.date32())  # fails much sooner than the whole would
            return column.cast(pa.date32())
    return column
