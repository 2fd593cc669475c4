"""Runs the detector of `kernels/anomalies` on a panel, and the forecaster that may guide it."""

import ctypes
from dataclasses import dataclass, replace

import numpy as np

from ..core.arrays import Array, Floats
from ..core.errors import InputError, stop_if_abandoned
from ..core.frequency import Frequency
from ..core.panel import Panel, ranges
from ..core.times import DAY
from ..core.windows import Windows
from ..forecaster.task import ForecastTask
from ..runtime.kernels import native_functions
from ..runtime.plan import Runs
from .options import AnomalyOptions
from .state import MEMORY_STEPS, Resumed, as_numbers, encode_states

KINDS = ("spike", "shape", "shift", "flat", "missing")
# `Event` in entry.cpp. `start` and `end` count the series' rows, and a time is as in `as_numbers`.
EVENT = np.dtype(
    [
        *(("series", float), ("open", float)),
        *(("start", float), ("start_time", float, 2), ("end", float), ("end_time", float, 2)),
        *((name, float) for name in ("score", "channel", "kind", "value", "expected")),
    ]
)
NO_TIME = -1e300  # of a step that came without one
DIRECTIONS = {"both": 0, "up": 1, "down": -1}
LONGEST_SEASON = 2016
CALL_CELLS = 200_000  # values in one native call, so that abandoned work stops soon
# Of a run of the forecaster. Longer ones cost more and guide no better.
GUIDE_HORIZON, GUIDE_CONTEXT, FIRST_GUIDED = 64, 512, 12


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


def forecast_changes(task: ForecastTask, windows: Windows, tokens: Array) -> Runs[Floats]:
    """[rows, channels]: the change into each step that the forecaster expects, or NaN."""
    panel, horizon = windows.panel, guide_horizon(task)
    changes = np.full(panel.values.shape, np.nan)
    if len(windows):
        medians = (yield from task.quantiles(windows, tokens, horizon, (0.5,)))[:, 0]
        rows = windows.origins[:, None] + np.arange(1, horizon)
        own = rows < panel.stops[windows.series, None]
        changes[rows[own]] = np.diff(medians, axis=1)[own]
    return np.where(np.abs(changes) < 1e101, changes, np.nan)
