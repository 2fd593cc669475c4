"""How good a classifier's answers are."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.arrays import Array, Floats
from ...routes.task import Scores

CONFIDENCE_BINS = 10
THRESHOLDS = (0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class Outcome:
    """Items, their true classes, and a model's probabilities."""

    items: Sequence[object]
    labels: Sequence[str]  # the model's, then any that only the data has
    truth: Array  # int [items], places in `labels`
    probabilities: Floats  # [items, labels]

    @property
    def predicted(self) -> Array:
        return np.asarray(self.probabilities.argmax(1))

    @property
    def true_probabilities(self) -> Floats:
        return self.probabilities[np.arange(len(self.truth)), self.truth]

    def reliability(self) -> tuple[Array, Floats, Floats]:
        """The count, mean confidence and accuracy of each band of confidence that has items."""
        confidence = self.probabilities.max(1)
        bands = np.minimum(confidence * CONFIDENCE_BINS, CONFIDENCE_BINS - 1).astype(int)
        _, bands, counts = np.unique(bands, return_inverse=True, return_counts=True)
        right = self.predicted == self.truth
        return counts, np.bincount(bands, confidence) / counts, np.bincount(bands, right) / counts

    def coverage(self) -> list[tuple[float, float, float]]:
        """For each `min_confidence`: the share of items that keep a label, and their accuracy."""
        confidence, right = self.probabilities.max(1), self.predicted == self.truth
        kept = ((least, confidence >= least) for least in THRESHOLDS)
        return [(least, mask.mean(), right[mask].mean()) for least, mask in kept if mask.any()]

    def scores(self) -> Scores:
        counts, confidence, accuracy = self.reliability()
        majority = np.full_like(self.truth, np.bincount(self.truth).argmax())
        return {
            **label_scores(self.truth, self.predicted),
            "log_loss": float(-np.log(self.true_probabilities.clip(1e-15)).mean()),
            "calibration_error": float(np.average(np.abs(confidence - accuracy), weights=counts)),
            "items": len(self.truth),
            "baselines": {"majority": label_scores(self.truth, majority)},
        }


def class_scores(truth: Array, predicted: Array, classes: int) -> tuple[Floats, Floats, Floats]:
    """Precision, recall and F1, each [classes]; 0 where they are undefined."""
    hits = np.bincount(truth[truth == predicted], minlength=classes)
    actual, claimed = (np.bincount(each, minlength=classes) for each in (truth, predicted))
    return hits / claimed.clip(1), hits / actual.clip(1), 2 * hits / (actual + claimed).clip(1)


def label_scores(truth: Array, predicted: Array) -> dict[str, float]:
    """F1 is averaged over the classes that occur or are predicted."""
    present = np.union1d(truth, predicted)
    f1 = class_scores(truth, predicted, int(present[-1]) + 1)[2]
    return {"accuracy": float((truth == predicted).mean()), "macro_f1": float(f1[present].mean())}
