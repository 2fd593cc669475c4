"""Long recordings and texts, read in windows: one answer for each, and its runs of equal labels."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, StrictBool

from ..core.arrays import Array, Floats, Tensors
from ..core.errors import TooLargeError
from ..core.panel import offsets_of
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
    def wanted_window(self) -> bool | int | None:
        """`window`, or true where another option needs windows."""
        return self.window or self.in_windows or self.window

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


class Cuts:
    """The windows of a group's items, which are the rows of its runs. Each item has one or more.

    `lengths`, `sizes` and `strides` are [items], in the model's steps or tokens. An item's last
    window ends with it. One that is not `windowed` is a single row, and has no segments.

    `locate` takes an item's index and the edges of its segments. It gives the segments' `start`,
    `end` and any other fields as columns, in the caller's own `unit`: "step" or "character".
    If `tabulated`, a table of answers has a row for each segment, and not one for each item.
    """

    def __init__(
        self,
        lengths: Array,
        sizes: Array,
        strides: Array,
        *,
        windowed: Array,
        locate: Callable[[int, Array], dict[str, list[Any]]],
        unit: str,
        tabulated: bool,
    ) -> None:
        self.windowed, self.locate, self.unit, self.tabulated = windowed, locate, unit, tabulated
        counts = -(-(lengths - sizes) // strides) + 1
        if counts.sum() > MAX_WINDOWS + len(counts):
            raise TooLargeError(
                f"The items make {counts.sum():,} windows, and the limit is {MAX_WINDOWS:,}. "
                "Make `window` or `stride` larger, or send less at once."
            )
        self.offsets = offsets_of(counts)  # each item's first row
        self.lags = -(-sizes // strides)  # rows from a window to the first that it does not overlap
        # The rest are [rows]: each one's item, and its range within that.
        self.owners = owners = np.arange(len(counts)).repeat(counts)
        turns = np.arange(len(owners)) - self.offsets[owners]
        self.starts = np.minimum(turns * strides[owners], (lengths - sizes)[owners])
        self.sizes = sizes[owners]
        # A window hands over to the next in the middle of their overlap.
        self.borders = (self.starts + self.sizes + np.roll(self.starts, -1)) // 2
        self.borders[self.offsets[1:] - 1] = lengths

    def rows_of(self, index: int) -> slice:
        return slice(*self.offsets[index : index + 2].tolist())

    def reduce(self, how: np.ufunc, output: Array) -> Floats:
        """Reduces the windows of each item: [rows, ...] -> [items, ...]."""
        return np.asarray(how.reduceat(output, self.offsets[:-1], dtype=np.float64))

    def merge(self, outputs: Tensors) -> Tensors:
        """Averages the outputs of each item's windows. For `distance`, takes the worst stretch."""
        counts = np.diff(self.offsets)[:, None]
        merged = {name: self.reduce(np.add, output) / counts for name, output in outputs.items()}
        if "distance" in outputs:
            # Among many windows one is always odd, so it takes two that lie end to end.
            distances, owners = outputs["distance"], self.owners
            firsts, lasts = self.offsets[owners], self.offsets[owners + 1] - 1
            lags = np.minimum(self.lags[owners], lasts - firsts)
            rows = np.minimum(np.arange(len(distances)), lasts - lags)
            lasting = np.minimum(distances[rows], distances[rows + lags])
            merged["distance"] = self.reduce(np.maximum, lasting)
        return merged

    def find_segments(
        self, index: int, shares: Floats, labels: Sequence[str], min_confidence: float
    ) -> list[Segment]:
        """Finds the runs of an item's windows that have one label. `shares` are [windows, labels].

        Windows below `min_confidence` merge into a null label.
        """
        if not self.windowed[index]:
            return []
        confidence = shares.max(1)
        classes = np.where(confidence < min_confidence, -1, shares.argmax(1))
        firsts = np.flatnonzero(np.diff(classes, prepend=-2))
        counts = np.diff(firsts, append=len(classes))
        ends = self.borders[self.rows_of(index)][firsts + counts - 1]
        places = self.locate(index, np.append(0, ends))
        columns = {
            "start": places.pop("start"),
            "end": places.pop("end"),
            "label": [None if each < 0 else labels[each] for each in classes[firsts].tolist()],
            "confidence": (np.add.reduceat(confidence, firsts) / counts).tolist(),
            **places,
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
