"""What all forecasters share: reading items and tables, and planning their forecasts."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from ..core.arrays import Array, Floats, is_plain
from ..core.items import Inputs
from ..core.panel import Panel
from ..core.windows import Windows
from ..io.answers import Answers
from ..io.options import Reading, Source
from ..runtime.plan import Plan, Rows, Runs, blocks
from ..task import Route, Task
from .answers import Forecast, Forecasts
from .calendar import (
    COUNTRY,
    add_countries,
    count_learned_steps,
    has_calendar,
    is_country,
    learn_effects,
    split_off_countries,
    take_countries,
)
from .components import MAX_EXPLAINED, count_runs, name_components, split_forecast
from .history import (
    check_levels,
    check_windows,
    parse_histories,
    split_future_rows,
    warn_of_early_ends,
    warn_of_stopped_channels,
)
from .planning import (
    CLOSED,
    add_closed_column,
    reach_period_end,
    split_by_periods,
    sum_periods,
    take_closed,
)
from .quantiles import (
    Levels,
    interpolate_levels,
    level_mass,
    moments,
    sum_in_order,
    sum_over_horizon,
)
from .spec import MAX_HORIZON, Backtesting, ForecasterSpec, ForecastOptions, Planning
from .totals import add_totals, count_totals

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ForecastTask(Task):
    """The task of a forecaster. A subclass sets `spec`, and writes `tokens` and `runs`."""

    serves = "forecaster"
    route = "forecast"
    field = "sequences"
    answer_column = "y"
    spec: ForecasterSpec
    planning = Planning()

    @property
    def season(self) -> int | None:
        return self.spec.season

    @abstractmethod
    def tokens(self, windows: Windows, horizon: int) -> Array:
        """Counts what each window costs, over all its runs."""

    @abstractmethod
    def runs(self, windows: Windows, horizon: int, allow_negative: bool = False) -> Runs[Floats]:
        """One block's quantiles: [windows, own levels, horizon, channels], rising over the levels.

        With `gives_mean`, one more line has the mean. Each window has 1 to `context` steps, and a
        value of each target.
        """

    def check(self, windows: Windows, horizon: int) -> Windows:
        """Gives this kind of model's own warnings and refusals. Returns the windows left."""
        return windows

    def forecast(self, windows: Windows, horizon: int, options: ForecastOptions) -> Runs[Floats]:
        """Forecasts [windows, lines, horizon, channels], in blocks of similar cost.

        The lines are the median and the asked levels, then any mean and deviation. A `total` is
        one more step.
        """
        if len(windows) == 1:
            own = yield from self.bounded_runs(windows, horizon, options)
            return self.derive_lines(windows, own, options)
        lines = 1 + len(options.levels) + 2 * options.needs_mean
        steps = horizon + (options.total and not options.per)
        found = np.empty((len(windows), lines, steps, windows.panel.values.shape[1]))
        for block, _ in blocks(self.tokens(windows, horizon), self.block_tokens):
            part = windows.take(block)
            own = yield from self.bounded_runs(part, horizon, options)
            found[block] = self.derive_lines(part, own, options)
        return found

    def bounded_runs(
        self, windows: Windows, horizon: int, options: ForecastOptions
    ) -> Runs[Floats]:
        """Forecasts the histories without their calendar, puts that back, and applies the bounds.

        The graph applies the floor at zero. Only a rollout, whose band is made outside the graph
        from runs that may go below zero, and what the calendar has changed are cut off here.
        """
        rolls, allow_negative = horizon > self.spec.reach, options.allow_negative
        effects = learn_effects(windows, horizon, self.spec)
        plain = effects.remove(windows) if effects else windows
        own = bare = yield from self.runs(plain, horizon, allow_negative or rolls)
        own = effects.restore(own) if effects else own
        if (rolls or effects) and self.spec.floored and not allow_negative:
            own = np.where(never_negative(windows) & (own < 0) & (rolls | (own != bare)), 0, own)
        if windows.bounds is not None:
            bounded = np.isfinite(windows.bounds).any((1, 2))
            least, most = windows.bounds[bounded, None, :1], windows.bounds[bounded, None, 1:]
            # A meter's forecast that starts too low is lifted whole, so that it keeps its slope.
            median = own[bounded, self.spec.levels.index(0.5), None, :1]
            own[bounded] = (own[bounded] + (least - median).clip(0)).clip(least, most)
        return apply_plans(windows, own, self.spec.levels, options)

    def derive_lines(self, windows: Windows, own: Floats, options: ForecastOptions) -> Floats:
        """Turns the model's own quantiles into the asked levels, moments and total."""
        spec, count = self.spec, len(self.spec.levels)
        levels = (0.5, *options.levels)
        if not options.needs_mean:
            return interpolate_levels(own, spec.levels, levels)
        with np.errstate(invalid="ignore", over="ignore"):  # the route refuses what overflows
            mean = own[:, count:] if spec.gives_mean else None
            own = np.hstack([own[:, :count], moments(own[:, :count], spec.levels, mean)])
            if options.total and not options.per:
                positive = never_negative(windows) & (own >= 0).all((1, 2), keepdims=True)
                own = np.concatenate([own, sum_over_horizon(own, spec.levels, positive)], axis=2)
        return np.hstack([interpolate_levels(own, spec.levels, levels), own[:, count:]])

    def probes(self) -> list[object]:
        lengths = (48, 7, 20, 29, self.spec.context)
        return [
            [round(10 + 3 * math.sin(math.tau * step / 12) + step / 50, 2) for step in range(steps)]
            for steps in lengths
        ]

    def first_rows(self, items: Sequence[object]) -> list[Rows]:
        horizon = self.spec.horizon
        groups = (check_panel(self, each, ForecastOptions()) for each in self.parse(items).groups)
        checked = (windows for group in groups for windows, _ in group)
        return [rows for windows in checked for rows in self.rows_of_each(windows, horizon)]

    def rows_of_each(self, windows: Windows, horizon: int) -> list[Rows]:
        alone = (windows.take(index) for index in np.arange(len(windows))[:, None])
        return [next(self.runs(window, horizon)) for window in alone]

    def with_options(self, options: object) -> Self:
        reader = super().with_options(options)
        if isinstance(options, Planning) and (options.holidays or options.closed):
            reader = copy(reader)
            reader.planning = options
        return reader

    def input_spec(self, closed: str | None) -> ForecasterSpec:
        """Gives the columns and the steps to read, which the calendar takes more of."""
        context = max(self.spec.context, count_learned_steps(self.spec.frequency))
        columns = add_closed_column(self.spec.columns, closed)
        return replace(self.spec, context=context, columns=columns)

    @cached_property
    def usual_input_spec(self) -> ForecasterSpec:
        return self.input_spec(None)

    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Panel]:
        closed, country = self.planning.closed, self.planning.holidays
        spec = self.input_spec(closed) if closed else self.usual_input_spec
        items, cells = split_off_countries(items)
        inputs = parse_histories(items, spec, first, self.stepping)
        if country or cells:
            return add_countries(inputs, cells, country or spec.country)
        return inputs

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Panel]]:
        # Arrow loads only when a table is read.
        from ..io.formats.json import request_items
        from ..io.series import read_series

        task = self.with_options(reading) if isinstance(reading, Planning) else self
        if items := request_items(source, reading.encoding):
            return task.parse_in_pieces(items)
        closed, holidays = task.planning.closed, task.planning.holidays
        spec, kept = self.input_spec(closed), reading.keep
        column = holidays if holidays and not is_country(holidays) else None
        if closed and not spec.columns:
            reading = reading.model_copy(update={"future": (*reading.future, closed)})
        if column:
            reading = reading.model_copy(update={"keep": (column, *kept)})
        covariates = spec.columns.future + spec.columns.past if spec.columns else reading.target
        has_future = reading.future or reading.future_file or covariates
        keep = spec.context + 1 + (MAX_HORIZON if has_future else 0)
        pieces = read_series(source, reading, spec.columns, spec.frequency, keep, closed=closed)
        if column:
            return (take_countries(each, spec, column in kept) for each in pieces)
        return (add_countries(each, [], holidays) for each in pieces) if holidays else pieces


