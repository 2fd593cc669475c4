"""Whole sequences with their labels, as columns."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from typing import Self

import numpy as np

from ...core.arrays import Array, Floats
from ...core.errors import InputError
from ...core.items import Id, PassthroughColumns, Roster
from ...core.panel import Panel, offsets_of, ranges
from ...core.resampling import resample_ranges
from ...core.times import Times
from ..passthrough import take_carried
from ..table import PIECE_CELLS, listed, simple
from .example import Example


@dataclass(frozen=True, slots=True, kw_only=True)
class Recordings:
    """Sequences with the same channels. Each is a range of rows; windows of one may overlap."""

    values: Floats  # [rows, channels]; NaN is missing
    starts: Array  # [items]
    stops: Array
    ids: Array  # [items] of ids or None
    labels: Array  # [items] of str; None where there is no label, or it changes
    step_labels: Array | None = None  # [rows] of str or None, where a label changes over time
    names: tuple[str, ...] | None = None  # of the channels, where the file has them
    times: Times | None = None  # [rows], where a column holds dates
    sample_rate: float | None = None
    pace: float = 1.0  # after resampling, the source's steps in one of these
    faults: dict[int, str] = field(default_factory=dict)  # of the items with a bad cell
    first: int = 0  # items in earlier pieces
    carried: PassthroughColumns | None = None
    carried_rows: Array | None = None  # [items, 2]: the rows of that for the first and last step

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def channels(self) -> tuple[str, ...]:
        return self.names or default_channels(self.values.shape[1])

    def name(self, index: int) -> str:
        id: Id = self.ids[index]
        return f"Sequence {self.first + index + 1 if id is None else id}"

    def carrying(self, carried: PassthroughColumns | None, rows: Array | None = None) -> Self:
        """`rows` are `carried_rows`. Without them, `carried` has a row for each item."""
        if carried is None:
            return self
        rows = np.arange(len(self))[:, None].repeat(2, 1) if rows is None else rows
        return replace(self, carried=carried, carried_rows=rows)

    def raise_first(self) -> None:
        if self.faults:
            raise InputError(self.faults[min(self.faults)])

    def with_channels(self, wanted: Sequence[str]) -> Self:
        """Those channels in order: by name where both sides have names, or else by position."""
        names, count = self.channels, self.values.shape[1]
        if names == wanted:
            return self
        places = {simple(name): place for place, name in enumerate(names)}
        if all(simple(name) in places for name in wanted):
            values = self.values[:, [places[simple(name)] for name in wanted]]
            return replace(self, values=values, names=tuple(wanted))
        if count == len(wanted) and (count == 1 or default_channels(count) in (names, wanted)):
            return self
        raise InputError(
            f"{self.name(0)} has {count} channel(s), {listed(names)}. "
            f"It needs {len(wanted)}: {listed(wanted)}."
        )

    def at_rate(self, rate: float | None) -> Self:
        """Resampled, if both rates are known and differ."""
        if not rate or not self.sample_rate or rate == self.sample_rate:
            return self
        pace = self.sample_rate / rate
        values, offsets = resample_ranges(
            self.values, self.starts, self.stops, self.sample_rate, rate
        )
        counts, step_labels = np.diff(offsets), self.step_labels
        if step_labels is not None:
            steps = (pace * ranges(np.zeros_like(counts), counts)).astype(np.int64)
            rows = np.minimum(self.starts.repeat(counts) + steps, self.stops.repeat(counts) - 1)
            step_labels = step_labels[rows]
        return replace(
            self,
            values=values,
            starts=offsets[:-1],
            stops=offsets[1:],
            step_labels=step_labels,
            times=None,
            sample_rate=rate,
            pace=pace,
        )

    def panels(self) -> Iterator[tuple[Panel, Array]]:
        """Panels of bounded size, and their labels. An item with a fault is only in the roster."""
        sizes = (self.stops - self.starts).cumsum() * self.values.shape[1]
        edges = np.flatnonzero(np.diff(sizes // PIECE_CELLS)) + 1
        for start, stop in pairwise([0, *edges.tolist(), len(self)]):
            items = np.arange(start, stop)
            ids = self.ids[items].tolist()
            unnamed = ids.count(None) == len(ids)
            roster = Roster(len(items), None if unnamed else ids, first=self.first + start)
            if self.carried and self.carried_rows is not None:
                roster.carried = take_carried(self.carried, self.carried_rows[items, 1])
            starts, stops = self.starts[items], self.stops[items]
            panel = Panel(
                roster=roster,
                places=np.arange(len(items)),
                values=self.values[ranges(starts, stops)],
                offsets=offsets_of(stops - starts),
                names=self.names,
            )
            faulty: Array = np.isin(items, list(self.faults))
            messages = [self.faults.get(item, "") for item in items.tolist()] if self.faults else []
            yield panel.refuse(faulty, messages.__getitem__), self.labels[items[~faulty]]


def default_channels(count: int) -> tuple[str, ...]:
    return ("value",) if count == 1 else tuple(f"channel_{n}" for n in range(1, count + 1))


def from_grid(grid: Floats, ids: Array, labels: Array) -> Recordings:
    """From [items, steps, channels]. Missing values at an item's end are padding."""
    count, steps, channels = grid.shape
    starts = np.arange(count) * steps
    padding = np.asarray(~np.isnan(grid).all(axis=2))[:, ::-1].argmax(1)
    values = grid.reshape(count * steps, channels)
    return Recordings(
        values=values, starts=starts, stops=starts + steps - padding, ids=ids, labels=labels
    )


def packed(examples: Iterable[Example]) -> Iterator[Recordings]:
    """Joins runs of examples that have the same channels, up to a bounded size."""
    total = 0

    def run_of(example: Example) -> tuple[object, ...]:
        nonlocal total
        total += example.values.size
        return example.values.shape[1], example.channels, example.sample_rate, total // PIECE_CELLS

    for _, run in groupby(examples, run_of):
        alike = list(run)
        offsets = offsets_of([len(each.values) for each in alike])
        yield Recordings(
            values=np.concatenate([each.values for each in alike]),
            starts=offsets[:-1],
            stops=offsets[1:],
            ids=np.array([each.id for each in alike], object),
            labels=np.array([each.label for each in alike], object),
            names=alike[0].channels,
            sample_rate=alike[0].sample_rate,
        )
