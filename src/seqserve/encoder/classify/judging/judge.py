"""A classifier's scores for each class, its confusion matrix and its rows."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from ....core.arrays import Array, Floats
from ....io.label_sets import join_labels
from ....io.options import Reading, Source
from ....routes.assessment import Entrant, SharedRows, as_records
from ....routes.task import Runner, Scores
from ..holdout import LabelledHoldout
from ..label_sets import JOINER
from ..scores import class_scores
from ..set_scores import LabelSetHoldout
from .items import ItemAssessment, assess_unlearned_items, read_shared_items


def assess(holdout: LabelledHoldout | LabelSetHoldout, model: Runner) -> ItemAssessment:
    if isinstance(holdout, LabelSetHoldout):
        return LabelSetAssessment(holdout, model)
    return ClassAssessment(holdout, model)


def read_shared(
    entrants: Sequence[Entrant], source: Source, reading: Reading, _: object
) -> SharedRows:
    return read_shared_items(entrants, source, reading, label_cells)


def label_cells(holdout: LabelledHoldout | LabelSetHoldout) -> Sequence[str]:
    if isinstance(holdout, LabelSetHoldout):
        return list(map(join_labels, holdout.sets))
    return holdout.labels


assess_unlearned = partial(assess_unlearned_items, assess, label_cells)


def by_class(labels: Sequence[str], items: Array, scores: Sequence[Floats]) -> list[Scores]:
    named = dict(zip(("precision", "recall", "f1"), scores, strict=True))
    return as_records({"label": labels, "items": items, **named})


def macro_f1(hits: Floats, mentions: Floats) -> float:
    """Each is [classes]. `mentions` counts the true labels and the predicted ones together."""
    present = mentions > 0
    return float((2 * hits[present] / mentions[present]).sum() / max(1, present.sum()))


class ClassAssessment(ItemAssessment):
    higher_is_better = True

    def __init__(self, holdout: LabelledHoldout, model: Runner) -> None:
        super().__init__(holdout, model)
        self.outcome = holdout.before_refit or holdout.outcome(model)
        self.truth, self.predicted = self.outcome.truth, self.outcome.predicted
        self.right = self.truth == self.predicted

    def details(self) -> Scores:
        """Of the classes that occur or are predicted. A row of the matrix is a true class."""
        present = np.union1d(self.truth, self.predicted)
        labels, count = [self.outcome.labels[each] for each in present], len(present)
        truth, predicted = present.searchsorted(self.truth), present.searchsorted(self.predicted)
        matrix = np.bincount(truth * count + predicted, minlength=count**2).reshape(count, count)
        return {
            "by_class": by_class(labels, matrix.sum(1), class_scores(truth, predicted, count)),
            "confusion": {"labels": labels, "matrix": matrix.tolist()},
        }

    def columns(self) -> dict[str, Any]:
        from ....io.arrow import texts_at

        outcome = self.outcome
        return {
            "actual": texts_at(outcome.labels, self.truth),
            "label": texts_at(outcome.labels, self.predicted),
            "correct": self.right,
            "confidence": outcome.probabilities.max(1),
            "actual_probability": outcome.true_probabilities,
        }

    @property
    def losses(self) -> Floats:
        return np.asarray(1.0 - self.right)

    def weighted_items(self, weights: Floats) -> dict[str, float]:
        def per_class(classes: Array, weights: Floats) -> Floats:
            return np.bincount(classes, weights, len(self.outcome.labels)).astype(np.float64)

        hits = per_class(self.truth, weights * self.right)
        mentions = per_class(self.truth, weights) + per_class(self.predicted, weights)
        return {"accuracy": hits.sum() / weights.sum(), "macro_f1": macro_f1(hits, mentions)}


class LabelSetAssessment(ItemAssessment):
    """An item's loss is the number of labels that are missed or wrongly given."""

    higher_is_better = True

    def __init__(self, holdout: LabelSetHoldout, model: Runner) -> None:
        super().__init__(holdout, model)
        self.outcome = outcome = holdout.before_refit or holdout.outcome(model)
        self.mistakes = (outcome.truth != outcome.chosen).sum(1)
        # The item and the label of each true label, each chosen one, and each that is both.
        masks = outcome.truth, outcome.chosen, outcome.truth & outcome.chosen
        self.pairs = [np.nonzero(mask) for mask in masks]

    def details(self) -> Scores:
        outcome = self.outcome
        return {"by_class": by_class(outcome.labels, outcome.truth.sum(0), outcome.by_label())}

    def columns(self) -> dict[str, Any]:
        from ....io.arrow import text_array

        outcome = self.outcome
        actual, labels = (
            text_array([JOINER.join(compress(outcome.labels, row)) for row in mask.tolist()])
            for mask in (outcome.truth, outcome.chosen)
        )
        return {"actual": actual, "labels": labels, "correct": self.mistakes == 0}

    @property
    def losses(self) -> Floats:
        return np.asarray(self.mistakes, np.float64)

    def weighted_items(self, weights: Floats) -> dict[str, float]:
        actual, claimed, hits = (
            np.bincount(labels, weights[items], len(self.outcome.labels)).astype(np.float64)
            for items, labels in self.pairs
        )
        return {
            "macro_f1": macro_f1(hits, actual + claimed),
            "micro_f1": 2 * hits.sum() / max(1, actual.sum() + claimed.sum()),
            "accuracy": weights[self.mistakes == 0].sum() / weights.sum(),
        }
