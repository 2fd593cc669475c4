"""Windows over many series, cut out only when a batch needs them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from seqserve.data.arrays import Array, Floats
from seqserve.data.errors import InputError
from seqserve.routes.forecast.history import History
from seqserve.routes.forecast.scores import seasonal_error
from seqserve.routes.forecast.split import Cut


def join(tracks: Sequence[Array]) -> Array:
    """[features, steps] of each series, end to end. A last step of NaN stands for any hole."""
    blank = np.full((len(tracks[0]), 1), np.nan, tracks[0].dtype)
    return np.concatenate([*tracks, blank], axis=1)


@dataclass(frozen=True)
class Part:
    """The origins of the training or the validation part, as indices in the joined series."""

    origins: Array
    stops: Array  # for each series, where the part ends


class Windows:
    def __init__(
        self,
        histories: Sequence[History],
        cuts: Sequence[Cut],
        context: int,
        horizon: int,
        season: int,
    ) -> None:
        self.context, self.horizon = context, horizon
        pairs = list(zip(histories, cuts, strict=True))
        self.values = join([each.targets[: cut.validation].T for each, cut in pairs])
        lengths = np.array([cut.validation for cut in cuts])
        self.starts = lengths.cumsum() - lengths
        scales = [error_scale(each.targets[: cut.train], season) for each, cut in pairs]
        self.scales = np.array(scales)  # [series, channels]
        trained = self.starts + [cut.train for cut in cuts]
        ends = self.starts + lengths
        self.training = self.part(self.starts + 1, trained, trained)
        self.validation = self.part(trained, np.maximum(ends - horizon, trained) + 1, ends)
        if len(self.training.origins) < 3:
            raise InputError(
                "The training part has too few values to learn from. Give a longer series, or "
                "forecast this one with a pretrained model."
            )

    def part(self, firsts: Array, lasts: Array, stops: Array) -> Part:
        """The origins in [first, last) with a value both to read and to forecast."""
        counts = np.concatenate([[0], (~np.isnan(self.values).all(0)).cumsum()])
        found = []
        for start, first, last, stop in zip(self.starts, firsts, lasts, stops, strict=True):
            origins = np.arange(first, min(last, stop))
            before = counts[origins] - counts[np.maximum(origins - self.context, start)]
            after = counts[np.minimum(origins + self.horizon, stop)] - counts[origins]
            found.append(origins[(before > 0) & (after > 0)])
        return Part(np.concatenate(found), stops)

    def series_of(self, origins: Array) -> Array:
        return np.searchsorted(self.starts, origins, "right") - 1

    def indices(self, part: Part, origins: Array) -> Array:
        """[origins, context + horizon]: indices for joined tracks; -1 outside a series' part."""
        series = self.series_of(origins)
        indices = origins[:, None] + np.arange(-self.context, self.horizon)
        inside = (indices >= self.starts[series, None]) & (indices < part.stops[series, None])
        return np.where(inside, indices, -1)


def error_scale(targets: Floats, season: int) -> Floats:
    """[channels]: the denominator of MASE, so that every series weighs the same in the loss.

    A floor stops an exact cycle from outweighing the rest. A constant weighs nothing.
    """
    seen = np.ma.masked_invalid(targets)
    spread = np.abs(seen - seen.mean(0)).mean(0).filled(0)
    scale = np.fmax(seasonal_error(targets, season), 0.01 * spread)
    return np.where(scale > 1e-14 * np.abs(seen).max(0).filled(0), scale, np.inf)
