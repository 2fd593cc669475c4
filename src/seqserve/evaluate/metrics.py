"""Tables of actual and predicted rows, and every score as a plain function of one.

Nothing here runs a model, so the rows may as well come from training or from a store.
Where a function takes `weights`, each row counts that often, which is how a bootstrap draws.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array, Floats
from ..task import Scores

DECILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
CONFIDENCE_BINS = 10
HIGHER_IS_BETTER = ("accuracy", "macro_f1", "micro_f1", "entity_f1")
WANTED_CLUSTERS = 20  # with fewer series, each is cut into blocks of time


@dataclass(frozen=True)
class NumberRows:
    """A forecaster's or a regressor's answers, beside the actual values.

    The columns broadcast to the shape of `actual`, and a row where that is NaN counts nowhere.
    """

    actual: Floats
    point: Floats
    mean: Floats | None = None
    deciles: Floats | None = None  # [9, ...]
    band: Floats | None = None  # [2, ...]: the ends of the interval whose coverage is scored
    unit: Floats | float = 1.0  # what errors are measured in
    scale: Floats | float = np.nan  # what MASE divides by
    training_mean: float = 0.0  # a regressor's baseline

    @cached_property
    def error(self) -> Floats:
        return self.point - self.actual

    @cached_property
    def losses(self) -> Floats:
        return np.abs(self.error)

    @cached_property
    def quantile_loss(self) -> Floats:
        """The pinball loss, averaged over the deciles."""
        assert self.deciles is not None
        under = self.actual - self.deciles
        levels = np.reshape(DECILES, (-1, *[1] * self.actual.ndim))
        return np.asarray(np.maximum(levels * under, (levels - 1) * under).mean(0))


# A score of numbers is a ratio of two sums, so it can be added up piece by piece or by group.
# Its function gives what each row adds to the numerator, and to the denominator (None counts rows).
Ratio = tuple[Floats, Floats | None]
Metric = Callable[[NumberRows], Ratio]


def mse(rows: NumberRows) -> Ratio:
    return (rows.error / rows.unit) ** 2, None


def mae(rows: NumberRows) -> Ratio:
    return rows.losses / rows.unit, None


def mase(rows: NumberRows) -> Ratio:
    return rows.losses / rows.scale, None


def smape(rows: NumberRows) -> Ratio:
    sizes = np.abs(rows.actual) + np.abs(rows.point)
    return 200 * rows.losses / np.maximum(sizes, 1e-300), None


def wape(rows: NumberRows) -> Ratio:
    return rows.losses, np.abs(rows.actual)


def bias(rows: NumberRows) -> Ratio:
    return rows.error, np.abs(rows.actual)


def mean_mse(rows: NumberRows) -> Ratio:
    assert rows.mean is not None
    return mse(replace(rows, point=rows.mean))


def mean_bias(rows: NumberRows) -> Ratio:
    assert rows.mean is not None
    return bias(replace(rows, point=rows.mean))


def pinball(rows: NumberRows) -> Ratio:
    return rows.quantile_loss / rows.unit, None


def wql(rows: NumberRows) -> Ratio:
    return 2 * rows.quantile_loss, np.abs(rows.actual)


def coverage(rows: NumberRows) -> Ratio:
    if rows.band is None:
        return np.full(rows.actual.shape, np.nan), None
    inside = (rows.band[0] <= rows.actual) & (rows.actual <= rows.band[1])
    return np.where(np.isnan(rows.actual), np.nan, inside), None


POINT_METRICS = (mse, mae, mase, smape, wape, bias)
FORECAST_METRICS = (*POINT_METRICS, mean_mse, mean_bias, pinball, wql, coverage)


class Totals:
    """Adds up scores of numbers over pieces of a table, for each of several groups of rows."""

    def __init__(self, metrics: Sequence[Metric], groups: int = 1) -> None:
        self.metrics, self.names = metrics, [metric.__name__ for metric in metrics]
        self.sums = np.zeros((2, len(metrics), groups))  # the numerators, then the denominators

    def add(self, rows: NumberRows, groups: Array | None = None) -> None:
        """Adds rows to their `groups`, a column of places. With one group, none is needed."""
        places = None if groups is None else np.broadcast_to(groups, rows.actual.shape).ravel()
        for metric, sums in zip(self.metrics, self.sums.swapaxes(0, 1), strict=True):
            values, sizes = metric(rows)
            known = ~np.isnan(values)
            for total, part in zip(sums, (values, known if sizes is None else sizes), strict=True):
                column = (part if known.all() else np.where(known, part, 0)).ravel()
                total += column.sum() if places is None else np.bincount(places, column, len(total))

    def by_group(self) -> dict[str, Floats]:
        """Gives each score of each group, or NaN where no row defines it."""
        return dict(zip(self.names, divide(self.sums), strict=True))

    def pool(self, weights: Floats | None = None) -> Scores:
        """Gives each score over all groups, or None if undefined, as the MASE of a constant is."""
        found = divide(self.sums.sum(2) if weights is None else self.sums @ weights).tolist()
        return {name: x if x == x else None for name, x in zip(self.names, found, strict=True)}


def divide(sums: Floats) -> Floats:
    return np.asarray(sums[0] / np.where(sums[1] > 0, sums[1], np.nan))


def score_errors(rows: NumberRows, weights: Floats | None = None) -> Scores:
    """Gives the scores by which regressors are compared. Every actual value must be known."""
    squared, absolute = (np.average(metric(rows)[0], weights=weights) for metric in (mse, mae))
    return {"rmse": float(np.sqrt(squared)), "mae": float(absolute)}


def score_regressor(rows: NumberRows) -> Scores:
    """Gives all of a regressor's scores, beside those of always answering the training mean."""
    scores = score_errors(rows)
    if rows.band is not None:
        scores["coverage"] = float(coverage(rows)[0].mean())
    constant = NumberRows(rows.actual, np.array(rows.training_mean))
    return scores | {"items": len(rows.actual), "baselines": {"mean": score_errors(constant)}}


