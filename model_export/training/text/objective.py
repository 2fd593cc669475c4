"""The batches and the loss that train a text model."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from seqserve.core.arrays import Array
from seqserve.encoder.classify.text.task import TextTask

from ...models.network import Network
from ...models.text_classifier import TextClassifier
from ..batching import TEXT_POOL, Batch, EncodedSet, TrainingSet, in_groups, to_device
from ..loop import Objective
from ..novelty import fit_novelty
from ..targets import Targets, stratified_split

LABEL_SMOOTHING = 0.05
SCORED_ITEMS = 64  # in one batch, outside training


@torch.no_grad()
def embeddings(network: TextClassifier, items: TrainingSet, indices: Array) -> Tensor:
    """[indices, width]: what the head reads."""
    found = network.words.new_empty(len(indices), network.width)
    for group in in_groups(np.argsort(items.lengths[indices], kind="stable"), SCORED_ITEMS):
        found[group] = network.eval().features(to_device(items.batch(indices[group]), network))
    return found


def encode_texts(task: TextTask, items: Sequence[object], targets: Array) -> EncodedSet:
    inputs = task.parse(items)
    rows = task.item_rows(inputs)
    inputs.roster.raise_first()
    return EncodedSet(list(rows.values()), targets)


def embed_texts(network: TextClassifier, task: TextTask, items: Sequence[object]) -> Tensor:
    indices = np.arange(len(items))
    return embeddings(network, encode_texts(task, items, indices), indices)


class TextObjective(Objective):
    def __init__(
        self,
        items: TrainingSet,
        targets: Targets,
        training: Array,
        validation: Array,
        batch_size: int,
    ) -> None:
        self.items, self.targets, self.batch_size = items, targets, batch_size
        self.training, self.validation = training, validation
        self.steps_per_epoch = math.ceil(len(training) / batch_size)
        self.error = targets.loss(training, LABEL_SMOOTHING)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        groups = in_groups(rng.permutation(self.training), self.batch_size)
        return self.items.epoch(groups, TEXT_POOL, rng, augment=None)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        return self.error(network(batch)["logits"], batch["targets"])

    def validate(self, network: Network) -> dict[str, float] | None:
        """At the logits' best scale, so that overconfidence alone stops nothing."""
        assert isinstance(network, TextClassifier)
        if not len(held := self.validation):
            return None
        logits = self.validation_logits(network)
        logits *= self.targets.best_scale(logits, held)
        loss = self.targets.loss(held, smoothing=0, balance=0)
        error = loss(torch.from_numpy(logits), torch.from_numpy(self.items.targets[held]))
        return {"loss": error.item(), **self.targets.epoch_scores(logits, held)}

    @torch.no_grad()
    def validation_logits(self, network: TextClassifier) -> Array:
        logits: Tensor = network.head(embeddings(network, self.items, self.validation))
        return logits.cpu().numpy()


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
