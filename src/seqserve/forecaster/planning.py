"""What a planner adds to a request: closed steps, sums over calendar periods, and components."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace

import numpy as np

from ..core.arrays import Array, Floats, find_medians, sum_ranges
from ..core.errors import quote_value
from ..core.frequency import Frequency
from ..core.grid import Following, read_flags
from ..core.panel import Columns, Panel
from ..core.times import MOMENT, Times
from ..core.windows import Windows
from ..runtime.plan import Runs
from .calendar import WITHOUT_HOLIDAYS, copy_histories, learn_effects
from .history import check_known_ahead, find_seasons
from .quantiles import sum_in_order, sum_over_horizon
from .spec import MAX_HORIZON, ForecasterSpec, ForecastOptions, Period

CLOSED = "closed steps ahead"  # the key in `Panel.static` of bool [series, horizon]
PERIOD_DAYS = {"W": 7, "M": 31, "Q": 92, "Y": 366}  # at most
PERIOD_MONTHS = {"M": 1, "Q": 3, "Y": 12}
OWN_NAMES = ("level", "season", "calendar", "holidays")  # of components
MAX_EXPLAINED = 32  # covariates, each of which costs a run


def add_closed_column(columns: Columns | None, name: str | None) -> Columns | None:
    """Has a trained model's reader take the column `closed` too, as one known in advance."""
    if not (columns and name) or name in (*columns.channels, *columns.categorical):
        return columns
    more = {"future": (*columns.future, name), "channels": (*columns.channels, name)}
    return columns.model_copy(update=more)


def separate_closed(panel: Panel, name: str | None) -> Panel:
    """Takes the channel `closed` out of the targets, where an item with no `future` has it."""
    if not panel.names or name not in panel.names or len(panel.names) == 1:
        return panel
    place = panel.names.index(name)
    return replace(
        panel,
        values=np.delete(panel.values, place, 1),
        names=tuple(each for each in panel.names if each != name),
        past=panel.past | {name: panel.values[:, place]},
    )


def take_closed(panel: Panel, name: str, horizon: int, columns: Columns | None) -> Panel:
    """Makes the closed steps missing, and notes the coming ones.

    The column is then no covariate, unless the model's own `columns` have it.
    """
    windows = Windows.from_whole(panel)
    name = next((each for each in panel.future if each.casefold() == name.casefold()), name)
    for other in panel.future.keys() - {name}:
        windows = check_known_ahead(windows, other, horizon)
    panel = copy_histories(windows, horizon).panel  # which ends at each origin, closed or not
    if (column := (panel.past | panel.future).get(name)) is None:
        return panel.refuse(
            True, f"`closed` names {quote_value(name)}, and it has no such channel."
        )
    column, ahead = read_flags(column), read_flags(panel.ahead.get(name, np.zeros((len(panel), 0))))
    wrong = (sum_ranges(column < 0, panel.starts, panel.stops) > 0) | (ahead < 0).any(1)
    panel.values = np.where(column[:, None] == 1, np.nan, panel.values)
    panel.static[CLOSED] = np.pad(ahead == 1, ((0, 0), (0, horizon - ahead.shape[1])))
    if not columns or name not in (*columns.past, *columns.future):
        for role in (panel.past, panel.future, panel.ahead):
            role.pop(name, None)
    return panel.refuse(
        wrong, f"{quote_value(name)} takes 1 for a closed step, and 0 for an open one."
    )


@dataclass(slots=True, kw_only=True)
class PeriodWindows(Windows):
    """Windows that are followed by the same calendar periods, in place of steps."""

    per: Period
    periods: Array  # their first days

    def continue_times(self, horizon: int) -> Following:
        cases, times = np.zeros(len(self), np.intp), Times.from_naive(self.periods.astype(MOMENT))
        return Following(times, cases, cases > 0, len(times), Frequency("day"))


def find_periods(wall: Array, per: Period) -> Array:
    """Gives the first day of each time's period. Weeks start on Monday."""
    days = wall.astype("M8[D]")
    if per == "W":
        return np.asarray(days - (days.view(np.int64) + 3) % 7)
    months = days.astype("M8[M]")
    return np.asarray((months - months.view(np.int64) % PERIOD_MONTHS[per]).astype("M8[D]"))


