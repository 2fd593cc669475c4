"""The one training loop: batches, AdamW, warm-up and decay, early stopping, and resuming."""

import hashlib
import json
import math
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from rich.progress import Progress, track
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from seqserve.core.arrays import Array, Tensors
from seqserve.core.console import progress
from seqserve.core.errors import InputError
from seqserve.io.writing import replace_file
from seqserve.runtime.plan import Rows, collate
from seqserve.runtime.session import available_cpus

from ..models.network import Network
from .job import TrainingConfig

Batch = dict[str, Tensor]
SomeNetwork = TypeVar("SomeNetwork", bound=Network)

RESUME_PREFIX = ".checkpoint-"
SAVE_SECONDS = 30.0  # the most that a crash loses


def as_batch(arrays: Tensors) -> Batch:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def to_device(batch: Batch, network: nn.Module) -> Batch:
    device = next(network.parameters()).device
    return {name: tensor.to(device) for name, tensor in batch.items()}


def in_groups(indices: Array, size: int) -> list[Array]:
    """Cuts `indices` into groups of `size`. The last may be smaller."""
    return [indices[start : start + size] for start in range(0, len(indices), size)]


class TrainingSet(ABC):
    """Items with their targets, in the form that a network reads."""

    lengths: Array  # [items]
    targets: Array  # [items, ...]

    @abstractmethod
    def inputs(self, indices: Array) -> Tensors:
        """Gives the network's inputs for these items, padded to the longest."""

    def batch(self, indices: Array) -> Batch:
        return as_batch(self.inputs(indices) | {"targets": self.targets[indices]})

    def by_length(self, indices: Array) -> Array:
        return indices[np.argsort(self.lengths[indices], kind="stable")]

    @torch.no_grad()
    def apply(
        self, function: Callable[[Batch], Tensor], indices: Array, budget: int, label: str = ""
    ) -> Tensor:
        """Gives `function`'s row for each item, from batches whose lengths add up to `budget`.

        With a `label`, a terminal shows the progress.
        """
        if not len(indices):  # any item tells the shape of a row
            return self.apply(function, np.zeros(1, int), budget)[:0]
        order = np.argsort(self.lengths[indices], kind="stable")
        batch_of = self.lengths[indices[order]].cumsum(dtype=np.int64) // budget
        groups: Iterable[Array] = np.split(order, np.flatnonzero(np.diff(batch_of)) + 1)
        if label and progress.is_terminal:
            groups = track(groups, label, console=progress, transient=True)
        results = torch.empty(0)
        for group in groups:
            rows = function(self.batch(indices[group])).cpu()
            if not len(results):
                results = torch.empty(len(indices), *rows.shape[1:])
            results[group] = rows
        return results


class EncodedSet(TrainingSet):
    """Items as a task encodes them for its graph. A long text has a row for each of its windows."""

    def __init__(self, rows: Sequence[Rows], targets: Array) -> None:
        self.rows, self.targets, self.input_names = rows, targets, list(rows[0].inputs)
        self.windows = np.array([each.count for each in rows])
        self.lengths = self.windows * [each.inputs.get("lengths", [0])[0] for each in rows]

    def inputs(self, indices: Array) -> Tensors:
        arrays = collate([self.rows[index] for index in indices])
        arrays = {name: np.array(array) for name, array in arrays.items()}  # torch wants writable
        return arrays | {"windows": self.windows[indices]}

    def graph_inputs(self, batch: Batch) -> Tensors:
        return {name: batch[name].cpu().numpy() for name in self.input_names}


