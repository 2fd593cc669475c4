"""What `--check` looks for in a forecasting table."""

import numpy as np

from seqserve.tables.table import listed

from ..checks import Finding, Item, check_constants, check_duplicates, problem_if
from .data import ForecastData

BLOCK = 48  # steps; so many changing values do not repeat by chance
COPY_CORRELATION = 0.999


def check_data(data: ForecastData) -> list[Finding]:
    parts, columns = data.training, data.columns
    targets = dict(
        zip(columns.targets, np.concatenate([each.targets for each in parts]).T, strict=True)
    )
    past = {name: np.concatenate([each.past[name] for each in parts]) for name in columns.past}
    future = {
        name: np.concatenate([each.future[name] for each in parts]) for name in columns.future
    }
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
    for history, cut in data.pairs:
        starts = {
            "training": range(cut.train - BLOCK + 1),
            "validation": range(cut.train, cut.validation - BLOCK + 1, BLOCK),
        }
        for split, items in splits.items():
            for start in starts[split]:
                block = history.targets[start : start + BLOCK]
                if len(np.unique(block)) > BLOCK // 2:
                    name = f"{history.id or ''} step {start + 1}".strip()
                    items.append(Item(name, hash(block.tobytes())))
    return check_duplicates(splits)[0]
