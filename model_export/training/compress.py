"""Distilling and pruning a classifier."""

import math
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from seqserve.core.arrays import Array
from seqserve.core.console import progress
from seqserve.core.errors import InputError, quote_value
from seqserve.core.items import Corpus, Examples, Inputs
from seqserve.core.signals import fill_gaps
from seqserve.encoder.classify import CLASSIFY
from seqserve.encoder.input import NO_EXIT, Input
from seqserve.encoder.series import SeriesInput
from seqserve.encoder.text import TextInput
from seqserve.evaluate.items import LabelledItems, order_labels, predict_labels, read_items, respell
from seqserve.evaluate.metrics import accuracy, macro_f1
from seqserve.io.options import Reading
from seqserve.model import Model, load
from seqserve.runtime.bundle import Bundle
from seqserve.runtime.plan import Rows
from seqserve.runtime.session import find_graph
from seqserve.task import Task

from ..export.bundle import load_network
from ..graph.framing import scale_batch
from ..graph.graph import Layout
from ..models.blocks import Attention, FeedForward
from ..models.config import EncoderConfig
from ..models.encoder import Encoder
from ..models.network import Network, copy_weights
from ..models.series import SeriesClassifier
from ..models.text import TextClassifier
from .loop import (
    SERIES_POOL,
    TEXT_POOL,
    Augment,
    Batch,
    EncodedSet,
    Objective,
    fit,
    in_groups,
    to_device,
)
from .series.config import SeriesTraining
from .series.data import ScaledSeries
from .series.objective import Augmentation
from .settings import Settings, TrainingConfig, override
from .splits import group_equal, group_series, group_texts, report_copies, stratified_split
from .text.exits import add_exits
from .text.objective import TextSet, add_detector
from .trainer import Trained, Trainer

# Fills a smaller classifier with the layers, heads and feed-forward units that matter most.
#
# Each block that lost something is then refitted by least squares, so that the residual stream
# stays close to the original's. That recovers most of the loss before any training.


Prunable = Attention | FeedForward


def list_blocks(layer: nn.Module) -> list[Prunable]:
    """Lists a layer's attention and feed-forward blocks, in the order in which they run."""
    return [each for each in layer.modules() if isinstance(each, Prunable)]


def get_last_linear(block: Prunable) -> nn.Linear:
    """Gives the layer that reads the heads or the units, and writes to the residual stream."""
    return block.out if isinstance(block, Attention) else block.down


