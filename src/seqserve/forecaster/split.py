"""Cuts each series by time into training, validation and test parts."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from ..core.arrays import Array
from ..core.errors import InputError
from ..core.panel import Panel
from ..core.record import Record

VALIDATION_SHARE = 0.15
FINGERPRINT_STEPS = 16


@dataclass(frozen=True)
class Cuts:
    """[series]: the row of the panel at which each part ends."""

    train: Array
    validation: Array
    test: Array


class TrainedRows(Record):
    """Lets `evaluate` recognise the training file, and keep to the steps that training left."""

    fingerprint: str  # of the start of the first series
    steps: int  # of that series, in training and validation
    split: str | None = None


def fingerprint(panel: Panel) -> str:
    start = np.nan_to_num(panel.values[: min(FINGERPRINT_STEPS, panel.stops[0])])
    return hashlib.sha256(" ".join(f"{each:.6g}" for each in start.flat).encode()).hexdigest()[:16]


def parse_split(text: str) -> tuple[float, float, float]:
    try:
        train, validation, test = map(float, text.split(","))
    except ValueError:
        train = validation = test = math.nan
    parts = (train, validation, test)
    in_rows = all(part.is_integer() for part in parts)
    if not (train > 0 and validation >= 0 and test >= 0 and (in_rows or sum(parts) < 1 + 1e-9)):
        raise InputError(
            f"The split {text[:40]!r} does not fit. Give TRAIN,VALIDATION,TEST in rows, as in "
            "8640,2880,2880, or in fractions that sum to 1 or less, as in 0.7,0.1,0.2."
        )
    return parts


def cut(panel: Panel, split: str) -> Cuts:
    """Cuts by the split, which counts the table's rows and not the steps that fill its holes."""
    parts = parse_split(split)
    given = np.arange(len(panel.values)) if panel.given is None else np.flatnonzero(panel.given)
    firsts = given.searchsorted(panel.offsets)
    counts = np.diff(firsts)
    scale = counts if sum(parts) < 1 + 1e-9 else np.ones_like(counts)
    ends = np.outer(np.cumsum(parts), scale).round().clip(1, 1e15).astype(np.int64)  # [3, series]
    panel.refuse(
        ends[-1] > counts,
        lambda each: (
            f"the split {split} needs {ends[-1, each]:,} rows, and it has {counts[each]:,}. "
            "Use fewer rows, or fractions such as 0.7,0.1,0.2."
        ),
    )
    panel.roster.raise_first()
    following = given.take(firsts[:-1] + ends, mode="clip")
    return Cuts(*np.where(ends < counts, following, panel.stops))


def training_cuts(panel: Panel, split: str | None, horizon: int) -> Cuts:
    """Cuts by the split. If it names no validation part, the training part's end becomes one."""
    given = cut(panel, split) if split else Cuts(panel.stops, panel.stops, panel.stops)
    known = np.flatnonzero(~np.isnan(panel.values).all(1))
    firsts = np.append(known, len(panel.values))[known.searchsorted(panel.starts)]
    steps = (given.train - firsts).clip(0)
    held = np.minimum((VALIDATION_SHARE * steps).round().astype(np.int64).clip(horizon), steps // 3)
    train = np.where(given.validation > given.train, given.train, given.train - held)
    return Cuts(train, given.validation, given.test)
