"""Hides spans of a sequence of numbers, one at a time, to explain its label."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ....core.arrays import Array, Tensors
from ....core.resampling import fill_gaps
from ..explain import Occlusion

EXPLAINED_SPANS = 32


def bridge(values: Array, start: int, end: int, usual: Sequence[float]) -> Array:
    """[end - start, channels]: a straight line between the levels on the two sides of a span."""
    reach = (end - start) // 4 + 1
    sides = [values[max(0, start - reach) : start], values[end : end + reach]]
    anchors = [side.mean(0) for side in sides if len(side)] or [np.array(usual)]
    return np.linspace(anchors[0], anchors[-1], end - start + 2)[1:-1]


def occlude(given: Array, usual: Sequence[float]) -> Occlusion:
    """Each span is hidden in two ways: by a line, and by its mirror image in that line.

    The line alone would miss an event that the model assumes to be there when it sees nothing.
    `usual` is each channel's mean in training.
    """
    values = fill_gaps(given, usual)
    steps = len(values)
    edges = np.linspace(0, steps, min(steps, EXPLAINED_SPANS) + 1).round().astype(int).tolist()
    spans = list(pairwise(edges))

    def hide(place: int, way: int) -> Tensors:
        start, end = spans[place]
        margin = (end - start) // 2  # so that an event on the border goes entirely
        start, end = max(0, start - margin), min(steps, end + margin)
        hidden, line = values.copy(), bridge(values, start, end, usual)
        hidden[start:end] = line + way * (line - values[start:end])
        # The whole item is the reference for scaling, so that only the span changes.
        lengths = np.array([steps], np.int32)
        return {"values": hidden[None], "lengths": lengths, "reference": values[None]}

    return Occlusion(spans, hide, ways=2)
