"""Warnings for covariates that are unlike any that a model was trained on."""

import numpy as np

from ...core.arrays import Array
from ...core.errors import brief
from ...core.windows import Windows
from .contract import ForecasterContract
from .covariates import Covariate, static_cells

RANGE_MARGIN = 0.05  # of a covariate's training range, by which a value may pass it


def warn_of_covariates(windows: Windows, contract: ForecasterContract, horizon: int) -> None:
    """A number is checked where it matters most: over the horizon, or else at the newest step."""
    panel = windows.panel
    for each in contract.past:
        column = panel.past[each.name]
        warn_of_cells(windows, each, column[windows.origins - 1, None], column)
    for each in contract.static:
        warn_of_cells(windows, each, static_cells(windows, each.name)[:, None], np.empty(0, object))
    for each in contract.future:
        warn_of_cells(windows, each, windows.ahead(each.name, horizon), panel.future[each.name])


def warn_of_cells(windows: Windows, covariate: Covariate, cells: Array, column: Array) -> None:
    """`cells` is [windows, steps], and `column` the covariate's history in the panel."""
    if covariate.categories is None:
        warn_of_range(windows, covariate, cells)
    else:
        warn_of_new_categories(windows, covariate, cells, column)


def warn_of_range(windows: Windows, covariate: Covariate, values: Array) -> None:
    if covariate.range is None:
        return
    low, high = covariate.range
    beyond = np.maximum(low - values, values - high)
    windows.warn(
        "out of range",
        np.asarray((beyond > RANGE_MARGIN * (high - low)).any(axis=1)),
        lambda each: (
            f"{brief(covariate.name)} is {values[each, np.nanargmax(beyond[each])]:g}, and "
            f"training saw {low:g} to {high:g}. The model cannot tell what that does."
        ),
    )


def warn_of_new_categories(
    windows: Windows, covariate: Covariate, coming: Array, column: Array
) -> None:
    name, known = covariate.name, {*(covariate.categories or ()), None}
    if known.issuperset(column.tolist()) and known.issuperset(coming.ravel().tolist()):
        return
    parts = zip(windows.starts, windows.origins, coming, strict=True)
    new = [{*column[start:origin], *ahead} - known for start, origin, ahead in parts]
    windows.warn(
        "new category",
        np.array([bool(each) for each in new]),
        lambda each: (
            f"The model does not know {brief(sorted(new[each]))} in {brief(name)}, "
            "and counts that as missing."
        ),
    )
