"""How good a classifier's answers are."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.arrays import Array, Floats, mean_ranges
from ..core.panel import Panel
from ..task import Scores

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


DECILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
LEVELS = np.array(DECILES)[:, None, None]

# By score: what each value adds to its sum, and to its divisor where that is not a count.
Terms = dict[str, tuple[Floats, Floats | None]]


def seasonal_errors(panel: Panel, stops: Array, season: int) -> Floats:
    """[series, channels]: seasonal naive's error up to `stops`, which MASE divides by.

    It is NaN where it is 0. A series no longer than the season is compared step by step.
    """

    def mean_change(lag: int) -> Floats:
        changes = np.full_like(panel.values, np.nan)
        changes[lag:] = np.abs(panel.values[lag:] - panel.values[:-lag])
        return mean_ranges(changes, np.minimum(panel.starts + lag, stops), stops)

    errors = np.where((stops - panel.starts > season)[:, None], mean_change(season), mean_change(1))
    return np.where(errors > 0, errors, np.nan)


def deviations(panel: Panel, stops: Array) -> Floats:
    """[series, channels]: the standard deviation up to `stops`."""
    means = mean_ranges(panel.values, panel.starts, stops)
    squares = np.square(panel.values - means.repeat(panel.lengths, 0))
    return np.sqrt(mean_ranges(squares, panel.starts, stops))


def score_terms(
    actual: Floats,
    point: Floats,
    unit: Floats,
    scale: Floats,
    deciles: Floats | None = None,
    mean: Floats | None = None,
) -> Terms:
    """Each is [windows, horizon or 1, channels], and `deciles` [windows, 9, ...]."""
    excess, sizes = point - actual, np.abs(actual)
    error = np.abs(excess)
    terms: Terms = {
        "mse": ((error / unit) ** 2, None),
        "mae": (error / unit, None),
        "mase": (error / scale, None),
        "smape": (200 * error / np.maximum(sizes + np.abs(point), 1e-300), None),
        "wape": (error, sizes),
        "bias": (excess, sizes),
    }
    if mean is not None:
        terms["mean_mse"] = ((mean - actual) / unit) ** 2, None
        terms["mean_bias"] = mean - actual, sizes
    if deciles is not None:
        under = actual[:, None] - deciles
        pinball = np.maximum(LEVELS * under, (LEVELS - 1) * under).mean(1)
        inside = (deciles[:, 0] <= actual) & (actual <= deciles[:, -1])
        terms["pinball"] = pinball / unit, None
        terms["wql"] = 2 * pinball, sizes
        terms["coverage"] = np.where(np.isnan(actual), np.nan, inside), None
    return terms


def sum_and_count(values: Floats) -> tuple[float, int]:
    """Of those that are not missing."""
    if (total := float(values.sum())) != total:
        values = values[~np.isnan(values)]
        total = float(values.sum())
    return total, values.size


class Tally:
    """Running ratios over every value forecast: to their count, or to the sum of their sizes."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.divisors: dict[str, float] = defaultdict(float)

    def add(self, *arrays: Any) -> None:
        """Takes what `score_terms` does."""
        self.count(score_terms(*arrays))

    def count(self, terms: Terms) -> None:
        for name, (values, sizes) in terms.items():
            total, count = sum_and_count(values)
            self.sums[name] += total
            self.divisors[name] += count if sizes is None else sum_and_count(sizes)[0]

    def means(self) -> dict[str, float | None]:
        """None for a score that no value defines, such as the MASE of a constant."""
        return {name: self.sums[name] / n if n else None for name, n in self.divisors.items()}


class GroupedTally:
    """A `Tally` of some scores for each group, such as each series. What is undefined is NaN."""

    def __init__(self, groups: int, names: Sequence[str]) -> None:
        self.names = names
        self.totals = np.zeros((2, len(names), groups))  # the sums, and their divisors

    def count(self, terms: Terms, groups: Array) -> None:
        """`groups` broadcasts to the terms' shape."""
        groups = np.broadcast_to(groups, terms["mae"][0].shape).ravel()
        for place, name in enumerate(self.names):
            values, sizes = terms[name]
            known = ~np.isnan(values)
            parts = values, known if sizes is None else sizes
            for totals, part in zip(self.totals[:, place], parts, strict=True):
                totals += np.bincount(groups, np.where(known, part, 0).ravel(), len(totals))

    def means(self) -> dict[str, Floats]:
        return dict(zip(self.names, ratios(*self.totals), strict=True))

    def weighted(self, weights: Floats) -> dict[str, float]:
        """Over all groups, each counted this often."""
        return dict(zip(self.names, ratios(*(self.totals @ weights)).tolist(), strict=True))


def ratios(sums: Floats, divisors: Floats) -> Floats:
    return sums / np.where(divisors > 0, divisors, np.nan)
