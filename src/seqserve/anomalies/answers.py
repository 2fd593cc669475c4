"""Anomaly scores and events as arrays, as JSON, as the columns of a table, and as a figure."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field

from ..core.arrays import Array, Floats
from ..core.panel import Panel, ranges
from ..core.times import Times
from ..forecaster.plot import ACCENT, INK, MAX_PANELS, set_title, stack_panels
from ..io.answers import Answer, AnswerGroup, Answers
from ..io.table import as_arrow, mask_nulls, texts_at, with_nulls
from ..io.writing import time_column
from ..task import AnswerSchema
from .state import unpack_times

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

ALARM = "#dc2626"
KINDS = ("spike", "shape", "shift", "flat", "missing")
# `Event` in entry.cpp. `start` and `end` count the series' rows, and a time is as in `pack_times`.
EVENT = np.dtype(
    [
        *(("series", float), ("open", float)),
        *(("start", float), ("start_time", float, 2), ("end", float), ("end_time", float, 2)),
        *((name, float) for name in ("score", "channel", "kind", "value", "expected")),
    ]
)
NO_TIME = -1e300  # of a step that came without one

Line = list[float | None] | list[list[float | None]] | dict[str, list[float | None]]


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
    scores: Floats  # [steps], as are the next two. NaN where a step has none
    flags: Array
    causes: Array  # the most surprising channel
    expected: Floats  # [steps, channels], as is the next
    reach: Floats  # from there to either edge of the band
    events: Array  # of `EVENT`, by series and then by start
    states: list[str] | None

    @property
    def places(self) -> Array:
        return self.panel.places

    def lines(self, steps: slice) -> dict[str, Floats]:
        expected, reach = self.expected[steps], self.reach[steps]
        return {"expected": expected, "low": expected - reach, "high": expected + reach}

    def find_event_steps(self) -> tuple[Array, Array]:
        """Finds the steps [start, stop) of each event. A gap with no rows has the step after it."""
        series = self.events["series"].astype(int)
        low, high = self.offsets[series], self.offsets[series + 1]
        starts, ends = (self.events[name] - self.firsts[series] + low for name in ("start", "end"))
        ends = np.maximum(ends, starts + 1)
        return starts.clip(low, high).astype(int), ends.clip(low, high).astype(int)

    def format_times(self, times: Times, starts: Array) -> list[Any]:
        days = self.panel.frequency is not None and self.panel.frequency.days >= 1
        return times.labels(days=days, local=True, starts=starts)

    def label_steps(self, edges: Array) -> list[Any] | None:
        """Formats the times of the series whose steps lie between these offsets."""
        if self.panel.times is None:
            return None
        times = self.panel.times[self.rows[edges[0] : edges[-1]]]
        return self.format_times(times, edges[:-1] - edges[0])

    def records(self, part: slice) -> list[Answer]:
        start, stop, _ = part.indices(len(self.panel))
        steps = slice(self.offsets[start], self.offsets[stop])
        lists: dict[str, Any] = {"scores": to_list(self.scores[steps])}
        lists["flags"] = self.flags[steps].tolist()
        lists |= {name: list_line(line, self.panel) for name, line in self.lines(steps).items()}
        if labels := self.label_steps(self.offsets[start : stop + 1]):
            lists["timestamps"] = labels
        edges = (self.offsets[start : stop + 1] - steps.start).tolist()
        records = [
            {**cut_lists(lists, slice(*own)), "first": first, "events": []}
            for own, first in zip(pairwise(edges), self.firsts[part].tolist(), strict=True)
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
                time = unpack_times(found[name][None], panel.times)
                (event[name],) = self.format_times(time, np.zeros(1, int))
        return event

    def columns(self, *, spelled: bool) -> tuple[Array, dict[str, Any]]:
        """Gives a row for each step and channel. Where there are no times, `time` counts steps.

        A step's rows share its score, and `cause` marks the channel that caused a flag.
        """
        panel, counts = self.panel, np.diff(self.offsets)
        channels, everything = panel.values.shape[1], slice(None)
        step, channel = np.divmod(np.arange(self.expected.size), channels)
        if panel.times is None:
            times = as_arrow(ranges(self.firsts, self.firsts + counts) + 1)
        else:
            labels = self.label_steps(self.offsets) if spelled else None
            times = time_column(panel.times[self.rows], labels)
        names = panel.names or [str(number) for number in range(1, channels + 1)]
        numbers = {"value": panel.values[self.rows], **self.lines(everything)}
        numbers["score"] = self.scores[step]
        kinds, (starts, stops) = np.full(len(self.rows), -1), self.find_event_steps()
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


def list_line(line: Floats, panel: Panel) -> list[Any] | dict[str, Any]:
    """Lists [steps, channels] in the request's form."""
    if panel.form == "named":
        return dict(zip(panel.names or (), to_list(line.T), strict=True))
    return to_list(line[:, 0] if panel.form == "flat" else line)


def cut_lists(lists: dict[str, Any], steps: slice) -> dict[str, Any]:
    """Cuts each list to these steps, also those of named channels."""
    return {
        name: cut_lists(each, steps) if type(each) is dict else each[steps]
        for name, each in lists.items()
    }


def draw_channel(axes: "Axes", found: Findings, index: int, channel: int) -> None:
    """Draws one channel with its band and its series' events. Dots mark the flags it caused."""
    panel, steps = found.panel, slice(*found.offsets[index : index + 2])
    rows = found.rows[steps]
    values, lines = panel.values[rows, channel], found.lines(steps)
    numbers = found.firsts[index] + np.arange(len(rows))
    times = numbers + 1 if panel.times is None else panel.times.wall[rows]
    low, high = lines["low"][:, channel], lines["high"][:, channel]
    axes.plot(times, values, color=INK, linewidth=0.7, label="series")
    axes.fill_between(times, low, high, color=ACCENT, alpha=0.2, linewidth=0, label="band")
    caused = found.flags[steps] & (found.causes[steps] == channel)
    axes.plot(times[caused], values[caused], ".", color=ALARM, label="flagged")
    starts, ends = found.find_event_steps()
    own = (found.events["series"] == index) & (ends > starts)
    for start, end in zip(starts[own], ends[own], strict=True):
        first, last = times[start - steps.start], times[end - 1 - steps.start]
        axes.axvspan(first, last, color=ALARM, alpha=0.15, zorder=0)
    set_title(axes, panel, index, channel)


def draw_findings(pieces: Iterable[Answers], _: object) -> "Figure":
    """Draws a panel for each of the first channels."""
    panels = (
        (draw_channel, (found, index, channel))
        for found in cast(list[Findings], next(iter(pieces)).groups)
        for index, channel in np.ndindex(len(found.panel), found.panel.values.shape[1])
    )
    return stack_panels(list(islice(panels, MAX_PANELS)), ["series", "band", "flagged"])
