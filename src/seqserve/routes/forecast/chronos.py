"""The task of Chronos-Bolt and Chronos-2: channels, covariates, and horizons past one run."""

import math
from collections.abc import Generator
from pathlib import Path

import numpy as np

from ...data.arrays import Floats, Tensors
from ...data.errors import InputError, brief
from ...runtime.plan import Rows
from .base import ForecastTask, Outline, Runs
from .chronos_inputs import ChronosContract, fit_scaling, patch_rows, with_covariates
from .chronos_probes import made_up_series
from .history import History

DEFAULT_HORIZON = 64
BACKTEST_FORECASTS = 1000
PATHS = np.arange(1, 10) / 10  # a long horizon continues from each of these quantiles
RUN_TOKENS = 8192  # series that do not read each other are split into runs of this size
MAX_SERIES_TOKENS = 131_072  # Chronos-2 reads all channels of a series in one run
MAX_TOKENS = 2_000_000  # of one item, over all its runs


class ChronosTask(ForecastTask):
    kind = "chronos"
    Contract = ChronosContract
    contract: ChronosContract

    def __init__(self, contract: ChronosContract, folder: Path | None = None) -> None:
        super().__init__(contract)
        self.bolt = contract.family == "bolt"
        tuning = dict(contract.tuning or {"horizon": min(contract.horizon, DEFAULT_HORIZON)})
        self.outline = Outline(
            levels=contract.quantiles,
            context=contract.context,
            reach=contract.horizon,
            backtest_forecasts=BACKTEST_FORECASTS,
            **tuning,
        )

    def probes(self) -> list[object]:
        if self.outline.columns:
            names = self.outline.columns.targets
            return [{"values": dict.fromkeys(names, each)} for each in made_up_series()[:4]]
        series = made_up_series()
        together = {"values": {"a": series[1][:40], "b": series[2][:40], "c": series[3][:40]}}
        return [*series, together]

    def cost(self, history: History, first: Rows, horizon: int) -> int:
        return self.count_tokens(history, horizon)

    def count_tokens(self, history: History, horizon: int) -> int:
        """Over all runs. Refuses an item that is past the limits."""
        contract = self.contract
        rows = history.targets.shape[1]
        ahead = 0
        if not self.bolt:
            rows += len(history.past) + len(history.future)
            ahead = min(horizon, contract.horizon)
        later_runs = math.ceil(horizon / contract.horizon) - 1
        steps = min(len(history) + later_runs * contract.horizon, contract.context) + ahead
        one_run = rows * (math.ceil(steps / contract.patch) + 1)
        total = one_run * (1 + later_runs * len(PATHS))
        if total > MAX_TOKENS or (one_run > MAX_SERIES_TOKENS and not self.bolt):
            raise InputError(
                f"{rows} channels of {len(history)} steps at horizon {horizon} are too much work "
                "for one item. Send fewer channels or steps, or shorten the horizon."
            )
        return int(total)

    def runs(self, history: History, horizon: int) -> Runs:
        self.count_tokens(history, horizon)
        channels = history.targets.shape[1]
        known = None  # [rows, horizon]: what Chronos-2 is told of the future, else NaN
        if not self.bolt:
            context, known = with_covariates(history, horizon)
        else:
            context = history.targets.T
            if unused := [*history.past, *history.future]:
                history.warnings.append(
                    f"Chronos-Bolt reads no covariates, so {brief(unused)} went unused. "
                    "Chronos-2 reads them."
                )
        parts = [(yield from self.forecast(context[None], known))[0]]  # [rows, levels, steps]
        paths = np.broadcast_to(context, (len(PATHS), *context.shape))
        while (done := len(parts) * self.contract.horizon) < horizon:
            if not np.isfinite(parts[-1]).all():
                break  # `finish` reports the overflow
            latest = parts[-1][:, self.path_levels()].swapaxes(0, 1)  # [paths, rows, steps]
            if known is not None:
                given = known[:, done - self.contract.horizon : done]
                latest = np.where(np.isnan(given), latest, given)
            paths = np.concatenate([paths, latest], axis=2)[..., -self.contract.context :]
            branches = yield from self.forecast(paths, None if known is None else known[:, done:])
            parts.append(self.merge(branches))
        return np.concatenate(parts, axis=2)[:channels, :, :horizon].transpose(1, 2, 0)

    def forecast(self, series: Floats, known: Floats | None) -> Generator[Rows, Tensors, Floats]:
        """One run's worth: [series, rows, steps] -> [series, rows, levels, steps ahead]."""
        contract, levels = self.contract, len(self.contract.quantiles)
        history = np.ascontiguousarray(series.reshape(-1, series.shape[2]))  # one order of summing
        together = 1 if self.bolt else series.shape[1]  # rows that must share a run
        row_tokens = history.shape[1] // contract.patch + 2
        size = together * max(1, RUN_TOKENS // (together * row_tokens))
        found = []
        for start in range(0, len(history), size):
            rows = history[start : start + size]
            count = len(rows) // together
            scaling = fit_scaling(rows, contract.arcsinh)
            ahead = None
            if known is not None:
                ahead = scaling.apply(np.tile(known[:, : contract.horizon], (count, 1)))
            run = patch_rows(contract, scaling.apply(rows), ahead, count)
            tokens = 1 if ahead is None else math.ceil(ahead.shape[1] / contract.patch)
            outputs = (yield run)["quantiles"][:, :tokens].reshape(len(rows), tokens, levels, -1)
            found.append(scaling.undo(outputs.swapaxes(1, 2).reshape(len(rows), levels, -1)))
        return np.concatenate(found).reshape(*series.shape[:2], levels, -1)

    def path_levels(self) -> list[int]:
        return [self.contract.quantiles.index(level) for level in PATHS]

    def merge(self, branches: Floats) -> Floats:
        """The quantiles of all paths' quantiles: [paths, rows, levels, steps] -> the last three."""
        levels = np.array(self.contract.quantiles)
        samples = branches.transpose(1, 3, 0, 2).reshape(branches.shape[1], branches.shape[3], -1)
        with np.errstate(invalid="ignore", over="ignore"):
            if self.bolt:
                return np.asarray(np.quantile(samples, levels, axis=2)).swapaxes(0, 1)
            weights = np.outer(level_mass(PATHS), level_mass(levels)).ravel()
            return weighted_quantiles(samples, weights, levels).swapaxes(1, 2)


def level_mass(levels: Floats) -> Floats:
    """The share of probability that each level stands for."""
    edges = np.concatenate([[0], levels, [1]])
    widths = edges[2:] - edges[:-2]
    return np.asarray(widths / widths.sum())


def weighted_quantiles(samples: Floats, weights: Floats, levels: Floats) -> Floats:
    """[..., samples] -> [..., levels]."""
    flat = samples.reshape(-1, len(weights))
    orders = flat.argsort(1)
    found = [
        np.interp(levels, weights[order].cumsum(), row[order])
        for row, order in zip(flat, orders, strict=True)
    ]
    return np.reshape(found, (*samples.shape[:-1], len(levels)))
