"""The route `anomalies`: it reads whole histories, and runs `kernels/anomalies` on them."""

import ctypes
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field

from ..core.arrays import LARGEST, Array, Floats, largest_sizes
from ..core.errors import InputError, stop_if_abandoned
from ..core.frequency import Frequency
from ..core.grid import arrange
from ..core.items import Inputs
from ..core.panel import Panel, ranges
from ..core.record import Record, option
from ..core.times import DAY
from ..core.windows import Windows, last_origins
from ..forecaster.history import check_values, describe_too_large, parse_with_roles
from ..forecaster.spec import ForecastOptions
from ..forecaster.task import ForecastTask
from ..io.answers import Answers
from ..io.options import Reading, Source, Stepping
from ..runtime.kernels import native_functions
from ..runtime.plan import Plan, Runs
from ..task import Count, Options, Reader, Route
from .answers import EVENT, Anomalies, Detections, Findings
from .state import MEMORY_STEPS, Resumed, State, as_numbers, encode_states, resume

DEFAULT_LEVEL = 0.9999
LEVEL = "Flag the steps that score above this. Of normal steps, about 1 - level do."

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


# `Event` in entry.cpp. `start` and `end` count the series' rows, and a time is as in `as_numbers`.
DIRECTIONS = {"both": 0, "up": 1, "down": -1}
LONGEST_SEASON = 2016
CALL_CELLS = 200_000  # values in one native call, so that abandoned work stops soon
# Of a run of the forecaster. Longer ones cost more and guide no better.
GUIDE_HORIZON, GUIDE_CONTEXT, FIRST_GUIDED = 64, 512, 12


def load_detector() -> ctypes.CDLL:
    library = native_functions()
    if library is None or not hasattr(library, "seqserve_detect"):
        raise InputError(
            "Anomaly scores need the compiled kernels, which did not load. Install seqserve again "
            "on this machine; `seqserve info` shows whether they load."
        )
    return library


def count_state_numbers(channels: int) -> int:
    return int(load_detector().seqserve_state_numbers(ctypes.c_int64(channels)))


def calendar_steps(frequency: Frequency | None) -> tuple[float, float, float]:
    """A short season and a long one, or 0; and the steps for which a new level stays an event."""
    if frequency is None or not frequency.days:
        return 0, 0, 288
    day = 1 / frequency.days
    cycles: list[float] = [364] if frequency == Frequency("day") else []
    if frequency.unit == "us":
        cycles = [7 * day, day] if frequency.hours else [7 * DAY / frequency.count, day]
    fitting = (round(n) for n in cycles if abs(n - round(n)) < 1e-6 and n <= LONGEST_SEASON)
    hold = min(max(day / 4, 24), 360) if day > 1.5 else 7 if day > 0.5 else 4
    return frequency.season or 0, next(fitting, 0), hold


