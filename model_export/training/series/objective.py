"""The batches and the loss that train a series classifier's stem, encoder and head."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from seqserve.data.arrays import Array

from ...models.network import Network
from ...models.series_classifier import SeriesClassifier
from ..classes import class_weights
from ..loop import Batch, Objective, to_device
from .augmentation import Augmentation
from .config import SeriesTraining
from .data import Scaled

# Batches are cut from runs of this many, sorted by length. Longer runs would save more padding,
# but where length tells the classes apart, batch norm would see one class at a time.
SORTED_BATCHES = 3
SCORED_STEPS = 16_384


@torch.no_grad()
def encoder_logits(network: SeriesClassifier, data: Scaled, places: Array) -> Tensor:
    """[places, classes], on the CPU."""
    logits = torch.empty(len(places), network.config.classes)
    for group in data.by_length(places, SCORED_STEPS):
        logits[group] = network.encoder_logits(to_device(data.batch(places[group]), network)).cpu()
    return logits


class SeriesObjective(Objective):
    def __init__(
        self, data: Scaled, training: Array, validation: Array, config: SeriesTraining
    ) -> None:
        self.data, self.training, self.validation, self.config = data, training, validation, config
        self.steps_per_epoch = math.ceil(len(training) / config.batch_size)
        self.restore_best = not config.refit
        self.augment = Augmentation(config, *data.differences(training))
        weights = class_weights(data.targets[training], data.targets.max() + 1, config.balance)
        self.weights = torch.tensor(weights, dtype=torch.float32)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        groups = np.array_split(rng.permutation(self.training), self.steps_per_epoch)
        for start in range(0, len(groups), SORTED_BATCHES):
            run = groups[start : start + SORTED_BATCHES]
            places = np.concatenate(run)
            ordered = places[np.argsort(self.data.lengths[places], kind="stable")]
            groups[start : start + len(run)] = np.array_split(ordered, len(run))
        for place in rng.permutation(len(groups)):
            yield self.augment(self.data.batch(groups[place]), rng)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        assert isinstance(network, SeriesClassifier)
        return self.error(network.encoder_logits(batch), batch["targets"])

    def error(self, logits: Tensor, targets: Tensor) -> Tensor:
        smoothing = self.config.label_smoothing
        losses = cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        return (losses * self.weights.to(targets.device)[targets]).mean()

    def validate(self, network: Network) -> dict[str, float] | None:
        assert isinstance(network, SeriesClassifier)
        if not len(self.validation):
            return None
        logits = encoder_logits(network, self.data, self.validation)
        targets = torch.from_numpy(self.data.targets[self.validation])
        accuracy = (logits.argmax(1) == targets).float().mean().item()
        return {"loss": self.error(logits, targets).item(), "accuracy": accuracy}
