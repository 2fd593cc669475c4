"""Rolling-origin backtests: which steps are forecast, and a forecaster's scores on them."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, cast

import numpy as np
import pyarrow as pa

from ..core.arrays import Array, Floats, mean_ranges
from ..core.console import progress
from ..core.errors import InputError, quote_value
from ..core.panel import Panel, offsets_of, ranges
from ..core.windows import Windows, last_origins
from ..forecaster.calendar import COUNTRY, check_region
from ..forecaster.dataset import (
    VALIDATION_SHARE,
    blank_missing_codes,
    check_magnitudes,
    cut,
    find_usual_season,
    fingerprint,
    parse_split,
)
from ..forecaster.history import examine_histories
from ..forecaster.spec import Backtesting, ForecasterSpec, ForecastOptions
from ..forecaster.task import ForecastTask
from ..io.answers import id_column
from ..io.options import Reading, Source
from ..io.series import Dataset, read_dataset
from ..io.table import as_arrow, table_of, texts_at
from ..io.writing import time_column
from ..pipeline import Pipeline
from ..runtime.bundle import read_learned
from ..runtime.plan import Plan, Rows
from ..task import Runner, Scores, Task
from . import metrics
from .baselines import make_baselines, seasonal_errors
from .learned import OVERLAP, UNKNOWN, find_learned_ends
from .metrics import (
    DECILES,
    FORECAST_METRICS,
    POINT_METRICS,
    WANTED_CLUSTERS,
    Clusters,
    Contest,
    NumberRows,
    Totals,
    to_records,
)
from .summary import write_notes

VALUES_IN_FLIGHT = 100_000  # forecast at once: windows times steps times channels
DETAILED = (*POINT_METRICS, metrics.wql, metrics.coverage)
COMPARED = (metrics.mase, metrics.mae, metrics.mse, metrics.smape, metrics.wql)
FEWEST_BLOCKS = 6  # of time, even if they must be shorter than the horizon


@dataclass(frozen=True)
class Spans:
    """[series]: the rows [start, stop) to forecast, which may be none.

    Scales come from the rows before `trained`.
    """

    trained: Array
    starts: Array
    stops: Array


@dataclass
class Backtest:
    """Forecasts to make from every `stride`-th step of the spans, whose values are known."""

    panel: Panel
    spans: Spans
    context: int
    horizon: int
    season: int
    stride: int
    scaled: bool = False
    notes: list[str] = field(default_factory=list)
    allow_negative: bool = False
    # Training leaves its scores here, and the model from before any refit on these steps.
    validated: Scores | None = field(default=None, init=False)
    before_refit: Runner | None = field(default=None, init=False)

    has_answers: ClassVar[bool] = True
    counted: ClassVar[str] = "windows"  # the score that counts what was run
    won_of: ClassVar[str] = "series"  # what has a loss of its own in `Clusters`

    @staticmethod
    def read(
        task: Task,
        source: Source,
        reading: Reading,
        asked: Backtesting | None,
        learned: Array | None,
    ) -> "Backtest":
        """Reads a backtest on the steps that a model has not learned, by its digests, if it can."""
        spec, asked = cast(ForecastTask, task).spec, asked or Backtesting()
        dataset = read_test_data(source, reading, asked, spec)
        progress.print(dataset.describe())
        panel, seen, split, notes = dataset.panel, spec.seen, asked.split, []
        ends = find_learned_ends(panel, learned, seen)
        # A split counts rows from the start, so it only holds for a table that starts alike.
        own = seen.split if seen and seen.fingerprint == fingerprint(panel) else None
        has_more = panel.starts[0] < ends[0] < last_origins(panel)[0]
        if own and not split and asked.test is None and has_more and parse_split(own)[2] > 0:
            split = own
            notes.append(
                f"This is the test part of the split {own}, which the model was trained with."
            )
        spans = choose_test_spans(panel, split, asked.horizon or spec.horizon, ends)
        backtest = plan_backtest(dataset, reading, asked, spec, spans)
        if (backtest.spans.starts < np.minimum(ends, backtest.spans.stops)).any():
            notes.append(
                "Training or calibration used these rows, so the scores flatter the model. "
                "Train with --split to keep a test part."
            )
        backtest.notes[:0] = notes
        return backtest

    @staticmethod
    def read_shared(
        models: Mapping[str, Pipeline], source: Source, reading: Reading, asked: Backtesting
    ) -> tuple[Sequence["Backtest"], list[str], list[str]]:
        """Reads a backtest with the same origins, targets and MASE denominators for each model.

        The first trained model says what the columns are for. Each reads its own covariates.
        Also gives notes on the steps, and the models that have learned them.
        """
        specs = {name: cast(ForecastTask, model.task).spec for name, model in models.items()}
        trained = [spec for spec in specs.values() if spec.columns] or list(specs.values())
        dataset = read_test_data(source, reading, asked, trained[0])
        progress.print(dataset.describe())
        panel, panels, ends = dataset.panel, {}, {}
        for name, spec in specs.items():
            panels[name] = panel
            if (spec.columns, spec.frequency) != (trained[0].columns, trained[0].frequency):
                panels[name] = read_own_panel(name, dataset, source, reading, asked, spec)
            ends[name] = find_learned_ends(panel, read_learned(models[name].bundle), spec.seen)

        shortest, notes = min(spec.horizon for spec in trained), []
        spans, horizon = choose_unlearned_spans(panel, asked, shortest, np.max([*ends.values()], 0))
        if asked.test is None and not asked.horizon and horizon < shortest:
            notes.append(f"Only {horizon} step(s) are new to every model, so that is the horizon.")
            shortest = horizon
        shared = replace(
            trained[0],
            context=min(spec.context for spec in specs.values()),
            horizon=shortest,
            backtest_forecasts=min(spec.backtest_forecasts for spec in specs.values()),
        )
        common = plan_backtest(dataset, reading, asked, shared, spans)
        series, origins = common.windows.series, common.windows.origins
        used = [name for name, rows in ends.items() if (origins < rows[series]).any()]
        unknown = [name for name, rows in ends.items() if (rows == panel.starts).all()]
        if clean := [name for name in ends if name not in (*used, *unknown)]:
            notes.append(f"The rows come after those that {', '.join(clean)} trained on.")
        if used:
            advice = "Train with --split, or compare on newer rows."
            notes.append(OVERLAP.format(", ".join(used), advice))
        if unknown:
            notes.append(UNKNOWN.format(", ".join(unknown)))
        backtests = [common.adapt_to_model(panels[name], specs[name].context) for name in specs]
        return backtests, [*common.notes, *notes], used

    @cached_property
    def windows(self) -> Windows:
        """The windows that have a value of each target to read, and any value to forecast."""
        check_magnitudes(self.panel)
        starts, stops = self.spans.starts, self.spans.stops
        # A span that is shorter than the horizon is forecast once.
        counts = np.where(
            stops > starts, (stops - starts - self.horizon).clip(0) // self.stride + 1, 0
        )
        series = np.arange(len(counts)).repeat(counts)
        origins = starts[series] + self.stride * ranges(np.zeros_like(counts), counts)
        windows = Windows.from_origins(self.panel, series, origins, self.context)
        seen = np.pad((~np.isnan(self.panel.values)).cumsum(0), ((1, 0), (0, 0)))
        before = seen[origins] - seen[windows.starts]
        after = seen[np.minimum(origins + self.horizon, stops[series])] - seen[origins]
        return windows.take(np.flatnonzero(before.all(1) & after.any(1)))

    @cached_property
    def units(self) -> Floats:
        """[series, channels]: what errors are measured in, which is 1 unless they are `scaled`."""
        panel, stops = self.panel, self.spans.trained
        if not self.scaled:
            return np.ones((len(panel), panel.values.shape[1]))
        means = mean_ranges(panel.values, panel.starts, stops).repeat(panel.lengths, 0)
        deviations = np.sqrt(mean_ranges(np.square(panel.values - means), panel.starts, stops))
        return np.where(deviations > 0, deviations, 1.0)

    @cached_property
    def mase_scales(self) -> Floats:
        return seasonal_errors(self.panel, self.spans.starts, self.season)

    @cached_property
    def baseline_scores(self) -> dict[str, Scores]:
        baselines = make_baselines(self.panel, self.season)
        totals = {name: Totals(POINT_METRICS) for name in baselines}
        for windows in self.cut_pieces():
            rows = self.tabulate(windows, np.zeros(()))
            for name, baseline in baselines.items():
                totals[name].add(replace(rows, point=baseline(windows, self.horizon)))
        return {name: each.pool() for name, each in totals.items()}

    def adapt_to_model(self, panel: Panel, context: int) -> "Backtest":
        """Gives the same origins and baselines to a model with its own covariates and context."""
        own = replace(self, panel=panel, context=context, notes=[])
        own.windows = Windows.from_origins(
            panel, self.windows.series, self.windows.origins, context
        )
        own.baseline_scores = self.baseline_scores
        return own

    def spread(self, count: int) -> Windows:
        """Picks at most `count` windows, evenly from the first to the last."""
        total = len(self.windows)
        return self.windows.take(np.linspace(0, total - 1, min(count, total)).round().astype(int))

    def sample(self, task: Task, count: int) -> list[Rows]:
        """Gives the graph's inputs for at most `count` windows, a row each."""
        return cast(ForecastTask, task).rows_of_each(self.spread(count), self.horizon)

    def cut_pieces(self) -> Iterator[Windows]:
        """Yields all windows, in pieces of bounded size."""
        total = len(self.windows)
        if not total:
            raise InputError("No origin has values both before and after it. Give a longer series.")
        size = math.ceil(VALUES_IN_FLIGHT / (self.horizon * self.panel.values.shape[1]))
        for start in range(0, total, size):
            yield self.windows.take(np.arange(start, min(start + size, total)))

    def actual(self, windows: Windows) -> Floats:
        """[windows, horizon, channels]: the values to forecast; NaN past the end of a span."""
        return windows.take_future(
            self.panel.values, self.horizon, self.spans.stops[windows.series]
        )

    def tabulate(
        self, windows: Windows, point: Floats, deciles: Floats | None = None
    ) -> NumberRows:
        """Puts forecasts beside the actual values. The rows are [windows, horizon, channels]."""
        unit, scale = self.units[windows.series, None], self.mase_scales[windows.series, None]
        band = None if deciles is None else deciles[:: len(DECILES) - 1]
        return NumberRows(self.actual(windows), point, point, deciles, band, unit, scale)

    def forecast(self, model: Runner, windows: Windows) -> NumberRows:
        task, windows = cast(ForecastTask, model.task), examine_histories(windows)
        asked = ForecastOptions(quantiles=[*DECILES], mean=True, allow_negative=self.allow_negative)
        lines = model.run(Plan(task.forecast(windows, self.horizon, asked))).swapaxes(0, 1)
        if not np.isfinite(lines).all():
            raise InputError("A forecast overflows. Shorten the horizon, or rescale the values.")
        return replace(self.tabulate(windows, lines[0], lines[1:-2]), mean=lines[-2])

    def forecast_all(self, model: Runner, pooled: Totals) -> Iterator[tuple[Windows, NumberRows]]:
        """Forecasts piece by piece, so the rows need not fit in memory, and adds them up."""
        for windows in self.cut_pieces():
            cast(ForecastTask, model.task).check(windows, self.horizon).roster.raise_first()
            pooled.add(rows := self.forecast(model, windows))
            yield windows, rows

    def describe(self, pooled: Totals) -> Scores:
        """Gives a model's scores, the baselines', the settings and a verdict in sentences."""
        scores = pooled.pool() | {"baselines": self.baseline_scores, "windows": len(self.windows)}
        scores |= {name: getattr(self, name) for name in ("horizon", "stride", "season", "scaled")}
        return scores | {"notes": write_notes(scores) + self.notes}

    def score(self, model: Runner) -> Scores:
        deque(self.forecast_all(model, pooled := Totals(FORECAST_METRICS)), maxlen=0)
        return self.describe(pooled)

    def score_graph(self, model: Runner, exact: object) -> tuple[Scores, Runner]:
        """Gives an exported graph's scores. Its answers are too many to keep, so it stands in."""
        return self.score(model), model

    def evaluate(
        self, model: Runner, write: Callable[..., object] | None = None, spelled: bool = False
    ) -> tuple[Scores, Scores]:
        """Gives the scores, and those of each series and step. It may `write` the forecasts."""
        panel, steps, channels = self.panel, np.arange(self.horizon), name_channels(self.panel)
        pooled, by_step = Totals(FORECAST_METRICS), Totals(DETAILED, len(steps))
        by_series = Totals(DETAILED, len(panel) * len(channels))

        def add_pieces() -> Iterator[tuple[Windows, NumberRows]]:
            for windows, rows in self.forecast_all(model, pooled):
                by_step.add(rows, steps[:, None])
                by_series.add(rows, group_by_series(windows))
                yield windows, rows

        pieces = add_pieces()
        if write:
            write(format_forecasts(panel, pieces, spelled=spelled))
        deque(pieces, maxlen=0)
        ids = id_column(replace(panel.roster, carried=None)).to_pylist()  # in types that JSON has
        counts = np.bincount(self.windows.series, minlength=len(panel)).repeat(len(channels))
        series = {
            "id": [ids[place] for place in panel.places.repeat(len(channels)).tolist()],
            "channel": channels * len(panel),
            "windows": counts,
        }
        return self.describe(pooled), {
            "by_series": to_records(series | by_series.by_group(), counts > 0),
            "by_step": to_records({"step": steps + 1} | by_step.by_group()),
        }

    def cluster(self, model: Runner) -> Clusters:
        """Makes a cluster of each series or, if they are few, of each block of time."""
        spans, horizon, windows = self.spans, self.horizon, self.windows
        ends = np.minimum(windows.origins + horizon, spans.stops[windows.series])
        steps = np.zeros_like(spans.starts)  # [series]: up to the end of the last window
        np.maximum.at(steps, windows.series, ends - spans.starts[windows.series])
        blocks = count_blocks(steps, horizon)
        lengths, firsts, count = steps / blocks.clip(1), offsets_of(blocks), int(blocks.sum())

        pooled, by_block = Totals(FORECAST_METRICS), Totals(COMPARED, count)
        # Within one series, the MAE ranks models as the MASE does, and it is always defined.
        by_series = Totals([metrics.mae], len(steps) * self.panel.values.shape[1])
        for piece, rows in self.forecast_all(model, pooled):
            series = piece.series[:, None]
            elapsed = piece.origins[:, None] + np.arange(horizon) - spans.starts[series]
            block = np.minimum(elapsed // lengths[series], blocks[series] - 1).astype(np.int64)
            by_block.add(rows, (firsts[series] + block)[..., None])
            by_series.add(rows, group_by_series(piece))

        name, caveats = "blocks of time" if (blocks > 1).any() else "series", []
        if (lengths[blocks > 1] < horizon).any():
            caveats.append(
                "The test part is only a few horizons long, so the intervals may be too narrow. "
                "Give more series, or a longer test part."
            )
        scores, losses = self.describe(pooled), by_series.by_group()["mae"]
        return Clusters(count, name, by_block.pool, scores, losses, caveats)

    def cluster_unlearned(
        self, served: Pipeline, candidate: Runner, learned: Array | None
    ) -> Contest | None:
        """Runs both on the steps after those in the served model's digests, and in `learned`."""
        panel, spans, spec = self.panel, self.spans, cast(ForecastTask, served.task).spec
        ends = find_learned_ends(panel, read_learned(served.bundle), spec.seen)
        starts = np.max([spans.starts, ends, find_learned_ends(panel, learned, None)], 0)
        left = replace(self, spans=replace(spans, starts=np.minimum(starts, spans.stops)))
        if not len(left.windows):
            return None
        old = left.adapt_to_model(panel, spec.context).cluster(served)
        new = left.cluster(self.before_refit or candidate)
        return Contest(old, new, *(int((x.stops - x.starts).sum()) for x in (left.spans, spans)))


def count_blocks(steps: Array, horizon: int) -> Array:
    """[series]: the blocks of time that each one's tested steps are cut into; 0 if it has none.

    Errors less than a horizon apart share their causes, so a block is at least that long if it can.
    """
    series = max(1, int(np.count_nonzero(steps)))
    counts = (steps // horizon).clip(1, -(-WANTED_CLUSTERS // series))
    if counts[steps > 0].sum() < FEWEST_BLOCKS:
        counts = counts.clip(-(-FEWEST_BLOCKS // series))
    return np.asarray(np.minimum(counts, steps))


def name_channels(panel: Panel) -> list[str]:
    return list(panel.names or map(str, range(1, panel.values.shape[1] + 1)))


def group_by_series(windows: Windows) -> Array:
    """Numbers the rows so that each channel of a series is a group: [windows, 1, channels]."""
    channels = windows.panel.values.shape[1]
    return np.asarray(windows.series[:, None, None] * channels + np.arange(channels))


def format_forecasts(
    panel: Panel, pieces: Iterable[tuple[Windows, NumberRows]], *, spelled: bool
) -> Iterator[pa.Table]:
    """Makes the tables of `--output`, with a row for each known value of each forecast.

    `cutoff` is the last time that a forecast read. Without times, it and `time` count steps.
    """
    ids, times = id_column(panel.roster), panel.times
    days = bool(times and times.dated and (times.wall == times.wall.astype("M8[D]")).all())

    def format_times(rows: Array, series: Array) -> pa.Array:
        if times is None:
            return as_arrow(rows - panel.starts[series] + 1)
        _, firsts, which = np.unique(times.ticks[rows], return_index=True, return_inverse=True)
        distinct = times[rows[firsts]]
        labels = distinct.labels(days=days) if spelled else None
        return time_column(distinct, labels).take(as_arrow(which))

    for windows, found in pieces:
        assert found.mean is not None and found.deciles is not None
        window, channel, step = np.nonzero(~np.isnan(found.actual.swapaxes(1, 2)))
        series, origins = windows.series[window], windows.origins[window]
        lines = {"actual": found.actual, "point": found.point, "mean": found.mean}
        lines |= {f"q{level}": line for level, line in zip(DECILES, found.deciles, strict=True)}
        columns = {
            "id": ids.take(as_arrow(panel.places[series])),
            "channel": texts_at(name_channels(panel), channel),
            "cutoff": format_times(origins - 1, series),
            "step": step + 1,
            "time": format_times(origins + step, series),
            **{name: line[window, step, channel] for name, line in lines.items()},
        }
        yield table_of(columns)


def choose_stride(panel: Panel, spans: Spans, horizon: int, season: int, forecasts: int) -> int:
    """Finds the least stride within a count of forecasts that meets every phase of a season."""
    steps = spans.stops - spans.starts
    origins = int((steps[steps > 0] - horizon + 1).clip(1).sum())
    stride = max(1, math.ceil(origins * panel.values.shape[1] / forecasts))
    while math.gcd(stride, season) > 1:
        stride += 1
    return stride


def read_test_data(
    source: Source, reading: Reading, asked: Backtesting, spec: ForecasterSpec
) -> Dataset:
    if asked.test is not None and asked.split:
        raise InputError("--test is the test part, so it takes no --split. Leave one out.")
    dataset = read_dataset(source, reading, spec.columns, spec.frequency, asked.test)
    if asked.holidays:
        check_region(asked.holidays)
        dataset.panel.static[COUNTRY] = np.full(len(dataset.panel), asked.holidays.upper(), object)
    return replace(dataset, panel=blank_missing_codes(dataset.panel))


def read_own_panel(
    name: str,
    lead: Dataset,
    source: Source,
    reading: Reading,
    asked: Backtesting,
    spec: ForecasterSpec,
) -> Panel:
    """Reads the lead model's series and targets, with the covariates that `spec` names."""
    if not lead.layout.steps:
        own = lead.layout.own
        roles = {"id": ",".join(own.id), "time": ",".join(own.time), "target": own.targets}
        roles |= {} if spec.columns else {"future": own.future}
        reading = reading.model_copy(update={role: each for role, each in roles.items() if each})
    panel, first = read_test_data(source, reading, asked, spec).panel, lead.panel
    alike = np.array_equal(panel.offsets, first.offsets)
    if not (alike and np.array_equal(panel.values, first.values, equal_nan=True)):
        raise InputError(
            f"{name} forecasts {quote_value(panel.names)} in steps of {panel.frequency}, and "
            f"another model {quote_value(first.names)} in steps of {first.frequency}. "
            "Compare models that forecast the same columns."
        )
    return panel


def plan_backtest(
    dataset: Dataset, reading: Reading, asked: Backtesting, spec: ForecasterSpec, spans: Spans
) -> Backtest:
    """Chooses the season and the stride. It forecasts a test file's steps, or else `spans`."""
    panel, horizon, notes = dataset.panel, asked.horizon or spec.horizon, list[str]()
    if dataset.test_starts is not None:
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
    season = asked.season or (same_steps and spec.season) or find_usual_season(panel, spans.starts)
    stride = reading.stride or choose_stride(panel, spans, horizon, season, spec.backtest_forecasts)
    steps = spec.context, horizon, season, stride
    return Backtest(panel, spans, *steps, asked.scaled, notes, asked.allow_negative)


def choose_test_spans(panel: Panel, split: str | None, horizon: int, ends: Array) -> Spans:
    """Takes the split's test part, or the steps after the learned `ends`, or each series' end."""
    if split:
        cuts = cut(panel, split)
        return Spans(cuts.train, cuts.validation, cuts.test)
    stops, known = last_origins(panel), ends > panel.starts
    shares = (VALIDATION_SHARE * (stops - panel.starts)).astype(np.int64).clip(horizon)
    starts = np.maximum(stops - shares, panel.starts)
    if (known & (stops - ends >= horizon)).any():
        starts = np.where(known, np.minimum(ends, stops), starts)
    return Spans(starts, starts, stops)


def choose_unlearned_spans(
    panel: Panel, asked: Backtesting, horizon: int, ends: Array
) -> tuple[Spans, int]:
    """Chooses the rows after the learned `ends`, and a horizon that fits in them.

    With a split, or with no such rows, it takes those that `evaluate` would.
    """
    usual = choose_test_spans(panel, asked.split, asked.horizon or horizon, panel.starts)
    starts = np.minimum(np.where(ends > panel.starts, ends, usual.starts), usual.stops)
    longest = int((usual.stops - starts).max())
    if asked.split or (ends == panel.starts).all() or longest < (asked.horizon or 1):
        return usual, horizon
    return Spans(starts, starts, usual.stops), asked.horizon or min(horizon, longest)
