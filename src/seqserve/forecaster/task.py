"""What all forecasters share: reading items and tables, and quantiles for many windows."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..core.arrays import Array, Floats
from ..core.items import Inputs
from ..core.panel import Panel
from ..core.windows import Windows
from ..io.options import Reading, Source
from ..routes.task import Task
from ..runtime.plan import Rows, Runs, blocks
from .checks import check_windows
from .items import parse_histories
from .options import MAX_HORIZON, Backtesting
from .quantiles import interpolate_levels, moments, sum_over_horizon
from .spec import Extras, ForecasterSpec

if TYPE_CHECKING:
    from .backtest.rolling import Backtest


NO_EXTRAS = Extras()


class ForecastTask(Task):
    """A subclass sets `spec`, and writes `tokens` and `runs`."""

    serves = "forecaster"
    route = "forecast"
    field = "sequences"
    answer_column = "y"
    spec: ForecasterSpec

    @abstractmethod
    def tokens(self, windows: Windows, horizon: int) -> Array:
        """[windows]: what each costs, over all its runs."""

    @abstractmethod
    def runs(self, windows: Windows, horizon: int) -> Runs[Floats]:
        """One block's quantiles: [windows, own levels, horizon, channels], rising over the levels.

        With `gives_mean`, one more line has the mean. Each window has 1 to `context` steps, and a
        value of each target.
        """

    def check(self, windows: Windows, horizon: int) -> Windows:
        """This kind of model's own warnings and refusals. Returns the windows that are left."""
        return windows

    def quantiles(
        self,
        windows: Windows,
        tokens: Array,
        horizon: int,
        levels: tuple[float, ...],
        extras: Extras = NO_EXTRAS,
    ) -> Runs[Floats]:
        """[windows, levels, horizon, channels], run in blocks of similar `tokens`.

        `extras` may add two lines after the levels, and a step after the horizon.
        """
        if len(windows) == 1:
            return self.derive_lines(
                windows, (yield from self.runs(windows, horizon)), levels, extras
            )
        lines, steps = len(levels) + 2 * extras.moments, horizon + extras.total
        found = np.empty((len(windows), lines, steps, windows.panel.values.shape[1]))
        for block, _ in blocks(tokens, self.block_tokens):
            part = windows.take(block)
            own = yield from self.runs(part, horizon)
            found[block] = self.derive_lines(part, own, levels, extras)
        return found

    def derive_lines(
        self, windows: Windows, own: Floats, levels: tuple[float, ...], extras: Extras
    ) -> Floats:
        """What `runs` gave, as `quantiles` gives it."""
        spec, count = self.spec, len(self.spec.levels)
        if spec.floored and not extras.allow_negative:
            own = floored(windows, own, count)
        if not extras.moments:
            return interpolate_levels(own, spec.levels, levels)
        with np.errstate(invalid="ignore", over="ignore"):  # the route refuses what overflows
            mean = own[:, count:] if spec.gives_mean else None
            own = np.hstack([own[:, :count], moments(own[:, :count], spec.levels, mean)])
            if extras.total:
                positive = never_negative(windows) & (own >= 0).all((1, 2), keepdims=True)
                own = np.concatenate([own, sum_over_horizon(own, spec.levels, positive)], axis=2)
        return np.hstack([interpolate_levels(own, spec.levels, levels), own[:, count:]])

    def probes(self) -> list[object]:
        lengths = (48, 7, 20, 29, self.spec.context)
        return [
            [round(10 + 3 * math.sin(math.tau * step / 12) + step / 50, 2) for step in range(steps)]
            for steps in lengths
        ]

    def first_rows(self, items: Sequence[object]) -> list[Rows]:
        horizon = self.spec.horizon
        panels = self.parse(items).groups
        groups = (check_windows(self, panel, horizon, truncate=True) for panel in panels)
        return [rows for windows in groups for rows in self.rows_of_each(windows, horizon)]

    def rows_of_each(self, windows: Windows, horizon: int) -> list[Rows]:
        alone = (windows.take(index) for index in np.arange(len(windows))[:, None])
        return [next(self.runs(window, horizon)) for window in alone]

    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Panel]:
        return parse_histories(items, self.spec, first, self.stepping)

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Panel]]:
        # Arrow loads only when a table is read.
        from ..io.formats.json import request_items
        from ..io.series import read_series

        if items := request_items(source, reading.encoding):
            return self.parse_in_pieces(items)
        spec = self.spec
        has_future = reading.future or reading.future_file or (spec.columns and spec.columns.future)
        keep = spec.context + 1 + (MAX_HORIZON if has_future else 0)
        return read_series(source, reading, spec.columns, spec.frequency, keep)

    def read_holdout(
        self, source: Source, reading: Reading, evaluation: Backtesting | None = None
    ) -> "Backtest":
        from .backtest.parts import read_backtest

        return read_backtest(source, reading, evaluation or Backtesting(), self.spec)


def floored(windows: Windows, own: Floats, levels: int) -> Floats:
    """Only the lowest quantile and any mean have to be searched, and few windows go below 0."""
    lowest = own[:, ::levels]
    if not (lowest < 0).any():
        return own
    low = np.flatnonzero((lowest < 0).any(axis=(1, 2, 3)))
    own = np.require(own, requirements="W")
    own[low] = np.where((own[low] < 0) & never_negative(windows.take(low)), 0, own[low])
    return own


def never_negative(windows: Windows) -> Array:
    """bool [windows, 1, 1, channels]."""
    steps = int(windows.lengths.max())
    own = np.arange(steps) < windows.lengths[:, None]
    negative = (windows.past(windows.panel.values, steps) < 0) & own[..., None]
    return np.asarray(~negative.any(axis=1))[:, None, None]
