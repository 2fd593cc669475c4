"""A backtest's scores in plain sentences."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np

from ..core.arrays import Array, Floats
from ..core.console import progress
from ..core.errors import InputError
from ..core.panel import Panel, ranges
from ..core.seasons import usual_season
from ..core.windows import Windows, last_origins
from ..forecaster.history import examine_histories, without_missing_codes
from ..forecaster.inputs import check_magnitudes
from ..forecaster.spec import Backtesting, Extras, Forecaster, ForecasterSpec
from ..forecaster.split import VALIDATION_SHARE, TrainedRows, cut, fingerprint, parse_split
from ..io.options import Reading, Source
from ..io.series.reading import Dataset, read_dataset
from ..runtime.plan import Plan, Rows
from ..task import Runner, Scores, Task
from .assessment import Holdout
from .baselines import DESCRIPTIONS, baselines_for
from .metrics import DECILES, Tally, Terms, deviations, score_terms, seasonal_errors

ERRORS = ("mse", "mae", "mase")
LARGE_BIAS = 0.1  # of the actual values' sum
LEAST_COVERAGE, MOST_COVERAGE = 0.7, 0.9
FEWEST_STEPS = 50  # with fewer, an exact band often falls outside those


def verdicts(scores: Scores, baselines: dict[str, Scores], steps: int) -> list[str]:
    """`steps` counts those of all the forecasts."""
    losses = [loss(scores, theirs, DESCRIPTIONS[name]) for name, theirs in baselines.items()]
    won = "The model is no worse than any baseline in MSE, MAE and MASE."
    found = list(filter(None, losses)) or [won]
    return found + list(
        filter(None, [bias(scores), band(scores) if steps >= FEWEST_STEPS else None])
    )


def loss(scores: Scores, theirs: Scores, baseline: str) -> str | None:
    lost = [
        f"{key.upper()} {scores[key]:.4g} against {theirs[key]:.4g}"
        for key in ERRORS
        if scores[key] is not None and scores[key] > theirs[key]
    ]
    if not lost:
        return None
    message = f"The model loses to {baseline}: {', '.join(lost)}."
    if scores["mean_mse"] <= theirs["mse"] < scores["mse"]:
        message += f" The model's `mean` has the lower MSE, {scores['mean_mse']:.4g}."
    return message


def bias(scores: Scores) -> str | None:
    of_points, of_means = scores["bias"], scores["mean_bias"]
    if of_points is None or max(abs(of_points), abs(of_means)) <= LARGE_BIAS:
        return None

    def off(share: float) -> str:
        return f"{abs(share):.0%} too {'high' if share > 0 else 'low'}"

    message = f"Added up, the forecasts are {off(of_points)}, and their means {off(of_means)}."
    if abs(of_means) < abs(of_points):
        message += " To add forecasts up, ask for `mean` (--mean)."
    return message


def band(scores: Scores) -> str | None:
    held = f"The 80% band held {scores['coverage']:.0%} of the values"
    if scores["coverage"] < LEAST_COVERAGE:
        return f"{held}: it is too narrow."
    if scores["coverage"] > MOST_COVERAGE:
        return f"{held}: it is too wide, or many lie on its edge, as zeros do."
    return None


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


def read_backtest(
    source: Source, reading: Reading, asked: Backtesting, spec: ForecasterSpec
) -> Backtest:
    dataset = read_test_data(source, reading, asked, spec)
    progress.print(dataset.describe())
    return backtest_of(dataset, reading, asked, spec)


def read_test_data(
    source: Source, reading: Reading, asked: Backtesting, spec: ForecasterSpec
) -> Dataset:
    if asked.test is not None and asked.split:
        raise InputError("--test is the test part, so it takes no --split. Leave one out.")
    dataset = read_dataset(source, reading, spec.columns, spec.frequency, asked.test)
    return replace(dataset, panel=without_missing_codes(dataset.panel))


def backtest_of(
    dataset: Dataset,
    reading: Reading,
    asked: Backtesting,
    spec: ForecasterSpec,
    spans: Spans | None = None,
) -> Backtest:
    """`spans` stand in for those that the split or the model's training would choose."""
    panel, notes = dataset.panel, list[str]()
    if dataset.test_starts is None:
        horizon = asked.horizon or spec.horizon
        spans = spans or test_spans(panel, asked.split, horizon, spec.seen, notes)
    else:
        spans = Spans(dataset.test_starts, dataset.test_starts, panel.stops)
        longest = int((spans.stops - spans.starts).max())
        horizon = asked.horizon or (min(longest, spec.horizon) if spec.columns else longest)
    whole = (spans.starts > panel.starts) & (spans.stops - spans.starts >= horizon)
    if not whole.any():
        raise InputError(
            f"No series has {horizon} steps to forecast after some history. Shorten --horizon, "
            "or give a longer test part with --split."
        )
    if not whole.all():
        notes.append(f"{np.count_nonzero(~whole)} series were too short to test.")
        rows = spans.trained, spans.starts, spans.stops
        spans = Spans(*(np.where(whole, each, panel.starts) for each in rows))
    same_steps = panel.frequency == spec.frequency
    season = asked.season or (same_steps and spec.season) or usual_season(panel, spans.starts)
    stride = reading.stride or stride_within(panel, spans, horizon, season, spec.backtest_forecasts)
    return Backtest(
        panel,
        spans,
        spec.context,
        horizon,
        season,
        stride,
        asked.scaled,
        notes,
        asked.allow_negative,
    )


def test_spans(
    panel: Panel, split: str | None, horizon: int, seen: TrainedRows | None, notes: list[str]
) -> Spans:
    """The split's test part; else what training left of this file; else the end of each series."""
    stops = last_origins(panel)
    if seen and seen.fingerprint != fingerprint(panel):
        seen = None
    unseen = int(stops[0]) - seen.steps if seen else 0  # steps of the first series
    if not split and seen and seen.split and parse_split(seen.split)[2] > 0 and unseen > 0:
        split = seen.split
        notes.append(
            f"This is the test part of the split {split}, which the model was trained with."
        )
    if split:
        cuts = cut(panel, split)
        spans = Spans(cuts.train, cuts.validation, cuts.test)
    else:
        shares = (VALIDATION_SHARE * (stops - panel.starts)).astype(np.int64).clip(horizon)
        starts = np.maximum(stops - (unseen if unseen >= horizon else shares), panel.starts)
        spans = Spans(starts, starts, stops)
    if seen and spans.starts[0] < seen.steps:
        notes.append(
            "Training or calibration used these rows, so the scores flatter the model. "
            "Train with --split to keep a test part."
        )
    return spans