def detect(
    panel: Panel, options: AnomalyOptions, season: int | None, guides: Floats | None
) -> Detections:
    """Scores every step of a panel with the native detector.

    `season` is a trained model's, and `guides` are from `forecast_changes`.
    """
    (rows, channels), count = panel.values.shape, len(panel)
    usual, cycle, hold = calendar_steps(panel.frequency)
    asked = DIRECTIONS[options.direction], options.level, min(options.reference or 0, 2**53)
    settings = np.array([season or usual, cycle, hold, channels, *asked], float)
    numbers, codes, earlier = None, None, np.zeros(count, np.int64)
    if options.state or isinstance(panel, Resumed):
        numbers, codes = unpack_states(panel)
        earlier = numbers[:, 0].astype(np.int64)
    times = None if panel.times is None else as_numbers(panel.times)
    inputs = np.ascontiguousarray(panel.values, float), guides, times, panel.given
    scores, causes = np.empty(rows), np.empty(rows, np.int64)
    expected, reach = np.empty((2, rows, channels))
    events, offsets = [], np.ascontiguousarray(panel.offsets, np.int64)
    firsts = np.flatnonzero(np.diff(panel.starts * channels // CALL_CELLS, prepend=-1)).tolist()
    for first, stop in zip(firsts, [*firsts[1:], count], strict=True):
        stop_if_abandoned()
        # Flags and gaps each make at most an event in six steps, besides one that was open.
        found = np.empty((offsets[stop] - offsets[first]) // 3 + 4 * (stop - first), EVENT)
        kept = [None if each is None else each[first:] for each in (numbers, codes)]
        arrays = offsets[first:], settings, *kept, *inputs, scores, expected, reach, causes, found
        pointers = [ctypes.c_void_p(None if each is None else each.ctypes.data) for each in arrays]
        sizes = ctypes.c_int64(stop - first), ctypes.c_int64(len(found))
        events.append(found[: load_detector().seqserve_detect(*sizes, *pointers)])
        events[-1]["series"] += first
    joined = np.concatenate(events)
    joined = joined[np.lexsort((joined["start"], joined["series"]))]
    states = None if numbers is None or codes is None else encode_states(panel, numbers, codes)
    return Detections(scores, causes, expected, reach, joined, earlier, states)


def unpack_states(panel: Panel) -> tuple[Floats, Array]:
    """A row of numbers and one of codes for each series. A new one has zeros."""
    channels = panel.values.shape[1]
    size = count_state_numbers(channels)
    numbers = np.zeros((len(panel), size))
    codes = np.zeros((len(panel), channels * MEMORY_STEPS), np.uint16)
    if isinstance(panel, Resumed):
        for index, place in enumerate(panel.places.tolist()):
            body = panel.states[place].body
            numbers[index] = np.frombuffer(body, float, size)
            codes[index] = np.frombuffer(body, np.uint16, offset=8 * size)
    return numbers, codes


def guide_horizon(task: ForecastTask) -> int:
    return max(2, min(task.spec.reach, GUIDE_HORIZON))


def guide_context(task: ForecastTask) -> int:
    return min(task.spec.context, max(GUIDE_CONTEXT, 3 * (task.spec.season or 0)))


def guide_windows(task: ForecastTask, panel: Panel, stops: Array) -> Windows:
    """A window for each run of the forecaster, up to each series' stop.

    The runs overlap by a step, and count from a series' first. So a step's guide depends neither
    on later values nor on the batch.
    """
    stride = guide_horizon(task) - 1
    runs = np.maximum(-((panel.starts + FIRST_GUIDED + 1 - stops) // stride), 0)
    series = np.arange(len(panel)).repeat(runs)
    origins = panel.starts[series] + FIRST_GUIDED + stride * ranges(np.zeros_like(runs), runs)
    # Without `ahead`, the coming covariates are read from the panel's own rows.
    windows = Windows.from_origins(replace(panel, ahead={}), series, origins, guide_context(task))
    seen = np.pad((~np.isnan(panel.values)).cumsum(0), ((1, 0), (0, 0)))
    return windows.take(np.flatnonzero((seen[origins] > seen[windows.starts]).all(1)))


def forecast_changes(task: ForecastTask, windows: Windows) -> Runs[Floats]:
    """[rows, channels]: the change into each step that the forecaster expects, or NaN."""
    panel, horizon = windows.panel, guide_horizon(task)
    changes = np.full(panel.values.shape, np.nan)
    if len(windows):
        medians = (yield from task.forecast(windows, horizon, ForecastOptions(quantiles=[])))[:, 0]
        rows = windows.origins[:, None] + np.arange(1, horizon)
        own = rows < panel.stops[windows.series, None]
        changes[rows[own]] = np.diff(medians, axis=1)[own]
    return np.where(np.abs(changes) < 1e101, changes, np.nan)


STATE_NUMBERS = 2000  # what a channel's state counts for in the size of a reply


class HistoryReader(Reader):
    """Reads whole histories, where a forecast needs only their newest steps."""

    def __init__(self, task: ForecastTask) -> None:
        self.spec = task.spec

    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Panel]:
        items, texts = split_states(items)
        given = parse_with_roles(items, self.spec, first)
        steps = self.stepping.steps()
        states: dict[int, State] = {}
        for place, text in texts.items():
            try:
                states[place] = State.decode(text)
            except InputError as error:
                given.roster.refuse(place, str(error))
        panels: list[Panel] = []
        for panel in given.groups:
            if texts:
                resumed = panel.take(np.flatnonzero(np.isin(panel.places, list(states))))
                panels += resume(check_states(resumed, states), states, steps)
                panel = panel.take(np.flatnonzero(~np.isin(panel.places, list(texts))))
            panels += arrange(panel, expected=self.spec.frequency, repeats=True, **steps)
        return Inputs(given.roster, panels)

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Panel]]:
        # Arrow loads only when a table is read.
        from ..io.formats.json import request_items
        from ..io.series import read_series

        if items := request_items(source, reading.encoding):
            return self.parse_in_pieces(items)
        return read_series(source, reading, self.spec.columns, self.spec.frequency, repeats=True)


def split_states(items: Sequence[object]) -> tuple[Sequence[object], dict[int, object]]:
    """The items without their `state`, and those states by place."""
    if isinstance(items, np.ndarray):
        return items, {}
    bare, states = list(items), {}
    for place, item in enumerate(bare):
        if type(item) is not list and isinstance(item, Mapping) and "state" in item:
            bare[place] = {key: value for key, value in item.items() if key != "state"}
            if item["state"] is not None:
                states[place] = item["state"]
    return bare, states


def check_states(panel: Panel, states: Mapping[int, State]) -> Panel:
    """The series whose states fit them."""
    size = count_state_numbers(panel.values.shape[1])
    faults = [states[place].check_fit(panel, size) or "" for place in panel.places.tolist()]
    panel = panel.refuse(np.array(list(map(bool, faults))), faults.__getitem__)
    return refuse_covariates(panel)


def refuse_covariates(panel: Panel) -> Panel:
    message = "a `state` does not hold covariates that are known in advance. Use `last` instead."
    return panel.refuse(bool(panel.future), message)


if TYPE_CHECKING:
    from matplotlib.figure import Figure


def reply_numbers(_: ForecastTask, inputs: Inputs[Panel], options: AnomalyOptions) -> int:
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
    """The network runs only for series with covariates that are known in advance."""
    found, guided = [], []
    for panel in filter(len, (check_panel(task, each, options) for each in inputs.groups)):
        if panel.future and task.spec.reads_covariates:
            windows = guide_windows(task, panel, last_origins(panel))
            guided.append((panel, windows, task.tokens(windows, guide_horizon(task))))
        elif not (inputs.roster.errors and options.on_error == "fail"):
            found.append(find_anomalies(task, panel, options, None))

    def runs() -> "Runs[Answers]":  # quoted, or each request would build the type
        for panel, windows, _ in guided:
            guides = yield from forecast_changes(task, windows)
            found.append(find_anomalies(task, panel, options, guides))
        return Answers(inputs.roster, found)

    return Plan(runs(), sum(int(tokens.sum()) for *_, tokens in guided))


def check_panel(task: ForecastTask, panel: Panel, options: AnomalyOptions) -> Panel:
    """Refuses the series that cannot be scored, and gives the others."""
    if isinstance(panel, Resumed):  # whose new steps may all be missing
        huge = largest_sizes(panel.values, panel.starts, panel.stops) > LARGEST
        return panel.refuse(
            np.asarray(huge.any(1)), lambda at: describe_too_large(panel.channel(huge[at].argmax()))
        )
    panel = refuse_covariates(panel) if options.state else panel
    windows = check_values(Windows.from_newest(panel, last_origins(panel), len(panel.values)))
    if panel.future and len(windows):
        newest = Windows.from_origins(panel, windows.series, windows.origins, guide_context(task))
        windows = task.check(newest, guide_horizon(task))
    return panel if len(windows) == len(panel) else panel.take(windows.series)


def find_anomalies(
    task: ForecastTask, panel: Panel, options: AnomalyOptions, guides: Floats | None
) -> Findings:
    if panel.future:  # a table's last rows may hold nothing but coming covariates
        stops = last_origins(panel)
        guides = None if guides is None else guides[ranges(panel.starts, stops)]
        panel = panel.cut_series(panel.starts, stops)
    season = task.spec.season if panel.frequency in (None, task.spec.frequency) else None
    found = Findings.of(panel, detect(panel, options, season, guides), options.level, options.last)
    unscored = np.isnan(found.expected[found.offsets[1:] - 1]).all(1)
    panel.warn("unscored", unscored, "There is too little history: scores begin after 10 values.")
    if options.reference:
        message = "Every step so far is in the `reference`, and those get no score."
        panel.warn("reference", found.firsts + np.diff(found.offsets) <= options.reference, message)
    return found


def draw_findings(pieces: Iterable[Answers], _: object) -> "Figure":
    from .plot import figure_of  # matplotlib is slow to import, and optional

    return figure_of(next(iter(pieces)))


ANOMALIES = Route(
    name="anomalies",
    summary="Score each step of sequences for anomalies",
    serves="forecaster",
    item_fields=("sequences",),
    reply_field="anomalies",
    options=AnomalyOptions,
    answer_schema=Anomalies,
    reply_numbers=reply_numbers,
    plan=plan,
    names_channels=True,
    reader=HistoryReader,
    command="anomalies",
    evaluation=Labelling,
    draw=draw_findings,
)
