"""Runs Chronos-Bolt and Chronos-2: their contract, covariates, and horizons past one run."""

from typing import ClassVar, Literal

import numpy as np
from pydantic import PositiveInt

from ..core.arrays import Array, Floats, Tensors
from ..core.errors import quote_value
from ..core.frequency import Frequency
from ..core.panel import Columns
from ..core.record import Record
from ..core.windows import Windows, extend_rows
from ..runtime.plan import Rows, Runs
from ..task import Facts
from .quantiles import compute_moments, weigh_levels
from .spec import ForecastContract, ForecasterSpec, TrainedRows
from .task import ForecastTask

DEFAULT_HORIZON = 64
BACKTEST_FORECASTS = 1000
PATHS = np.arange(1, 10) / 10  # a long horizon continues from each of these quantiles
MAX_SERIES_TOKENS = 131_072  # Chronos-2 reads all channels of a series in one run
MAX_TOKENS = 2_000_000  # of one item, over all its runs


class Tuning(Record):
    """What a fine-tuned model keeps of its training file. `ForecasterSpec` has each field."""

    horizon: PositiveInt
    columns: Columns
    frequency: Frequency | None
    season: PositiveInt
    seen: TrainedRows


class ChronosContract(ForecastContract):
    """What a Chronos bundle says about its inputs."""

    family: Literal["bolt", "2"]
    context: PositiveInt  # steps read
    horizon: PositiveInt  # steps forecast in one run
    patch: PositiveInt
    quantiles: tuple[float, ...]
    arcsinh: bool = False  # squashes the scaled values
    time_scale: PositiveInt  # Chronos-2 is told each step's place, divided by this
    blend: bool = False  # the graph blends the network with classical forecasts
    floored: bool = False  # as in `ForecasterSpec`
    tuning: Tuning | None = None

    def make_spec(self) -> ForecasterSpec:
        return ForecasterSpec(
            levels=self.quantiles,
            context=self.context,
            reach=self.horizon,
            backtest_forecasts=BACKTEST_FORECASTS,
            gives_mean=self.blend,
            floored=self.floored,
            reads_covariates=self.family != "bolt",
            **dict(self.tuning or {"horizon": min(self.horizon, DEFAULT_HORIZON)}),
        )

    def describe(self) -> Facts:
        blend = "with classical forecasts" if self.blend else "none: the network answers alone"
        return super().describe() | {"blend": blend}


