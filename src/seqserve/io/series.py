"""Reads a forecasting table as panels on their grids of time: in pieces, or as one data set."""

import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count, filterfalse, pairwise
from pathlib import Path
from tempfile import SpooledTemporaryFile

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
from .cells import (
    choose_kept_columns,
    copy_kept_cells,
    encode_ids,
    item_ids,
    newest_rows,
    spell_labels,
)
from .formats.reading import read_table
from .layout import Layout, find_likely_target, open_series
from .numbers import first_cells, parse_numbers, raise_first, record_faults
from .options import Reading, Source
from .roles import known_columns
from .table import Table, is_text, join_tables, quote_names, simplify_name
from .time_columns import SeriesTimes, header_times

PANEL_CELLS = 1_000_000  # about the most in one panel, unless a single series has more
HELD_CELLS = 4_000_000  # of a file, in memory; the rest of its parsed rows wait on disk


@dataclass(frozen=True, slots=True)
class SeriesRows:
    """Parsed rows of a table with one step a row."""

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


def group_rows(parts: Sequence[SeriesRows]) -> SeriesRows:
    """Joins the parts, and puts each series' rows together in the order that they came."""
    rows = parts[0]
    if len(parts) > 1:
        rows = SeriesRows(
            np.concatenate([part.series for part in parts]),
            np.concatenate([part.values for part in parts]),
            join_tables([part.table for part in parts]),
        )
    series = rows.series
    if (series[1:] >= series[:-1]).all():
        return rows
    few = series.max() < 2**16  # NumPy sorts 16 bits by radix, several times as fast
    return rows.take(np.argsort(series.astype(np.uint16) if few else series, kind="stable"))


