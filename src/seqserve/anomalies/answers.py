"""Anomaly scores as arrays, as JSON and as the columns of a table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, Field

from ..core.arrays import Array, Floats
from ..core.panel import Panel, ranges
from ..io.answers import Answer, AnswerGroup
from ..task import AnswerSchema
from .events import Events
from .scoring import ScoredSteps

Line = list[float | None] | list[list[float | None]] | dict[str, list[float | None]]


class Event(BaseModel):
    start: int = Field(description="Its first step, counted from the item's first.")
    end: int = Field(description="The step after its last.")
    score: float = Field(description="Its highest.")
    channel: str | int | None = Field(None, description="Of several, the one that caused it.")
    start_time: str | float | None = None
    end_time: str | float | None = Field(None, description="The time of its last step.")


class Anomalies(AnswerSchema):
    scores: list[float | None] = Field(description="Null where there is too little history.")
    flags: list[bool]
    expected: Line = Field(description="In the form that the values had.")
    low: Line = Field(description="With `high`, the band that holds `level` of normal steps.")
    high: Line
    first: int = Field(description="The step at which these lists begin: 0 without `last`.")
    timestamps: list[str] | list[float] | None = None
    events: list[Event]


@dataclass(slots=True)
class Findings(AnswerGroup):
    """The scored steps of a panel's series, without those that had no row."""

    panel: Panel
    steps: ScoredSteps
    offsets: Array  # [series + 1]: where each one's steps start
    firsts: Array  # [series]: its steps before those
    flags: Array
    events: Events

    @classmethod
    def of(cls, panel: Panel, steps: ScoredSteps, level: float) -> Self:
        if panel.given is not None:
            kept = panel.given[steps.rows]
            arrays = steps.rows, steps.scores, steps.causes, steps.expected, steps.reach
            steps = ScoredSteps(*(each[kept] for each in arrays))
        offsets, flags = steps.rows.searchsorted(panel.offsets), steps.scores > level
        starts, first_rows = panel.starts, steps.rows[offsets[:-1]]
        if panel.given is not None:
            starts, first_rows = np.flatnonzero(panel.given).searchsorted([starts, first_rows])
        events = Events.among(steps.scores, flags, offsets)
        return cls(panel, steps, offsets, first_rows - starts, flags, events)

    @property
    def places(self) -> Array:
        return self.panel.places

    def lines(self, steps: slice) -> dict[str, Floats]:
        expected, reach = self.steps.expected[steps], self.steps.reach[steps]
        return {"expected": expected, "low": expected - reach, "high": expected + reach}

    def time_labels(self, edges: Array) -> list[Any] | None:
        """For the series whose steps lie between these offsets."""
        times, frequency = self.panel.times, self.panel.frequency
        if times is None:
            return None
        days = frequency is not None and frequency.days >= 1
        rows = self.steps.rows[edges[0] : edges[-1]]
        return times[rows].labels(days=days, local=True, starts=edges[:-1] - edges[0])

    def records(self, part: slice) -> list[Answer]:
        start, stop, _ = part.indices(len(self.panel))
        steps = slice(self.offsets[start], self.offsets[stop])
        lists = {"scores": listed(self.steps.scores[steps]), "flags": self.flags[steps].tolist()}
        cutters = {name: each.__getitem__ for name, each in lists.items()}
        cutters |= {name: in_form(line, self.panel) for name, line in self.lines(steps).items()}
        if labels := self.time_labels(self.offsets[start : stop + 1]):
            cutters["timestamps"] = labels.__getitem__
        edges = (self.offsets[start : stop + 1] - steps.start).tolist()
        parts = list(map(slice, edges[:-1], edges[1:]))
        fields = {name: map(cut, parts) for name, cut in cutters.items()}
        records: list[Answer] = [
            dict(zip(fields, values, strict=True), first=first, events=[])
            for first, *values in zip(self.firsts[part].tolist(), *fields.values(), strict=True)
        ]
        self.add_events(records, start, steps)
        return records

    def add_events(self, records: list[Answer], first_series: int, steps: slice) -> None:
        events, panel = self.events, self.panel
        part = slice(*events.starts.searchsorted([steps.start, steps.stop]))
        series = self.offsets.searchsorted(events.starts[part], "right") - 1
        peaks, base = events.peaks[part], self.offsets[series]
        columns = (
            *(series - first_series, events.starts[part] - base, events.ends[part] - base),
            *(self.steps.scores[peaks], self.steps.causes[peaks]),
        )
        for index, start, end, score, cause in zip(*(c.tolist() for c in columns), strict=True):
            record = records[index]
            event = {"start": record["first"] + start, "end": record["first"] + end, "score": score}
            if panel.values.shape[1] > 1:
                event["channel"] = panel.names[cause] if panel.form == "named" else cause  # type: ignore[index]
            if times := record.get("timestamps"):
                event |= {"start_time": times[start], "end_time": times[end - 1]}
            record["events"].append(event)

    def columns(self, *, spelled: bool) -> tuple[Array, dict[str, Any]]:
        """One row for each step and channel. Where there are no times, `time` counts steps.

        A step's rows share its score, and `cause` marks the channel that caused a flag.
        """
        import pyarrow as pa

        from ..io.table import as_arrow, texts_at, with_nulls
        from ..io.writing import time_column

        panel, steps, counts = self.panel, self.steps, np.diff(self.offsets)
        channels, everything = panel.values.shape[1], slice(None)
        step, channel = np.divmod(np.arange(steps.expected.size), channels)
        if panel.times is None:
            times = as_arrow(ranges(self.firsts, self.firsts + counts) + 1)
        else:
            labels = self.time_labels(self.offsets) if spelled else None
            times = time_column(panel.times[steps.rows], labels)
        names = panel.names or [str(number) for number in range(1, channels + 1)]
        numbers = {"value": panel.values[steps.rows], **self.lines(everything)}
        numbers["score"] = steps.scores[step]
        return channels * counts, {
            "channel": texts_at(names, channel),
            "time": (times.cast(pa.large_string()) if spelled else times).take(as_arrow(step)),
            **{name: with_nulls(each.ravel()) for name, each in numbers.items()},
            "flag": self.flags[step],
            "cause": self.flags[step] & (steps.causes[step] == channel),
        }


def listed(numbers: Floats) -> list[Any]:
    """With None for NaN."""
    missing = np.isnan(numbers)
    return list((np.where(missing, None, numbers) if missing.any() else numbers).tolist())  # type: ignore[call-overload]


def in_form(line: Floats, panel: Panel) -> Callable[[slice], Any]:
    """From [steps, channels], a function that gives a range of steps in the request's form."""
    if panel.form != "named":
        return listed(line[:, 0] if panel.form == "flat" else line).__getitem__
    channels = dict(zip(panel.names or (), listed(line.T), strict=True))
    return lambda steps: {name: each[steps] for name, each in channels.items()}
