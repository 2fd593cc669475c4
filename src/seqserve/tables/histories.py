"""Reads a forecasting table: wide, long, or one series a row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from ..data.arrays import Array
from ..data.errors import InputError
from ..data.frequency import Frequency, parse_frequency
from ..data.times import Times
from ..routes.forecast.history import Columns, History, choose_frequency, fill_holes, sort_steps
from .header import simple
from .layouts import infer_columns, steps_in_columns
from .numbers import column_numbers, numbers
from .options import Reading, Source
from .pile import Pile
from .spellings import unify
from .table import listed, read_chunks
from .time_columns import header_times, table_times

ROW_COLUMNS = Columns(targets=("y",), channels=("y",))
PILE_CELLS = 1_000_000


@dataclass
class Dataset:
    histories: list[History]
    columns: Columns  # by the model's names, where a model was given
    ignored: tuple[str, ...] = ()

    @property
    def frequency(self) -> Frequency | None:
        return self.histories[0].frequency

    def without_covariates(self) -> "Dataset":
        columns = self.columns
        kept = Columns(
            id=columns.id, time=columns.time, targets=columns.targets, channels=columns.targets
        )
        histories = [replace(each, past={}, future={}) for each in self.histories]
        return Dataset(histories, kept, (*self.ignored, *columns.past, *columns.future))

    def describe(self) -> str:
        lengths = sorted({min(map(len, self.histories)), max(map(len, self.histories))})
        steps = " to ".join(f"{length:,}" for length in lengths)
        return f"Read {len(self.histories):,} series of {steps} steps. {self.choices()}"

    def choices(self) -> str:
        """What was inferred, for the user to check."""
        roles = {
            "time": self.columns.time,
            "id": self.columns.id,
            "targets": () if self.columns == ROW_COLUMNS else self.columns.targets,
            "past covariates": self.columns.past,
            "known in advance": self.columns.future,
            "ignored": self.ignored,
        }
        parts = [f"{role}: {listed(names)}" for role, names in roles.items() if names]
        layout = "; ".join(parts) or "one series a row"
        return f"Layout: {layout}" + (f"; frequency: {self.frequency}." if self.frequency else ".")


class TableReader:
    """Settles the layout on the first piece of a table, and then reads it piece by piece."""

    def __init__(self, source: Source, reading: Reading, model: Columns | None = None) -> None:
        chunks = read_chunks(source)
        first = next(chunks)
        self.chunks: Iterator[pd.DataFrame] = chain([first], chunks)
        self.source, self.reading = source, reading
        self.ids: list[str | None] = []  # in the order met
        self.numbers: dict[str | None, int] = {}  # places in `ids`
        self.steps = [] if reading.target or reading.time else steps_in_columns(first)
        self.own = self.columns = ROW_COLUMNS
        self.labels = list(first.columns.difference(self.steps, sort=False))
        if self.steps:
            if model and (len(model.channels) > 1 or model.categorical):
                raise InputError(
                    f"The table has one series a row, and the model takes {listed(model.channels)}."
                    " Give it a column for each."
                )
            self.labels.sort(key=lambda name: not first[name].astype(str).is_unique)  # the id first
        else:
            self.own = infer_columns(first, reading, model)
            self.columns = model if model and len(model.channels) > 1 else self.own
        used = {name for names in self.own.model_dump().values() for name in names}
        self.ignored = () if self.steps else tuple(n for n in first.columns if n not in used)

    def row_histories(self, chunk: pd.DataFrame) -> Iterator[History]:
        # Without a header, a later piece may have longer rows.
        steps = chunk.iloc[:, len(self.labels) :]
        steps = chunk.reindex(columns=self.steps) if chunk.attrs["header"] else steps
        times = None
        if chunk.attrs["header"] and not self.steps[0].isdigit() and self.steps[0][0].isalnum():
            times = header_times(self.steps, self.reading)
        ids = keys(chunk, self.labels[:1]) if self.labels else [None] * len(chunk)
        for row, name, values in zip(chunk.index, ids, numbers(steps), strict=True):
            seen = np.flatnonzero(~np.isnan(values))
            if not len(seen):
                raise InputError(f"Row {row} has no values. Fill it, or delete it.")
            used = slice(seen[0], seen[-1] + 1)
            yield History(values[used, None].copy(), times=times and times[used], id=name)

    def parse(self, chunk: pd.DataFrame) -> dict[str, Array]:
        """The target and covariate columns, by the names that the model has for them."""
        own = (*self.own.channels, *self.own.categorical)
        names = (*self.columns.channels, *self.columns.categorical)
        chunk = chunk.reindex(columns=list(own))
        return {
            name: words(chunk[mine])
            if mine in self.own.categorical
            else column_numbers(chunk[mine])
            for name, mine in zip(names, own, strict=True)
        }

    def histories(self, keep: int | None = None) -> Iterator[History]:
        """Each series with its rows as they came.

        With `keep`, a large table is never held whole: each series comes as soon as its last row
        is read, and may have only its newest `keep` rows.
        """
        if self.steps:
            yield from chain.from_iterable(map(self.row_histories, self.chunks))
            return
        piles: list[Pile] = []
        held, limit, ends = 0, PILE_CELLS, None
        for number, chunk in enumerate(self.chunks):
            clock = chunk.reindex(columns=list(self.own.time))
            piles.append(Pile(self.parse(chunk), clock, self.series_numbers(chunk)))
            held += piles[-1].size
            if keep and held > limit:
                ends = self.last_chunks() if ends is None else ends
                pile = Pile.join(piles)
                pile = pile.newest(self.times(pile), keep)
                over = ends[pile.series] <= number
                yield from self.split(pile[over])
                piles = [pile[~over]]
                held = piles[0].size
                limit = max(PILE_CELLS, 2 * held)
        yield from self.split(Pile.join(piles))

    def series_numbers(self, chunk: pd.DataFrame) -> Array:
        names = keys(chunk, self.own.id) if self.own.id else [None] * len(chunk)
        for name in dict.fromkeys(names):
            if self.numbers.setdefault(name, len(self.ids)) == len(self.ids):
                self.ids.append(name)
        return np.array([self.numbers[name] for name in names])

    def last_chunks(self) -> Array:
        """For each series, the chunk with its last row. This reads the table once more."""
        if not self.own.id:
            return np.array([np.inf])
        last: dict[int, int] = {}
        for number, chunk in enumerate(read_chunks(self.source)):
            last.update(dict.fromkeys(self.series_numbers(chunk).tolist(), number))
        return np.array(list(last.values()))

    def times(self, pile: Pile) -> Times | None:
        return table_times(pile.clock, self.reading) if self.own.time else None

    def split(self, pile: Pile) -> Iterator[History]:
        if not pile.size:
            return
        times, cells, columns = self.times(pile), pile.cells, self.columns
        groups = {self.ids[pile.series[rows[0]]]: rows for rows in pile.groups()}
        if times:
            check_spellings(groups, times)
        cells |= {name: np.array(unify(cells[name]), object) for name in columns.categorical}
        for name, rows in groups.items():
            yield History(
                np.column_stack([cells[target][rows] for target in columns.targets]),
                {covariate: cells[covariate][rows] for covariate in columns.past},
                {covariate: cells[covariate][rows] for covariate in columns.future},
                times and times[rows],
                names=columns.targets,
                form="named" if len(columns.targets) > 1 else "flat",
                id=name,
            )


def words(column: "pd.Series[Any]") -> Array:
    spelled: dict[str, str] = {}  # so that repeats share one string
    cells = (None if pd.isna(cell) is True else str(cell) for cell in column)
    return np.array([cell and spelled.setdefault(cell, cell) for cell in cells], object)


def keys(table: pd.DataFrame, names: Sequence[str]) -> list[Any]:
    """Each row's id."""
    columns = [words(table[name]) for name in names]
    for name, column in zip(names, columns, strict=True):
        if (empty := pd.isna(column)).any():
            row = table.index[int(empty.argmax())]
            raise InputError(f"Row {row} has no {name!r}. Name its series, or delete it.")
    return ["/".join(parts) for parts in zip(*columns, strict=True)]


