"""A trained forecaster's whole graph: raw values in, and quantiles in the user's units out."""

import json
from collections.abc import Mapping, Sequence

import numpy as np

from seqserve.data.arrays import Array, Floats, Tensors
from seqserve.routes.forecast.trained.contract import LEVELS, ForecasterContract
from seqserve.routes.forecast.trained.covariates import CYCLE_DAYS, Covariate

from ..operator import Operator
from .base import Call, Framing, Inner, Port, T, series_inputs
from .forecast.covariates import REGRESSIONS, TRACK_FEATURES
from .forecast.guides import GUIDES
from .forecast.operators import BANDS, CHANNELS, FRAME, SEASON


def track_table(covariates: Sequence[Covariate]) -> Floats:
    """[tracks, 4]: each one's column, mean and deviation, and its category or -1 for a number."""
    rows = [
        (column, each.mean, each.std, category)
        for column, each in enumerate(covariates)
        for category in ([-1] if each.categories is None else range(len(each.categories)))
    ]
    return np.array(rows, np.float64).reshape(-1, 4)


class ForecasterFraming(Framing):
    def __init__(self, contract: ForecasterContract) -> None:
        self.contract = contract
        past = (*contract.past, *filter(None, [contract.gap]))
        self.tracks = track_table((*past, *contract.future))
        self.cycle_days = np.array([CYCLE_DAYS[name] for name in contract.calendar], np.float64)
        self.sizes = {
            "context": contract.context,
            "horizon": contract.horizon,
            "season": contract.season or 1,
            "past_columns": len(past),
            "known_columns": len(contract.future),
            "past_tracks": len(track_table(past)),
            "known_tracks": len(track_table(contract.future)),
        }
        calibration = contract.calibration
        # The distances are never negative, so sorted factors give sorted quantiles.
        self.factors = np.sort([*np.negative(calibration.below), 0.0, *calibration.above])
        self.stretch = np.asarray(calibration.stretch(contract.horizon), np.float64)
        self.inputs, self.outputs = self._ports()
        self.metadata = {"levels": json.dumps(LEVELS)}

    @property
    def covariate_features(self) -> int:
        """Of each step in the network's input `covariates`."""
        return TRACK_FEATURES * len(self.tracks)

    @property
    def future_features(self) -> int:
        """Of each step in the network's input `future`."""
        known = self.sizes["known_tracks"]
        of_covariates = TRACK_FEATURES * known + REGRESSIONS if known else 0
        return len(GUIDES) + 2 * len(self.cycle_days) + of_covariates

    def _ports(self) -> tuple[dict[str, Port], dict[str, Port]]:
        contract, horizon = self.contract, self.contract.horizon
        targets = len(contract.columns.targets) if contract.columns else "targets"
        inputs = series_inputs(targets)
        outputs = {
            "quantiles": Port(np.float64, ["batch", len(LEVELS), horizon, targets]),
            "distances": Port(np.float64, ["batch", 2, horizon, targets]),
        }
        if columns := self.sizes["past_columns"] + self.sizes["known_columns"]:
            inputs["covariates"] = Port(np.float64, ["batch", "steps", columns])
        if contract.future:
            inputs["future"] = Port(np.float64, ["batch", horizon, len(contract.future)])
        if contract.calendar:
            undated = np.full((1, horizon), np.nan)
            inputs["days"] = Port(np.float64, ["days_rows", horizon], undated)
        if contract.season is None:
            for name in ("season", "calendar_season"):
                inputs[name] = Port(np.int32, [f"{name}_rows"], np.zeros(1, np.int32))
            outputs["seasons"] = Port(np.int32, ["batch"])
        return inputs, outputs

    def around(self, call: Call[T], network: Inner[T], inputs: Mapping[str, T]) -> dict[str, T]:
        seasons = self._seasons(call, inputs)
        framed, base, unit = self._frame(call, inputs, seasons)
        if len(self.contract.mean) > 1:
            framed["channels"], groups = call(CHANNELS, unit)
            if self.contract.mixed:
                framed["groups"] = groups
        forecast = network(framed)["forecast"]
        quantiles, distances = call(BANDS, forecast, base, unit, self.factors, self.stretch)
        outputs = {"quantiles": quantiles, "distances": distances}
        return outputs if seasons is None else outputs | {"seasons": seasons}

    def frame(self, inputs: Tensors) -> tuple[Tensors, Floats, Floats]:
        """For training: the network's inputs, the base [rows, horizon] and the unit [rows, 1].

        A row is one channel. The caller adds `channels` and `groups`.
        """
        inputs = self.with_defaults(inputs)
        seasons = self._seasons(Operator.run, inputs)
        framed, base, unit = self._frame(Operator.run, inputs, seasons)
        return framed, base.reshape(-1, self.contract.horizon), unit.reshape(-1, 1)

    def in_network_units(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        _, base, unit = self.frame(inputs)
        items, _, _, targets = outputs["quantiles"].shape

        def by_step(rows: Array) -> Array:
            return rows.reshape(items, 1, targets, -1).mT

        scale = by_step(np.where(unit > 0, unit, 1))
        return {
            "quantiles": (outputs["quantiles"] - by_step(base)) / scale,
            "distances": outputs["distances"] / scale,
        }

    def _seasons(self, call: Call[T], inputs: Mapping[str, T]) -> T | None:
        if self.contract.season:
            return None
        operands = (inputs[name] for name in SEASON.inputs)
        return call(SEASON, *operands, context=self.contract.context)[0]

    def _frame(
        self, call: Call[T], inputs: Mapping[str, T], seasons: T | None
    ) -> tuple[dict[str, T], T, T]:
        history, covariates, future, base, unit = call(
            FRAME,
            inputs["values"],
            inputs["lengths"],
            seasons,
            inputs.get("covariates"),
            inputs.get("future"),
            self.tracks if len(self.tracks) else None,
            inputs.get("days"),
            self.cycle_days if len(self.cycle_days) else None,
            **self.sizes,
        )
        framed = {"history": history, "future": future}
        if len(self.tracks):
            framed["covariates"] = covariates
        return framed, base, unit
