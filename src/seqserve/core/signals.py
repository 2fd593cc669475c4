"""Sampled signals: their panel, filling their gaps, and changing their sample rate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any, Self, TypeVar

import numpy as np

from .arrays import Array, Floats
from .errors import InputError, TooLargeError, stop_if_abandoned
from .panel import Panel, offsets_of

MAX_ADDED_VALUES = 30_000_000  # by upsampling one request, or one piece of a file
MAX_RATIO = 5000  # between two rates
BLOCK_VALUES = 2**18  # in one transform
MARGIN_STEPS = 16  # of the coarser grid, by which blocks overlap so that no seam shows
PANEL_FIELDS = tuple(each.name for each in fields(Panel))

SomePanel = TypeVar("SomePanel", bound=Panel)


@dataclass(slots=True, kw_only=True)
class Signals(Panel):
    """The sequences that an encoder reads, with their sample rate and their own times."""

    sample_rate: float | None = None  # a request's option wins over it
    are_windows: bool = False  # the reader has already cut its recordings
    # Takes an item's place in the roster and some of its steps. Gives their timestamps, or None.
    format_steps: Callable[[int, Array], list[Any] | None] | None = None

    @classmethod
    def from_panel(cls, panel: Panel, **extras: Any) -> Self:
        return cls(**{name: getattr(panel, name) for name in PANEL_FIELDS}, **extras)


def fill_gaps(values: Floats, fallback: Sequence[float] | Floats) -> Floats:
    """Fills the gaps of [steps, channels] with straight lines, as a graph does.

    A channel with no value at all takes its `fallback`.
    """
    missing = np.isnan(values)
    values, steps = values.copy(), np.arange(len(values))
    for channel in np.flatnonzero(missing.any(0)):
        known = ~missing[:, channel]
        values[:, channel] = (
            np.interp(steps, steps[known], values[known, channel])
            if known.any()
            else fallback[int(channel)]
        )
    return values


def resample(values: Floats, steps: int) -> Floats:
    """Resamples to [steps, channels], without the frequencies that the new rate cannot hold.

    A long signal is resampled in blocks, since a transform takes many times the room of its input.
    """
    values = fill_gaps(values, np.full(values.shape[1], np.nan))
    if max(len(values), steps) * values.shape[1] <= BLOCK_VALUES:
        return resample_block(values, steps)
    (fewer, more), found = sorted((len(values), steps)), np.empty((steps, values.shape[1]))
    # Cut on the coarser grid, so that the two sides of a block differ by under a finer step.
    cuts = np.linspace(0, fewer, 1 + min(-(-more // BLOCK_VALUES), fewer)).round()
    width = max(1, BLOCK_VALUES // more)
    for begin, end in pairwise(cuts):
        shares = np.clip([begin - MARGIN_STEPS, begin, end, end + MARGIN_STEPS], 0, fewer) / fewer
        start, _, _, stop = np.rint(shares * len(values)).astype(int)
        low, first, last, high = np.rint(shares * steps).astype(int)
        for channel in range(0, values.shape[1], width):
            stop_if_abandoned()
            some = slice(channel, channel + width)
            block = resample_block(values[start:stop, some], high - low)
            found[first:last, some] = block[first - low : last - low]
    return found


def resample_block(values: Floats, steps: int) -> Floats:
    """Resamples by Fourier transform. The signal's mirror image follows it, so no end rings."""
    first = values[:1]
    with np.errstate(all="ignore"):  # absurd values are refused later
        spectrum = np.fft.rfft(np.concatenate([values, values[::-1]]) - first, axis=0)
        changed = np.fft.irfft(spectrum, 2 * steps, axis=0)[:steps]
        return np.asarray(changed * (steps / len(values)) + first)


def resample_panel(panel: SomePanel, given: float, wanted: float) -> SomePanel:
    """Resamples each series from the `given` rate to the `wanted` one."""
    change = f"from {given:g} Hz to the model's {wanted:g} Hz"
    if panel.values.size * (wanted / given - 1) > MAX_ADDED_VALUES:
        raise TooLargeError(
            f"Resampling {change} would add more than {MAX_ADDED_VALUES:,} values. "
            "Check `sample_rate`, or send less at once."
        )
    if max(wanted / given, given / wanted) > MAX_RATIO:
        raise InputError(
            f"Resampling {change} changes the rate more than {MAX_RATIO:,} times. "
            "Check `sample_rate`: it is in steps a second, not seconds a step."
        )
    offsets = offsets_of(np.rint(panel.lengths * (wanted / given)).astype(np.int64).clip(min=1))
    values = np.empty((offsets[-1], panel.values.shape[1]))
    for old, new in zip(pairwise(panel.offsets), pairwise(offsets.tolist()), strict=True):
        values[slice(*new)] = resample(panel.values[slice(*old)], new[1] - new[0])
    return replace(panel, values=values, offsets=offsets, times=None)