def check_spellings(groups: dict[str | None, Array], times: Times) -> None:
    """Refuses two ids that look like one series spelled in two ways."""
    first: dict[str, str | None] = {}
    for name, rows in groups.items():
        other = first.setdefault(simple(name).rstrip("."), name)
        if other != name and not np.isin(times.instants[rows], times.instants[groups[other]]).any():
            raise InputError(
                f"The ids {other!r} and {name!r} look like one series. Spell them alike."
            )


def about(history: History, error: InputError) -> InputError:
    where = "In the table" if history.id is None else f"In series {history.id!r}"
    return InputError(f"{where}, {error}")


def arrange(
    histories: list[History], reading: Reading, expected: Frequency | None
) -> list[History]:
    """Sorts each series, and puts all on the grid of the longest."""
    history = histories[0]
    try:
        for index, history in enumerate(histories):
            histories[index] = sort_steps(history)
        times = max(histories, key=len).times
        frequency = choose_frequency(times, expected) if times else None
        if reading.frequency:
            frequency = parse_frequency(reading.frequency)
        for index, history in enumerate(histories):
            histories[index] = fill_holes(history, frequency)
    except InputError as error:
        raise about(history, error) from None
    return histories


def read_dataset(
    source: Source,
    reading: Reading,
    model: Columns | None = None,
    expected: Frequency | None = None,
) -> Dataset:
    """`model` and `expected` are the columns and the frequency that a trained model had."""
    reader = TableReader(source, reading, model)
    histories = arrange(list(reader.histories()), reading, expected)
    return Dataset(histories, reader.columns, reader.ignored)
