"""A forecaster's section: backtest scores beside the baselines, and some of its forecasts."""

from typing import Any

import numpy as np

from seqserve.model import Model
from seqserve.routes.forecast.backtest import Backtest, Window

from .charts import Chart, Line

EXAMPLES, WORST = 4, 2
HISTORY_STEPS = 60  # at least; or else three horizons


def forecast_section(backtest: Backtest, model: Model) -> dict[str, Any]:
    examples = backtest.examples(model, EXAMPLES)
    return {
        "examples": [
            draw(each, place % each.actual.shape[1]) for place, each in enumerate(examples)
        ],
        "worst": [draw(each, worst_channel(each)) for each in backtest.worst(model, WORST)],
    }


def worst_channel(window: Window) -> int:
    """The one whose error is largest beside the width of its own band."""
    low, median, high = window.band
    errors = np.nansum(np.abs(window.actual - median), 0)
    return int((errors / (high - low).sum(0).clip(1e-12)).argmax())


def draw(window: Window, channel: int) -> Chart:
    history = window.history
    low, median, high = window.band[:, :, channel]
    past = history.targets[-max(3 * len(median), HISTORY_STEPS) :, channel]
    ahead = np.arange(1, len(median) + 1)
    lines = [
        Line(np.hstack([ahead, ahead[::-1]]), np.hstack([low, high[::-1]]), "band", "10% to 90%"),
        Line(np.arange(1 - len(past), 1), past, "plain", "history"),
        Line(ahead, window.actual[:, channel], "second", "actual"),
        Line(ahead, median, "first", "forecast"),
    ]
    names = history.id, history.names[channel] if history.names else None
    title = ": ".join(str(name) for name in names if name is not None)
    origin = history.times[-1:].labels(days=True)[0] if history.times else "the last one known"
    return Chart(title, f"steps after {origin}", lines, counted=True)
