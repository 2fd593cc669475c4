"""The batches and the loss that train a text classifier."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from seqserve.data.arrays import Array

from ...models.network import Network
from ...models.text_classifier import TextClassifier
from ..batching import TEXT_POOL, Batch, TrainingSet, in_groups, to_device
from ..classes import ClassLoss, accuracy, fit_temperature
from ..loop import Objective

LABEL_SMOOTHING = 0.05


class TextObjective(Objective):
    def __init__(
        self, items: TrainingSet, training: Array, validation: Array, batch_size: int
    ) -> None:
        self.items, self.batch_size = items, batch_size
        self.training, self.validation = training, validation
        self.steps_per_epoch = math.ceil(len(training) / batch_size)
        self.error = ClassLoss(items.targets, items.targets.max() + 1, LABEL_SMOOTHING)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        groups = in_groups(rng.permutation(self.training), self.batch_size)
        return self.items.epoch(groups, TEXT_POOL, rng, augment=None)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        return self.error(network(batch)["logits"], batch["targets"])

    @torch.no_grad()
    def features(self, network: TextClassifier, indices: Array) -> tuple[Tensor, Tensor]:
        """What the head reads for these items, and their targets."""
        groups = in_groups(self.items.by_length(indices), self.batch_size)
        batches = [to_device(self.items.batch(group), network) for group in groups]
        found = torch.cat([network.eval().features(batch) for batch in batches])
        return found, torch.cat([batch["targets"] for batch in batches])

    def validate(self, network: Network) -> dict[str, float] | None:
        if not len(self.validation):
            return None
        logits, targets, _ = self.calibrated(network)
        loss = nn.functional.cross_entropy(logits, targets).item()
        return {"loss": loss, "accuracy": accuracy(logits, targets)}

    @torch.no_grad()
    def calibrated(self, network: Network) -> tuple[Tensor, Tensor, float]:
        """Validation logits at their best temperature, so overconfidence alone stops nothing."""
        assert isinstance(network, TextClassifier)
        features, targets = self.features(network, self.validation)
        logits, targets = network.head(features).cpu(), targets.cpu()
        temperature = fit_temperature(logits.numpy(), targets.numpy())
        return logits / temperature, targets, temperature


def fit_head(head: nn.Linear, features: Tensor, targets: Tensor) -> None:
    """Logistic regression. A random head's first gradients would undo the pretraining."""
    centre = features.mean(0)
    spread = (features - centre).norm(dim=1).mean().clamp(min=1e-6)
    inputs = (features - centre) / spread
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        penalty = 0.05 * head.weight.square().sum() / len(inputs)
        total = nn.functional.cross_entropy(head(inputs), targets) + penalty
        torch.autograd.backward(total)
        return total

    optimizer.step(loss)
    with torch.no_grad():
        head.weight.div_(spread)
        head.bias.sub_(head.weight @ centre)
