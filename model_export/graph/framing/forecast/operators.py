"""The operators before and after a trained forecaster's network. A row is one channel."""

import numpy as np

from ...builder import Builder, Value
from ...classical import Window
from ...expression import Expr, concat
from ...operator import Operator
from .covariates import calendar, encode, features, regressions
from .guides import SeasonalWindow
from .seasons import item_seasons
from .window import LIMIT, inverse_sinh, newest_steps, per_item

HISTORY_FEATURES = 3
LOG_DISTANCE = 12.0  # bounds the network's logarithms


def frame(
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
    """What the network reads, and the base and the unit of its output.

    `seasons` overrides `season`. `covariates` and `tracks` hold the past ones, then those known in
    advance. With `log_unit` [1], each value becomes asinh(value / log_unit) first.

    The outputs are the history [rows, context, 3], the covariates' features [rows, context,
    3 * tracks] and the features of the horizon [rows, horizon, n], all float32, then the base
    [batch, targets, horizon], the unit [batch, targets], and the band's widening [batch, targets].
    """
    if log_unit:
        values = inverse_sinh(Expr(graph, values) / Expr(graph, log_unit)).value
    raw = newest_steps(graph, values, lengths, context)
    period = per_item(graph, seasons) if seasons else raw.like(np.full((1, 1, 1), season))
    window = SeasonalWindow(raw, period, context, horizon)
    history = window.history()

    def for_targets(shared: Expr) -> Expr:
        return shared.unsqueeze(1).broadcast(history, 2)

    side, ahead = (
        [],
        [window.guides(Window(graph, values, lengths, context) if classical else None)],
    )
    if days and cycle_days:
        ahead.append(for_targets(calendar(Expr(graph, days), Expr(graph, cycle_days))))
    if covariates and tracks:
        columns, table = newest_steps(graph, covariates, lengths, context), Expr(graph, tracks)
        if past_tracks:
            past = encode(columns, table.slice(0, past_tracks, axis=0))
            side.append(for_targets(features(past, context)))
        if future and known_tracks:
            so_far = columns.slice(past_columns, past_columns + known_columns, axis=1)
            joined = concat([so_far, Expr(graph, future).transpose(0, 2, 1)])
            rows = table.slice(past_tracks, past_tracks + known_tracks, axis=0)
            known = encode(joined, rows, past_columns)
            found = for_targets(features(known, context))
            side.append(found.slice(0, context, axis=2))
            ahead.append(found.slice(context, context + horizon, axis=2))
            target, level = window.x / window.error, bool(classical)
            ahead.append(regressions(target, known, period, context, horizon, with_level=level))

    framed = [as_rows(history), as_rows(concat(side or [history.slice(0, 0)]))]
    framed.append(as_rows(concat(ahead)))
    widening = window.recent_error().sqrt() if classical else 0 * window.error + 1
    factors = (each.op("Squeeze", [2]).value for each in (window.unit(), widening))
    return [*framed, window.base().value, *factors]


def as_rows(x: Expr) -> Value:
    """[batch, targets, steps, features] -> float32 [rows, steps, features]."""
    graph = x.graph
    rows = graph.op("Mul", graph.size(x.value, 0), graph.size(x.value, 1))
    shape = graph.op("Concat", rows, graph.op("Shape", x.value, start=2), axis=0)
    return graph.op("Reshape", x.cast(np.float32).value, shape, allowzero=1)


def channels(graph: Builder, unit: Value) -> list[Value]:
    """For each row, its place among the targets, int32 [rows, 1], and its item, int32 [rows]."""
    items, places = graph.op("Unsqueeze", graph.count(unit, 0), [1]), graph.count(unit, 1)
    shape = graph.op("Shape", unit)
    return [
        graph.op("Reshape", graph.op("Expand", graph.cast(each, np.int32), shape), flat)
        for each, flat in ((places, [-1, 1]), (items, [-1]))
    ]


def static(graph: Builder, columns: Value, tracks: Value, unit: Value) -> list[Value]:
    """Each item's `columns` [batch, columns] as float32 [rows, 1, tracks]; 0 where missing."""
    encoded = encode(Expr(graph, columns).unsqueeze(2), Expr(graph, tracks))
    shared = encoded.filled().limited(LIMIT / 2).transpose(0, 2, 1).unsqueeze(1)
    return [as_rows(shared.broadcast(Expr(graph, unit).unsqueeze(2, 3), 2))]


def bands(
    graph: Builder,
    forecast: Value,
    base: Value,
    unit: Value,
    widening: Value,
    factors: Value,
    stretch: Value,
    log_unit: Value | None,
) -> list[Value]:
    """The quantiles [batch, levels, horizon, targets].

    `forecast` [rows, horizon, 3] holds the median and the log distances. A quantile lies at its
    factor times the distance below where that is negative, and else times the distance above.
    """
    shape = graph.op("Concat", graph.op("Shape", base), [3], axis=0)
    outputs = Expr(graph, graph.op("Reshape", forecast, shape, allowzero=1)).cast()
    outputs = outputs.transpose(0, 3, 2, 1)  # [batch, 3, horizon, targets]
    scale = Expr(graph, unit).unsqueeze(1, 2)
    naive = Expr(graph, base).transpose(0, 2, 1).unsqueeze(1)
    median = naive + scale * outputs.slice(0, 1, axis=1)
    logarithms = outputs.slice(1, 3, axis=1).limited(LOG_DISTANCE)
    distances = logarithms.op("Exp") * Expr(graph, stretch).unsqueeze(1) * scale
    distances *= Expr(graph, widening).unsqueeze(1, 2)
    multiples = Expr(graph, factors).unsqueeze(1, 2)
    sides = (Expr(graph, factors) >= 0).cast(np.int64)
    quantiles = median + multiples * distances.op("Gather", sides, axis=1)
    if log_unit:
        power = quantiles.op("Exp")
        quantiles = Expr(graph, log_unit) * (power - 1 / power) / 2
    return [quantiles.value]


SEASON = Operator("ForecastSeasonV1", item_seasons)
FRAME = Operator("ForecastFrameV1", frame)
CHANNELS = Operator("ForecastChannelsV1", channels)
STATIC = Operator("ForecastStaticV1", static)
BANDS = Operator("ForecastBandsV1", bands)
