"""Views of a panel's rows: what a forecaster reads before each origin."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from .arrays import Array, Floats, reduce_ranges
from .grid import Following, continue_times
from .items import Items
from .panel import Panel, pad_rows


@dataclass(slots=True, kw_only=True)
class Windows(Items):
    """The steps that a model reads before each origin.

    A request has one window for each series. A backtest has many, and they may overlap.
    """

    noun: ClassVar[str] = "Series"

    panel: Panel
    series: Array  # [windows]: indices into the panel
    starts: Array  # rows of the panel
    origins: Array  # the row after the last one read
    # These two are [windows, 2, channels], and None where no channel needs them.
    readable: Array | None = None  # the rows [start, stop); a channel's others count as missing
    bounds: Array | None = None  # the least and the most that a forecast may be
    _following: tuple[int, Following] | None = None  # `continue_times` keeps its last result

    @classmethod
    def from_origins(cls, panel: Panel, series: Array, origins: Array, context: int) -> Self:
        """Makes a window of at most `context` steps before each origin."""
        starts = np.maximum(origins - context, panel.offsets[series])
        return cls(
            roster=panel.roster,
            places=panel.places[series],
            panel=panel,
            series=series,
            starts=starts,
            origins=origins,
        )

    @classmethod
    def from_newest(cls, panel: Panel, origins: Array, context: int) -> Self:
        """Makes one window for each series."""
        return cls(
            roster=panel.roster,
            places=panel.places,
            panel=panel,
            series=np.arange(len(origins)),
            starts=np.maximum(origins - context, panel.starts),
            origins=origins,
        )

    @classmethod
    def from_whole(cls, panel: Panel) -> Self:
        """Makes a window of each series' whole history."""
        return cls.from_newest(panel, last_origins(panel), len(panel.values))

    @property
    def lengths(self) -> Array:
        return np.asarray(self.origins - self.starts)

    def take(self, indices: Array) -> Self:
        known = self._following
        if known:
            which, too_late = known[1].which[indices], known[1].too_late[indices]
            known = known[0], replace(known[1], which=which, too_late=too_late)
        return replace(
            self,
            places=self.places[indices],
            series=self.series[indices],
            starts=self.starts[indices],
            origins=self.origins[indices],
            readable=None if self.readable is None else self.readable[indices],
            bounds=None if self.bounds is None else self.bounds[indices],
            _following=known,
        )

    def keep_newest(self, steps: int) -> Self:
        return replace(self, starts=np.maximum(self.starts, self.origins - steps))

    def take_past(self, column: Array, steps: int) -> Array:
        """Takes [windows, steps, ...] of a panel's column, padded on the right with anything."""
        return pad_rows(column, self.starts, steps)

    def targets(self, steps: int) -> Array:
        """Takes the past values, [windows, steps, channels], with NaN where one is not readable."""
        values = self.take_past(self.panel.values, steps)
        if self.readable is None:
            return values
        rows = (self.starts[:, None] + np.arange(steps))[..., None]
        inside = (rows >= self.readable[:, :1]) & (rows < self.readable[:, 1:])
        return np.where(inside, values, np.nan)

    def take_newest(self, column: Floats, steps: int) -> Floats:
        """Takes [windows, steps, ...] of a column up to each origin, with NaN before each start."""
        rows = self.origins[:, None] + np.arange(-steps, 0)
        found = column.take(rows, 0, mode="clip")
        found[rows < self.starts[:, None]] = np.nan
        return found

    def take_newest_targets(self, most: int | None = None) -> Floats:
        """Takes the readable values, or the newest `most` of them, as `take_newest` does."""
        steps = most or int(self.lengths.max())
        values = self.take_newest(self.panel.values, steps)
        if self.readable is not None:
            rows = self.origins[:, None, None] + np.arange(-steps, 0)[:, None]
            values[(rows < self.readable[:, :1]) | (rows >= self.readable[:, 1:])] = np.nan
        return values

    def take_future(self, column: Array, steps: int, stops: Array | None = None) -> Array:
        """Takes [windows, steps, ...] from each origin on, missing past the end or `stops`."""
        stops = self.panel.stops[self.series] if stops is None else stops
        rows = self.origins[:, None] + np.arange(steps)
        found = column.take(rows, axis=0, mode="clip")
        found[rows >= stops[:, None]] = None if column.dtype == object else np.nan
        return found

    def take_covariate(self, name: str, horizon: int) -> Array:
        """Takes [windows, horizon] of a covariate that is known in advance."""
        if name in self.panel.ahead:
            return self.panel.ahead[name][self.series, :horizon]
        return self.take_future(self.panel.future[name], horizon)

    def count_known_steps(self, name: str) -> Array:
        """Counts the steps after each origin for which a covariate is given."""
        if name in self.panel.ahead:
            return np.full(len(self), self.panel.ahead[name].shape[1])
        return np.asarray(self.panel.stops[self.series] - self.origins)

    def continue_times(self, horizon: int) -> Following | None:
        """Gives the times of the steps after each origin, where they can be told."""
        if self._following is None or self._following[0] != horizon:
            found = continue_times(self.panel, self.series, self.origins, horizon)
            self._following = None if found is None else (horizon, found)
        return self._following[1] if self._following else None


def find_ends(panel: Panel, given: Array) -> Array:
    """Finds the row after each series' last that is `given`, or 0 if none is.

    bool [rows] gives [series], and bool [rows, channels] gives [series, channels].
    """
    numbers = (np.arange(1, len(given) + 1) * given.T).T
    return reduce_ranges(np.maximum, numbers, panel.starts, panel.stops, 0)


def last_origins(panel: Panel) -> Array:
    """Finds where each history ends. Later rows only carry covariates known in advance."""
    if not panel.future or panel.ahead:
        return panel.stops
    last = find_ends(panel, ~np.all(np.isnan(panel.values), 1))
    return np.where(last > 0, last, panel.stops)


def extend_rows(values: Array, lengths: Array, more: Array, context: int) -> tuple[Array, Array]:
    """Puts `more` after each row's own last step, and keeps the newest `context` steps.

    [rows, steps, ...] and [rows, more steps, ...] -> the values and their lengths.
    """
    rows = np.arange(len(values))[:, None]
    longer = np.concatenate([values, more], axis=1)
    longer[rows, lengths[:, None] + np.arange(more.shape[1])] = more
    total = lengths + more.shape[1]
    kept = np.minimum(total, context)
    steps = (total - kept)[:, None] + np.arange(kept.max())
    return longer[rows, steps.clip(max=longer.shape[1] - 1)], kept
