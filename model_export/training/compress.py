"""`distill` and `prune`: a smaller classifier learns a bundle's answers, and is compared with it.

The two differ only in their `Recipe`.
"""

import math
import statistics
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from seqserve.core.arrays import Array
from seqserve.core.console import progress, results
from seqserve.core.errors import InputError, quote_value
from seqserve.core.items import Corpus, Inputs
from seqserve.core.signals import fill_gaps
from seqserve.encoder.classify import CLASSIFY
from seqserve.encoder.image import ImageFiles
from seqserve.encoder.input import NO_EXIT, Input
from seqserve.encoder.series import SeriesInput
from seqserve.encoder.text import TextInput
from seqserve.evaluate.items import ClassHoldout, order_labels, respell
from seqserve.evaluate.learned import digest_items
from seqserve.evaluate.metrics import accuracy, macro_f1
from seqserve.io.options import Reading, Source
from seqserve.model import Model, load
from seqserve.runtime.bundle import Bundle
from seqserve.runtime.plan import Rows
from seqserve.runtime.session import find_graph
from seqserve.task import Task

from ..blocks import EncoderConfig
from ..export.bundle import load_network
from ..graph.framing import scale_batch
from ..models.network import Network, copy_weights
from ..models.text import TextClassifier
from .job import Job, Settings, TrainingConfig, override
from .loop import Batch, EncodedSet, ItemObjective, fit, in_groups, to_device
from .pruning import choose_layers, prune_into, why_not_prunable
from .series.data import ScaledSeries
from .series.objective import SERIES_POOL, Augmentation, SeriesTraining
from .splits import group_equal, group_series, group_texts, report_copies, stratified_split
from .text.exits import add_exits
from .text.objective import add_detector
from .trainer import Trained

UNIT_MULTIPLE = 32  # the kernels pad a layer's outputs to this
VALIDATION_SHARE, VALIDATION_ITEMS = 0.1, 500  # whichever is fewer
SURVEYED_TOKENS = 12_000
NARROWEST_MIXED = 256  # bfloat16 only slows narrower encoders
UNLABELLED = -100  # the target that cross-entropy ignores
SPLICED = 0.5  # share of the texts
TIMED_TOKENS, TURNS = 4000, 5


class StudentTraining(TrainingConfig):
    temperature: PositiveFloat = 4.0  # softens both models' probabilities
    label_weight: float = Field(0.1, ge=0, le=1)  # the labels' share of the loss
    epoch_items: PositiveInt | None = None  # each epoch draws at most this many


class Recipe(NamedTuple):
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


def build_student(
    teacher: Any, kind: type["Lessons"], recipe: Recipe, settings: Settings
) -> Network:
    """Builds the student, with the teacher's weights wherever they fit as they are."""
    config, given = teacher.config, settings["model"]
    encoder = design_student(config.encoder, recipe, settings["encoder"])
    if recipe.only_cuts and (reason := why_not_prunable(config.encoder, encoder)):
        raise InputError(f"This cannot be pruned: {reason}. `seqserve distill` takes any shape.")
    if fixed := sorted(given.keys() - (() if recipe.only_cuts else kind.settings)):
        raise InputError(f"`{fixed[0]}` stays as the teacher has it. Remove it from [model].")
    changes = {} if recipe.only_cuts else kind.design_model(config, encoder, given)
    student: Network = type(teacher)(override(config, changes | {"encoder": encoder}))
    copy_weights(teacher, student)
    return student


