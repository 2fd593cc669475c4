"""The one training loop: AdamW, warm-up and decay, clipping, early stopping, and resuming."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor

from seqserve.data.console import progress
from seqserve.data.errors import InputError
from seqserve.runtime.session import available_cpus

from ..models.network import Network
from .config import TrainingConfig, rate_factor
from .resume import Checkpoint, Groups, clear_checkpoints, deferred_interrupt, fingerprint

__all__ = ["Batch", "History", "Objective", "TrainingConfig", "fit", "to_device"]

Batch = dict[str, Tensor]

SAVE_SECONDS = 30.0  # the most that a crash loses


class Objective(ABC):
    """The data and the loss of one training run."""

    steps_per_epoch: int  # batches
    restore_best = True  # False keeps the last weights, where validation is too small to choose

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


def to_device(batch: Batch, network: Network) -> Batch:
    device = next(network.parameters()).device
    return {name: tensor.to(device) for name, tensor in batch.items()}


def check_device(config: TrainingConfig) -> None:
    if config.device == "cuda" and not torch.cuda.is_available():
        cause = "it finds no GPU" if torch.version.cuda else "it was built without CUDA"
        raise InputError(
            f"torch {torch.__version__} cannot train on CUDA: {cause}. "
            "Install a CUDA build of torch on a machine with a GPU, or use --device cpu."
        )


class Run:
    """Everything that changes during training, and so everything that a checkpoint holds."""

    def __init__(self, network: Network, objective: Objective, config: TrainingConfig) -> None:
        self.network, self.objective, self.config = network, objective, config
        self.trainable = [each for each in network.parameters() if each.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [each for each in self.trainable if each.ndim > 1]},
            {"params": [each for each in self.trainable if each.ndim <= 1], "weight_decay": 0},
        ]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=True)
        self.per_epoch = math.ceil(objective.steps_per_epoch / config.accumulation)
        self.updates = config.epochs * self.per_epoch
        self.history = History()
        self.done = 0  # updates
        self.losses: list[float] = []  # of this epoch
        self.best: dict[str, Tensor] = {}
        self.mean: dict[str, Tensor] = {}

    def batches(self, epoch: int) -> Iterator[Batch]:
        rng = np.random.default_rng([self.config.seed, epoch])
        return islice(self.objective.batches(rng), self.objective.steps_per_epoch)

    def remaining_updates(self) -> Iterator[list[Batch]]:
        """The batches of each update that is left in this epoch."""
        finished, size = len(self.history.epochs), self.config.accumulation
        skipped = (self.done - finished * self.per_epoch) * size
        batches = islice(self.batches(finished + 1), skipped, None)
        while group := list(islice(batches, size)):
            yield group

    def update(self, batches: list[Batch]) -> None:
        config = self.config
        self.optimizer.zero_grad()
        for batch in batches:
            with torch.autocast(config.device, torch.bfloat16, enabled=config.mixed_precision):
                loss = self.objective.loss(self.network, to_device(batch, self.network))
            torch.autograd.backward(loss / len(batches))
            self.losses.append(loss.item())
        norm = torch.nn.utils.clip_grad_norm_(self.trainable, config.clip, foreach=True)
        if not math.isfinite(self.losses[-1] + norm.item()):
            raise InputError(
                f"The loss or its gradient is not finite at update {self.done + 1}. "
                "Lower `learning_rate` under [training]."
            )
        for group in self.optimizer.param_groups:
            group["lr"] = config.learning_rate * rate_factor(self.done, self.updates, config)
        self.optimizer.step()
        self.done += 1
        if (count := self.done - round(self.updates * (1 - config.average))) > 0:
            self.add_to_mean(count)

    def add_to_mean(self, count: int) -> None:
        weights = self.network.state_dict()
        self.mean = self.mean or deepcopy(weights)
        for name, tensor in weights.items():
            if tensor.is_floating_point():
                self.mean[name].lerp_(tensor, 1 / count)

    def end_epoch(self) -> None:
        history = self.history
        epoch = len(history.epochs) + 1
        self.done = epoch * self.per_epoch
        if epoch == self.config.epochs and self.mean:
            self.network.load_state_dict(self.mean)
        with torch.no_grad():
            scores = self.objective.validate(self.network.eval())
        history.epochs.append({"train_loss": float(np.mean(self.losses)), **(scores or {})})
        self.losses = []
        if scores is None or not self.objective.restore_best:
            history.best_epoch = epoch
        elif not self.best or scores["loss"] < history.epochs[history.best_epoch - 1]["loss"]:
            history.best_epoch, self.best = epoch, deepcopy(self.network.state_dict())

    @property
    def over(self) -> bool:
        epochs, patience = len(self.history.epochs), self.config.patience or math.inf
        return epochs == self.config.epochs or epochs - self.history.best_epoch >= patience

    def identity(self) -> str:
        """Equal for runs with the same settings, starting weights and first batches."""
        data = [tensor for batch in islice(self.batches(1), 32) for tensor in batch.values()]
        settings = self.config, self.network.architecture(), self.objective.steps_per_epoch
        return fingerprint(settings, [*self.network.state_dict().values(), *data])

    def save(self, checkpoint: Checkpoint) -> None:
        random = {"cpu": torch.get_rng_state()}
        if self.config.device == "cuda":
            random["cuda"] = torch.cuda.get_rng_state()
        groups = {"weights": self.network.state_dict(), "best": self.best, "mean": self.mean}
        moments = {str(key): each for key, each in self.optimizer.state_dict()["state"].items()}
        state = {"done": self.done, "losses": self.losses, "history": asdict(self.history)}
        checkpoint.save({**groups, **moments, "random": random}, state)

    def restore(self, groups: Groups, state: dict[str, Any]) -> None:
        self.done, self.losses = state["done"], state["losses"]
        self.history = History(**state["history"])
        self.network.load_state_dict(groups["weights"])
        self.best = groups.get("best", {})
        self.mean = to_device(groups.get("mean", {}), self.network)
        moments = {int(key): each for key, each in groups.items() if key.isdigit()}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
        torch.set_rng_state(groups["random"]["cpu"])
        if self.config.device == "cuda":
            torch.cuda.set_rng_state(groups["random"]["cuda"])
        progress.print(f"Resuming after update {self.done:,} of {self.updates:,}.")


def fit(
    network: Network,
    objective: Objective,
    config: TrainingConfig,
    *,
    checkpoint: Path | None = None,
    keep_checkpoint: bool = False,
) -> History:
    """Trains in place, and leaves the network on the CPU, in eval mode, with its best weights.

    With a `checkpoint` folder, a run that was stopped resumes when it is called the same way, and
    ends as if it had never stopped. `keep_checkpoint` is for a run that another one follows.
    """
    check_device(config)
    torch.set_num_threads(min(torch.get_num_threads(), available_cpus()))  # it ignores CPU quotas
    run = Run(network.to(config.device), objective, config)
    file = Checkpoint(checkpoint, run.identity()) if checkpoint else None
    torch.manual_seed(config.seed)
    if file and (stored := file.load()):
        run.restore(*stored)
    saved = said = time.monotonic()
    with Progress(console=progress) as bar, deferred_interrupt() as interrupt:
        task = bar.add_task("training", total=run.updates, completed=run.done)
        while not run.over:
            network.train()
            for batches in run.remaining_updates():
                run.update(batches)
                bar.advance(task)
                if not progress.is_terminal and time.monotonic() - said > SAVE_SECONDS:
                    progress.print(f"Update {run.done:,} of {run.updates:,}")  # a log has no bar
                    said = time.monotonic()
                stop = interrupt.is_set()
                if file and (stop or time.monotonic() - saved > SAVE_SECONDS):
                    run.save(file)
                    saved = time.monotonic()
                if stop:
                    progress.print("Stopped. Run the same command to resume." if file else "")
                    raise KeyboardInterrupt
            run.end_epoch()
            loss = run.history.epochs[-1]["train_loss"]
            bar.update(task, description=f"epoch {len(run.history.epochs)}, loss {loss:.4f}")
    if file and (keep_checkpoint or interrupt.is_set()):
        run.save(file)
    elif checkpoint:
        clear_checkpoints(checkpoint)
    if interrupt.is_set():
        raise KeyboardInterrupt
    if run.best:
        network.load_state_dict(run.best)
    network.cpu().eval()
    return run.history
