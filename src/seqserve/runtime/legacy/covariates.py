"""The features of covariates and of the calendar that a format 1 forecaster reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.arrays import Array, Floats
from ...core.seasons import standardize
from .guides import LIMIT, TINY, changes, cycles

CYCLE_DAYS = {"hour": 1 / 24, "day": 1, "week": 7, "month": 30.436875, "year": 365.2425}
RIDGE = 0.05


def encode(described: Sequence[dict[str, Any]], columns: Floats) -> Array:
    """[rows, steps, covariates] -> float32 [rows, widths, steps]: z-scores, or one-hot rows."""
    encoded = []
    for covariate, column in zip(described, columns.transpose(2, 0, 1)[:, :, None], strict=True):
        if covariate["categories"] is None:
            encoded.append(((column - covariate["mean"]) / covariate["std"]).clip(-1e6, 1e6))
        else:
            codes = np.arange(len(covariate["categories"]))[:, None]
            encoded.append(np.where(np.isnan(column), np.nan, column == codes))
    return np.concatenate(encoded, axis=1, dtype=np.float32)


def calendar(days: Floats, chosen: Sequence[str]) -> Array:
    """float32 [rows, steps, 2 * cycles]: the sine and cosine of the place in each cycle."""
    turns = days[..., None] / np.array([CYCLE_DAYS[name] for name in chosen]) % 1
    angles = (2 * np.pi * turns).astype(np.float32)
    return np.asarray(np.nan_to_num(np.concatenate([np.sin(angles), np.cos(angles)], axis=2)))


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
