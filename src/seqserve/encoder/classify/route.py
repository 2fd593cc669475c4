"""From a request's items to their labels."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from ...core.arrays import Array, Floats, Tensors
from ...core.errors import InputError, brief
from ...core.items import Inputs, Items
from ...routes.answers import Answers
from ...routes.route import Route
from ...runtime.plan import Plan, Runs
from .answers import Prediction, Predictions, SpanScores
from .explain import span_scores
from .label_sets import LabelSetPredictions, label_segments
from .novelty import judge_novelty
from .options import ClassifyOptions
from .running import row_outputs, without_faulty
from .segments import Cuts, Segment
from .task import ClassifierTask, Encoded

OUTPUTS = ("probabilities", "logits", "distance", "levels")
CONFIDENT = 0.5  # for a window to overrule `normal`, unless `min_confidence` is given


def reply_numbers(task: ClassifierTask, inputs: Inputs[Any], options: ClassifyOptions) -> int:
    return task.count_rows(inputs, options) * len(task.contract.labels)


def plan(task: ClassifierTask, inputs: Inputs[Any], options: ClassifyOptions) -> Plan[Answers]:
    if options.normal is not None and options.normal not in task.contract.labels:
        known = brief(list(task.contract.labels))
        raise InputError(f"`normal` is {brief(options.normal)}. The model's labels are {known}.")
    groups = task.encode_all(inputs, options)
    cost = sum(encoded.cost for encoded in groups)
    if options.explain:
        cost += sum(map(explaining_cost, groups))

    def runs() -> "Runs[Answers]":  # quoted, or each request would build the type
        answered = []
        for encoded in groups:
            answered.append((yield from classify(task, encoded, options)))
        return Answers(inputs.roster, [each for each in answered if len(each.places)])

    return Plan(runs(), cost)


def classify(task: ClassifierTask, encoded: Encoded, options: ClassifyOptions) -> Runs[Predictions]:
    labels, cuts = task.contract.labels, encoded.cuts
    rows = yield from row_outputs(encoded, OUTPUTS, task.block_tokens)
    if "probabilities" not in rows:  # a graph of format 1
        rows["probabilities"] = softmax(rows["logits"], task.temperature)
    outputs = rows
    if cuts:
        outputs = cuts.merge(rows)
        decide(outputs["probabilities"], rows["probabilities"], cuts, task, options)
    faulty = np.asarray(~np.isfinite(outputs["logits"]).all(axis=1))
    importance: list[SpanScores] = []
    if options.explain:
        importance = yield from explain(encoded, rows, outputs["probabilities"], task)
        finite = [np.isfinite([score for _, score in spans]).all() for spans in importance]
        faulty |= ~np.array(finite, bool)
        importance = [spans for spans, bad in zip(importance, faulty, strict=True) if not bad]
    items, outputs = without_faulty(encoded.items, outputs, faulty)
    shares, least, segments = outputs["probabilities"], options.min_confidence or 0, []
    thresholds = np.maximum(task.contract.thresholds, least) if task.contract.thresholds else None
    if cuts:
        answered, windows = np.flatnonzero(~faulty).tolist(), rows["probabilities"]
        if thresholds is None:
            segments = [cuts.find_segments(each, windows, labels, least) for each in answered]
            verdicts = [[labels[each]] for each in shares.argmax(1)]
        else:
            segments = [label_segments(cuts, n, windows, labels, thresholds) for n in answered]
            verdicts = [list(compress(labels, each)) for each in shares >= thresholds]
        if options.normal is None:
            warn_of_other_labels(items, segments, verdicts, cuts.unit)
    novelty = judge_novelty(items, outputs, getattr(task.contract, "novelty", ()))
    levels = outputs.get("levels")
    found = (
        items.places,
        labels,
        shares,
        options.top_k,
        least,
        np.zeros(len(items), bool) if encoded.blank is None else encoded.blank[~faulty],
        importance,
        segments,
        bool(cuts and cuts.tabulated),
        novelty,
        levels,
    )
    return Predictions(*found) if thresholds is None else LabelSetPredictions(*found, thresholds)


def decide(
    shares: Floats, windows: Floats, cuts: Cuts, task: ClassifierTask, options: ClassifyOptions
) -> None:
    """Changes `shares`, each item's mean over its `windows`, where a part of it must decide."""
    normal = None if options.normal is None else task.contract.labels.index(options.normal)
    if task.contract.thresholds:  # an item has every label that a part of it has
        shares[:] = cuts.reduce(np.maximum, windows)
        if normal is not None:
            shares[:, normal] = cuts.reduce(np.minimum, windows[:, normal])
    elif normal is not None:
        least = CONFIDENT if options.min_confidence is None else options.min_confidence
        classes, confidence = windows.argmax(1), windows.max(1)
        alarms = np.where((classes != normal) & (confidence >= least), confidence, 0)
        for index in np.flatnonzero(cuts.reduce(np.maximum, alarms)).tolist():
            rows = cuts.rows_of(index)
            label = np.bincount(classes[rows], alarms[rows]).argmax()
            shares[index] = windows[rows][(classes[rows] == label) & (alarms[rows] > 0)].mean(0)


def warn_of_other_labels(
    items: Items, segments: Sequence[list[Segment] | None], verdicts: Sequence[list[str]], unit: str
) -> None:
    """An item's label is that of most of it, which must not hide a fault in one part."""
    others = [
        [each for each in found or () if each["label"] not in (*verdict, None)]
        for found, verdict in zip(segments, verdicts, strict=True)
    ]

    def message(index: int) -> str:
        longest = max(others[index], key=lambda each: each["end"] - each["start"])
        return (
            f"Parts of it have another label, such as {brief(longest['label'])} from {unit} "
            f"{longest['start']:,} to {longest['end']:,}. See `segments`, or set `normal`."
        )

    items.warn("mixed", np.array([bool(each) for each in others]), message)


def explaining_cost(encoded: Encoded) -> int:
    assert encoded.occlusion
    rows = map(encoded.first_row, range(len(encoded.items)))
    return sum(encoded.occlusion(row).trials * int(encoded.widths[row]) for row in rows)


def explain(
    encoded: Encoded, rows: Tensors, shares: Floats, task: ClassifierTask
) -> Runs[list[SpanScores]]:
    """For each item. Of several windows, the one that is surest of its label is explained."""
    assert encoded.occlusion
    importance = []
    for index, label in enumerate(shares.argmax(1)):
        row = encoded.first_row(index)
        if encoded.cuts:
            row += int(rows["probabilities"][encoded.cuts.rows_of(index), label].argmax())
        occlusion, width = encoded.occlusion(row), int(encoded.widths[row])
        scores = yield from span_scores(
            occlusion, width, rows["logits"][row], task.temperature, bool(task.contract.thresholds)
        )
        importance.append(list(zip(occlusion.spans, scores.tolist(), strict=True)))
    return importance


def softmax(logits: Array, temperature: float) -> Floats:
    wide = logits.astype(np.float64)
    odds = np.exp((wide - wide.max(1, keepdims=True)) / temperature)
    return np.asarray(odds / odds.sum(1, keepdims=True))


CLASSIFY = Route(
    name="classify",
    summary="Classify sequences, texts or images",
    serves="classifier",
    item_fields=("sequences", "texts", "images"),
    reply_field="predictions",
    options=ClassifyOptions,
    answer_schema=Prediction,
    reply_numbers=reply_numbers,
    plan=plan,
)
