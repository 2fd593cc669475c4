"""Gives a text model its novelty detector, which reads the embedding."""

import numpy as np

from seqserve.data.arrays import Array

from ...models.text_classifier import TextClassifier
from ..batching import TrainingSet
from ..classes import stratified_split
from ..novelty import fit_novelty
from .objective import embeddings

MOST_ITEMS = 6000  # of the training items
MARGIN = 1.5  # see `fit_novelty`


def add_detector(
    network: TextClassifier, items: TrainingSet, strata: Array, training: Array, validation: Array
) -> tuple[float, ...]:
    """Returns the contract's `novelty`. Only texts that training has not seen can calibrate it."""
    if not len(validation):
        network.set_detector(None)
        return ()
    surplus = max(0, 1 - MOST_ITEMS / len(training))
    some = training[stratified_split(strata[training], surplus, seed=0)[0]]
    indices, held = np.concatenate([some, validation]), len(some) + np.arange(len(validation))
    features = embeddings(network, items, indices).cpu()
    detector, quantiles = fit_novelty(features, strata[indices], [held], MARGIN)
    network.set_detector(detector)
    return quantiles
