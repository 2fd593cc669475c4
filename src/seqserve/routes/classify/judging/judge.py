"""A classifier's scores for each class, its confusion matrix and its rows."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ....data.arrays import Array, Floats
from ....tables.options import Reading, Source
from ...assessment import Entrant, as_records
from ...task import Holdout, Runner, Scores
from ..holdout import LabelledHoldout
from ..scores import class_scores
from .items import ItemAssessment, shared_items


def assess(holdout: LabelledHoldout, model: Runner) -> ItemAssessment:
    return ClassAssessment(holdout, model)


def read_shared(
    entrants: Sequence[Entrant], source: Source, reading: Reading, _: object
) -> tuple[list[Holdout], list[str]]:
    return shared_items(entrants, source, reading, label_cells)


def label_cells(holdout: LabelledHoldout) -> Sequence[str]:
    return holdout.labels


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
        self.holdout, self.model, self.outcome = holdout, model, holdout.outcome(model)
        self.truth, self.predicted = self.outcome.truth, self.outcome.predicted
        self.right = self.truth == self.predicted

    @cached_property
    def scores(self) -> Scores:
        return self.holdout.score(self.model)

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
        from ....tables.arrow import texts_at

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
