"""What each covariate does to a trained forecaster's forecasts of held-out steps."""

from typing import Any

import numpy as np

from seqserve.core.arrays import Floats, Tensors
from seqserve.forecaster.backtest.rolling import Backtest
from seqserve.forecaster.trained.covariates import Covariate
from seqserve.forecaster.trained.holidays import HOLIDAY_NAME
from seqserve.forecaster.trained.task import MEDIAN, TrainedTask
from seqserve.routes.task import Runner
from seqserve.runtime.plan import Plan, Rows, Runs

FORECASTS = 200  # windows times channels
MOST_COVARIATES = 40
MOST_CATEGORIES = 16


class Trials:
    """Forecasts of some windows, to compare with those from changed inputs."""

    def __init__(self, backtest: Backtest, model: Runner, task: TrainedTask) -> None:
        channels = backtest.panel.values.shape[1]
        windows = backtest.spread(max(2, FORECASTS // channels))
        self.model, self.rows = model, next(task.runs(windows, task.contract.horizon))
        self.actual = backtest.actual(windows)[:, : task.contract.horizon]
        self.scales = backtest.mase_scales[windows.series, None]
        self.usual = self.medians({})

    def medians(self, changed: Tensors) -> Floats:
        def runs() -> Runs[Floats]:
            rows = self.rows
            outputs = yield Rows(rows.inputs | changed, rows.count, rows.width, rows.key)
            return outputs["quantiles"][:, MEDIAN, : self.actual.shape[1]]

        return self.model.run(Plan(runs(), self.rows.tokens))

    def with_column(self, name: str, column: int, values: Floats | float) -> Tensors:
        array = self.rows.inputs[name].copy()
        array[..., column] = values
        return {name: array}

    def error_rise(self, columns: dict[str, int]) -> float | None:
        """Of MASE, when each window gets another's values in these columns of these inputs."""
        order = np.random.default_rng(0).permutation(self.rows.count)
        changed: Tensors = {}
        for name, column in columns.items():
            changed |= self.with_column(name, column, self.rows.inputs[name][order, ..., column])
        before, after = (
            float(np.nansum(np.abs(self.actual - each) / self.scales))
            for each in (self.usual, self.medians(changed))
        )
        return after / before - 1 if before else None

    def what_ifs(self, covariate: Covariate, column: int) -> list[tuple[str, float]]:
        """Changes to the coming values, each with the share by which it moves the forecasts."""

        def medians(values: Floats | float) -> Floats:
            return self.medians(self.with_column("future", column, values))

        coming, size = self.rows.inputs["future"][..., column], np.abs(self.usual).sum() or 1.0
        if covariate.categories is not None:
            plain = medians(0 if covariate.name != HOLIDAY_NAME else -1)
            names = covariate.categories[:MOST_CATEGORIES]
            changes = [(name, medians(place) - plain) for place, name in enumerate(names)]
        elif np.isin(coming[~np.isnan(coming)], (0, 1)).all():
            changes = [("1 in place of 0", medians(1) - medians(0))]
        else:
            changes = [
                (f"{covariate.std:.3g} higher", medians(coming + covariate.std) - self.usual)
            ]
        return [(name, float(change.sum() / size)) for name, change in changes]


def covariate_effects(backtest: Backtest, model: Runner) -> list[dict[str, Any]]:
    """A row for each covariate, from the one that the forecasts rely on most."""
    task = model.task
    if not isinstance(task, TrainedTask):
        return []
    contract = task.contract
    if not (contract.past or contract.static or contract.known):
        return []
    trials, rows = Trials(backtest, model, task), []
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
        what_ifs = trials.what_ifs(covariate, columns["future"]) if "future" in columns else []
        rise = trials.error_rise(columns)
        rows.append({"name": covariate.name, "role": role, "rise": rise, "what_ifs": what_ifs})
    return sorted(rows, key=lambda row: -(row["rise"] or 0))
