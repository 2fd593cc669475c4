"""From a request's panels to their forecasts."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from ..core.arrays import Array
from ..core.items import Inputs
from ..core.panel import Panel
from ..core.segments import is_plain
from ..core.windows import Windows
from ..io.answers import Answers
from ..runtime.plan import Plan, Runs
from ..task import Route
from .answers import Forecast, Forecasts
from .checks import check_levels, check_windows
from .history import split_future_rows
from .options import Backtesting, ForecastOptions
from .spec import Extras
from .task import ForecastTask
from .totals import with_totals

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def reply_numbers(task: ForecastTask, inputs: Inputs[Panel], options: ForecastOptions) -> int:
    channels = sum(len(panel) * panel.values.shape[1] for panel in inputs.groups)
    steps = (options.horizon or task.spec.horizon) + options.total
    return channels * steps * (1 + len(options.levels) + (options.mean or options.total))


def plan(task: ForecastTask, inputs: Inputs[Panel], options: ForecastOptions) -> Plan[Answers]:
    horizon = options.horizon or task.spec.horizon
    check_levels(options.levels, task.spec.levels)
    groups = [
        check_windows(task, part, horizon, options.truncate)
        for panel in inputs.groups
        for part in split_future_rows(panel, horizon, task.spec.columns is not None)
    ]
    groups = [windows for windows in groups if len(windows)]
    costs = [task.tokens(windows, horizon) for windows in groups]

    def runs() -> "Runs[Answers]":  # quoted, or each request would build the type
        found = []
        for windows, tokens in zip(groups, costs, strict=True):
            found.append((yield from forecast(task, windows, tokens, horizon, options)))
        return Answers(inputs.roster, [each for each in found if len(each.places)])

    return Plan(runs(), sum(sum(tokens.tolist()) for tokens in costs))


def forecast(
    task: ForecastTask, windows: Windows, tokens: Array, horizon: int, options: ForecastOptions
) -> Runs[Forecasts]:
    extras = Extras(options.mean or options.total, options.total, options.allow_negative)
    values = yield from task.quantiles(windows, tokens, horizon, (0.5, *options.levels), extras)
    if not is_plain(values):
        finite = np.asarray(np.isfinite(values).all(axis=(1, 2, 3)))
        message = "its forecast overflows. Shorten the horizon, or rescale the values."
        windows, values = windows.refuse(~finite, message), values[finite]
    return Forecasts.of(windows, values, options, task.spec.training_scale)


def draw_forecasts(pieces: Iterable[Answers], series: object) -> "Figure":
    from .plot import figure_of  # matplotlib is slow to import, and optional

    return figure_of(pieces, series)


FORECAST = Route(
    name="forecast",
    summary="Forecast sequences",
    serves="forecaster",
    item_fields=("sequences",),
    reply_field="forecasts",
    options=ForecastOptions,
    answer_schema=Forecast,
    reply_numbers=reply_numbers,
    plan=plan,
    evaluation=Backtesting,
    draw=draw_forecasts,
    add_totals=with_totals,
)
