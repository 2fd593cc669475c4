"""From a request's items or a table to panels of whole histories, and on to their findings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..core.arrays import LARGEST, Floats, largest_sizes
from ..core.errors import InputError
from ..core.grid import arrange
from ..core.items import Inputs
from ..core.panel import Panel, ranges
from ..core.windows import Windows, last_origins
from ..forecaster.history import check_values, describe_too_large, parse_with_roles
from ..forecaster.task import ForecastTask
from ..io.answers import Answers
from ..io.options import Reading, Source
from ..runtime.plan import Plan, Runs
from ..task import Reader, Route
from . import detector
from .answers import Anomalies, Findings
from .options import AnomalyOptions, Labelling
from .state import Resumed, State, resume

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
    size = detector.count_state_numbers(panel.values.shape[1])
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
            windows = detector.guide_windows(task, panel, last_origins(panel))
            guided.append((panel, windows, task.tokens(windows, detector.guide_horizon(task))))
        elif not (inputs.roster.errors and options.on_error == "fail"):
            found.append(find_anomalies(task, panel, options, None))

    def runs() -> "Runs[Answers]":  # quoted, or each request would build the type
        for panel, windows, tokens in guided:
            guides = yield from detector.forecast_changes(task, windows, tokens)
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
        newest = Windows.from_origins(
            panel, windows.series, windows.origins, detector.guide_context(task)
        )
        windows = task.check(newest, detector.guide_horizon(task))
    return panel if len(windows) == len(panel) else panel.take(windows.series)


def find_anomalies(
    task: ForecastTask, panel: Panel, options: AnomalyOptions, guides: Floats | None
) -> Findings:
    if panel.future:  # a table's last rows may hold nothing but coming covariates
        stops = last_origins(panel)
        guides = None if guides is None else guides[ranges(panel.starts, stops)]
        panel = panel.cut_series(panel.starts, stops)
    season = task.spec.season if panel.frequency in (None, task.spec.frequency) else None
    found = Findings.of(panel, detector.detect(panel, options, season, guides), options)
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
