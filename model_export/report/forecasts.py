"""A forecaster's sections: backtest scores, some forecasts, and the covariates' effects."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seqserve.core.arrays import Floats, Tensors
from seqserve.core.windows import Windows
from seqserve.evaluate.backtest import Backtest
from seqserve.evaluate.metrics import NumberRows, mase
from seqserve.forecaster.covariates import Covariate
from seqserve.forecaster.holidays import HOLIDAY_NAME
from seqserve.forecaster.trained import MEDIAN, TrainedTask
from seqserve.runtime.plan import Plan, Rows, Runs
from seqserve.task import Runner, Scores

from .charts import Chart, Line

FORECASTS = 200  # windows times channels
MOST_COVARIATES = 40
MOST_CATEGORIES = 16
EXAMPLES, WORST, CANDIDATES = 4, 2, 500
HISTORY_STEPS = 60  # at least; or else three horizons


class CovariateTrials:
    """Forecasts of some windows, to compare with those from changed inputs."""

    def __init__(self, backtest: Backtest, model: Runner, task: TrainedTask) -> None:
        channels = backtest.panel.values.shape[1]
        windows = backtest.spread(max(2, FORECASTS // channels))
        self.model, self.rows = model, next(task.runs(windows, task.contract.horizon))
        self.actual = backtest.actual(windows)[:, : task.contract.horizon]
        self.scales = backtest.mase_scales[windows.series, None]
        self.usual = self.forecast_medians({})

    def forecast_medians(self, changed: Tensors) -> Floats:
        def runs() -> Runs[Floats]:
            rows = self.rows
            outputs = yield Rows(rows.inputs | changed, rows.count, rows.width, rows.key)
            return outputs["quantiles"][:, MEDIAN, : self.actual.shape[1]]

        return self.model.run(Plan(runs(), self.rows.tokens))

    def replace_column(self, name: str, column: int, values: Floats | float) -> Tensors:
        array = self.rows.inputs[name].copy()
        array[..., column] = values
        return {name: array}

    def measure_error_rise(self, columns: dict[str, int]) -> float | None:
        """The share by which MASE rises when these columns are shuffled between windows."""
        order = np.random.default_rng(0).permutation(self.rows.count)
        changed: Tensors = {}
        for name, column in columns.items():
            changed |= self.replace_column(name, column, self.rows.inputs[name][order, ..., column])
        before, after = (
            float(np.nansum(np.abs(self.actual - each) / self.scales))
            for each in (self.usual, self.forecast_medians(changed))
        )
        return after / before - 1 if before else None

    def try_changes(self, covariate: Covariate, column: int) -> list[tuple[str, float]]:
        """Changes to the coming values, each with the share by which it moves the forecasts."""

        def forecast_medians(values: Floats | float) -> Floats:
            return self.forecast_medians(self.replace_column("future", column, values))

        coming, size = self.rows.inputs["future"][..., column], np.abs(self.usual).sum() or 1.0
        if covariate.categories is not None:
            plain = forecast_medians(0 if covariate.name != HOLIDAY_NAME else -1)
            names = covariate.categories[:MOST_CATEGORIES]
            changes = [(name, forecast_medians(place) - plain) for place, name in enumerate(names)]
        elif np.isin(coming[~np.isnan(coming)], (0, 1)).all():
            changes = [("1 in place of 0", forecast_medians(1) - forecast_medians(0))]
        else:
            changes = [
                (
                    f"{covariate.std:.3g} higher",
                    forecast_medians(coming + covariate.std) - self.usual,
                )
            ]
        return [(name, float(change.sum() / size)) for name, change in changes]


def measure_covariate_effects(backtest: Backtest, model: Runner) -> list[dict[str, Any]]:
    """A row for each covariate, from the one that the forecasts rely on most."""
    task = model.task
    if not isinstance(task, TrainedTask):
        return []
    contract = task.contract
    if not (contract.past or contract.static or contract.known):
        return []
    trials, rows = CovariateTrials(backtest, model, task), []
    first_known = len(contract.past) + bool(contract.gap)
    roles = [
        *(
            (each, "known in advance", {"future": place, "covariates": first_known + place})
            for place, each in enumerate(contract.known)
        ),
        *((each, "static", {"static": place}) for place, each in enumerate(contract.static)),
        *((each, "past", {"covariates": place}) for place, each in enumerate(contract.past)),
    ]
    for covariate, role, columns in roles[:MOST_COVARIATES]:
        what_ifs = trials.try_changes(covariate, columns["future"]) if "future" in columns else []
        rise = trials.measure_error_rise(columns)
        rows.append({"name": covariate.name, "role": role, "rise": rise, "what_ifs": what_ifs})
    return sorted(rows, key=lambda row: -(row["rise"] or 0))


@dataclass(kw_only=True)
class Validation(Backtest):
    """A trainer's backtest, with the model as it was before it had seen these steps."""

    model: Runner
    scores: Scores  # of that model
    refit: bool  # the final model has seen them


def build_forecast_section(
    backtest: Backtest, model: Runner, scores: Scores | None
) -> dict[str, Any]:
    """Scores and charts from before any refit. `scores` are those of `model`, the final one."""
    if isinstance(backtest, Validation):
        model, scores = backtest.model, backtest.scores
    shown, worst = backtest.spread(EXAMPLES), find_worst_windows(backtest, model)
    examples, mistakes = backtest.forecast(model, shown), backtest.forecast(model, worst)
    channels, furthest = examples.actual.shape[2], find_worst_channels(mistakes)
    return {
        "scores": scores,
        "refit": isinstance(backtest, Validation) and backtest.refit,
        "effects": measure_covariate_effects(backtest, model),
        "examples": [draw_forecast(shown, examples, n, n % channels) for n in range(len(shown))],
        "worst": [draw_forecast(worst, mistakes, *each) for each in enumerate(furthest)],
    }


def find_worst_windows(backtest: Backtest, model: Runner) -> Windows:
    """Finds the forecasts with the largest scaled error, among some that do not overlap."""
    windows = replace(backtest, stride=max(backtest.stride, backtest.horizon)).spread(CANDIDATES)
    errors = np.nan_to_num(mase(backtest.forecast(model, windows))[0]).mean((1, 2))
    return windows.take(np.argsort(errors)[::-1][:WORST])


def find_worst_channels(found: NumberRows) -> list[int]:
    """For each window, the channel whose error is largest for the width of its band."""
    assert found.band is not None
    widths = (found.band[1] - found.band[0]).sum(1).clip(1e-12)
    return list((np.nansum(np.abs(found.error), 1) / widths).argmax(1).tolist())


def draw_forecast(windows: Windows, found: NumberRows, index: int, channel: int) -> Chart:
    assert found.band is not None
    panel, median = windows.panel, found.point[index, :, channel]
    low, high = found.band[:, index, :, channel]
    origin = windows.origins[index]
    history = panel.values[windows.starts[index] : origin, channel]
    past = history[-max(3 * len(median), HISTORY_STEPS) :]
    ahead = np.arange(1, len(median) + 1)
    lines = [
        Line(np.hstack([ahead, ahead[::-1]]), np.hstack([low, high[::-1]]), "band", "10% to 90%"),
        Line(np.arange(1 - len(past), 1), past, "plain", "history"),
        Line(ahead, found.actual[index, :, channel], "second", "actual"),
        Line(ahead, median, "first", "forecast"),
    ]
    names = windows.id(index), panel.names[channel] if panel.names else None
    title = ": ".join(str(name) for name in names if name is not None)
    last = panel.times.label(origin - 1) if panel.times else "the last one known"
    return Chart(title, f"steps after {last}", lines, counted=True)
