"""A series model's data as a source has it: recordings with labels, and windows cut from them."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any, Self, TypeVar

import numpy as np

from ..core.arrays import Array, Floats
from ..core.errors import InputError
from ..core.items import Examples, Id, PassthroughColumns, Roster, list_ids
from ..core.panel import offsets_of, ranges
from ..core.signals import Signals
from ..core.times import Times
from .cells import take_carried
from .options import WINDOWS_A_STEP
from .table import PIECE_CELLS, quote_names, simplify_name

SHORTEST_SHARE = 0.25  # of a window, for one at the start of a recording
ITEM_COLUMNS = ("places", "starts", "stops", "begins", "paces", "labels")

Part = TypeVar("Part")


@dataclass(kw_only=True, eq=False)
class Recordings(Signals, Examples):
    """Whole recordings, or windows of them. Training, `evaluate` and `predict` all read these.

    The roster lists the recordings, so the windows of one have the same place, until `to_batch`.
    """

    begins: Array  # [items]: its first step, within its recording
    paces: Array  # [items]: each one's `pace`
    labels: Array  # [items] of str; None where there is no label, or it changes
    names: tuple[str, ...] | None = None  # of the channels
    step_labels: Array | None = None  # [rows] of str or None, where a label changes over time
    times: Times | None = None  # [rows]
    faults: dict[int, str] | None = None  # by place, of the recordings with a bad cell
    carried_offsets: Array | None = None  # where the roster's kept columns have a row a step

    @classmethod
    def from_steps(
        cls,
        values: Floats,
        lengths: Array | list[int],
        labels: Sequence[str | None] | Array | None = None,
        ids: Sequence[Id] | None = None,
        **fields: Any,
    ) -> Self:
        """Makes recordings of these lengths from their steps [rows, channels], end to end."""
        count, offsets = len(lengths), offsets_of(lengths)
        return cls(
            roster=Roster(count, ids),
            places=np.arange(count),
            values=np.require(values, requirements=["C", "W"]),
            starts=offsets[:-1],
            stops=offsets[1:],
            begins=np.zeros(count, np.int64),
            paces=np.ones(count),
            labels=np.full(count, None) if labels is None else np.array(labels, object),
            **fields,
        )

    @classmethod
    def from_arrays(cls, arrays: Sequence[Floats], *columns: Any, **fields: Any) -> Self:
        """Makes a recording of each [steps, channels]. `columns` are their labels and ids."""
        return cls.from_steps(np.concatenate(arrays), list(map(len, arrays)), *columns, **fields)

    @classmethod
    def from_grid(cls, grid: Floats, *columns: Any, **fields: Any) -> Self:
        """Makes recordings of [items, steps, channels]. Missing values at an end are padding."""
        steps = grid.shape[1]
        lengths = steps - np.asarray(~np.isnan(grid).all(axis=2))[:, ::-1].argmax(1)
        whole = (lengths == steps).all()
        values = (
            grid.reshape(-1, grid.shape[2]) if whole else grid[np.arange(steps) < lengths[:, None]]
        )
        return cls.from_steps(values, lengths, *columns, **fields)

    @property
    def channels(self) -> tuple[str, ...]:
        return self.names or default_channels(self.values.shape[1])

    @property
    def pace(self) -> float:
        """That of the first item. Those of one piece of a source all have the same."""
        return float(self.paces[0])

    @cached_property
    def arrays(self) -> list[Floats]:
        return self.split_values()

    @cached_property
    def ids(self) -> Array:  # type: ignore[override]
        """Each recording's id, or None. That of a window ends in its steps, as in `pump:0-256`."""
        given = self.roster.ids
        ids = np.full(len(self), None) if given is None else np.array(given, object)[self.places]
        if not self.window:
            return ids
        spans = zip(ids, *self.locate_in_source().tolist(), strict=True)
        named = (f"{a}-{b}" if id is None else f"{id}:{a}-{b}" for id, a, b in spans)
        return np.fromiter(named, object)

    @cached_property
    def id_type(self) -> Any:
        return self.roster.carried.id_type if self.roster.carried and not self.window else None

    @cached_property
    def item_names(self) -> list[str]:
        """Each item's id as text, or else its number in the source."""
        numbers = (self.places + 1).tolist()
        return [str(n if id is None else id) for n, id in zip(numbers, self.ids, strict=True)]

    def take(self, indices: Array | slice) -> Self:
        return replace(self, **{name: getattr(self, name)[indices] for name in ITEM_COLUMNS})

    def to_item(self, index: int) -> dict[str, Any]:
        return {"values": self.arrays[index], "id": self.item_names[index]}

    def locate_in_source(self) -> Array:
        """Gives each item's first step and its end, before any resampling: [2, items]."""
        edges = np.array([self.begins, self.begins + self.lengths])
        return np.asarray(np.rint(edges * self.paces).astype(np.int64))

    def format_times(self, index: int, steps: Array) -> list[Any] | None:
        if self.times is None:
            return None
        return self.times[self.starts[index] + steps].labels(days=True)

    def name(self, index: int) -> str:
        """Names a whole recording for a message."""
        id = self.id(index)
        return f"Sequence {self.roster.first + index + 1 if id is None else id}"

    def raise_first(self) -> None:
        """Refuses the first bad cell, if there is one."""
        if self.faults:
            raise InputError(self.faults[min(self.faults)])

    def select_channels(self, wanted: Sequence[str]) -> Self:
        """Orders the channels: by name where both sides have names, or else by position."""
        names, count = self.channels, self.values.shape[1]
        if names == wanted:
            return self
        places = {simplify_name(name): place for place, name in enumerate(names)}
        if all(simplify_name(name) in places for name in wanted):
            values = self.values.take([places[simplify_name(name)] for name in wanted], axis=1)
            return replace(self, values=values, names=tuple(wanted))
        if count == len(wanted) and (count == 1 or default_channels(count) in (names, wanted)):
            return self
        raise InputError(
            f"{self.name(0)} has {count} channel(s), {quote_names(names)}. "
            f"It needs {len(wanted)}: {quote_names(wanted)}."
        )

    def match_rate(self, rate: float | None, on_note: Callable[[str], object]) -> Self:
        """Resamples whole recordings, if both rates are known and differ."""
        if not rate or not self.sample_rate or rate == self.sample_rate:
            return self
        on_note(f"Resampling from {self.sample_rate:g} to {rate:g} Hz.")
        found, pace = self.resample(self.sample_rate, rate), self.sample_rate / rate
        found.times, found.paces = None, np.full(len(self), pace)
        if self.step_labels is not None:
            counts = found.lengths
            steps = (pace * ranges(np.zeros_like(counts), counts)).astype(np.int64)
            rows = np.minimum(self.starts.repeat(counts) + steps, self.stops.repeat(counts) - 1)
            found.step_labels = self.step_labels[rows]
        return found

    def check_labels(self, *, windowed: bool) -> None:
        """Refuses a bad cell, a recording with no label, and several labels without windows."""
        self.raise_first()
        for index in np.flatnonzero(~self.labels.astype(bool)).tolist():
            steps = slice(self.starts[index], self.stops[index])
            if self.step_labels is None or not self.step_labels[steps].astype(bool).any():
                raise InputError(
                    f"{self.name(index)} has no label. Give every sequence one, or remove it."
                )
            if not windowed:
                raise InputError(
                    f"{self.name(index)} has several labels. Name the column that tells the "
                    "sequences apart with --id, or label windows by their last step with "
                    "--window STEPS."
                )

    def split(self, most: int = PIECE_CELLS) -> Iterator[tuple[int, Self]]:
        """Yields parts of about `most` items, or fewer where they have many values."""
        sizes = (self.lengths * self.values.shape[1]).clip(min=PIECE_CELLS // most).cumsum()
        edges = np.flatnonzero(np.diff(sizes // PIECE_CELLS)) + 1
        for start, stop in pairwise([0, *edges.tolist(), len(self)]) if len(self) else ():
            yield start, self.take(slice(start, stop))

    def to_batch(self, first: int) -> Self:
        """Gives each item its own place in a roster, after `first` others, to be answered.

        One with a bad cell gets its error there, and is left out.
        """
        roster = Roster(len(self), list_ids(self.ids), first=first)
        if self.roster.carried:
            rows = self.places
            if (offsets := self.carried_offsets) is not None:  # an item has its last step's cells
                firsts, lasts = offsets[rows], offsets[rows + 1] - 1
                ends = firsts + self.locate_in_source()[1] - 1
                rows = ends.clip(firsts, lasts) if self.window else lasts
            roster.carried = take_carried(self.roster.carried, rows)
        steps = slice(self.starts.min(), self.stops.max())  # so that checks scan no others
        batch = replace(
            self,
            roster=roster,
            places=np.arange(len(self)),
            values=self.values[steps],
            starts=self.starts - steps.start,
            stops=self.stops - steps.start,
            times=None if self.times is None else self.times[steps],
            step_labels=None,
        )
        faults = self.faults or {}
        return batch.refuse(np.isin(self.places, list(faults)), lambda n: faults[self.places[n]])


def default_channels(count: int) -> tuple[str, ...]:
    return ("value",) if count == 1 else tuple(f"channel_{n}" for n in range(1, count + 1))


def split_runs(
    parts: Iterable[Part], values: Callable[[Part], Floats], kind: Callable[[Part], Hashable] = type
) -> Iterator[list[Part]]:
    """Groups neighbours of one `kind` whose `values` have as many channels, to a bounded size."""
    total = 0

    def find_run(part: Part) -> Hashable:
        nonlocal total
        total += values(part).size
        return values(part).shape[1], kind(part), total // PIECE_CELLS

    return (list(run) for _, run in groupby(parts, find_run))


def join_recordings(pieces: Sequence[Recordings]) -> Recordings:
    """Joins pieces of one source that have the same channels. A bad cell in one is an error."""
    for piece in pieces:
        piece.raise_first()
    first, *others = pieces
    if not others:
        return first
    ids = [id for piece in pieces for id in piece.roster.ids or [None] * piece.roster.count]
    roster = Roster(len(ids), None if ids.count(None) == len(ids) else ids)
    if first.roster.carried:
        roster.carried = PassthroughColumns({}, {}, first.roster.carried.id_type)
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(each, name) for each in pieces])
        for name in ("values", *ITEM_COLUMNS)
    }
    counts = list(map(len, pieces))
    columns["places"] += offsets_of([each.roster.count for each in pieces])[:-1].repeat(counts)
    for name in ("starts", "stops"):
        columns[name] += offsets_of([len(each.values) for each in pieces])[:-1].repeat(counts)
    return replace(first, roster=roster, times=None, step_labels=None, **columns)


