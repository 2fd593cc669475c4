"""Items that are read window by window: one answer for each, and its runs of equal labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.arrays import Array, Floats, Tensors

Segment = dict[str, Any]  # as a reply has it


@dataclass(frozen=True, slots=True)
class Cuts:
    """The windows of a group's items, which are the rows of its runs. Each item has one or more."""

    offsets: Array  # [items + 1]: each item's first row
    ends: Array  # [rows]: the step after each window, counted as the caller gave the item
    windowed: Array  # bool [items]; the others are one row as a whole, and have no segments
    # For an item's index and the edges of its segments: their starts and ends in its own times.
    times: Callable[[int, list[int]], tuple[Sequence[Any], Sequence[Any]] | None]

    def rows_of(self, index: int) -> slice:
        return slice(*self.offsets[index : index + 2].tolist())

    def merged(self, outputs: Tensors) -> Tensors:
        """Each item's outputs: the mean over its windows, or for `distance` the worst stretch."""
        firsts, counts = self.offsets[:-1], np.diff(self.offsets)[:, None]
        merged = {
            name: np.add.reduceat(output, firsts, dtype=np.float64) / counts
            for name, output in outputs.items()
        }
        if "distance" in outputs:
            # Among many windows one is always odd, so it takes two in a row.
            distances = outputs["distance"]
            partners = np.arange(len(distances)) - 1
            partners[firsts] = firsts + (counts[:, 0] > 1)
            merged["distance"] = np.maximum.reduceat(
                np.minimum(distances, distances[partners]), firsts
            )
        return merged

    def segments(
        self, index: int, shares: Floats, labels: Sequence[str], min_confidence: float
    ) -> list[Segment] | None:
        """`shares` are [rows, labels]. Windows below `min_confidence` merge into a null label."""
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
        if times := self.times(index, edges):
            for segment, start, end in zip(segments, *times, strict=True):
                segment.update(start_time=start, end_time=end)
        return segments
