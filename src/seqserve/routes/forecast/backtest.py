"""Rolling-origin backtests, beside the naive and seasonal naive forecasts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING, cast

import numpy as np

from ...data.arrays import Floats
from ...data.errors import InputError
from ..task import Holdout, Options, Scores
from .history import History
from .scores import DECILES, Tally, naive, seasonal_error

if TYPE_CHECKING:
    from ...model import Model
    from .base import Forecast

ROWS_IN_FLIGHT = 512
CANDIDATES = 500  # for the worst forecasts
INT8_ALLOWANCE = 0.01  # of each error
BASELINES = {"naive": "repeating the last value", "seasonal_naive": "repeating the last season"}


@dataclass(frozen=True)
class Span:
    """The part of one series to forecast. Scales come from the steps before `trained`."""

    history: History
    trained: int
    start: int
    stop: int


@dataclass(frozen=True)
class Window:
    """One finished forecast."""

    history: History
    actual: Floats  # [horizon, channels]
    deciles: Floats  # [9, horizon, channels]

    @property
    def band(self) -> Floats:
        """The quantiles 0.1, 0.5 and 0.9."""
        return self.deciles[::4]


@dataclass
class Backtest(Holdout):
    spans: Sequence[Span]
    context: int
    horizon: int
    season: int
    stride: int
    scaled: bool = False
    notes: list[str] = field(default_factory=list)

    def origins(self) -> Iterator[tuple[Span, int]]:
        """Every origin that has a value of each target to read, and any value to forecast."""
        for span in self.spans:
            seen = ~np.isnan(span.history.targets[: span.stop])
            counts = np.concatenate([np.zeros((1, seen.shape[1]), int), seen.cumsum(0)])
            last = max(span.stop - self.horizon, span.start)  # a shorter span is forecast once
            origins = np.arange(span.start, min(last + 1, span.stop), self.stride)
            before = counts[origins] - counts[np.maximum(origins - self.context, 0)]
            after = counts[np.minimum(origins + self.horizon, span.stop)] - counts[origins]
            for origin in origins[before.all(1) & after.any(1)].tolist():
                yield span, origin

    def item(self, span: Span, origin: int) -> History:
        return span.history.window(max(0, origin - self.context), origin, self.horizon)

    def spread(self, count: int) -> list[tuple[Span, int]]:
        origins = list(self.origins())
        chosen = np.linspace(0, len(origins) - 1, min(count, len(origins))).round().astype(int)
        return [origins[index] for index in chosen]

    def sample(self, count: int) -> Sequence[object]:
        return [self.item(*each) for each in self.spread(count)]

    def examples(self, model: "Model", count: int) -> list[Window]:
        """A few forecasts, spread over the whole, for plots."""
        return self.forecast(model, self.spread(count))

    def worst(self, model: "Model", count: int) -> list[Window]:
        """The forecasts with the largest scaled error, among some that do not overlap."""
        origins = replace(self, stride=max(self.stride, self.horizon)).spread(CANDIDATES)
        windows = self.forecast(model, origins)
        scales = {id(span): self.scales(span)[1] for span in self.spans}
        errors = [
            np.nan_to_num(np.abs(each.actual - each.deciles[4]) / scales[id(span)]).mean()
            for (span, _), each in zip(origins, windows, strict=True)
        ]
        return [windows[place] for place in np.argsort(errors)[::-1][:count]]

    def forecast(self, model: "Model", origins: Sequence[tuple[Span, int]]) -> list[Window]:
        steps = [min(self.horizon, span.stop - origin) for span, origin in origins]
        plans = [
            cast("Forecast", model.task.prepare(self.item(*each), Options(horizon=horizon)))
            for each, horizon in zip(origins, steps, strict=True)
        ]
        model.run(plans)
        return [
            Window(plan.history, span.history.targets[at : at + horizon], plan.quantiles(DECILES))
            for plan, (span, at), horizon in zip(plans, origins, steps, strict=True)
        ]

    def score(self, model: "Model") -> Scores:
        tallies = {name: Tally() for name in ("model", *BASELINES)}
        at_once = math.ceil(ROWS_IN_FLIGHT / self.spans[0].history.targets.shape[1])
        remaining, windows = self.origins(), 0
        scales = {id(span): self.scales(span) for span in self.spans}
        while origins := list(islice(remaining, at_once)):
            forecasts = self.forecast(model, origins)
            windows += len(forecasts)
            for (span, _), window in zip(origins, forecasts, strict=True):
                actual, past, scale = window.actual, window.history.targets, scales[id(span)]
                tallies["model"].add(actual, window.deciles[4], *scale, window.deciles)
                tallies["naive"].add(actual, naive(past, len(actual), 1), *scale)
                tallies["seasonal_naive"].add(actual, naive(past, len(actual), self.season), *scale)
        if not windows:
            raise InputError("No origin has values both before and after it. Give a longer series.")
        scores = tallies.pop("model").means()
        baselines = {name: tally.means() for name, tally in tallies.items()}
        return {
            **scores,
            "baselines": baselines,
            "windows": windows,
            "horizon": self.horizon,
            "stride": self.stride,
            "season": self.season,
            "scaled": self.scaled,
            "notes": [*verdicts(scores, baselines), *self.notes],
        }

    def scales(self, span: Span) -> tuple[Floats, Floats]:
        """For each channel: the unit of the errors, and the denominator of MASE."""
        targets = span.history.targets
        unit = np.ones(targets.shape[1])
        if self.scaled:
            unit = np.ma.masked_invalid(targets[: span.trained]).std(0).filled(0)
        return np.where(unit > 0, unit, 1.0), seasonal_error(targets[: span.start], self.season)

    def harm(self, fp32: Scores, int8: Scores) -> str | None:
        for name in ("mase", "mae", "pinball"):
            if fp32[name] and int8[name] > fp32[name] * (1 + INT8_ALLOWANCE):
                return f"{name.upper()} rises from {fp32[name]:.4g} to {int8[name]:.4g}"
        return None


def stride_within(spans: Sequence[Span], horizon: int, season: int, forecasts: int) -> int:
    """The smallest stride that keeps to a count of forecasts and meets every phase of a season."""
    origins = [max(1, span.stop - span.start - horizon + 1) for span in spans]
    stride: int = math.ceil(sum(origins) * spans[0].history.targets.shape[1] / forecasts)
    while math.gcd(stride, season) > 1:
        stride += 1
    return stride


def verdicts(scores: Scores, baselines: dict[str, Scores]) -> list[str]:
    found = []
    for name, theirs in baselines.items():
        lost = [
            f"{key.upper()} {scores[key]:.4g} against {theirs[key]:.4g}"
            for key in ("mse", "mae", "mase")
            if scores[key] is not None and scores[key] > theirs[key]
        ]
        if lost:
            found.append(f"The model loses to {BASELINES[name]}: {', '.join(lost)}.")
    return found or ["The model is no worse than either baseline in MSE, MAE and MASE."]
