"""The batches and the loss that fine-tune Chronos-Bolt."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from seqserve.data.arrays import Array
from seqserve.routes.forecast.chronos.contract import ChronosContract

from ...graph.framing.chronos import ChronosFraming
from ...graph.operator import Operator
from ...models.network import Network
from ..batching import Batch, as_batch, in_groups, to_device
from ..forecast.windows import Part, TrainingWindows
from ..loop import Objective

EPOCH_BATCHES = 50  # a larger file is sampled
VALIDATION_WINDOWS = 256
LARGEST_TARGET = 20.0  # in the history's standard deviations; after a flat one, any jump is huge


class BoltObjective(Objective):
    def __init__(self, contract: ChronosContract, windows: TrainingWindows, batch_size: int) -> None:
        self.contract, self.windows, self.batch_size = contract, windows, batch_size
        self.framing = ChronosFraming(contract)
        self.steps_per_epoch = min(
            EPOCH_BATCHES, math.ceil(self.count(windows.training) / batch_size)
        )
        count = self.count(windows.validation)
        chosen = np.random.default_rng(0).choice(count, min(count, VALIDATION_WINDOWS), False)
        groups = in_groups(chosen, batch_size)
        self.validation = [self.batch(windows.validation, group) for group in groups]

    def count(self, part: Part) -> int:
        return len(part.origins) * self.windows.channels

    def batch(self, part: Part, chosen: Array) -> Batch:
        origins, channels = np.divmod(chosen, self.windows.channels)
        rows = self.windows.rows(part, part.origins[origins])
        values = self.windows.values[rows, channels[:, None]]
        history, actual = np.hsplit(values, [self.windows.context])
        history = history[:, np.isnan(history).all(0).argmin() :]  # short series cost less
        lengths = np.full(len(history), history.shape[1], np.int32)
        raw = {"values": history[..., None], "lengths": lengths}
        arrays, scaling = self.framing.frame(Operator.run, raw)
        target = (actual - scaling[..., 0]) / scaling[..., 1]
        target = np.arcsinh(target) if self.contract.arcsinh else target
        target = target.clip(-LARGEST_TARGET, LARGEST_TARGET)
        arrays["target"] = np.nan_to_num(target).astype(np.float32)
        arrays["counted"] = ~np.isnan(target)
        return as_batch(arrays)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        part = self.windows.training
        for _ in range(self.steps_per_epoch):
            yield self.batch(part, rng.integers(self.count(part), size=self.batch_size))

    def loss(self, network: Network, batch: Batch) -> Tensor:
        """The pinball loss, as in pretraining."""
        target, counted = batch["target"][:, None], batch["counted"][:, None]
        levels = target.new_tensor(self.contract.quantiles)[:, None]
        quantiles = network(batch)["quantiles"].float().reshape(len(target), len(levels), -1)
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
