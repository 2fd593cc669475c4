"""The sections of classifiers and regressors: their scores, and their worst mistakes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from seqserve.evaluate.items import LabelledHoldout, LabelSetHoldout, NumericHoldout
from seqserve.evaluate.metrics import Outcome, class_scores
from seqserve.model import Model
from seqserve.task import Task

from .charts import MOST_POINTS, Chart, Line, draw_heat_map

TABLE_CLASSES = 20  # with more, the confusion matrix is an image
IMAGE_CLASSES = 400
PAIRS, MISTAKES, CHANNELS, CHARACTERS = 10, 6, 4, 400
STYLES = ("first", "second", "third", "plain")


def build_class_section(holdout: LabelledHoldout, model: Model) -> dict[str, Any]:
    outcome = holdout.before_refit or holdout.outcome(model)
    labels, truth, predicted = outcome.labels, outcome.truth, outcome.predicted
    support = np.bincount(truth, minlength=len(labels))
    precision, recall, f1 = class_scores(truth, predicted, len(labels))
    present = np.union1d(truth, predicted)
    wrong = truth != predicted
    pairs, counts = np.unique(np.stack([truth, predicted], 1)[wrong], axis=0, return_counts=True)
    return {
        "refit": holdout.before_refit is not None,
        "scores": outcome.scores(),
        "rows": [
            (labels[each], precision[each], recall[each], f1[each], int(support[each]))
            for each in sorted(present, key=lambda each: f1[each])
        ],
        "pairs": [
            (*(labels[each] for each in pairs[place]), int(counts[place]))
            for place in np.argsort(-counts, kind="stable")[:PAIRS]
        ],
        "confusion": count_confusions(outcome),
        "reliability": draw_reliability(outcome),
        "coverage": outcome.coverage(),
        "mistakes": find_worst_mistakes(outcome, model.task),
        "wrong": int(wrong.sum()),
    }


def count_confusions(outcome: Outcome) -> dict[str, Any]:
    """The confusion matrix, with true classes down and answers across. A large one is an image."""
    present, places = np.unique([outcome.truth, outcome.predicted], return_inverse=True)
    size = min(len(present), IMAGE_CLASSES)
    counts = np.zeros((size, size), int)
    np.add.at(counts, tuple(places.reshape(2, -1) * size // len(present)), 1)
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    if size > TABLE_CLASSES:
        return {"image": draw_heat_map(shares**0.5)}
    labels = [outcome.labels[each] for each in present]
    return {"image": None, "labels": labels, "counts": counts.tolist(), "shares": shares.tolist()}


def draw_reliability(outcome: Outcome) -> Chart:
    _, confidence, accuracy = outcome.reliability()
    lines = [
        Line([0, 1], [0, 1], "guide", "honest"),
        Line(confidence, accuracy, "first dotted", "this model"),
    ]
    return Chart("Accuracy by confidence", "confidence", lines)


def find_worst_mistakes(outcome: Outcome, task: Task) -> list[dict[str, Any]]:
    """The items whose true class got the least: the mistakes, or else the closest calls."""
    truths, predicted = outcome.true_probabilities, outcome.predicted
    order = np.argsort(truths, kind="stable")
    wrong = order[(predicted != outcome.truth)[order]]
    return [
        {
            "truth": outcome.labels[outcome.truth[place]],
            "answer": outcome.labels[predicted[place]],
            "confidence": outcome.probabilities[place].max(),
            "item": describe_item(outcome.items[place], task),
        }
        for place in (wrong[:MISTAKES] if len(wrong) else order[: MISTAKES // 2])
    ]


def describe_item(item: object, task: Task) -> dict[str, Any]:
    fields: Mapping[str, Any] = item if isinstance(item, Mapping) else {"text": item}
    shown: dict[str, Any] = {"id": fields.get("id"), "text": None, "chart": None}
    if task.field == "texts":
        texts = (fields.get(key) or "" for key in ("text", "pair"))
        cut = (text[:CHARACTERS] + "…" * (len(text) > CHARACTERS) for text in texts if text)
        shown["text"] = " | ".join(cut)
    elif task.field == "sequences":
        values, names = task.parse([item]).groups[0].values, task.contract.channels
        lines = [
            Line(np.arange(len(values)), channel, style, name if len(names) > 1 else "")
            for channel, style, name in zip(values.T[:CHANNELS], STYLES, names, strict=False)
        ]
        shown["chart"] = Chart("", "", lines, counted=True, height=150)
    return shown


def build_label_set_section(holdout: LabelSetHoldout, model: Model) -> dict[str, Any]:
    outcome = holdout.before_refit or holdout.outcome(model)
    columns = outcome.labels, model.task.contract.thresholds, outcome.truth.sum(0)
    return {
        "refit": holdout.before_refit is not None,
        "scores": outcome.scores(),
        "rows": list(zip(*columns, *outcome.by_label(), strict=False)),  # the model's own labels
    }


def build_estimate_section(holdout: NumericHoldout, model: Model) -> dict[str, Any]:
    estimated = holdout.before_refit or holdout.estimated(model)
    truth, values = estimated.truth, estimated.values
    shown = np.argsort(values)[:: -(-len(values) // MOST_POINTS)]
    lines = [
        Line(values[shown], truth[shown], "first dotted scattered", "items"),
        Line(values[shown], values[shown], "guide", "exact"),
    ]
    if estimated.intervals is not None:
        low, high = estimated.intervals[shown].T
        lines += [
            Line(values[shown], low, "second", "interval"),
            Line(values[shown], high, "second"),
        ]
    return {
        "refit": holdout.before_refit is not None,
        "scores": estimated.scores(model.task.contract.target.mean),
        "chart": Chart("True value by answer", "answer", lines),
        "mistakes": [
            {
                "truth": truth[n],
                "answer": values[n],
                "item": describe_item(holdout.items[n], model.task),
            }
            for n in np.argsort(-np.abs(values - truth), kind="stable")[:MISTAKES]
        ],
    }
