"""Cuts each series by time into training, validation and test parts."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from ...data.errors import InputError
from ...data.record import Record
from .history import History

VALIDATION_SHARE = 0.15
FINGERPRINT_STEPS = 16


@dataclass(frozen=True)
class Cut:
    """The step at which each part of one series ends."""

    train: int
    validation: int
    test: int


class Seen(Record):
    """Lets `evaluate` recognise the training file, and keep to the steps that training left."""

    fingerprint: str  # of the start of the first series
    steps: int  # of that series, in training and validation
    split: str | None = None


def fingerprint(history: History) -> str:
    start = np.nan_to_num(history.targets[:FINGERPRINT_STEPS])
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


def cut(history: History, split: str) -> Cut:
    parts = parse_split(split)
    scale = history.rows if sum(parts) < 1 + 1e-9 else 1
    ends = [max(1, round(end * scale)) for end in np.cumsum(parts)]
    if ends[-1] > history.rows:
        name = "the series" if history.id is None else f"series {history.id!r}"
        raise InputError(
            f"The split {split} needs {ends[-1]:,} rows, and {name} has {history.rows:,}. "
            "Use fewer rows, or fractions such as 0.7,0.1,0.2."
        )
    return Cut(*map(history.step_after, ends))


def training_cut(history: History, split: str | None, horizon: int) -> Cut:
    """Where the split names no validation part, the end of the training part becomes one."""
    given = cut(history, split) if split else Cut(len(history), len(history), len(history))
    if given.validation > given.train:
        return given
    held = min(max(horizon, round(VALIDATION_SHARE * given.train)), given.train // 3)
    return Cut(given.train - held, given.validation, given.test)