def reach_period_end(panel: Panel, horizon: int, per: Period | None) -> int:
    """Gives the most steps that it may take to finish the period in which the horizon ends."""
    if not (per and panel.step_days):
        return horizon
    return min(horizon + math.ceil((PERIOD_DAYS[per] + 3) / panel.step_days), MAX_HORIZON)


def split_by_periods(
    panel: Panel, horizon: int, per: Period, closed: str | None
) -> Iterator[tuple[Panel, int]]:
    """Yields series that end together, and the steps up to the end of their last period."""
    windows = Windows.from_whole(panel)
    most = reach_period_end(panel, horizon, per)
    following = 0 < panel.step_days <= PERIOD_DAYS[per] and windows.continue_times(most + 1)
    if not following:
        panel.refuse(True, f"`per` needs dates, at regular steps no longer than one {per}.")
        return
    periods = find_periods(following.times.wall, per).reshape(-1, most + 1)
    needed = (periods <= periods[:, horizon - 1, None]).sum(1)[following.which]
    whole = needed <= most
    for name in panel.future.keys() - {closed}:
        whole &= windows.count_known_steps(name) >= needed
    panel.warn(
        "partial period",
        ~whole,
        "The last period is summed only up to the horizon, since its end lies past the "
        f"covariates or past {MAX_HORIZON:,} steps.",
    )
    cases = 2 * following.which + whole
    for case in np.unique(cases):
        chosen = np.flatnonzero(cases == case)
        yield panel.take(chosen), int(needed[chosen[0]]) if case % 2 else horizon


def sum_periods(
    windows: Windows, lines: Floats, components: Floats, per: Period, options: ForecastOptions
) -> tuple[PeriodWindows, Floats, Floats]:
    """Turns the steps' lines and components into each period's. The windows end together."""
    levels, total = (0.5, *options.levels), options.total
    panel, following = windows.panel, windows.continue_times(lines.shape[2])
    assert following and panel.times
    wall = following.times.wall.reshape(-1, following.horizon)[following.which[0]]
    periods, firsts = np.unique(find_periods(wall, per), return_index=True)
    positive: Array = np.asarray((lines >= 0).all((1, 2), keepdims=True))
    parts = np.split(lines, firsts[1:], 2) + [lines] * total
    found = np.concatenate([sum_over_horizon(x, levels, positive, parts[0]) for x in parts], 2)

    begun, rows = (panel.times.wall >= periods[0])[:, None], panel.starts[windows.series]
    known, holes = (
        sum_ranges(begun * each, rows, windows.origins)
        for each in (np.nan_to_num(panel.values), np.isnan(panel.values))
    )
    found[:, :-1, [0, -1] if total else [0]] += known[:, None, None]
    if CLOSED not in panel.static:
        message = f"Missing values in the period from {periods[0]} count as 0 in its sum."
        windows.warn("missing in period", np.asarray(holes.any(1)), message)
    sums = [sum_in_order(each, 2) for each in np.split(components, firsts[1:], 2)]
    own = {each.name: getattr(windows, each.name) for each in fields(Windows)}
    return PeriodWindows(**own, per=per, periods=periods), found, np.concatenate(sums, 2)


def name_components(panel: Panel, closed: str | None) -> list[str]:
    names = [*panel.future, *[closed or ""] * (closed is not None and closed not in panel.future)]
    return [*OWN_NAMES, *(f"{name} (covariate)" if name in OWN_NAMES else name for name in names)]


def split_forecast(
    spec: ForecasterSpec,
    runs: Callable[[Windows, int, bool], Runs[Floats]],
    windows: Windows,
    horizon: int,
    options: ForecastOptions,
) -> Runs[Floats]:
    """Gives [windows, components, horizon, channels]. The caller lets `level` take any rest.

    A component is what the median loses when the model is run without it, so they add up exactly.
    """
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
    return find_medians(windows.take_newest(column, int(windows.lengths.max())))[0]


def find_level(windows: Windows, median: Floats, season: int | None) -> Floats:
    """Averages the season around each step of a forecast, reaching into the history if need be."""
    panel, horizon, level = windows.panel, median.shape[1], median.copy()
    seasons = np.full(len(windows), season or panel.season)
    if not seasons[0]:
        seasons = find_seasons(panel.values, panel.offsets)
    for steps in set(seasons.tolist()) - {1}:
        chosen = np.flatnonzero(seasons == steps)
        path = np.hstack([windows.take(chosen).take_newest_targets(2 * steps), median[chosen]])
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