class Trace:
    """One block's values in the latest forward pass."""

    hidden: Tensor  # [batch, tokens, features]: what `get_last_linear` reads
    update: Tensor  # [batch, tokens, width]: what it writes
    norm_input: Tensor

    def __init__(self, block: Prunable) -> None:
        self.block = block

    def total(self) -> Tensor:
        """Gives the residual stream with the update added, before any norm."""
        pre_norm = self.block.config.norm_position == "pre"
        return (self.norm_input + self.update if pre_norm else self.norm_input).detach()

    def on_linear(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        self.hidden, self.update = inputs[0], output

    def on_norm(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        self.norm_input = inputs[0]


@contextmanager
def trace_blocks(blocks: Sequence[Prunable]) -> Iterator[list[Trace]]:
    traces = [Trace(block) for block in blocks]
    with ExitStack() as hooks:
        for trace in traces:
            hooks.enter_context(get_last_linear(trace.block).register_forward_hook(trace.on_linear))
            hooks.enter_context(trace.block.norm.register_forward_pre_hook(trace.on_norm))
        yield traces


@dataclass
class BlockStatistics:
    """What one block did on the surveyed batches, with an entry for each batch."""

    totals: list[Tensor] = field(default_factory=list)  # [tokens, width], as `Trace.total`
    token_weights: list[Tensor] = field(default_factory=list)  # [tokens]: the gradient's size
    means: list[Tensor] = field(default_factory=list)  # [batch, features], as are the next two
    gradients: list[Tensor] = field(default_factory=list)
    effects: list[Tensor] = field(default_factory=list)

    def add(self, trace: Trace, gradient: Tensor, update_gradient: Tensor) -> None:
        hidden, gradient = trace.hidden.detach().float(), gradient.float()
        self.totals.append(trace.total().flatten(0, 1))
        self.token_weights.append(update_gradient.float().norm(dim=2).flatten())
        self.means.append(hidden.mean(1))
        self.gradients.append(gradient.sum(1))
        self.effects.append((hidden * gradient).sum(1))

    def importance(self, parts: int) -> Tensor:
        """Estimates how far the answers would move if each part gave only its mean: [parts]."""
        moves = torch.cat(self.effects) - torch.cat(self.means).mean(0) * torch.cat(self.gradients)
        return torch.unflatten(moves, 1, (parts, -1)).sum(2).square().sum(0)


@dataclass
class Survey:
    inputs: list[tuple[Tensor, Layout[Tensor]]]  # of the first layer, for each batch
    statistics: dict[Prunable, BlockStatistics]


def survey_blocks(
    network: Network, encoder: Encoder, blocks: Sequence[Prunable], batches: Sequence[Batch]
) -> Survey:
    """Records what each block does on unpadded batches, and how much the answers depend on it.

    It needs no labels, since it follows the network's own answers.
    """
    found = Survey([], {block: BlockStatistics() for block in blocks})

    def on_layer(_: nn.Module, arguments: tuple[int, Tensor, Layout[Tensor]]) -> None:
        index, x, layout = arguments
        if index == 0:
            found.inputs.append((x.detach(), layout))

    with trace_blocks(blocks) as traces, encoder.merges.register_forward_pre_hook(on_layer):
        for batch in batches:
            logits = network(batch)["logits"].float()
            # Log-odds, whose gradient does not vanish where the network is sure.
            top, label = logits.max(1, keepdim=True)
            odds = top.sum() - logits.scatter(1, label, -torch.inf).logsumexp(1).sum()
            watched = [each for trace in traces for each in (trace.hidden, trace.update)]
            gradients = iter(torch.autograd.grad(odds, watched))
            for trace in traces:
                found.statistics[trace.block].add(trace, next(gradients), next(gradients))
    return found


SIZES = ("layers", "heads", "ff_width")
RIDGE = 0.03  # beside a feature's mean variance; it pulls towards the original weights


def get_encoder(network: Network) -> Encoder:
    return cast(Encoder, network.encoder)


def choose_layers(total: int, count: int) -> list[int]:
    """Chooses `count` evenly spaced layers, from the first to the last."""
    return [int(each) for each in np.linspace(0, total - 1, count).round()]


def why_not_prunable(old: EncoderConfig, new: EncoderConfig) -> str | None:
    """Says why an encoder of the `new` shape cannot be cut out of the `old` one, or gives None."""
    for name in SIZES:
        if getattr(new, name) > getattr(old, name):
            return f"{name} is {getattr(new, name)}, and the model has only {getattr(old, name)}"
    if new.layers < old.layers and (old.merges or old.attention):
        return "a model with `merges` or `attention` must keep all its layers"
    if new.heads < old.heads and old.biased:
        return "a model with relative positions must keep all its heads"
    free = {*SIZES, "head_width", "windows", "global_tokens", "dropout"}
    others_differ = new.model_dump(exclude=free) != old.model_dump(exclude=free)
    if others_differ or new.head_size != old.head_size:
        return "the encoder differs in more than its layers, heads and feed-forward units"
    return None


@torch.no_grad()
def cut_block(old: Prunable, new: Prunable, statistics: BlockStatistics) -> None:
    whole, wanted = get_last_linear(old).in_features, get_last_linear(new).in_features
    size = old.config.head_size if isinstance(old, Attention) else 1
    importance = statistics.importance(whole // size)  # of each head or unit
    parts = importance.topk(wanted // size).indices.sort().values
    kept = (parts[:, None] * size + torch.arange(size)).flatten()
    for name, layer in new.named_children():
        source = old.get_submodule(name)
        if layer is get_last_linear(new):
            layer.weight.copy_(source.get_parameter("weight")[:, kept])
        elif isinstance(layer, nn.Linear):
            for key, weights in layer.named_parameters():
                weights.copy_(source.get_parameter(key)[kept])


def refit_layer(layer: nn.Linear, hidden: Tensor, errors: Tensor, token_weights: Tensor) -> None:
    """Adds the weighted least-squares map from `hidden` [tokens, in] to `errors` [tokens, out]."""
    with torch.autocast("cpu", enabled=False):
        shares = (token_weights + 1e-12) / (token_weights + 1e-12).sum()
        centre, offset = (shares @ each * (layer.bias is not None) for each in (hidden, errors))
        hidden, errors = (hidden - centre) * shares[:, None].sqrt(), errors * shares[:, None].sqrt()
        products = hidden.T @ hidden
        products.diagonal().add_(RIDGE * products.diagonal().mean() + 1e-12)
        change = torch.linalg.solve(products, hidden.T @ errors)
        layer.weight.add_(change.T)
        if layer.bias is not None:
            layer.bias.add_(offset - centre @ change)
    torch.clear_autocast_cache()  # it would go on using the weights from before


def prune_into(teacher: Network, student: Network, batches: Sequence[Batch]) -> None:
    """Copies the teacher's most important parts into a student that shares its stem.

    `why_not_prunable` must accept the two. The batches have no padding.
    """
    old, new = get_encoder(teacher.eval()), get_encoder(student.eval())
    sources = [old.layers[index] for index in choose_layers(len(old.layers), len(new.layers))]
    found = survey_blocks(
        teacher, old, [each for layer in sources for each in list_blocks(layer)], batches
    )
    inputs = found.inputs
    with torch.no_grad():
        for index, (source, layer) in enumerate(zip(sources, new.layers, strict=True)):
            copy_weights(source, layer)
            pairs = list(zip(list_blocks(source), list_blocks(layer), strict=True))
            for whole, block in pairs:
                cut_block(whole, block, found.statistics[whole])
            inputs = [new.merges(index, *each) for each in inputs]
            for whole, block in pairs:
                hidden, totals, wanted = [], [], found.statistics.pop(whole)
                with trace_blocks([block]) as (trace,):
                    for x, layout in inputs:
                        layer(x, layout, new.bias)
                        hidden.append(trace.hidden.flatten(0, 1).float())
                        totals.append(trace.total().flatten(0, 1))
                errors = torch.cat(wanted.totals).float() - torch.cat(totals)
                weights = torch.cat(wanted.token_weights)
                refit_layer(get_last_linear(block), torch.cat(hidden), errors, weights)
            inputs = [(layer(x, layout, new.bias), layout) for x, layout in inputs]


# A student's sizes, first weights and loss. `distill` and `prune` differ only in a `Recipe`.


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


def design_student(old: EncoderConfig, recipe: Recipe, given: dict[str, Any]) -> EncoderConfig:
    """Chooses the student's sizes. The recipe's shares apply only when no size is given."""
    if given.keys() & {"max_tokens", "channel_attention"}:
        raise InputError("`max_tokens` and `channel_attention` stay the teacher's. Remove them.")
    defaults: dict[str, Any] = {"dropout": 0.0, "head_width": old.head_size}
    if not given.keys() & {"width", "layers", "heads", "ff_width"}:
        units = math.ceil(old.ff_width * recipe.units / UNIT_MULTIPLE) * UNIT_MULTIPLE
        defaults["ff_width"] = min(units, old.ff_width)
        if not old.biased:
            defaults["heads"] = max(1, round(old.heads * recipe.heads))
    elif "width" in given:
        old = old.model_copy(update={"head_width": None})
        del defaults["head_width"]
    if old.windows and isinstance(layers := given.get("layers"), int) and 0 < layers < old.layers:
        defaults["windows"] = [old.window(index) for index in choose_layers(old.layers, layers)]
    if recipe.only_cuts and old.merges and given.get("layers", old.layers) != old.layers:
        raise InputError("A model with `merges` must keep all its layers. Leave out --layers.")
    return override(old, defaults | given)


def build_student(teacher: Network, recipe: Recipe, settings: Settings) -> Network:
    """Builds the student, with the teacher's weights wherever they fit as they are."""
    config: Any = teacher.config
    encoder, model = design_student(config.encoder, recipe, settings["encoder"]), settings["model"]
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
            student.words.data = project_on_components(teacher.words.detach(), new.encoder.width)
        # Words that the data lacks would fall out of step with the trained ones.
        student.words.requires_grad_(new.encoder.width > old.encoder.width)


def project_on_components(table: torch.Tensor, count: int) -> torch.Tensor:
    """Projects [rows, width] on the `count` directions in which the rows differ most."""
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


class Lessons:
    """What teaching a student does with its kind of input. Images need nothing more."""

    pool = TEXT_POOL

    def __init__(self, task: Any, items: EncodedSet) -> None:
        self.task, self.items = task, items

    def group_copies(self) -> Array:
        """Groups copies among the encoded items, so that the unlabelled ones are compared too."""
        inputs = (rows.inputs.values() for rows in self.items.rows)
        return group_equal(hash(tuple(map(np.ndarray.tobytes, each))) for each in inputs)

    def make_augmentation(self, training: Array) -> Augment | None:
        return None

    def frame(self, batch: Batch) -> Batch:
        """Turns a batch of the graph's inputs into what the network inside the graph gets."""
        return batch

    def refit_heads(self, student: Network, training: Array, validation: Array) -> Task:
        """Gives the student's task. A detector or an exit that reads the encoder is fitted anew."""
        return cast(Task, self.task)


class SeriesLessons(Lessons):
    task: SeriesInput
    pool = SERIES_POOL

    def group_copies(self) -> Array:
        values = [rows.inputs["values"][0] for rows in self.items.rows]
        return group_series(values, self.items.targets)

    def make_augmentation(self, training: Array) -> Augment:
        """Makes an augmentation of raw values, which are what the teacher's graph reads."""
        inputs = [rows.inputs for rows in self.items.rows]
        for each in inputs:
            each["values"] = fill_gaps(each["values"][0], self.task.contract.mean)[None]
        series = ScaledSeries([each["values"][0] for each in inputs], self.items.targets)
        return Augmentation(SeriesTraining(), *series.differences(training))

    def frame(self, batch: Batch) -> Batch:
        values, lengths = (batch[name].cpu().numpy() for name in ("values", "lengths"))
        scaled = torch.from_numpy(scale_batch(values, lengths, self.task.contract))
        return batch | {"values": scaled.to(batch["values"].device)}


class TextLessons(Lessons):
    task: TextInput

    def group_copies(self) -> Array:
        ids = [rows.inputs["ids"][0].tolist() for rows in self.items.rows]
        texts = Corpus.from_texts(self.task.tokenizer.decode_batch(ids))
        return group_texts(texts, self.items.targets)

    def make_augmentation(self, training: Array) -> Augment:
        return splice

    def refit_heads(self, student: Network, training: Array, validation: Array) -> Task:
        network, old = cast(TextClassifier, student), self.task.contract
        items = TextSet(self.items.rows, self.items.targets)
        changes: dict[str, object] = {"exits_reason": ""}
        if network.detector:
            changes["novelty"] = add_detector(network, items, items.targets, training, validation)
        task = TextInput(override(old, changes), CLASSIFY, self.task.tokenizer)
        return add_exits(network, task, items, training, validation) if old.exits else task


LESSONS: dict[type[Task], type[Lessons]] = {SeriesInput: SeriesLessons, TextInput: TextLessons}


class StudentObjective(Objective):
    """Teaches a student its teacher's logits, on the data and on changed copies of it.

    The teacher's own graph answers each batch, which costs far less than torch would.
    """

    restore_best = False  # a teacher has usually seen the validation items, so they cannot choose

    def __init__(
        self,
        teacher: Model,
        lessons: Lessons,
        training: Array,
        validation: Array,
        config: StudentTraining,
    ) -> None:
        self.teacher, self.lessons, self.items, self.config = (
            teacher,
            lessons,
            lessons.items,
            config,
        )
        self.training, self.validation = training, validation
        self.epoch_items = min(len(training), config.epoch_items or len(training))
        self.steps_per_epoch = math.ceil(self.epoch_items / config.batch_size)
        self.augment = lessons.make_augmentation(training)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        indices = rng.permutation(self.training)[: self.epoch_items]
        groups = in_groups(indices, self.config.batch_size)
        return self.items.epoch(groups, self.lessons.pool, rng, self.augment)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        return self.error(network(self.lessons.frame(batch))["logits"].float(), batch)

    def error(self, logits: Tensor, batch: Batch) -> Tensor:
        inputs = {name: batch[name].cpu().numpy() for name in self.items.rows[0].inputs}
        whole = self.teacher.task.contract.set_depth(Rows(inputs, len(logits), 0), NO_EXIT)
        wanted = torch.from_numpy(self.teacher.run_graph(whole.inputs)["logits"]).to(logits.device)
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
            logits = network(self.lessons.frame(batch))["logits"]
            loss += self.error(logits, batch).item() * len(group)
            right += (logits.argmax(1) == batch["targets"]).sum().item()
        return {"loss": loss / count, "accuracy": right / count}


# Trains a smaller classifier from a bundle's answers, and measures what it gained and lost.


VALIDATION_SHARE, VALIDATION_ITEMS = 0.1, 500  # whichever is fewer
SURVEYED_TOKENS = 12_000
NARROWEST_MIXED = 256  # bfloat16 only slows narrower encoders


def open_teacher(path: Path) -> Model:
    teacher = load(path, device="cpu", threads=torch.get_num_threads())
    if teacher.task.route != "classify":
        raise InputError(
            f"{path} is a {teacher.task.serves}, and only classifiers can be made smaller. "
            "Train one with smaller sizes under [encoder] instead."
        )
    if teacher.task.contract.thresholds:
        raise InputError(
            f"{path} is a multi-label model, which cannot be made smaller. "
            "Train one with smaller sizes under [encoder] instead."
        )
    kind, config = map(teacher.bundle.manifest.architecture.__getitem__, ("kind", "config"))
    if kind == "swin_classifier" or config.get("local_rotary_base") or config.get("deberta"):
        raise InputError(
            f"{path} is a Swin, DeBERTa or ModernBERT model, which cannot be made smaller."
        )
    return teacher


def read_labelled(teacher: Model, file: Path, reading: Reading) -> LabelledItems:
    """Reads labelled items, with the labels spelled as the teacher spells them."""
    found, known = read_items(teacher.task, file, reading), teacher.task.contract.labels
    labels = respell(found.labels, known)
    if unknown := order_labels(set(labels) - set(known)):
        raise InputError(
            f"{file} has the labels {quote_value(unknown)}, and the model's are "
            f"{quote_value(list(known))}. Spell them as the model does, or remove those items."
        )
    return LabelledItems(found.items, labels)


def encode_accepted(teacher: Model, pieces: Iterable[Inputs[Any]]) -> dict[int, Rows]:
    """Encodes the items, by index. Those that the teacher refuses are reported and left out."""
    rows: dict[int, Rows] = {}
    refusals: list[str] = []
    for inputs in pieces:
        found = cast(Input, teacher.task).item_rows(inputs)
        rows |= {inputs.roster.first + place: each for place, each in found.items()}
        refusals += inputs.roster.errors.values()
    if refusals and not rows:
        raise InputError(f"The model accepts no item of the file, such as {refusals[0]}")
    if refusals:
        progress.print(f"Leaving out {len(refusals):,} item(s), such as {refusals[0]}")
    return rows


def choose_training(
    recipe: Recipe, width: int, items: int, given: Mapping[str, Any]
) -> StudentTraining:
    has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    defaults = StudentTraining(
        batch_size=16 if items < 400 else 32,
        learning_rate=recipe.learning_rate * min(1, 64 / width),
        schedule="linear",
        warmup=0.05,
        mixed_precision=has_bfloat16 and width >= NARROWEST_MIXED,
        epoch_items=recipe.epoch_items,
    )
    config = override(defaults, given)
    batches = math.ceil(min(items, config.epoch_items or items) / config.batch_size)
    return override(override(config, {"epochs": math.ceil(recipe.fewest_updates / batches)}), given)


def batch_by_length(items: EncodedSet, indices: Array) -> list[Batch]:
    """Batches the first of these items, up to about `SURVEYED_TOKENS`, one length a batch."""
    tokens = np.cumsum([items.rows[index].width for index in indices])
    ordered = items.by_length(indices[: np.searchsorted(tokens, SURVEYED_TOKENS) + 1])
    changes = np.flatnonzero(np.diff(items.lengths[ordered])) + 1
    return [items.batch(group) for group in np.split(ordered, changes)]


class StudentTrainer(Trainer):
    objective: StudentObjective

    def __init__(
        self,
        teacher: Model,
        labelled: LabelledItems,
        unlabelled: Iterable[Inputs[Any]],
        recipe: Recipe,
        settings: Settings,
    ) -> None:
        original, given = load_network(teacher.bundle), settings["training"]
        if isinstance(original, TextClassifier):
            original.set_exits([])
        seed = override(StudentTraining(), given).seed
        torch.manual_seed(seed)
        self.network = build_student(original, recipe, settings)
        self.parent, self.items = teacher.bundle, labelled.items
        self.task, self.source = teacher.task, teacher.bundle.manifest.source

        known = encode_accepted(teacher, self.task.parse_in_pieces(labelled.items))
        unknown = encode_accepted(teacher, unlabelled)
        classes = {label: index for index, label in enumerate(teacher.task.contract.labels)}
        targets = np.array([classes[labelled.labels[index]] for index in known], np.int64)
        share = min(VALIDATION_SHARE, VALIDATION_ITEMS / len(targets))
        targets = np.append(targets, np.full(len(unknown), UNLABELLED))
        items = EncodedSet([*known.values(), *unknown.values()], targets)
        lessons = LESSONS.get(type(self.task), Lessons)(self.task, items)
        report_copies(groups := lessons.group_copies())
        validation = stratified_split(targets[: len(known)], share, seed, groups[: len(known)])[1]
        training = np.flatnonzero(~np.isin(groups, groups[validation]))
        progress.print(
            f"{len(known):,} labelled and {len(unknown):,} unlabelled items; "
            f"{len(validation):,} are held out for validation."
        )
        self.holdout = None  # the labelled items that the student is not trained on
        if len(held := np.array(list(known))[validation]):
            self.holdout = labelled.take(held)

        width = get_encoder(self.network).config.width
        self.config = config = choose_training(recipe, width, len(training), given)
        samples = batch_by_length(items, np.random.default_rng(seed).permutation(training))
        mixed = config.mixed_precision and config.device == "cpu"
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            inherit_weights(original, self.network, [lessons.frame(each) for each in samples])
        self.objective = StudentObjective(teacher, lessons, training, validation, config)
        bundle = teacher.bundle
        origin = {"model": bundle.name, "version": bundle.version, "method": recipe.name}
        self.facts = {"items": len(training), "teacher": origin}

    def learned_items(self) -> Examples:
        return self.items

    def train(self, out: Path) -> Trained:
        log = fit(self.network, self.objective, self.config, resume_in=out, keep_resume_file=True)
        objective = self.objective
        task = objective.lessons.refit_heads(self.network, objective.training, objective.validation)
        return Trained(task, self.holdout, log, self.facts)


TIMED_TOKENS = 4000
TURNS = 5


def time_models(models: Sequence[Model], items: Sequence[object]) -> list[float]:
    """Measures each model's CPU time from one raw item to its answer. The models take turns."""
    tokens = np.cumsum([rows.width for rows in models[0].task.first_rows(items)])
    items = items[: int(np.searchsorted(tokens, TIMED_TOKENS)) + 1]

    def turn(model: Model) -> float:
        start = time.thread_time()
        model.ask(model.task.route, items)
        return 1e3 * (time.thread_time() - start) / len(items)

    turns = [[turn(model) for model in models] for _ in range(TURNS)]
    return [statistics.median(each) for each in zip(*turns, strict=True)]


def measure_megabytes(bundle: Bundle) -> float:
    files = find_graph(bundle, "cpu", "auto").files
    return sum((bundle.folder / name).stat().st_size for name in files) / 1e6


def compare(before: Bundle, after: Bundle, holdout: LabelledItems | None) -> str:
    """Tabulates size, speed and scores of each bundle's default CPU graph, on one thread."""
    bundles = before, after
    models = [load(each.folder, device="cpu", threads=1) for each in bundles]
    encoders = [each.manifest.architecture["config"]["encoder"] for each in bundles]
    rows = [["", "before", "after", ""]]
    for name in ("layers", "width", "heads", "ff_width"):
        rows.append([name, *(str(encoder[name]) for encoder in encoders), ""])
    rows.append(["precision", *(model.session.precision for model in models), ""])
    old, new = map(measure_megabytes, bundles)
    rows.append(["MB", f"{old:.3g}", f"{new:.3g}", f"{new / old:.0%} of the size"])
    old, new = time_models(models, holdout.spread(256) if holdout else models[0].task.probes())
    rows.append(["ms an item", f"{old:.3g}", f"{new:.3g}", f"{old / new:.2f} times as fast"])
    if holdout:
        answers = [predict_labels(model, holdout) for model in models]
        for metric in (accuracy, macro_f1):
            name, (old, new) = metric.__name__, map(metric, answers)
            rows.append([name, f"{old:.4f}", f"{new:.4f}", f"{100 * (new - old):+.2f} points"])
        same = np.equal(*(each.predicted for each in answers)).mean()
        rows.append(["same label", "", f"{same:.4f}", f"of {len(holdout.items):,} items"])
    return "\n".join("{:<12}{:>10}{:>10}   {}".format(*row).rstrip() for row in rows)
