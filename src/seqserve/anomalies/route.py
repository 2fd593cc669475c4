"""From a request's panels to their anomaly scores."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from ..core.arrays import Array
from ..core.items import Inputs
from ..core.panel import Panel
from ..core.windows import Windows, last_origins
from ..forecaster.inputs import check_values
from ..forecaster.task import ForecastTask
from ..io.answers import Answers
from ..runtime.plan import Plan, Runs
from ..task import Route
from .answers import Anomalies, Findings
from .options import AnomalyOptions, Labelling
from .reader import HistoryReader
from .scoring import Scoring, block_context, block_horizon

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def reply_numbers(_: ForecastTask, inputs: Inputs[Panel], options: AnomalyOptions) -> int:
    return sum(
        int(panel.lengths.clip(max=newest(panel, options)).sum()) * (2 + 3 * panel.values.shape[1])
        for panel in inputs.groups
    )


def newest(panel: Panel, options: AnomalyOptions) -> int:
    """The most steps to score in one series."""
    return min(options.last or len(panel.values), len(panel.values))


def plan(task: ForecastTask, inputs: Inputs[Panel], options: AnomalyOptions) -> Plan[Answers]:
    work = []
    for panel in filter(len, (checked(task, each) for each in inputs.groups)):
        stops = last_origins(panel)
        starts = first_scored(panel, stops, newest(panel, options))
        work.append((panel, Scoring(task, panel, starts, stops, options.level)))

    def runs() -> "Runs[Answers]":  # quoted, or each request would build the type
        found = []
        for panel, scoring in work:
            found.append(Findings.of(panel, (yield from scoring.runs()), options.level))
            warn_of_unscored(found[-1])
        return Answers(inputs.roster, found)

    return Plan(runs(), sum(int(scoring.tokens.sum()) for _, scoring in work))


def checked(task: ForecastTask, panel: Panel) -> Panel:
    """The series that the model can read."""
    whole = check_values(Windows.newest(panel, last_origins(panel), len(panel.values)))
    windows = Windows.before(panel, whole.series, whole.origins, block_context(task))
    if len(windows):
        windows = task.check(windows, block_horizon(task))
    return panel if len(windows) == len(panel) else panel.take(windows.series)


def first_scored(panel: Panel, stops: Array, count: int) -> Array:
    """[series]: the row of the first of its newest `count` steps. A hole is not counted."""
    if panel.given is None:
        return np.asarray(np.maximum(stops - count, panel.starts))
    rows = np.flatnonzero(panel.given)
    return rows[np.maximum(rows.searchsorted(stops) - count, rows.searchsorted(panel.starts))]


def warn_of_unscored(found: Findings) -> None:
    newest_expected = found.steps.expected[found.offsets[1:] - 1]
    message = "There is too little history: scores begin after 10 values."
    found.panel.warn("unscored", np.isnan(newest_expected).all(1), message)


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
    reader=HistoryReader,
    command="anomalies",
    evaluation=Labelling,
    draw=draw_findings,
)
