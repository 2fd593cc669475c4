"""The origins of training and validation windows. A window is cut out when a batch needs it."""

from dataclasses import dataclass

import numpy as np

from seqserve.core.arrays import Array, Floats, largest_sizes, mean_ranges
from seqserve.core.errors import InputError
from seqserve.core.panel import Panel, ranges
from seqserve.evaluate.baselines import seasonal_errors
from seqserve.forecaster.split import Cuts


def with_blank(rows: Floats) -> Floats:
    """Adds a last row of NaN, which the index -1 then stands for."""
    return np.concatenate([rows, np.full((1, *rows.shape[1:]), np.nan)])


@dataclass(frozen=True)
class Part:
    """The training or the validation part, in rows of the panel."""

    origins: Array
    stops: Array  # for each series, where the part ends


class TrainingWindows:
    def __init__(self, panel: Panel, cuts: Cuts, context: int, horizon: int) -> None:
        self.context, self.horizon, self.starts = context, horizon, panel.starts
        self.values = with_blank(panel.values)
        self.channels = panel.values.shape[1]
        self.training = self.part(self.starts + 1, cuts.train, cuts.train)
        last = np.maximum(cuts.validation - horizon, cuts.train)
        self.validation = self.part(cuts.train, last + 1, cuts.validation)
        if len(self.training.origins) < 3:
            raise InputError(
                "The training part has too few values to learn from. Give a longer series, or "
                "forecast this one with a pretrained model."
            )

    def part(self, firsts: Array, lasts: Array, stops: Array) -> Part:
        """The origins in [first, last) with a value both to read and to forecast."""
        counts = np.concatenate([[0], (~np.isnan(self.values).all(1)).cumsum()])
        origins = ranges(firsts, np.minimum(lasts, stops).clip(firsts))
        series = self.series_of(origins)
        before = counts[origins] - counts[np.maximum(origins - self.context, self.starts[series])]
        after = counts[np.minimum(origins + self.horizon, stops[series])] - counts[origins]
        return Part(origins[(before > 0) & (after > 0)], stops)

    def series_of(self, origins: Array) -> Array:
        return np.searchsorted(self.starts, origins, "right") - 1

    def rows(self, part: Part, origins: Array) -> Array:
        """[origins, context + horizon]: rows of the panel; -1 outside a series' part."""
        series = self.series_of(origins)
        rows = origins[:, None] + np.arange(-self.context, self.horizon)
        inside = (rows >= self.starts[series, None]) & (rows < part.stops[series, None])
        return np.where(inside, rows, -1)


def error_scales(panel: Panel, stops: Array, season: int) -> Floats:
    """[series, channels]: the denominator of MASE, so that every series weighs the same.

    A floor stops an exact cycle from outweighing the rest. A constant weighs nothing.
    """
    values, starts = panel.values, panel.starts
    means = mean_ranges(values, starts, stops).repeat(panel.lengths, 0)
    spread = mean_ranges(np.abs(values - means), starts, stops)
    scale = np.fmax(seasonal_errors(panel, stops, season), 0.01 * spread)
    return np.where(scale > 1e-14 * largest_sizes(values, starts, stops), scale, np.inf)
