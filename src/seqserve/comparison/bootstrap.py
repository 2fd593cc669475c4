"""The paired bootstrap: every model is scored on the same draws of clusters."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from ..core.arrays import Floats
from ..routes.assessment import Comparable

DRAWS = 1000
LEVEL = 0.95
FEWEST_CLUSTERS = 5  # below this, the same model wins in all of them too often by chance


def resampled(assessments: Sequence[Comparable], names: Sequence[str]) -> Floats:
    """[models, scores, draws]. The seed is fixed, so a comparison always ends the same way."""
    rng, clusters = np.random.default_rng(0), assessments[0].clusters
    found = np.empty((len(assessments), len(names), DRAWS))
    for draw in range(DRAWS):
        drawn = rng.integers(clusters, size=clusters)
        weights = np.bincount(drawn, minlength=clusters).astype(np.float64)
        for model, assessment in enumerate(assessments):
            scores = assessment.weighted(weights)
            found[model, :, draw] = [scores[name] for name in names]
    return found


def interval(difference: float, draws: Floats, clusters: int) -> list[float] | None:
    """The draws' percentiles, widened for few clusters as Student's t widens the normal."""
    draws = draws[np.isfinite(draws)]
    if clusters < FEWEST_CLUSTERS or not len(draws):
        return None
    tail, freedom = (1 - LEVEL) / 2, clusters - 1
    z = NormalDist().inv_cdf(1 - tail)
    t_over_z = 1 + (z**2 + 1) / (4 * freedom) + (5 * z**4 + 16 * z**2 + 3) / (96 * freedom**2)
    widening = t_over_z * (clusters / freedom) ** 0.5
    ends = np.quantile(draws, [tail, 1 - tail])
    return list((difference + widening * (ends - difference)).tolist())
