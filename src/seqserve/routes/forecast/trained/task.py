"""Runs the forecasters that `seqserve train forecaster` makes."""

from pathlib import Path

import numpy as np

from ....data.arrays import Array, Floats, Tensors
from ....data.errors import brief
from ....data.frequency import parse_frequency
from ....data.seasons import calendar_season
from ....data.windows import Windows, extended
from ....runtime.plan import Rows, Runs
from ..spec import ForecasterSpec
from ..task import ForecastTask
from .contract import LEVELS, ForecasterContract
from .covariates import Covariate, log_gaps, wall_days

TOKEN_STEPS = 16  # reading or forecasting this many steps costs about as much as one token
MEDIAN = LEVELS.index(0.5)


class TrainedTask(ForecastTask):
    kind = "forecaster"
    Contract = ForecasterContract
    contract: ForecasterContract

    def __init__(self, contract: ForecasterContract, folder: Path | None = None) -> None:
        super().__init__(contract, folder)
        self.spec = ForecasterSpec(
            LEVELS,
            contract.context,
            horizon=contract.horizon,
            reach=contract.horizon,
            backtest_forecasts=100_000,
            columns=contract.columns,
            frequency=parse_frequency(contract.frequency) if contract.frequency else None,
            season=contract.season,
            seen=contract.seen,
            training_scale=(contract.mean, contract.std) if contract.mean else None,
        )
        self.channel_tokens = -(-(contract.context + contract.horizon) // TOKEN_STEPS)

    def probes(self) -> list[object]:
        example = self.contract.example
        return super().probes() if example is None else [example]

    def tokens(self, windows: Windows, horizon: int) -> Array:
        runs = -(-horizon // self.contract.horizon)
        return np.full(len(windows), runs * self.channel_tokens * windows.panel.values.shape[1])

    def check(self, windows: Windows, horizon: int) -> Windows:
        contract, lengths = self.contract, windows.lengths
        windows.warn(
            "short",
            lengths < max(3, contract.season or 0),
            lambda each: f"{lengths[each]} step(s) show little, so the band may be too narrow.",
        )
        for covariate in (*contract.past, *contract.future):
            if covariate.categories is not None:
                warn_of_new_categories(windows, covariate, horizon)
        return windows

    def runs(self, windows: Windows, horizon: int) -> Runs[Floats]:
        reach, channels = self.contract.horizon, windows.panel.values.shape[1]
        count, width = len(windows), channels * self.channel_tokens
        steps = -(-horizon // reach) * reach
        inputs, ahead = self.past_inputs(windows), self.future_inputs(windows, horizon, steps)
        if steps == reach:
            outputs = yield Rows(inputs | ahead, count, width, channels)
            return outputs["quantiles"][:, :, :horizon]

        medians, key = [], (channels, "first")
        for start in range(0, steps, reach):
            coming = {name: each[:, start : start + reach].copy() for name, each in ahead.items()}
            outputs = yield Rows(inputs | coming, count, width, key)
            medians.append(outputs["quantiles"][:, MEDIAN])
            if start == 0:
                distances = outputs["distances"]
                if self.contract.season is None:  # its own forecasts must not change the season
                    inputs["season"], key = outputs["seasons"], (channels, "later")
            inputs = self.continued(inputs, medians[-1], coming.get("future"))
        return self.rolled_quantiles(np.concatenate(medians, axis=1), distances)[:, :, :horizon]

    def past_inputs(self, windows: Windows) -> Tensors:
        contract, panel, lengths = self.contract, windows.panel, windows.lengths.astype(np.int32)
        steps = max(lengths.tolist())
        inputs = {"values": windows.past(panel.values, steps), "lengths": lengths}
        if contract.season is None:
            inputs["calendar_season"] = np.full(len(windows), calendar_season(panel), np.int32)
        columns = [
            each.numbers(windows.past(panel.past[each.name], steps)) for each in contract.past
        ]
        if contract.gap:
            times = np.zeros(len(panel.values)) if panel.times is None else panel.times.instants
            columns.append(log_gaps(windows.past(times, steps)))
        for each in contract.future:
            columns.append(each.numbers(windows.past(panel.future[each.name], steps)))
        return inputs | ({"covariates": np.stack(columns, axis=2)} if columns else {})

    def future_inputs(self, windows: Windows, horizon: int, steps: int) -> Tensors:
        """What is known in advance, over `steps` that cover the horizon with whole runs."""
        contract, inputs = self.contract, {}
        if contract.future:
            inputs["future"] = np.full((len(windows), steps, len(contract.future)), np.nan)
            for place, each in enumerate(contract.future):
                inputs["future"][:, :horizon, place] = each.numbers(
                    windows.ahead(each.name, horizon)
                )
        if contract.calendar:
            if following := windows.following(steps):
                inputs["days"] = wall_days(following.times).reshape(-1, steps)[following.which]
            else:
                inputs["days"] = np.full((len(windows), steps), np.nan)
        return inputs

    def continued(self, inputs: Tensors, median: Floats, future: Floats | None) -> Tensors:
        """The next run's inputs, whose history ends with this run's forecast."""
        context, lengths = self.contract.context, inputs["lengths"]
        values, longer = extended(inputs["values"], lengths, median, context)
        later = inputs | {"values": values, "lengths": longer}
        if "covariates" in inputs:
            more = np.full((*median.shape[:2], inputs["covariates"].shape[2]), np.nan)
            if future is not None:
                more[..., -future.shape[2] :] = future
            later["covariates"], _ = extended(inputs["covariates"], lengths, more, context)
        return later

    def rolled_quantiles(self, medians: Floats, distances: Floats) -> Floats:
        """[windows, steps, channels] and the first run's [windows, 2, reach, channels].

        Later runs read smooth forecasts and would be too sure. So the variance goes on growing as
        it did over the first run, which is right both for a random walk and for noise around a
        cycle.
        """
        calibration, reach = self.contract.calibration, self.contract.horizon
        with np.errstate(over="ignore", invalid="ignore"):  # the route refuses what overflows
            variance = np.square(distances)
            growth = variance.mean(2, keepdims=True)
            if half := reach // 2:
                growth = (4 * (growth - variance[:, :, :half].mean(2, keepdims=True))).clip(0)
            grown = [variance + run * growth for run in range(medians.shape[1] // reach)]
            spread, median = np.sqrt(np.concatenate(grown, axis=2)), medians[:, None]
            below = median - np.array(calibration.below)[:, None, None] * spread[:, :1]
            above = median + np.array(calibration.above)[::-1, None, None] * spread[:, 1:]
        return np.sort(np.concatenate([below, median, above], axis=1), axis=1)


def warn_of_new_categories(windows: Windows, covariate: Covariate, horizon: int) -> None:
    panel, name = windows.panel, covariate.name
    known = {*(covariate.categories or ()), None}
    column = panel.past[name] if name in panel.past else panel.future[name]
    coming = windows.ahead(name, horizon) if name in panel.future else np.empty((len(windows), 0))
    if known.issuperset(column.tolist()) and known.issuperset(coming.ravel().tolist()):
        return
    parts = zip(windows.starts, windows.origins, coming, strict=True)
    new = [{*column[start:origin], *ahead} - known for start, origin, ahead in parts]
    windows.warn(
        "new category",
        np.array([bool(each) for each in new]),
        lambda each: (
            f"The model does not know {brief(sorted(new[each]))} in {brief(name)}, "
            "and counts that as missing."
        ),
    )
