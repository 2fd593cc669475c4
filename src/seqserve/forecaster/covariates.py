"""A trained forecaster's covariates: their statistics, their numbers and their warnings."""

from collections import Counter
from itertools import repeat
from typing import Literal, get_args

import numpy as np
from pydantic import PositiveFloat

from ..core.arrays import Array, Floats
from ..core.errors import quote_value
from ..core.panel import Panel
from ..core.record import Record
from ..core.windows import Windows

Cycle = Literal["hour", "day", "week", "month", "year"]
CYCLE_DAYS = dict(zip(get_args(Cycle), (1 / 24, 1, 7, 30.436875, 365.2425), strict=True))
MAX_CATEGORIES = 64  # the commonest; the others count as missing
MAX_CODES = 256
RANGE_MARGIN = 0.05  # of a covariate's training range, by which a value may pass it


class Covariate(Record):
    """A number, with its training statistics, or one of `categories`."""

    name: str
    mean: float = 0.0
    std: PositiveFloat = 1.0
    categories: tuple[str, ...] | None = None
    range: tuple[float, float] | None = None  # of a number, in training
    log: bool = False  # a positive number that is read on a log scale
    codes: tuple[float, ...] = ()  # values of a number that are also read as categories

    def numbers(self, cells: Array) -> Floats:
        """Turns cells into numbers. A category is its place, and a missing or unknown one is -1."""
        if self.categories is None:
            return cells
        places = {name: place for place, name in enumerate(self.categories)}
        codes = map(places.get, cells.ravel().tolist(), repeat(-1))
        return np.fromiter(codes, np.float64, cells.size).reshape(cells.shape)

    def resembles(self, cells: Array) -> bool:
        """Whether nearly all of these values could be this covariate's, from what training saw."""
        given = cells[is_given(cells)]
        if self.categories is not None:
            inside = self.numbers(given) >= 0
        else:
            low, high = self.range or (self.mean - 3 * self.std, self.mean + 3 * self.std)
            margin = (high - low) / 2 or abs(high) / 2
            inside = (given >= low - margin) & (given <= high + margin)
        return bool(inside.sum() >= 0.9 * len(given))


def describe_covariate(name: str, column: Array, most: int = MAX_CATEGORIES) -> Covariate:
    if column.dtype == object:
        counts = Counter(cell for cell in column if cell is not None)
        return Covariate(name=name, categories=tuple(dict(counts.most_common(most))))
    seen = column[~np.isnan(column)]
    if not len(seen):
        return Covariate(name=name)
    std = seen.std() if np.ptp(seen) else 1.0
    return Covariate(name=name, mean=seen.mean(), std=std, range=(seen.min(), seen.max()))


def describe_static(name: str, column: Array) -> Covariate:
    """Describes a column of [series]. A few whole numbers that series share are also codes."""
    covariate = describe_covariate(name, column, MAX_CODES)
    if column.dtype == object:
        return covariate
    codes = np.unique(column[~np.isnan(column)])
    if len(codes) <= min(MAX_CODES, len(column) / 2) and (codes == np.abs(codes.round())).all():
        return covariate.model_copy(update={"codes": tuple(codes.tolist())})
    return covariate


def take_static_values(column: Array, starts: Array, stops: Array) -> Array:
    """Takes the newest value in each range of rows, of a column that is fixed for a series."""
    rows = stops - 1
    if not is_given(column[rows]).all():
        newest = np.maximum.accumulate(np.where(is_given(column), np.arange(len(column)), 0))
        rows = np.maximum(newest[rows], starts)
    return np.asarray(column[rows])


def take_static_cells(windows: Windows, name: str) -> Array:
    """Takes each window's static value from a request's `static`, or else from a column."""
    panel = windows.panel
    if name in panel.static:
        return np.asarray(panel.static[name][windows.series])
    return take_static_values(panel.past[name], windows.starts, windows.origins)


def is_given(cells: Array) -> Array:
    if cells.dtype == object:
        return np.asarray(np.not_equal(cells, np.array(None)))
    return np.asarray(~np.isnan(cells))


def measure_log_gaps(instants: Array) -> Floats:
    """Measures the time since each step before, on a log scale. The first is missing."""
    moments = instants.astype(np.int64) if instants.dtype.kind == "M" else instants
    gaps = np.full(moments.shape, np.nan)
    between = np.diff(moments)
    np.log(between, out=gaps[..., 1:], where=between > 0)  # padding may go back in time
    return gaps


def measure_step_gaps(panel: Panel) -> Floats:
    """Applies `measure_log_gaps` within each series."""
    gaps = measure_log_gaps(
        np.zeros(len(panel.values)) if panel.times is None else panel.times.instants
    )
    gaps[panel.starts] = np.nan
    return gaps


def list_days(panel: Panel) -> Floats:
    """Gives each row's days since 1970 on the wall clock, or NaN where the panel has no times."""
    return np.full(len(panel.values), np.nan) if panel.times is None else panel.times.wall_days()


def warn_of_cells(windows: Windows, covariate: Covariate, cells: Array, column: Array) -> None:
    """Warns of values unlike training's in `cells`, [windows, steps], or its history `column`."""
    name, known = covariate.name, {*(covariate.categories or ()), None}
    if covariate.range:
        low, high = covariate.range
        beyond = np.maximum(low - cells, cells - high)
        windows.warn(
            "out of range",
            np.asarray((beyond > RANGE_MARGIN * (high - low)).any(axis=1)),
            lambda each: (
                f"{quote_value(name)} is {cells[each, np.nanargmax(beyond[each])]:g}, and "
                "training saw nothing so far out. The model cannot tell what that does."
            ),
        )
    if covariate.categories is None or known.issuperset(column.tolist() + cells.ravel().tolist()):
        return
    parts = zip(windows.starts, windows.origins, cells, strict=True)
    new = [{*column[start:origin], *own} - known for start, origin, own in parts]
    windows.warn(
        "new category",
        np.array([bool(each) for each in new]),
        lambda each: (
            f"The model does not know {quote_value(sorted(new[each]))} in {quote_value(name)}, "
            "and counts that as missing."
        ),
    )
