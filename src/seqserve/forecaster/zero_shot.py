"""Runs `zero-shot`: a small network for short series, and Chronos-2 for the others.

Where Chronos-2's context or horizon does not reach, it also forecasts a coarser copy of the series.
Its forecast is then drawn towards what the series held at the same time in earlier cycles.
"""

from dataclasses import dataclass, replace

import numpy as np
from pydantic import PositiveInt

from ..core.arrays import Array, Floats, find_medians, largest_sizes
from ..core.panel import Panel
from ..core.windows import Windows
from ..runtime.plan import Rows, Runs
from ..task import Facts
from .chronos import MAX_TOKENS, ChronosContract, ChronosTask, append_covariates
from .quantiles import Levels, find_normal_scores, floor_at_zero, sum_in_order
from .spec import MAX_HORIZON, ForecasterSpec

# Runs are sized and timed in tokens, so those of the two networks must cost about the same.
SMALL_TOKENS, LARGE_TOKENS = 4, 32  # for a whole channel; for each patch
BLENDED_STEPS = 1024  # the classical methods see no more, and only harm a longer series
COARSE_STEPS = 12  # that one step of the coarser copy averages
LEAST_DAYS = 28  # a context that covers less has seen too few weeks
DISAGREEMENT = 0.5  # the share of a pull towards the coarser copy that widens the 80% band
FINE_SHARE = 0.75  # of its level that a fine forecast keeps over each coarse step
KNOWN_WIDENING = 0.05  # of a band with known covariates; the graph widens the others
SEASONS, LONG_CYCLES = 8, 16  # that a seasonal median spans
SEASON_WEIGHT, LONG_CYCLE_WEIGHT = 0.45, 0.6  # before a median's doubts are taken off
HALF_TRUSTED = 6  # the values of a median that counts half
MARKS = 0.1, 0.2, 0.5, 0.8, 0.9

Cycle = tuple[float, int, Array]  # its weight, its steps, and the lags of its median