class Objective(ABC, Generic[SomeNetwork]):
    """The data and the loss of one training run."""

    steps_per_epoch: int  # batches
    restore_best = True  # False keeps the last weights, where validation is too small to choose

    @abstractmethod
    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Yields one epoch. All its randomness comes from `rng`."""

    @abstractmethod
    def loss(self, network: SomeNetwork, batch: Batch) -> Tensor: ...

    def predict(self, network: SomeNetwork, batch: Batch) -> Batch:
        """Gives the network's outputs, with a row for each of the batch's items."""
        outputs: Batch = network(batch)
        return outputs

    def validate(self, network: SomeNetwork) -> dict[str, float] | None:
        """Scores held-out data, if there is any, with the `loss` that early stopping follows."""
        return None


class ItemObjective(Objective[SomeNetwork]):
    """An objective whose batches are the `training` items of a set, grouped by length."""

    pool = 32  # batches that are sorted together; a larger pool saves more padding

    def __init__(self, items: TrainingSet, training: Array, batch_size: int) -> None:
        self.items, self.training, self.batch_size = items, training, batch_size
        self.steps_per_epoch = math.ceil(len(training) / batch_size)

    def draw_groups(self, rng: np.random.Generator) -> list[Array]:
        """Draws one epoch's items, in groups of each batch's size."""
        return in_groups(rng.permutation(self.training), self.batch_size)

    def augment(self, batch: Batch, rng: np.random.Generator) -> Batch:
        return batch

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        groups, buckets = self.draw_groups(rng), []
        for start in range(0, len(groups), self.pool):
            pooled = groups[start : start + self.pool]
            ends = np.cumsum([len(group) for group in pooled])
            buckets += np.split(self.items.by_length(np.concatenate(pooled)), ends[:-1])
        for index in rng.permutation(len(buckets)):
            yield self.augment(self.items.batch(buckets[index]), rng)


class DivergedError(InputError):
    """A loss or a gradient is not finite."""


@dataclass
class TrainingLog:
    epochs: list[dict[str, float]] = field(default_factory=list)  # `train_loss`, and the scores
    best_epoch: int = 0  # counted from 1; its weights are the ones kept

    @property
    def best(self) -> dict[str, float]:
        return self.epochs[self.best_epoch - 1]

    def extend(self, later: "TrainingLog") -> None:
        self.best_epoch = len(self.epochs) + later.best_epoch
        self.epochs += later.epochs


def compute_rate_factor(step: int, steps: int, config: TrainingConfig) -> float:
    warmup = math.ceil(config.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / max(1, steps - warmup)
    if config.schedule == "linear":
        return 1 - done
    if config.schedule == "step":
        return 1.0 if done < 0.6 else 0.1 if done < 0.85 else 0.01
    return (1 + math.cos(math.pi * done)) / 2


def check_device(config: TrainingConfig) -> None:
    if config.device == "cuda" and not torch.cuda.is_available():
        cause = "it finds no GPU" if torch.version.cuda else "it was built without CUDA"
        raise InputError(
            f"torch {torch.__version__} cannot train on CUDA: {cause}. "
            "Install a CUDA build of torch on a machine with a GPU, or use --device cpu."
        )


class TrainingState:
    """Everything that changes during training, and so everything that a resume file holds."""

    def __init__(self, network: Network, objective: Objective[Any], config: TrainingConfig) -> None:
        check_device(config)
        self.network, self.objective, self.config = network.to(config.device), objective, config
        self.trainable = [each for each in network.parameters() if each.requires_grad]
        groups: list[dict[str, Any]] = [  # matrices decay, and biases and norms do not
            {"params": [each for each in self.trainable if each.ndim > 1]},
            {"params": [each for each in self.trainable if each.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=True)
        self.per_epoch = math.ceil(objective.steps_per_epoch / config.accumulation)
        self.updates = config.epochs * self.per_epoch
        self.log = TrainingLog()
        self.done = 0  # updates
        self.losses: list[float] = []  # of this epoch
        self.best: dict[str, Tensor] = {}
        self.mean: dict[str, Tensor] = {}

    def batches(self, epoch: int) -> Iterator[Batch]:
        rng = np.random.default_rng([self.config.seed, epoch])
        return islice(self.objective.batches(rng), self.objective.steps_per_epoch)

    def remaining_updates(self) -> Iterator[list[Batch]]:
        """Yields the batches of each update that is left in this epoch."""
        finished, size = len(self.log.epochs), self.config.accumulation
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
        gradients = [each.grad for each in self.trainable if each.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        if not math.isfinite(self.losses[-1] + norm.item()):
            raise DivergedError(
                f"The loss or its gradient is not finite at update {self.done + 1}. "
                "Lower `learning_rate` under [training]."
            )
        torch.nn.utils.clip_grads_with_norm_(self.trainable, config.clip, norm, foreach=True)
        factor = compute_rate_factor(self.done, self.updates, config)
        for group in self.optimizer.param_groups:
            group["lr"] = config.learning_rate * factor
        self.optimizer.step()
        self.done += 1
        unaveraged = round(self.updates * (1 - config.average))
        if self.done > unaveraged:
            self.add_to_mean(self.done - unaveraged)

    def add_to_mean(self, count: int) -> None:
        weights = self.network.state_dict()
        self.mean = self.mean or deepcopy(weights)
        for name, tensor in weights.items():
            if tensor.is_floating_point():
                self.mean[name].lerp_(tensor, 1 / count)

    def end_epoch(self) -> None:
        log = self.log
        epoch = len(log.epochs) + 1
        self.done = epoch * self.per_epoch
        if epoch == self.config.epochs and self.mean:
            self.network.load_state_dict(self.mean)
        with torch.no_grad():
            scores = self.objective.validate(self.network.eval())
        found = {"train_loss": float(np.mean(self.losses)), **(scores or {})}
        log.epochs.append({name: float(value) for name, value in found.items()})
        self.losses = []
        if scores is None or not self.objective.restore_best:
            log.best_epoch = epoch
        elif not self.best or scores["loss"] < log.best["loss"]:
            log.best_epoch, self.best = epoch, deepcopy(self.network.state_dict())

    @property
    def over(self) -> bool:
        epochs, patience = len(self.log.epochs), self.config.patience or math.inf
        return epochs == self.config.epochs or epochs - self.log.best_epoch >= patience

    def name_resume_file(self) -> str:
        """Hashes the settings, starting weights and first batches, so no other run finds it."""
        settings = self.config, self.network.architecture(), self.objective.steps_per_epoch
        data = [tensor for batch in islice(self.batches(1), 32) for tensor in batch.values()]
        digest = hashlib.sha256(repr(settings).encode())
        for tensor in (*self.network.state_dict().values(), *data):
            digest.update(tensor.cpu().numpy().tobytes())
        return f"{RESUME_PREFIX}{digest.hexdigest()[:16]}.safetensors"

    def save(self, path: Path) -> None:
        """Writes the tensors as `GROUP/NAME`. The optimizer has a group for each parameter."""
        random = {"cpu": torch.get_rng_state()}
        if self.config.device == "cuda":
            random["cuda"] = torch.cuda.get_rng_state()
        groups = {"weights": self.network.state_dict(), "best": self.best, "mean": self.mean}
        groups |= self.optimizer.state_dict()["state"] | {"random": random}
        tensors = {
            f"{group}/{name}": tensor.cpu().contiguous()
            for group, named in groups.items()
            for name, tensor in named.items()
        }
        state = json.dumps({"done": self.done, "losses": self.losses, "history": vars(self.log)})
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_file(path) as stream:  # `save_file` would not name a full disk
            stream.write(save(tensors, {"state": state}))

    def restore(self, path: Path) -> None:
        groups: dict[str, Batch] = defaultdict(dict)
        try:
            with safe_open(path, "pt") as file:
                state = json.loads(file.metadata()["state"])
                for key in file.keys():  # noqa: SIM118
                    group, name = key.split("/", 1)
                    groups[group][name] = file.get_tensor(key).clone()
        except SafetensorError:
            progress.print(f"{path} is damaged, so training starts from the beginning.")
            return
        self.done, self.losses = state["done"], state["losses"]
        self.log, self.best = TrainingLog(**state["history"]), groups["best"]
        self.mean = to_device(groups["mean"], self.network)
        self.network.load_state_dict(groups["weights"])
        moments = {int(group): each for group, each in groups.items() if group.isdigit()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        torch.set_rng_state(groups["random"]["cpu"])
        if self.config.device == "cuda":
            torch.cuda.set_rng_state(groups["random"]["cuda"])
        progress.print(f"Resuming after update {self.done:,} of {self.updates:,}.")


def clear_resume_files(folder: Path) -> None:
    for path in [*folder.glob(f"{RESUME_PREFIX}*"), *folder.glob(".*.partial")]:
        path.unlink(missing_ok=True)


@contextmanager
def defer_interrupt() -> Iterator[threading.Event]:
    """Makes the first Ctrl-C only set the event, so that the update in hand can finish."""
    asked = threading.Event()
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield asked
        return

    def note(*_: object) -> None:
        asked.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield asked
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def fit(
    network: Network, objective: Objective[Any], config: TrainingConfig, out: Path | None = None
) -> TrainingLog:
    """Trains in place, and leaves the network on the CPU, in eval mode, with its best weights.

    It keeps its progress in a hidden file in `out`, until `clear_resume_files`. A run that was
    stopped and is called the same way then ends as if it had never stopped.
    """
    torch.set_num_threads(min(torch.get_num_threads(), available_cpus()))  # it ignores CPU quotas
    run = TrainingState(network, objective, config)
    file = out / run.name_resume_file() if out else None
    torch.manual_seed(config.seed)
    if file and file.exists():
        run.restore(file)
    saved = time.monotonic()
    with Progress(console=progress) as bar, defer_interrupt() as interrupt:
        task = bar.add_task("training", total=run.updates, completed=run.done)
        while not run.over and not interrupt.is_set():
            network.train()
            for batches in run.remaining_updates():
                run.update(batches)
                bar.advance(task)
                if interrupt.is_set():
                    break
                if time.monotonic() - saved > SAVE_SECONDS:
                    if not progress.is_terminal:  # a log has no bar
                        progress.print(f"Update {run.done:,} of {run.updates:,}")
                    if file:
                        run.save(file)
                    saved = time.monotonic()
            else:
                run.end_epoch()
                loss = run.log.epochs[-1]["train_loss"]
                bar.update(task, description=f"epoch {len(run.log.epochs)}, loss {loss:.4f}")
    if file:
        run.save(file)
    if interrupt.is_set():
        progress.print("Stopped. Run the same command to resume." if file else "")
        raise KeyboardInterrupt
    if run.best:
        network.load_state_dict(run.best)
    network.cpu().eval()
    return run.log
