"""The batches and the loss that train a series classifier's stem, encoder and head."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from seqserve.core.arrays import Array

from ...models.network import Network
from ...models.series_classifier import SeriesClassifier
from ..batching import SERIES_POOL, Batch, to_device
from ..loop import Objective
from ..targets import Targets
from .augmentation import Augmentation
from .config import SeriesTraining
from .data import ScaledSeries

SCORED_STEPS = 16_384  # in one batch, outside training


@torch.no_grad()
def encoder_logits(network: SeriesClassifier, data: ScaledSeries, indices: Array) -> Tensor:
    """[indices, classes], on the CPU."""

    def logits(batch: Batch) -> Tensor:
        return network.encoder_logits(to_device(batch, network)).cpu()

    return data.apply(logits, indices, network.config.classes, SCORED_STEPS)


class SeriesObjective(Objective):
    def __init__(
        self,
        data: ScaledSeries,
        targets: Targets,
        training: Array,
        validation: Array,
        config: SeriesTraining,
    ) -> None:
        self.data, self.training, self.validation = data, training, validation
        self.steps_per_epoch = math.ceil(len(training) / config.batch_size)
        self.restore_best = not config.refit
        self.augment = Augmentation(config, *data.differences(training))
        self.targets = targets
        self.error = targets.loss(training, config.label_smoothing, config.balance)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        # Of even sizes, since batch norm cannot learn from a last batch of one item.
        groups = np.array_split(rng.permutation(self.training), self.steps_per_epoch)
        return self.data.epoch(groups, SERIES_POOL, rng, self.augment)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        assert isinstance(network, SeriesClassifier)
        return self.error(network.encoder_logits(batch), batch["targets"])

    def validate(self, network: Network) -> dict[str, float] | None:
        assert isinstance(network, SeriesClassifier)
        if not len(self.validation):
            return None
        logits = encoder_logits(network, self.data, self.validation)
        targets = torch.from_numpy(self.data.targets[self.validation])
        scores = self.targets.epoch_scores(logits.numpy(), self.validation)
        return {"loss": self.error(logits, targets).item(), **scores}
