"""A backtest's scores for each series, step and block of time, and its rows."""

from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ...core.arrays import Array, Floats
from ...core.panel import offsets_of
from ...routes.answers import id_column
from ...routes.assessment import Comparable, as_records
from ...routes.task import Runner, Scores
from .rolling import Backtest, Hindcasts
from .scores import DECILES, GroupedTally, Tally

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
        from ...io.arrow import as_arrow, table_of, texts_at
        from ...io.writing import time_column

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
