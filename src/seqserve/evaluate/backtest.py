"""Rolling-origin backtests: which steps are forecast, and a forecaster's scores on them."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import pyarrow as pa

from ..core.arrays import Array, Floats, mean_ranges
from ..core.console import progress
from ..core.errors import InputError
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
from ..forecaster.spec import Backtesting, ForecasterSpec, ForecastOptions, TrainedRows
from ..forecaster.task import ForecastTask
from ..io.answers import id_column
from ..io.options import Reading, Source
from ..io.series import Dataset, read_dataset
from ..io.table import as_arrow, table_of, texts_at
from ..io.writing import time_column
from ..runtime.plan import Plan, Rows
from ..task import Runner, Scores, Task
from . import metrics
from .baselines import make_baselines, seasonal_errors
from .metrics import (
    DECILES,
    FORECAST_METRICS,
    POINT_METRICS,
    WANTED_CLUSTERS,
    Clusters,
    NumberRows,
    Totals,
    to_records,
)
from .summary import write_notes

VALUES_IN_FLIGHT = 100_000  # forecast at once: windows times steps times channels
DETAILED = (*POINT_METRICS, metrics.wql, metrics.coverage)
COMPARED = (metrics.mase, metrics.mae, metrics.mse, metrics.smape, metrics.wql)
FEWEST_BLOCKS = 6  # of time, even if they must be shorter than the horizon
DATED_RUN, UNDATED_RUN = 8, 16  # steps in a row, by which a series is recognised
MOST_DIGESTS = 100_000  # a larger table keeps a sample, and the end of each series
MIXER = np.uint64(0x9E3779B97F4A7C15)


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


def stride_within(panel: Panel, spans: Spans, horizon: int, season: int, forecasts: int) -> int:
    """Finds the least stride within a count of forecasts that meets every phase of a season."""
    steps = spans.stops - spans.starts
    origins = int((steps[steps > 0] - horizon + 1).clip(1).sum())
    stride = max(1, math.ceil(origins * panel.values.shape[1] / forecasts))
    while math.gcd(stride, season) > 1:
        stride += 1
    return stride


def read_backtest(
    source: Source,
    reading: Reading,
    asked: Backtesting,
    spec: ForecasterSpec,
    learned: Array | None = None,
) -> Backtest:
    """Reads a backtest on the steps that a model has not learned, by its digests, if it can."""
    dataset = read_test_data(source, reading, asked, spec)
    progress.print(dataset.describe())
    panel, seen, split, notes = dataset.panel, spec.seen, asked.split, []
    ends = find_learned_ends(panel, learned, seen)
    # A split counts rows from the start, so it only holds for a table that starts alike.
    own = seen.split if seen and seen.fingerprint == fingerprint(panel) else None
    has_more = panel.starts[0] < ends[0] < last_origins(panel)[0]
    if own and not split and asked.test is None and has_more and parse_split(own)[2] > 0:
        split = own
        notes.append(f"This is the test part of the split {own}, which the model was trained with.")
    spans = choose_test_spans(panel, split, asked.horizon or spec.horizon, ends)
    backtest = plan_backtest(dataset, reading, asked, spec, spans)
    if (backtest.spans.starts < np.minimum(ends, backtest.spans.stops)).any():
        notes.append(
            "Training or calibration used these rows, so the scores flatter the model. "
            "Train with --split to keep a test part."
        )
    backtest.notes[:0] = notes
    return backtest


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
    stride = reading.stride or stride_within(panel, spans, horizon, season, spec.backtest_forecasts)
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


def digest_runs(panel: Panel) -> tuple[Array, Array]:
    """Digests each run of steps, with its dates. Gives the digests, and each run's last row.

    Without dates, a run that keeps to one or two values could be from anywhere, and is left out.
    The digests are stored in bundles, so they must never change.
    """
    with np.errstate(over="ignore"):  # single precision, so that a trip through CSV changes nothing
        cells = np.nan_to_num(panel.values.astype("<f4") + 0).view("<u4").astype(np.uint64)
    dates = panel.times.wall.view(np.uint64) if panel.times and panel.times.dated else None
    steps = mix_digests(cells.T if dates is None else [*cells.T, dates])
    length = UNDATED_RUN if dates is None else DATED_RUN
    rows = ranges(np.minimum(panel.starts + length - 1, panel.stops), panel.stops)
    if dates is None:
        changes = np.cumsum((steps != np.roll(steps, 1)) & (steps != np.roll(steps, 2)))
        rows = rows[changes[rows] - changes[rows - length + 1] >= length // 2]
    return mix_digests(steps[rows - lag] for lag in range(length)), rows


def mix_digests(columns: Iterable[Array]) -> Array:
    digests: Any = np.uint64(1)
    for column in columns:
        digests = (digests ^ column) * MIXER
        digests ^= digests >> np.uint64(29)
    return np.asarray(digests)


def digest_steps(panel: Panel) -> Array:
    """Digests a training table, so that `find_learned_ends` recognises any stretch of it."""
    digests, rows = digest_runs(panel)
    is_last = np.diff(panel.offsets.searchsorted(rows, "right"), append=len(panel) + 1) > 0
    return np.asarray(digests[is_last | (digests % (len(rows) // MOST_DIGESTS + 1) == 0)])


def find_learned_ends(panel: Panel, learned: Array | None, seen: TrainedRows | None) -> Array:
    """[series]: the row after the last that a model has learned, or the series' first row.

    Where the digests cannot tell, `seen` recognises the table by the start of its first series.
    """
    ends, dated = panel.starts.copy(), bool(panel.times and panel.times.dated)
    if learned is not None and len(learned):
        digests, rows = digest_runs(panel)
        rows = rows[np.isin(digests, learned)]
        np.maximum.at(ends, panel.offsets.searchsorted(rows, "right") - 1, rows + 1)
        if dated and not len(rows):  # another table, even if it too starts with zeros
            return ends
    if not seen or seen.fingerprint != fingerprint(panel):
        return ends
    stops = last_origins(panel)
    guessed = stops - max(0, stops[0] - seen.steps)
    return np.where((ends > panel.starts) & dated, ends, np.maximum(ends, guessed))
