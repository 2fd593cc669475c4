"""Cuts series into blocks of steps, each of which one run of the model serves.

The cuts count from a series' first step. So a step lies in the same block, and gets the same
score, however many steps follow it and however few are asked for.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from ..core.arrays import Array
from ..core.panel import ranges

MAX_HORIZON = 64
FIRST_FORECAST = 12  # steps that the model's first run reads
SEASON_GROWTH = 1.4  # the season is chosen again once the history is this many times as long


@lru_cache(maxsize=64)
def schedule(horizon: int, steps: int) -> tuple[Array, Array, Array]:
    """Where blocks start, up to one past `steps`; their origins; and when each season is chosen.

    A run starts a little before its block, so that its errors there can correct and weigh it.
    """
    lead = horizon // 4
    length = horizon - lead
    short = [0, FIRST_FORECAST]  # early blocks grow with the history
    while short[-1] // 2 < length:
        short.append(short[-1] + short[-1] // 2)
    edges = np.concatenate([short, np.arange(short[-1] + length, steps + length + 1, length)])
    chosen, block = np.zeros_like(edges), 1
    while block < len(edges):
        chosen[block:] = edges[block]
        block = int(edges.searchsorted(SEASON_GROWTH * edges[block]))
    return edges, edges - np.minimum(lead, edges // 4), chosen


@dataclass(frozen=True, slots=True)
class Blocks:
    """Each array is [blocks], by series and then by time. Steps count from the series' first."""

    series: Array
    origins: Array  # the first step of its run's horizon
    starts: Array  # this and the next: the steps [start, stop) that it scores
    stops: Array
    season_steps: Array  # its season is chosen from the steps before this one

    @classmethod
    def covering(cls, starts: Array, stops: Array, horizon: int) -> Self:
        """The blocks of each series' steps [start, stop)."""
        edges, origins, chosen = schedule(horizon, 1 << int(stops.max()).bit_length())
        firsts, ends = edges.searchsorted(starts, "right") - 1, edges.searchsorted(stops)
        series, block = np.arange(len(starts)).repeat(ends - firsts), ranges(firsts, ends)
        return cls(
            series,
            origins[block],
            np.maximum(edges[block], starts[series]),
            np.minimum(edges[block + 1], stops[series]),
            chosen[block],
        )

    def stretches(self) -> tuple[Array, Array, Array]:
        """Blocks in a row that share a series and a season: the first and the last block of each
        such stretch, and each block's stretch."""
        opens = np.ones(len(self.series) + 1, bool)
        opens[1:-1] = (np.diff(self.series) != 0) | (np.diff(self.season_steps) != 0)
        edges = np.flatnonzero(opens)
        return edges[:-1], edges[1:] - 1, opens[:-1].cumsum() - 1
