"""Parsed rows of a long or wide table, before they are sorted into series."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..data.arrays import Array
from ..data.times import Times


@dataclass
class Pile:
    cells: dict[str, Array]
    clock: pd.DataFrame  # the time columns as written: only many dates together show their format
    series: Array  # each row's series, as a number

    @property
    def size(self) -> int:
        return len(self.series) * len(self.cells) + self.clock.size

    def __getitem__(self, rows: Array) -> "Pile":
        cells = {name: column[rows] for name, column in self.cells.items()}
        return Pile(cells, self.clock.iloc[rows], self.series[rows])

    @staticmethod
    def join(piles: list["Pile"]) -> "Pile":
        """Empties the piles column by column, so that nothing is held twice."""
        names = list(piles[0].cells)
        cells = {name: np.concatenate([pile.cells.pop(name) for pile in piles]) for name in names}
        series = np.concatenate([pile.series for pile in piles])
        return Pile(cells, pd.concat([pile.clock for pile in piles]), series)

    def groups(self) -> list[Array]:
        """The rows of each series."""
        order = np.argsort(self.series, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.series[order])) + 1)

    def newest(self, times: Times | None, count: int) -> "Pile":
        """At most `count` rows of each series. Without times, the last rows are the newest."""
        groups = self.groups()
        if times:
            groups = [rows[np.argsort(times.instants[rows], kind="stable")] for rows in groups]
        return self[np.sort(np.concatenate([rows[-count:] for rows in groups]))]
