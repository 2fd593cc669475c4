"""Draws histories, forecasts, their bands and their components."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from io import BytesIO
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ..core.arrays import Array
from ..core.errors import InputError, quote_value
from ..core.panel import Panel
from ..io.answers import Answers
from .answers import Forecasts
from .planning import PeriodWindows, find_periods

if TYPE_CHECKING:  # matplotlib is slow to import, and optional
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS, MAX_BARS = 8, 100
INK, ACCENT = "#374151", "#2563eb"


def draw_channel(axes: "Axes", forecasts: Forecasts, index: int, channel: int) -> None:
    """Draws one channel's history and forecast. The band joins the outermost quantiles."""
    windows, panel = forecasts.windows, forecasts.windows.panel
    lines = forecasts.values[index, :, :, channel]
    median, horizon = lines[0], lines.shape[1]
    origin = windows.origins[index]
    shown = slice(max(windows.starts[index], origin - max(4 * horizon, 100)), origin)
    past: Array = panel.values[shown, channel]
    before: Array = np.arange(1 - len(past), 1)
    after = list_times(forecasts, index)
    if panel.times is not None and windows.continue_times(horizon):
        before = panel.times.wall[shown]
    if isinstance(windows, PeriodWindows) and panel.times is not None:
        rows = slice(panel.starts[windows.series[index]], origin)
        before, which = np.unique(find_periods(panel.times.wall[rows], windows.per), False, True)
        sums = np.bincount(which, np.nan_to_num(panel.values[rows, channel]))
        whole = np.flatnonzero(before < after[0])[1:][-max(4 * horizon, 24) :]
        before, past = before[whole], sums[whole]
    marker = "." if horizon < 4 else ""
    axes.plot(before, past, color=INK, linewidth=1, label="history")
    axes.fill_between(after, lines.min(0), lines.max(0), color=ACCENT, alpha=0.2, label="band")
    axes.plot(after, median, color=ACCENT, linewidth=1.4, marker=marker, label="forecast")
    set_title(axes, panel, windows.series[index], channel)
    if forecasts.components:
        level = forecasts.components["level"][index, :, channel]
        axes.plot(after, level, color=INK, linewidth=1, linestyle="--", label="level")


def list_times(forecasts: Forecasts, index: int) -> Array:
    """Gives the times of one forecast's steps, or else their numbers."""
    horizon = forecasts.values.shape[2]
    if following := forecasts.windows.continue_times(horizon):
        return np.asarray(following.times.wall.reshape(-1, horizon)[following.which[index]])
    return np.arange(1, horizon + 1)


def draw_components(axes: "Axes", forecasts: Forecasts, index: int, channel: int) -> None:
    """Stacks what each component adds to the level, or takes from it."""
    times = list_times(forecasts, index)
    parts = {name: each[index, :, channel] for name, each in forecasts.components.items()}
    del parts["level"]
    width = 0.8 * np.diff(times).min() if len(times) > 1 else 0.8
    up, down, bars = np.zeros(len(times)), np.zeros(len(times)), dict[str, Any]()
    for place, (name, part) in enumerate(parts.items()):
        if part.any():
            bottom, color = np.where(part < 0, down, up), f"C{place % 10}"
            if len(times) > MAX_BARS:
                bars[name] = axes.fill_between(
                    times, bottom, bottom + part, color=color, step="mid"
                )
            else:
                bars[name] = axes.bar(times, part, width, bottom, color=color)
            up, down = up + part.clip(0), down + part.clip(max=0)
    axes.axhline(0, color=INK, linewidth=0.6)
    legend = axes.legend(
        bars.values(),
        [name[:30] for name in bars],
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=6,
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    axes.set_title("added to the level", loc="left", fontsize=10)


def set_title(axes: "Axes", panel: Panel, series: int, channel: int) -> None:
    names = panel.id(series), panel.names[channel] if panel.names else None
    title = ": ".join(str(name)[:60] for name in names if name is not None)
    axes.set_title(title, loc="left", fontsize=10, parse_math=False)


def draw_forecasts(pieces: Iterable[Answers], series: object) -> "Figure":
    """Draws the first channels, one above the other: of all series, or of those with these ids."""
    wanted = None if series is None else set(np.ravel(np.asarray(series)).astype(str).tolist())
    channels = (
        (group, index, channel)
        for answers in pieces
        for group in cast(list[Forecasts], answers.groups)
        for index in range(len(group.windows))
        if wanted is None or str(group.windows.id(index)) in wanted
        for channel in range(group.values.shape[3])
    )
    if not (panels := list(islice(channels, MAX_PANELS))):
        raise InputError(f"There is no forecast of {quote_value(series or 'any series')} to draw.")
    levels = (0.5, *panels[0][0].levels)
    names = ["history", f"quantiles {min(levels):g} to {max(levels):g}", "forecast"]
    painters = [draw_channel]
    if panels[0][0].components:
        painters, names = [draw_channel, draw_components], [*names, "level"]
    painted = [(paint, panel) for panel in panels for paint in painters]
    return stack_panels(painted[:MAX_PANELS], names)


def stack_panels(panels: Sequence[tuple[Callable[..., None], Any]], legend: list[str]) -> "Figure":
    """Draws panels one above the other. Each is a function, and its arguments after the axes."""
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.8 + 2.2 * len(panels)), layout="constrained")
    for place, (paint, arguments) in enumerate(panels, 1):
        paint(axes := figure.add_subplot(len(panels), 1, place), *arguments)
        if isinstance(locator := axes.xaxis.get_major_locator(), AutoDateLocator):
            axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
        axes.spines[["top", "right"]].set_visible(False)
    handles, _ = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, legend, loc="outside upper right", ncols=4, frameon=False)
    vars(figure)["_repr_png_"] = partial(render_png, figure)  # a notebook shows it without pyplot
    return figure


def render_png(figure: "Figure") -> bytes:
    figure.savefig(image := BytesIO(), format="png", dpi=90)
    return image.getvalue()
