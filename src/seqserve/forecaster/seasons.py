"""The season of a data set, from its calendar and its values.

The finder is format 1's. It needs no graph and no kernels, and being frozen, it scales MASE alike
in every release.
"""

import numpy as np

from ..core.arrays import Array
from ..core.panel import Panel
from ..runtime.format1 import SAMPLED_ROWS, found_season, lag_variances, newest_rows

CLEARLY_LESS = 0.4  # of the variance over the calendar's season, for another to overrule it


def calendar_season(panel: Panel) -> int:
    """Gives the steps in the cycle that the frequency suggests, or 0."""
    return (panel.frequency and panel.frequency.season) or 0


def find_usual_season(panel: Panel, stops: Array) -> int:
    """Finds a data set's season, for training and for MASE, from each series' rows up to `stops`.

    The calendar's own wins, unless the values clearly show another that is no multiple of it.
    """
    filled = np.flatnonzero(stops > panel.starts)
    sample = filled[:: len(filled) // SAMPLED_ROWS + 1]
    series = [panel.values[panel.starts[each] : stops[each]] for each in sample]
    found, calendar = found_season(series), calendar_season(panel)
    if not calendar:
        return found
    if found == 1 or (calendar > 1 and found % calendar == 0):
        return calendar
    variance, _ = lag_variances(newest_rows(series))
    rival = variance[calendar - 1] if calendar <= len(variance) else variance[0]
    return found if variance[found - 1] < CLEARLY_LESS * rival else calendar