def apply_plans(windows: Windows, own: Floats, levels: Levels, options: ForecastOptions) -> Floats:
    """Cuts [windows, levels and any mean, steps, channels] off at the bounds, and closes steps."""
    if (options.minimum, options.maximum) != (None, None):
        count, least, most = len(levels), options.minimum, options.maximum
        cut = np.clip(own[:, :count], least, most)
        with np.errstate(invalid="ignore"):  # the route refuses what overflows
            lost = level_mass(np.array(levels))[:, None, None] * (cut - own[:, :count])
        own = np.hstack([cut, np.clip(own[:, count:] + sum_in_order(lost, 1), least, most)])
    if CLOSED in windows.panel.static:
        own = np.where(windows.panel.static[CLOSED][windows.series, None, :, None], 0, own)
    return own


def warn_of_unused_holidays(windows: Windows) -> None:
    windows.warn(
        "unused holidays",
        (windows.panel.static[COUNTRY][windows.series] != "") & ~has_calendar(windows),
        "`holidays` went unused. It needs dates, and two months of days or hours, or two years "
        "of weeks.",
    )


def never_negative(windows: Windows) -> Array:
    """Whether each channel has no value below zero: bool [windows, 1, 1, channels]."""
    steps = int(windows.lengths.max())
    own = np.arange(steps) < windows.lengths[:, None]
    negative = (windows.targets(steps) < 0) & own[..., None]
    return np.asarray(~negative.any(axis=1))[:, None, None]


