"""What all forecasters share: reading items and tables, and quantiles for many windows."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from ...data.arrays import Array, Floats
from ...data.items import Inputs
from ...data.panel import Panel
from ...data.windows import Windows
from ...runtime.plan import Rows, Runs, blocks
from ...tables.options import Reading, Source
from ..task import Task
from .checks import checked_windows
from .items import parse_histories
from .options import MAX_HORIZON, Backtesting
from .spec import ForecasterSpec

if TYPE_CHECKING:
    from .backtest.rolling import Backtest


class ForecastTask(Task):
    """A subclass sets `spec`, and writes `tokens` and `runs`."""

    serves = "forecaster"
    route = "forecast"
    field = "sequences"
    spec: ForecasterSpec

    @abstractmethod
    def tokens(self, windows: Windows, horizon: int) -> Array:
        """[windows]: what each costs, over all its runs."""

    @abstractmethod
    def runs(self, windows: Windows, horizon: int) -> Runs[Floats]:
        """One block's quantiles: [windows, own levels, horizon, channels], rising over the levels.

        Each window has 1 to `context` steps, and a value of each target.
        """

    def check(self, windows: Windows, horizon: int) -> Windows:
        """This kind of model's own warnings and refusals. Returns the windows that are left."""
        return windows

    def quantiles(
        self, windows: Windows, tokens: Array, horizon: int, levels: tuple[float, ...]
    ) -> Runs[Floats]:
        """[windows, levels, horizon, channels], run in blocks of similar `tokens`."""
        if len(windows) == 1:
            return interpolated((yield from self.runs(windows, horizon)), self.spec.levels, levels)
        found = np.empty((len(windows), len(levels), horizon, windows.panel.values.shape[1]))
        for block, _ in blocks(tokens, self.block_tokens):
            own = yield from self.runs(windows.take(block), horizon)
            found[block] = interpolated(own, self.spec.levels, levels)
        return found

    def probes(self) -> list[object]:
        lengths = (48, 7, 20, 29, self.spec.context)
        return [
            [round(10 + 3 * math.sin(math.tau * step / 12) + step / 50, 2) for step in range(steps)]
            for steps in lengths
        ]

    def first_rows(self, items: Sequence[object]) -> list[Rows]:
        horizon = self.spec.horizon
        panels = self.parse(items).groups
        groups = (checked_windows(self, panel, horizon, truncate=True) for panel in panels)
        return [rows for windows in groups for rows in self.rows_of_each(windows, horizon)]

    def rows_of_each(self, windows: Windows, horizon: int) -> list[Rows]:
        alone = (windows.take(index) for index in np.arange(len(windows))[:, None])
        return [next(self.runs(window, horizon)) for window in alone]

    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Panel]:
        return parse_histories(items, self.spec, first)

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Panel]]:
        # Arrow loads only when a table is read.
        from ...tables.formats.json import request_items
        from ...tables.series import read_series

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


def interpolated(values: Floats, own: tuple[float, ...], asked: tuple[float, ...]) -> Floats:
    """[windows, own levels, ...] -> [windows, asked levels, ...]."""
    below, above, share = neighbours(asked, own)
    low = values.take(below, axis=1)
    if share is None:
        return low
    high = values.take(above, axis=1)
    with np.errstate(invalid="ignore", over="ignore"):  # the route refuses what overflows
        return np.asarray(np.minimum(low + share * (high - low), high))


@lru_cache(maxsize=256)
def neighbours(
    asked: tuple[float, ...], own: tuple[float, ...]
) -> tuple[Array, Array, Floats | None]:
    """The model's levels on each side of those asked for, and how far between them each lies."""
    places = np.interp(asked, own, np.arange(len(own)))
    below = places.astype(np.intp)
    share = (places - below)[:, None, None]
    return below, np.ceil(places).astype(np.intp), share if share.any() else None
