"""Cuts recordings into windows."""

from dataclasses import replace

import numpy as np

from ...core.arrays import Array
from ...core.errors import InputError
from ...core.panel import ranges
from ..options import WINDOWS_A_STEP, Reading
from .recordings import Recordings

DEFAULT_WINDOW = 1024
LONGEST_WHOLE = 4096  # longer recordings in a folder are cut into windows unasked
# For a number that changes at each step:
WINDOW_SHARE, FEWEST_STEPS = 0.25, 8  # of the usual recording; and the least
PLENTY_OF_WINDOWS = 5000
SHORTEST_SHARE = 0.25  # of a window, for one at the start of a recording


def training_windows(
    reading: Reading, lengths: Array, *, per_step: bool, in_folder: bool
) -> tuple[int | None, int | None]:
    """The window and the stride for recordings of these lengths; None keeps them whole."""
    window, usual = reading.window, float(np.median(lengths))
    if not window and per_step:
        # One long recording must still give windows that have little in common.
        steps = min(WINDOW_SHARE * usual, np.sqrt(lengths.sum()), DEFAULT_WINDOW)
        window = max(FEWEST_STEPS, round(steps))
    elif not window and in_folder and usual > LONGEST_WHOLE:
        window = DEFAULT_WINDOW
    if not window:
        return None, None
    stride = min(window // 4, int(lengths.sum()) // PLENTY_OF_WINDOWS) if per_step else window // 4
    return window, reading.stride or max(1, stride)


def cut(
    whole: Recordings,
    window: int | None,
    stride: int | None,
    *,
    labelled: bool,
    per_step: bool = False,
) -> tuple[Recordings, Array]:
    """The windows, or else the recordings, and the recording that each is from.

    With `labelled`, each window has a label, that of its last step. Without it, windows overlap by
    default, and the last one ends with its recording, so that no event goes unseen.
    With `per_step`, the windows are counted back from the last step, and the first are shorter.
    """
    if labelled:
        check_labels(whole, bool(window))
    if not window:
        return whole, np.arange(len(whole))
    covering = not (labelled or per_step)
    lengths = whole.stops - whole.starts
    stride = stride or (max(1, window // WINDOWS_A_STEP) if covering else window)
    first_ends = lengths.clip(max=max(1, int(window * SHORTEST_SHARE)) if per_step else window)
    counts = (lengths - first_ends + covering * (stride - 1)) // stride + 1
    if per_step:
        first_ends = lengths - stride * (counts - 1)
    sources = np.arange(len(whole)).repeat(counts)
    ends = first_ends[sources] + stride * ranges(np.zeros_like(counts), counts)
    ends = np.minimum(ends, lengths[sources])
    begins, labels = (ends - window).clip(min=0), whole.labels[sources]
    if per_step:  # a recording's only number is that of its last step
        labels = np.where(ends == lengths[sources], labels, np.array(None))
    if whole.step_labels is not None:
        last = whole.step_labels[whole.starts[sources] + ends - 1]
        labels = np.where(labels.astype(bool), labels, last)
    if labelled:
        sources, begins, ends, labels = (
            each[labels.astype(bool)] for each in (sources, begins, ends, labels)
        )
    given = (np.rint(each * whole.pace).astype(np.int64).tolist() for each in (begins, ends))
    spans = zip(whole.ids[sources], *given, strict=True)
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
    if whole.carried_rows is not None:
        firsts, lasts = whole.carried_rows[sources].T
        lasts = (firsts + np.rint(ends * whole.pace).astype(np.int64) - 1).clip(firsts, lasts)
        windows = replace(windows, carried_rows=np.column_stack([firsts, lasts]))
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
