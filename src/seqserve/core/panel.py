"""Many series in a few arrays: their steps end to end, and the offset at which each starts."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .arrays import Array, Floats
from .errors import quote_value
from .frequency import Frequency
from .items import Items
from .record import Record
from .times import Times

MANY_ROWS = 10_000

Key = TypeVar("Key", bound=Hashable)
Form = Literal["flat", "steps", "named"]  # how a request spelled the values, and so its answer


class Columns(Record):
    """What each column of a table of series is for."""

    id: tuple[str, ...] = ()
    time: tuple[str, ...] = ()
    targets: tuple[str, ...]
    past: tuple[str, ...] = ()  # covariates that are known up to the origin
    future: tuple[str, ...] = ()  # covariates that are known in advance
    static: tuple[str, ...] = ()  # those of `past` that are fixed for a series
    categorical: tuple[str, ...] = ()  # the covariates that hold text
    channels: tuple[str, ...]  # the numeric columns, in the order of an item's unnamed channels


@dataclass(slots=True, kw_only=True)
class Panel(Items):
    """Series with the same channels and frequency. Each has one step or more.

    Covariates are float64 with NaN, or objects that are strings or None. In a table, rows after a
    series' last target value carry the coming values of `future`. A request gives them as `ahead`.
    """

    noun: ClassVar[str] = "Series"

    values: Floats  # [rows, channels]; NaN is missing. For a forecaster, the targets
    offsets: Array  # int64 [items + 1], from 0 to the number of rows
    names: tuple[str, ...] | None = None  # of the channels
    percent: tuple[str, ...] = ()  # the channels whose cells had a percent sign
    form: Form = "flat"
    past: dict[str, Array] = field(default_factory=dict)  # [rows]
    future: dict[str, Array] = field(default_factory=dict)  # [rows]
    ahead: dict[str, Array] = field(default_factory=dict)  # [items, horizon]
    static: dict[str, Array] = field(default_factory=dict)  # [items], from a request
    times: Times | None = None  # [rows]
    frequency: Frequency | None = None  # once the steps are on a grid
    given: Array | None = None  # bool [rows]: False where a step had no row. None if all had one

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def starts(self) -> Array:
        return self.offsets[:-1]

    @property
    def stops(self) -> Array:
        return self.offsets[1:]

    @property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def season(self) -> int:
        """The steps in the cycle that the frequency suggests, or 0."""
        return (self.frequency and self.frequency.season) or 0

    @property
    def step_days(self) -> float:
        """About how long a step is, or 0 where that is not known."""
        return self.frequency.days if self.frequency else 0

    def channel(self, place: int) -> str:
        """Names a channel for a message."""
        return f"channel {quote_value(self.names[place] if self.names else place)}"

    def assign_roles(self, columns: Columns, texts: dict[str, Array]) -> None:
        """Splits `values`, which has `columns.channels`, and the `texts` between the roles."""
        self.past, self.future = {}, {}
        if texts or columns.channels != columns.targets:
            named = dict(zip(columns.channels, self.values.T, strict=True)) | texts
            self.values = np.column_stack([named[name] for name in columns.targets])
            self.past = {name: named[name].copy() for name in columns.past}
            self.future = {name: named[name].copy() for name in columns.future}

    def with_rows(self, rows: Array | slice, offsets: Array) -> Self:
        """Gives the same series, made of these rows."""
        return replace(
            self,
            values=self.values[rows],
            offsets=offsets,
            past={name: column[rows] for name, column in self.past.items()},
            future={name: column[rows] for name, column in self.future.items()},
            times=None if self.times is None else self.times[rows],
            given=None if self.given is None else self.given[rows],
        )

    def cut_series(self, starts: Array, stops: Array) -> Self:
        """Cuts each series to the rows [start, stop)."""
        return self.with_rows(ranges(starts, stops), offsets_of(stops - starts))

    def take(self, indices: Array) -> Self:
        taken = self.cut_series(self.starts[indices], self.stops[indices])
        taken.places = self.places[indices]
        taken.ahead = {name: coming[indices] for name, coming in self.ahead.items()}
        taken.static = {name: cells[indices] for name, cells in self.static.items()}
        return taken

    def group_by(self, keys: Iterable[Key]) -> dict[Key, Self]:
        """Makes a panel for each distinct key, in the order met. `keys` has one for each series."""
        groups: dict[Key, list[int]] = {}
        for index, key in enumerate(keys):
            groups.setdefault(key, []).append(index)
        if len(groups) == 1:
            return dict.fromkeys(groups, self)
        return {key: self.take(np.array(indices)) for key, indices in groups.items()}

    def count_bytes(self) -> int:
        return self.values.nbytes

    def to_json(self, index: int) -> object:
        start, end = self.offsets[index : index + 2].tolist()
        seen = np.flatnonzero(~np.isnan(self.values[start:end]).all(1))
        origin = start + seen[-1] + 1 if self.future and not self.ahead and len(seen) else end
        item: dict[str, object] = {"values": self.values[start:origin]}  # NaN is written as null
        if self.times is not None:
            item["timestamps"] = self.times[start:origin].labels(days=True)
        if origin < end:
            item["future"] = {name: each[origin:end].tolist() for name, each in self.future.items()}
        return item


def offsets_of(lengths: Array | list[int]) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Array, stops: Array) -> Array:
    """Lists the numbers of every [start, stop), end to end."""
    offsets = offsets_of(stops - starts)
    return np.asarray(np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], stops - starts))


def pad_rows(column: Array, starts: Array, width: int) -> Array:
    """Takes `width` rows from each start on: [len(starts), width, ...].

    What lies past the end of a series is another's, so whoever reads it needs the lengths too.
    """
    if len(starts) == 1 and (start := int(starts[0])) + width <= len(column):
        return column[None, start : start + width]
    if (last := len(column) - width) < 0 or len(starts) * width < MANY_ROWS:
        return column.take(starts[:, None] + np.arange(width), axis=0, mode="clip")
    # Copying whole runs is several times as quick as taking each row.
    runs = np.moveaxis(sliding_window_view(column, width, axis=0), -1, 1)
    found, late = runs[np.minimum(starts, last)], np.flatnonzero(starts > last)
    found[late] = column.take(starts[late, None] + np.arange(width), axis=0, mode="clip")
    return np.ascontiguousarray(found)