class ChronosTask(ForecastTask):
    kind = "chronos"
    Contract: ClassVar[type[ChronosContract]] = ChronosContract
    contract: ChronosContract
    most_tokens = MAX_TOKENS

    def __init__(self, contract: ChronosContract) -> None:
        super().__init__(contract)
        self.bolt = contract.family == "bolt"

    def probes(self) -> list[object]:
        if self.spec.columns:
            names = self.spec.columns.targets
            return [{"values": dict.fromkeys(names, each)} for each in make_probe_series()[:4]]
        series = make_probe_series()
        together = {"values": {"a": series[1][:40], "b": series[2][:40], "c": series[3][:40]}}
        return [*series, together]

    def count_channels(self, windows: Windows) -> int:
        """Counts the targets and covariates that the model reads."""
        panel = windows.panel
        covariates = 0 if self.bolt else len(panel.past) + len(panel.future)
        return int(panel.values.shape[1]) + covariates

    def count_run_tokens(self, windows: Windows, horizon: int) -> Array:
        """Counts each window's tokens on one path, in the longest of its runs."""
        contract = self.contract
        rolled = (horizon - 1) // contract.horizon * contract.horizon
        steps = np.minimum(windows.lengths + rolled, contract.context)
        ahead = 0 if self.bolt else min(horizon, contract.horizon)
        return np.asarray(
            self.count_channels(windows) * (-(-(steps + ahead) // contract.patch) + 1)
        )

    def count_tokens(self, windows: Windows, horizon: int) -> Array:
        later_runs = (horizon - 1) // self.contract.horizon
        return self.count_run_tokens(windows, horizon) * (1 + later_runs * len(PATHS))

    def check(self, windows: Windows, horizon: int) -> Windows:
        too_much = self.count_tokens(windows, horizon) > self.most_tokens
        if not self.bolt:
            too_much |= self.count_run_tokens(windows, horizon) > MAX_SERIES_TOKENS
        elif unused := [*windows.panel.past, *windows.panel.future]:
            windows.warn(
                "unused",
                True,
                f"Chronos-Bolt reads no covariates, so {quote_value(unused)} went unused. "
                "Chronos-2 reads them.",
            )
        return windows.refuse(
            too_much,
            lambda each: (
                f"{self.count_channels(windows)} channels of {windows.lengths[each]} steps at "
                f"horizon {horizon} are too much work for one item. Send fewer channels or steps, "
                "or shorten the horizon."
            ),
        )

    def runs(self, windows: Windows, horizon: int, allow_negative: bool = False) -> Runs[Floats]:
        count, targets = len(windows), windows.panel.values.shape[1]
        lengths = windows.lengths.astype(np.int32)
        values = windows.targets(max(lengths.tolist()))
        switches = self.choose_switches(windows, allow_negative)
        if not self.bolt:
            values, known = append_covariates(windows, values, horizon)
            found = yield from self.roll_forward(values, lengths, known, horizon, switches)
            return found[..., :targets]
        # Each channel is a row of its own, so that a wide item can be split between runs.
        values = values.swapaxes(1, 2).reshape(count * targets, -1, 1)
        found = yield from self.roll_forward(
            values, lengths.repeat(targets), None, horizon, switches
        )
        return found.reshape(count, targets, -1, horizon).transpose(0, 2, 3, 1)

    def choose_switches(self, windows: Windows, allow_negative: bool) -> Tensors:
        """Chooses the graph's optional inputs, each of one value for all rows."""
        contract, panel, found = self.contract, windows.panel, {}
        if contract.floored:
            found["allow_negative"] = np.array(allow_negative)
        if contract.blend:
            season = contract.tuning.season if contract.tuning else 0
            if not season or panel.frequency not in (None, self.spec.frequency):
                season = panel.season
            found["calendar_season"] = np.array(season, np.int32)
            # The classical forecasts know nothing of a coming promotion, and would water it down.
            found["alone"] = np.array(bool(panel.future) and not self.bolt)
        return found

    def roll_forward(
        self, values: Floats, lengths: Array, known: Floats | None, horizon: int, switches: Tensors
    ) -> Runs[Floats]:
        """Forecasts [rows, steps, channels] as [rows, levels and any mean, horizon, channels].

        `known` is [rows, horizon, channels]: what Chronos-2 is told of the future, else NaN.
        """
        contract, reach = self.contract, self.contract.horizon
        coming = None if known is None else known[:, :reach]
        outputs = yield self.make_rows(values, lengths, coming, switches)
        parts = [outputs["quantiles"]]
        if horizon > reach:
            paths = "quantiles" if contract.blend and not switches["alone"] else "paths"
            latest = outputs[paths]
            chosen = [contract.quantiles.index(level) for level in PATHS]
            values, lengths = values.repeat(len(PATHS), 0), lengths.repeat(len(PATHS))
            known = None if known is None else known.repeat(len(PATHS), 0)
        for done in range(reach, horizon, reach):
            more = latest[:, chosen].reshape(len(values), reach, -1)
            more[np.isinf(more)] = np.nan  # the route refuses what has overflowed
            if known is not None:
                given, coming = known[:, done - reach : done], known[:, done : done + reach]
                more = np.where(np.isnan(given), more, given)
            values, lengths = extend_rows(values, lengths, more, contract.context)
            branches = (yield self.make_rows(values, lengths, coming, switches))[paths]
            latest = self.merge_paths(branches.reshape(-1, len(PATHS), *branches.shape[1:]))
            parts.append(latest)
        found = (np.concatenate(parts, axis=2) if parts[1:] else parts[0])[:, :, :horizon]
        return (
            self.append_mean(found, outputs["mean"][:, None, :horizon]) if contract.blend else found
        )

    def append_mean(self, quantiles: Floats, mean: Floats) -> Floats:
        """Appends the first run's `mean`, continued at its distance from the quantiles' average."""
        if (first := mean.shape[2]) < quantiles.shape[2]:
            with np.errstate(invalid="ignore", over="ignore"):
                rolled = quantiles[:, :, first - 1 :]
                average = compute_moments(rolled, self.spec.levels, None)[:, :1]
                later = average[:, :, 1:] + (mean[:, :, -1:] - average[:, :, :1])
            mean = np.concatenate([mean, later], axis=2)
        return np.hstack([quantiles, mean])

    def make_rows(
        self, values: Floats, lengths: Array, future: Floats | None, switches: Tensors
    ) -> Rows:
        count, steps, channels = values.shape
        inputs: Tensors = {"values": values, "lengths": lengths}
        inputs |= {name: value.repeat(count) for name, value in switches.items()}
        ahead = 0
        if future is not None:
            inputs["future"], ahead = np.ascontiguousarray(future), future.shape[1]
        tokens = -(-steps // self.contract.patch) + 1 + -(-ahead // self.contract.patch)
        return Rows(inputs, count, channels * tokens, (channels, ahead))

    def merge_paths(self, branches: Floats) -> Floats:
        """Pools the paths of [rows, paths, levels, ...] into one set of quantiles."""
        levels = np.array(self.contract.quantiles)
        samples = branches.reshape(len(branches), -1, *branches.shape[3:])
        with np.errstate(invalid="ignore", over="ignore"):
            if self.bolt:
                return np.asarray(np.quantile(samples, levels, axis=1)).swapaxes(0, 1)
            weights = np.outer(weigh_levels(PATHS), weigh_levels(levels)).ravel()
            return find_weighted_quantiles(samples, weights, levels)


def find_weighted_quantiles(samples: Floats, weights: Floats, levels: Floats) -> Floats:
    """Turns [rows, samples, ...] into [rows, levels, ...], on straight lines between samples."""
    order = samples.argsort(1)
    ordered, mass = np.take_along_axis(samples, order, 1), weights[order].cumsum(1)
    reached = np.stack([(mass <= level).sum(1) for level in levels], axis=1)
    above = reached.clip(1, len(weights) - 1)
    low, high = (np.take_along_axis(ordered, at, 1) for at in (above - 1, above))
    start, end = (np.take_along_axis(mass, at, 1) for at in (above - 1, above))
    share = ((levels[:, None, None] - start) / (end - start)).clip(0, 1)
    return np.asarray(low + share * (high - low))


def append_covariates(windows: Windows, targets: Floats, horizon: int) -> tuple[Floats, Floats]:
    """Puts the covariates after the targets as further channels, as Chronos-2 was given them.

    Returns the past [windows, steps, channels] and the future [windows, horizon, channels].
    What is not known of the future is NaN.
    """
    panel, (count, steps, first) = windows.panel, targets.shape
    columns = panel.past | panel.future
    channels = np.full((count, steps + horizon, first + len(columns)), np.nan)
    channels[:, :steps, :first] = targets
    for place, (name, column) in enumerate(columns.items(), first):
        cells = windows.take_past(column, steps)
        if name in panel.future:
            cells = np.concatenate([cells, windows.take_covariate(name, horizon)], axis=1)
        if column.dtype == object:
            cells = encode_category(cells, targets, windows.lengths)
        channels[:, : cells.shape[1], place] = cells
    return np.ascontiguousarray(channels[:, :steps]), channels[:, steps:]


def encode_category(cells: Array, targets: Floats, lengths: Array) -> Floats:
    """Turns text [windows, steps and any more] into numbers, by its `targets`.

    With one target, a category stands for that target's smoothed mean in it. With several, it
    stands for its place in the alphabet, among those in its window. Missing is a category too.
    """
    count, steps, channels = targets.shape
    flat = cells.ravel().tolist()
    names = [*sorted(set(flat) - {None}), None]
    places = {name: place for place, name in enumerate(names)}
    firsts = np.arange(count)[:, None] * len(names)  # so that each window has keys of its own
    keys = firsts + np.fromiter(map(places.__getitem__, flat), np.int64).reshape(cells.shape)
    real = np.arange(steps) < lengths[:, None]
    present = np.union1d(keys[:, :steps][real], firsts + places[None])
    slots = present.searchsorted(keys)
    unseen = present[slots] != keys
    if channels > 1:
        return np.where(unseen, np.nan, slots - present.searchsorted(firsts))
    known = real & ~np.isnan(targets[..., 0])
    values, rows, own = targets[..., 0][known], known.nonzero()[0], slots[:, :steps][known]
    means = (np.bincount(rows, values, count) / known.sum(1).clip(1))[:, None]
    sums, counts = np.bincount(own, values, len(present)), np.bincount(own, None, len(present))
    return np.asarray(np.where(unseen, means, (sums[slots] + means) / (counts[slots] + 1)))


def make_probe_series() -> list[list[float | None]]:
    """Makes series of many kinds, to check a model without data. Only the last is short."""
    rng = np.random.default_rng(0)
    t = np.arange(700)
    day, week = np.sin(2 * np.pi * t / 24), np.sin(2 * np.pi * t / 168)
    noise = rng.normal(size=(4, len(t)))
    kinds = [
        (100 + t / 2 + 15 * np.sin(2 * np.pi * t / 12))[:60],
        50 + 12 * day + 5 * day**2 + 6 * week + noise[0],
        (20 + noise[1].cumsum())[:300],
        np.where(t % 7 < 5, 30 + 3 * noise[2], 8)[:200],
        (rng.poisson(4, len(t)) * (rng.random(len(t)) < 0.2))[:120],
        (np.exp(t / 60) * (1 + 0.2 * np.cos(2 * np.pi * t / 4)))[:90],
        np.where(rng.random(len(t)) < 0.15, np.nan, np.maximum(day, 0) * (9 + noise[3]))[:400],
        np.where(t < 100, 3.0, 7.0)[:150],
        np.array([5.0, 7, 6, 8, 7, 9, 8]),
    ]
    return [[None if np.isnan(x) else round(float(x), 2) for x in each] for each in kinds]
