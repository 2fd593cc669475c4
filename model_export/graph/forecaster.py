"""A trained forecaster's whole graph: raw values in, and quantiles in the user's units out."""

import json
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple

import numpy as np

from seqserve.core.arrays import Array, Floats, Tensors
from seqserve.forecaster.covariates import CYCLE_DAYS, Covariate
from seqserve.forecaster.trained import LEVELS, ForecasterContract

from .builder import Builder, Expr, Operator, Port, Value, concat
from .classical import CHOOSE_SEASON, FLOOR, LONGEST, NEGATIVE_INPUT, Window
from .framing import Call, Framing, Inner, T, declare_series_inputs
from .guides import (
    CLASSICAL_GUIDES,
    GUIDES,
    LIMIT,
    LOG_NUMBER,
    NUMBER,
    REGRESSIONS,
    SEASONAL_REGRESSIONS,
    TRACK_FEATURES,
    SeasonalWindow,
    encode_calendar,
    encode_tracks,
    inverse_sinh,
    make_track_features,
    regress_on_covariates,
    spread_per_item,
    take_newest_steps,
)
from .profiles import PROFILE_FEATURES, PROFILES

FEW_STEPS, FEW_CYCLES = 64, 5
ROUNDING = 1e-9  # of a window's range


def choose_item_seasons(
    graph: Builder,
    values: Value,
    lengths: Value,
    found: Value,
    season: Value,
    calendar_season: Value,
    *,
    context: int,
) -> list[Value]:
    """Gives each item's `season`, or where that is 0, the commonest cycle of its channels: int32.

    `found` is what `choose_season` gives with no calendar. It needs evidence against noise, which
    a few steps cannot give. So a short channel that repeats exactly counts as a cycle too, and a
    series with a few noisy cycles keeps its `calendar_season`.
    """
    length = spread_per_item(graph, lengths).at_most(context)
    own = Expr(graph, found).cast().unsqueeze(2)
    repeat = find_repeat(Window(graph, values, lengths, min(context, FEW_STEPS)))
    own = (own.equals(1) & (length <= FEW_STEPS)).where(repeat, own).transpose(0, 2, 1)
    voted = (own > 1).cast().scatter(own - 1, LONGEST).op("ArgMax", axis=-1).cast() + 1
    given, usual = spread_per_item(graph, season), spread_per_item(graph, calendar_season)
    few_cycles = (usual < length) & (length < FEW_CYCLES * usual)
    chosen = (given > 0).where(given, (voted.equals(1) & few_cycles).where(usual, voted))
    return [chosen.op("Squeeze", [1, 2]).cast(np.int32).value]


