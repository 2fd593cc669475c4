"""Finds the columns that name the series of a long table, and checks the names."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pyarrow.compute as pc

from ...core.errors import InputError
from ...core.panel import Panel
from ..arrow import as_arrow, as_numpy
from ..cells import count_distinct, is_unique, row_codes
from ..numbers import holds_numbers
from ..roles import SERIES_IDS, Names, other_columns
from ..table import Table, listed, simple

SAMPLED_TIMES = 12  # all the rows of a few times show what tells the series apart
SAMPLED_ROWS = 20_000  # a smaller table is looked at whole


def find_id(table: Table, time: Names, taken: Sequence[str]) -> Names:
    """The columns that tell apart the rows that share a time."""
    usual = table.match(*SERIES_IDS)
    if usual and usual not in (*time, *taken) and not is_unique(table, usual):
        return (usual,)
    free = other_columns(table, (*time, *taken))
    words = [name for name in free if not holds_numbers(table[name])]
    numeric = other_columns(table, (*time, *taken, *words))
    spare = numeric if len(numeric) > 1 or taken else []  # one must be left to forecast
    if not time or not (words or spare):
        return ()
    if len(table) > SAMPLED_ROWS:
        some = np.random.default_rng(0).integers(len(table), size=SAMPLED_TIMES)
        column = table[time[0]]
        table = table.take(np.flatnonzero(as_numpy(pc.is_in(column, column.take(as_arrow(some))))))
    counts = np.bincount(row_codes(table, time))
    if len(counts) > 0.8 * len(table):
        return ()
    most = min(2 * counts.max(), len(table) / 2)  # series, going by the fullest time
    few = [name for name in spare if count_distinct(table, name) <= most]
    for candidates in (words[:8], [*words, *few][:8]):
        for count in (1, 2):
            fitting = [
                chosen
                for chosen in combinations(candidates, count)
                if count_distinct(table, *chosen, *time) > 0.95 * len(table)
            ]
            if len(fitting) > 1:  # an order number fits too, and names no series
                fitting = [each for each in fitting if not is_unique(table, *each)] or fitting
            if len(fitting) > 1:
                raise InputError(
                    f"Times repeat, and any of {listed(map(','.join, fitting))} could name the "
                    "series. Choose with --id."
                )
            if fitting:
                return fitting[0]
    return ()


def refuse_respelled(panel: Panel) -> Panel:
    """Refuses two ids that look like one series spelled in two ways: they share no time."""
    named, times = panel.roster.ids, panel.times
    if not named or times is None or not isinstance(named[0], str):
        return panel
    ids = named if len(named) == len(panel) else [named[place] for place in panel.places]
    keys = simple("\0".join(map(str, ids)) + "\0").replace(".\0", "\0").split("\0")[:-1]
    if len(set(keys)) == len(keys) or len(keys) != len(ids):
        return panel
    first: dict[str, int] = {}
    twins: dict[int, int] = {}
    for index, key in enumerate(keys):
        if (other := first.setdefault(key, index)) != index:
            own, theirs = (times.instants[slice(*panel.offsets[n : n + 2])] for n in (index, other))
            if not np.isin(own, theirs).any():
                twins |= {index: other, other: index}
    return panel.refuse(
        np.isin(np.arange(len(panel)), list(twins)),
        lambda n: (
            f"the ids {ids[n]!r} and {ids[twins[n]]!r} look like one series. Spell them alike."
        ),
    )
