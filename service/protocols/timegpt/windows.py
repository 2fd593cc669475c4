"""Cross-validation as plain forecasts: an item for each window of each series."""

from dataclasses import replace

import numpy as np

from seqserve.core.arrays import Array
from seqserve.core.errors import TooLargeError
from seqserve.core.items import Roster
from seqserve.core.panel import Panel, ranges
from seqserve.core.windows import Windows

from .messages import CrossValidation

MAX_CELLS = 30_000_000  # in the histories of all windows, each of which is a copy
FIRST_HISTORY = 12  # steps before the first in-sample value, where a series has them


def cut(panel: Panel, request: CrossValidation, context: int) -> tuple[Panel, Array, Array]:
    """Each window's history; the rows that the windows forecast; and those rows' count by series.

    The last window ends with its series.
    """
    horizon, lengths = request.h, panel.lengths
    stride = horizon if request.full_history else request.step_size or horizon
    counts = np.full(len(panel), request.n_windows)
    if request.full_history:
        counts = ((lengths - FIRST_HISTORY) // horizon).clip(1)
    needed = (counts - 1) * stride + horizon + 1
    panel.refuse(
        lengths < needed,
        lambda each: (
            f"it has {lengths[each]} steps, and these windows need {needed[each]}. Lower `h`, "
            "`n_windows` or `step_size`."
        ),
    )
    panel.roster.raise_first()
    columns = 1 + len(panel.past) + len(panel.future)
    cells = int((counts * (np.minimum(lengths, context) + horizon)).sum()) * columns
    if cells > MAX_CELLS:
        raise TooLargeError(
            f"The {counts.sum():,} windows hold {cells:,} values, and the limit is {MAX_CELLS:,}. "
            "Ask for fewer, or set `num_partitions`."
        )
    series = np.arange(len(panel)).repeat(counts)
    origins = panel.stops[series] - horizon + stride * ranges(1 - counts, np.ones_like(counts))
    windows = Windows.before(panel, series, origins, context)
    histories = replace(
        panel.between(windows.starts, origins),
        roster=Roster(len(series), ids=(series + 1).tolist()),
        places=np.arange(len(series)),
        ahead={name: windows.coming(column, horizon) for name, column in panel.future.items()},
    )
    return histories, ranges(origins, origins + horizon), counts * horizon
