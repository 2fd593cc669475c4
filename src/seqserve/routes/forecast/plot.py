"""Draws histories, forecasts and their bands."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from ...data.arrays import Array, Floats
from ...data.errors import InputError
from ...model import Model
from ..task import Options
from .base import DEFAULT_QUANTILES, Forecast
from .history import History

MAX_PANELS = 8
SUFFIXES = (".png", ".svg", ".pdf")
INK, ACCENT, TRUTH = "#374151", "#2563eb", "#d97706"


def draw(
    axes: Axes, history: History, channel: int, band: Floats, actual: Floats | None = None
) -> None:
    """`band` is [low, median, high] by [horizon, channels], and `actual` is [horizon, channels]."""
    low, median, high = band[:, :, channel]
    past = history.targets[-max(4 * len(median), 100) :, channel]
    before: Array = np.arange(1 - len(past), 1)
    after: Array = np.arange(1, len(median) + 1)
    if history.times and (following := history.following(len(median))):
        before, after = history.times.wall[-len(past) :], following.wall
        if history.times.dated:
            locator = AutoDateLocator()  # type: ignore[no-untyped-call]
            axes.xaxis.set_major_locator(locator)
            axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    marker = "." if len(median) < 4 else ""
    axes.plot(before, past, color=INK, linewidth=1, label="history")
    axes.fill_between(after, low, high, color=ACCENT, alpha=0.2, label="band")
    axes.plot(after, median, color=ACCENT, linewidth=1.4, marker=marker, label="forecast")
    if actual is not None:
        axes.plot(
            after, actual[:, channel], color=TRUTH, linewidth=1, marker=marker, label="actual"
        )
    names = history.id, history.names[channel] if history.names else None
    title = ": ".join(str(name)[:60] for name in names if name is not None)
    axes.set_title(title, loc="left", fontsize=10, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)


def save_plot(path: Path, model: Model, items: Sequence[object], options: Options) -> None:
    """One panel for each of the first channels. The band joins the outermost quantiles."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"--plot cannot write {path.name}. Use {', '.join(SUFFIXES)}.")
    plans = cast(list[Forecast], model.prepare(items, options))
    model.run(plans)
    levels = (0.5, *(options.quantiles or DEFAULT_QUANTILES))
    panels = [(plan, at) for plan in plans for at in range(plan.history.targets.shape[1])]
    panels = panels[:MAX_PANELS]
    figure = Figure(figsize=(10, 0.8 + 2.2 * len(panels)), layout="constrained")
    for place, (plan, channel) in enumerate(panels, 1):
        band = plan.quantiles((min(levels), 0.5, max(levels)))
        draw(figure.add_subplot(len(panels), 1, place), plan.history, channel, band)
    names = ["history", f"quantiles {min(levels):g} to {max(levels):g}", "forecast"]
    handles, _ = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside upper right", ncols=3, frameon=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(path, dpi=110)
