"""A forecasting table as panels, with each series' rows in the order that they came."""

import pickle
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from ...core.errors import InputError
from ...core.items import Id, Roster
from ...core.panel import Columns, Panel, offsets_of, ranges
from ...core.times import Times
from ..cells import labels, row_ids
from ..formats.reading import read_pieces
from ..numbers import noting, numbers
from ..options import Reading, Source
from ..roles import known_columns, role_columns
from ..table import Table
from ..times.columns import header_times
from ..writing.carried import CarriedNames, carried_names, carry, newest_rows
from .ids import refuse_respelled, transactions_error
from .layout import find_layout
from .rows import SeriesIndex, SeriesRows, join_rows

PANEL_CELLS = 1_000_000  # about the most in one panel, unless a single series has more
HELD_CELLS = 4_000_000  # of a file, in memory; the rest of its parsed rows wait on disk


class PanelReader:
    """Settles the layout on the first piece of a table, and then reads it piece by piece."""

    def __init__(
        self, source: Source | Table, reading: Reading, model: Columns | None = None
    ) -> None:
        lone = not model or len(model.channels) == 1
        pieces = (
            iter([source]) if isinstance(source, Table) else read_pieces(source, reading, lone=lone)
        )
        first = next(pieces)
        self.layout = find_layout(first, reading, model)
        self.pieces = chain([first], pieces)
        self.reading, self.doubts = reading, first.doubts
        # With one series a row:
        self.row_id = role_columns(first, reading.id) or self.layout.labels[:1]
        self.carried = carried_names(first, reading, self.layout.own.id or self.row_id)
        self.on_disk = isinstance(source, Path)
        self.id_guessed = not reading.id and not (model and known_columns(first, model.id))

    def whole(self) -> Panel:
        """Every series. A bad one is an error."""
        if self.layout.steps:
            panel = join_panels(list(self.row_panels()))
        else:
            index = SeriesIndex(self.layout.own, self.reading.date_format)
            rows = join_rows(list(self.parsed(index))).by_series()
            panel = self.panel(rows, list(index.numbers), index.faults)
        panel.roster.raise_first()
        return panel

    def panels(self, keep: int | None) -> Iterator[Panel]:
        """The series in the order met, a bounded number at a time.

        A series may have only its newest `keep` rows. It is complete only once the whole table
        has been seen, so the table is parsed first, and a large one is set aside on disk.
        """
        if self.layout.steps:
            yield from self.row_panels()
            return
        carried = list(chain(*self.carried or ()))
        index = SeriesIndex(self.layout.own, self.reading.date_format, carried)
        parts = set_aside(self.parsed(index)) if self.on_disk else iter(list(self.parsed(index)))
        held = [next(parts)]
        ids, complete_after = list(index.numbers), np.maximum.accumulate(index.last_piece)
        limit = PANEL_CELLS
        for number, part in enumerate(parts):
            if sum(each.cells for each in held) >= limit and number < index.pieces - 2:
                rows = join_rows(held).by_series()
                end = rows.series.searchsorted(
                    np.int32(complete_after.searchsorted(number, "right"))
                )
                yield from self.split(rows.take(slice(end)), ids, index.faults)
                rows = rows.take(slice(end, None))
                if keep and len(rows) and np.bincount(rows.series).max() > keep:
                    rows = self.newest(rows, keep)
                held, limit = [rows], max(PANEL_CELLS, 2 * rows.cells)
            held.append(part)
        yield from self.split(join_rows(held).by_series(), ids, index.faults)

    def newest(self, rows: SeriesRows, keep: int) -> SeriesRows:
        with suppress(InputError):  # later rows may settle the format; else `panel` reports it
            timed, times = rows.timed(self.layout.own, self.reading, {})
            return rows.newest(times, keep) if timed is rows else rows
        return rows

    def parsed(self, index: SeriesIndex) -> Iterator[SeriesRows]:
        yield from map(index.parse, self.pieces)
        own = self.layout.own
        if self.id_guessed and own.id and own.time and index.rows < 1.5 * len(index.numbers):
            raise transactions_error(own.id, own.time, index.rows == len(index.numbers))

    def split(self, rows: SeriesRows, ids: list[Id], faults: dict[int, str]) -> Iterator[Panel]:
        """Panels of about equal size, from rows that are grouped by series."""
        if len(rows):
            cuts = np.linspace(0, len(rows), max(1, rows.cells // PANEL_CELLS), False, dtype=int)
            starts = np.unique(rows.series.searchsorted(rows.series[cuts])).tolist()
            for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
                yield self.panel(rows.take(slice(start, stop)), ids, faults, self.carried)

    def panel(
        self, rows: SeriesRows, ids: list[Id], faults: dict[int, str], carried: CarriedNames = None
    ) -> Panel:
        own, columns = self.layout.own, self.layout.columns
        first, stop = int(rows.series[0]), int(rows.series[-1]) + 1
        rows, times = rows.timed(own, self.reading, faults)
        offsets = rows.series.searchsorted(np.arange(first, stop + 1, dtype=np.int32))
        named = dict(zip(columns.channels, rows.values.T, strict=True))
        for name, mine in zip(columns.categorical, own.categorical, strict=False):
            named[name] = labels(rows.table, [mine], unified=True)
        values = rows.values
        if columns.targets != columns.channels:
            values = np.column_stack([named[name] for name in columns.targets])
        panel = Panel(
            roster=Roster(stop - first, ids[first:stop] if own.id else None, first=first),
            places=np.arange(stop - first),
            values=np.require(values, requirements=["C", "W"]),
            offsets=offsets,
            names=columns.targets,
            form="named" if len(columns.targets) > 1 else "flat",
            past={name: named[name].copy() for name in columns.past},
            future={name: named[name].copy() for name in columns.future},
            times=times,
        )
        if carried:
            moments = times.ticks if times is not None and self.reading.keep else None
            panel.roster.carried = carry(rows.table, carried, newest_rows(offsets, moments))
        own_faults = {n - first: fault for n, fault in faults.items() if first <= n < stop}
        return refuse_respelled(self.checked(panel, own_faults))

    def row_panels(self) -> Iterator[Panel]:
        """For a table with one series a row. Empty cells at either end of a row are no steps."""
        layout, done = self.layout, 0
        times = None
        for table in chain.from_iterable(map(Table.pieces, self.pieces)):
            name = layout.steps[0]
            if not done and table.header and not name.isdigit() and name[0].isalnum():
                times = header_times(list(layout.steps), self.reading)
            # Without a header, a later piece may have longer rows.
            steps = layout.steps if table.header else table.names[len(layout.labels) :] or [name]
            places, faults = np.arange(len(table)), dict[int, str]()
            grid = numbers(table, steps, noting(faults, places))
            seen = ~np.isnan(grid)
            for place in np.flatnonzero(~seen.any(1)).tolist():
                faults.setdefault(
                    place, f"Row {table.rows[place]} has no values. Fill it, or delete it."
                )
            starts, stops = seen.argmax(1), len(steps) - seen[:, ::-1].argmax(1)
            cells = ranges(starts + places * len(steps), stops + places * len(steps))
            ids = row_ids(table, self.row_id).tolist() if self.row_id else None
            panel = Panel(
                roster=Roster(len(table), ids, first=done, carried=carry(table, self.carried)),
                places=places,
                values=grid.ravel()[cells, None],
                offsets=offsets_of(stops - starts),
                names=layout.columns.targets,
                times=None if times is None else times[cells % len(steps)],
            )
            done += len(table)
            yield self.checked(panel, faults)

    def checked(self, panel: Panel, faults: dict[int, str]) -> Panel:
        """Without the series that have a bad cell. `faults` are by place."""
        for doubt in self.doubts:
            panel.warn("decimal", True, doubt)
        if not faults:
            return panel
        return panel.refuse(np.isin(panel.places, list(faults)), lambda n: faults[panel.places[n]])


def set_aside(parts: Iterable[SeriesRows]) -> Iterator[SeriesRows]:
    """Takes all the parts before it gives the first. Those past `HELD_CELLS` wait in a file."""
    remaining, held, cells = iter(parts), [], 0
    while cells < HELD_CELLS and (part := next(remaining, None)) is not None:
        held.append(part)
        cells += part.cells
    if cells < HELD_CELLS:
        yield from held
        return
    with TemporaryFile() as file:
        count = 0
        for part in remaining:
            pickle.dump(part, file, pickle.HIGHEST_PROTOCOL)
            count += 1
        file.seek(0)
        while held:
            yield held.pop(0)
        for _ in range(count):
            yield pickle.load(file)


def join_panels(panels: list[Panel]) -> Panel:
    """The pieces of a table with one series a row, which have no covariates."""
    for panel in panels:
        panel.roster.raise_first()
    first, *others = panels
    if not others:
        return first
    times = [panel.times for panel in panels if panel.times]
    count = sum(map(len, panels))
    ids = [id for panel in panels for id in panel.roster.ids or ()]
    return Panel(
        roster=Roster(count, ids or None, notices=first.roster.notices),
        places=np.arange(count),
        values=np.concatenate([panel.values for panel in panels]),
        offsets=offsets_of(np.concatenate([panel.lengths for panel in panels])),
        names=first.names,
        times=Times.join(times) if times else None,
    )
