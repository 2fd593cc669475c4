"""A trained forecaster's whole graph: raw values in, and quantiles in the user's units out."""

import json
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple

import numpy as np

from seqserve.core.arrays import Array, Floats, Tensors
from seqserve.forecaster.covariates import CYCLE_DAYS, Covariate
from seqserve.forecaster.trained import LEVELS, ForecasterContract

from ..classical import FLOOR, NEGATIVE_INPUT
from ..operator import Operator
from .base import Call, Framing, Inner, Port, T, series_inputs
from .forecast.covariates import (
    LOG_NUMBER,
    NUMBER,
    REGRESSIONS,
    SEASONAL_REGRESSIONS,
    TRACK_FEATURES,
)
from .forecast.guides import CLASSICAL_GUIDES, GUIDES
from .forecast.operators import BANDS, CHANNELS, FRAME, SEASON, STATIC


class Scaling(NamedTuple, Generic[T]):
    """The median is `base` plus `unit` times the network's. The band also grows by `widening`."""

    base: T
    unit: T
    widening: T


def track_table(covariates: Sequence[Covariate]) -> Floats:
    """[tracks, 4]: each one's column, mean and deviation, and its category or kind of number."""
    rows = [
        (column, each.mean, each.std, category)
        for column, each in enumerate(covariates)
        for category in (
            [LOG_NUMBER if each.log else NUMBER, *each.codes]
            if each.categories is None
            else range(len(each.categories))
        )
    ]
    return np.array(rows, np.float64).reshape(-1, 4)


class ForecasterFraming(Framing):
    def __init__(self, contract: ForecasterContract) -> None:
        self.contract = contract
        past = (*contract.past, *filter(None, [contract.gap]))
        self.tracks = track_table((*past, *contract.known))
        self.static_tracks = track_table(contract.static)
        self.log_unit = np.array([contract.log_unit]) if contract.log_unit else None
        self.cycle_days = np.array([CYCLE_DAYS[name] for name in contract.calendar], np.float64)
        self.sizes = {
            "context": contract.context,
            "horizon": contract.horizon,
            "season": (contract.seasonal and contract.season) or 1,
            "past_columns": len(past),
            "known_columns": len(contract.known),
            "past_tracks": len(track_table(past)),
            "known_tracks": len(track_table(contract.known)),
            "classical": int(contract.classical),
        }
        calibration = contract.calibration
        self.factors = calibration.factors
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
        known, classical = self.sizes["known_tracks"], self.contract.classical
        guides = GUIDES + CLASSICAL_GUIDES if classical else GUIDES
        regressions = REGRESSIONS if classical else SEASONAL_REGRESSIONS
        of_covariates = TRACK_FEATURES * known + regressions if known else 0
        return len(guides) + 2 * len(self.cycle_days) + of_covariates

    def _ports(self) -> tuple[dict[str, Port], dict[str, Port]]:
        contract, horizon = self.contract, self.contract.horizon
        targets = len(contract.columns.targets) if contract.columns else "targets"
        inputs = series_inputs(targets)
        outputs = {"quantiles": Port(np.float64, ["batch", len(LEVELS), horizon, targets])}
        if columns := self.sizes["past_columns"] + self.sizes["known_columns"]:
            inputs["covariates"] = Port(np.float64, ["batch", "steps", columns])
        if contract.static:
            inputs["static"] = Port(np.float64, ["batch", len(contract.static)])
        if contract.floored:
            inputs |= NEGATIVE_INPUT
        if contract.known:
            inputs["future"] = Port(np.float64, ["batch", horizon, len(contract.known)])
        if contract.calendar:
            undated = np.full((1, horizon), np.nan)
            inputs["days"] = Port(np.float64, ["days_rows", horizon], undated)
        if contract.season is None:
            for name in ("season", "calendar_season"):
                inputs[name] = Port(np.int32, [f"{name}_rows"], np.zeros(1, np.int32))
            outputs["seasons"] = Port(np.int32, ["batch"])
        return inputs, outputs

    def around(self, call: Call[T], network: Inner[T], inputs: Mapping[str, T]) -> dict[str, T]:
        contract, seasons = self.contract, self._seasons(call, inputs)
        framed, scaling = self._frame(call, inputs, seasons)
        if len(contract.mean) > 1:
            framed["channels"], groups = call(CHANNELS, scaling.unit)
            if contract.mixed:
                framed["groups"] = groups
        forecast = network(framed)["forecast"]
        (quantiles,) = call(BANDS, forecast, *scaling, self.factors, self.stretch, self.log_unit)
        if contract.floored:
            allowed = np.zeros(1, np.bool_) if contract.sparse else inputs["allow_negative"]
            history = inputs["values"], inputs["lengths"]
            (quantiles,) = call(FLOOR, *history, quantiles, allowed, context=contract.context)
        return {"quantiles": quantiles} | ({} if seasons is None else {"seasons": seasons})

    def frame(self, inputs: Tensors) -> tuple[Tensors, Scaling[Floats]]:
        """For training: the network's inputs, and their scaling as [rows, horizon or 1].

        A row is one channel. The caller adds `channels` and `groups`.
        """
        inputs = self.with_defaults(inputs)
        seasons = self._seasons(Operator.run, inputs)
        framed, scaling = self._frame(Operator.run, inputs, seasons)
        return framed, Scaling(*(each.reshape(scaling.unit.size, -1) for each in scaling))

    def in_network_units(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        _, (base, unit, _) = self.frame(inputs)
        items, _, _, targets = outputs["quantiles"].shape

        def by_step(rows: Array) -> Array:
            return rows.reshape(items, 1, targets, -1).mT

        scale = by_step(np.where(unit > 0, unit, np.abs(base[:, :1]) + 1))
        return {"quantiles": (self.contract.scaled(outputs["quantiles"]) - by_step(base)) / scale}

    def _seasons(self, call: Call[T], inputs: Mapping[str, T]) -> T | None:
        if self.contract.season:
            return None
        operands = (inputs[name] for name in SEASON.inputs)
        return call(SEASON, *operands, context=self.contract.context)[0]

    def _frame(
        self, call: Call[T], inputs: Mapping[str, T], seasons: T | None
    ) -> tuple[dict[str, T], Scaling[T]]:
        history, covariates, future, *scaling = call(
            FRAME,
            inputs["values"],
            inputs["lengths"],
            seasons,
            inputs.get("covariates"),
            inputs.get("future"),
            self.tracks if len(self.tracks) else None,
            inputs.get("days"),
            self.cycle_days if len(self.cycle_days) else None,
            self.log_unit,
            **self.sizes,
        )
        framed = {"history": history, "future": future}
        if len(self.tracks):
            framed["covariates"] = covariates
        if self.contract.static:
            (framed["static"],) = call(STATIC, inputs["static"], self.static_tracks, scaling[1])
        return framed, Scaling(*scaling)
