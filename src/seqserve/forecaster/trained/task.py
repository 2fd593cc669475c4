"""Runs the forecasters that `seqserve train forecaster` makes."""

from pathlib import Path

import numpy as np

from ...core.arrays import Array, Floats, Tensors
from ...core.frequency import parse_frequency
from ...core.seasons import calendar_season
from ...core.windows import Windows, extended
from ...runtime.plan import Rows, Runs
from ..spec import ForecasterSpec
from ..task import ForecastTask
from .contract import LEVELS, ForecasterContract
from .covariates import log_gaps, panel_days, static_cells
from .warnings import warn_of_covariates

TOKEN_STEPS = 16  # reading or forecasting this many steps costs about as much as one token
MEDIAN = LEVELS.index(0.5)
SIDES = np.sign(np.array(LEVELS) - 0.5)[:, None, None]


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
            floored=contract.floored,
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
        warn_of_covariates(windows, contract, horizon)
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
                first = outputs["quantiles"]
                if self.contract.season is None:  # its own forecasts must not change the season
                    inputs["season"], key = outputs["seasons"], (channels, "later")
            inputs = self.continued(inputs, medians[-1], coming.get("future"))
        return self.rolled_quantiles(np.concatenate(medians, axis=1), first)[:, :, :horizon]

    def past_inputs(self, windows: Windows) -> Tensors:
        contract, panel, lengths = self.contract, windows.panel, windows.lengths.astype(np.int32)
        steps = max(lengths.tolist())
        inputs = {"values": windows.past(panel.values, steps), "lengths": lengths}
        if contract.season is None:
            inputs["calendar_season"] = np.full(len(windows), calendar_season(panel), np.int32)
        if contract.floored:  # `quantiles` sees the request's options, and floors them
            inputs["allow_negative"] = np.ones(len(windows), np.bool_)
        if contract.static:
            inputs["static"] = static_inputs(contract, windows)
        columns = [
            each.numbers(windows.past(panel.past[each.name], steps)) for each in contract.past
        ]
        if contract.gap:
            times = np.zeros(len(panel.values)) if panel.times is None else panel.times.instants
            columns.append(log_gaps(windows.past(times, steps)))
        for each in contract.future:
            columns.append(each.numbers(windows.past(panel.future[each.name], steps)))
        if contract.holidays:
            days = windows.past(panel_days(panel), steps)
            columns += list(np.moveaxis(contract.holidays.columns(days), 2, 0))
        return inputs | ({"covariates": np.stack(columns, axis=2)} if columns else {})

    def future_inputs(self, windows: Windows, horizon: int, steps: int) -> Tensors:
        """What is known in advance, over `steps` that cover the horizon with whole runs."""
        contract, inputs = self.contract, {}
        if contract.known:
            inputs["future"] = np.full((len(windows), steps, len(contract.known)), np.nan)
            for place, each in enumerate(contract.future):
                inputs["future"][:, :horizon, place] = each.numbers(
                    windows.ahead(each.name, horizon)
                )
        if contract.calendar or contract.holidays:
            if following := windows.following(steps):
                days = following.days
            else:
                days = np.full((len(windows), steps), np.nan)
            if contract.calendar:
                inputs["days"] = days
            if contract.holidays:
                inputs["future"][..., len(contract.future) :] = contract.holidays.columns(days)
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

    def rolled_quantiles(self, medians: Floats, first: Floats) -> Floats:
        """[windows, steps, channels] and the first run's [windows, levels, reach, channels].

        Later runs read smooth forecasts and would be too sure. So the variance goes on growing as
        it did over the first run, which is right both for a random walk and for noise around a
        cycle.
        """
        contract, reach = self.contract, self.contract.horizon
        with np.errstate(over="ignore", invalid="ignore"):  # the route refuses what overflows
            own = contract.scaled(first)
            variance = np.square(own - own[:, MEDIAN, None])
            growth = variance.mean(2, keepdims=True)
            if half := reach // 2:
                growth = (4 * (growth - variance[:, :, :half].mean(2, keepdims=True))).clip(0)
            grown = [variance + run * growth for run in range(medians.shape[1] // reach)]
            offsets = SIDES * np.sqrt(np.concatenate(grown, axis=2))
            rolled = contract.unscaled(contract.scaled(medians)[:, None] + offsets)
        rolled[:, :, :reach] = first
        return np.sort(rolled, axis=1)


def static_inputs(contract: ForecasterContract, windows: Windows) -> Floats:
    """[windows, columns]: the graph's input `static`."""
    return np.column_stack(
        [each.numbers(static_cells(windows, each.name)) for each in contract.static]
    )
