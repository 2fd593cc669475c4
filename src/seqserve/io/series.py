"""Reads a forecasting table as panels on their grids of time: in pieces, or as one data set."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, count, filterfalse
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import pyarrow as pa

from ..core.arrays import Array, Floats
from ..core.console import progress
from ..core.errors import InputError
from ..core.frequency import Frequency
from ..core.grid import SHARED_FREQUENCY, arrange, split_by_offset
from ..core.items import Id, Inputs, PassthroughColumns, Roster
from ..core.panel import Columns, Panel, offsets_of, ranges
from ..core.times import Times
from ..core.windows import find_ends
from .cells import item_ids, keys, labels
from .formats.reading import read_table
from .layout import Layout, find_likely_target, open_series
from .numbers import first_cells, numbers, raise_first, record_faults
from .options import Reading, Source
from .passthrough import CarriedNames, choose_kept_columns, copy_kept_cells, newest_rows
from .roles import known_columns
from .table import Table, is_text, join_tables, quote_names, simplify_name
from .time_columns import SeriesTimes, header_times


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
        """Puts each series' rows together, in the order that they came."""
        if (self.series[1:] >= self.series[:-1]).all():
            return self
        few = self.series.max() < 2**16  # NumPy sorts 16 bits by radix, several times as fast
        return self.take(
            np.argsort(self.series.astype(np.uint16) if few else self.series, kind="stable")
        )

    def read_times(
        self, columns: Columns, reading: Reading, faults: dict[int, str]
    ) -> tuple["SeriesRows", Times | None]:
        """Returns the rows and their times, without the series that get a fault for a bad time.

        If all have one, the fault is the whole table's, as with an unknown format.
        """
        if not columns.time:
            return self, None
        starts = np.flatnonzero(np.r_[True, self.series[1:] != self.series[:-1]])
        offsets = np.r_[starts, len(self)]
        reader = SeriesTimes(self.table.select(columns.time), offsets, reading)
        times, kept = reader.read(self.values)
        for index in reader.errors:
            faults.setdefault(int(self.series[starts[index]]), reader.describe(index))
        return (self, times) if kept.all() else (self.take(np.flatnonzero(kept)), times[kept])

    def keep_newest(self, times: Times | None, keep: int) -> "SeriesRows":
        """Keeps at most `keep` rows of each series. Without times, the last rows are the newest."""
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
                f"Row {row} has no {quote_names(columns.id)}. Name its series, or delete it."
            )
        before = len(known)
        known.update(zip(list(filterfalse(known.__contains__, ids)), count(before)))
        own = np.fromiter(map(known.__getitem__, ids), np.int32, len(ids)) if before else None
        self.last_piece = np.pad(self.last_piece, (0, len(known) - before))
        if own is not None:
            self.last_piece[own] = self.pieces
        self.pieces, self.rows = self.pieces + 1, self.rows + len(table)
        series = codes if own is None else own.take(codes)
        on_fault = record_faults(self.faults, series) if columns.id else raise_first
        values = numbers(table, columns.channels, on_fault)
        others = table.select((*columns.time, *columns.categorical, *self.carried))
        compacted = columns.time if len(columns.time) == 1 and not self.date_format else ()
        for name in set(compacted) - set(self.carried):
            others.columns[name] = compact_times(others[name])
        if self.pieces == 1 and table.decimal == ".":
            table.wanted_types.update(dict.fromkeys(columns.channels, pa.float64()))
            parsed = (name for name in compacted if others[name].type != table[name].type)
            table.wanted_types.update({name: others[name].type for name in parsed})
        return SeriesRows(series, values, others)


def compact_times(column: pa.Array) -> pa.Array:
    """Has Arrow parse ISO dates and times with no zone, which then take a third of the room."""
    for kind in (pa.date32(), pa.timestamp("s")) if is_text(column) else ():
        with suppress(pa.ArrowInvalid):
            column[:1].cast(kind)  # fails much sooner than the whole would
            return column.cast(kind)
    return column


PANEL_CELLS = 1_000_000  # about the most in one panel, unless a single series has more
HELD_CELLS = 4_000_000  # of a file, in memory; the rest of its parsed rows wait on disk


