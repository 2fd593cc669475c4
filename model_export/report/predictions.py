"""The sections of classifiers and regressors: their scores, and their worst mistakes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from seqserve.evaluate.metrics import (
    LabelRows,
    NumberRows,
    confusion_matrix,
    reliability,
    score_each_label,
)
from seqserve.task import Task

from .charts import MOST_POINTS, Chart, Line, draw_heat_map

TABLE_CLASSES = 20  # with more, the confusion matrix is an image
IMAGE_CLASSES = 400
PAIRS, MISTAKES, CHANNELS, CHARACTERS = 10, 6, 4, 400
MIN_CONFIDENCES = (0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
STYLES = ("first", "second", "third", "plain")


def build_class_section(rows: LabelRows, items: Sequence[object], task: Task) -> dict[str, Any]:
    labels, wrong = rows.labels, rows.mistakes > 0
    support, precision, recall, f1 = score_each_label(rows).values()
    present = np.union1d(rows.actual, rows.predicted)
    mistakes = np.stack([rows.actual, rows.predicted], 1)[wrong]
    pairs, counts = np.unique(mistakes, axis=0, return_counts=True)
    confident = ((least, rows.confidence >= least) for least in MIN_CONFIDENCES)
    return {
        "rows": [
            (labels[each], precision[each], recall[each], f1[each], int(support[each]))
            for each in sorted(present, key=lambda each: f1[each])
        ],
        "pairs": [
            (*(labels[each] for each in pairs[place]), int(counts[place]))
            for place in np.argsort(-counts, kind="stable")[:PAIRS]
        ],
        "confusion": count_confusions(rows),
        "reliability": draw_reliability(rows),
        "coverage": [
            (x, kept.mean(), (~wrong[kept]).mean()) for x, kept in confident if kept.any()
        ],
        "mistakes": find_worst_mistakes(rows, items, task),
        "wrong": int(wrong.sum()),
    }


def count_confusions(rows: LabelRows) -> dict[str, Any]:
    """The confusion matrix, with true classes down and answers across. A large one is an image."""
    present, counts = confusion_matrix(rows, IMAGE_CLASSES)
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    if len(counts) > TABLE_CLASSES:
        return {"image": draw_heat_map(shares**0.5)}
    labels = [rows.labels[each] for each in present]
    return {"image": None, "labels": labels, "counts": counts.tolist(), "shares": shares.tolist()}


def draw_reliability(rows: LabelRows) -> Chart:
    _, confidence, accuracy = reliability(rows)
    lines = [
        Line([0, 1], [0, 1], "guide", "honest"),
        Line(confidence, accuracy, "first dotted", "this model"),
    ]
    return Chart("Accuracy by confidence", "confidence", lines)


def find_worst_mistakes(
    rows: LabelRows, items: Sequence[object], task: Task
) -> list[dict[str, Any]]:
    """The items whose true class got the least: the mistakes, or else the closest calls."""
    truths, predicted = rows.actual_probability, rows.predicted
    order = np.argsort(truths, kind="stable")
    wrong = order[(predicted != rows.actual)[order]]
    return [
        {
            "truth": rows.labels[rows.actual[place]],
            "answer": rows.labels[predicted[place]],
            "confidence": rows.confidence[place],
            "item": describe_item(items[place], task),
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


def build_label_set_section(rows: LabelRows, task: Task) -> dict[str, Any]:
    columns = rows.labels, task.contract.thresholds, *score_each_label(rows).values()
    return {"rows": list(zip(*columns, strict=False))}  # of the model's own labels


def build_estimate_section(rows: NumberRows, items: Sequence[object], task: Task) -> dict[str, Any]:
    truth, values = rows.actual, rows.point
    shown = np.argsort(values)[:: -(-len(values) // MOST_POINTS)]
    lines = [
        Line(values[shown], truth[shown], "first dotted scattered", "items"),
        Line(values[shown], values[shown], "guide", "exact"),
    ]
    if rows.band is not None:
        low, high = rows.band[:, shown]
        lines += [
            Line(values[shown], low, "second", "interval"),
            Line(values[shown], high, "second"),
        ]
    return {
        "chart": Chart("True value by answer", "answer", lines),
        "mistakes": [
            {
                "truth": truth[n],
                "answer": values[n],
                "item": describe_item(items[n], task),
            }
            for n in np.argsort(-np.abs(values - truth), kind="stable")[:MISTAKES]
        ],
    }
