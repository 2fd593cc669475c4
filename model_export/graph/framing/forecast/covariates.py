"""Covariates and the calendar as features, and regressions on the covariates known in advance.

A track is one numeric column as z-scores, or 1 where a column holds one category.
"""

import math

import numpy as np

from ...expression import Expr, concat
from .window import LIMIT, Phases, moments

TRACK_FEATURES = 3
SEASONAL_REGRESSIONS, REGRESSIONS = 2, 4  # features of each step
LEFTOVER_DECAY = 0.85
NUMBER, LOG_NUMBER = -1, -2  # in place of a category
LEAST_RATIO = 1e-6
RIDGE = 0.05
LEAST_VARIANCE = 1e-7


def encode(columns: Expr, tracks: Expr, first_column: int = 0) -> Expr:
    """[batch, columns, steps] -> [batch, tracks, steps]. NaN stays.

    Each row of `tracks` holds a column, a mean, a deviation, and a category or a kind of number.
    Near the mean, a number on a log scale has the same score as a plain one.
    """
    column, mean, deviation, category = (tracks.slice(field, field + 1) for field in range(4))
    places = (column - first_column).op("Squeeze", [1]).cast(np.int64)
    raw = columns.op("Gather", places, axis=1)
    logged = mean * (raw / mean).at_least(LEAST_RATIO).log()
    distance = category.equals(LOG_NUMBER).where(logged, raw - mean)
    scores = (category < 0).where(distance / deviation, raw.equals(category).cast())
    return raw.missing().where(np.nan, scores.limited(1e6).rounded())


def features(tracks: Expr, context: int) -> Expr:
    """[batch, tracks, steps] -> [batch, steps, 3 * tracks]. The first `context` steps are past.

    Each track comes in training z-scores, scaled by its own past, and as a flag on its holes.
    """
    centre, spread = moments(tracks.slice(0, context), context)
    own = (tracks - centre) / (spread > 1e-6).where(spread, 1)
    found = concat([tracks, own, 1 - tracks.seen()], axis=1)
    return found.filled().limited(LIMIT / 2).transpose(0, 2, 1)


def calendar(days: Expr, cycle_days: Expr) -> Expr:
    """[batch, horizon] -> [batch, horizon, 2 * cycles]: sines, then cosines; 0 if undated."""
    turns = (days.unsqueeze(2) / cycle_days % 1 + 1) % 1
    angles = (math.tau * turns).cast(np.float32)
    return concat([angles.op("Sin"), angles.op("Cos")]).cast().filled()


def regressions(
    target: Expr, known: Expr, season: Expr, context: int, horizon: int, *, with_level: bool
) -> Expr:
    """[batch, targets, horizon, n]: the target's coming surprises, regressed on those of `known`.

    `target` is [batch, targets, context], and `known` [batch, tracks, context + horizon]. The fit
    is made on each window's own past, so it follows each series. A surprise is first the change
    over a season, then the distance from the mean profile. `with_level` adds the distance from the
    mean, and the recent mean of what that fit leaves over.
    """
    phases = Phases(season, context, horizon)
    past, ahead = known.slice(0, context), known.slice(context, context + horizon)
    profile = phases.mean(past, tiny=1e-30)

    def change(x: Expr) -> Expr:
        return x - x.at(np.arange(context) - season)

    def fit(effect: Expr, causes: Expr, coming: Expr) -> Expr:
        used = causes.filled().unsqueeze(1) * target.seen().unsqueeze(2)
        gram = used @ used.transpose(0, 1, 3, 2)
        slopes = ridge_solve(gram, used @ effect.filled().unsqueeze(3))
        return coming.filled().transpose(0, 2, 1).unsqueeze(1) @ slopes

    of_changes = fit(change(target), change(past), ahead - past.at(context - 1 - phases.ahead))
    of_distances = fit(
        target - phases.mean(target, tiny=1e-30).at(phases.past),
        past - profile.at(phases.past),
        ahead - profile.at(phases.ahead),
    )
    found = [of_changes, of_distances]
    if with_level:
        effect, causes = target - target.mean_seen(), known - past.mean_seen()
        fitted = fit(effect, causes.slice(0, context), causes)  # over the past and the horizon
        leftover = effect - fitted.slice(0, context, axis=2).op("Squeeze", [3])
        weights = target.seen() * LEFTOVER_DECAY ** np.arange(context)[::-1]
        level = (weights * leftover.filled()).sum() / (weights.sum() + 1)
        found.append(fitted.slice(context, context + horizon, axis=2))
        found.append((level + np.zeros(horizon)).unsqueeze(3))
    return concat(found).limited(LIMIT)


def ridge_solve(gram: Expr, right: Expr) -> Expr:
    """[..., n, n] and [..., n, 1] -> [..., n, 1], by Gauss-Jordan elimination."""
    graph = gram.graph
    places = Expr(graph, graph.count(gram.value, 3)).cast()
    identity = places.unsqueeze(1).equals(places).cast()
    gram = gram + identity * (RIDGE * gram + LEAST_VARIANCE)

    inner = graph.nested()
    left, solved, pivot = (Expr(inner, inner.fresh(name)) for name in ("left", "right", "pivot"))
    chosen = pivot.unsqueeze(1)  # [n, 1]: 1 in the pivot's row
    column = (left * pivot).sum()
    factors = (column - chosen) / (column * chosen).sum(-2)
    results = [(side - factors * (side * chosen).sum(-2)).value for side in (left, solved)]
    step = inner.as_subgraph([left.value, solved.value, pivot.value], results)
    operands = [gram.value, right.value, identity.value]
    return Expr(graph, graph.node("Scan", operands, 2, body=step, num_scan_inputs=1)[1])
