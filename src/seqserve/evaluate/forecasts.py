"""A backtest's scores for each series, step and block of time, and its rows."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ..core.arrays import Array, Floats
from ..core.console import progress
from ..core.errors import InputError, brief
from ..core.panel import Panel, offsets_of, ranges
from ..core.windows import Windows, last_origins
from ..forecaster.spec import Backtesting, Forecaster, ForecasterSpec
from ..forecaster.split import TrainedRows, fingerprint
from ..io.answers import id_column
from ..io.options import Reading, Source
from ..io.series.reading import Dataset
from ..runtime.bundle import Bundle, read_learned
from ..task import Runner, Scores
from .assessment import (
    Comparable,
    Entrant,
    SharedRows,
    as_records,
    unknown_training,
    warn_of_overlap,
)
from .backtest import Backtest, Hindcasts, Spans, backtest_of, read_test_data, test_spans
from .metrics import DECILES, GroupedTally, Tally

if TYPE_CHECKING:
    import pyarrow as pa

DETAILED = ("mse", "mae", "mase", "smape", "wape", "bias", "wql", "coverage")
COMPARED = ("mase", "mae", "mse", "smape", "wql")
WANTED_CLUSTERS = 20  # with fewer series, each is cut into blocks of time
FEWEST_BLOCKS = 6  # even if they must be shorter than the horizon


class BacktestAssessment(Comparable):
    """Runs the model once: while `rows` is read, or else when a score is first asked for."""

    counted, member = "windows", "series"

    def __init__(self, backtest: Backtest, model: Runner) -> None:
        super().__init__(backtest, model)
        self.backtest = backtest
        self.channels = backtest.panel.values.shape[1]
        self._tallies: tuple[Tally, dict[str, GroupedTally]] | None = None
        spans, series, origins = backtest.spans, backtest.windows.series, backtest.windows.origins
        steps = np.zeros_like(spans.starts)  # [series]: up to the end of the last window
        ends = np.minimum(origins + backtest.horizon, spans.stops[series])
        np.maximum.at(steps, series, ends - spans.starts[series])
        self.blocks = block_counts(steps, backtest.horizon)
        self.block_steps = steps / self.blocks.clip(1)
        self.cluster = "blocks of time" if (self.blocks > 1).any() else "series"

    def tallied(self) -> Iterator[Hindcasts]:
        backtest, channels, steps = self.backtest, self.channels, np.arange(self.backtest.horizon)
        whole, first_blocks = Tally(), offsets_of(self.blocks)
        parts = {
            "series": GroupedTally(len(backtest.panel) * channels, DETAILED),
            "step": GroupedTally(len(steps), DETAILED),
            "cluster": GroupedTally(self.clusters, COMPARED),
        }
        for found in backtest.hindcasts(self.model):
            series = found.windows.series[:, None]
            elapsed = found.windows.origins[:, None] + steps - backtest.spans.starts[series]
            block = np.minimum(elapsed // self.block_steps[series], self.blocks[series] - 1)
            groups = {
                "series": series[..., None] * channels + np.arange(channels),
                "step": steps[:, None],
                "cluster": (first_blocks[series] + block.astype(np.int64))[..., None],
            }
            terms = backtest.terms(found)
            whole.count(terms)
            for name, tally in parts.items():
                tally.count(terms, groups[name])
            yield found
        self._tallies = whole, parts

    @property
    def tallies(self) -> tuple[Tally, dict[str, GroupedTally]]:
        if self._tallies is None:
            deque(self.tallied(), maxlen=0)
        assert self._tallies
        return self._tallies

    @cached_property
    def scores(self) -> Scores:
        return self.backtest.with_facts(self.tallies[0].means())

    def channel_names(self) -> list[str]:
        return list(self.backtest.panel.names or map(str, range(1, self.channels + 1)))

    def details(self) -> Scores:
        panel, parts = self.backtest.panel, self.tallies[1]
        windows = np.bincount(self.backtest.windows.series, minlength=len(panel))
        ids = id_column(panel.roster).to_pylist()
        by_series: dict[str, Any] = {
            "id": [ids[place] for place in panel.places.repeat(self.channels).tolist()],
            "channel": self.channel_names() * len(panel),
            "windows": windows.repeat(self.channels),
        }
        steps = {"step": np.arange(1, self.backtest.horizon + 1)}
        records = as_records({**by_series, **parts["series"].means()})
        return {
            "by_series": [record for record in records if record["windows"]],
            "by_step": as_records(steps | parts["step"].means()),
        }

    def rows(self, *, spelled: bool) -> Iterator["pa.Table"]:
        """`cutoff` is the last time that a forecast read. Without times, both count steps."""
        from ..io.arrow import as_arrow, table_of, texts_at
        from ..io.writing import time_column

        panel = self.backtest.panel
        ids, times = id_column(panel.roster), panel.times
        days = bool(times and times.dated and (times.wall == times.wall.astype("M8[D]")).all())

        def moments(rows: Array, series: Array) -> "pa.Array":
            if times is None:
                return as_arrow(rows - panel.starts[series] + 1)
            _, firsts, which = np.unique(times.ticks[rows], return_index=True, return_inverse=True)
            distinct = times[rows[firsts]]
            labels = distinct.labels(days=days) if spelled else None
            return time_column(distinct, labels).take(as_arrow(which))

        for found in self.tallied():
            window, channel, step = np.nonzero(~np.isnan(found.actual.swapaxes(1, 2)))
            series, origins = found.windows.series[window], found.windows.origins[window]
            lines = {"actual": found.actual, "point": found.deciles[:, 4], "mean": found.mean}
            lines |= {f"q{level}": found.deciles[:, n] for n, level in enumerate(DECILES)}
            columns = {
                "id": ids.take(as_arrow(panel.places[series])),
                "channel": texts_at(self.channel_names(), channel),
                "cutoff": moments(origins - 1, series),
                "step": step + 1,
                "time": moments(origins + step, series),
                **{name: line[window, step, channel] for name, line in lines.items()},
            }
            yield table_of(columns)

    @property
    def losses(self) -> Floats:
        """Within one series, the MAE ranks models as the MASE does, and it is always defined."""
        return self.tallies[1]["series"].means()["mae"]

    @property
    def clusters(self) -> int:
        return int(self.blocks.sum())

    def weighted(self, weights: Floats) -> dict[str, float]:
        found = self.tallies[1]["cluster"].weighted(weights)
        return {name: found[name] for name in COMPARED if self.scores[name] is not None}

    def caveats(self) -> list[str]:
        cut = self.blocks > 1
        if not (self.block_steps[cut] < self.backtest.horizon).any():
            return []
        return [
            "The test part is only a few horizons long, so the intervals may be too narrow. "
            "Give more series, or a longer test part."
        ]


def block_counts(steps: Array, horizon: int) -> Array:
    """[series]: the blocks of time that each one's tested steps are cut into; 0 if it has none.

    Errors less than a horizon apart share their causes, so a block is at least that long if it can.
    """
    series = max(1, int(np.count_nonzero(steps)))
    counts = (steps // horizon).clip(1, -(-WANTED_CLUSTERS // series))
    if counts[steps > 0].sum() < FEWEST_BLOCKS:
        counts = counts.clip(-(-FEWEST_BLOCKS // series))
    return np.asarray(np.minimum(counts, steps))


assess = BacktestAssessment

DATED_RUN, UNDATED_RUN = 8, 16  # steps in a row, by which a series is recognised
MOST_DIGESTS = 100_000  # a larger table keeps a sample, and the end of each series
MIXER = np.uint64(0x9E3779B97F4A7C15)


def read_shared(
    entrants: Sequence[Entrant], source: Source, reading: Reading, asked: Backtesting
) -> SharedRows:
    """The first trained model says what the columns are for. Each reads its own covariates."""
    specs = {each.name: cast(Forecaster, each.task).spec for each in entrants}
    trained = [spec for spec in specs.values() if spec.columns] or list(specs.values())
    dataset = read_test_data(source, reading, asked, trained[0])
    progress.print(dataset.describe())
    panels = {}
    for name, spec in specs.items():
        panels[name] = own_panel(dataset, source, reading, asked, spec, trained[0])
        check_same_targets(name, panels[name], dataset.panel)

    shared = replace(
        trained[0],
        context=min(spec.context for spec in specs.values()),
        horizon=min(spec.horizon for spec in trained),
        backtest_forecasts=min(spec.backtest_forecasts for spec in specs.values()),
    )
    panel = dataset.panel
    ends = {
        each.name: find_learned_ends(panel, read_learned(each.bundle), specs[each.name].seen)
        for each in entrants
    }
    spans, horizon = choose_spans(panel, asked, shared.horizon, np.max(list(ends.values()), 0))
    notes = []
    if asked.test is None and horizon < shared.horizon:
        notes.append(f"Only {horizon} step(s) are new to every model, so that is the horizon.")
        shared = replace(shared, horizon=horizon)
    common = backtest_of(dataset, reading, asked, shared, spans)
    backtests = []
    for each in entrants:
        panel, context = panels[each.name], specs[each.name].context
        own = replace(common, panel=panel, context=context, notes=[])
        own.windows = Windows.before(panel, common.windows.series, common.windows.origins, context)
        own.baseline_scores = common.baseline_scores
        backtests.append(own)
    series, origins = common.windows.series, common.windows.origins
    used = [name for name, rows in ends.items() if (origins < rows[series]).any()]
    unknown = [name for name, rows in ends.items() if (rows == dataset.panel.starts).all()]
    if clean := [name for name in ends if name not in (*used, *unknown)]:
        notes.append(f"The rows come after those that {', '.join(clean)} trained on.")
    if used:
        notes.append(f"{warn_of_overlap(used)} Train with --split, or compare on newer rows.")
    if unknown:
        notes.append(unknown_training(unknown))
    return SharedRows(backtests, [*common.notes, *notes], used)


def assess_unlearned(
    holdout: Backtest, candidate: Runner, served: Runner, bundle: Bundle, learned: Array | None
) -> tuple[list[Comparable], float]:
    panel, spans, spec = holdout.panel, holdout.spans, cast(Forecaster, served.task).spec
    ends = find_learned_ends(panel, read_learned(bundle), spec.seen)
    starts = np.max([spans.starts, ends, find_learned_ends(panel, learned, None)], 0)
    left = replace(spans, starts=np.minimum(starts, spans.stops))
    new = replace(holdout, spans=left)
    if not len(new.windows):
        return [], 0.0
    old = replace(new, context=spec.context)
    old.windows = Windows.before(panel, new.windows.series, new.windows.origins, spec.context)
    old.baseline_scores = new.baseline_scores
    share = (left.stops - left.starts).sum() / (spans.stops - spans.starts).sum()
    return [assess(old, served), assess(new, candidate)], float(share)


def own_panel(
    lead: Dataset,
    source: Source,
    reading: Reading,
    asked: Backtesting,
    spec: ForecasterSpec,
    lead_spec: ForecasterSpec,
) -> Panel:
    if (spec.columns, spec.frequency) == (lead_spec.columns, lead_spec.frequency):
        return lead.panel
    if not lead.layout.steps:
        own = lead.layout.own
        roles = {"id": ",".join(own.id), "time": ",".join(own.time), "target": own.targets}
        roles |= {} if spec.columns else {"future": own.future}
        reading = reading.model_copy(update={role: name for role, name in roles.items() if name})
    return read_test_data(source, reading, asked, spec).panel


def check_same_targets(name: str, panel: Panel, lead: Panel) -> None:
    alike = np.array_equal(panel.offsets, lead.offsets)
    if not (alike and np.array_equal(panel.values, lead.values, equal_nan=True)):
        raise InputError(
            f"{name} forecasts {brief(panel.names)} in steps of {panel.frequency}, and another "
            f"model {brief(lead.names)} in steps of {lead.frequency}. "
            "Compare models that forecast the same columns."
        )


def choose_spans(panel: Panel, asked: Backtesting, horizon: int, ends: Array) -> tuple[Spans, int]:
    """Chooses the rows after the learned `ends`, and a horizon that fits in them.

    With a split, or with no such rows, it takes those that `evaluate` would.
    """
    usual = test_spans(panel, asked.split, asked.horizon or horizon, None, [])
    starts = np.minimum(np.where(ends > panel.starts, ends, usual.starts), usual.stops)
    longest = int((usual.stops - starts).max())
    if asked.split or (ends == panel.starts).all() or longest < (asked.horizon or 1):
        return usual, horizon
    return Spans(starts, starts, usual.stops), asked.horizon or min(horizon, longest)


def digest_runs(panel: Panel) -> tuple[Array, Array]:
    """Digests each run of steps, with its dates. Gives the digests, and each run's last row.

    Without dates, a run that seldom changes could be from anywhere, and is left out. The digests
    are stored in bundles, so they must never change.
    """
    with np.errstate(over="ignore"):  # single precision, so that a trip through CSV changes nothing
        cells = np.nan_to_num(panel.values.astype("<f4") + 0).view("<u4").astype(np.uint64)
    dates = panel.times.wall.view(np.uint64) if panel.times and panel.times.dated else None
    steps = mix(cells.T if dates is None else [*cells.T, dates])
    length = UNDATED_RUN if dates is None else DATED_RUN
    rows = ranges(np.minimum(panel.starts + length - 1, panel.stops), panel.stops)
    if dates is None:
        changes = np.cumsum(steps != np.roll(steps, 1))
        rows = rows[changes[rows] - changes[rows - length + 1] >= length // 2]
    return mix(steps[rows - lag] for lag in range(length)), rows


def mix(columns: Iterable[Array]) -> Array:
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

    Where the digests do not tell, `seen` recognises the table by the start of its first series.
    """
    ends = panel.starts.copy()
    if learned is not None:
        digests, rows = digest_runs(panel)
        rows = rows[np.isin(digests, learned)]
        np.maximum.at(ends, panel.offsets.searchsorted(rows, "right") - 1, rows + 1)
    if not seen or seen.fingerprint != fingerprint(panel):
        return ends
    stops = last_origins(panel)
    guessed = test_spans(panel, None, 1, seen, []).starts if stops[0] > seen.steps else stops
    is_exact = (ends > panel.starts) & bool(panel.times and panel.times.dated)
    return np.where(is_exact, ends, np.maximum(ends, guessed))
