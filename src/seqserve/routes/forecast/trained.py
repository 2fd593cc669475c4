"""Runs the forecasters that `seqserve train forecaster` makes."""

from pathlib import Path

import numpy as np

from ...data.arrays import Array, Floats
from ...data.errors import brief
from ...data.frequency import parse_frequency
from ...runtime.plan import Rows
from .base import ForecastTask, Outline, Runs
from .contract import LEVELS, ForecasterContract, Tracks
from .covariates import encode
from .history import History
from .seasons import item_season

TOKEN_STEPS = 16  # reading or forecasting this many steps costs about as much as one token
LOG_DISTANCE = 12.0  # bounds the graph's logarithms


class TrainedTask(ForecastTask):
    kind = "forecaster"
    Contract = ForecasterContract
    contract: ForecasterContract

    def __init__(self, contract: ForecasterContract, folder: Path | None = None) -> None:
        super().__init__(contract, folder)
        self.outline = Outline(
            LEVELS,
            contract.context,
            horizon=contract.horizon,
            reach=contract.horizon,
            backtest_forecasts=100_000,
            columns=contract.columns,
            frequency=parse_frequency(contract.frequency) if contract.frequency else None,
            season=contract.season,
            seen=contract.seen,
        )
        calibration = contract.calibration
        self.factors = np.zeros((2, len(LEVELS), 1, 1))  # of the distances below and above
        self.factors[0, : len(calibration.below), 0, 0] = np.negative(calibration.below)
        self.factors[1, -len(calibration.above) :, 0, 0] = calibration.above[::-1]
        self.stretch = calibration.stretch(contract.horizon)[:, None]
        self.width = -(-(contract.context + contract.horizon) // TOKEN_STEPS)

    def probes(self) -> list[object]:
        example = self.contract.example
        return super().probes() if example is None else [example]

    def drift(self, history: History) -> Floats | None:
        contract = self.contract
        if not contract.mean:
            return None
        return np.asarray((np.nanmean(history.targets, 0) - contract.mean) / contract.std)

    def runs(self, history: History, horizon: int) -> Runs:
        contract, (steps, channels) = self.contract, history.targets.shape
        context, reach = contract.context, contract.horizon
        season = contract.season or item_season(history)
        history.warnings += self.doubts(history)
        ahead = -(-horizon // reach) * reach
        values = np.full((channels, context + ahead), np.nan)
        values[:, context - steps : context] = history.targets.T
        tracks = self.tracks(history, ahead)
        for start in range(0, ahead, reach):
            origin = start + context
            seen = tracks and Tracks(
                tracks.past[..., start:origin],
                tracks.future[..., start : origin + reach],
                tracks.calendar[..., start : start + reach],
            )
            inputs, base, unit = contract.inputs(
                values[:, start:origin], np.arange(channels), season, seen
            )
            output = (yield Rows(inputs, channels, self.width))["forecast"]
            values[:, origin : origin + reach] = base + unit * output[..., 0]
            if start == 0:
                logarithms = output[..., 1:].clip(-LOG_DISTANCE, LOG_DISTANCE).T
                distances = np.exp(logarithms) * self.stretch * unit.T  # [2, reach, channels]
        if horizon > reach:
            distances = rolled(distances, ahead // reach)
        offsets = self.factors * distances[:, None, :horizon]
        return np.asarray(values[:, context : context + horizon].T + offsets[0] + offsets[1])

    def tracks(self, history: History, ahead: int) -> Tracks | None:
        """One row, from `context` steps before the origin to `ahead` steps after it."""
        contract = self.contract
        if not (contract.past or contract.future or contract.gap or contract.calendar):
            return None
        steps = len(history) + ahead
        following = history.following(ahead) if contract.calendar else None

        def padded(track: Array) -> Array:
            blank = np.full((len(track), contract.context - len(history)), np.nan, np.float32)
            return np.concatenate([blank, track], axis=1)[None]

        return Tracks(
            padded(contract.past_track(history, steps)),
            padded(encode(contract.future, history.future, steps)),
            contract.calendar_track(following.wall if following else None, ahead)[None],
        )

    def doubts(self, history: History) -> list[str]:
        contract, found = self.contract, []
        if len(history) < max(3, contract.season or 0):
            found.append(f"{len(history)} step(s) show little, so the band may be too narrow.")
        for each in (*contract.past, *contract.future):
            if each.categories is not None:
                column = (history.past | history.future)[each.name]
                if unseen := set(column) - {*each.categories, None}:
                    found.append(
                        f"The model does not know {brief(sorted(unseen))} in {brief(each.name)}, "
                        "and counts that as missing."
                    )
        return found


def rolled(distances: Floats, runs: int) -> Floats:
    """[2, reach, channels] -> [2, runs * reach, channels], for a forecast that rolls forward.

    Later runs read smooth forecasts and would be too sure. So the variance goes on growing as it
    did over the first run, which is right both for a random walk and for noise around a cycle.
    """
    variance = np.square(distances)
    half = variance.shape[1] // 2
    growth = variance.mean(1, keepdims=True)
    if half:
        growth = (4 * (growth - variance[:, :half].mean(1, keepdims=True))).clip(0)
    grown: Floats = np.concatenate([variance + run * growth for run in range(runs)], axis=1)
    return np.sqrt(grown)