class PanelReader:
    """Settles the layout on the first piece of a table, and then reads it piece by piece."""

    def __init__(
        self, source: Source | Table, reading: Reading, model: Columns | None = None
    ) -> None:
        self.layout, pieces = open_series(source, reading, model)
        first = next(pieces)
        self.percent = find_percent_targets(first, self.layout)
        self.pieces = chain([first], pieces)
        self.reading, self.row_id = reading, self.layout.row_id
        self.carried = choose_kept_columns(first, reading, self.layout.own.id or self.row_id)
        self.on_disk = isinstance(source, Path)
        self.id_guessed = not reading.id and not (model and known_columns(first, model.id))

    def read_all(self) -> Panel:
        """Reads every series. A bad one is an error."""
        if self.layout.steps:
            panel = join_panels(list(self.row_panels()))
        else:
            index = SeriesIndex(self.layout.own, self.reading.date_format)
            rows = join_rows(list(self.parse_pieces(index))).by_series()
            panel = self.make_panel(rows, list(index.numbers), index.faults)
            panel.values = panel.values.copy()  # a data set outlives the call
        panel.roster.raise_first()
        if self.carried:
            panel.roster.carried = PassthroughColumns({}, {}, self.carried.id_type)
        return panel

    def panels(self, keep: int | None) -> Iterator[Panel]:
        """Yields the series in the order met, a bounded number at a time.

        A series may have only its newest `keep` rows. It is complete only once the whole table
        has been seen, so the table is parsed first, and a large one is set aside on disk.
        """
        if self.layout.steps:
            yield from self.row_panels()
            return
        carried = list(chain(*self.carried or ()))
        index = SeriesIndex(self.layout.own, self.reading.date_format, carried)
        parts = (
            set_aside(self.parse_pieces(index))
            if self.on_disk
            else iter(list(self.parse_pieces(index)))
        )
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
                    rows = self.keep_newest(rows, keep)
                held, limit = [rows], max(PANEL_CELLS, 2 * rows.cells)
            held.append(part)
        yield from self.split(join_rows(held).by_series(), ids, index.faults)

    def keep_newest(self, rows: SeriesRows, keep: int) -> SeriesRows:
        """Drops each series' older rows, if their times can be read and none is to be added up."""
        faults: dict[int, str] = {}
        if not self.reading.aggregate:
            with suppress(InputError):  # later rows may settle the format; else they are refused
                timed, times = rows.read_times(self.layout.own, self.reading, faults)
                return rows if faults else timed.keep_newest(times, keep)
        return rows

    def parse_pieces(self, index: SeriesIndex) -> Iterator[SeriesRows]:
        yield from map(index.parse, self.pieces)
        own = self.layout.own
        if self.id_guessed and own.id and own.time and index.rows < 1.5 * len(index.numbers):
            every = "every" if index.rows == len(index.numbers) else "nearly every"
            raise InputError(
                f"The times in {quote_names(own.time)} repeat, and {every} {quote_names(own.id)} "
                "has one row, so these are transactions and not yet a series. Add them up with "
                "--aggregate sum and --frequency, such as D, or name the series with --id."
            )

    def split(self, rows: SeriesRows, ids: list[Id], faults: dict[int, str]) -> Iterator[Panel]:
        """Yields panels of about equal size, from rows that are grouped by series."""
        if len(rows):
            cuts = np.linspace(0, len(rows), max(1, rows.cells // PANEL_CELLS), False, dtype=int)
            starts = np.unique(rows.series.searchsorted(rows.series[cuts])).tolist()
            for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
                yield self.make_panel(rows.take(slice(start, stop)), ids, faults, self.carried)

    def make_panel(
        self,
        rows: SeriesRows,
        ids: list[Id],
        faults: dict[int, str],
        carried: CarriedNames = None,
    ) -> Panel:
        own, columns = self.layout.own, self.layout.columns
        first, stop = int(rows.series[0]), int(rows.series[-1]) + 1
        rows, times = rows.read_times(own, self.reading, faults)
        offsets = rows.series.searchsorted(np.arange(first, stop + 1, dtype=np.int32))
        named = dict(zip(columns.channels, rows.values.T, strict=True))
        for name, mine in zip(columns.categorical, own.categorical, strict=False):
            named[name] = labels(rows.table, [mine], unified=True)
        values = rows.values
        if columns.targets != columns.channels:
            values = np.column_stack([named[name] for name in columns.targets])
        values = np.ascontiguousarray(values).view()
        values.flags.writeable = False  # they may still be the caller's own column
        panel = Panel(
            roster=Roster(stop - first, ids[first:stop] if own.id else None, first=first),
            places=np.arange(stop - first),
            values=values,
            offsets=offsets,
            names=columns.targets,
            percent=self.percent,
            form="named" if len(columns.targets) > 1 else "flat",
            past={name: named[name].copy() for name in columns.past},
            future={name: named[name].copy() for name in columns.future},
            times=times,
        )
        if carried:
            moments = times.ticks if times is not None and self.reading.keep else None
            panel.roster.carried = copy_kept_cells(
                rows.table, carried, newest_rows(offsets, moments)
            )
        own_faults = {n - first: fault for n, fault in faults.items() if first <= n < stop}
        return refuse_respelled(self.apply_faults(panel, own_faults, rows.table.rows, offsets))

    def row_panels(self) -> Iterator[Panel]:
        """Reads one series a row. Empty cells at either end of a row are no steps."""
        layout, done = self.layout, 0
        times = None
        for table in chain.from_iterable(map(Table.pieces, self.pieces)):
            name = layout.steps[0]
            if not done and layout.times:
                times = header_times(list(layout.times), self.reading)
            # Without a header, a later piece may have longer rows.
            steps = layout.steps if table.header else table.names[len(layout.labels) :] or [name]
            places, faults = np.arange(len(table)), dict[int, str]()
            grid = numbers(table, steps, record_faults(faults, places))
            seen = ~np.isnan(grid)
            for place in np.flatnonzero(~seen.any(1)).tolist():
                faults.setdefault(
                    place, f"Row {table.rows[place]} has no values. Fill it, or delete it."
                )
            starts, stops = seen.argmax(1), len(steps) - seen[:, ::-1].argmax(1)
            cells = ranges(starts + places * len(steps), stops + places * len(steps))
            ids = item_ids(table, self.row_id, done)
            panel = Panel(
                roster=Roster(
                    len(table), ids, first=done, carried=copy_kept_cells(table, self.carried)
                ),
                places=places,
                values=grid.ravel()[cells, None],
                offsets=offsets_of(stops - starts),
                names=layout.columns.targets,
                percent=self.percent,
                times=None if times is None else times[cells % len(steps)],
            )
            done += len(table)
            yield self.apply_faults(panel, faults, table.rows, np.arange(len(table) + 1))

    def apply_faults(
        self, panel: Panel, faults: dict[int, str], rows: Array, offsets: Array
    ) -> Panel:
        """Adds the reader's warnings, and refuses the series with a bad cell, which go by place."""
        remarks = self.layout.remarks
        for kind, message in remarks.warnings.items():
            panel.warn(kind, remarks.find_affected(kind, rows, offsets), message)
        if not faults:
            return panel
        return panel.refuse(np.isin(panel.places, list(faults)), lambda n: faults[panel.places[n]])


def find_percent_targets(table: Table, layout: Layout) -> tuple[str, ...]:
    """Finds the targets whose first cells all have a percent sign."""

    def has_signs(name: str) -> bool:
        cells = first_cells(table[name], 100) if is_text(table[name]) else []
        return bool(cells) and all("%" in cell for cell in cells)

    own = zip(layout.columns.targets, layout.steps or layout.own.targets, strict=False)
    return tuple(target for target, name in own if has_signs(name))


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
    """Joins the pieces of a table with one series a row, which have no covariates."""
    for panel in panels:
        panel.roster.raise_first()
    first, *others = panels
    if not others:
        return first
    times = [panel.times for panel in panels if panel.times]
    count = sum(map(len, panels))
    named = any(panel.roster.ids for panel in panels)
    ids = [id for p in panels for id in p.roster.ids or (p.roster.first + p.places + 1).tolist()]
    return Panel(
        roster=Roster(count, ids if named else None, notices=first.roster.notices),
        places=np.arange(count),
        values=np.concatenate([panel.values for panel in panels]),
        offsets=offsets_of(np.concatenate([panel.lengths for panel in panels])),
        names=first.names,
        times=Times.join(times) if times else None,
    )


def place_on_grids(
    panel: Panel,
    reading: Reading,
    expected: Frequency | None,
    keep: int | None,
    repeats: bool = False,
) -> list[Panel]:
    """Puts each series on its own grid. Returns a panel for each frequency and offset."""
    options = reading.steps()
    return [
        group
        for part in split_by_offset(panel)
        for group in arrange(
            part, expected=expected, keep=keep, repeats=repeats, in_table=True, **options
        )
    ]


def place_on_one_grid(
    panel: Panel, reading: Reading, frequency: Frequency | None, *, training: bool
) -> Panel:
    """Puts a data set's series on one grid. Series with clearly different steps are an error."""
    options = reading.steps()
    groups = arrange(
        panel, expected=frequency, shared="training" if training else "scoring", **options
    )
    panel.roster.raise_first()
    panel, *others = groups
    if others:
        one, other = (
            f"{each.roster.name(int(each.places[0]), 'series')} has steps of {each.frequency}"
            for each in groups[:2]
        )
        raise InputError(
            f"In the table, {one}, and {other}. Give each frequency its own file, or choose one "
            "with --frequency."
        )
    return panel


def refuse_respelled(panel: Panel) -> Panel:
    """Refuses two ids that look like one series spelled in two ways: they share no time."""
    named, times = panel.roster.ids, panel.times
    if not named or times is None or not isinstance(named[0], str):
        return panel
    ids = named if len(named) == len(panel) else [named[place] for place in panel.places]
    keys = simplify_name("\0".join(map(str, ids)) + "\0").replace(".\0", "\0").split("\0")[:-1]
    if len(set(keys)) == len(keys) or len(keys) != len(ids):
        return panel
    first: dict[str, int] = {}
    twins: dict[int, int] = {}
    for index, key in enumerate(keys):
        if (other := first.setdefault(key, index)) != index:
            own, theirs = (times.instants[slice(*panel.offsets[n : n + 2])] for n in (index, other))
            if not np.isin(own, theirs).any():
                twins |= {index: other, other: index}
    return panel.refuse(
        np.isin(np.arange(len(panel)), list(twins)),
        lambda n: (
            f"the ids {ids[n]!r} and {ids[twins[n]]!r} look like one series. Spell them alike."
        ),
    )


def read_future_names(path: Path, reading: Reading) -> tuple[str, ...]:
    columns = PanelReader(
        path, reading.model_copy(update={"target": (), "keep": (), "aggregate": None})
    ).layout.columns
    return (*columns.channels, *columns.categorical)


def read_future(path: Path, reading: Reading, columns: Columns) -> Panel:
    """Reads the covariates in `path`, as rows whose targets are missing."""
    if not columns.future:
        raise InputError(
            f"The model has no covariate that is known in advance, so it cannot use {path}. "
            "Train it with --future COLUMN."
        )
    table = read_table(path, reading)
    unknown = [table.match(name) or name for name in (*columns.targets, *columns.past)]
    table = table.select(name for name in table.names if name not in unknown)
    reading = reading.model_copy(update={"keep": (), "aggregate": None})
    reader = PanelReader(table.select([*table.names, *unknown]), reading, columns)
    reader.id_guessed = False  # one coming row for each series is fine
    return reader.read_all()


def list_series_keys(panel: Panel) -> list[str]:
    """Lists what finds a series in another file: its id as text, or else its number."""
    ids, first = panel.roster.ids, panel.roster.first
    return [
        str(first + place + 1 if ids is None else ids[place]) for place in panel.places.tolist()
    ]


def append_later_rows(panel: Panel, later: Panel, path: Path) -> Panel:
    """Follows each series with its rows in `later`."""
    if len({each.times and each.times.dated for each in (panel, later)}) > 1:
        raise InputError(f"{path} has another kind of time column. Give both files the same.")
    places = {key: place for place, key in enumerate(list_series_keys(later))}
    found = np.array([places.get(key, -1) for key in list_series_keys(panel)])
    panel = panel.refuse(found < 0, f"{path} has no such series. It has {quote_names(places)}.")
    if not len(panel):
        return panel
    later = later.take(found[found >= 0])
    both = replace(
        panel,
        values=np.concatenate([panel.values, later.values]),
        past={name: np.concatenate([own, later.past[name]]) for name, own in panel.past.items()},
        future={
            name: np.concatenate([own, later.future[name]]) for name, own in panel.future.items()
        },
        times=panel.times and later.times and Times.join([panel.times, later.times]),
    )
    starts = np.column_stack([panel.starts, later.starts + len(panel.values)]).ravel()
    stops = np.column_stack([panel.stops, later.stops + len(panel.values)]).ravel()
    both = both.with_rows(ranges(starts, stops), offsets_of(panel.lengths + later.lengths))
    if panel.times is None or later.times is None:
        return both
    ends = np.maximum.reduceat(panel.times.instants, panel.starts)
    early = np.minimum.reduceat(later.times.instants, later.starts) <= ends
    return both.refuse(
        early, f"{path} starts before the history ends. It must hold only later rows."
    )


def find_later_rows(panel: Panel, earlier: Panel) -> Array:
    """[series]: the first row of `panel` that was given after the series' end in `earlier`."""
    if panel.times is None or earlier.times is None:
        return np.asarray(panel.starts + earlier.lengths)
    ends = np.maximum.reduceat(earlier.times.ticks, earlier.starts)
    later = panel.times.ticks > ends.repeat(panel.lengths)
    rows = np.flatnonzero(later if panel.given is None else later & panel.given)
    firsts = np.r_[rows, len(later)][rows.searchsorted(panel.starts)]
    return np.asarray(np.minimum(firsts, panel.stops))


@dataclass(frozen=True)
class Dataset:
    """A whole table, for training or scoring."""

    panel: Panel
    layout: Layout
    test_starts: Array | None = None  # [series]: the panel's first row from the test file

    @property
    def columns(self) -> Columns:
        """The columns' roles, by the model's names where a model was given."""
        return self.layout.columns

    @property
    def ignored(self) -> tuple[str, ...]:
        return self.layout.ignored

    def describe(self) -> str:
        lengths = self.panel.lengths
        steps = " to ".join(f"{length:,}" for length in sorted({lengths.min(), lengths.max()}))
        doubts, roster = list(self.layout.remarks.warnings.values()), self.panel.roster
        for notice in (each for each in roster.notices if each.kind == SHARED_FREQUENCY):
            others = f", as are {len(notice.places) - 1:,} more" if len(notice.places) > 1 else ""
            series = roster.name(int(notice.places[0]), Panel.noun)
            doubts.append(f"{series} {notice.texts[0]}{others}. State --frequency to choose.")
        read = f"Read {len(self.panel):,} series of {steps} steps."
        return " ".join([read, self.layout.describe(self.panel.frequency), *doubts])


def split_by_target(panel: Panel, target: str) -> list[Panel]:
    """Leaves only `target` to each series in which all other channels outlast it.

    Those channels become its covariates.
    """
    names = panel.names or ()
    place, ends = names.index(target), find_ends(panel, ~np.isnan(panel.values))
    marked = (ends[:, place] > 0) & (ends[:, place] < np.delete(ends, place, 1).min(1))
    if not marked.any():
        return [panel]
    own = panel.take(np.flatnonzero(marked))
    others = {name: own.values[:, n].copy() for n, name in enumerate(names) if n != place}
    own = replace(own, values=own.values[:, [place]], names=(target,), past=others | own.past)
    return [own] if marked.all() else [panel.take(np.flatnonzero(~marked)), own]


def read_series(
    source: Source,
    reading: Reading,
    columns: Columns | None = None,
    frequency: Frequency | None = None,
    keep: int | None = None,
    repeats: bool = False,
    closed: str | None = None,
) -> Iterator[Inputs[Panel]]:
    """Yields the series in pieces of bounded size, each with at least its newest `keep` steps.

    `columns` and `frequency` are those that a trained model had. `repeats` is `arrange`'s, and
    leaves every channel a target. `closed` is a column of `reading.future` that is no covariate.
    """
    future = reading.future_file
    if future and not columns and not reading.future:
        reading = reading.model_copy(update={"future": read_future_names(future, reading)})
    reader = PanelReader(source, reading, columns)
    later = future and read_future(future, reading, reader.layout.columns)
    untold = isinstance(source, Path)
    settled = repeats or columns or reading.target or {*reader.layout.own.future} - {closed}
    target = None if settled else find_likely_target(reader.layout.own.targets)
    for panel in reader.panels(keep):
        if future and later and len(panel):
            panel = append_later_rows(panel, later, future)
        groups = place_on_grids(panel, reading, frequency, keep, repeats)
        panel.roster.layout = reader.layout.describe(groups[0].frequency if groups else None)
        if target:
            groups = [part for group in groups for part in split_by_target(group, target)]
        if untold and groups:
            progress.print(panel.roster.layout)
            untold = False
        yield Inputs(panel.roster, groups)


def read_dataset(
    source: Source,
    reading: Reading,
    columns: Columns | None = None,
    frequency: Frequency | None = None,
    test: Path | None = None,
    *,
    training: bool = False,
) -> Dataset:
    """Reads every series, followed by its rows in `test`. A bad series is an error."""
    reader = PanelReader(source, reading, columns)
    earlier = panel = reader.read_all()
    if test:
        follower = PanelReader(
            test, reading, None if reader.layout.steps else reader.layout.columns
        )
        follower.id_guessed = False
        panel = append_later_rows(earlier, follower.read_all(), test)
    panel = place_on_one_grid(panel, reading, frequency, training=training)
    return Dataset(panel, reader.layout, find_later_rows(panel, earlier) if test else None)
