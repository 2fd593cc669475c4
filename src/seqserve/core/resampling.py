"""Fills a signal's gaps, and changes its sample rate."""

from collections.abc import Sequence

import numpy as np

from .arrays import Array, Floats
from .errors import TooLargeError
from .panel import offsets_of

MAX_ADDED_VALUES = 30_000_000  # by upsampling one request, or one piece of a file


def fill_gaps(values: Floats, fallback: Sequence[float] | Floats) -> Floats:
    """[steps, channels] with straight lines over the gaps, as a graph fills them.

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
    """[any, channels] -> [steps, channels], without the frequencies that the new rate cannot hold.

    The signal is followed by its mirror image, so that its ends meet and do not ring.
    """
    values = fill_gaps(values, np.full(values.shape[1], np.nan))
    first = values[:1]
    with np.errstate(all="ignore"):  # absurd values are refused later
        spectrum = np.fft.rfft(np.concatenate([values, values[::-1]]) - first, axis=0)
        changed = np.fft.irfft(spectrum, 2 * steps, axis=0)[:steps]
        return np.asarray(changed * (steps / len(values)) + first)


def resample_ranges(
    values: Floats, starts: Array, stops: Array, given: float, wanted: float
) -> tuple[Floats, Array]:
    """Each range of rows from the `given` rate to the `wanted` one: the values, and offsets."""
    lengths = stops - starts
    if int(lengths.sum()) * values.shape[1] * (wanted / given - 1) > MAX_ADDED_VALUES:
        raise TooLargeError(
            f"Resampling from {given:g} Hz to the model's {wanted:g} Hz would add more than "
            f"{MAX_ADDED_VALUES:,} values. Check `sample_rate`, or send less at once."
        )
    counts = np.rint(lengths * (wanted / given)).astype(np.int64).clip(min=1)
    ranges = zip(starts.tolist(), stops.tolist(), counts.tolist(), strict=True)
    parts = [resample(values[start:stop], count) for start, stop, count in ranges]
    return np.concatenate([values[:0], *parts]), offsets_of(counts)
