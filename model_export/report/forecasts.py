"""A forecaster's sections: backtest scores, some forecasts, and the covariates' effects."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from seqserve.core.arrays import Floats, Tensors
from seqserve.evaluate.backtest import Backtest, Hindcasts
from seqserve.forecaster.covariates import Covariate
from seqserve.forecaster.holidays import HOLIDAY_NAME
from seqserve.forecaster.trained import MEDIAN, TrainedTask
from seqserve.runtime.plan import Plan, Rows, Runs
from seqserve.task import Runner, Scores

from .charts import Chart, Line

FORECASTS = 200  # windows times channels
MOST_COVARIATES = 40
MOST_CATEGORIES = 16
EXAMPLES, WORST = 4, 2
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
    examples, worst = backtest.examples(model, EXAMPLES), backtest.worst(model, WORST)
    channels = examples.actual.shape[2]
    return {
        "scores": scores,
        "refit": isinstance(backtest, Validation) and backtest.refit,
        "effects": measure_covariate_effects(backtest, model),
        "examples": [
            draw_forecast(examples, each, each % channels) for each in range(len(examples.actual))
        ],
        "worst": [draw_forecast(worst, *each) for each in enumerate(find_worst_channels(worst))],
    }


def find_worst_channels(found: Hindcasts) -> list[int]:
    """For each window, the channel whose error is largest for the width of its band."""
    low, median, high = found.band.swapaxes(0, 1)
    errors = np.nansum(np.abs(found.actual - median), 1)
    return list((errors / (high - low).sum(1).clip(1e-12)).argmax(1).tolist())


def draw_forecast(found: Hindcasts, index: int, channel: int) -> Chart:
    windows, panel = found.windows, found.windows.panel
    low, median, high = found.band[index, :, :, channel]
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
