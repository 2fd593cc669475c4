"""Targets for `--multi-label`: a yes or no for each label, and a threshold for each."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from scipy.special import expit, log_expit
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from seqserve.core.arrays import Array, Floats
from seqserve.core.console import progress
from seqserve.core.errors import InputError, brief
from seqserve.encoder.classify.holdout import order_labels
from seqserve.encoder.classify.set_scores import LabelSetHoldout, SetOutcome, membership
from seqserve.io.cells import unify
from seqserve.io.label_sets import join_labels, split_labels

from .classes import MAX_CLASSES
from .targets import Calibration, Loss, Targets

MOST_CELLS = 500_000_000  # items times labels
THRESHOLDS = np.linspace(0.05, 0.95, 91)
TRUSTED_ITEMS = 20  # with so many validation items of a label, they and the model count equally


class LabelSets(Targets):
    serves, headline = "classifier", "macro_f1"
    multi_label = True
    usual_weights: ClassVar = {1: (1.2,), 2: (0.7, 0.6)}

    def __init__(self, labels: Sequence[str], name: str = "value") -> None:
        sets = list(map(split_labels, labels))
        spelled = iter(unify((label for each in sets for label in each), progress.print))
        sets = [[next(spelled) for _ in each] for each in sets]
        self.names = tuple(order_labels(label for each in sets for label in each))
        count = len(self.names)
        if count < 2:
            raise InputError(
                f"The only labels are {brief(list(self.names))}. --multi-label needs at least two."
            )
        if count > MAX_CLASSES or count * len(sets) > MOST_CELLS or 20 < len(sets) < count:
            raise InputError(
                f"{len(sets):,} items have {count:,} different labels, such as "
                f"{brief(self.names[:4])}: too many. Name the column of labels with --label."
            )
        self.values = membership(sets, self.names)
        # An item goes with its rarest label, so that a split leaves none of those out.
        rarity = self.values * (1 / self.values.sum(0, dtype=np.float32))
        rarest = np.where(self.values.any(1), rarity.argmax(1), -1)
        self.strata = np.unique(rarest, return_inverse=True)[1]

    def renumber(self, names: Sequence[str]) -> None:
        values = np.zeros((len(self.values), len(names)), bool)
        values[:, [names.index(name) for name in self.names]] = self.values
        self.names, self.values = tuple(names), values

    def loss(self, indices: Array, smoothing: float, balance: float = 0.5) -> Loss:
        """A rare label's items weigh more. Adding the weight's log keeps the logits calibrated."""
        having = self.values[indices].sum(0) + 1
        weights = torch.tensor(((len(indices) + 2 - having) / having) ** balance).float()

        def error(logits: Tensor, targets: Tensor) -> Tensor:
            own = weights.to(logits.device)
            total = binary_cross_entropy_with_logits(
                logits.float() + own.log(), targets.float(), pos_weight=own, reduction="sum"
            )
            return total / len(logits)

        return error

    def least_squares(self, indices: Array, balance: float) -> tuple[Floats, Floats]:
        return self.values[indices] - 0.5, np.ones(len(indices))

    def misfit(self, logits: Array, indices: Array) -> float:
        """With half an item's worth of doubt, as for classes."""
        margins = np.where(self.values[indices], logits, -logits).astype(np.float64)
        doubt = 0.5 / (len(indices) + 1)
        return float(-(log_expit(margins) - doubt * margins).sum())

    def outcome(self, logits: Array, indices: Array) -> tuple[SetOutcome, Floats]:
        """The answers at each label's best threshold, and those thresholds."""
        shares, truth = expit(logits.astype(np.float64)), self.values[indices]
        thresholds = np.array(list(map(best_threshold, shares.T, truth.T)))
        return SetOutcome(self.names, truth, shares >= thresholds), thresholds

    def error(self, logits: Array, indices: Array) -> float:
        return 1 - self.outcome(logits, indices)[0].f1_scores()["macro_f1"]

    def epoch_scores(self, logits: Array, indices: Array) -> dict[str, float]:
        return {"macro_f1": 1 - self.error(logits, indices)}

    def calibrate(
        self, logits: Array, indices: Array, items: Sequence[object], scale: float, *, refit: bool
    ) -> Calibration:
        outcome, thresholds = self.outcome(scale * logits, indices)
        fields = {"temperature": 1 / scale, "thresholds": tuple(thresholds.round(2).tolist())}
        if not len(indices):
            return Calibration(fields, None, None)
        cells = [join_labels(np.array(self.names)[each]) for each in outcome.truth]
        holdout = LabelSetHoldout(items, cells, outcome if refit else None)
        return Calibration(fields, holdout, outcome.scores())


def best_threshold(shares: Floats, truth: Array) -> float:
    """The threshold with the best expected F1 for one label; of equal ones, the nearest to 0.5.

    A rare label has too few validation items to choose by. The model's own probabilities say how
    many hits to expect too, and they count for more the fewer those items are.
    """
    trust = truth.sum() / (truth.sum() + TRUSTED_ITEMS)
    expected = trust * truth + (1 - trust) * shares
    chosen = shares >= THRESHOLDS[:, None]
    f1 = 2 * (chosen @ expected) / (chosen.sum(1) + expected.sum() + 1e-9)
    return float(THRESHOLDS[(f1 - 1e-6 * np.abs(THRESHOLDS - 0.5)).argmax()])
