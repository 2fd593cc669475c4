"""Teaches a student to give its teacher's logits, on the data and on changed copies of it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from seqserve.data.arrays import Array
from seqserve.model import Model
from seqserve.runtime.plan import Rows, collate

from ...models.network import Network
from ..loop import Batch, Objective, TrainingConfig, to_device
from ..series.augmentation import Augmentation
from ..series.config import SeriesTraining
from ..series.data import Scaled

UNLABELLED = -100
SPLICED = 0.5  # share of the texts
# Batches are cut from runs of this many, sorted by length. Series get short runs, since their batch
# norm must see every length.
SORTED_TEXTS, SORTED_SERIES = 32, 3

Change = Callable[[Batch, np.random.Generator], Batch]


class StudentTraining(TrainingConfig):
    temperature: PositiveFloat = 4.0  # softens both models' probabilities
    label_weight: float = Field(0.1, ge=0, le=1)  # the labels' share of the loss
    epoch_items: PositiveInt | None = None  # each epoch draws at most this many


@dataclass(frozen=True)
class Lessons:
    """Items as the teacher's task prepared them."""

    rows: Sequence[Rows]
    targets: Array  # int64: a place in the teacher's labels, or `UNLABELLED`

    def batch(self, places: Sequence[int] | Array) -> Batch:
        arrays = collate([self.rows[place] for place in places]) | {"targets": self.targets[places]}
        return {name: torch.tensor(array) for name, array in arrays.items()}

    def length(self, place: int) -> int:
        return int(self.rows[place].inputs.get("lengths", [0])[0])

    def by_length(self, places: Array, size: int) -> list[Array]:
        ordered = np.array(sorted(places, key=self.length))
        return np.split(ordered, range(size, len(ordered), size))

    def unpadded(self, places: Array, tokens: int) -> list[Batch]:
        """The first of these items, up to about so many tokens, in batches of one length each."""
        count = np.searchsorted(np.cumsum([self.rows[place].width for place in places]), tokens) + 1
        groups = groupby(sorted(places[:count], key=self.length), self.length)
        return [self.batch(list(group)) for _, group in groups]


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


def choose_change(field: str, lessons: Lessons, places: Array) -> Change | None:
    if field != "sequences":
        return splice if field == "texts" else None
    scaled = Scaled([rows.inputs["values"][0] for rows in lessons.rows], lessons.targets)
    return Augmentation(SeriesTraining(), *scaled.differences(places))


class StudentObjective(Objective):
    """The teacher's own graph answers each batch, which costs far less than torch would."""

    restore_best = False  # a teacher has usually seen the validation items, so they cannot choose

    def __init__(
        self,
        teacher: Model,
        lessons: Lessons,
        training: Array,
        validation: Array,
        config: StudentTraining,
    ) -> None:
        self.teacher, self.lessons, self.config = teacher, lessons, config
        self.training, self.validation = training, validation
        self.items = min(len(training), config.epoch_items or len(training))
        self.steps_per_epoch = math.ceil(self.items / config.batch_size)
        self.change = choose_change(teacher.task.field, lessons, training)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        size, places = self.config.batch_size, rng.permutation(self.training)[: self.items]
        run = size * (SORTED_SERIES if self.teacher.task.field == "sequences" else SORTED_TEXTS)
        groups = [
            group
            for start in range(0, len(places), run)
            for group in self.lessons.by_length(places[start : start + run], size)
        ]
        for place in rng.permutation(len(groups)):
            batch = self.lessons.batch(groups[place])
            yield self.change(batch, rng) if self.change else batch

    def loss(self, network: Network, batch: Batch) -> Tensor:
        return self.error(network(batch)["logits"].float(), batch)

    def error(self, logits: Tensor, batch: Batch) -> Tensor:
        inputs = {name: batch[name].cpu().numpy() for name in self.lessons.rows[0].inputs}
        wanted = torch.from_numpy(self.teacher.session.run(inputs)["logits"]).to(logits.device)
        heat, share = self.config.temperature, self.config.label_weight
        own, teachers = ((each / heat).log_softmax(1) for each in (logits, wanted))
        soft = functional.kl_div(own, teachers, reduction="batchmean", log_target=True) * heat**2
        hard = functional.cross_entropy(logits, batch["targets"], reduction="sum") / len(logits)
        return (1 - share) * soft + share * hard

    def validate(self, network: Network) -> dict[str, float] | None:
        if not (count := len(self.validation)):
            return None
        loss = right = 0.0
        for group in self.lessons.by_length(self.validation, self.config.batch_size):
            batch = to_device(self.lessons.batch(group), network)
            logits = network(batch)["logits"]
            loss += self.error(logits, batch).item() * len(group)
            right += (logits.argmax(1) == batch["targets"]).sum().item()
        return {"loss": loss / count, "accuracy": right / count}
