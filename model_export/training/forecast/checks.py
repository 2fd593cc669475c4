"""What `--check` looks for in a forecasting table."""

import numpy as np

from seqserve.io.table import listed

from ..checks import Finding, Item, check_constants, check_duplicates, problem_if
from .data import ForecastData

BLOCK = 48  # steps; so many changing values do not repeat by chance
COPY_CORRELATION = 0.999


def check_data(data: ForecastData) -> list[Finding]:
    past, future = data.training.past, data.training.future
    targets = dict(zip(data.columns.targets, data.training.values.T, strict=True))
    constant = [
        name
        for name, column in (targets | past | future).items()
        if len({cell for cell in column.tolist() if cell is not None and cell == cell}) < 2
    ]
    copies = [
        name
        for name, column in future.items()
        for target in targets.values()
        if column.dtype != object and correlation(column, target) > COPY_CORRELATION
    ]
    leaks = problem_if(
        "Covariates that copy a target",
        listed(copies),
        "Their coming values cannot be known. Leave out their --future.",
    )
    return [find_repeats(data), check_constants(constant, "--target"), leaks]


def correlation(one: np.ndarray, other: np.ndarray) -> float:
    pairs = np.stack([one, other])[:, ~np.isnan(one + other)]
    varied = pairs.shape[1] > 2 and np.ptp(pairs, axis=1).all()
    return abs(float(np.corrcoef(pairs)[0, 1])) if varied else 0.0


def find_repeats(data: ForecastData) -> Finding:
    """Runs of validation steps that the training part holds too, as when rows are pasted twice."""
    splits: dict[str, list[Item]] = {"training": [], "validation": []}
    panel, cuts = data.panel, data.cuts
    for series, first in enumerate(panel.starts):
        train, validation = cuts.train[series], cuts.validation[series]
        starts = {
            "training": range(first, train - BLOCK + 1),
            "validation": range(train, validation - BLOCK + 1, BLOCK),
        }
        for split, items in splits.items():
            for start in starts[split]:
                block = panel.values[start : start + BLOCK]
                if len(np.unique(block)) > BLOCK // 2:
                    name = f"{panel.id(series) or ''} step {start - first + 1}".strip()
                    items.append(Item(name, hash(block.tobytes())))
    return check_duplicates(splits)[0]
