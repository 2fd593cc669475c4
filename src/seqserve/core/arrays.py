"""Array types, and reductions over ranges of rows, such as each series of a panel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]
Tensors = dict[str, Array]  # a graph's inputs or outputs by name; axis 0 of each is the batch


LARGEST = 1e100  # of any value: squares and sums of larger ones overflow
# What loggers and archives write for "no value". As float32, since some clients send that.
MISSING_CODES = np.array(
    [
        *(-999_999, -99_999, -32_768, -32_767, -9999.99, -9999.9, -9999, -999.99, -999.9),
        *(-999.25, -999, -99.99, -99.9, -99, 999.9, 9999, 9999.9, 32_767, 65_535, 99_999, 999_999),
    ],
    np.float32,
)


def reduce_ranges(how: np.ufunc, rows: Array, starts: Array, stops: Array, empty: float) -> Array:
    """Reduces the rows of each [start, stop) with `how`. The ranges rise, and may overlap."""
    edges = np.column_stack([starts, stops]).ravel().clip(max=len(rows))
    if len(edges) and edges[-1] == len(rows) > edges[:-1].max():
        edges = edges[:-1]  # `reduceat` runs on to the end by itself
    elif edges.max(initial=0) == len(rows):
        rows = np.concatenate([rows, rows[:1]])  # so that a range may end with the last row
    reduced = how.reduceat(rows, edges)[::2]
    reduced[stops <= starts] = empty
    return reduced


def sum_ranges(rows: Array, starts: Array, stops: Array) -> Floats:
    return reduce_ranges(np.add, rows.astype(np.float64, copy=False), starts, stops, 0)


def mean_ranges(rows: Floats, starts: Array, stops: Array) -> Floats:
    """Averages the values of each range that are not missing; 0 where all are."""
    seen = ~np.isnan(rows)
    sums = sum_ranges(np.where(seen, rows, 0), starts, stops)
    return np.asarray(sums / sum_ranges(seen, starts, stops).clip(1))


def largest_sizes(rows: Floats, starts: Array, stops: Array) -> Floats:
    """Finds the largest absolute value in each range; NaN where all are missing."""
    return reduce_ranges(np.fmax, np.abs(rows), starts, stops, np.nan)


def is_plain(values: Floats) -> bool:
    """Whether no value is missing or beyond `LARGEST`. One pass spares most requests the checks."""
    return bool(np.vdot(values, values) <= LARGEST**2)  # False for NaN too


def find_medians(values: Floats) -> tuple[Floats, Array]:
    """Finds the median and the count of each row's known values, faster than `np.nanmedian`."""
    counts = np.count_nonzero(~np.isnan(values), 1)
    middles = (counts[:, None] - [1, 0]).clip(0) // 2
    return np.take_along_axis(np.sort(values), middles, 1).mean(1), counts
