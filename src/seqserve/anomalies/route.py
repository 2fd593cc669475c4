"""The route `anomalies`: it reads whole histories, and runs `kernels/anomalies` on them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from ..core.arrays import Array, Floats
from ..core.errors import stop_if_abandoned
from ..core.frequency import Frequency
from ..core.grid import arrange
from ..core.items import Inputs
from ..core.panel import Panel, offsets_of, ranges
from ..core.record import Record, option
from ..core.times import DAY
from ..core.windows import Windows, last_origins
from ..forecaster.history import check_values
from ..forecaster.spec import ForecastOptions
from ..forecaster.task import ForecastTask
from ..io.answers import Answers
from ..io.options import Reading, Source, Stepping
from ..io.sequences import parse_with_roles, split_off_field
from ..runtime.kernels import call_native
from ..runtime.plan import Plan, Runs
from ..task import Count, Options, Reader, Route
from .answers import EVENT, KINDS, Anomalies, Findings, draw_findings
from .state import (
    MAX_ROWS,
    NO_COVARIATES,
    Resumed,
    encode_states,
    pack_times,
    require_detector,
    resume,
    stack_states,
)

DEFAULT_LEVEL = 0.9999
LEVEL = "Flag the steps that score above this. Of normal steps, about 1 - level do."
STATE_NUMBERS = 2000  # what a channel's state counts for in the size of a reply
DIRECTIONS = {"both": 0, "up": 1, "down": -1}
LONGEST_SEASON = 2016
CALL_CELLS = 200_000  # values in one native call, so that abandoned work stops soon
# Of a run of the forecaster. Longer ones cost more and guide no better.
GUIDE_HORIZON, GUIDE_CONTEXT, FIRST_GUIDED = 64, 512, 12

Level = Annotated[float, Field(ge=0.5, lt=1)]


class AnomalyOptions(Stepping, Options):
    level: Level = option(LEVEL, "LEVEL", DEFAULT_LEVEL)
    last: Count | None = option("Answer only the newest N steps.", "N")
    direction: Literal["both", "up", "down"] = option(
        "Flag only what is above the expected value (up), or below it (down).", "SIDE", "both"
    )
    reference: Annotated[Count, Field(ge=10)] | None = option(
        "The first N steps are known to be healthy. Later ones are also compared with those.", "N"
    )
    state: bool = Field(
        False, description="Add a `state` to each answer, to send back with only the next steps."
    )


class Labelling(Record):
    """The flags of `evaluate` that score anomalies instead of forecasts."""

    windows: Path | None = option("Score anomalies against these labelled windows.", "FILE")
    level: Level = option(f"With --windows. {LEVEL}", "LEVEL", DEFAULT_LEVEL)


def choose_time_scales(frequency: Frequency | None) -> tuple[float, float, float]:
    """Gives a short season and a long one, or 0, and how long a new level stays an event."""
    if frequency is None or not frequency.days:
        return 0, 0, 288
    day = 1 / frequency.days
    cycles: list[float] = [364] if frequency == Frequency("day") else []
    if frequency.unit == "us":
        cycles = [7 * day, day] if frequency.hours else [7 * DAY / frequency.count, day]
    fitting = (round(n) for n in cycles if abs(n - round(n)) < 1e-6 and n <= LONGEST_SEASON)
    hold = min(max(day / 4, 24), 360) if day > 1.5 else 7 if day > 0.5 else 4
    return frequency.season or 0, next(fitting, 0), hold


def run_detector(
    panel: Panel, settings: Floats, guides: Floats | None, states: tuple[Floats, Array] | None
) -> tuple[Array, ...]:
    """Gives each row's score, expected, reach and cause, and the events. Updates `states`."""
    rows, channels = panel.values.shape
    times = None if panel.times is None else pack_times(panel.times)
    inputs = np.ascontiguousarray(panel.values, float), guides, times, panel.given
    outputs = np.empty(rows), *np.empty((2, rows, channels)), np.empty(rows, np.int64)
    events, offsets = [], np.ascontiguousarray(panel.offsets, np.int64)
    firsts = np.flatnonzero(np.diff(panel.starts * channels // CALL_CELLS, prepend=-1)).tolist()
    for first, stop in pairwise([*firsts, len(panel)]):
        stop_if_abandoned()
        # Flags and gaps each make at most an event in six steps, besides one that was open.
        found = np.empty((offsets[stop] - offsets[first]) // 3 + 4 * (stop - first), EVENT)
        kept = [each[first:] for each in states] if states else [None, None]
        arrays = offsets[first:], settings, *kept, *inputs, *outputs, found
        events.append(found[: call_native("detect", stop - first, len(found), *arrays)])
        events[-1]["series"] += first
    return *outputs, tidy_events(np.concatenate(events), channels)


def tidy_events(events: Array, channels: int) -> Array:
    """Sorts events, and keeps their fields in range: an open one comes from the caller's state."""
    events = events[np.lexsort((events["start"], events["series"]))]
    events["score"] = np.nan_to_num(events["score"])
    limits = {"kind": len(KINDS) - 1, "channel": channels - 1, "score": 1, "end": 2 * MAX_ROWS}
    for name, most in limits.items():
        events[name] = events[name].clip(0, most)
    events["start"] = events["start"].clip(0, events["end"])
    return events


def find_anomalies(
    task: ForecastTask, panel: Panel, options: AnomalyOptions, guides: Floats | None = None
) -> Findings:
    """Scores every step, and keeps those asked for. `forecast_changes` gives the `guides`."""
    require_detector()
    if panel.future:  # a table's last rows may hold nothing but coming covariates
        stops = last_origins(panel)
        guides = None if guides is None else guides[ranges(panel.starts, stops)]
        panel = panel.cut_series(panel.starts, stops)
    season = task.spec.season if panel.frequency in (None, task.spec.frequency) else None
    usual, cycle, hold = choose_time_scales(panel.frequency)
    asked = DIRECTIONS[options.direction], options.level, min(options.reference or 0, 2**53)
    settings = np.array([season or usual, cycle, hold, panel.values.shape[1], *asked], float)
    states = stack_states(panel) if options.state or isinstance(panel, Resumed) else None
    earlier = states[0][:, 0].astype(np.int64) if states else 0  # the rows that each has read
    *by_row, events = run_detector(panel, settings, guides, states)

    given = np.arange(len(panel.values)) if panel.given is None else np.flatnonzero(panel.given)
    edges = given.searchsorted(panel.offsets)
    counts = np.diff(edges).clip(max=min(options.last or MAX_ROWS, MAX_ROWS))
    rows, firsts = given[ranges(edges[1:] - counts, edges[1:])], earlier + np.diff(edges) - counts
    scores, expected, reach, causes = (each[rows] for each in by_row)
    if options.last:
        first = firsts[events["series"].astype(int)]
        events = events[(events["end"] > first) | (events["start"] >= first)]
    unscored = np.isnan(expected[counts.cumsum() - 1]).all(1)
    panel.warn("unscored", unscored, "There is too little history: scores begin after 10 values.")
    if options.reference:
        message = "Every step so far is in the `reference`, and those get no score."
        panel.warn("reference", firsts + counts <= options.reference, message)
    steps = scores, scores > options.level, causes, expected, reach
    texts = list(encode_states(panel, *states)) if states else None
    return Findings(panel, rows, offsets_of(counts), firsts, *steps, events, texts)


def choose_guide_horizon(task: ForecastTask) -> int:
    return max(2, min(task.spec.reach, GUIDE_HORIZON))


def choose_guide_context(task: ForecastTask) -> int:
    return min(task.spec.context, max(GUIDE_CONTEXT, 3 * (task.spec.season or 0)))


def cut_guide_windows(task: ForecastTask, panel: Panel) -> Windows:
    """Makes a window for each run of the forecaster, up to each series' last value.

    The runs overlap by a step, and count from a series' first. So a step's guide depends neither
    on later values nor on the batch.
    """
    stride, stops = choose_guide_horizon(task) - 1, last_origins(panel)
    runs = np.maximum(-((panel.starts + FIRST_GUIDED + 1 - stops) // stride), 0)
    series = np.arange(len(panel)).repeat(runs)
    origins = panel.starts[series] + FIRST_GUIDED + stride * ranges(np.zeros_like(runs), runs)
    # Without `ahead`, the coming covariates are read from the panel's own rows.
    windows = Windows.from_origins(
        replace(panel, ahead={}), series, origins, choose_guide_context(task)
    )
    seen = np.pad((~np.isnan(panel.values)).cumsum(0), ((1, 0), (0, 0)))
    return windows.take(np.flatnonzero((seen[origins] > seen[windows.starts]).all(1)))


def forecast_changes(task: ForecastTask, windows: Windows) -> Runs[Floats]:
    """Gives [rows, channels]: the change into each step that the forecaster expects, or NaN."""
    panel, horizon = windows.panel, choose_guide_horizon(task)
    changes = np.full(panel.values.shape, np.nan)
    if len(windows):
        medians = (yield from task.forecast(windows, horizon, ForecastOptions(quantiles=[])))[:, 0]
        rows = windows.origins[:, None] + np.arange(1, horizon)
        own = rows < panel.stops[windows.series, None]
        changes[rows[own]] = np.diff(medians, axis=1)[own]
    return np.where(np.abs(changes) < 1e101, changes, np.nan)


class HistoryReader(Reader):
    """Reads whole histories, where a forecast needs only their newest steps."""

    def __init__(self, task: ForecastTask) -> None:
        self.spec = task.spec

    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Panel]:
        items, states = split_off_field(items, "state")
        given, steps = parse_with_roles(items, self.spec.columns, first), self.stepping.steps()
        resumed = [place for place, text in states.items() if text is not None]
        panels: list[Panel] = []
        for panel in given.groups:
            if resumed:
                has_state = np.isin(panel.places, resumed)
                panels += resume(panel.take(np.flatnonzero(has_state)), states, steps)
                panel = panel.take(np.flatnonzero(~has_state))
            panels += arrange(panel, expected=self.spec.frequency, repeats=True, **steps)
        return Inputs(given.roster, panels)

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Panel]]:
        # Arrow loads only when a table is read.
        from ..io.formats.json import request_items
        from ..io.series import read_series

        if items := request_items(source, reading.encoding):
            return self.parse_in_pieces(items)
        return read_series(source, reading, self.spec.columns, self.spec.frequency, repeats=True)


def count_numbers(_: ForecastTask, inputs: Inputs[Panel], options: AnomalyOptions) -> int:
    """Counts a request's cost in numbers. With `last`, values that are only read count too."""
    total = 0
    for panel in inputs.groups:
        rows, channels = panel.values.shape
        answered = int(panel.lengths.clip(max=min(options.last or rows, rows)).sum())
        total += max(answered * (2 + 3 * channels), rows * channels)
        if options.state or isinstance(panel, Resumed):
            total += STATE_NUMBERS * channels * len(panel)
    return total


def plan(task: ForecastTask, inputs: Inputs[Panel], options: AnomalyOptions) -> Plan[Answers]:
    """Plans the scores. The network runs only for series with covariates known in advance."""
    found, guided, cost = [], [], 0
    for panel in filter(len, (check_panel(task, each, options) for each in inputs.groups)):
        if panel.future and task.spec.reads_covariates:
            windows = cut_guide_windows(task, panel)
            guided.append((panel, windows))
            cost += int(task.count_tokens(windows, choose_guide_horizon(task)).sum())
        elif not (inputs.roster.errors and options.on_error == "fail"):
            found.append(find_anomalies(task, panel, options))

    def runs() -> "Runs[Answers]":  # quoted, or each request would build the type
        for panel, windows in guided:
            guides = yield from forecast_changes(task, windows)
            found.append(find_anomalies(task, panel, options, guides))
        return Answers(inputs.roster, found)

    return Plan(runs(), cost)


def check_panel(task: ForecastTask, panel: Panel, options: AnomalyOptions) -> Panel:
    """Refuses the series that cannot be scored, and gives the others."""
    panel = panel.refuse(options.state and bool(panel.future), NO_COVARIATES)
    # The new steps after a state may all be missing.
    windows = check_values(Windows.from_whole(panel), allow_empty=isinstance(panel, Resumed))
    if panel.future and len(windows):
        newest = Windows.from_origins(
            panel, windows.series, windows.origins, choose_guide_context(task)
        )
        windows = task.check(newest, choose_guide_horizon(task))
    return panel if len(windows) == len(panel) else panel.take(windows.series)


ANOMALIES = Route(
    name="anomalies",
    summary="Score each step of sequences for anomalies",
    serves="forecaster",
    item_fields=("sequences",),
    reply_field="anomalies",
    options=AnomalyOptions,
    answer_schema=Anomalies,
    reply_numbers=count_numbers,
    plan=plan,
    names_channels=True,
    reader=HistoryReader,
    command="anomalies",
    evaluation=Labelling,
    draw=draw_findings,
)
