"""With few texts for each class: only a head is fitted, and cross-validation calibrates it."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from seqserve.core.arrays import Array
from seqserve.core.console import progress
from seqserve.encoder.classify.text.task import TextTask

from ...models.text_classifier import TextClassifier
from ..novelty import stratified_folds
from ..targets import Calibration, Targets
from .head import FOLDS, fit_head, out_of_fold, plain_loss
from .novelty import fit_text_novelty
from .objective import embed_texts

WORD_BREAK = re.compile(r"[_\-./]+|(?<=[a-z])(?=[A-Z])")


def with_label_names(
    network: TextClassifier, task: TextTask, features: Tensor, targets: Targets
) -> tuple[Tensor, Array]:
    """The features and targets, with each label's name as one more example of it."""
    names = [WORD_BREAK.sub(" ", name).strip() or name for name in targets.names]
    own = np.eye(len(names), dtype=bool) if targets.multi_label else np.arange(len(names))
    found = embed_texts(network, task, names)
    return torch.cat([features, found]), np.concatenate([targets.values, own])


def fit_on_few(
    network: TextClassifier,
    task: TextTask,
    items: Sequence[Mapping[str, str]],
    targets: Targets,
    seed: int,
) -> tuple[Calibration, tuple[float, ...]]:
    """Fits the head and the detector on every item. Gives the calibration and the `novelty`."""
    progress.print("Fitting a head on the frozen encoder. To fine-tune it too, give --epochs.")
    strata, features = targets.strata, embed_texts(network, task, items)
    # Leaving out a class's only item says nothing about the fit that has it.
    held = np.flatnonzero(np.bincount(strata)[strata] > 1)
    folds = [held[fold] for fold in stratified_folds(strata[held], FOLDS, seed)]

    choices = [(features, targets.values)]
    if targets.serves == "classifier":  # `card_lost` says as much as an example, and `3` nothing
        choices.append(with_label_names(network, task, features, targets))
    tried = [out_of_fold(*choice, targets, folds)[held] for choice in choices]
    scales = [targets.best_scale(logits, held) for logits in tried]
    misfits = [targets.misfit(s * logits, held) for s, logits in zip(scales, tried, strict=True)]
    worded = all(len(name) > 2 and name[-1].isalpha() for name in targets.names)
    best = int(np.argmin(misfits)) if len(held) else (len(choices) - 1) * worded
    inputs, values = choices[best]
    fit_head(network.head, inputs, torch.tensor(values), plain_loss(targets))

    held_items = [items[index] for index in held.tolist()]
    calibration = targets.calibrate(tried[best], held, held_items, scales[best], refit=True)
    detector = None
    novelty: tuple[float, ...] = ()
    if folds:
        detector, novelty = fit_text_novelty(features, strata, folds)
    network.set_detector(detector)
    return calibration, novelty
