"""The one training loop: AdamW, warm-up and decay, clipping, and early stopping."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from rich.progress import Progress
from torch import Tensor

from seqserve.console import progress
from seqserve.errors import InputError
from seqserve.record import Record

from ..models.network import Network

Batch = dict[str, Tensor]


class TrainingConfig(Record):
    epochs: PositiveInt = 20
    batch_size: PositiveInt = 32
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.01
    warmup: float = Field(0.1, ge=0, lt=1)  # share of all steps
    clip: PositiveFloat = 1.0
    patience: PositiveInt | None = None  # epochs without a better validation loss before stopping
    seed: int = Field(0, ge=0, lt=2**63)


class Objective(ABC):
    """The data and the loss of one training run."""

    steps_per_epoch: int

    @abstractmethod
    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """One epoch. All its randomness comes from `rng`."""

    @abstractmethod
    def loss(self, network: Network, batch: Batch) -> Tensor: ...

    @abstractmethod
    def validate(self, network: Network) -> dict[str, float] | None:
        """Scores on held-out data, with the `loss` that early stopping follows."""


@dataclass
class History:
    epochs: list[dict[str, float]] = field(default_factory=list)  # `train_loss`, and the scores
    best_epoch: int = 0  # counted from 1; its weights are the ones kept

    def describe(self, config: TrainingConfig) -> dict[str, Any]:
        """For the manifest's `training`."""
        settings = config.model_dump(mode="json")
        return {"config": settings, "history": self.epochs, "best_epoch": self.best_epoch}


def rate_factor(step: int, steps: int, config: TrainingConfig) -> float:
    warmup = math.ceil(config.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / max(1, steps - warmup))) / 2


def fit(network: Network, objective: Objective, config: TrainingConfig) -> History:
    """Trains in place, and leaves the network in eval mode with its best weights."""
    torch.manual_seed(config.seed)
    trainable = [each for each in network.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(
        [
            {"params": [each for each in trainable if each.ndim > 1]},
            {"params": [each for each in trainable if each.ndim <= 1], "weight_decay": 0.0},
        ],
        lr=config.learning_rate,
        weight_decay=config.weight_decay,
        fused=True,
    )
    steps = config.epochs * objective.steps_per_epoch
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: rate_factor(step, steps, config)
    )
    history, best_loss, best_weights = History(), math.inf, None
    with Progress(console=progress) as bar:
        task = bar.add_task("training", total=steps)
        for epoch in range(1, config.epochs + 1):
            network.train()
            losses = []
            batches = objective.batches(np.random.default_rng([config.seed, epoch]))
            for batch in islice(batches, objective.steps_per_epoch):
                loss = objective.loss(network, batch)
                if not loss.isfinite():
                    raise InputError("The loss is not finite. Lower `learning_rate`.")
                optimizer.zero_grad()
                torch.autograd.backward(loss)
                torch.nn.utils.clip_grad_norm_(trainable, config.clip)
                optimizer.step()
                schedule.step()
                losses.append(loss.item())
                bar.advance(task)
            network.eval()
            with torch.no_grad():
                scores = objective.validate(network)
            history.epochs.append({"train_loss": float(np.mean(losses)), **(scores or {})})
            bar.update(task, description=f"epoch {epoch}, loss {np.mean(losses):.4f}")
            if scores is None:
                history.best_epoch = epoch
            elif scores["loss"] < best_loss:
                history.best_epoch, best_loss = epoch, scores["loss"]
                best_weights = deepcopy(network.state_dict())
            elif config.patience and epoch - history.best_epoch >= config.patience:
                break
    if best_weights is not None:
        network.load_state_dict(best_weights)
    return history
