"""Cuts recordings into windows."""

from dataclasses import replace

import numpy as np

from ...data.arrays import Array
from ...data.errors import InputError
from ...data.panel import ranges
from .recordings import Recordings


def cut(
    whole: Recordings, window: int | None, stride: int | None, *, labelled: bool
) -> tuple[Recordings, Array]:
    """The windows, or else the recordings, and the recording that each is from.

    Where labels change, a window takes that of its last step. With `labelled`, all have a label.
    """
    if labelled:
        check_labels(whole, bool(window))
    if not window:
        return whole, np.arange(len(whole))
    lengths, stride = whole.stops - whole.starts, stride or window
    sizes = lengths.clip(max=window)
    counts = (lengths - sizes) // stride + 1
    sources = np.arange(len(whole)).repeat(counts)
    begins = stride * ranges(np.zeros_like(counts), counts)
    ends = begins + sizes[sources]
    labels = whole.labels[sources]
    if whole.step_labels is not None:
        last = whole.step_labels[whole.starts[sources] + ends - 1]
        labels = np.where(labels.astype(bool), labels, last)
    if labelled:
        sources, begins, ends, labels = (
            each[labels.astype(bool)] for each in (sources, begins, ends, labels)
        )
    spans = zip(whole.ids[sources], begins.tolist(), ends.tolist(), strict=True)
    ids = [f"{begin}-{end}" if id is None else f"{id}:{begin}-{end}" for id, begin, end in spans]
    faulty = np.flatnonzero(np.isin(sources, list(whole.faults))).tolist()
    windows = replace(
        whole,
        starts=whole.starts[sources] + begins,
        stops=whole.starts[sources] + ends,
        ids=np.array(ids, object),
        labels=labels,
        step_labels=None,
        faults={index: whole.faults[sources[index]] for index in faulty},
    )
    return windows, sources


def check_labels(whole: Recordings, windowed: bool) -> None:
    whole.raise_first()
    for index in np.flatnonzero(~whole.labels.astype(bool)).tolist():
        steps = slice(whole.starts[index], whole.stops[index])
        if whole.step_labels is None or not whole.step_labels[steps].astype(bool).any():
            raise InputError(
                f"{whole.name(index)} has no label. Give every sequence one, or remove it."
            )
        if not windowed:
            raise InputError(
                f"{whole.name(index)} has several labels. Name the column that tells the sequences "
                "apart with --id, or label windows by their last step with --window STEPS."
            )
