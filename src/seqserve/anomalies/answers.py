"""Anomaly scores and events as arrays, as JSON and as the columns of a table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field

from ..core.arrays import Array, Floats
from ..core.panel import Panel, offsets_of, ranges
from ..core.times import Times
from ..io.answers import Answer, AnswerGroup
from ..task import AnswerSchema
from .state import MAX_ROWS, as_times

Line = list[float | None] | list[list[float | None]] | dict[str, list[float | None]]


KINDS = ("spike", "shape", "shift", "flat", "missing")


EVENT = np.dtype(
    [
        *(("series", float), ("open", float)),
        *(("start", float), ("start_time", float, 2), ("end", float), ("end_time", float, 2)),
        *((name, float) for name in ("score", "channel", "kind", "value", "expected")),
    ]
)


NO_TIME = -1e300  # of a step that came without one


@dataclass(frozen=True, slots=True)
class Detections:
    """What the detector found. The first four have a row for each of the panel's."""

    scores: Floats  # NaN for a missing value, and where there is too little history
    causes: Array  # the most surprising channel
    expected: Floats  # [rows, channels]
    reach: Floats  # [rows, channels]: from there to either edge of the band
    events: Array  # of `EVENT`, by series and then by start
    earlier: Array  # [series]: the rows that its state had read
    states: list[str] | None


class Event(BaseModel):
    start: int = Field(description="Its first step, counted from the series' first.")
    end: int = Field(description="The step after its last.")
    score: float = Field(description="Its highest.")
    kind: Literal["spike", "shift", "shape", "flat", "missing"]
    value: float | None = Field(description="At its highest score. Null where that is missing.")
    expected: float | None
    size: float | None = Field(description="`value` minus `expected`.")
    open: bool = Field(description="Whether later steps may still be part of it.")
    channel: str | int | None = Field(None, description="Of several, the one that caused it.")
    start_time: str | float | None = None
    end_time: str | float | None = Field(None, description="The time of its last step.")


class Anomalies(AnswerSchema):
    scores: list[float | None] = Field(description="Null where there is too little history.")
    flags: list[bool]
    expected: Line = Field(description="In the form that the values had.")
    low: Line = Field(description="With `high`, the band that holds `level` of normal steps.")
    high: Line
    first: int = Field(description="The step at which these lists begin.")
    timestamps: list[str] | list[float] | None = None
    events: list[Event]
    state: str | None = Field(None, description="Send it back with the series' next steps.")


