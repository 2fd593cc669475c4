"""Trains a smaller classifier from a bundle's answers, for `seqserve distill` and `prune`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from seqserve.data.console import progress
from seqserve.data.errors import InputError, brief
from seqserve.model import Model, load
from seqserve.routes.classify.holdout import LabelledHoldout, order_labels, respell
from seqserve.routes.task import Options
from seqserve.runtime.bundle import Bundle
from seqserve.runtime.plan import Rows
from seqserve.tables.options import Reading

from ...export.bundle import export_bundle, load_network
from ..classes import stratified_split
from ..loop import fit
from ..resume import clear_checkpoints
from ..settings import Settings, override
from .objective import UNLABELLED, Lessons, StudentObjective, StudentTraining
from .prune import encoder_of
from .student import Recipe, build_student, inherit

VALIDATION_SHARE, VALIDATION_ITEMS = 0.1, 500  # whichever is fewer
SURVEYED_TOKENS = 12_000
NARROWEST_MIXED = 256  # bfloat16 only slows narrower encoders


def open_teacher(path: Path) -> Model:
    teacher = load(path, device="cpu", threads=torch.get_num_threads())
    if teacher.task.route != "classify":
        raise InputError(
            f"{path} is a forecaster, and only classifiers can be made smaller. "
            "Train one with smaller sizes under [encoder] instead."
        )
    return teacher


def read_labelled(teacher: Model, file: Path, reading: Reading) -> LabelledHoldout:
    """With the labels spelled as the teacher spells them."""
    found, known = teacher.task.read_holdout(file, reading), teacher.task.contract.labels
    assert isinstance(found, LabelledHoldout)
    labels = respell(found.labels, known)
    if unknown := order_labels(set(labels) - set(known)):
        raise InputError(
            f"{file} has the labels {brief(unknown)}, and the model's are {brief(list(known))}. "
            "Spell them as the model does, or remove those items."
        )
    return LabelledHoldout(found.items, labels)


def prepare(teacher: Model, items: Sequence[object]) -> dict[int, Rows]:
    """By each item's place. Those that the teacher refuses are reported and left out."""
    rows, refusals = {}, []
    for place, item in enumerate(items):
        try:
            rows[place] = teacher.task.prepare(item, Options()).rows
        except InputError as error:
            refusals.append(f"item {place + 1}: {error}")
    if refusals and not rows:
        raise InputError(f"The model accepts no item of the file, such as {refusals[0]}")
    if refusals:
        progress.print(f"Leaving out {len(refusals):,} item(s), such as {refusals[0]}")
    return {place: each for place, each in rows.items() if each}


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


def train_student(
    teacher: Model,
    labelled: LabelledHoldout,
    unlabelled: Sequence[object],
    out: Path,
    *,
    recipe: Recipe,
    settings: Settings,
) -> tuple[Bundle, LabelledHoldout | None]:
    """The new bundle, and the labelled items that the student was not trained on."""
    original, given = load_network(teacher.bundle), settings["training"]
    seed = override(StudentTraining(), given).seed
    torch.manual_seed(seed)
    student = build_student(original, recipe, settings)

    known, unknown = prepare(teacher, labelled.items), prepare(teacher, unlabelled)
    places = {label: place for place, label in enumerate(teacher.task.contract.labels)}
    targets = np.array([places[labelled.labels[place]] for place in known], np.int64)
    share = min(VALIDATION_SHARE, VALIDATION_ITEMS / len(targets))
    training, validation = stratified_split(targets, share, seed)
    training = np.concatenate([training, len(known) + np.arange(len(unknown))])
    lessons = Lessons(
        [*known.values(), *unknown.values()], np.append(targets, np.full(len(unknown), UNLABELLED))
    )
    progress.print(
        f"{len(known):,} labelled and {len(unknown):,} unlabelled items; "
        f"{len(validation):,} are held out for validation."
    )

    config = training_config(recipe, encoder_of(student).config.width, len(training), given)
    samples = lessons.unpadded(np.random.default_rng(seed).permutation(training), SURVEYED_TOKENS)
    mixed = config.mixed_precision and config.device == "cpu"
    with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        inherit(original, student, samples)
    del original
    objective = StudentObjective(teacher, lessons, training, validation, config)
    history = fit(student, objective, config, checkpoint=out, keep_checkpoint=True)

    held, holdout = np.array(list(known))[validation], None
    if len(held):
        items, labels = (
            [each[place] for place in held] for each in (labelled.items, labelled.labels)
        )
        holdout = LabelledHoldout(items, labels)  # type: ignore[arg-type]
    bundle = teacher.bundle
    origin = {"model": bundle.name, "version": bundle.version, "method": recipe.name}
    record = history.describe(config) | {"items": len(training), "teacher": origin}
    source = bundle.manifest.source
    made = export_bundle(
        student, teacher.task, out, holdout=holdout, training=record, source=source
    )
    clear_checkpoints(out)
    return made, holdout
