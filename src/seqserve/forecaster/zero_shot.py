"""Runs `zero-shot`: a small network for short series, and Chronos-2 for the others.

Where Chronos-2's context or horizon does not reach, it also forecasts a coarser copy of the series.
"""

from dataclasses import dataclass, replace

import numpy as np
from pydantic import PositiveInt

from ..core.arrays import Array, Floats, largest_sizes
from ..core.panel import Panel
from ..core.windows import Windows
from ..runtime.plan import Rows, Runs
from ..task import Facts
from .chronos import MAX_TOKENS, ChronosContract, ChronosTask, append_covariates
from .quantiles import Levels, normal_scores, sum_in_order
from .seasons import calendar_season
from .spec import MAX_HORIZON

# Runs are sized and timed in tokens, so those of the two networks must cost about the same.
SMALL_TOKENS, LARGE_TOKENS = 4, 32  # for a whole channel; for each patch
BLENDED_STEPS = 1024  # the classical methods see no more, and only harm a longer series
COARSE_STEPS = 12  # that one step of the coarser copy averages
LEAST_DAYS = 28  # a context that covers less has seen too few weeks
DISAGREEMENT = 0.5  # the share of a pull towards the coarser copy that widens the 80% band


class ZeroShotContract(ChronosContract):
    """Its `context` and `horizon` are those of one run of Chronos-2."""

    short: PositiveInt  # the most steps that the small network takes
    history: PositiveInt  # steps that a coarser copy may draw on

    def describe(self) -> Facts:
        return super().describe() | {
            "history": f"it reads the newest {self.context:,} steps, or {self.history:,} coarsely",
            "blend": "with classical forecasts, except for long series and known covariates",
            "network": "a small one for short series with no covariates, and otherwise Chronos-2",
        }


