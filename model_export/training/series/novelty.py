"""Gives a series model its novelty detector, which reads a signature of the raw signal."""

import numpy as np

from seqserve.core.arrays import Array

from ...models.filter_bank import TAPS
from ...models.novelty import Signature
from ...models.series_classifier import SeriesClassifier
from ..classes import stratified_split
from ..novelty import fit_novelty, stratified_folds
from .bank import draw_groups, measure
from .config import usual_steps
from .data import ScaledSeries, SeriesData

DILATIONS = 4
MOST_ITEMS = 4000
FOLDS = 25
ENOUGH_HELD = 200  # validation items, to need no other folds
MARGIN = 2.75  # see `fit_novelty`


def add_detector(
    network: SeriesClassifier, data: SeriesData, scaled: ScaledSeries, validation: Array, seed: int
) -> tuple[float, ...]:
    """Returns the contract's `novelty`. Training does not touch it, so any item can calibrate."""
    strata = data.targets.strata
    indices = stratified_split(strata, max(0, 1 - MOST_ITEMS / len(strata)), seed)[0]
    widest = max(1, (usual_steps(data) - 1) / (TAPS - 1))
    dilations = np.geomspace(1, widest, DILATIONS).astype(int).tolist()
    signature = Signature(len(data.channels), dilations)
    draw_groups(signature.groups, network.differences, scaled, indices, seed + 1)
    features = measure(signature, signature.width, network.differences, scaled, indices)
    held = np.flatnonzero(np.isin(indices, validation))
    # Overlapping windows would vouch for each other, and the validation ones overlap no others.
    alone = len(held) >= (1 if data.window else ENOUGH_HELD)
    folds = [held] if alone else stratified_folds(strata[indices], FOLDS, seed)
    detector, quantiles = fit_novelty(features, strata[indices], folds, MARGIN)
    network.set_detector(signature, detector)
    return quantiles
