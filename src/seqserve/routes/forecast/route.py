"""From a request's panels to their forecasts."""

from collections.abc import Sequence

import numpy as np

from ...data.arrays import Array
from ...data.items import Inputs
from ...data.panel import Panel
from ...data.windows import Windows
from ...runtime.plan import Plan, Runs
from ..answers import Answers
from ..route import Route
from .answers import Forecast, Forecasts
from .checks import check_levels, checked_windows
from .options import Backtesting, ForecastOptions
from .task import ForecastTask


def reply_numbers(task: ForecastTask, inputs: Inputs[Panel], options: ForecastOptions) -> int:
    channels = sum(len(panel) * panel.values.shape[1] for panel in inputs.groups)
    return channels * (options.horizon or task.spec.horizon) * (1 + len(options.levels))


def plan(task: ForecastTask, inputs: Inputs[Panel], options: ForecastOptions) -> Plan[Answers]:
    horizon = options.horizon or task.spec.horizon
    check_levels(options.levels, task.spec.levels)
    groups = [checked_windows(task, panel, horizon, options.truncate) for panel in inputs.groups]
    groups = [windows for windows in groups if len(windows)]
    costs = [task.tokens(windows, horizon) for windows in groups]

    def runs() -> Runs[Answers]:
        found = []
        for windows, tokens in zip(groups, costs, strict=True):
            found.append((yield from forecast(task, windows, tokens, horizon, options.levels)))
        return Answers(inputs.roster, [each for each in found if len(each.places)])

    return Plan(runs(), sum(sum(tokens.tolist()) for tokens in costs))


def forecast(
    task: ForecastTask, windows: Windows, tokens: Array, horizon: int, levels: Sequence[float]
) -> Runs[Forecasts]:
    values = yield from task.quantiles(windows, tokens, horizon, (0.5, *levels))
    if not np.isfinite(values).all():
        finite = np.isfinite(values).all((1, 2, 3))
        message = "its forecast overflows. Shorten the horizon, or rescale the values."
        windows, values = windows.refuse(~finite, message), values[finite]
    return Forecasts(windows, tuple(levels), values, task.spec.training_scale)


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
    plotter="forecast.plot:save_plot",
)
