"""Joins flagged steps into events."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..core.arrays import Array, Floats

BRIDGED_STEPS = 5  # unflagged steps in a row that an event may hold


@dataclass(frozen=True, slots=True)
class Events:
    """Each array is [events], and holds indices of steps."""

    starts: Array
    ends: Array  # exclusive
    peaks: Array  # the first step with its highest score

    @classmethod
    def among(cls, scores: Floats, flags: Array, offsets: Array) -> Self:
        """`offsets` say where each series' steps start."""
        flagged = np.flatnonzero(flags)
        if not len(flagged):
            return cls(flagged, flagged, flagged)
        series = offsets.searchsorted(flagged, "right")
        opens = np.ones(len(flagged), bool)
        opens[1:] = (np.diff(flagged) > BRIDGED_STEPS + 1) | (np.diff(series) > 0)
        highest_first = np.lexsort((-scores[flagged], opens.cumsum()))
        return cls(flagged[opens], flagged[np.roll(opens, -1)] + 1, flagged[highest_first[opens]])
