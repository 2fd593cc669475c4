"""What all forecasters share: reading items and tables, and planning their forecasts."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np

from ..core.arrays import Array, Floats, is_plain
from ..core.errors import InputError, quote_value
from ..core.grid import arrange
from ..core.items import Inputs
from ..core.panel import Panel
from ..core.windows import Windows
from ..io.answers import Answers
from ..io.options import Reading, Source
from ..io.sequences import parse_with_roles, split_off_field
from ..runtime.plan import Plan, Rows, Runs, blocks
from ..task import Route, Task
from .answers import Forecast, Forecasts
from .calendar import add_countries, count_learned_steps, is_country, learn_effects, take_countries
from .history import (
    check_windows,
    split_future_rows,
    warn_of_early_ends,
    warn_of_stopped_channels,
)
from .planning import (
    CLOSED,
    MAX_EXPLAINED,
    add_closed_column,
    name_components,
    reach_period_end,
    separate_closed,
    split_by_periods,
    split_forecast,
    sum_periods,
    take_closed,
)
from .plot import draw_forecasts
from .quantiles import (
    apply_bounds,
    compute_moments,
    floor_at_zero,
    interpolate_levels,
    is_never_negative,
    sum_in_order,
    sum_over_horizon,
)
from .spec import MAX_HORIZON, Backtesting, ForecastContract, ForecastOptions
from .totals import add_totals, count_totals


class ForecastTask(Task):
    """The task of a forecaster. A subclass writes `count_tokens` and `runs`."""

    serves = "forecaster"
    route = "forecast"
    field = "sequences"
    answer_column = "y"
    # The options that change what is read. `with_options` sets them on a copy.
    holidays: str | None = None
    closed: str | None = None

    def __init__(self, contract: ForecastContract) -> None:
        super().__init__(contract)
        self.spec = spec = contract.make_spec()
        # Of a series' newest steps. The calendar may read more than the model.
        self.kept_steps = max(spec.context, count_learned_steps(spec.frequency))

    @property
    def season(self) -> int | None:
        return self.spec.season

    @abstractmethod
    def count_tokens(self, windows: Windows, horizon: int) -> Array:
        """Counts what each window costs, over all its runs."""

    @abstractmethod
    def runs(self, windows: Windows, horizon: int, allow_negative: bool = False) -> Runs[Floats]:
        """Forecasts one block: [windows, own levels, horizon, channels], rising over the levels.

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
            return (yield from self.forecast_block(windows, horizon, options))
        lines = 1 + len(options.levels) + 2 * options.needs_mean
        steps = horizon + (options.total and not options.per)
        found = np.empty((len(windows), lines, steps, windows.panel.values.shape[1]))
        for block, _ in blocks(self.count_tokens(windows, horizon), self.block_tokens):
            found[block] = yield from self.forecast_block(windows.take(block), horizon, options)
        return found

    def forecast_block(
        self, windows: Windows, horizon: int, options: ForecastOptions
    ) -> Runs[Floats]:
        """Forecasts the histories without their calendar, puts that back, and applies bounds."""
        spec, rolls = self.spec, horizon > self.spec.reach
        effects = learn_effects(windows, horizon, spec)
        plain = effects.remove(windows) if effects else windows
        own = yield from self.runs(plain, horizon, options.allow_negative or rolls)
        own = effects.restore(own) if effects else own
        if (rolls or effects) and spec.floored and not options.allow_negative:
            own = floor_at_zero(own, windows.take_newest_targets())
        if windows.bounds is not None:
            bounded = np.isfinite(windows.bounds).any((1, 2))
            least, most = windows.bounds[bounded, None, :1], windows.bounds[bounded, None, 1:]
            # A meter's forecast that starts too low is lifted whole, so that it keeps its slope.
            median = own[bounded, spec.levels.index(0.5), None, :1]
            own[bounded] = (own[bounded] + (least - median).clip(0)).clip(least, most)
        if options.minimum is not None or options.maximum is not None:
            own = apply_bounds(own, spec.levels, options.minimum, options.maximum)
        if CLOSED in windows.panel.static:
            own = np.where(windows.panel.static[CLOSED][windows.series, None, :, None], 0, own)
        return self.derive_lines(windows, own, options)

    def derive_lines(self, windows: Windows, own: Floats, options: ForecastOptions) -> Floats:
        """Turns the model's own quantiles into the asked levels, moments and total."""
        levels, asked, count = self.spec.levels, (0.5, *options.levels), len(self.spec.levels)
        if not options.needs_mean:
            return interpolate_levels(own, levels, asked)
        with np.errstate(invalid="ignore", over="ignore"):  # the route refuses what overflows
            mean = own[:, count:] if self.spec.gives_mean else None
            own = np.hstack([own[:, :count], compute_moments(own[:, :count], levels, mean)])
            if options.total and not options.per:
                positive = is_never_negative(windows.take_newest_targets())
                positive &= (own >= 0).all((1, 2), keepdims=True)
                own = np.concatenate([own, sum_over_horizon(own, levels, positive)], axis=2)
        return np.hstack([interpolate_levels(own, levels, asked), own[:, count:]])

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
        if isinstance(options, ForecastOptions) and (options.holidays or options.closed):
            reader = copy(reader)
            reader.holidays, reader.closed = options.holidays, options.closed
            columns = add_closed_column(self.spec.columns, options.closed)
            reader.spec = replace(self.spec, columns=columns)
        return reader

    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Panel]:
        items, own = split_off_field(items, "holidays")
        given = parse_with_roles(items, self.spec.columns, first)
        steps, panels = self.stepping.steps(), []
        steps["closed"] = self.closed
        for panel in given.groups:
            apart = separate_closed(panel, self.closed)
            panels += arrange(apart, expected=self.spec.frequency, keep=self.kept_steps, **steps)
        inputs = Inputs(given.roster, panels)
        if not (self.holidays or own):
            return inputs
        cells = list(map(own.get, range(len(items)))) if own else []
        return add_countries(inputs, cells, self.holidays or self.spec.country)

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Panel]]:
        # The readers of tables load only when one is read.
        from ..io.formats.json import request_items
        from ..io.series import read_series

        if items := request_items(source, reading.encoding):
            return self.parse_in_pieces(items)
        spec, closed, holidays, kept = self.spec, self.closed, self.holidays, reading.keep
        column = holidays if holidays and not is_country(holidays) else None
        if closed and not spec.columns:
            reading = reading.model_copy(update={"future": (*reading.future, closed)})
        if column:
            reading = reading.model_copy(update={"keep": (*kept, column)})
        covariates = spec.columns.future + spec.columns.past if spec.columns else reading.target
        has_future = reading.future or reading.future_file or covariates
        keep = self.kept_steps + 1 + (MAX_HORIZON if has_future else 0)
        pieces = read_series(source, reading, spec.columns, spec.frequency, keep, closed=closed)
        if column:
            return (take_countries(each, spec, column, kept) for each in pieces)
        return (add_countries(each, [], holidays) for each in pieces) if holidays else pieces


