"""Teaches a student to give its teacher's logits, on the data and on changed copies of it."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from seqserve.core.arrays import Array
from seqserve.core.resampling import fill_gaps
from seqserve.encoder.classify.series.task import SeriesTask
from seqserve.model import Model
from seqserve.routes.task import Task

from ...graph.framing.series import scale_batch
from ...models.network import Network
from ..batching import SERIES_POOL, TEXT_POOL, Augment, Batch, EncodedSet, in_groups, to_device
from ..loop import Objective
from ..series.augmentation import Augmentation
from ..series.config import SeriesTraining
from ..series.data import ScaledSeries
from ..settings import TrainingConfig

UNLABELLED = -100  # the target that cross-entropy ignores
SPLICED = 0.5  # share of the texts


class StudentTraining(TrainingConfig):
    temperature: PositiveFloat = 4.0  # softens both models' probabilities
    label_weight: float = Field(0.1, ge=0, le=1)  # the labels' share of the loss
    epoch_items: PositiveInt | None = None  # each epoch draws at most this many


def splice(batch: Batch, rng: np.random.Generator) -> Batch:
    """Gives some texts the start of another. A teacher is sure of texts that it was trained on,
    and its doubts about these tell the student more."""
    lengths = batch["lengths"].numpy()
    others = rng.permutation(len(lengths))
    cuts = rng.integers(1, np.maximum(np.minimum(lengths, lengths[others]) - 1, 2), endpoint=True)
    cuts *= rng.random(len(cuts)) < SPLICED
    taken = torch.arange(batch["ids"].shape[1]) < torch.tensor(cuts)[:, None]
    ids = torch.where(taken, batch["ids"][others], batch["ids"])
    changed = (ids != batch["ids"]).any(1)
    return batch | {"ids": ids, "targets": batch["targets"].masked_fill(changed, UNLABELLED)}


def series_augmentation(task: SeriesTask, items: EncodedSet, indices: Array) -> Augment:
    """It changes the raw values, which is what the teacher's graph reads."""
    for rows in items.rows:
        rows.inputs["values"] = fill_gaps(rows.inputs["values"][0], task.contract.mean)[None]
    series = ScaledSeries([rows.inputs["values"][0] for rows in items.rows], items.targets)
    return Augmentation(SeriesTraining(), *series.differences(indices))


def network_inputs(task: Task, batch: Batch) -> Batch:
    """A batch of the graph's inputs, as the network inside the graph gets it."""
    if not isinstance(task, SeriesTask):
        return batch
    values, lengths = (batch[name].cpu().numpy() for name in ("values", "lengths"))
    scaled = torch.from_numpy(scale_batch(values, lengths, task.contract))
    return batch | {"values": scaled.to(batch["values"].device)}


class StudentObjective(Objective):
    """The teacher's own graph answers each batch, which costs far less than torch would."""

    restore_best = False  # a teacher has usually seen the validation items, so they cannot choose

    def __init__(
        self,
        teacher: Model,
        items: EncodedSet,
        training: Array,
        validation: Array,
        config: StudentTraining,
    ) -> None:
        self.teacher, self.items, self.config = teacher, items, config
        self.training, self.validation = training, validation
        self.epoch_items = min(len(training), config.epoch_items or len(training))
        self.steps_per_epoch = math.ceil(self.epoch_items / config.batch_size)
        self.augment: Augment | None = splice if teacher.task.field == "texts" else None
        if isinstance(teacher.task, SeriesTask):
            self.augment = series_augmentation(teacher.task, items, training)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        indices = rng.permutation(self.training)[: self.epoch_items]
        pool = SERIES_POOL if self.teacher.task.field == "sequences" else TEXT_POOL
        return self.items.epoch(in_groups(indices, self.config.batch_size), pool, rng, self.augment)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        return self.error(
            network(network_inputs(self.teacher.task, batch))["logits"].float(), batch
        )

    def error(self, logits: Tensor, batch: Batch) -> Tensor:
        inputs = {name: batch[name].cpu().numpy() for name in self.items.rows[0].inputs}
        wanted = torch.from_numpy(self.teacher.run_graph(inputs)["logits"]).to(logits.device)
        temperature, share = self.config.temperature, self.config.label_weight
        own, teachers = ((each / temperature).log_softmax(1) for each in (logits, wanted))
        soft = functional.kl_div(own, teachers, reduction="batchmean", log_target=True)
        soft = soft * temperature**2  # keeps the size of the gradient
        hard = functional.cross_entropy(logits, batch["targets"], reduction="sum") / len(logits)
        return (1 - share) * soft + share * hard

    def validate(self, network: Network) -> dict[str, float] | None:
        if not (count := len(self.validation)):
            return None
        loss = right = 0.0
        for group in in_groups(self.items.by_length(self.validation), self.config.batch_size):
            batch = to_device(self.items.batch(group), network)
            logits = network(network_inputs(self.teacher.task, batch))["logits"]
            loss += self.error(logits, batch).item() * len(group)
            right += (logits.argmax(1) == batch["targets"]).sum().item()
        return {"loss": loss / count, "accuracy": right / count}
