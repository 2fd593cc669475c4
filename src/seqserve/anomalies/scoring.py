"""Scores the steps of a panel: the tracker's pass, the model's runs, then the verdicts."""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from ..core.arrays import Array, Floats, is_plain
from ..core.panel import Panel, offsets_of, ranges
from ..core.windows import Windows
from ..forecaster.seasons import calendar_season
from ..forecaster.task import ForecastTask
from ..runtime.plan import Runs
from . import native
from .blocks import MAX_HORIZON, Blocks

# A history of some thousand steps cannot show that a thing it holds is rarer than this. So only
# what is new to a series gets a smaller chance. Normal noise looks new about this often.
NEW_CHANCE = 3e-4
LEAST_CHANCE = 1e-15
# Of a run. The tracker has read the rest, and longer runs cost more and predict no better.
CONTEXT_STEPS, CONTEXT_SEASONS = 512, 3


@dataclass(frozen=True, slots=True)
class ScoredSteps:
    """Each array has a row for each scored step, series by series. NaN is too little history."""

    rows: Array  # of the panel
    scores: Floats
    causes: Array  # the most surprising channel
    expected: Floats  # [steps, channels]
    reach: Floats  # [steps, channels]: from there to either edge of the band


def block_horizon(task: ForecastTask) -> int:
    return min(task.spec.reach, MAX_HORIZON)


def block_context(task: ForecastTask) -> int:
    return min(task.spec.context, max(CONTEXT_STEPS, CONTEXT_SEASONS * (task.spec.season or 0)))


class Scoring:
    """The work on the rows [start, stop) of each series. `tokens` is its cost."""

    def __init__(
        self, task: ForecastTask, panel: Panel, starts: Array, stops: Array, level: float
    ) -> None:
        self.task, self.horizon = task, block_horizon(task)
        self.rows = ranges(starts, stops)
        # Several channels share the chance of a false flag.
        self.share = 1 - level ** (1 / panel.values.shape[1])
        self.blocks = blocks = Blocks.covering(
            starts - panel.starts, stops - panel.starts, self.horizon
        )
        # Once the season is chosen again, the whole history is read again with it.
        firsts, lasts, stretch = blocks.stretches()
        histories = prefixes(panel, blocks.series[firsts], blocks.stops[lasts])
        first_kept = blocks.origins[firsts]
        on_own_steps = panel.frequency in (None, task.spec.frequency)
        seasons = (on_own_steps and task.spec.season) or 0, calendar_season(panel)
        self.steps = native.track(
            histories, seasons, self.share, blocks.season_steps[firsts], first_kept
        )
        kept_offsets = offsets_of(histories.lengths - first_kept)
        self.step_starts = kept_offsets[stretch] + blocks.origins - first_kept[stretch]

        origins = histories.starts[stretch] + blocks.origins
        windows = Windows.before(histories, stretch, origins, block_context(task))
        self.forecast_blocks = np.flatnonzero(can_forecast(windows))
        self.windows = windows.take(self.forecast_blocks)
        self.tokens = task.tokens(self.windows, self.horizon)

    def runs(self) -> Runs[ScoredSteps]:
        blocks, windows = self.blocks, self.windows
        forecasts = np.full((len(blocks.series), self.horizon, self.steps.shape[1]), np.nan)
        if len(windows):
            medians = yield from self.task.quantiles(windows, self.tokens, self.horizon, (0.5,))
            forecasts[self.forecast_blocks] = medians[:, 0]
        edge = -NormalDist().inv_cdf(max(self.share, LEAST_CHANCE) / 2)
        lengths, unscored = blocks.stops - blocks.origins, blocks.starts - blocks.origins
        expected, reach, chances, novelty = native.judge(
            self.steps, forecasts, edge, self.step_starts, lengths, unscored
        )
        return ScoredSteps(self.rows, *joint_scores(chances, novelty), expected, reach)


def prefixes(panel: Panel, series: Array, lengths: Array) -> Panel:
    """Copies of the first steps of these series. Covariates known in advance come from its rows."""
    starts = panel.starts[series]
    copied = panel.between(starts, starts + lengths)
    values = np.ascontiguousarray(copied.values, np.float64)
    static = {name: cells[series] for name, cells in panel.static.items()}
    return replace(copied, places=panel.places[series], values=values, ahead={}, static=static)


def can_forecast(windows: Windows) -> Array:
    """[windows]: whether each channel has a value to read."""
    values = windows.panel.values
    if is_plain(values):
        return np.asarray(windows.lengths > 0)
    seen = np.pad((~np.isnan(values)).cumsum(0), ((1, 0), (0, 0)))
    return np.asarray((seen[windows.origins] > seen[windows.starts]).all(1))


def joint_scores(chances: Floats, novelty: Floats) -> tuple[Floats, Array]:
    """[steps, channels] -> each step's score, and the channel that caused it."""
    channels = chances.shape[1]
    judged = ~np.isnan(chances)
    chances = np.where(judged, chances, 1).clip(1e-300, 1 - 1e-16)
    of_error = -np.expm1(channels * np.log1p(-chances))  # that any channel is this far off
    # The floor keeps the order of the chances below it.
    of_error = np.maximum(of_error, NEW_CHANCE * (1 + 1 / (1 - np.log(of_error))))
    of_novelty = np.where(novelty > 0, channels * NEW_CHANCE / novelty.clip(1, 1e100) ** 2, 1)
    least = np.minimum(of_error, of_novelty)
    scores = np.where(judged.any(1), 1 - least.min(1).clip(LEAST_CHANCE), np.nan)
    return scores, least.argmin(1)
