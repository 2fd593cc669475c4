"""Calls the two passes in `kernels/anomalies`, whose arguments `entry.cpp` describes."""

import ctypes

import numpy as np

from ..core.arrays import Array, Floats
from ..core.errors import InputError
from ..core.panel import Panel
from ..runtime.kernels import native_functions

STEP_FIELDS, VERDICT_FIELDS = 10, 4  # the doubles in a `Step` and in a `Verdict`


def call(name: str, *arguments: int | float | Array) -> None:
    """Arrays are dense, and hold int64 or float64."""
    library = native_functions()
    if library is None or not hasattr(library, name):
        raise InputError(
            "Anomaly scores need the compiled kernels, which did not load. Install seqserve again "
            "on this machine; `seqserve info` shows whether they load."
        )
    getattr(library, name)(*map(c_argument, arguments))


def c_argument(given: int | float | Array) -> object:
    if isinstance(given, np.ndarray):
        assert given.flags.c_contiguous
        assert given.itemsize == 8
        return ctypes.c_void_p(given.ctypes.data)
    return ctypes.c_double(given) if isinstance(given, float) else ctypes.c_int64(given)


def track(
    histories: Panel, seasons: tuple[int, int], share: float, season_steps: Array, first_kept: Array
) -> Floats:
    """[kept rows, channels, fields]. Replaces the rare spikes in `histories` with usual values.

    `seasons` are the model's own and the calendar's, or 0.
    """
    values, offsets = histories.values, histories.offsets
    count, channels = len(first_kept), values.shape[1]
    steps = np.empty((len(values) - int(first_kept.sum()), channels, STEP_FIELDS))
    arrays = offsets, season_steps, first_kept, values, steps
    call("seqserve_track", count, channels, *seasons, share, *arrays)
    return steps


def judge(
    steps: Floats, forecasts: Floats, edge: float, starts: Array, lengths: Array, unscored: Array
) -> Floats:
    """[fields, scored rows, channels]: the expected value, the band's reach, chance and novelty."""
    verdicts = np.empty((int((lengths - unscored).sum()), steps.shape[1], VERDICT_FIELDS))
    blocks, horizon, channels = forecasts.shape
    arrays = starts, lengths, unscored, steps, forecasts, verdicts
    call("seqserve_judge", blocks, channels, horizon, edge, *arrays)
    return verdicts.transpose(2, 0, 1)
