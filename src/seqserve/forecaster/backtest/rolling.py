"""Rolling-origin backtests, beside simple baselines."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np

from ...core.arrays import Array, Floats
from ...core.errors import InputError
from ...core.panel import Panel, ranges
from ...core.windows import Windows
from ...routes.task import Holdout, Runner, Scores, Task
from ...runtime.plan import Plan, Rows
from ..checks import check_magnitudes
from ..history import examine_histories
from ..spec import Extras, Forecaster
from .baselines import baselines_for
from .scores import DECILES, Tally, Terms, deviations, score_terms, seasonal_errors
from .verdicts import verdicts

VALUES_IN_FLIGHT = 100_000  # forecast at once: windows times steps times channels
CANDIDATES = 500  # for the worst forecasts
INT8_ALLOWANCE = 0.01  # of each error


@dataclass(frozen=True)
class Spans:
    """[series]: the rows [start, stop) to forecast, which may be none.

    Scales come from the rows before `trained`.
    """

    trained: Array
    starts: Array
    stops: Array


@dataclass(frozen=True)
class Hindcasts:
    """Forecasts of steps whose values are known."""

    windows: Windows
    actual: Floats  # [windows, horizon, channels]; NaN past the end of a span
    deciles: Floats  # [windows, 9, horizon, channels]
    mean: Floats  # as `actual`

    @property
    def band(self) -> Floats:
        """The quantiles 0.1, 0.5 and 0.9."""
        return self.deciles[:, ::4]

    def take(self, indices: Array) -> "Hindcasts":
        arrays = self.actual, self.deciles, self.mean
        return Hindcasts(self.windows.take(indices), *(each[indices] for each in arrays))


@dataclass
class Backtest(Holdout):
    panel: Panel
    spans: Spans
    context: int
    horizon: int
    season: int
    stride: int
    scaled: bool = False
    notes: list[str] = field(default_factory=list)
    allow_negative: bool = False

    @cached_property
    def windows(self) -> Windows:
        """One for every origin that has a value of each target to read, and any to forecast."""
        check_magnitudes(self.panel)
        starts, stops = self.spans.starts, self.spans.stops
        # A span that is shorter than the horizon is forecast once.
        counts = np.where(
            stops > starts, (stops - starts - self.horizon).clip(0) // self.stride + 1, 0
        )
        series = np.arange(len(counts)).repeat(counts)
        origins = starts[series] + self.stride * ranges(np.zeros_like(counts), counts)
        windows = Windows.before(self.panel, series, origins, self.context)
        seen = np.pad((~np.isnan(self.panel.values)).cumsum(0), ((1, 0), (0, 0)))
        before = seen[origins] - seen[windows.starts]
        after = seen[np.minimum(origins + self.horizon, stops[series])] - seen[origins]
        return windows.take(np.flatnonzero(before.all(1) & after.any(1)))

    @cached_property
    def units(self) -> Floats:
        """[series, channels]: what the errors are measured in."""
        if not self.scaled:
            return np.ones((len(self.panel), self.panel.values.shape[1]))
        spread = deviations(self.panel, self.spans.trained)
        return np.where(spread > 0, spread, 1.0)

    @cached_property
    def mase_scales(self) -> Floats:
        return seasonal_errors(self.panel, self.spans.starts, self.season)

    def spread(self, count: int) -> Windows:
        total = len(self.windows)
        return self.windows.take(np.linspace(0, total - 1, min(count, total)).round().astype(int))

    def sample(self, task: Task, count: int) -> list[Rows]:
        return cast(Forecaster, task).rows_of_each(self.spread(count), self.horizon)

    def examples(self, model: Runner, count: int) -> Hindcasts:
        """A few forecasts, spread over the whole, for plots."""
        return self.forecast(model, self.spread(count))

    def worst(self, model: Runner, count: int) -> Hindcasts:
        """The forecasts with the largest scaled error, among some that do not overlap."""
        apart = replace(self, stride=max(self.stride, self.horizon))
        found = self.forecast(model, apart.spread(CANDIDATES))
        scales = self.mase_scales[found.windows.series, None]
        errors = np.nan_to_num(np.abs(found.actual - found.deciles[:, 4]) / scales).mean((1, 2))
        return found.take(np.argsort(errors)[::-1][:count])

    def forecast(self, model: Runner, windows: Windows) -> Hindcasts:
        task, windows = cast(Forecaster, model.task), examine_histories(windows)
        tokens = task.tokens(windows, self.horizon)
        extras = Extras(moments=True, allow_negative=self.allow_negative)
        runs = task.quantiles(windows, tokens, self.horizon, DECILES, extras)
        lines = model.run(Plan(runs, int(tokens.sum())))
        if not np.isfinite(lines).all():
            raise InputError("A forecast overflows. Shorten the horizon, or rescale the values.")
        return Hindcasts(windows, self.actual(windows), lines[:, :-2], lines[:, -2])

    def pieces(self) -> Iterator[Windows]:
        """All windows, in pieces of bounded size."""
        total = len(self.windows)
        if not total:
            raise InputError("No origin has values both before and after it. Give a longer series.")
        size = math.ceil(VALUES_IN_FLIGHT / (self.horizon * self.panel.values.shape[1]))
        for start in range(0, total, size):
            yield self.windows.take(np.arange(start, min(start + size, total)))

    def hindcasts(self, model: Runner) -> Iterator[Hindcasts]:
        for piece in self.pieces():
            cast(Forecaster, model.task).check(piece, self.horizon).roster.raise_first()
            yield self.forecast(model, piece)

    def actual(self, windows: Windows) -> Floats:
        return windows.coming(self.panel.values, self.horizon, self.spans.stops[windows.series])

    def scales(self, windows: Windows) -> tuple[Floats, Floats]:
        return self.units[windows.series, None], self.mase_scales[windows.series, None]

    @cached_property
    def baseline_scores(self) -> dict[str, Scores]:
        baselines = baselines_for(self.panel, self.season)
        tallies = {name: Tally() for name in baselines}
        for piece in self.pieces():
            actual, scales = self.actual(piece), self.scales(piece)
            for name, baseline in baselines.items():
                tallies[name].add(actual, baseline(piece, self.horizon), *scales)
        return {name: tally.means() for name, tally in tallies.items()}

    def terms(self, found: Hindcasts) -> Terms:
        scales = self.scales(found.windows)
        return score_terms(found.actual, found.deciles[:, 4], *scales, found.deciles, found.mean)

    def score(self, model: Runner) -> Scores:
        tally = Tally()
        for found in self.hindcasts(model):
            tally.count(self.terms(found))
        return self.with_facts(tally.means())

    def with_facts(self, scores: Scores) -> Scores:
        baselines = self.baseline_scores
        return {
            **scores,
            "baselines": baselines,
            "windows": len(self.windows),
            "horizon": self.horizon,
            "stride": self.stride,
            "season": self.season,
            "scaled": self.scaled,
            "notes": [*verdicts(scores, baselines, len(self.windows) * self.horizon), *self.notes],
        }

    def harm(self, fp32: Scores, int8: Scores) -> str | None:
        for name in ("mase", "mae", "pinball"):
            if fp32[name] and int8[name] > fp32[name] * (1 + INT8_ALLOWANCE):
                return f"{name.upper()} rises from {fp32[name]:.4g} to {int8[name]:.4g}"
        return None


def stride_within(panel: Panel, spans: Spans, horizon: int, season: int, forecasts: int) -> int:
    """The smallest stride that keeps to a count of forecasts and meets every phase of a season."""
    steps = spans.stops - spans.starts
    origins = int((steps[steps > 0] - horizon + 1).clip(1).sum())
    stride = max(1, math.ceil(origins * panel.values.shape[1] / forecasts))
    while math.gcd(stride, season) > 1:
        stride += 1
    return stride
