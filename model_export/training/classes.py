"""What training any classifier needs: its labels, a stratified split and the loss."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import log_softmax
from torch import Tensor
from torch.nn.functional import cross_entropy

from seqserve.core.arrays import Array, Floats
from seqserve.core.errors import InputError, brief
from seqserve.encoder.classify.holdout import order_labels

MAX_CLASSES = 5000


def encode_labels(labels: Sequence[str]) -> tuple[tuple[str, ...], Array]:
    """The distinct labels, and each item's index among them (int64)."""
    names = order_labels(labels)
    if len(names) < 2:
        raise InputError(
            f"The only label is {brief(names)}. A classifier needs examples of at least two."
        )
    if len(names) > MAX_CLASSES or (len(labels) > 20 and len(names) > 0.8 * len(labels)):
        raise InputError(
            f"{len(labels):,} items have {len(names):,} different labels, such as "
            f"{brief(names[:4])}. These look like measurements or ids, not classes. "
            "Name the column of classes with --label."
        )
    indices = {name: index for index, name in enumerate(names)}
    return tuple(names), np.array([indices[label] for label in labels], np.int64)


def stratified_split(targets: Array, share: float, seed: int) -> tuple[Array, Array]:
    """Sorted indices for training and validation. Every class keeps an item for training."""
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(len(targets))
    order = shuffled[np.argsort(targets[shuffled], kind="stable")]
    _, starts, counts = np.unique(targets[order], return_index=True, return_counts=True)
    # Rounding the running total keeps the whole at `share`, even when every class is tiny.
    totals = np.floor(counts.cumsum() * share + 0.5)
    quotas = np.diff(totals, prepend=0).clip(max=counts - 1)
    rank_in_class = np.arange(len(order)) - starts.repeat(counts)
    held = rank_in_class < quotas.repeat(counts)
    return np.sort(order[~held]), np.sort(order[held])


def class_weights(targets: Array, classes: int, power: float = 0.5) -> Floats:
    """[classes], with a mean of 1 over the items. Power 1 gives every class the same total."""
    weights = np.bincount(targets, minlength=classes).clip(1) ** -float(power)
    return np.asarray(weights / weights[targets].mean())


class ClassLoss:
    """Cross-entropy with label smoothing, in which the rare classes among `targets` weigh more."""

    def __init__(self, targets: Array, classes: int, smoothing: float, power: float = 0.5) -> None:
        self.weights = torch.tensor(class_weights(targets, classes, power), dtype=torch.float32)
        self.smoothing = smoothing

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        losses = cross_entropy(logits, targets, reduction="none", label_smoothing=self.smoothing)
        return (losses * self.weights.to(targets.device)[targets]).mean()


def smoothed_log_loss(logits: Array, targets: Array) -> float:
    """Cross-entropy, summed over items, with half an item's worth of doubt in the labels.

    Without the doubt, a validation set with no mistakes would ask for certainty.
    """
    logs = log_softmax(logits.astype(np.float64), axis=1)
    true = logs[np.arange(len(targets)), targets]
    rival = np.where(np.arange(logs.shape[1]) == targets[:, None], -np.inf, logs).max(1)
    doubt = 0.5 / (len(targets) + 1)
    return float(-((1 - doubt) * true + doubt * rival).sum())
