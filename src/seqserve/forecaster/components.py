"""Splits a forecast into a level, a season, the calendar, holidays and each known covariate.

A component is what the median loses when the model is run without it, so they add up exactly.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..core.arrays import Array, Floats
from ..core.panel import Panel
from ..core.windows import Windows
from ..runtime.kernels import call_native
from ..runtime.plan import Runs
from .calendar import WITHOUT_HOLIDAYS, calendar_season, copy_histories, learn_effects
from .planning import CLOSED
from .spec import ForecasterSpec, ForecastOptions

OWN_NAMES = ("level", "season", "calendar", "holidays")
MAX_EXPLAINED = 32  # covariates, each of which costs a run


def name_components(panel: Panel, closed: str | None) -> list[str]:
    names = [*panel.future, *[closed or ""] * (closed is not None and closed not in panel.future)]
    return [*OWN_NAMES, *(f"{name} (covariate)" if name in OWN_NAMES else name for name in names)]


def count_runs(spec: ForecasterSpec, panel: Panel) -> int:
    return 1 + bool(spec.country) + len(panel.future)


def split_forecast(
    spec: ForecasterSpec,
    runs: Callable[[Windows, int, bool], Runs[Floats]],
    windows: Windows,
    horizon: int,
    options: ForecastOptions,
) -> Runs[Floats]:
    """Gives [windows, components, horizon, channels]. The caller lets `level` take any rest."""
    effects, middle = learn_effects(windows, horizon, spec), spec.levels.index(0.5)
    plain = effects.remove(windows) if effects else copy_histories(windows, horizon)
    panel, names = plain.panel, name_components(plain.panel, options.closed)
    closed = options.closed
    allow_negative = options.allow_negative or horizon > spec.reach  # as for the forecast itself

    def forecast() -> Runs[Floats]:
        return (yield from runs(plain, horizon, allow_negative))[:, middle, None]

    median = yield from forecast()
    found = np.zeros((len(windows), len(names), *median.shape[2:]))
    if effects:
        dated, whole = effects.restore(median, holidays=False), effects.restore(median)
        found[:, 2:4] = np.hstack([dated - median, whole - dated])
    if spec.country:  # the network has learned holidays of its own
        panel.static[WITHOUT_HOLIDAYS] = np.ones(len(windows), bool)
        found[:, 3:4] += median - (median := (yield from forecast()))
    for place, (name, column) in enumerate(panel.future.items(), len(OWN_NAMES)):
        panel.ahead[name] = find_usual(plain, column)[:, None].repeat(horizon, 1)
        found[:, place, None] = median - (median := (yield from forecast()))
    found[:, 0] = find_level(plain, median[:, 0], spec.season)
    found[:, 1] = median[:, 0] - found[:, 0]
    if closed:
        place = list(panel.future).index(closed) + len(OWN_NAMES) if closed in panel.future else -1
        found[:, place] -= panel.static[CLOSED][..., None] * found.cumsum(1)[:, -1]
    return found


def find_usual(windows: Windows, column: Array) -> Array:
    """Finds each window's median of a covariate, or its commonest category."""
    if column.dtype == object:
        parts = np.split(column, windows.starts[1:])
        return np.array([Counter(each.tolist()).most_common(1)[0][0] for each in parts], object)
    steps = int(windows.lengths.max())
    own = np.arange(steps) < windows.lengths[:, None]
    ordered = np.sort(np.where(own, windows.take_past(column, steps), np.nan))
    counts = np.count_nonzero(~np.isnan(ordered), 1)[:, None]
    return np.asarray(np.take_along_axis(ordered, (counts - [1, 0]).clip(0) // 2, 1).mean(1))


def find_level(windows: Windows, median: Floats, season: int | None) -> Floats:
    """Averages the season around each step of a forecast, reaching into the history if need be."""
    panel, horizon, level = windows.panel, median.shape[1], median.copy()
    seasons = np.full(len(windows), season or calendar_season(panel))
    if not seasons[0]:
        sizes, values = np.array([len(panel), panel.values.shape[1]]), panel.values
        call_native("find_seasons", sizes, panel.offsets, np.ascontiguousarray(values), seasons)
    for steps in set(seasons.tolist()) - {0, 1}:
        chosen = np.flatnonzero(seasons == steps)
        own = windows.take(chosen)
        own = replace(own, starts=np.maximum(own.starts, own.origins - 2 * steps))
        places = own.lengths[:, None] + np.arange(-2 * steps, 0)
        past = np.take_along_axis(own.targets(2 * steps), places.clip(0)[..., None], 1)
        path = np.hstack([np.where(places[..., None] < 0, np.nan, past), median[chosen]])
        sums, counts = (
            np.pad(x.cumsum(1), ((0, 0), (1, 0), (0, 0)))
            for x in (np.nan_to_num(path), ~np.isnan(path))
        )
        counts = counts[:, steps:] - counts[:, :-steps]
        means = (sums[:, steps:] - sums[:, :-steps]) / counts.clip(1)
        slope = (means[:, -1] - means[:, -1 - steps]) / steps * (2 * counts[:, -1 - steps] > steps)
        wanted, last = 2 * steps + np.arange(horizon) - (steps - 1) / 2, steps + horizon
        firsts = wanted.astype(int).clip(min(2 * steps, last), last)
        level[chosen] = means[:, firsts] + slope[:, None] * (wanted - firsts)[:, None]
    return level