def find_repeat(window: Window) -> Expr:
    """Finds the shortest lag at which each channel repeats itself exactly, or 1."""
    x, lags = (window.known > 0).where(window.x, np.nan), np.arange(1, FEW_STEPS // 2 + 1)
    earlier = (window.last - window.age - lags[:, None]).op("Reshape", [-1])
    changes = x.unsqueeze(2) - x.at(earlier).op("Reshape", [0, 0, len(lags), -1])
    distance, pairs = (
        each.sum().op("Squeeze", [-1])
        for each in (abs(changes).fill_missing(), changes.mark_seen())
    )
    return ((distance < ROUNDING) & (pairs >= lags)).cast().op("ArgMax", axis=-1).cast() + 1


HISTORY_FEATURES = 3
LOG_DISTANCE = 12.0  # bounds the network's logarithms


def frame_windows(
    graph: Builder,
    values: Value,
    lengths: Value,
    seasons: Value | None,
    covariates: Value | None,
    future: Value | None,
    tracks: Value | None,
    days: Value | None,
    cycle_days: Value | None,
    log_unit: Value | None,
    *,
    context: int,
    horizon: int,
    season: int,
    past_columns: int,
    known_columns: int,
    past_tracks: int,
    known_tracks: int,
    classical: int,
) -> list[Value]:
    """Makes what the network reads, and the base and the unit of its output.

    `seasons` overrides `season`. `covariates` and `tracks` hold the past ones, then those known in
    advance. With `log_unit` [1], each value becomes asinh(value / log_unit) first.

    The outputs are the history [rows, context, 3], the covariates' features [rows, context, 3 *
    tracks] and the features of the horizon [rows, horizon, n], all float32, then the base [batch,
    targets, horizon], the unit [batch, targets], and the band's widening [batch, targets].
    """
    if log_unit:
        values = inverse_sinh(Expr(graph, values) / Expr(graph, log_unit)).value
    raw = take_newest_steps(graph, values, lengths, context)
    period = (
        spread_per_item(graph, seasons) if seasons else raw.wrap_term(np.full((1, 1, 1), season))
    )
    window = SeasonalWindow(raw, period, context, horizon)
    history = window.history()

    def for_targets(shared: Expr) -> Expr:
        return shared.unsqueeze(1).broadcast(history, 2)

    side, ahead = (
        [],
        [window.guides(Window(graph, values, lengths, context) if classical else None)],
    )
    if days and cycle_days:
        ahead.append(for_targets(encode_calendar(Expr(graph, days), Expr(graph, cycle_days))))
    if covariates and tracks:
        columns, table = take_newest_steps(graph, covariates, lengths, context), Expr(graph, tracks)
        if past_tracks:
            past = encode_tracks(columns, table.slice(0, past_tracks, axis=0))
            side.append(for_targets(make_track_features(past, context)))
        if future and known_tracks:
            so_far = columns.slice(past_columns, past_columns + known_columns, axis=1)
            joined = concat([so_far, Expr(graph, future).transpose(0, 2, 1)])
            rows = table.slice(past_tracks, past_tracks + known_tracks, axis=0)
            known = encode_tracks(joined, rows, past_columns)
            found = for_targets(make_track_features(known, context))
            side.append(found.slice(0, context, axis=2))
            ahead.append(found.slice(context, context + horizon, axis=2))
            target, level = window.x / window.error, bool(classical)
            ahead.append(
                regress_on_covariates(target, known, period, context, horizon, with_level=level)
            )

    framed = [flatten_rows(history), flatten_rows(concat(side or [history.slice(0, 0)]))]
    framed.append(flatten_rows(concat(ahead)))
    widening = window.recent_error().sqrt() if classical else 0 * window.error + 1
    factors = (each.op("Squeeze", [2]).value for each in (window.unit(), widening))
    return [*framed, window.base().value, *factors]


def flatten_rows(x: Expr) -> Value:
    """Reshapes [batch, targets, steps, features] to float32 [rows, steps, features]."""
    graph = x.graph
    rows = graph.op("Mul", graph.size(x.value, 0), graph.size(x.value, 1))
    shape = graph.op("Concat", rows, graph.op("Shape", x.value, start=2), axis=0)
    return graph.op("Reshape", x.cast(np.float32).value, shape, allowzero=1)


def number_channels(graph: Builder, unit: Value) -> list[Value]:
    """Gives each row's place among the targets, int32 [rows, 1], and its item, int32 [rows]."""
    items, places = graph.op("Unsqueeze", graph.count(unit, 0), [1]), graph.count(unit, 1)
    shape = graph.op("Shape", unit)
    return [
        graph.op("Reshape", graph.op("Expand", graph.cast(each, np.int32), shape), flat)
        for each, flat in ((places, [-1, 1]), (items, [-1]))
    ]


def encode_static(graph: Builder, columns: Value, tracks: Value, unit: Value) -> list[Value]:
    """Encodes each item's `columns` as float32 [rows, 1, tracks]; 0 where missing."""
    encoded = encode_tracks(Expr(graph, columns).unsqueeze(2), Expr(graph, tracks))
    shared = encoded.fill_missing().clip_size(LIMIT / 2).transpose(0, 2, 1).unsqueeze(1)
    return [flatten_rows(shared.broadcast(Expr(graph, unit).unsqueeze(2, 3), 2))]


def make_quantiles(
    graph: Builder,
    forecast: Value,
    base: Value,
    unit: Value,
    widening: Value,
    factors: Value,
    stretch: Value,
    log_unit: Value | None,
) -> list[Value]:
    """Turns the network's output into quantiles [batch, levels, horizon, targets].

    `forecast` [rows, horizon, 3] holds the median and the log distances. A quantile lies at its
    factor times the distance below where that is negative, and else times the distance above.
    """
    shape = graph.op("Concat", graph.op("Shape", base), [3], axis=0)
    outputs = Expr(graph, graph.op("Reshape", forecast, shape, allowzero=1)).cast()
    outputs = outputs.transpose(0, 3, 2, 1)  # [batch, 3, horizon, targets]
    scale = Expr(graph, unit).unsqueeze(1, 2)
    naive = Expr(graph, base).transpose(0, 2, 1).unsqueeze(1)
    median = naive + scale * outputs.slice(0, 1, axis=1)
    logarithms = outputs.slice(1, 3, axis=1).clip_size(LOG_DISTANCE)
    distances = logarithms.op("Exp") * Expr(graph, stretch).unsqueeze(1) * scale
    distances *= Expr(graph, widening).unsqueeze(1, 2)
    multiples = Expr(graph, factors).unsqueeze(1, 2)
    sides = (Expr(graph, factors) >= 0).cast(np.int64)
    quantiles = median + multiples * distances.op("Gather", sides, axis=1)
    if log_unit:
        power = quantiles.op("Exp")
        quantiles = Expr(graph, log_unit) * (power - 1 / power) / 2
    return [quantiles.value]


SEASON = Operator("ItemSeasonV1", choose_item_seasons)
FRAME = Operator("ForecastFrameV1", frame_windows)
CHANNELS = Operator("ForecastChannelsV1", number_channels)
STATIC = Operator("ForecastStaticV1", encode_static)
BANDS = Operator("ForecastBandsV1", make_quantiles)


class Scaling(NamedTuple, Generic[T]):
    """What turns the network's output into the user's units.

    The median is `base` plus `unit` times the network's. The band also grows by `widening`.
    """

    base: T
    unit: T
    widening: T


def tabulate_tracks(covariates: Sequence[Covariate]) -> Floats:
    """Tabulates [tracks, 4]: the column, mean, deviation, and category or kind of number."""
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
        self.tracks = tabulate_tracks((*past, *contract.known))
        self.static_tracks = tabulate_tracks(contract.static)
        self.log_unit = np.array([contract.log_unit]) if contract.log_unit else None
        self.cycle_days = np.array([CYCLE_DAYS[name] for name in contract.calendar], np.float64)
        self.sizes = {
            "context": contract.window,
            "horizon": contract.horizon,
            "season": (contract.seasonal and contract.season) or 1,
            "past_columns": len(past),
            "known_columns": len(contract.known),
            "past_tracks": len(tabulate_tracks(past)),
            "known_tracks": len(tabulate_tracks(contract.known)),
            "classical": int(contract.classical),
        }
        calibration = contract.calibration
        self.factors = calibration.factors
        self.stretch = np.asarray(calibration.stretch(contract.horizon), np.float64)
        self.inputs, self.outputs = self._declare_ports()
        self.metadata = {"levels": json.dumps(LEVELS)}

    @property
    def covariate_features(self) -> int:
        """The features of each step in the network's input `covariates`."""
        return TRACK_FEATURES * len(self.tracks)

    @property
    def future_features(self) -> int:
        """The features of each step in the network's input `future`."""
        known, classical = self.sizes["known_tracks"], self.contract.classical
        guides = GUIDES + CLASSICAL_GUIDES if classical else GUIDES
        regressions = REGRESSIONS if classical else SEASONAL_REGRESSIONS
        of_covariates = TRACK_FEATURES * known + regressions if known else 0
        of_profiles = PROFILE_FEATURES if self.contract.profile else 0
        return len(guides) + 2 * len(self.cycle_days) + of_covariates + of_profiles

    def _declare_ports(self) -> tuple[dict[str, Port], dict[str, Port]]:
        contract, horizon = self.contract, self.contract.horizon
        targets = len(contract.columns.targets) if contract.columns else "targets"
        inputs = declare_series_inputs(targets)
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

    def wrap_network(
        self, call: Call[T], network: Inner[T], inputs: Mapping[str, T]
    ) -> dict[str, T]:
        contract, seasons = self.contract, self._choose_seasons(call, inputs)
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
        """Makes the network's inputs for training, and their scaling as [rows, horizon or 1].

        A row is one channel. The caller adds `channels` and `groups`.
        """
        inputs = self.with_defaults(inputs)
        seasons = self._choose_seasons(Operator.run, inputs)
        framed, scaling = self._frame(Operator.run, inputs, seasons)
        return framed, Scaling(*(each.reshape(scaling.unit.size, -1) for each in scaling))

    def in_network_units(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        _, (base, unit, _) = self.frame(inputs)
        items, _, _, targets = outputs["quantiles"].shape

        def by_step(rows: Array) -> Array:
            return rows.reshape(items, 1, targets, -1).mT

        scale = by_step(np.where(unit > 0, unit, np.abs(base[:, :1]) + 1))
        return {
            "quantiles": (self.contract.scale_values(outputs["quantiles"]) - by_step(base)) / scale
        }

    def _choose_seasons(self, call: Call[T], inputs: Mapping[str, T]) -> T | None:
        if self.contract.season:
            return None
        history, context = (inputs["values"], inputs["lengths"]), self.contract.context
        # With no calendar: this network does better with no season than with a doubtful one.
        (found,) = call(CHOOSE_SEASON, *history, np.zeros(1, np.int32), window=context)
        hints = inputs["season"], inputs["calendar_season"]
        return call(SEASON, *history, found, *hints, context=context)[0]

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
        if profile := self.contract.profile:
            operands = inputs["values"], inputs["lengths"], future, *scaling[:2], self.log_unit
            sizes = {"context": self.contract.context, "season": self.sizes["season"]}
            (future,) = call(PROFILES, *operands, **sizes, **profile.model_dump(exclude={"window"}))
        framed = {"history": history, "future": future}
        if len(self.tracks):
            framed["covariates"] = covariates
        if self.contract.static:
            (framed["static"],) = call(STATIC, inputs["static"], self.static_tracks, scaling[1])
        return framed, Scaling(*scaling)
