"""A trained forecaster's whole graph: raw values in, and quantiles in the user's units out."""

import json
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from seqserve.core.arrays import Array, Floats, Tensors
from seqserve.forecaster.covariates import CYCLE_DAYS, Covariate
from seqserve.forecaster.trained import LEVELS, ForecasterContract

from .builder import Port, Value, concat, operator
from .classical import (
    LONGEST,
    NEGATIVE_INPUT,
    Window,
    choose_season,
    floor_at_zero,
    spread_per_item,
)
from .framing import Framing, Inner, Named, declare_series_inputs
from .guides import (
    CLASSICAL_GUIDES,
    GUIDES,
    LIMIT,
    LOG_NUMBER,
    NUMBER,
    PROFILE_FEATURES,
    REGRESSIONS,
    SEASONAL_REGRESSIONS,
    TRACK_FEATURES,
    SeasonalWindow,
    append_profiles,
    encode_calendar,
    encode_tracks,
    inverse_sinh,
    make_track_features,
    regress_on_covariates,
    take_newest_steps,
)

T = TypeVar("T")

FEW_STEPS, FEW_CYCLES = 64, 5
ROUNDING = 1e-9  # of a window's range


@operator("ItemSeasonV1")
def choose_item_seasons(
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
    length = spread_per_item(lengths).at_most(context)
    own = found.cast()[:, :, None]
    repeat = find_repeat(Window(values, lengths, min(context, FEW_STEPS)))
    own = (own.equals(1) & (length <= FEW_STEPS)).where(repeat, own).transpose(0, 2, 1)
    voted = (own > 1).cast().scatter(own - 1, LONGEST).argmax().cast() + 1
    given, usual = spread_per_item(season), spread_per_item(calendar_season)
    few_cycles = (usual < length) & (length < FEW_CYCLES * usual)
    chosen = (given > 0).where(given, (voted.equals(1) & few_cycles).where(usual, voted))
    return [chosen.squeeze(1, 2).cast(np.int32)]


def find_repeat(window: Window) -> Value:
    """Finds the shortest lag at which each channel repeats itself exactly, or 1."""
    x, lags = (window.known > 0).where(window.x, np.nan), np.arange(1, FEW_STEPS // 2 + 1)
    earlier = (window.last - window.age - lags[:, None]).reshape(-1)
    changes = x[:, :, None] - x.at(earlier).reshape(0, 0, len(lags), -1)
    distance, pairs = (
        each.sum().squeeze(-1) for each in (abs(changes).fill_missing(), changes.mark_seen())
    )
    return ((distance < ROUNDING) & (pairs >= lags)).cast().argmax().cast() + 1


HISTORY_FEATURES = 3
LOG_DISTANCE = 12.0  # bounds the network's logarithms


@operator("ForecastFrameV1")
def frame_windows(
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
    values = inverse_sinh(values / log_unit) if log_unit else values
    raw = take_newest_steps(values, lengths, context)
    period = spread_per_item(seasons) if seasons else raw.like(np.full((1, 1, 1), season))
    window = SeasonalWindow(raw, period, context, horizon)
    history, unit = window.encode_history(), window.measure_unit()

    def for_targets(shared: Value) -> Value:
        return shared[:, None].broadcast(history, 2)

    side, ahead = [], [window.make_guides(Window(values, lengths, context) if classical else None)]
    if days and cycle_days:
        ahead.append(for_targets(encode_calendar(days, cycle_days)))
    if covariates and tracks:
        columns = take_newest_steps(covariates, lengths, context)
        if past_tracks:
            past = encode_tracks(columns, tracks[:past_tracks])
            side.append(for_targets(make_track_features(past, context)))
        if future and known_tracks:
            joined = concat([columns[:, past_columns:], future.transpose(0, 2, 1)])
            known = encode_tracks(joined, tracks[past_tracks:], past_columns)
            found = for_targets(make_track_features(known, context))
            side.append(found[:, :, :context])
            target, level = window.x / window.error, bool(classical)
            fits = regress_on_covariates(target, known, period, context, horizon, with_level=level)
            ahead += [found[:, :, context:], fits]

    framed = map(flatten_rows, (history, concat(side or [history[..., :0]]), concat(ahead)))
    widening = window.measure_recent_error().sqrt() if classical else 0 * window.error + 1
    return [*framed, window.forecast_naively(), unit.squeeze(2), widening.squeeze(2)]


def flatten_rows(x: Value) -> Value:
    """Reshapes [batch, targets, steps, features] to float32 [rows, steps, features]."""
    return x.cast(np.float32).reshape(x.size(0) * x.size(1), x.shape(2), allowzero=1)


@operator("ForecastChannelsV1")
def number_channels(unit: Value) -> list[Value]:
    """Gives each row's place among the targets, int32 [rows, 1], and its item, int32 [rows]."""
    places, items = unit.count(1).cast(np.int32), unit.count(0).cast(np.int32)[:, None]
    return [places.expand(unit.shape()).reshape(-1, 1), items.expand(unit.shape()).reshape(-1)]


@operator("ForecastStaticV1")
def encode_static(columns: Value, tracks: Value, unit: Value) -> list[Value]:
    """Encodes each item's `columns` as float32 [rows, 1, tracks]; 0 where missing."""
    encoded = encode_tracks(columns[:, :, None], tracks)
    shared = encoded.fill_missing().clip_size(LIMIT / 2).transpose(0, 2, 1)[:, None]
    return [flatten_rows(shared.broadcast(unit[:, :, None, None], 2))]


@operator("ForecastBandsV1")
def make_quantiles(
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
    outputs = forecast.reshape(base.shape(), 3, allowzero=1).cast()
    outputs = outputs.transpose(0, 3, 2, 1)  # [batch, 3, horizon, targets]
    scale = unit[:, None, None]
    median = base.transpose(0, 2, 1)[:, None] + scale * outputs[:, :1]
    distances = outputs[:, 1:].clip_size(LOG_DISTANCE).exp() * stretch[:, None] * scale
    distances *= widening[:, None, None]
    quantiles = median + factors[:, None, None] * distances[:, (factors >= 0).cast(np.int64)]
    if log_unit:
        power = quantiles.exp()
        quantiles = log_unit * (power - 1 / power) / 2
    return [quantiles]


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
        self.factors = contract.calibration.factors
        self.stretch = np.asarray(contract.calibration.stretch(contract.horizon), np.float64)
        self._declare_ports()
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

    def _declare_ports(self) -> None:
        contract, horizon = self.contract, self.contract.horizon
        targets = len(contract.columns.targets) if contract.columns else "targets"
        self.inputs = inputs = declare_series_inputs(targets)
        self.outputs = {"quantiles": ["batch", len(LEVELS), horizon, targets]}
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
            self.outputs["seasons"] = ["batch"]

    def wrap_network(self, network: Inner, inputs: Named) -> Named:
        contract = self.contract
        framed, scaling, seasons = self._frame(inputs)
        if len(contract.mean) > 1:
            framed["channels"], groups = number_channels(scaling.unit)
            if contract.mixed:
                framed["groups"] = groups
        forecast = network(framed)["forecast"]
        (quantiles,) = make_quantiles(forecast, *scaling, self.factors, self.stretch, self.log_unit)
        if contract.floored:
            allowed = np.zeros(1, np.bool_) if contract.sparse else inputs["allow_negative"]
            history = inputs["values"], inputs["lengths"]
            (quantiles,) = floor_at_zero(*history, quantiles, allowed, context=contract.context)
        return {"quantiles": quantiles} | ({} if seasons is None else {"seasons": seasons})

    def frame(self, inputs: Tensors) -> tuple[Tensors, Scaling[Floats]]:
        """Makes the network's inputs for training, and their scaling as [rows, horizon or 1].

        A row is one channel. The caller adds `channels` and `groups`.
        """
        framed, scaling, _ = self._frame(self.with_defaults(inputs))
        return framed, Scaling(*(each.reshape(scaling.unit.size, -1) for each in scaling))

    def in_network_units(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        _, (base, unit, _) = self.frame(inputs)
        items, _, _, targets = outputs["quantiles"].shape

        def by_step(rows: Array) -> Array:
            return rows.reshape(items, 1, targets, -1).mT

        scale = by_step(np.where(unit > 0, unit, np.abs(base[:, :1]) + 1))
        quantiles = self.contract.scale_values(outputs["quantiles"])
        return {"quantiles": (quantiles - by_step(base)) / scale}

    def _frame(self, inputs: Named) -> tuple[Named, Scaling[Any], Any]:
        """Makes the network's inputs, their scaling, and each item's season unless it is fixed."""
        series, context = (inputs["values"], inputs["lengths"]), self.contract.context
        seasons = None
        if not self.contract.season:
            # With no calendar: this network does better with no season than with a doubtful one.
            (found,) = choose_season(*series, np.zeros(1, np.int32), window=context)
            hints = inputs["season"], inputs["calendar_season"]
            (seasons,) = choose_item_seasons(*series, found, *hints, context=context)
        history, covariates, future, *scaling = frame_windows(
            *series,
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
            sizes = {"context": context, "season": self.sizes["season"]}
            sizes |= {"period": profile.period, "cycles": profile.cycles}
            (future,) = append_profiles(*series, future, *scaling[:2], self.log_unit, **sizes)
        framed = {"history": history, "future": future}
        if len(self.tracks):
            framed["covariates"] = covariates
        if self.contract.static:
            (framed["static"],) = encode_static(inputs["static"], self.static_tracks, scaling[1])
        return framed, Scaling(*scaling), seasons