class Lessons(ItemObjective[Network]):
    """Teaches a student its teacher's logits, on the data and on changed copies of it.

    The teacher's own graph answers each batch, which costs far less than torch would. Series and
    texts have subclasses, and images need none.
    """

    items: EncodedSet
    restore_best = False  # a teacher has usually seen the validation items, so they cannot choose
    settings: tuple[str, ...] = ()  # under [model], which a distilled student may change

    def __init__(
        self,
        teacher: Model,
        items: EncodedSet,
        training: Array,
        validation: Array,
        config: StudentTraining,
    ) -> None:
        super().__init__(items, training, config.batch_size)
        self.teacher, self.validation, self.config = teacher, validation, config
        self.steps_per_epoch = math.ceil(len(training[: config.epoch_items]) / config.batch_size)

    @staticmethod
    def design_model(old: Any, encoder: EncoderConfig, given: dict[str, Any]) -> dict[str, Any]:
        """Chooses what differs from the teacher's config in a distilled student of this encoder."""
        return {}

    @staticmethod
    def group_copies(task: Any, items: EncodedSet) -> Array:
        """Groups copies among the encoded items, so that the unlabelled ones are compared too."""
        inputs = (rows.inputs.values() for rows in items.rows)
        return group_equal(hash(tuple(map(np.ndarray.tobytes, each))) for each in inputs)

    def frame(self, batch: Batch) -> Batch:
        """Turns a batch of the graph's inputs into what the network inside the graph gets."""
        return batch

    def inherit_weights(self, teacher: Any, student: Any) -> None:
        """Prunes the teacher's encoder into the student's, if their shapes allow it."""
        config, shapes = self.config, {n: each.shape for n, each in teacher.state_dict().items()}
        stem = {n: each.shape for n, each in student.state_dict().items() if n.startswith("stem.")}
        same_stem = stem.items() <= shapes.items()
        if not same_stem or why_not_prunable(teacher.config.encoder, student.config.encoder):
            return
        progress.print("Choosing the heads and units to keep")
        order = np.random.default_rng(config.seed).permutation(self.training)
        samples = [self.frame(each) for each in batch_by_length(self.items, order)]
        mixed = config.mixed_precision and config.device == "cpu"
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            prune_into(teacher, student, samples)

    def refit_heads(self, student: Any) -> Task:
        """Gives the student's task. A detector or an exit that reads the encoder is fitted anew."""
        return self.teacher.task

    def draw_groups(self, rng: np.random.Generator) -> list[Array]:
        return in_groups(rng.permutation(self.training)[: self.config.epoch_items], self.batch_size)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        return self.error(network(self.frame(batch))["logits"].float(), batch)

    def error(self, logits: Tensor, batch: Batch) -> Tensor:
        rows = Rows(self.items.graph_inputs(batch), len(logits), 0)
        whole = self.teacher.task.contract.set_depth(rows, NO_EXIT)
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
        for group in in_groups(self.items.by_length(self.validation), self.batch_size):
            batch = to_device(self.items.batch(group), network)
            logits = network(self.frame(batch))["logits"]
            loss += self.error(logits, batch).item() * len(group)
            right += (logits.argmax(1) == batch["targets"]).sum().item()
        return {"loss": loss / count, "accuracy": right / count}