class PanelReader:
    """Settles the layout on the first piece of a table, and then reads it piece by piece.

    A table that `follows` another may have a single row for each series.
    """

    def __init__(
        self,
        source: Source | Table,
        reading: Reading,
        model: Columns | None = None,
        *,
        follows: bool = False,
    ) -> None:
        self.layout, pieces = open_series(source, reading, model)
        first = next(pieces)
        self.reading, self.pieces = reading, chain([first], pieces)
        self.percent = find_percent_targets(first, self.layout)
        self.carried = choose_kept_columns(first, reading, self.layout.own.id or self.layout.row_id)
        self.held_cells = HELD_CELLS if isinstance(source, Path) else math.inf
        self.id_guessed = not (follows or reading.id or (model and known_columns(first, model.id)))
        # With one step a row, each series is known by its number:
        self.ids: list[Id] = []
        self.faults: dict[int, str] = {}  # its first bad cell
        self.last_piece = np.zeros(0, np.int64)  # in which it has a row

    def read_all(self) -> Panel:
        """Reads every series. A bad one is an error."""
        carried, self.carried = self.carried, None
        if self.layout.steps:
            panel = join_row_panels(list(self.read_row_panels()))
        else:
            panel = self.make_panel(group_rows(list(self.parse_pieces())))
            panel.roster.raise_first()
            panel.values = panel.values.copy()  # a data set outlives the call
        panel.roster.carried = PassthroughColumns({}, {}, carried.id_type) if carried else None
        return panel

    def read_panels(self, keep: int | None) -> Iterator[Panel]:
        """Yields the series in the order met, a bounded number at a time.

        A series may have only its newest `keep` rows. It is complete only once the whole table
        has been seen, so the table is parsed first, and a large one is set aside on disk.
        """
        if self.layout.steps:
            yield from self.read_row_panels()
            return
        parts = set_aside(self.parse_pieces(), self.held_cells)
        held, limit = [next(parts)], PANEL_CELLS
        complete_after = np.maximum.accumulate(self.last_piece)
        for number, part in enumerate(parts):
            if sum(each.cells for each in held) >= limit and number < complete_after[-1] - 1:
                rows = group_rows(held)
                complete = np.int32(complete_after.searchsorted(number, "right"))
                end = rows.series.searchsorted(complete)
                yield from self.make_panels(rows.take(slice(end)))
                held = [self.keep_newest(rows.take(slice(end, None)), keep)]
                limit = max(PANEL_CELLS, 2 * held[0].cells)
            held.append(part)
        yield from self.make_panels(group_rows(held))

    def parse_pieces(self) -> Iterator[SeriesRows]:
        own, known, rows = self.layout.own, dict[Id, int](), 0
        carried = [*self.carried.kept, *self.carried.id_parts] if self.carried else []
        compacts = (
            len(own.time) == 1 and not self.reading.date_format and own.time[0] not in carried
        )
        for number, table in enumerate(self.pieces):
            series, ids = encode_ids(table, own.id)
            if own.id and None in ids:
                row = table.rows[(series == ids.index(None)).argmax()]
                raise InputError(
                    f"Row {row} has no {quote_names(own.id)}. Name its series, or delete it."
                )
            known.update(zip(list(filterfalse(known.__contains__, ids)), count(len(known))))
            self.last_piece = np.pad(self.last_piece, (0, len(known) - len(self.last_piece)))
            if number:
                met = np.fromiter(map(known.__getitem__, ids), np.int32, len(ids))
                self.last_piece[met], series = number, met.take(series)
            on_fault = record_faults(self.faults, series) if own.id else raise_first
            values = parse_numbers(table, own.channels, on_fault)
            others, types = table.select((*own.time, *own.categorical, *carried)), {}
            if compacts and (times := parse_iso_column(table[own.time[0]])) is not None:
                others.columns[own.time[0]], types[own.time[0]] = times, times.type
            if not number and table.decimal == ".":
                table.wanted_types.update(dict.fromkeys(own.channels, pa.float64()) | types)
            rows += len(table)
            yield SeriesRows(series, values, others)
        self.ids = list(known)
        if self.id_guessed and own.id and own.time and rows < 1.5 * len(known):
            every = "every" if rows == len(known) else "nearly every"
            raise InputError(
                f"The times in {quote_names(own.time)} repeat, and {every} {quote_names(own.id)} "
                "has one row, so these are transactions and not yet a series. Add them up with "
                "--aggregate sum and --frequency, such as D, or name the series with --id."
            )

    def read_times(
        self, rows: SeriesRows, faults: dict[int, str]
    ) -> tuple[SeriesRows, Times | None]:
        """Returns the rows and their times, without the series that get a fault for a bad time.

        If all have one, the fault is the whole table's, as with an unknown format.
        """
        if not (names := self.layout.own.time):
            return rows, None
        offsets = np.flatnonzero(np.r_[True, rows.series[1:] != rows.series[:-1], True])
        reader = SeriesTimes(rows.table.select(names), offsets, self.reading)
        times, kept = reader.read(rows.values)
        for index in reader.errors:
            faults.setdefault(int(rows.series[offsets[index]]), reader.describe(index))
        return (rows, times) if kept.all() else (rows.take(np.flatnonzero(kept)), times[kept])

    def keep_newest(self, rows: SeriesRows, keep: int | None) -> SeriesRows:
        """Drops each series' older rows, if their times can be read and none is to be added up."""
        if not keep or self.reading.aggregate or np.bincount(rows.series).max(initial=0) <= keep:
            return rows
        faults: dict[int, str] = {}
        with suppress(InputError):  # later rows may settle the format; else they are refused
            timed, times = self.read_times(rows, faults)
            order = np.lexsort((timed.series,) if times is None else (times.instants, timed.series))
            counts = np.bincount(timed.series)
            newest = ranges(counts.cumsum() - counts.clip(max=keep), counts.cumsum())
            return rows if faults else timed.take(np.sort(order[newest]))
        return rows

    def make_panels(self, rows: SeriesRows) -> Iterator[Panel]:
        """Yields panels of about equal size, from rows that are grouped by series."""
        if len(rows):
            cuts = np.linspace(0, len(rows), max(1, rows.cells // PANEL_CELLS), False, dtype=int)
            starts = np.unique(rows.series.searchsorted(rows.series[cuts])).tolist()
            for start, stop in pairwise([*starts, len(rows)]):
                yield self.make_panel(rows.take(slice(start, stop)))

    def make_panel(self, rows: SeriesRows) -> Panel:
        own, columns = self.layout.own, self.layout.columns
        first, stop = int(rows.series[0]), int(rows.series[-1]) + 1
        rows, times = self.read_times(rows, self.faults)
        offsets = rows.series.searchsorted(np.arange(first, stop + 1, dtype=np.int32))
        roster = Roster(stop - first, self.ids[first:stop] if own.id else None, first=first)
        if self.carried:
            newest = newest_rows(offsets, times.ticks if times and self.reading.keep else None)
            roster.carried = copy_kept_cells(rows.table, self.carried, newest)
        panel = self.start_panel(roster, rows.values, offsets, times)
        texts = (spell_labels(rows.table, [name], unified=True) for name in own.categorical)
        panel.assign_roles(columns, dict(zip(columns.categorical, texts, strict=False)))
        panel.values = np.ascontiguousarray(panel.values).view()
        panel.values.flags.writeable = False  # they may still be the caller's own column
        return refuse_respelled(self.apply_faults(panel, rows.table.rows, offsets))

    def read_row_panels(self) -> Iterator[Panel]:
        """Reads one series a row. Empty cells at either end of a row are no steps."""
        layout, done = self.layout, 0
        header = header_times(list(layout.times), self.reading) if layout.times else None
        for table in chain.from_iterable(map(Table.pieces, self.pieces)):
            # Without a header, a later piece may have longer rows.
            steps = (
                layout.steps
                if table.header
                else table.names[len(layout.labels) :] or layout.steps[:1]
            )
            places = np.arange(len(table))
            grid = parse_numbers(table, steps, record_faults(self.faults, done + places))
            seen = ~np.isnan(grid)
            for place in np.flatnonzero(~seen.any(1)).tolist():
                message = f"Row {table.rows[place]} has no values. Fill it, or delete it."
                self.faults.setdefault(done + place, message)
            starts, stops = seen.argmax(1), len(steps) - seen[:, ::-1].argmax(1)
            cells = ranges(starts + places * len(steps), stops + places * len(steps))
            roster = Roster(len(table), item_ids(table, layout.row_id, done), first=done)
            roster.carried = copy_kept_cells(table, self.carried)
            times = header and header[cells % len(steps)]
            panel = self.start_panel(
                roster, grid.ravel()[cells, None], offsets_of(stops - starts), times
            )
            done += len(table)
            yield self.apply_faults(panel, table.rows, np.arange(len(table) + 1))

    def start_panel(
        self, roster: Roster, values: Floats, offsets: Array, times: Times | None
    ) -> Panel:
        names = self.layout.columns.targets
        return Panel(
            roster=roster,
            places=np.arange(roster.count),
            values=values,
            offsets=offsets,
            names=names,
            percent=self.percent,
            form="named" if len(names) > 1 else "flat",
            times=times,
        )

    def apply_faults(self, panel: Panel, rows: Array, offsets: Array) -> Panel:
        """Adds the reader's warnings, and refuses the series with a bad cell.

        `offsets` says which of the file's `rows` each series has.
        """
        remarks, first = self.layout.remarks, panel.roster.first
        for kind, message in remarks.warnings.items():
            panel.warn(kind, remarks.find_affected(kind, rows, offsets), message)
        faulty = bool(self.faults) and np.isin(first + panel.places, list(self.faults))
        return panel.refuse(faulty, lambda place: self.faults.pop(first + place))


def parse_iso_column(column: pa.Array) -> pa.Array | None:
    """Has Arrow parse ISO dates and times with no zone, which then take a third of the room."""
    for kind in (pa.date32(), pa.timestamp("s")) if is_text(column) else ():
        with suppress(pa.ArrowInvalid):
            column[:1].cast(kind)  # fails much sooner than the whole would
            return column.cast(kind)
    return None


def find_percent_targets(table: Table, layout: Layout) -> tuple[str, ...]:
    """Finds the targets whose first cells all have a percent sign."""

    def has_signs(name: str) -> bool:
        cells = first_cells(table[name], 100) if is_text(table[name]) else []
        return bool(cells) and all("%" in cell for cell in cells)

    own = zip(layout.columns.targets, layout.steps or layout.own.targets, strict=False)
    return tuple(target for target, name in own if has_signs(name))


def set_aside(parts: Iterable[SeriesRows], held_cells: float) -> Iterator[SeriesRows]:
    """Takes all the parts before it gives the first. Those past `held_cells` wait in a file."""
    held, waiting = [], 0
    with SpooledTemporaryFile(1) as file:  # which touches the disk only once it is written to
        for part in parts:
            if held_cells > 0:
                held.append(part)
                held_cells -= part.cells
            else:
                pickle.dump(part, file, pickle.HIGHEST_PROTOCOL)
                waiting += 1
        file.seek(0)
        while held:
            yield held.pop(0)
        for _ in range(waiting):
            yield pickle.load(file)


def stack_series(panels: list[Panel]) -> Panel:
    """Gives the first panel the series of all, for its caller to give them their places."""
    first = panels[0]
    return replace(
        first,
        values=np.concatenate([panel.values for panel in panels]),
        offsets=offsets_of(np.concatenate([panel.lengths for panel in panels])),
        past={name: np.concatenate([each.past[name] for each in panels]) for name in first.past},
        future={n: np.concatenate([each.future[n] for each in panels]) for n in first.future},
        times=first.times and Times.join([panel.times for panel in panels if panel.times]),
    )


def join_row_panels(panels: list[Panel]) -> Panel:
    """Joins the pieces of a table with one series a row. A bad series is an error."""
    for panel in panels:
        panel.roster.raise_first()
    ids = [id for p in panels for id in p.roster.ids or (p.roster.first + p.places + 1).tolist()]
    named = any(panel.roster.ids for panel in panels)
    roster = Roster(len(ids), ids if named else None, notices=panels[0].roster.notices)
    return replace(stack_series(panels), roster=roster, places=np.arange(len(ids)))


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
    plain = reading.model_copy(update={"target": (), "aggregate": None})
    columns = open_series(path, plain, None)[0].columns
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
    table = table.select([*table.names, *unknown])
    return PanelReader(table, reading, columns, follows=True).read_all()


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
    both = stack_series([panel, later])
    turns = np.arange(2 * len(panel)).reshape(2, -1).T.ravel()  # each series, and then its sequel
    rows = ranges(both.starts[turns], both.stops[turns])
    both = both.with_rows(rows, offsets_of(panel.lengths + later.lengths))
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

    def describe(self) -> str:
        lengths = self.panel.lengths
        steps = " to ".join(f"{length:,}" for length in sorted({lengths.min(), lengths.max()}))
        doubts, roster = list(self.layout.remarks.warnings.values()), self.panel.roster
        for notice in (each for each in roster.notices if each.kind == SHARED_FREQUENCY):
            others = f", as are {len(notice.places) - 1:,} more" if len(notice.places) > 1 else ""
            series = roster.name(int(notice.places[0]), Panel.noun)
            doubts.append(f"{series} {notice.texts[0]}{others}. State --frequency to choose.")
        read = f"Read {len(self.panel):,} series of {steps} steps."
        return " ".join([read, self.layout.describe([self.panel]), *doubts])


def split_by_target(panel: Panel, target: str) -> list[Panel]:
    """Leaves only `target` to each series in which all other channels outlast it.

    Those channels become its covariates.
    """
    names = panel.names or ()
    place, ends = names.index(target), find_ends(panel, ~np.isnan(panel.values))
    marked = (ends[:, place] > 0) & (ends[:, place] < np.delete(ends, place, 1).min(1))
    parts = panel.group_by(marked.tolist())
    if own := parts.get(True):
        others = {name: own.values[:, n].copy() for n, name in enumerate(names) if n != place}
        values, past = own.values[:, [place]], others | own.past
        parts[True] = replace(own, values=values, names=(target,), past=past)
    return list(parts.values())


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
    for panel in reader.read_panels(keep):
        if future and later and len(panel):
            panel = append_later_rows(panel, later, future)
        groups = [
            group
            for part in split_by_offset(panel)
            for group in arrange(
                part,
                expected=frequency,
                closed=closed,
                keep=keep,
                repeats=repeats,
                in_table=True,
                **reading.steps(),
            )
        ]
        panel.roster.layout = reader.layout.describe(groups)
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
    """Reads every series onto one grid, followed by its rows in `test`.

    A bad series is an error, and so are series with clearly different steps.
    """
    reader = PanelReader(source, reading, columns)
    earlier = panel = reader.read_all()
    if test:
        known = None if reader.layout.steps else reader.layout.columns
        later = PanelReader(test, reading, known, follows=True).read_all()
        panel = append_later_rows(earlier, later, test)
    groups = arrange(
        panel, expected=frequency, shared="training" if training else "scoring", **reading.steps()
    )
    panel.roster.raise_first()
    if len(groups) > 1:
        one, other = (
            f"{each.roster.name(int(each.places[0]), 'series')} has steps of {each.frequency}"
            for each in groups[:2]
        )
        raise InputError(
            f"In the table, {one}, and {other}. Give each frequency its own file, or choose one "
            "with --frequency."
        )
    return Dataset(groups[0], reader.layout, find_later_rows(groups[0], earlier) if test else None)