def count_numbers(task: ForecastTask, inputs: Inputs[Panel], options: ForecastOptions) -> int:
    """Counts the numbers of a reply. With `per`, those of the steps that are added up."""
    horizon, count = options.horizon or task.spec.horizon, 0
    lines = 1 + len(options.levels) + options.needs_mean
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
    spec, cost = task.spec, 0
    for level in options.levels:
        if not spec.levels[0] <= level <= spec.levels[-1]:
            raise InputError(
                f"`quantiles` has {quote_value(level)}. "
                f"This model gives {spec.levels[0]} to {spec.levels[-1]}."
            )
    groups = [each for panel in inputs.groups for each in check_panel(task, panel, options)]
    for windows, horizon in groups:
        reruns = options.explain * (1 + bool(spec.country) + len(windows.panel.future))
        cost += sum(task.count_tokens(windows, horizon).tolist()) * (1 + reruns)

    def runs() -> "Runs[Answers]":  # quoted, or each request would build the type
        found = []
        for windows, horizon in groups:
            found += yield from answer_windows(task, windows, horizon, options)
        return Answers(inputs.roster, found)

    return Plan(runs(), cost)


def check_panel(
    task: ForecastTask, panel: Panel, options: ForecastOptions
) -> Iterator[tuple[Windows, int]]:
    """Warns and refuses. Yields the windows that are forecast together, and their horizon."""
    spec, per, closed = task.spec, options.per, options.closed
    horizon, fixed_roles = options.horizon or spec.horizon, spec.columns is not None
    longest = reach_period_end(panel, horizon, per)
    for whole in split_future_rows(panel, longest, fixed_roles, closed):
        warn_of_early_ends(whole)
        warn_of_stopped_channels(whole, fixed_roles)
        parts = split_by_periods(whole, horizon, per, closed) if per else [(whole, horizon)]
        for part, steps in parts:
            if options.explain and len(part.future) > MAX_EXPLAINED:
                part.refuse(True, f"`explain` takes up to {MAX_EXPLAINED} known covariates.")
                continue
            own = take_closed(part, closed, steps, spec.columns) if closed else part
            windows = check_windows(spec, own, steps, options.truncate) if own else None
            if windows and (windows := task.check(windows, steps)):
                yield windows, steps


def answer_windows(
    task: ForecastTask, windows: Windows, horizon: int, options: ForecastOptions
) -> Runs[list[Forecasts]]:
    """Gives one group of answers, or none if every forecast overflows."""
    lines = yield from task.forecast(windows, horizon, options)
    if not is_plain(lines):
        finite = np.asarray(np.isfinite(lines).all(axis=(1, 2, 3)))
        message = "its forecast overflows. Shorten the horizon, or rescale the values."
        windows, lines = windows.refuse(~finite, message), lines[finite]
        if not windows:
            return []
    names = name_components(windows.panel, options.closed) if options.explain else []
    parts = np.empty((len(windows), len(names), horizon, lines.shape[3]))
    for block, _ in blocks(task.count_tokens(windows, horizon), task.block_tokens) if names else ():
        own = windows.take(block)
        parts[block] = yield from split_forecast(task.spec, task.runs, own, horizon, options)
    if options.per:
        windows, lines, parts = sum_periods(windows, lines, parts, options.per, options)
    found = Forecasts(windows, lines, options, task.spec.training_scale)
    if names:
        parts[:, 0] = found.values[:, 0] - sum_in_order(parts[:, 1:], 1)[:, 0]
        found.components = dict(zip(names, parts.swapaxes(0, 1), strict=True))
    return [found]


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
    reads_future=True,
)
