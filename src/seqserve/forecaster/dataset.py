"""Prepares a whole data set for training or a backtest: its values, its season and its splits."""

import hashlib
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ..core.arrays import Array, Floats
from ..core.errors import InputError
from ..core.panel import Panel, offsets_of, ranges
from ..core.windows import Windows
from ..runtime.kernels import load_library
from .history import check_values, examine_histories, find_seasons, mask_missing_codes

VALIDATION_SHARE = 0.15
FINGERPRINT_STEPS = 16
SAMPLED_CHANNELS, SEARCHED_STEPS = 200, 1024  # in which a season is looked for
LEAST_VOTES = 0.15  # of the series must show a season
CLEARLY_LESS = 0.4  # of the variance over the calendar's season, for another to overrule it
NO_KERNELS = (
    "The compiled kernels did not load, so no season was looked for in the values. MASE and the "
    "baselines take the calendar's, or 1. Set --season to compare with scores from elsewhere."
)


@dataclass(frozen=True)
class Cuts:
    """[series]: the row of the panel at which each part ends."""

    train: Array
    validation: Array
    test: Array


def fingerprint(panel: Panel) -> str:
    """Hashes the start of the first series, by which `evaluate` knows a training file."""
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


def cut_for_training(panel: Panel, split: str | None, horizon: int) -> Cuts:
    """Cuts by the split. If it names no validation part, the training part's end becomes one."""
    given = cut(panel, split) if split else Cuts(panel.stops, panel.stops, panel.stops)
    known = np.flatnonzero(~np.isnan(panel.values).all(1))
    firsts = np.append(known, len(panel.values))[known.searchsorted(panel.starts)]
    steps = (given.train - firsts).clip(0)
    held = np.minimum((VALIDATION_SHARE * steps).round().astype(np.int64).clip(horizon), steps // 3)
    train = np.where(given.validation > given.train, given.train, given.train - held)
    return Cuts(train, given.validation, given.test)


def find_usual_season(
    panel: Panel, stops: Array, find: Callable[[Floats, Array], Array] | None = None
) -> int:
    """Finds a data set's season, for training and for MASE, from each series' rows up to `stops`.

    The calendar's own wins, unless the values clearly show another that is no multiple of it.
    Training gives a `find` that does the work of `find_seasons` with or without the kernels.
    """
    if not (find or load_library()):
        warnings.warn(NO_KERNELS, stacklevel=2)
    filled = np.flatnonzero(stops > panel.starts)
    sample = filled[:: len(filled) * panel.values.shape[1] // SAMPLED_CHANNELS + 1]
    windows = Windows.from_origins(panel, sample, stops[sample], SEARCHED_STEPS)
    rows, calendar = ranges(windows.starts, windows.origins), panel.season
    seasons = (find or find_seasons)(panel.values[rows], offsets_of(windows.lengths))
    votes = np.bincount(seasons, seasons > 1, 2)
    if votes.max() <= LEAST_VOTES * len(sample):
        return calendar or 1
    found = int(votes.argmax())
    if not calendar or (calendar > 1 and found % calendar == 0):
        return calendar or found
    values = np.ma.masked_invalid(windows.take_newest_targets())
    rival = calendar if 3 * calendar <= 2 * values.shape[1] else 1
    own, usual = ((values[:, lag:] - values[:, :-lag]).var(1) for lag in (found, rival))
    clear = (own < CLEARLY_LESS * usual).compressed()
    return found if 2 * clear.sum() > len(clear) else calendar


def check_magnitudes(panel: Panel) -> None:
    """Refuses a value that is too large in any row. Training takes targets with no value."""
    check_values(Windows.from_whole(panel), allow_empty=True).roster.raise_first()


def blank_missing_codes(panel: Panel) -> Panel:
    return mask_missing_codes(Windows.from_newest(panel, panel.stops, len(panel.values))).panel


def blank_launch_zeros(panel: Panel, stops: Array) -> Panel:
    """Makes the zeros before each launch missing. Only the rows before `stops` decide."""
    readable = examine_histories(Windows.from_newest(panel, stops, len(panel.values))).readable
    if readable is None:
        return panel
    early = np.arange(len(panel.values))[:, None] < readable[:, 0].repeat(panel.lengths, 0)
    return replace(panel, values=np.where(early, np.nan, panel.values))
