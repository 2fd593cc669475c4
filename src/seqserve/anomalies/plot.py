"""Draws series, their bands and their events."""

from itertools import islice
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..forecaster.plot import ACCENT, INK, MAX_PANELS, dress, stack_panels
from ..io.answers import Answers
from .answers import Findings

ALARM = "#dc2626"


def draw(axes: Axes, found: Findings, index: int, channel: int) -> None:
    """Draws one channel with its band and its series' events. Dots mark the flags it caused."""
    panel, steps = found.panel, slice(*found.offsets[index : index + 2])
    rows = found.rows[steps]
    values, lines = panel.values[rows, channel], found.lines(steps)
    numbers = found.firsts[index] + np.arange(len(rows))
    times = numbers + 1 if panel.times is None else panel.times.wall[rows]
    low, high = lines["low"][:, channel], lines["high"][:, channel]
    axes.plot(times, values, color=INK, linewidth=0.7, label="series")
    axes.fill_between(times, low, high, color=ACCENT, alpha=0.2, linewidth=0, label="band")
    caused = found.flags[steps] & (found.causes[steps] == channel)
    axes.plot(times[caused], values[caused], ".", color=ALARM, label="flagged")
    starts, ends = found.event_steps()
    own = (found.events["series"] == index) & (ends > starts)
    for start, end in zip(starts[own], ends[own], strict=True):
        first, last = times[start - steps.start], times[end - 1 - steps.start]
        axes.axvspan(first, last, color=ALARM, alpha=0.15, zorder=0)
    dress(axes, panel, index, channel)


def figure_of(answers: Answers) -> Figure:
    """Draws a panel for each of the first channels."""
    channels = (
        (found, index, channel)
        for found in cast(list[Findings], answers.groups)
        for index, channel in np.ndindex(len(found.panel), found.panel.values.shape[1])
    )
    shown = list(islice(channels, MAX_PANELS))
    return stack_panels(draw, shown, ["series", "band", "flagged"])
