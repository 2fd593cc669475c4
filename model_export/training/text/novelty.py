"""Gives a text model its novelty detector, which reads the embedding."""

from functools import partial

import numpy as np

from seqserve.core.arrays import Array

from ...models.text_classifier import TextClassifier
from ..batching import TrainingSet
from ..classes import stratified_split
from ..novelty import fit_novelty
from .objective import embeddings

MOST_ITEMS, ITEMS_A_GROUP = 2000, 20  # of the training items; whichever is more
MARGIN = 1.2  # see `fit_novelty`
SHRINKAGE = 5.0  # a strange text differs in the directions that known ones vary in too
FALSE_ALARMS = 0.03  # strange texts lie just beyond the known ones, so 1% would let most pass

fit_text_novelty = partial(
    fit_novelty, margin=MARGIN, shrinkage=SHRINKAGE, false_alarms=FALSE_ALARMS
)


def add_detector(
    network: TextClassifier, items: TrainingSet, strata: Array, training: Array, validation: Array
) -> tuple[float, ...]:
    """Returns the contract's `novelty`. Only texts that training has not seen can calibrate it."""
    if not len(validation):
        network.set_detector(None)
        return ()
    most = max(MOST_ITEMS, ITEMS_A_GROUP * len(np.unique(strata)))
    surplus = max(0, 1 - most / len(training))
    some = training[stratified_split(strata[training], surplus, seed=0)[0]]
    indices, held = np.concatenate([some, validation]), len(some) + np.arange(len(validation))
    features = embeddings(network, items, indices).cpu()
    detector, quantiles = fit_text_novelty(features, strata[indices], [held])
    network.set_detector(detector)
    return quantiles
