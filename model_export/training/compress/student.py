"""A student's sizes, first weights and loss. `distill` and `prune` differ only in a `Recipe`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from seqserve.core.arrays import Array
from seqserve.core.console import progress
from seqserve.core.errors import InputError
from seqserve.core.resampling import fill_gaps
from seqserve.encoder.series import SeriesInput
from seqserve.model import Model
from seqserve.task import Task

from ...graph.framing.series import scale_batch
from ...models.config import EncoderConfig
from ...models.network import Network, copy_weights
from ...models.series_classifier import SeriesClassifier
from ...models.text_classifier import TextClassifier
from ..batching import SERIES_POOL, TEXT_POOL, Augment, Batch, EncodedSet, in_groups, to_device
from ..loop import Objective
from ..series.config import SeriesTraining
from ..series.data import ScaledSeries
from ..series.objective import Augmentation
from ..settings import Settings, TrainingConfig, override
from .prune import kept_layers, prune_into, why_not_prunable

UNIT_MULTIPLE = 32  # the kernels pad a layer's outputs to this
SERIES_SETTINGS = ("stem_width", "dilations", "filters")  # others would change what it reads


@dataclass(frozen=True)
class Recipe:
    name: str
    heads: float  # this and `units` are the shares of the teacher's that stay
    units: float
    learning_rate: float  # at width 64; wider encoders take smaller steps
    fewest_updates: int
    epoch_items: int | None
    only_cuts: bool  # every weight comes from the teacher


# Both keep every layer: at the same speed, a deep, thin student stays closer to its teacher.
DISTILL = Recipe("distill", 1 / 4, 1 / 8, 2e-3, 1000, None, only_cuts=False)
PRUNE = Recipe("prune", 2 / 3, 5 / 8, 4e-4, 120, 4000, only_cuts=True)


def student_encoder(old: EncoderConfig, recipe: Recipe, given: dict[str, Any]) -> EncoderConfig:
    """Chooses the student's sizes. The recipe's shares apply only when no size is given."""
    if given.keys() & {"max_tokens", "channel_attention"}:
        raise InputError("`max_tokens` and `channel_attention` stay the teacher's. Remove them.")
    defaults: dict[str, Any] = {"dropout": 0.0, "head_width": old.head_size}
    if not given.keys() & {"width", "layers", "heads", "ff_width"}:
        units = math.ceil(old.ff_width * recipe.units / UNIT_MULTIPLE) * UNIT_MULTIPLE
        defaults["ff_width"] = min(units, old.ff_width)
        if old.positions != "relative":
            defaults["heads"] = max(1, round(old.heads * recipe.heads))
    elif "width" in given:
        old = old.model_copy(update={"head_width": None})
        del defaults["head_width"]
    if old.windows and isinstance(layers := given.get("layers"), int) and 0 < layers < old.layers:
        defaults["windows"] = [old.window(index) for index in kept_layers(old.layers, layers)]
    if recipe.only_cuts and old.merges and given.get("layers", old.layers) != old.layers:
        raise InputError("A model with `merges` must keep all its layers. Leave out --layers.")
    return override(old, defaults | given)


def build_student(teacher: Network, recipe: Recipe, settings: Settings) -> Network:
    """Builds the student, with the teacher's weights wherever they fit as they are."""
    config: Any = teacher.config
    encoder, model = student_encoder(config.encoder, recipe, settings["encoder"]), settings["model"]
    is_series = isinstance(teacher, SeriesClassifier)
    if recipe.only_cuts and (reason := why_not_prunable(config.encoder, encoder)):
        raise InputError(f"This cannot be pruned: {reason}. `seqserve distill` takes any shape.")
    allowed = SERIES_SETTINGS if is_series and not recipe.only_cuts else ()
    if fixed := sorted(model.keys() - set(allowed)):
        raise InputError(f"`{fixed[0]}` stays as the teacher has it. Remove it from [model].")
    if allowed:  # a series model spends most of its time before the encoder
        model = {"filters": 0, "stem_width": max(2, config.stem_width // 4 * 2)} | model
        if model["filters"] not in (0, config.filters):
            raise InputError(f"`filters` takes 0, or the teacher's {config.filters}.")
    if isinstance(teacher, TextClassifier) and encoder.width != config.encoder.width:
        model = {"normalize": False}  # a new head on vectors of length 1 would learn too slowly
    student = type(teacher)(override(config, {**model, "encoder": encoder}))
    copy_weights(teacher, student)
    return student


def inherit_weights(teacher: Network, student: Network, samples: Sequence[Batch]) -> None:
    """Gives the student what else it can take from the teacher. The samples have no padding."""
    old: Any = teacher.config
    new: Any = student.config
    shapes = {name: each.shape for name, each in teacher.state_dict().items()}
    stem = {name: each for name, each in student.state_dict().items() if name.startswith("stem.")}
    same_stem = all(shapes.get(name) == each.shape for name, each in stem.items())
    if same_stem and not why_not_prunable(old.encoder, new.encoder):
        progress.print("Choosing the heads and units to keep")
        prune_into(teacher, student, samples)
    if isinstance(teacher, TextClassifier) and isinstance(student, TextClassifier):
        if new.encoder.width < old.encoder.width:
            student.words.data = main_components(teacher.words.detach(), new.encoder.width)
        # Words that the data lacks would fall out of step with the trained ones.
        student.words.requires_grad_(new.encoder.width > old.encoder.width)


def main_components(table: torch.Tensor, count: int) -> torch.Tensor:
    """[rows, width] -> [rows, count], along the directions in which the rows differ most."""
    with torch.autocast("cpu", enabled=False):
        centred = table - table.mean(0)
        directions: torch.Tensor = torch.linalg.eigh(centred.T @ centred).eigenvectors
        return centred @ directions[:, -count:]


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


def series_augmentation(task: SeriesInput, items: EncodedSet, indices: Array) -> Augment:
    """Makes an augmentation of raw values, which are what the teacher's graph reads."""
    for rows in items.rows:
        rows.inputs["values"] = fill_gaps(rows.inputs["values"][0], task.contract.mean)[None]
    series = ScaledSeries([rows.inputs["values"][0] for rows in items.rows], items.targets)
    return Augmentation(SeriesTraining(), *series.differences(indices))


def network_inputs(task: Task, batch: Batch) -> Batch:
    """A batch of the graph's inputs, as the network inside the graph gets it."""
    if not isinstance(task, SeriesInput):
        return batch
    values, lengths = (batch[name].cpu().numpy() for name in ("values", "lengths"))
    scaled = torch.from_numpy(scale_batch(values, lengths, task.contract))
    return batch | {"values": scaled.to(batch["values"].device)}


class StudentObjective(Objective):
    """Teaches a student its teacher's logits, on the data and on changed copies of it.

    The teacher's own graph answers each batch, which costs far less than torch would.
    """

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
        if isinstance(teacher.task, SeriesInput):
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
