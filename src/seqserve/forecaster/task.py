"""What all forecasters share: reading items and tables, and planning their forecasts."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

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
from .history import split_future_rows
from .inputs import check_levels, check_windows, parse_histories
from .quantiles import interpolate_levels, moments, sum_over_horizon
from .spec import MAX_HORIZON, Backtesting, Extras, ForecasterSpec, ForecastOptions
from .totals import add_totals

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NO_EXTRAS = Extras()


class ForecastTask(Task):
    """The task of a forecaster. A subclass sets `spec`, and writes `tokens` and `runs`."""

    serves = "forecaster"
    route = "forecast"
    field = "sequences"
    answer_column = "y"
    spec: ForecasterSpec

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

    def quantiles(
        self,
        windows: Windows,
        tokens: Array,
        horizon: int,
        levels: tuple[float, ...],
        extras: Extras = NO_EXTRAS,
    ) -> Runs[Floats]:
        """Forecasts [windows, levels, horizon, channels], in blocks of similar `tokens`.

        `extras` may add two lines after the levels, and a step after the horizon.
        """
        lines, steps = len(levels) + 2 * extras.moments, horizon + extras.total
        if len(windows) == 1:
            own = yield from self.bounded_runs(windows, horizon, extras.allow_negative)
            return self.derive_lines(windows, own, levels, extras)
        found = np.empty((len(windows), lines, steps, windows.panel.values.shape[1]))
        for block, _ in blocks(tokens, self.block_tokens):
            part = windows.take(block)
            own = yield from self.bounded_runs(part, horizon, extras.allow_negative)
            found[block] = self.derive_lines(part, own, levels, extras)
        return found

    def bounded_runs(self, windows: Windows, horizon: int, allow_negative: bool) -> Runs[Floats]:
        """What `runs` gives, within the windows' bounds.

        The graph applies the floor at zero. Only a rollout, whose band is made outside the graph
        from runs that may go below zero, is cut off here.
        """
        rolls = horizon > self.spec.reach
        own = yield from self.runs(windows, horizon, allow_negative or rolls)
        if rolls and self.spec.floored and not allow_negative:
            own = np.where(never_negative(windows) & (own < 0), 0, own)
        if windows.bounds is not None:
            least, most = windows.bounds[:, None, :1], windows.bounds[:, None, 1:]
            # A meter's forecast that starts too low is lifted whole, so that it keeps its slope.
            median = own[:, self.spec.levels.index(0.5), None, :1]
            own = (own + (least - median).clip(0)).clip(least, most)
        return own

    def derive_lines(
        self, windows: Windows, own: Floats, levels: tuple[float, ...], extras: Extras
    ) -> Floats:
        """Turns the model's own quantiles into the asked levels, moments and total."""
        spec, count = self.spec, len(self.spec.levels)
        if not extras.moments:
            return interpolate_levels(own, spec.levels, levels)
        with np.errstate(invalid="ignore", over="ignore"):  # the route refuses what overflows
            mean = own[:, count:] if spec.gives_mean else None
            own = np.hstack([own[:, :count], moments(own[:, :count], spec.levels, mean)])
            if extras.total:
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
        panels = self.parse(items).groups
        groups = (check_windows(self, panel, horizon, truncate=True) for panel in panels)
        return [rows for windows in groups for rows in self.rows_of_each(windows, horizon)]

    def rows_of_each(self, windows: Windows, horizon: int) -> list[Rows]:
        alone = (windows.take(index) for index in np.arange(len(windows))[:, None])
        return [next(self.runs(window, horizon)) for window in alone]

    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Panel]:
        return parse_histories(items, self.spec, first, self.stepping)

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Panel]]:
        # Arrow loads only when a table is read.
        from ..io.formats.json import request_items
        from ..io.series import read_series

        if items := request_items(source, reading.encoding):
            return self.parse_in_pieces(items)
        spec = self.spec
        covariates = spec.columns.future + spec.columns.past if spec.columns else reading.target
        has_future = reading.future or reading.future_file or covariates
        keep = spec.context + 1 + (MAX_HORIZON if has_future else 0)
        return read_series(source, reading, spec.columns, spec.frequency, keep)


def never_negative(windows: Windows) -> Array:
    """Whether each channel has no value below zero: bool [windows, 1, 1, channels]."""
    steps = int(windows.lengths.max())
    own = np.arange(steps) < windows.lengths[:, None]
    negative = (windows.targets(steps) < 0) & own[..., None]
    return np.asarray(~negative.any(axis=1))[:, None, None]


def count_numbers(task: ForecastTask, inputs: Inputs[Panel], options: ForecastOptions) -> int:
    channels = sum(len(panel) * panel.values.shape[1] for panel in inputs.groups)
    steps = (options.horizon or task.spec.horizon) + options.total
    return channels * steps * (1 + len(options.levels) + (options.mean or options.total))


def plan(task: ForecastTask, inputs: Inputs[Panel], options: ForecastOptions) -> Plan[Answers]:
    horizon = options.horizon or task.spec.horizon
    check_levels(options.levels, task.spec.levels)
    groups = [
        check_windows(task, part, horizon, options.truncate)
        for panel in inputs.groups
        for part in split_future_rows(panel, horizon, task.spec.columns is not None)
    ]
    groups = [windows for windows in groups if len(windows)]
    costs = [task.tokens(windows, horizon) for windows in groups]

    def runs() -> "Runs[Answers]":  # quoted, or each request would build the type
        found = []
        for windows, tokens in zip(groups, costs, strict=True):
            found.append((yield from forecast(task, windows, tokens, horizon, options)))
        return Answers(inputs.roster, [each for each in found if len(each.places)])

    return Plan(runs(), sum(sum(tokens.tolist()) for tokens in costs))


def forecast(
    task: ForecastTask, windows: Windows, tokens: Array, horizon: int, options: ForecastOptions
) -> Runs[Forecasts]:
    extras = Extras(options.mean or options.total, options.total, options.allow_negative)
    values = yield from task.quantiles(windows, tokens, horizon, (0.5, *options.levels), extras)
    if not is_plain(values):
        finite = np.asarray(np.isfinite(values).all(axis=(1, 2, 3)))
        message = "its forecast overflows. Shorten the horizon, or rescale the values."
        windows, values = windows.refuse(~finite, message), values[finite]
    return Forecasts.of(windows, values, options, task.spec.training_scale)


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
    evaluation=Backtesting,
    draw=draw_forecasts,
    add_totals=add_totals,
)
