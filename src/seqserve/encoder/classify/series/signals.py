"""Sequences with their sample rate and their own times, and the windows that long ones become."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from ....core.arrays import Array
from ....core.errors import TooLargeError
from ....core.panel import Panel, offsets_of, ranges
from ....core.times import Times

MAX_WINDOWS = 200_000  # in one request, or one piece of a file
PANEL_FIELDS = tuple(each.name for each in fields(Panel))


@dataclass(slots=True, kw_only=True)
class Signals(Panel):
    """A request's options win over what a table's reading flags say here."""

    sample_rate: float | None = None
    window: bool | int | None = None  # as the option of that name
    stride: int | None = None
    stamps: Mapping[int, Sequence[Any] | Times] = field(default_factory=dict)  # by roster place

    @classmethod
    def of(cls, panel: Panel, **extras: Any) -> Self:
        return cls(**{name: getattr(panel, name) for name in PANEL_FIELDS}, **extras)

    def segment_times(
        self, index: int, edges: list[int], rate: float | None
    ) -> tuple[Sequence[Any], Sequence[Any]] | None:
        """The timestamps of each segment's first and last step; or else its edges in seconds."""
        stamps = self.stamps.get(int(self.places[index]))
        if stamps is not None:
            return spelled(stamps, edges[:-1]), spelled(stamps, [edge - 1 for edge in edges[1:]])
        if not rate:
            return None
        seconds = [edge / rate for edge in edges]
        return seconds[:-1], seconds[1:]


def spelled(stamps: Sequence[Any] | Times, steps: list[int]) -> list[Any]:
    if isinstance(stamps, Times):
        return stamps[np.array(steps)].labels(days=True)
    by_place = getattr(stamps, "iloc", stamps)  # a pandas column goes by its index
    given = (by_place[step] for step in steps)
    return [each if type(each) in (str, int, float) else str(each) for each in given]


@dataclass(frozen=True, slots=True)
class Spans:
    """What each row of a graph's run reads. An item has one row, or one for each window."""

    starts: Array  # [rows], within the item
    lengths: Array  # [rows]
    offsets: Array  # [items + 1]: each item's first row


def cut_windows(lengths: Array, sizes: Array, stride: int | None) -> Spans:
    """Windows of `sizes` [items] that cover every step: the last one ends with its item."""
    strides = sizes if stride is None else np.full_like(sizes, stride)
    counts = -(-(lengths - sizes) // strides) + 1
    if counts.sum() > MAX_WINDOWS + len(counts):
        raise TooLargeError(
            f"The sequences make {counts.sum():,} windows, and the limit is {MAX_WINDOWS:,}. "
            "Make `window` larger, or send less at once."
        )
    turns = ranges(np.zeros_like(counts), counts)
    starts = np.minimum(turns * strides.repeat(counts), (lengths - sizes).repeat(counts))
    return Spans(starts, sizes.repeat(counts), offsets_of(counts))