def count_numbers(task: ForecastTask, inputs: Inputs[Panel], options: ForecastOptions) -> int:
    """Counts the numbers of a reply. With `per`, those of the steps that are added up."""
    horizon, count = options.horizon or task.spec.horizon, 0
    lines = (
        1
        + len(options.levels)
        + (options.mean or options.total or options.totals or bool(options.per))
    )
    totals = count_totals(inputs.roster) if options.totals else 0
    for panel in inputs.groups:
        steps = reach_period_end(panel, horizon, options.per) + options.total
        parts = len(name_components(panel, options.closed)) if options.explain else 0
        count += (len(panel) + totals) * panel.values.shape[1] * steps * (lines + parts)
        totals = 0
    return count


def measure_lines(task: ForecastTask, panel: Panel, options: ForecastOptions) -> tuple[int, int]:
    in_list = panel.shape[1] if panel.form == "steps" else options.horizon or task.spec.horizon
    return in_list, 1 + len(options.levels) + (options.mean or options.total)


def plan(task: ForecastTask, inputs: Inputs[Panel], options: ForecastOptions) -> Plan[Answers]:
    check_levels(options.levels, task.spec.levels)
    groups = [
        (windows, steps, task.tokens(windows, steps))
        for panel in inputs.groups
        for windows, steps in check_panel(task, panel, options)
        if len(windows)
    ]

    def runs() -> "Runs[Answers]":  # quoted, or each request would build the type
        found = []
        for windows, steps, tokens in groups:
            found.append((yield from forecast(task, windows, tokens, steps, options)))
        return Answers(inputs.roster, [each for each in found if len(each.places)])

    cost = sum(
        sum(tokens.tolist()) * (1 + (options.explain and count_runs(task.spec, windows.panel)))
        for windows, _, tokens in groups
    )
    return Plan(runs(), cost)


def check_panel(
    task: ForecastTask, panel: Panel, options: ForecastOptions
) -> Iterator[tuple[Windows, int]]:
    """Warns and refuses. Yields the windows that are forecast together, and their horizon."""
    spec, per, closed = task.spec, options.per, options.closed
    horizon = options.horizon or spec.horizon
    longest = reach_period_end(panel, horizon, per)
    fixed_roles = spec.columns is not None
    for whole in split_future_rows(panel, longest, fixed_roles, closed):
        warn_of_early_ends(whole)
        warn_of_stopped_channels(whole, fixed_roles)
        for part, steps in (
            split_by_periods(whole, horizon, per, closed) if per else [(whole, horizon)]
        ):
            if options.explain and len(part.future) > MAX_EXPLAINED:
                part.refuse(True, f"`explain` takes up to {MAX_EXPLAINED} known covariates.")
                continue
            own = take_closed(part, closed, steps, spec.columns) if closed else part
            if not len(own):
                continue
            windows = check_windows(spec, own, steps, options.truncate)
            windows = task.check(windows, steps) if len(windows) else windows
            if COUNTRY in part.static and not spec.country:
                warn_of_unused_holidays(windows)
            yield windows, steps


def forecast(
    task: ForecastTask, windows: Windows, tokens: Array, horizon: int, options: ForecastOptions
) -> Runs[Forecasts]:
    per, levels, total = options.per, (0.5, *options.levels), options.total
    values = yield from task.forecast(windows, horizon, options)
    if not is_plain(values):
        finite = np.asarray(np.isfinite(values).all(axis=(1, 2, 3)))
        message = "its forecast overflows. Shorten the horizon, or rescale the values."
        windows, values, tokens = windows.refuse(~finite, message), values[finite], tokens[finite]
    names = name_components(windows.panel, options.closed) if options.explain else []
    parts = np.empty((len(windows), len(names), horizon, values.shape[3]))
    for block, _ in blocks(tokens, task.block_tokens) if names else ():
        own = windows.take(block)
        parts[block] = yield from split_forecast(task.spec, task.runs, own, horizon, options)
    if per and len(windows):
        windows, values, firsts = sum_periods(windows, values, levels, per, total=total)
        parts = (
            np.concatenate([sum_in_order(x, 2) for x in np.split(parts, firsts[1:], 2)], 2)
            if names
            else parts
        )
    found = Forecasts.of(windows, values, options, task.spec.training_scale)
    if names:
        parts[:, 0] = found.values[:, 0] - sum_in_order(parts[:, 1:], 1)[:, 0]
        found.components = dict(zip(names, parts.swapaxes(0, 1), strict=True))
    return found


def draw_forecasts(pieces: Iterable[Answers], series: object) -> "Figure":
    from .plot import draw_figure  # matplotlib is slow to import, and optional

    return draw_figure(pieces, series)


FORECAST = Route(
    name="forecast",
    summary="Forecast sequences",
    serves="forecaster",
    item_fields=("sequences",),
    reply_field="forecasts",
    options=ForecastOptions,
    answer_schema=Forecast,
    reply_numbers=count_numbers,
    plan=plan,
    names_channels=True,
    measure_lines=measure_lines,
    evaluation=Backtesting,
    draw=draw_forecasts,
    add_totals=add_totals,
)