@dataclass(frozen=True)
class LabelRows:
    """A classifier's answers, beside the actual labels.

    `actual` and `predicted` are int [items], places in `labels`. Where an item may have several
    labels, they are bool [items, labels].
    """

    labels: Sequence[str]  # the model's, then the `unknown` ones, which only the data has
    actual: Array
    predicted: Array
    probabilities: Floats | None = None  # [items, labels]
    unknown: Sequence[str] = ()

    @property
    def multi_label(self) -> bool:
        return self.actual.ndim == 2

    @cached_property
    def losses(self) -> Array:
        """[items]: how many of its labels are missed or wrongly given; 0 or 1 for a class."""
        wrong = self.actual != self.predicted
        return np.asarray(wrong.sum(1) if self.multi_label else wrong, np.int64)

    @property
    def confidence(self) -> Floats:
        assert self.probabilities is not None
        return np.asarray(self.probabilities.max(1))

    @property
    def actual_probability(self) -> Floats:
        assert self.probabilities is not None
        return self.probabilities[np.arange(len(self.actual)), self.actual]

    @cached_property
    def mentions(self) -> list[tuple[Array, ...]]:
        """The items and labels of what is actual, of what is predicted, and of what is both."""
        actual, predicted = self.actual, self.predicted
        if self.multi_label:
            return [np.nonzero(mask) for mask in (actual, predicted, actual & predicted)]
        items, hits = np.arange(len(actual)), np.flatnonzero(actual == predicted)
        return [(items, actual), (items, predicted), (hits, actual[hits])]


@dataclass(frozen=True)
class EntityRows:
    """A tagger's entities, beside the actual ones. One is right if its ends and its label are.

    `actual` and `predicted` are int [entities, 4]: the item, the start, the end and the label.
    """

    labels: Sequence[str]  # the model's, then the `unknown` ones, which only the data has
    items: int
    actual: Array
    predicted: Array
    unknown: Sequence[str] = ()

    @cached_property
    def hits(self) -> Array:
        both = np.concatenate([self.actual, self.predicted])
        distinct, counts = np.unique(both, return_counts=True, axis=0)
        return np.asarray(distinct[counts > 1])

    @property
    def mentions(self) -> list[tuple[Array, ...]]:
        return [(each[:, 0], each[:, 3]) for each in (self.actual, self.predicted, self.hits)]

    @property
    def losses(self) -> Array:
        """[items]: how many of its entities are missed or wrongly given."""
        actual, predicted, hits = (np.bincount(n, minlength=self.items) for n, _ in self.mentions)
        return actual + predicted - 2 * hits


def count_labels(rows: LabelRows | EntityRows, weights: Floats | None = None) -> list[Array]:
    """Counts, for each label, the items that have it, those that are given it, and the hits."""
    return [
        np.bincount(labels, None if weights is None else weights[items], len(rows.labels))
        for items, labels in rows.mentions
    ]


def accuracy(rows: LabelRows, weights: Floats | None = None) -> float:
    """The share of items with no mistake among their labels."""
    return float(np.average(rows.losses == 0, weights=weights))


def macro_f1(rows: LabelRows | EntityRows, weights: Floats | None = None) -> float:
    """The mean F1 of the labels that occur or are predicted."""
    actual, predicted, hits = count_labels(rows, weights)
    present = actual + predicted > 0
    return float((2 * hits[present] / (actual + predicted)[present]).sum() / max(1, present.sum()))


def micro_f1(rows: LabelRows | EntityRows, weights: Floats | None = None) -> float:
    actual, predicted, hits = map(np.sum, count_labels(rows, weights))
    return float(2 * hits / max(1, actual + predicted))


def log_loss(rows: LabelRows) -> float:
    return float(-np.log(rows.actual_probability.clip(1e-15)).mean())


def reliability(rows: LabelRows) -> tuple[Array, Floats, Floats]:
    """The count, mean confidence and accuracy of each band of confidence that has items."""
    bands = np.minimum(rows.confidence * CONFIDENCE_BINS, CONFIDENCE_BINS - 1).astype(int)
    _, bands, counts = np.unique(bands, return_inverse=True, return_counts=True)
    confidence, right = (np.bincount(bands, each) for each in (rows.confidence, rows.losses == 0))
    return counts, confidence / counts, right / counts


