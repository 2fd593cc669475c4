"""Cuts each series by time into training, validation and test parts."""

import hashlib
import math
from dataclasses import dataclass, replace

import numpy as np

from ..core.arrays import LARGEST, Array, largest_sizes
from ..core.errors import InputError, quote_value
from ..core.panel import Panel
from ..core.windows import Windows
from ..runtime.format1 import SAMPLED_ROWS, found_season, lag_variances, newest_rows
from .calendar import calendar_season
from .history import describe_too_large, examine_histories, mask_missing_codes

VALIDATION_SHARE = 0.15
FINGERPRINT_STEPS = 16


@dataclass(frozen=True)
class Cuts:
    """[series]: the row of the panel at which each part ends."""

    train: Array
    validation: Array
    test: Array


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


CLEARLY_LESS = 0.4  # of the variance over the calendar's season, for another to overrule it


def find_usual_season(panel: Panel, stops: Array) -> int:
    """Finds a data set's season, for training and for MASE, from each series' rows up to `stops`.

    The calendar's own wins, unless the values clearly show another that is no multiple of it.
    """
    filled = np.flatnonzero(stops > panel.starts)
    sample = filled[:: len(filled) // SAMPLED_ROWS + 1]
    series = [panel.values[panel.starts[each] : stops[each]] for each in sample]
    found, calendar = found_season(series), calendar_season(panel)
    if not calendar:
        return found
    if found == 1 or (calendar > 1 and found % calendar == 0):
        return calendar
    variance, _ = lag_variances(newest_rows(series))
    rival = variance[calendar - 1] if calendar <= len(variance) else variance[0]
    return found if variance[found - 1] < CLEARLY_LESS * rival else calendar


def check_magnitudes(panel: Panel) -> None:
    """Refuses a value that is too large in any row. Training takes targets with no value."""
    columns = {panel.channel(place): each for place, each in enumerate(panel.values.T)}
    columns |= {
        f"channel {quote_value(n)}": each for n, each in (panel.past | panel.future).items()
    }
    for name, column in columns.items():
        if column.dtype != object:
            huge = largest_sizes(column, panel.starts, panel.stops) > LARGEST
            panel.refuse(huge, describe_too_large(name))
    panel.roster.raise_first()


def blank_missing_codes(panel: Panel) -> Panel:
    return mask_missing_codes(Windows.from_newest(panel, panel.stops, len(panel.values))).panel


def blank_launch_zeros(panel: Panel, stops: Array) -> Panel:
    """Makes the zeros before each launch missing. Only the rows before `stops` decide."""
    readable = examine_histories(Windows.from_newest(panel, stops, len(panel.values))).readable
    if readable is None:
        return panel
    early = np.arange(len(panel.values))[:, None] < readable[:, 0].repeat(panel.lengths, 0)
    return replace(panel, values=np.where(early, np.nan, panel.values))
