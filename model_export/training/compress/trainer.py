"""Trains a smaller classifier from a bundle's answers, and measures what it gained and lost."""

import math
import statistics
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from seqserve.core.arrays import Array
from seqserve.core.console import progress
from seqserve.core.errors import InputError, brief
from seqserve.core.items import Inputs
from seqserve.encoder.classify import CLASSIFY
from seqserve.encoder.input import Input
from seqserve.encoder.text import TextInput
from seqserve.evaluate.items import LabelledItems, order_labels, predict_labels, read_items, respell
from seqserve.evaluate.metrics import accuracy, macro_f1
from seqserve.io.options import Reading
from seqserve.model import Model, load
from seqserve.runtime.bundle import Bundle
from seqserve.runtime.plan import Rows
from seqserve.runtime.session import find_graph
from seqserve.task import Task

from ...export.bundle import load_network
from ...models.text_classifier import TextClassifier
from ..batching import Batch, EncodedSet
from ..loop import fit
from ..settings import Settings, override
from ..splits import group_equal, group_series, group_texts, report_copies, stratified_split
from ..text.objective import TextSet, add_detector
from ..trainer import Trained, Trainer
from .prune import encoder_of
from .student import (
    UNLABELLED,
    Recipe,
    StudentObjective,
    StudentTraining,
    build_student,
    inherit_weights,
    network_inputs,
)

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
    if teacher.bundle.manifest.architecture["kind"] == "swin_classifier" or (
        teacher.bundle.manifest.architecture["config"].get("local_rotary_base")
    ):
        raise InputError(f"{path} is a Swin or ModernBERT model, which cannot be made smaller.")
    return teacher


def read_labelled(teacher: Model, file: Path, reading: Reading) -> LabelledItems:
    """Reads labelled items, with the labels spelled as the teacher spells them."""
    found, known = read_items(teacher.task, file, reading), teacher.task.contract.labels
    labels = respell(found.labels, known)
    if unknown := order_labels(set(labels) - set(known)):
        raise InputError(
            f"{file} has the labels {brief(unknown)}, and the model's are {brief(list(known))}. "
            "Spell them as the model does, or remove those items."
        )
    return LabelledItems(found.items, labels)


def accepted_rows(teacher: Model, pieces: Iterable[Inputs[Any]]) -> dict[int, Rows]:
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


def training_config(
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


def unpadded_batches(items: EncodedSet, indices: Array) -> list[Batch]:
    """The first of these items, up to about `SURVEYED_TOKENS`, in batches of one length each."""
    tokens = np.cumsum([items.rows[index].width for index in indices])
    ordered = items.by_length(indices[: np.searchsorted(tokens, SURVEYED_TOKENS) + 1])
    changes = np.flatnonzero(np.diff(items.lengths[ordered])) + 1
    return [items.batch(group) for group in np.split(ordered, changes)]


def group_copies(task: Task, items: EncodedSet) -> Array:
    """Groups copies among encoded items, so that the unlabelled ones are compared too."""
    inputs = [rows.inputs for rows in items.rows]
    if isinstance(task, TextInput):
        texts = task.tokenizer.decode_batch([each["ids"][0].tolist() for each in inputs])
        return group_texts([{"text": text} for text in texts], items.targets)
    if task.field == "sequences":
        return group_series([each["values"][0] for each in inputs], items.targets)
    return group_equal(hash(tuple(map(np.ndarray.tobytes, each.values()))) for each in inputs)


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
        seed = override(StudentTraining(), given).seed
        torch.manual_seed(seed)
        self.network = build_student(original, recipe, settings)
        self.parent, self.items = teacher.bundle, labelled.items
        self.task, self.source = teacher.task, teacher.bundle.manifest.source

        known = accepted_rows(teacher, self.task.parse_in_pieces(labelled.items))
        unknown = accepted_rows(teacher, unlabelled)
        classes = {label: index for index, label in enumerate(teacher.task.contract.labels)}
        targets = np.array([classes[labelled.labels[index]] for index in known], np.int64)
        share = min(VALIDATION_SHARE, VALIDATION_ITEMS / len(targets))
        targets = np.append(targets, np.full(len(unknown), UNLABELLED))
        items = EncodedSet([*known.values(), *unknown.values()], targets)
        report_copies(groups := group_copies(self.task, items))
        validation = stratified_split(targets[: len(known)], share, seed, groups[: len(known)])[1]
        training = np.flatnonzero(~np.isin(groups, groups[validation]))
        progress.print(
            f"{len(known):,} labelled and {len(unknown):,} unlabelled items; "
            f"{len(validation):,} are held out for validation."
        )
        self.holdout = None  # the labelled items that the student is not trained on
        if len(held := np.array(list(known))[validation]):
            labels = [labelled.labels[index] for index in held]
            self.holdout = LabelledItems([labelled.items[index] for index in held], labels)

        width = encoder_of(self.network).config.width
        self.config = config = training_config(recipe, width, len(training), given)
        samples = unpadded_batches(items, np.random.default_rng(seed).permutation(training))
        mixed = config.mixed_precision and config.device == "cpu"
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            inherit_weights(
                original, self.network, [network_inputs(self.task, each) for each in samples]
            )
        self.objective = StudentObjective(teacher, items, training, validation, config)
        bundle = teacher.bundle
        origin = {"model": bundle.name, "version": bundle.version, "method": recipe.name}
        self.facts = {"items": len(training), "teacher": origin}

    def learned_items(self) -> Iterable[object]:
        return self.items

    def train(self, out: Path) -> Trained:
        log = fit(self.network, self.objective, self.config, resume_in=out, keep_resume_file=True)
        task, network, objective = self.task, self.network, self.objective
        if isinstance(task, TextInput) and isinstance(network, TextClassifier) and network.detector:
            # A series model's detector reads the signal, and so is kept. This reads the embedding.
            items, parts = objective.items, (objective.training, objective.validation)
            novelty = add_detector(
                network, TextSet(items.rows, items.targets), items.targets, *parts
            )
            task = TextInput(
                override(task.contract, {"novelty": novelty}), CLASSIFY, task.tokenizer
            )
        return Trained(task, self.holdout, log, self.facts)


TIMED_TOKENS = 4000
TURNS = 5


def time_models(models: Sequence[Model], items: Sequence[object]) -> list[float]:
    """Each model's CPU time for one item, from raw item to answer. The models take turns."""
    tokens = np.cumsum([rows.width for rows in models[0].task.first_rows(items)])
    items = items[: int(np.searchsorted(tokens, TIMED_TOKENS)) + 1]

    def turn(model: Model) -> float:
        start = time.thread_time()
        model.ask(model.task.route, items)
        return 1e3 * (time.thread_time() - start) / len(items)

    turns = [[turn(model) for model in models] for _ in range(TURNS)]
    return [statistics.median(each) for each in zip(*turns, strict=True)]


def graph_megabytes(bundle: Bundle) -> float:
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
    old, new = map(graph_megabytes, bundles)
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
