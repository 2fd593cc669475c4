"""The batches and the loss that fine-tune Chronos."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from seqserve.core.arrays import Array
from seqserve.core.errors import InputError
from seqserve.evaluate.backtest import Backtest
from seqserve.forecaster.chronos import ChronosTask

from ...graph.framing.chronos import ChronosFraming
from ...graph.operator import Operator
from ...models.network import Network
from ..batching import Batch, as_batch, in_groups, to_device
from ..loop import Objective

EPOCH_BATCHES = 50  # a larger file is sampled
VALIDATION_ROWS = 256
LARGEST_TARGET = 20.0  # in the history's standard deviations; after a flat one, any jump is huge


class ChronosObjective(Objective):
    """A batch has about `batch_size` rows, one for each channel of its windows."""

    def __init__(
        self, task: ChronosTask, training: Backtest, validation: Backtest, batch_size: int
    ) -> None:
        if not len(training.windows):
            raise InputError(
                "The training part has too few values to learn from. Give a longer series, or "
                "use the pretrained model as it is."
            )
        self.task, self.training, self.batch_size = task, training, batch_size
        self.framing = ChronosFraming(task.contract)
        channels = task.channels(training.windows)
        self.batch_windows = max(1, batch_size // channels)
        batches = math.ceil(len(training.windows) / self.batch_windows)
        self.steps_per_epoch = min(EPOCH_BATCHES, batches)
        rng, count = np.random.default_rng(0), len(validation.windows)
        chosen = rng.choice(count, min(count, max(8, VALIDATION_ROWS // channels)), False)
        groups = in_groups(chosen, self.batch_windows)
        self.validation = [self.batch(validation, group, rng) for group in groups]

    def batch(self, part: Backtest, chosen: Array, rng: np.random.Generator) -> Batch:
        """The inputs are those that the service would give the graph."""
        windows = part.windows.take(chosen)
        raw, actual = next(self.task.runs(windows, part.horizon)).inputs, part.actual(windows)
        covariates = self.task.channels(windows) - actual.shape[2]
        actual = np.pad(actual, ((0, 0), (0, 0), (0, covariates)), constant_values=np.nan)
        actual = actual.swapaxes(1, 2).reshape(-1, part.horizon)
        if self.task.bolt and len(actual) > self.batch_size:  # its channels stand alone
            rows = rng.choice(len(actual), self.batch_size, False)
            raw, actual = {name: each[rows] for name, each in raw.items()}, actual[rows]
        arrays, scaling = self.framing.frame(Operator.run, raw)
        centre, scale = np.hsplit(scaling.reshape(-1, 2), 2)
        target = ((actual - centre) / scale).clip(-LARGEST_TARGET, LARGEST_TARGET)
        target = np.arcsinh(target) if self.task.contract.arcsinh else target
        arrays["target"] = np.nan_to_num(target).astype(np.float32)
        arrays["counted"] = ~np.isnan(target)
        return as_batch(arrays)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        for _ in range(self.steps_per_epoch):
            chosen = rng.integers(len(self.training.windows), size=self.batch_windows)
            yield self.batch(self.training, chosen, rng)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        """The pinball loss, as in pretraining."""
        target, counted = batch["target"][:, None], batch["counted"][:, None]
        levels = target.new_tensor(self.task.contract.quantiles)[:, None]
        patches = network(batch)["quantiles"].float()  # [rows, tokens, levels * steps]
        quantiles = patches.reshape(*patches.shape[:2], len(levels), -1).transpose(1, 2).flatten(2)
        errors = target - quantiles[..., : target.shape[2]]
        losses: Tensor = torch.maximum(levels * errors, (levels - 1) * errors) * counted
        return losses.mean(1).sum() / counted.sum().clamp(min=1)

    @torch.no_grad()
    def validate(self, network: Network) -> dict[str, float] | None:
        if not self.validation:
            return None
        losses = [self.loss(network, to_device(each, network)).item() for each in self.validation]
        weights = [len(each["target"]) for each in self.validation]
        return {"loss": float(np.average(losses, weights=weights))}
