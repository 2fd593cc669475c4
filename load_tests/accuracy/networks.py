"""A small CNN and a small LSTM, trained on the batches that the series classifier gets."""

import math
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from seqserve.model_export.blocks import (
    fill_padding,
    mark_padding,
    pool,
    pool_segments,
)
from seqserve.model_export.models.series import Convolution, PatchStem
from seqserve.model_export.training.loop import Batch, compute_rate_factor
from seqserve.model_export.training.series.data import ScaledSeries
from seqserve.model_export.training.series.trainer import SeriesTrainer

WIDTH = 64
LSTM_TOKENS = 32


class Cnn(nn.Module):
    """Three convolutions with batch norm, pooled in between, then the mean and the maximum."""

    def __init__(self, channels: int, classes: int, steps: int) -> None:
        super().__init__()
        self.size = max(1, round(math.sqrt(steps / 32)))
        sizes = (channels, WIDTH // 2, 9), (WIDTH, WIDTH // 2, 5), (WIDTH, WIDTH, 3)
        self.layers = nn.ModuleList(Convolution(*each, dilation=1) for each in sizes)
        self.head = nn.Linear(2 * WIDTH, classes)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        for place, layer in enumerate(self.layers):
            if place:
                x, lengths = pool_segments(x, lengths, self.size)
            padding = mark_padding(x, lengths)
            x = layer(fill_padding(x, padding), padding)
        logits: Tensor = self.head(mean_and_max(x, lengths))
        return logits


class Lstm(nn.Module):
    """Two layers over patches of steps, then the mean and the maximum."""

    def __init__(self, channels: int, classes: int, steps: int) -> None:
        super().__init__()
        self.stem = PatchStem(channels, WIDTH, math.ceil(steps / LSTM_TOKENS))
        self.layers = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True)
        self.head = nn.Linear(2 * WIDTH, classes)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        x, lengths = self.stem(x, lengths)
        logits: Tensor = self.head(mean_and_max(self.layers(x)[0], lengths))
        return logits


NETWORKS = {"CNN": Cnn, "LSTM": Lstm}


def mean_and_max(x: Tensor, lengths: Tensor) -> Tensor:
    return torch.cat([pool(x, lengths, "mean"), pool(x, lengths, "max")], 1)


def network_accuracy(kind: str, run: SeriesTrainer, test: ScaledSeries) -> float:
    """Trains on every item, with the run's scaling, augmentation, loss, epochs and schedule."""
    data, config = run.data, run.config
    everything = np.arange(len(data.sequences))
    objective = run.make_objective(everything, everything[:0])
    network = NETWORKS[kind](
        len(data.channels), len(data.targets.names), int(np.median(data.lengths))
    )
    optimizer = torch.optim.AdamW(
        network.parameters(), config.learning_rate, weight_decay=config.weight_decay, fused=True
    )
    updates, rng = config.epochs * objective.steps_per_epoch, np.random.default_rng(config.seed)
    rates = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: compute_rate_factor(n, updates, config)
    )
    for _ in range(config.epochs):
        for batch in objective.batches(rng):
            optimizer.zero_grad()
            logits = network(batch["values"], batch["lengths"])
            torch.autograd.backward(objective.error(logits, batch["targets"]))
            nn.utils.clip_grad_norm_(network.parameters(), config.clip, foreach=True)
            optimizer.step()
            rates.step()
    network.eval()

    def answer(batch: Batch) -> Tensor:
        return cast(Tensor, network(batch["values"], batch["lengths"]))

    logits = test.apply(answer, np.arange(len(test.targets)), 16_384)
    return float(np.mean(logits.argmax(1).numpy() == test.targets))