@dataclass(slots=True)
class Findings(AnswerGroup):
    """The steps that were asked for, series by series, without those that had no row."""

    panel: Panel
    rows: Array  # [steps] of the panel
    offsets: Array  # [series + 1]: where each one's steps start
    firsts: Array  # [series]: its steps before those
    scores: Floats  # [steps], as are the next two
    flags: Array
    causes: Array
    expected: Floats  # [steps, channels], as is the next
    reach: Floats
    events: Array  # of `detector.EVENT`
    states: list[str] | None

    @classmethod
    def of(cls, panel: Panel, found: Detections, level: float, last: int | None) -> Self:
        given = np.arange(len(panel.values)) if panel.given is None else np.flatnonzero(panel.given)
        edges = given.searchsorted(panel.offsets)
        counts = np.diff(edges).clip(max=min(last or MAX_ROWS, MAX_ROWS))
        rows = given[ranges(edges[1:] - counts, edges[1:])]
        firsts, events = found.earlier + np.diff(edges) - counts, found.events
        for name, most in {"kind": len(KINDS), "channel": panel.values.shape[1]}.items():
            events[name] = events[name].clip(0, most - 1)  # an open event is from the caller
        events["score"] = np.nan_to_num(events["score"]).clip(0, 1)
        events["end"] = events["end"].clip(0, 2 * MAX_ROWS)
        events["start"] = events["start"].clip(0, events["end"])
        if last:
            first = firsts[events["series"].astype(int)]
            events = events[(events["end"] > first) | (events["start"] >= first)]
        scores = found.scores[rows]
        arrays = found.causes[rows], found.expected[rows], found.reach[rows], events, found.states
        return cls(panel, rows, offsets_of(counts), firsts, scores, scores > level, *arrays)

    @property
    def places(self) -> Array:
        return self.panel.places

    def lines(self, steps: slice) -> dict[str, Floats]:
        expected, reach = self.expected[steps], self.reach[steps]
        return {"expected": expected, "low": expected - reach, "high": expected + reach}

    def event_steps(self) -> tuple[Array, Array]:
        """The steps [start, stop) of each event. A gap with no rows has the step after it."""
        series = self.events["series"].astype(int)
        low, high = self.offsets[series], self.offsets[series + 1]
        starts, ends = (self.events[name] - self.firsts[series] + low for name in ("start", "end"))
        ends = np.maximum(ends, starts + 1)
        return starts.clip(low, high).astype(int), ends.clip(low, high).astype(int)

    def format_times(self, times: Times, starts: Array) -> list[Any]:
        days = self.panel.frequency is not None and self.panel.frequency.days >= 1
        return times.labels(days=days, local=True, starts=starts)

    def time_labels(self, edges: Array) -> list[Any] | None:
        """Formats the times of the series whose steps lie between these offsets."""
        if self.panel.times is None:
            return None
        times = self.panel.times[self.rows[edges[0] : edges[-1]]]
        return self.format_times(times, edges[:-1] - edges[0])

    def records(self, part: slice) -> list[Answer]:
        start, stop, _ = part.indices(len(self.panel))
        steps = slice(self.offsets[start], self.offsets[stop])
        lists = {"scores": to_list(self.scores[steps]), "flags": self.flags[steps].tolist()}
        cutters = {name: each.__getitem__ for name, each in lists.items()}
        cutters |= {
            name: make_step_slicer(line, self.panel) for name, line in self.lines(steps).items()
        }
        if labels := self.time_labels(self.offsets[start : stop + 1]):
            cutters["timestamps"] = labels.__getitem__
        edges = (self.offsets[start : stop + 1] - steps.start).tolist()
        parts = list(map(slice, edges[:-1], edges[1:]))
        fields = {name: map(cut, parts) for name, cut in cutters.items()}
        records: list[Answer] = [
            dict(zip(fields, values, strict=True), first=first, events=[])
            for first, *values in zip(self.firsts[part].tolist(), *fields.values(), strict=True)
        ]
        for each in self.events[slice(*self.events["series"].searchsorted([start, stop]))]:
            record = records[int(each["series"]) - start]
            record["events"].append(self.describe_event(each, record))
        for record, state in zip(records, self.states[part] if self.states else (), strict=False):
            record["state"] = state
        return records

    def describe_event(self, found: np.void, record: Answer) -> Answer:
        panel, kind, channel = self.panel, KINDS[int(found["kind"])], int(found["channel"])
        value, expected = (float(np.clip(found[n], -1e300, 1e300)) for n in ("value", "expected"))
        event: Answer = {"start": int(found["start"]), "end": int(found["end"])}
        event |= {"score": float(found["score"]), "kind": kind, "open": bool(found["open"])}
        event |= {"value": value, "expected": expected, "size": value - expected}
        if kind == "missing":
            event |= {"value": None, "size": None}
        if panel.values.shape[1] > 1:
            event["channel"] = panel.names[channel] if panel.form == "named" else channel  # type: ignore[index]
        for name, step in {"start_time": event["start"], "end_time": event["end"] - 1}.items():
            if panel.times is None or found[name][0] == NO_TIME:
                continue
            if kind != "missing" and 0 <= step - record["first"] < len(record["timestamps"]):
                event[name] = record["timestamps"][step - record["first"]]
            else:
                time = as_times(found[name][None], panel.times)
                (event[name],) = self.format_times(time, np.zeros(1, int))
        return event

    def columns(self, *, spelled: bool) -> tuple[Array, dict[str, Any]]:
        """One row for each step and channel. Where there are no times, `time` counts steps.

        A step's rows share its score, and `cause` marks the channel that caused a flag.
        """
        import pyarrow as pa

        from ..io.table import as_arrow, mask_nulls, texts_at, with_nulls
        from ..io.writing import time_column

        panel, counts = self.panel, np.diff(self.offsets)
        channels, everything = panel.values.shape[1], slice(None)
        step, channel = np.divmod(np.arange(self.expected.size), channels)
        if panel.times is None:
            times = as_arrow(ranges(self.firsts, self.firsts + counts) + 1)
        else:
            labels = self.time_labels(self.offsets) if spelled else None
            times = time_column(panel.times[self.rows], labels)
        names = panel.names or [str(number) for number in range(1, channels + 1)]
        numbers = {"value": panel.values[self.rows], **self.lines(everything)}
        numbers["score"] = self.scores[step]
        kinds, (starts, stops) = np.full(len(self.rows), -1), self.event_steps()
        kinds[ranges(starts, stops)] = self.events["kind"].repeat(stops - starts)
        columns = {
            "channel": texts_at(names, channel),
            "time": (times.cast(pa.large_string()) if spelled else times).take(as_arrow(step)),
            **{name: with_nulls(each.ravel()) for name, each in numbers.items()},
            "flag": self.flags[step],
            "cause": self.flags[step] & (self.causes[step] == channel),
            "kind": texts_at(["none", *KINDS], kinds[step] + 1),
        }
        if self.states:  # on each series' last row
            which = np.zeros(len(step), int)
            which[channels * self.offsets[1:] - 1] = np.arange(1, len(panel) + 1)
            columns["state"] = mask_nulls(texts_at(["", *self.states], which), which > 0)
        return channels * counts, columns


def to_list(numbers: Floats) -> list[Any]:
    """Lists the numbers, with None for NaN."""
    missing = np.isnan(numbers)
    return list((np.where(missing, None, numbers) if missing.any() else numbers).tolist())  # type: ignore[call-overload]


def make_step_slicer(line: Floats, panel: Panel) -> Callable[[slice], Any]:
    """Makes a function that gives a range of [steps, channels] in the request's form."""
    if panel.form != "named":
        return to_list(line[:, 0] if panel.form == "flat" else line).__getitem__
    channels = dict(zip(panel.names or (), to_list(line.T), strict=True))
    return lambda steps: {name: each[steps] for name, each in channels.items()}
