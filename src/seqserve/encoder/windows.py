"""Long recordings and texts, read in windows: one answer for each, and its runs of equal labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, StrictBool

from ..core.arrays import Array, Floats, Tensors
from ..core.errors import TooLargeError
from ..core.panel import offsets_of, ranges
from ..core.record import option
from ..io.options import Reading
from ..task import Count, Options

MAX_WINDOWS = 200_000  # in one request, or one piece of a file

Segment = dict[str, Any]  # as a reply has it


class WindowOptions(Options):
    """How an item becomes the rows that the model reads."""

    sample_rate: PositiveFloat | None = option(
        "Steps a second in the sequences. They are resampled to the model's rate.", "HZ"
    )
    window: StrictBool | Count | None = Field(
        None,
        description="Reads every item in windows of this many steps or tokens, or if true of the "
        "model's own length. By default only long items are, and if false none is.",
    )
    stride: Annotated[Count, Field(le=10**9)] | None = Field(
        None, description="Steps or tokens from one window to the next. By default they overlap."
    )

    @property
    def in_windows(self) -> bool:
        """Whether the caller asked for windows, by name or by an option that needs them."""
        return bool(self.stride if self.window is None else self.window)

    @property
    def needs_places(self) -> bool:
        """Whether the head must know where each token of every item lies in the caller's text."""
        return False

    @property
    def prompt_name(self) -> str | None:
        """Which of a text model's prompts goes before each text. None is its default."""
        return None

    def share_flags(self, reading: Reading) -> tuple[Self, Reading]:
        window = reading.window or reading.segments or self.window
        options = self.model_copy(update={"window": window, "stride": reading.stride})
        if self.window is None:
            return options, reading
        return options, reading.model_copy(update={"segments": True})


@dataclass(frozen=True, slots=True)
class Spans:
    """The steps or tokens that each row of a graph's run reads. An item has a row a window."""

    starts: Array  # [rows], within the item
    lengths: Array  # [rows]
    offsets: Array  # [items + 1]: each item's first row
    lags: Array  # [items]: the rows from a window to the first that does not overlap it

    @property
    def owners(self) -> Array:
        """[rows]: the item of each."""
        return np.arange(len(self.offsets) - 1).repeat(np.diff(self.offsets))

    def borders(self) -> Array:
        """[rows]: where each window hands over to the next, in the middle of their overlap."""
        ends = self.starts + self.lengths
        borders = (ends + np.roll(self.starts, -1)) // 2
        lasts = self.offsets[1:] - 1
        borders[lasts] = ends[lasts]
        return np.asarray(borders)


def cut_windows(lengths: Array, sizes: Array, strides: Array) -> Spans:
    """Cuts windows of `sizes`, one every `strides`; all are [items]. The last ends its item."""
    counts = -(-(lengths - sizes) // strides) + 1
    if counts.sum() > MAX_WINDOWS + len(counts):
        raise TooLargeError(
            f"The items make {counts.sum():,} windows, and the limit is {MAX_WINDOWS:,}. "
            "Make `window` or `stride` larger, or send less at once."
        )
    turns = ranges(np.zeros_like(counts), counts)
    starts = np.minimum(turns * strides.repeat(counts), (lengths - sizes).repeat(counts))
    return Spans(starts, sizes.repeat(counts), offsets_of(counts), -(-sizes // strides))


@dataclass(frozen=True, slots=True)
class Cuts:
    """The windows of a group's items, which are the rows of its runs. Each item has one or more."""

    spans: Spans
    ends: Array  # [rows]: the end of the part that each window labels, in the caller's own units
    windowed: Array  # bool [items]; the others are one row as a whole, and have no segments
    unit: str  # what `ends` counts: "step" or "character"
    # Adds keys, such as times, to the segments of the item at an index.
    annotate: Callable[[int, list[Segment]], None]
    tabulated: bool  # a table of answers has a row for each segment, and not one for each item

    @property
    def offsets(self) -> Array:
        """[items + 1]: each item's first row."""
        return self.spans.offsets

    def rows_of(self, index: int) -> slice:
        return slice(*self.offsets[index : index + 2].tolist())

    def reduce(self, how: np.ufunc, output: Array) -> Floats:
        """Reduces the windows of each item: [rows, ...] -> [items, ...]."""
        return np.asarray(how.reduceat(output, self.offsets[:-1], dtype=np.float64))

    def merge(self, outputs: Tensors) -> Tensors:
        """Each item's outputs: the mean over its windows, or for `distance` the worst stretch."""
        counts = np.diff(self.offsets)[:, None]
        merged = {name: self.reduce(np.add, output) / counts for name, output in outputs.items()}
        if "distance" in outputs:
            # Among many windows one is always odd, so it takes two that lie end to end.
            distances, owners = outputs["distance"], self.spans.owners
            firsts, lasts = self.offsets[owners], self.offsets[owners + 1] - 1
            lags = np.minimum(self.spans.lags[owners], lasts - firsts)
            rows = np.minimum(np.arange(len(distances)), lasts - lags)
            lasting = np.minimum(distances[rows], distances[rows + lags])
            merged["distance"] = self.reduce(np.maximum, lasting)
        return merged

    def find_segments(
        self, index: int, shares: Floats, labels: Sequence[str], min_confidence: float
    ) -> list[Segment] | None:
        """Finds the runs of an item's windows that have one label. `shares` are [rows, labels].

        Windows below `min_confidence` merge into a null label.
        """
        if not self.windowed[index]:
            return None
        rows = self.rows_of(index)
        confidence = shares[rows].max(1)
        classes = np.where(confidence < min_confidence, -1, shares[rows].argmax(1))
        firsts = np.flatnonzero(np.diff(classes, prepend=-2))
        counts = np.diff(firsts, append=len(classes))
        means = np.add.reduceat(confidence, firsts) / counts
        edges = [0, *self.ends[rows][firsts + counts - 1].tolist()]
        names = [None if each < 0 else labels[each] for each in classes[firsts].tolist()]
        segments: list[Segment] = [
            {"start": start, "end": end, "label": name, "confidence": mean}
            for start, end, name, mean in zip(edges, edges[1:], names, means.tolist(), strict=False)
        ]
        self.annotate(index, segments)
        return segments