def calibration_error(rows: LabelRows) -> float:
    counts, confidence, right = reliability(rows)
    return float(np.average(np.abs(confidence - right), weights=counts))


def confusion_matrix(rows: LabelRows, largest: int | None = None) -> tuple[Array, Array]:
    """The classes that occur or are predicted, and their counts with a row for each true one.

    With more classes than `largest`, neighbours share a row and a column.
    """
    present, places = np.unique([rows.actual, rows.predicted], return_inverse=True)
    size = min(len(present), largest or len(present))
    actual, predicted = places.reshape(2, -1) * size // len(present)
    return present, np.bincount(actual * size + predicted, minlength=size**2).reshape(size, size)


def score_each_label(rows: LabelRows | EntityRows) -> list[Scores]:
    """Gives a record for each of the rows' labels. A score that is undefined is 0."""
    actual, predicted, hits = count_labels(rows)
    columns = {
        "label": rows.labels,
        "items": actual,
        "precision": hits / predicted.clip(1),
        "recall": hits / actual.clip(1),
        "f1": 2 * hits / (actual + predicted).clip(1),
    }
    return to_records(columns)


def to_records(columns: Mapping[str, Any], kept: Array | slice = slice(None)) -> list[Scores]:
    """Turns the `kept` rows of some columns into a JSON list, with None for NaN."""
    lists = (np.array(column, object)[kept].tolist() for column in columns.values())
    cells = ([cell if cell == cell else None for cell in each] for each in lists)
    return [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)]


def score_labels(rows: LabelRows, weights: Floats | None = None) -> Scores:
    """Gives the scores by which classifiers are compared, the deciding one first."""
    metrics = (macro_f1, micro_f1, accuracy) if rows.multi_label else (accuracy, macro_f1)
    return {metric.__name__: metric(rows, weights) for metric in metrics}


def score_constant(rows: LabelRows, weights: Floats | None = None) -> dict[str, Scores]:
    """Gives a classifier's `baselines`: the scores of one answer for every item."""
    if rows.multi_label:
        name, constant = "every_label", np.ones_like(rows.actual)
    else:
        commonest = np.bincount(rows.actual, weights).argmax()
        name, constant = "majority", np.full_like(rows.actual, commonest)
    return {name: score_labels(LabelRows(rows.labels, rows.actual, constant), weights)}


def score_classifier(rows: LabelRows) -> Scores:
    """Gives all of a classifier's scores, beside those of a constant answer."""
    scores = score_labels(rows)
    if rows.probabilities is not None:
        scores |= {"log_loss": log_loss(rows), "calibration_error": calibration_error(rows)}
    scores |= {"items": len(rows.actual), "baselines": score_constant(rows)}
    return scores | ({"unknown_labels": rows.unknown} if rows.unknown else {})


def score_entities(rows: EntityRows, weights: Floats | None = None) -> Scores:
    """Gives the scores by which taggers are compared, the deciding one first."""
    actual, predicted, hits = map(np.sum, count_labels(rows, weights))
    return {
        "entity_f1": micro_f1(rows, weights),
        "entity_precision": float(hits / max(1, predicted)),
        "entity_recall": float(hits / max(1, actual)),
        "macro_f1": macro_f1(rows, weights),
    }


def score_tagger(rows: EntityRows) -> Scores:
    scores = score_entities(rows) | {"items": rows.items, "entities": len(rows.actual)}
    scores["baselines"] = {"no_entities": {"entity_f1": 0.0}}
    return scores | ({"unknown_labels": rows.unknown} if rows.unknown else {})


def mean_cosine(actual: Array, predicted: Array) -> float:
    """The mean cosine between two sets of vectors, each [items, width]."""
    one, other = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (actual, predicted))
    return float((one * other).sum(1).mean())


Rescore = Callable[[Floats], Scores]  # from each cluster's weight; the deciding score is first


@dataclass(frozen=True)
class Clusters:
    """One model's rows, in groups that are about independent. The bootstrap draws whole groups."""

    count: int
    name: str  # of the groups, such as "series"
    rescore: Rescore
    scores: Scores  # as `evaluate` gives them
    losses: Floats  # of each series or item; NaN where nothing was scored
    caveats: Sequence[str] = ()

    def __str__(self) -> str:
        return f"{self.count:,} {self.name}"


class Contest(NamedTuple):
    """The served model and a new one, on the rows of a holdout that neither has learned."""

    old: Clusters
    new: Clusters
    rows: int  # items or steps
    total: int  # of them in the whole holdout


def weigh_rows(score: Callable[..., Scores], rows: Any, clusters: Array, counts: Array) -> Rescore:
    """Scores rows by the weights of their `clusters`. Each row stands for `counts` items."""

    def rescore(weights: Floats) -> Scores:
        drawn = weights[clusters] * counts
        return score(rows, drawn) if drawn.any() else dict.fromkeys(score(rows))

    return rescore
