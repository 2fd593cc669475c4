"""Sampled signals: their columns, filling their gaps, and changing their sample rate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np

from .arrays import Array, Floats
from .errors import InputError, TooLargeError, stop_if_abandoned
from .items import Items
from .panel import offsets_of

MAX_ADDED_VALUES = 30_000_000  # by upsampling one request, or one piece of a file
MAX_RATIO = 5000  # between two rates
BLOCK_VALUES = 2**18  # in one transform
MARGIN_STEPS = 16  # of the coarser grid, by which blocks overlap so that no seam shows


@dataclass(slots=True, kw_only=True, eq=False)
class Signals(Items):
    """The sequences that an encoder reads. Each is the rows [start, stop) of `values`.

    So windows share their steps, and taking some of the items copies none.
    """

    noun: ClassVar[str] = "Series"

    values: Floats  # [rows, channels]; NaN is missing
    starts: Array  # int64 [items]
    stops: Array
    sample_rate: float | None = None  # a request's option wins over it
    window: int | None = None  # its steps, where the items are windows that a reader has cut
    stamps: Mapping[int, Any] = field(default_factory=dict)  # a request's timestamps, by place

    @property
    def lengths(self) -> Array:
        return self.stops - self.starts

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(self.lengths.tolist()), self.values.shape[1]

    @property
    def pace(self) -> float:
        """The source's steps in one of these. It is 1 unless a reader has resampled them."""
        return 1

    def take(self, indices: Array | slice) -> Self:
        starts, stops = self.starts[indices], self.stops[indices]
        return replace(self, places=self.places[indices], starts=starts, stops=stops)

    def split_values(self) -> list[Floats]:
        """Lists each item's [steps, channels], as a view of `values`."""
        spans = zip(self.starts.tolist(), self.stops.tolist(), strict=True)
        return [self.values[start:stop] for start, stop in spans]

    def count_bytes(self) -> int:
        return self.values.nbytes

    def to_json(self, index: int) -> object:
        return {"values": self.values[self.starts[index] : self.stops[index]]}

    def format_times(self, index: int, steps: Array) -> list[Any] | None:
        """Gives the timestamps of these steps of an item, fit for JSON, or None if it has none."""
        if (stamps := self.stamps.get(int(self.places[index]))) is None:
            return None
        by_step = getattr(stamps, "iloc", stamps)  # a pandas column goes by its index
        given = (by_step[step] for step in steps.tolist())
        return [each if type(each) in (str, int, float) else str(each) for each in given]

    def resample(self, given: float, wanted: float) -> Self:
        """Resamples each item from the `given` rate to the `wanted` one."""
        change = f"from {given:g} Hz to the model's {wanted:g} Hz"
        steps, channels = self.shape
        if steps * channels * (wanted / given - 1) > MAX_ADDED_VALUES:
            raise TooLargeError(
                f"Resampling {change} would add more than {MAX_ADDED_VALUES:,} values. "
                "Check `sample_rate`, or send less at once."
            )
        if max(wanted / given, given / wanted) > MAX_RATIO:
            raise InputError(
                f"Resampling {change} changes the rate more than {MAX_RATIO:,} times. "
                "Check `sample_rate`: it is in steps a second, not seconds a step."
            )
        offsets = offsets_of(np.rint(self.lengths * (wanted / given)).astype(np.int64).clip(min=1))
        values, starts, stops = np.empty((offsets[-1], channels)), offsets[:-1], offsets[1:]
        for old, start, stop in zip(self.split_values(), starts, stops, strict=True):
            values[start:stop] = resample(old, int(stop - start))
        return replace(self, values=values, starts=starts, stops=stops, sample_rate=wanted)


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
