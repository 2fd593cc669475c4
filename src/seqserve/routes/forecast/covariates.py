"""Covariates, the calendar and the gaps between steps, as numbers for a trained forecaster."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, get_args

import numpy as np
from pydantic import PositiveFloat

from ...data.arrays import Array, Floats
from ...data.frequency import DAY, coordinates
from ...data.record import Record
from ...data.times import Times
from .framing import LIMIT, TINY, changes, cycles, standardize

Cycle = Literal["hour", "day", "week", "month", "year"]
CYCLE_DAYS = dict(zip(get_args(Cycle), (1 / 24, 1, 7, 30.436875, 365.2425), strict=True))
MAX_CATEGORIES = 64  # the commonest; the others count as missing
REGRESSIONS = 2
RIDGE = 0.05


class Covariate(Record):
    """A number, with its training statistics, or one of `categories`."""

    name: str
    mean: float = 0.0
    std: PositiveFloat = 1.0
    categories: tuple[str, ...] | None = None

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)

    def encode(self, column: Array) -> Array:
        """[width, steps]: z-scores with NaN in the holes, or a row of 0 and 1 for each category."""
        if self.categories is None:
            return np.asarray((column[None] - self.mean) / self.std)
        return np.asarray(np.array(self.categories, object)[:, None] == column)


def describe_covariate(name: str, column: Array) -> Covariate:
    if column.dtype == object:
        counts = Counter(cell for cell in column if cell is not None)
        return Covariate(name=name, categories=tuple(dict(counts.most_common(MAX_CATEGORIES))))
    seen = column[~np.isnan(column)]
    if not len(seen):
        return Covariate(name=name)
    return Covariate(name=name, mean=seen.mean(), std=seen.std() if np.ptp(seen) else 1.0)


def encode(covariates: Sequence[Covariate], columns: Mapping[str, Array], steps: int) -> Array:
    """float32 [widths, steps], with NaN past the end of a column."""
    encoded = np.full((sum(each.width for each in covariates), steps), np.nan, np.float32)
    start = 0
    for each in covariates:
        column = columns[each.name][:steps]
        encoded[start : start + each.width, : len(column)] = each.encode(column).clip(-1e6, 1e6)
        start += each.width
    return encoded


def calendar(wall: Array, chosen: Sequence[Cycle]) -> Array:
    """float32 [2 * cycles, steps]: the sine and cosine of the place in each cycle."""
    days = wall.astype(np.int64) / DAY
    turns = days / np.array([CYCLE_DAYS[name] for name in chosen])[:, None] % 1
    angles = (2 * np.pi * turns).astype(np.float32)
    return np.concatenate([np.sin(angles), np.cos(angles)])


def gaps(times: Times) -> Floats:
    """[steps]: the time since the step before, on a log scale. The first is missing."""
    moments = coordinates(times, "us" if times.dated else "number")
    return np.concatenate([[np.nan], np.log(np.diff(moments))])


def features(encoded: Array, context: int) -> Array:
    """[rows, widths, steps] -> [rows, 3 * widths, steps], whose first `context` steps are past.

    Each covariate comes in training z-scores, scaled by its own past, and as a flag on its holes.
    """
    _, _, centre, spread = standardize(encoded[..., :context])
    missing = np.isnan(encoded)
    own = (encoded - centre.astype(np.float32)) / np.where(spread > 1e-6, spread, 1).astype("f4")
    found = np.concatenate([encoded, own, missing], axis=1)
    found[np.isnan(found)] = 0
    return found.clip(-LIMIT / 2, LIMIT / 2, found)


def regressions(target: Array, known: Array, season: int) -> Array:
    """[rows, 2, horizon]: the target's coming surprises, regressed on those of the covariates.

    target: [rows, context] and known: [rows, widths, context + horizon], both with NaN. The fit
    is made on each window's own past, so it follows each series. A surprise is first the change
    over a season, then the distance from the mean profile.
    """
    context = target.shape[1]
    phase = np.arange(known.shape[2] - context) % season
    padded = np.full((len(target), 1, known.shape[2]), np.nan, np.float32)
    padded[:, 0, :context] = target
    both = np.concatenate([padded, known], axis=1)
    seen = (~np.isnan(both)).astype(np.float32)
    both[seen == 0] = 0
    past, counts = cycles(both[..., :context], season), cycles(seen[..., :context], season)

    change = changes(both, seen, season)[0]
    ahead = (both[..., context:] - past[:, :, -1, phase]) * counts[:, :, -1, phase]
    change[..., context:] = ahead * seen[..., context:]
    profile = past.sum(2) / (counts.sum(2) + TINY)
    distance = (both - profile[..., (np.arange(both.shape[2]) - context) % season]) * seen

    surprises = np.stack([change, distance], axis=1)  # [rows, 2, 1 + widths, steps]
    causes = surprises[:, :, 1:]
    used = causes[..., :context] * seen[:, None, :1, :context]
    gram = (used @ used.mT).astype(np.float64)
    diagonal = np.arange(causes.shape[2])
    gram[..., diagonal, diagonal] = gram[..., diagonal, diagonal] * (1 + RIDGE) + 1e-7
    slopes = np.linalg.solve(gram, used @ surprises[:, :, 0, :context, None])
    return np.asarray((slopes.mT @ causes[..., context:])[:, :, 0].clip(-LIMIT, LIMIT), np.float32)