@dataclass(frozen=True)
class Histories:
    """Series with the same channels: the targets, and then the covariates."""

    values: Floats  # [rows, steps, channels], padded on the right with anything
    lengths: Array
    future: Floats  # [rows, horizon, channels], NaN where it is not known

    def take(self, rows: Array, channels: Array) -> "Histories":
        lengths = self.lengths[rows]
        values, future = self.values[rows, : lengths.max()], self.future[rows]
        return Histories(values.compress(channels, 2), lengths, future.compress(channels, 2))

    def own_values(self) -> Floats:
        """Gives the values with NaN for the padding."""
        own = np.arange(self.values.shape[1]) < self.lengths[:, None]
        return np.where(own[..., None], self.values, np.nan)

    def coarsen(self, factor: int, context: int) -> "Histories":
        """Averages each `factor` steps, counted from the origin in both directions."""
        lengths = (self.lengths // factor).clip(1, context)
        steps = (self.lengths - lengths * factor)[:, None] + np.arange(lengths.max() * factor)
        past = np.take_along_axis(
            self.values, steps.clip(0, self.lengths[:, None] - 1)[..., None], 1
        )
        future = np.pad(self.future, ((0, 0), (0, -self.future.shape[1] % factor), (0, 0)), "edge")
        return Histories(average_steps(past, factor), lengths, average_steps(future, factor))


class ZeroShotTask(ChronosTask):
    kind = "zero_shot"
    Contract = ZeroShotContract
    contract: ZeroShotContract
    most_tokens = MAX_TOKENS * LARGE_TOKENS

    def __init__(self, contract: ZeroShotContract) -> None:
        super().__init__(contract)
        self.spec = replace(self.spec, context=contract.history, reach=MAX_HORIZON)

    def probes(self) -> list[object]:
        """Adds items with a covariate, so that Chronos-2 also meets short series."""
        steps, probes = self.spec.horizon, super().probes()
        deals = [float(step % 5 == 0) for step in range(40 + steps)]
        for sales in (probes[0], probes[3], probes[4]):
            assert isinstance(sales, list)
            values = [each * (1 + deal) for each, deal in zip(sales[:40], deals, strict=False)]
            probes.append(
                {"values": {"y": values, "deal": deals[:40]}, "future": {"deal": deals[40:]}}
            )
        return probes

    def is_short(self, panel: Panel, lengths: Array, horizon: int) -> Array:
        """Marks the series for the small network, which is weaker on weekly and finer steps."""
        most = self.contract.short // (3 if 0 < step_days(panel) <= 7 else 1)
        return np.asarray((lengths <= most) & (horizon <= self.spec.horizon))

    def is_too_fine(self, panel: Panel, lengths: Array) -> Array:
        """Marks the series that are longer than the context, where that covers too few days."""
        context = self.contract.context
        return np.asarray((lengths > context) & (0 < context * step_days(panel) < LEAST_DAYS))

    def needs_coarse(self, panel: Panel, lengths: Array, horizon: int) -> Array:
        too_fine = self.is_too_fine(panel, lengths) & (horizon >= COARSE_STEPS)
        return np.asarray(too_fine | (horizon > self.contract.horizon))

    def tokens(self, windows: Windows, horizon: int) -> Array:
        lengths, targets = windows.lengths, windows.panel.values.shape[1]
        small = self.is_short(windows.panel, lengths, horizon) & (self.channels(windows) == targets)
        runs = 1 + self.needs_coarse(windows.panel, lengths, horizon)
        large = LARGE_TOKENS * runs * self.run_tokens(windows, horizon)
        return np.asarray(np.where(small, SMALL_TOKENS * targets, large))

    def check(self, windows: Windows, horizon: int) -> Windows:
        context = self.contract.context
        if windows.lengths.max() > context:
            recent = keep_newest(windows, context)
            sizes = largest_sizes(windows.panel.values, recent.starts, recent.origins)
            message = f"a target has no value in its newest {context} steps. Give at least one."
            windows = windows.refuse(np.asarray(np.isnan(sizes).any(axis=1)), message)
        return super().check(windows, horizon)

    def runs(self, windows: Windows, horizon: int, allow_negative: bool = False) -> Runs[Floats]:
        """Runs together the windows that take the same network and the same covariates."""
        panel, targets = windows.panel, windows.panel.values.shape[1]
        coarse = self.needs_coarse(panel, windows.lengths, horizon)
        if not coarse.any():
            windows = keep_newest(windows, self.contract.context)
        lengths = windows.lengths.astype(np.int32)
        values, future = append_covariates(windows, windows.targets(lengths.max()), horizon)
        histories = Histories(values, lengths, future)
        used = np.ones(values[:, 0].shape, bool)
        if values.shape[2] > targets:  # a covariate that never changed can teach nothing
            own = histories.own_values()[..., targets:]
            used[:, targets:] = np.fmax.reduce(own, 1) > np.fmin.reduce(own, 1)
        small = self.is_short(panel, lengths, horizon) & ~used[:, targets:].any(1)
        if small.all() and used.all():
            return (yield from self.run_once(panel, histories, True, allow_negative))[0]

        found = np.empty((len(windows), len(self.spec.levels) + 1, horizon, targets))
        kinds, left = np.column_stack([small, coarse, used]), np.arange(len(windows))
        while len(left):
            alike = (kinds[left] == kinds[left[0]]).all(1)
            rows, left, first = left[alike], left[~alike], left[0]
            part = histories.take(rows, used[first])
            if small[first]:
                found[rows] = (yield from self.run_once(panel, part, True, allow_negative))[0]
            else:
                found[rows] = yield from self.run_large(panel, part, coarse[first], allow_negative)
        return found

    def run_once(
        self, panel: Panel, part: Histories, small: bool, allow_negative: bool, alone: bool = False
    ) -> Runs[tuple[Floats, Array]]:
        """Gives [rows, levels and mean, steps, targets] as far as one run reaches, and seasons."""
        contract, targets = self.contract, panel.values.shape[1]
        (count, steps, channels), future = part.values.shape, part.future[:, : contract.horizon]
        inputs = {
            "values": part.values,
            "lengths": part.lengths,
            "future": np.ascontiguousarray(future),
            "small": np.full(count, small),
            "alone": np.full(count, alone),
            "allow_negative": np.full(count, allow_negative),
            "calendar_season": np.full(count, calendar_season(panel), np.int32),
        }
        width = SMALL_TOKENS
        if not small:
            # The classical methods know nothing of a coming promotion, and lose on daily data.
            longest = contract.short if 0 < step_days(panel) < 7 else BLENDED_STEPS
            inputs["alone"] |= (part.lengths > longest) | ~np.isnan(future).all((1, 2))
            patches = (min(steps, contract.context) + future.shape[1]) // contract.patch + 2
            width = LARGE_TOKENS * patches
        outputs = yield Rows(inputs, count, channels * width, (small, *future.shape[1:]))
        lines = np.hstack([outputs["quantiles"], outputs["mean"][:, None]])
        return lines[..., :targets], outputs["seasons"][:, :targets]

    def run_large(
        self, panel: Panel, part: Histories, coarse: bool, allow_negative: bool
    ) -> Runs[Floats]:
        contract, horizon = self.contract, part.future.shape[1]
        lines, seasons = yield from self.run_once(panel, part, False, allow_negative or coarse)
        if coarse:
            factor, levels = choose_factor(panel, horizon, contract.horizon), self.spec.levels
            copy = part.coarsen(factor, contract.context // 2)
            rough, _ = yield from self.run_once(panel, copy, False, True, alone=True)
            with np.errstate(invalid="ignore", over="ignore"):  # the route refuses what overflows
                if (rows := self.is_too_fine(panel, part.lengths)).any():
                    lines[rows] = pull_to_coarse(lines[rows], rough[rows], factor, levels)
                if horizon > contract.horizon:
                    cycles = choose_cycles(panel, seasons, contract.horizon)
                    later = continue_lines(lines, rough, factor, levels, cycles, horizon)
                    lines = np.concatenate([lines, later], axis=2)
        if allow_negative:
            return lines
        old = np.arange(part.values.shape[1]) < part.lengths[:, None] - contract.context
        recent = np.where(old[..., None], np.nan, part.own_values())[..., : lines.shape[3]]
        return round_to_zero(lines, recent)


def step_days(panel: Panel) -> float:
    """Gives about how long a step is, or 0 where that is not known."""
    return panel.frequency.days if panel.frequency else 0


def keep_newest(windows: Windows, steps: int) -> Windows:
    return replace(windows, starts=np.maximum(windows.starts, windows.origins - steps))


def average_steps(values: Floats, factor: int) -> Floats:
    """Averages the known values of [rows, steps, channels] in each run of `factor` steps."""
    runs = values.reshape(len(values), -1, factor, values.shape[2])
    counts = (~np.isnan(runs)).sum(2)
    sums = sum_in_order(np.nan_to_num(runs), 2)[:, :, 0]
    return np.where(counts > 0, sums / counts.clip(1), np.nan)


def choose_factor(panel: Panel, horizon: int, reach: int) -> int:
    """Chooses the steps in a coarse one: whole short seasons, and enough for a single run."""
    season = calendar_season(panel)
    factor = season if 1 < season < COARSE_STEPS else COARSE_STEPS
    return factor * -(-horizon // (factor * reach))


def choose_cycles(panel: Panel, seasons: Array, reach: int) -> Array:
    """Chooses the steps that a long forecast repeats: a week of hours, or a year of days."""
    days = step_days(panel)
    longer = seasons * (1 if not 0 < days < 7 else 7 if days < 1 else 52)
    return np.where((seasons > 1) & (longer <= reach), longer, seasons.clip(1, reach))


def interpolate_steps(coarse: Floats, factor: int, steps: int) -> Floats:
    """Interpolates [..., coarse steps, channels] to `steps`, through each coarse one's middle."""
    places = ((np.arange(steps) - (factor - 1) / 2) / factor).clip(0, coarse.shape[-2] - 1)
    low, high = (coarse.take(each.astype(int), -2) for each in (places, np.ceil(places)))
    return np.asarray(low + (places % 1)[:, None] * (high - low))


def split_median(lines: Floats, levels: Levels) -> tuple[Floats, Floats]:
    """Splits [rows, levels and mean, ...] into the median and each line's distance from it."""
    median = lines[:, levels.index(0.5), None]
    return median, lines - median


def add_variance(offsets: Floats, variances: Floats, levels: Levels) -> Floats:
    """Widens each quantile's distance from the median by its own variance. The mean's stays."""
    wider = np.sign(normal_scores(levels)) * np.sqrt(offsets[:, :-1] ** 2 + variances)
    return np.hstack([np.sort(wider, 1), offsets[:, -1:]])


def pull_to_coarse(fine: Floats, coarse: Floats, factor: int, levels: Levels) -> Floats:
    """Shifts `fine` [rows, levels and mean, steps, channels] to the level of the coarse forecast.

    The first coarse step counts half, and the next ones ever more: the newest values know best
    what comes right after them. The band widens where the two forecasts disagree.
    """
    median, offsets = split_median(fine, levels)
    if not (whole := fine.shape[2] // factor):
        return fine
    own = average_steps(median[:, 0, : whole * factor], factor)
    gaps = split_median(coarse, levels)[0][:, :, :whole] - own[:, None]
    weights = 1 - 0.5 ** np.arange(1, whole + 1)
    shifts = interpolate_steps(weights[:, None] * gaps, factor, fine.shape[2])
    doubts = DISAGREEMENT * shifts * normal_scores(levels) / normal_scores((0.9,))
    return np.asarray(median + shifts + add_variance(offsets, doubts**2, levels))


def continue_lines(
    fine: Floats, coarse: Floats, factor: int, levels: Levels, cycles: Array, horizon: int
) -> Floats:
    """Gives the steps after those of `fine` [rows, levels and mean, steps, channels].

    They repeat its last cycle. The median moves as the coarse forecast's has since that cycle, and
    the band's variance grows as the coarse one's has.
    """
    reach, cycles = fine.shape[2], cycles[:, None, None]
    sources = reach - cycles + np.arange(horizon - reach)[:, None] % cycles
    coarse = interpolate_steps(coarse, factor, horizon)
    median, offsets = split_median(np.take_along_axis(fine, sources, 2), levels)
    then, band_then = split_median(np.take_along_axis(coarse, sources, 2), levels)
    now, band_now = split_median(coarse[:, :, reach:], levels)
    growth = (band_now**2 - band_then**2)[:, :-1].clip(0)
    return np.asarray(median + (now - then) + add_variance(offsets, growth, levels))


def round_to_zero(lines: Floats, history: Floats) -> Floats:
    """Applies the floor at zero to [rows, levels and mean, steps, channels].

    Chronos-2 never says exactly 0, so its band would miss every zero. Where a history has zeros,
    a quantile under half of its least other value is 0 too.
    """
    least, step = (np.fmin.reduce(x, 1) for x in (history, np.where(history > 0, history, np.inf)))
    limits = np.where(least < 0, -np.inf, np.where(least == 0, step / 2, 0))[:, None, None]
    is_quantile = np.arange(lines.shape[1])[:, None, None] < lines.shape[1] - 1
    return np.where(lines < np.where(is_quantile, limits, limits.clip(max=0)), 0, lines)