class SeriesLessons(Lessons):
    """Augments raw values, which are what the teacher's graph reads."""

    pool = SERIES_POOL
    settings = ("stem_width", "dilations", "filters")  # others would change what it reads

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        inputs = [rows.inputs for rows in self.items.rows]
        for each in inputs:
            each["values"] = fill_gaps(each["values"][0], self.teacher.task.contract.mean)[None]
        series = ScaledSeries([each["values"][0] for each in inputs], self.items.targets)
        self.augmentation = Augmentation(SeriesTraining(), *series.measure_changes(self.training))

    @staticmethod
    def design_model(old: Any, encoder: EncoderConfig, given: dict[str, Any]) -> dict[str, Any]:
        """Halves the stem and drops the bank, in which a series model spends most of its time."""
        if given.get("filters", 0) not in (0, old.filters):
            raise InputError(f"`filters` takes 0, or the teacher's {old.filters}.")
        return {"filters": 0, "stem_width": max(2, old.stem_width // 4 * 2)} | given

    @staticmethod
    def group_copies(task: SeriesInput, items: EncodedSet) -> Array:
        return group_series([rows.inputs["values"][0] for rows in items.rows], items.targets)

    def augment(self, batch: Batch, rng: np.random.Generator) -> Batch:
        return self.augmentation(batch, rng)

    def frame(self, batch: Batch) -> Batch:
        values, lengths = (batch[name].cpu().numpy() for name in ("values", "lengths"))
        scaled = torch.from_numpy(scale_batch(values, lengths, self.teacher.task.contract))
        return batch | {"values": scaled.to(batch["values"].device)}


class TextLessons(Lessons):
    @staticmethod
    def design_model(old: Any, encoder: EncoderConfig, given: dict[str, Any]) -> dict[str, Any]:
        # A new head on vectors of length 1 would learn too slowly.
        return {} if encoder.width == old.encoder.width else {"normalize": False}

    @staticmethod
    def group_copies(task: TextInput, items: EncodedSet) -> Array:
        ids = [rows.inputs["ids"][0].tolist() for rows in items.rows]
        return group_texts(Corpus.from_texts(task.tokenizer.decode_batch(ids)), items.targets)

    def augment(self, batch: Batch, rng: np.random.Generator) -> Batch:
        return splice_texts(batch, rng)

    def inherit_weights(self, teacher: TextClassifier, student: TextClassifier) -> None:
        """Also gives a narrower student the principal components of the teacher's words."""
        super().inherit_weights(teacher, student)
        old, new = (each.config.encoder.width for each in (teacher, student))
        if new < old:
            centred = teacher.words.detach() - teacher.words.detach().mean(0)
            directions = torch.linalg.eigh(centred.T @ centred).eigenvectors
            student.words.data = centred @ directions[:, -new:]
        # Words that the data lacks would fall out of step with the trained ones.
        student.words.requires_grad_(new > old)

    def refit_heads(self, student: TextClassifier) -> Task:
        old, items = cast(TextInput, self.teacher.task), self.items
        parts = self.training, self.validation
        changes: dict[str, object] = {"exits_reason": ""}
        if student.detector:
            changes["novelty"] = add_detector(student, items, items.targets, *parts)
        task = TextInput(override(old.contract, changes), CLASSIFY, old.tokenizer)
        return add_exits(student, task, items, *parts) if old.contract.exits else task


LESSONS: dict[type[Task], type[Lessons]] = {SeriesInput: SeriesLessons, TextInput: TextLessons}


def splice_texts(batch: Batch, rng: np.random.Generator) -> Batch:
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


def open_teacher(path: str) -> Model:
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


def read_labelled(teacher: Model, file: Source, reading: Reading) -> ClassHoldout:
    """Reads labelled items, with the labels spelled as the teacher spells them."""
    found, known = ClassHoldout.read(teacher.task, file, reading), teacher.task.contract.labels
    labels = respell(found.labels, known)
    if unknown := order_labels(set(labels) - set(known)):
        raise InputError(
            f"{file} has the labels {quote_value(unknown)}, and the model's are "
            f"{quote_value(list(known))}. Spell them as the model does, or remove those items."
        )
    return ClassHoldout(found.items, labels)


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


def choose_training(job: Job, recipe: Recipe, width: int, items: int) -> StudentTraining:
    has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    defaults = StudentTraining(
        batch_size=16 if items < 400 else 32,
        learning_rate=recipe.learning_rate * min(1, 64 / width),
        schedule="linear",
        warmup=0.05,
        mixed_precision=has_bfloat16 and width >= NARROWEST_MIXED,
        epoch_items=recipe.epoch_items,
    )
    config = job.configure(defaults)
    batches = math.ceil(min(items, config.epoch_items or items) / config.batch_size)
    return job.configure(defaults, epochs=math.ceil(recipe.fewest_updates / batches))


def batch_by_length(items: EncodedSet, indices: Array) -> list[Batch]:
    """Batches the first of these items, up to about `SURVEYED_TOKENS`, one length a batch."""
    tokens = np.cumsum([items.rows[index].width for index in indices])
    ordered = items.by_length(indices[: np.searchsorted(tokens, SURVEYED_TOKENS) + 1])
    changes = np.flatnonzero(np.diff(items.lengths[ordered])) + 1
    return [items.batch(group) for group in np.split(ordered, changes)]


def train_student(job: Job, teacher: Model, recipe: Recipe, unlabelled: Path | None) -> Trained:
    labelled, task = read_labelled(teacher, job.table, job.reading), teacher.task
    original, seed = load_network(teacher.bundle), job.configure(StudentTraining()).seed
    if isinstance(original, TextClassifier):
        original.set_exits([])
    torch.manual_seed(seed)
    kind = LESSONS.get(type(task), Lessons)
    student = build_student(original, kind, recipe, job.settings)

    known = encode_accepted(teacher, task.parse_in_pieces(labelled.items))
    without_label = job.reading.model_copy(update={"label": None})
    unknown = encode_accepted(teacher, task.read(unlabelled, without_label) if unlabelled else ())
    classes = {label: index for index, label in enumerate(task.contract.labels)}
    targets = np.array([classes[labelled.labels[index]] for index in known], np.int64)
    share = min(VALIDATION_SHARE, VALIDATION_ITEMS / len(targets))
    rows = [*known.values(), *unknown.values()]
    items = EncodedSet(rows, np.append(targets, np.full(len(unknown), UNLABELLED)))
    report_copies(groups := kind.group_copies(task, items))
    validation = stratified_split(targets, share, seed, groups[: len(known)])[1]
    training = np.flatnonzero(~np.isin(groups, groups[validation]))
    progress.print(
        f"{len(known):,} labelled and {len(unknown):,} unlabelled items; "
        f"{len(validation):,} are held out for validation."
    )

    config = choose_training(job, recipe, cast(Any, student.config).encoder.width, len(training))
    lessons = kind(teacher, items, training, validation, config)
    lessons.inherit_weights(original, student)
    log, bundle = fit(student, lessons, config, job.out), teacher.bundle
    origin = {"model": bundle.name, "version": bundle.version, "method": recipe.name}
    facts = {"items": len(training), "teacher": origin, "labels": list(classes)}
    holdout = labelled.take(np.array(list(known))[validation]) if len(validation) else None
    task = lessons.refit_heads(student)
    learned = None if isinstance(labelled.items, ImageFiles) else digest_items(labelled.items)
    return Trained(
        student, task, config, log, facts, holdout, learned, bundle.manifest.source, bundle
    )


def compress_model(job: Job, recipe: Recipe, unlabelled: Path | None, promote: bool) -> None:
    """Makes a student of the job's `base`, and prints how the two compare."""
    assert job.base and job.out
    teacher = open_teacher(job.base)
    scored = read_labelled(teacher, job.test, job.test_reading) if job.test else None
    trained = train_student(job, teacher, recipe, unlabelled)
    bundle = trained.export(job.out, promote=promote)
    held = cast(ClassHoldout | None, trained.holdout)
    results.print(bundle.folder)
    results.print(tabulate_comparison(teacher.bundle, bundle, scored or held))
    if held and not scored:
        progress.print(
            "These scores are from held-out items of FILE. If the first model was trained on them, "
            "they flatter it: --test gives a fair comparison."
        )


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


def tabulate_comparison(before: Bundle, after: Bundle, holdout: ClassHoldout | None) -> str:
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
    items = list(holdout.spread(256)) if holdout else models[0].task.probes()
    old, new = time_models(models, items)
    rows.append(["ms an item", f"{old:.3g}", f"{new:.3g}", f"{old / new:.2f} times as fast"])
    if holdout:
        answers = [holdout.predict(model) for model in models]
        for metric in (accuracy, macro_f1):
            name, (old, new) = metric.__name__, map(metric, answers)
            rows.append([name, f"{old:.4f}", f"{new:.4f}", f"{100 * (new - old):+z.2f} points"])
        same = np.equal(*(each.predicted for each in answers)).mean()
        rows.append(["same label", "", f"{same:.4f}", f"of {len(holdout.items):,} items"])
    return "\n".join("{:<12}{:>10}{:>10}   {}".format(*row).rstrip() for row in rows)
