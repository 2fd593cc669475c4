"""Reads a forecasting table: wide, long, or one series a row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from ..arrays import Array
from ..errors import InputError
from ..forecasting.frequency import Frequency, parse_frequency
from ..forecasting.history import Columns, History, choose_frequency, fill_holes, sort_steps
from ..forecasting.times import Times
from .dates import CellError, parse_times
from .header import simple
from .layouts import TIME_PARTS, infer_columns, steps_in_columns
from .numbers import column_numbers, holds_numbers, is_missing, numbers
from .options import Reading, Source
from .table import listed, read_chunks

ROW_COLUMNS = Columns(targets=("y",), channels=("y",))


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
        """The choices that were made, for the user to check."""
        lengths = sorted({min(map(len, self.histories)), max(map(len, self.histories))})
        steps = " to ".join(f"{length:,}" for length in lengths)
        every = f" ({self.frequency})" if self.frequency else ""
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
        return f"Read {len(self.histories):,} series of {steps} steps{every}; {layout}."


class TableReader:
    """Settles the layout on the first piece of a table, and then reads it piece by piece."""

    def __init__(self, source: Source, reading: Reading, model: Columns | None = None) -> None:
        chunks = read_chunks(source)
        first = next(chunks)
        self.chunks: Iterator[pd.DataFrame] = chain([first], chunks)
        self.reading = reading
        self.steps = [] if reading.target or reading.time else steps_in_columns(first)
        self.own = self.columns = ROW_COLUMNS
        self.labels = [name for name in first.columns if name not in self.steps]
        if self.steps:
            if model and (len(model.channels) > 1 or model.categorical):
                raise InputError(
                    f"The table has one series a row, and the model takes {listed(model.channels)}."
                    " Give it a column for each."
                )
        else:
            self.own = infer_columns(first, reading, model)
            self.columns = model if model and len(model.channels) > 1 else self.own
        used = {name for names in self.own.model_dump().values() for name in names}
        self.ignored = () if self.steps else tuple(n for n in first.columns if n not in used)

    def row_histories(self, chunk: pd.DataFrame) -> Iterator[History]:
        steps = chunk.iloc[:, len(self.labels) :]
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

    def histories(self) -> Iterator[History]:
        """Each series with its rows as they came."""
        if self.steps:
            yield from chain.from_iterable(map(self.row_histories, self.chunks))
            return
        parts, clocks, codes = [], [], []
        ids: dict[str | None, int] = {}
        for chunk in self.chunks:
            parts.append(self.parse(chunk))
            clocks.append(chunk.reindex(columns=list(self.own.time)))
            names = keys(chunk, self.own.id) if self.own.id else [None] * len(chunk)
            codes.append(np.array([ids.setdefault(name, len(ids)) for name in names]))
        cells = {
            name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])
        }
        times = table_times(pd.concat(clocks), self.reading) if self.own.time else None
        code = np.concatenate(codes)
        groups = np.split(np.argsort(code, kind="stable"), np.bincount(code).cumsum()[:-1])
        if times:
            check_spellings(dict(zip(ids, groups, strict=True)), times)
        columns = self.columns
        for name, rows in zip(ids, groups, strict=True):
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
            raise InputError(
                f"Row {table.index[empty.argmax()]} has no {name!r}. Name its series, or delete it."
            )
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


def header_times(names: list[str], reading: Reading) -> Times | None:
    try:
        return parse_times(names, reading.date_format, reading.time_zone)
    except CellError as error:
        if not any(mark in names[-1] for mark in "-/. "):
            return None  # V1, V2, ...
        raise InputError(f"The name of column {names[error.position]!r} {error}") from None


def table_times(table: pd.DataFrame, reading: Reading) -> Times:
    """The times in one column, in a date and a clock column, or in columns of year, month, ..."""
    cells: Any = table.iloc[:, 0]
    if table.shape[1] > 1 and {simple(name) for name in table.columns} <= set(TIME_PARTS):
        cells = times_from_parts(table)
    elif table.shape[1] > 1:
        cells = [" ".join(map(str, row)) for row in table.itertuples(index=False)]
    try:
        return parse_times(cells, reading.date_format, reading.time_zone)
    except CellError as error:
        where = f"Row {table.index[error.position]}, column {listed(table.columns)}"
        raise InputError(f"{where} {error}") from None


def times_from_parts(table: pd.DataFrame) -> "pd.Series[Any]":
    parts: dict[str, Any] = {"month": 1, "day": 1}
    for name, column in table.items():
        part = simple(name)
        if holds_numbers(column):
            parts[part] = column_numbers(column)
        elif part == "month":
            short = column.map(lambda cell: None if is_missing(cell) else str(cell)[:3])
            parts[part] = pd.to_datetime(short, format="%b", errors="coerce").dt.month.to_numpy()
        else:  # as in Q1
            parts[part] = column_numbers(column.map(lambda cell: str(cell).lstrip("Qq")))
    if (quarter := parts.pop("quarter", None)) is not None and np.isscalar(parts["month"]):
        parts["month"] = 3 * quarter - 2
    if "year" not in parts:
        raise InputError(f"The time columns {listed(table.columns)} need a year. Add it to --time.")
    frame = pd.DataFrame(parts)
    return pd.to_datetime(frame.where(frame.abs() < 10_000), errors="coerce")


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