class ZeroShotContract(ChronosContract):
    """Its `context` and `horizon` are those of one run of Chronos-2."""

    short: PositiveInt  # the most steps that the small network takes
    history: PositiveInt  # steps that a coarser copy may draw on

    def make_spec(self) -> ForecasterSpec:
        return replace(super().make_spec(), context=self.history, reach=MAX_HORIZON)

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

    def keep_newest(self, steps: int) -> "Histories":
        lengths = self.lengths.clip(max=steps)
        places = (self.lengths - lengths)[:, None, None] + np.arange(lengths.max())[:, None]
        return Histories(np.take_along_axis(self.values, places, 1), lengths, self.future)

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
        most = self.contract.short // (3 if 0 < panel.step_days <= 7 else 1)
        return np.asarray((lengths <= most) & (horizon <= self.spec.horizon))

    def is_too_fine(self, panel: Panel, lengths: Array) -> Array:
        """Marks the series that are longer than the context, where that covers too few days."""
        context = self.contract.context
        return np.asarray((lengths > context) & (0 < context * panel.step_days < LEAST_DAYS))

    def needs_coarse(self, panel: Panel, lengths: Array, horizon: int) -> Array:
        too_fine = self.is_too_fine(panel, lengths) & (horizon >= COARSE_STEPS)
        return np.asarray(too_fine | (horizon > self.contract.horizon))

    def is_lean(self, windows: Windows, horizon: int) -> Array:
        """Marks the daily series that need only half the context, unless they have covariates."""
        half = self.contract.context // 2
        if not (1 <= windows.panel.step_days < 7 and 4 * horizon <= half):
            return np.zeros(len(windows), bool)
        known = (~np.isnan(windows.take_newest_targets(half))).sum(1).min(1)
        return np.asarray((windows.lengths > half) & (2 * known > half))

    def count_tokens(self, windows: Windows, horizon: int) -> Array:
        lengths, targets = windows.lengths, windows.panel.values.shape[1]
        plain = self.count_channels(windows) == targets
        small = self.is_short(windows.panel, lengths, horizon) & plain
        if small.all():
            return np.full(len(windows), SMALL_TOKENS * targets)
        runs = 1 + self.needs_coarse(windows.panel, lengths, horizon)
        large = LARGE_TOKENS * runs * self.count_run_tokens(windows, horizon)
        return np.asarray(np.where(small, SMALL_TOKENS * targets, large))

    def check(self, windows: Windows, horizon: int) -> Windows:
        context = self.contract.context
        if windows.lengths.max() > context:
            recent = windows.keep_newest(context)
            sizes = largest_sizes(windows.panel.values, recent.starts, recent.origins)
            message = f"a target has no value in its newest {context} steps. Give at least one."
            windows = windows.refuse(np.asarray(np.isnan(sizes).any(axis=1)), message)
        return super().check(windows, horizon)

    def runs(self, windows: Windows, horizon: int, allow_negative: bool = False) -> Runs[Floats]:
        """Runs together the windows that take the same network and the same covariates."""
        whole, panel, targets = windows, windows.panel, windows.panel.values.shape[1]
        coarse = self.needs_coarse(panel, windows.lengths, horizon)
        if not coarse.any():
            windows = windows.keep_newest(self.contract.context)
        lengths = windows.lengths.astype(np.int32)
        values, future = append_covariates(windows, windows.targets(lengths.max()), horizon)
        histories = Histories(values, lengths, future)
        used = np.ones(values[:, 0].shape, bool)
        if values.shape[2] > targets:  # a covariate that never changed can teach nothing
            padding = np.arange(values.shape[1]) >= lengths[:, None]
            own = np.where(padding[..., None], np.nan, values[..., targets:])
            used[:, targets:] = np.fmax.reduce(own, 1) > np.fmin.reduce(own, 1)
        plain = ~used[:, targets:].any(1)
        small = self.is_short(panel, lengths, horizon) & plain
        if small.all() and used.all():
            return (yield from self.run_once(panel, histories, True, allow_negative))[0]

        found = np.empty((len(windows), len(self.spec.levels) + 1, horizon, targets))
        lean = self.is_lean(windows, horizon) & plain & ~coarse
        kinds, left = np.column_stack([small, coarse, lean, used]), np.arange(len(windows))
        while len(left):
            alike = (kinds[left] == kinds[left[0]]).all(1)
            rows, left, first = left[alike], left[~alike], left[0]
            part = histories.take(rows, used[first])
            if small[first]:
                found[rows] = (yield from self.run_once(panel, part, True, allow_negative))[0]
                continue
            lines = yield from self.run_large(whole.take(rows), part, coarse[first], lean[first])
            recent = windows.take(rows).keep_newest(self.contract.context).take_newest_targets()
            found[rows] = lines if allow_negative else round_to_zero(lines, recent)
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
            "calendar_season": np.full(count, panel.season, np.int32),
        }
        width = SMALL_TOKENS
        if not small:
            # The classical methods know nothing of a coming promotion, and lose on daily data.
            longest = contract.short if 0 < panel.step_days < 7 else BLENDED_STEPS
            inputs["alone"] |= (part.lengths > longest) | ~np.isnan(future).all((1, 2))
            patches = (min(steps, contract.context) + future.shape[1]) // contract.patch + 2
            width = LARGE_TOKENS * patches
        outputs = yield Rows(inputs, count, channels * width, (small, *future.shape[1:]))
        lines = np.hstack([outputs["quantiles"], outputs["mean"][:, None]])
        return lines[..., :targets], outputs["seasons"][:, :targets]

    def run_large(
        self, windows: Windows, part: Histories, coarse: bool, lean: bool
    ) -> Runs[Floats]:
        """Forecasts `part` with Chronos-2, with no floor. `windows` have its whole histories."""
        contract, panel, levels = self.contract, windows.panel, self.spec.levels
        horizon, known = part.future.shape[1], ~np.isnan(part.future).all((1, 2))
        read = part.keep_newest(contract.context // 2) if lean else part
        lines, seasons = yield from self.run_once(panel, read, False, True, alone=lean)
        if coarse:
            factor = choose_factor(panel, horizon, contract.horizon)
            copy = part.coarsen(factor, contract.context // 2)
            rough, _ = yield from self.run_once(panel, copy, False, True, alone=True)
        with np.errstate(invalid="ignore", over="ignore", divide="ignore"):  # refused later
            lines[known] += KNOWN_WIDENING * split_median(lines[known], levels)[1]
            if coarse and (rows := self.is_too_fine(panel, part.lengths)).any():
                lines[rows] = pull_to_coarse(lines[rows], rough[rows], factor, levels)
            # Earlier cycles know nothing of a coming promotion, so there they count half.
            self.pull_to_cycles(windows, lines, np.where(known, 0.5, 1))
            if horizon > contract.horizon:
                cycles = choose_cycles(panel, seasons, contract.horizon)
                later = continue_lines(lines, rough, factor, levels, cycles, horizon)
                lines = np.concatenate([lines, later], axis=2)
        return lines

    def pull_to_cycles(self, windows: Windows, lines: Floats, shares: Floats) -> None:
        """Moves in place the `lines` of daily or finer series that are too long for the blend."""
        panel, lengths = windows.panel, windows.lengths
        if not (0 < panel.step_days < 7 and (cycles := list_cycles(panel, self.spec.context))):
            return
        histories = windows.targets(int(lengths.max()))
        marks = lines[:, [self.spec.levels.index(level) for level in MARKS]]
        for row in np.flatnonzero(lengths > self.contract.short):
            for channel, history in enumerate(histories[row, : lengths[row]].T):
                shifts = find_seasonal_shifts(history, marks[row, ..., channel], cycles)
                lines[row, ..., channel] += shares[row] * shifts


def average_steps(values: Floats, factor: int) -> Floats:
    """Averages the known values of [rows, steps, channels] in each run of `factor` steps."""
    runs = values.reshape(len(values), -1, factor, values.shape[2])
    counts = (~np.isnan(runs)).sum(2)
    sums = sum_in_order(np.nan_to_num(runs), 2)[:, :, 0]
    return np.where(counts > 0, sums / counts.clip(1), np.nan)


def choose_factor(panel: Panel, horizon: int, reach: int) -> int:
    """Chooses the steps in a coarse one: whole short seasons, and enough for a single run."""
    season = panel.season
    factor = season if 1 < season < COARSE_STEPS else COARSE_STEPS
    return factor * -(-horizon // (factor * reach))


def choose_cycles(panel: Panel, seasons: Array, reach: int) -> Array:
    """Chooses the steps that a long forecast repeats: a week of hours, or a year of days."""
    days = panel.step_days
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
    wider = np.sign(find_normal_scores(levels)) * np.sqrt(offsets[:, :-1] ** 2 + variances)
    return np.hstack([np.sort(wider, 1), offsets[:, -1:]])


def pull_to_coarse(fine: Floats, coarse: Floats, factor: int, levels: Levels) -> Floats:
    """Shifts `fine` [rows, levels and mean, steps, channels] to the level of the coarse forecast.

    The first coarse step counts a quarter, and the next ones ever more: the newest values know
    best what comes right after them. The band widens where the two forecasts disagree.
    """
    median, offsets = split_median(fine, levels)
    if not (whole := fine.shape[2] // factor):
        return fine
    own = average_steps(median[:, 0, : whole * factor], factor)
    gaps = split_median(coarse, levels)[0][:, :, :whole] - own[:, None]
    weights = 1 - FINE_SHARE ** np.arange(1, whole + 1)
    shifts = interpolate_steps(weights[:, None] * gaps, factor, fine.shape[2])
    doubts = DISAGREEMENT * shifts * find_normal_scores(levels) / find_normal_scores((0.9,))
    return np.asarray(median + shifts + add_variance(offsets, doubts**2, levels))


def list_cycles(panel: Panel, history: int) -> list[Cycle]:
    """Lists up to two cycles, the longer first.

    Days have the year and the week. Finer steps have the two longest of week, day and hour that
    fit twice into `history` steps.
    """
    days, lags = panel.step_days, np.arange(1, LONG_CYCLES + 1)
    whole = {round(n) for n in np.array([1 / 24, 1, 7]) / days if abs(n - round(n)) < 1e-6}
    sizes = sorted(n for n in {*whole, panel.season} if 1 < n <= history // 2)
    cycles = [(size, size * lags) for size in reversed(sizes)]
    if sizes and days >= 1:  # the same weekday in earlier years, and in the weeks beside it
        weeks = np.rint(lags * 365.25 / 7).astype(int)[:, None] + [-1, 0, 1]
        cycles.insert(0, (52 * sizes[-1], sizes[-1] * weeks.ravel()))
    found = [(LONG_CYCLE_WEIGHT, size, own) for size, own in cycles[:1]]
    return found + [(SEASON_WEIGHT, size, own[:SEASONS]) for size, own in cycles[1:2]]


def find_lagged_medians(history: Floats, steps: Array, lags: Array) -> tuple[Floats, Array]:
    """Finds for each of `steps` the median and the count of the values `lags` before it."""
    places = steps[:, None] - lags
    inside = (places >= 0) & (places < len(history))
    return find_medians(np.where(inside, history.take(places, mode="clip"), np.nan))


def average_known(values: Floats) -> float:
    return float(np.nansum(values) / np.count_nonzero(~np.isnan(values)))


def find_seasonal_shifts(history: Floats, marks: Floats, cycles: list[Cycle]) -> Floats:
    """Finds how far to move one channel's forecast towards the medians of its earlier cycles.

    `marks` is the forecast at `MARKS`. A median never draws it past the inner two, and counts for
    less as its own recent errors outgrow the outer band. Errors that lie to one side count twice,
    since the level has moved.
    """
    lowest, low, median, high, highest = marks
    horizon, season, shifts = len(median), cycles[-1][1], np.zeros(len(median))
    expected_error = (highest - lowest) / 3.2  # of a normal distribution with this band
    recent = history[-max(horizon, SEASONS * season) :]
    for weight, size, lags in cycles:
        steps = len(history) + np.arange(-len(recent), min(horizon, size))
        medians, counts = find_lagged_medians(history, steps, lags)
        errors = recent - medians[: len(recent)]
        error = average_known(np.abs(errors)) + abs(average_known(errors[-2 * season :]))
        medians, counts = (np.resize(each[len(recent) :], horizon) for each in (medians, counts))
        trust = counts / (counts + HALF_TRUSTED) / (1 + 0.3 * (error / expected_error) ** 2)
        shift = weight * trust * (medians.clip(low, high) - median)
        shifts += np.where(np.isfinite(shift), shift, 0)
    return shifts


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
    """Applies the floor, and rounds to 0 each quantile under half of the least value besides 0.

    That is only where a history has zeros. Chronos-2 never says exactly 0, so its band would miss
    every one of them.
    """
    least, step = (np.fmin.reduce(x, 1) for x in (history, np.where(history > 0, history, np.inf)))
    quantiles = lines[:, :-1]
    quantiles[quantiles < np.where(least == 0, step / 2, -np.inf)[:, None, None]] = 0
    return floor_at_zero(lines, history)
