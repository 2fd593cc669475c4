"""A series classifier's data: recordings as a panel with labels, and the windows cut from them."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any, Self, TypeVar

import numpy as np

from ..core.arrays import Array, Floats
from ..core.errors import InputError
from ..core.items import Examples, Id, PassthroughColumns, Roster, list_ids
from ..core.panel import Panel, offsets_of, ranges
from ..core.signals import Signals, resample_panel
from .cells import take_carried
from .options import WINDOWS_A_STEP
from .table import PIECE_CELLS, quote_names, simplify_name

SHORTEST_SHARE = 0.25  # of a window, for one at the start of a recording

Part = TypeVar("Part")


@dataclass(slots=True, kw_only=True)
class Recordings(Panel):
    """Whole sequences as a source has them. `Sequences` selects among them."""

    labels: Array  # [items] of str; None where there is no label, or it changes
    step_labels: Array | None = None  # [rows] of str or None, where a label changes over time
    sample_rate: float | None = None
    paces: Array  # [items]: the source's steps in one of these; 1 unless it was resampled
    faults: dict[int, str] | None = None  # of the items with a bad cell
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
        count = len(lengths)
        return cls(
            roster=Roster(count, ids),
            places=np.arange(count),
            values=values,
            offsets=offsets_of(lengths),
            labels=np.full(count, None) if labels is None else np.array(labels, object),
            paces=np.ones(count),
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
        return cls.from_steps(
            np.require(values, requirements=["C", "W"]), lengths, *columns, **fields
        )

    @property
    def channels(self) -> tuple[str, ...]:
        return self.names or default_channels(self.values.shape[1])

    def name(self, index: int) -> str:
        id = self.id(index)
        return f"Sequence {self.roster.first + index + 1 if id is None else id}"

    def raise_first(self) -> None:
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

    def resample(self, rate: float | None, on_note: Callable[[str], object]) -> Self:
        """Changes the sample rate, if both rates are known and differ."""
        if not rate or not self.sample_rate or rate == self.sample_rate:
            return self
        on_note(f"Resampling from {self.sample_rate:g} to {rate:g} Hz.")
        found, pace = resample_panel(self, self.sample_rate, rate), self.sample_rate / rate
        found.sample_rate, found.paces = rate, np.full(len(self), pace)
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
            steps = slice(*self.offsets[index : index + 2])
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
    ids = [id for piece in pieces for id in piece.roster.ids or [None] * len(piece)]
    joined = Recordings.from_steps(
        np.concatenate([piece.values for piece in pieces]),
        np.concatenate([piece.lengths for piece in pieces]),
        np.concatenate([piece.labels for piece in pieces]),
        None if ids.count(None) == len(ids) else ids,
        names=first.names,
        sample_rate=first.sample_rate,
    )
    if first.roster.carried:
        joined.roster.carried = PassthroughColumns({}, {}, first.roster.carried.id_type)
    return replace(joined, paces=np.concatenate([piece.paces for piece in pieces]))


def join_alike(pieces: Iterable[Recordings]) -> Iterator[Recordings]:
    """Joins small pieces that have the same channels and sample rate, up to a bounded size."""
    runs = split_runs(pieces, lambda each: each.values, lambda each: (each.names, each.sample_rate))
    return map(join_recordings, runs)


@dataclass(frozen=True, eq=False)
class Sequences(Examples):
    """A model's items: whole recordings, or windows of them.

    Windows may overlap, so their steps are copied only when a panel is made.
    """

    recordings: Recordings
    sources: Array  # [items]: each one's recording
    begins: Array  # [items]: the steps [begin, end) of that recording
    ends: Array
    labels: Array
    window: int | None = None

    @classmethod
    def from_recordings(cls, recordings: Recordings) -> Self:
        begins = np.zeros(len(recordings), np.int64)
        return cls(recordings, recordings.places, begins, recordings.lengths, recordings.labels)

    def to_item(self, index: int) -> dict[str, Any]:
        return {"values": self.arrays[index], "id": self.names[index]}

    @cached_property
    def arrays(self) -> list[Floats]:
        """Each item's [steps, channels], as a view of its recording."""
        firsts, values = self.recordings.starts[self.sources], self.recordings.values
        spans = zip((firsts + self.begins).tolist(), (firsts + self.ends).tolist(), strict=True)
        return [values[start:stop] for start, stop in spans]

    @cached_property
    def names(self) -> list[str]:
        """Each item's id as text, or else its number in the source."""
        numbers = (self.sources + 1).tolist()
        return [str(n if id is None else id) for n, id in zip(numbers, self.ids, strict=True)]

    def count_given(self, steps: Array) -> Array:
        """Converts a count of steps for each item to the steps of the source, before resampling."""
        return np.asarray(np.rint(steps * self.recordings.paces[self.sources]).astype(np.int64))

    @cached_property
    def ids(self) -> Array:  # type: ignore[override]
        """Each recording's id, or None. That of a window ends in its steps, as in `pump:0-256`."""
        given = self.recordings.roster.ids
        ids = np.full(len(self), None) if given is None else np.array(given, object)[self.sources]
        if not self.window:
            return ids
        begins, ends = (self.count_given(each).tolist() for each in (self.begins, self.ends))
        spans = zip(ids, begins, ends, strict=True)
        named = (f"{a}-{b}" if id is None else f"{id}:{a}-{b}" for id, a, b in spans)
        return np.fromiter(named, object)

    @cached_property
    def id_type(self) -> Any:
        carried = self.recordings.roster.carried
        return carried.id_type if carried and not self.window else None

    def to_panel(self, first: int) -> Signals:
        """Copies the items into a panel. One with a bad cell is only in its roster."""
        whole, count = self.recordings, len(self)
        roster = Roster(count, list_ids(self.ids), first=first)
        if whole.roster.carried:
            rows = self.sources
            if (offsets := whole.carried_offsets) is not None:  # an item has its last step's cells
                firsts, lasts = offsets[rows], offsets[rows + 1] - 1
                ends = firsts + self.count_given(self.ends) - 1
                rows = ends.clip(firsts, lasts) if self.window else lasts
            roster.carried = take_carried(whole.roster.carried, rows)
        starts, lengths = whole.starts[self.sources] + self.begins, self.ends - self.begins

        def format_steps(place: int, steps: Array) -> list[Any] | None:
            times = whole.times
            return None if times is None else times[starts[place] + steps].labels(days=True)

        panel = Signals(
            roster=roster,
            places=np.arange(count),
            values=whole.values[ranges(starts, starts + lengths)],
            offsets=offsets_of(lengths),
            names=whole.names,
            sample_rate=whole.sample_rate,
            are_windows=bool(self.window),
            format_steps=format_steps,
        )
        faults = whole.faults or {}
        return panel.refuse(np.isin(self.sources, list(faults)), lambda n: faults[self.sources[n]])

    def to_panels(self, first: int = 0) -> Iterator[Signals]:
        """Yields panels of bounded size. `first` counts the items that came before these."""
        sizes = (self.ends - self.begins).cumsum() * self.recordings.values.shape[1]
        edges = np.flatnonzero(np.diff(sizes // PIECE_CELLS)) + 1
        for start, stop in pairwise([0, *edges.tolist(), len(self)]) if len(self) else ():
            yield self.take(slice(start, stop)).to_panel(first + start)


def cut_windows(
    whole: Recordings,
    window: int | None,
    stride: int | None,
    *,
    labelled: bool,
    per_step: bool = False,
) -> Sequences:
    """Cuts recordings into windows, or without a `window` leaves them whole.

    With `labelled`, each window has a label, that of its last step. Without it, windows overlap by
    default, and the last one ends with its recording, so that no event goes unseen.
    With `per_step`, the windows are counted back from the last step, and the first are shorter.
    """
    if labelled:
        whole.check_labels(windowed=bool(window))
    if not window:
        return Sequences.from_recordings(whole)
    covering, lengths = not (labelled or per_step), whole.lengths
    stride = stride or (max(1, window // WINDOWS_A_STEP) if covering else window)
    first_ends = lengths.clip(max=max(1, int(window * SHORTEST_SHARE)) if per_step else window)
    counts = (lengths - first_ends + covering * (stride - 1)) // stride + 1
    if per_step:
        first_ends = lengths - stride * (counts - 1)
    sources = whole.places.repeat(counts)
    ends = first_ends[sources] + stride * ranges(np.zeros_like(counts), counts)
    ends = np.minimum(ends, lengths[sources])
    labels = whole.labels[sources]
    if per_step:  # a recording's only number is that of its last step
        labels = np.where(ends == lengths[sources], labels, np.array(None))
    if whole.step_labels is not None:
        last = whole.step_labels[whole.starts[sources] + ends - 1]
        labels = np.where(labels.astype(bool), labels, last)
    windows = Sequences(whole, sources, (ends - window).clip(min=0), ends, labels, window)
    return windows.take(labels.astype(bool)) if labelled else windows