def join_alike(pieces: Iterable[Recordings]) -> Iterator[Recordings]:
    """Joins small pieces that have the same channels and sample rate, up to a bounded size."""
    runs = split_runs(pieces, lambda each: each.values, lambda each: (each.names, each.sample_rate))
    return map(join_recordings, runs)


def cut_windows(
    whole: Recordings,
    window: int | None,
    stride: int | None,
    *,
    labelled: bool,
    per_step: bool = False,
) -> Recordings:
    """Cuts recordings into windows, or without a `window` leaves them whole.

    With `labelled`, each window has a label, that of its last step. Without it, windows overlap by
    default, and the last one ends with its recording, so that no event goes unseen.
    With `per_step`, the windows are counted back from the last step, and the first are shorter.
    """
    if labelled:
        whole.check_labels(windowed=bool(window))
    if not window:
        return whole
    covering, lengths = not (labelled or per_step), whole.lengths
    stride = stride or (max(1, window // WINDOWS_A_STEP) if covering else window)
    first_ends = lengths.clip(max=max(1, int(window * SHORTEST_SHARE)) if per_step else window)
    counts = (lengths - first_ends + covering * (stride - 1)) // stride + 1
    if per_step:
        first_ends = lengths - stride * (counts - 1)
    sources = whole.places.repeat(counts)
    ends = first_ends[sources] + stride * ranges(np.zeros_like(counts), counts)
    ends = np.minimum(ends, lengths[sources])
    windows = replace(whole.take(sources), begins=(ends - window).clip(min=0), window=window)
    windows.starts, windows.stops = windows.starts + windows.begins, windows.starts + ends
    if per_step:  # a recording's only number is that of its last step
        windows.labels[ends < lengths[sources]] = None
    if whole.step_labels is not None:
        last = whole.step_labels[windows.stops - 1]
        windows.labels = np.where(windows.labels.astype(bool), windows.labels, last)
    return windows.take(windows.labels.astype(bool)) if labelled else windows
