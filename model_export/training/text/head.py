"""Linear heads on frozen features: for a start, for few examples, and for `audit`."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from seqserve.core.arrays import Array
from seqserve.core.console import progress
from seqserve.encoder.classify.text.task import TextTask

from ...models.text_classifier import TextClassifier
from ..novelty import stratified_folds
from ..targets import Calibration, Loss, Targets
from .objective import embed_texts, fit_text_novelty

PENALTY = 0.05  # on the squared weights, beside the loss summed over items
FOLDS = 5


@torch.enable_grad()
def fit_head(head: nn.Linear, features: Tensor, targets: Tensor, error: Loss) -> None:
    """By L-BFGS, on features that are centred and scaled to a mean length of 1."""
    centre = features.mean(0)
    spread = (features - centre).norm(dim=1).mean().clamp(min=1e-6)
    inputs = (features - centre) / spread
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)

    def loss(weight: Tensor, bias: Tensor) -> Tensor:
        logits = nn.functional.linear(inputs, weight, bias)
        return len(inputs) * error(logits, targets) + PENALTY * weight.square().sum()

    # A bias has the gradient of a feature of length 1, and most features are far shorter.
    bias_scale = features.shape[1] ** -0.25
    optimizer = torch.optim.LBFGS(
        head.parameters(), max_iter=50, history_size=10, line_search_fn="strong_wolfe"
    )

    def step() -> Tensor:
        optimizer.zero_grad()
        torch.autograd.backward(total := loss(head.weight, bias_scale * head.bias))
        return total

    optimizer.step(step)
    with torch.no_grad():
        head.weight.div_(spread)
        head.bias.mul_(bias_scale).sub_(head.weight @ centre)


def out_of_fold(features: Tensor, values: Array, targets: Targets, folds: Sequence[Array]) -> Array:
    """Logits [items, outputs]. Each fold's come from a head fitted on all other rows.

    `features` and `values` may have further rows after the items', which every fit uses.
    """
    head = nn.Linear(features.shape[1], len(targets.names))
    error = plain_loss(targets)
    logits = np.zeros((len(targets.values), len(targets.names)), np.float32)
    for fold in folds:
        others = np.delete(np.arange(len(features)), fold)
        fit_head(head, features[others], torch.tensor(values[others]), error)
        logits[fold] = head(features[fold]).detach().numpy()
    return logits


def plain_loss(targets: Targets) -> Loss:
    return targets.loss(np.arange(len(targets.values)), smoothing=0, balance=0)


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
