"""Warnings for covariates that are unlike any that a model was trained on."""

import numpy as np

from ....data.arrays import Array
from ....data.errors import brief
from ....data.windows import Windows
from .covariates import Covariate

RANGE_MARGIN = 0.05  # of a covariate's training range, by which a value may pass it


def warn_of_range(windows: Windows, covariate: Covariate, values: Array) -> None:
    """`values` is [windows, steps]."""
    if covariate.range is None:
        return
    low, high = covariate.range
    beyond = np.maximum(low - values, values - high)
    windows.warn(
        "out of range",
        (beyond > RANGE_MARGIN * (high - low)).any(1),
        lambda each: (
            f"{brief(covariate.name)} is {values[each, np.nanargmax(beyond[each])]:g}, and "
            f"training saw {low:g} to {high:g}. The model cannot tell what that does."
        ),
    )


def warn_of_new_categories(windows: Windows, covariate: Covariate, horizon: int) -> None:
    panel, name = windows.panel, covariate.name
    known = {*(covariate.categories or ()), None}
    column = panel.past[name] if name in panel.past else panel.future[name]
    coming = windows.ahead(name, horizon) if name in panel.future else np.empty((len(windows), 0))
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
