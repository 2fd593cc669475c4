"""A forecaster's section: backtest scores beside the baselines, and some of its forecasts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from seqserve.forecaster.backtest.rolling import Backtest, Hindcasts
from seqserve.routes.task import Runner, Scores

from .charts import Chart, Line
from .effects import covariate_effects

EXAMPLES, WORST = 4, 2
HISTORY_STEPS = 60  # at least; or else three horizons


@dataclass(kw_only=True)
class Validation(Backtest):
    """A trainer's backtest, with the model as it was before it had seen these steps."""

    model: Runner
    scores: Scores  # of that model
    refit: bool  # the final model has seen them


def forecast_section(backtest: Backtest, model: Runner, scores: Scores | None) -> dict[str, Any]:
    """`scores` are those of `model`, the served one."""
    if isinstance(backtest, Validation):
        model, scores = backtest.model, backtest.scores
    examples, worst = backtest.examples(model, EXAMPLES), backtest.worst(model, WORST)
    channels = examples.actual.shape[2]
    return {
        "scores": scores,
        "refit": isinstance(backtest, Validation) and backtest.refit,
        "effects": covariate_effects(backtest, model),
        "examples": [draw(examples, each, each % channels) for each in range(len(examples.actual))],
        "worst": [draw(worst, *each) for each in enumerate(worst_channels(worst))],
    }


def worst_channels(found: Hindcasts) -> list[int]:
    """For each window, the one whose error is largest beside the width of its own band."""
    low, median, high = found.band.swapaxes(0, 1)
    errors = np.nansum(np.abs(found.actual - median), 1)
    return list((errors / (high - low).sum(1).clip(1e-12)).argmax(1).tolist())


def draw(found: Hindcasts, index: int, channel: int) -> Chart:
    windows, panel = found.windows, found.windows.panel
    low, median, high = found.band[index, :, :, channel]
    origin = windows.origins[index]
    history = panel.values[windows.starts[index] : origin, channel]
    past = history[-max(3 * len(median), HISTORY_STEPS) :]
    ahead = np.arange(1, len(median) + 1)
    lines = [
        Line(np.hstack([ahead, ahead[::-1]]), np.hstack([low, high[::-1]]), "band", "10% to 90%"),
        Line(np.arange(1 - len(past), 1), past, "plain", "history"),
        Line(ahead, found.actual[index, :, channel], "second", "actual"),
        Line(ahead, median, "first", "forecast"),
    ]
    names = windows.id(index), panel.names[channel] if panel.names else None
    title = ": ".join(str(name) for name in names if name is not None)
    last = panel.times.label(origin - 1) if panel.times else "the last one known"
    return Chart(title, f"steps after {last}", lines, counted=True)
