"""Sequences with their sample rate and their own times."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from ....core.panel import Panel
from ....core.times import Times
from ..segments import Segment

PANEL_FIELDS = tuple(each.name for each in fields(Panel))


@dataclass(slots=True, kw_only=True)
class Signals(Panel):
    sample_rate: float | None = None  # a request's option wins over it
    are_windows: bool = False  # the reader has already cut its recordings
    stamps: Mapping[int, Sequence[Any] | Times] = field(default_factory=dict)  # by roster place

    @classmethod
    def of(cls, panel: Panel, **extras: Any) -> Self:
        return cls(**{name: getattr(panel, name) for name in PANEL_FIELDS}, **extras)

    def add_times(self, index: int, segments: list[Segment], rate: float | None) -> None:
        """Adds the timestamps of each segment's first and last step, or its edges in seconds."""
        starts, ends = ([each[key] for each in segments] for key in ("start", "end"))
        if (stamps := self.stamps.get(int(self.places[index]))) is not None:
            times = format_stamps(stamps, starts), format_stamps(stamps, [end - 1 for end in ends])
        elif rate:
            times = [start / rate for start in starts], [end / rate for end in ends]
        else:
            return
        for segment, start, end in zip(segments, *times, strict=True):
            segment.update(start_time=start, end_time=end)


def format_stamps(stamps: Sequence[Any] | Times, steps: list[int]) -> list[Any]:
    if isinstance(stamps, Times):
        return stamps[np.array(steps)].labels(days=True)
    by_place = getattr(stamps, "iloc", stamps)  # a pandas column goes by its index
    given = (by_place[step] for step in steps)
    return [each if type(each) in (str, int, float) else str(each) for each in given]
