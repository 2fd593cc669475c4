"""From a request's items to their labels."""

from typing import Any

import numpy as np

from ...data.arrays import Array, Floats, Tensors
from ...data.items import Inputs
from ...runtime.plan import Plan, Runs, blocks
from ..answers import Answers
from ..route import Route
from .answers import Prediction, Predictions
from .explain import Occlusion, span_scores
from .options import ClassifyOptions
from .task import ClassifierTask, Encoded


def reply_numbers(task: ClassifierTask, inputs: Inputs[Any], _: ClassifyOptions) -> int:
    return inputs.roster.count * len(task.contract.labels)


def plan(task: ClassifierTask, inputs: Inputs[Any], options: ClassifyOptions) -> Plan[Answers]:
    groups = [task.encode(items, options) for items in inputs.groups]
    groups = [encoded for encoded in groups if len(encoded.items)]
    cost = sum(sum(encoded.widths.tolist()) for encoded in groups)
    hiding = [occlusions(encoded) if options.explain else [] for encoded in groups]
    for encoded, found in zip(groups, hiding, strict=True):
        cost += sum(each.trials * int(encoded.widths[index]) for index, each in enumerate(found))

    def runs() -> Runs[Answers]:
        answered = []
        for encoded, found in zip(groups, hiding, strict=True):
            answered.append((yield from classify(task, encoded, found, options.top_k)))
        return Answers(inputs.roster, [each for each in answered if len(each.places)])

    return Plan(runs(), cost)


def occlusions(encoded: Encoded) -> list[Occlusion]:
    assert encoded.occlusion
    return [encoded.occlusion(index) for index in range(len(encoded.items))]


def graph_outputs(encoded: Encoded, budget: int) -> Runs[Tensors]:
    """Runs the items in blocks of similar width. The outputs are in the items' order."""
    count, found = len(encoded.items), {}
    for block, width in blocks(encoded.widths, budget):
        outputs = yield encoded.rows(block, width)
        if count == 1:
            return outputs
        for name, output in outputs.items():
            if name not in found:
                found[name] = np.empty((count, *output.shape[1:]), output.dtype)
            found[name][block] = output
    return found


def classify(
    task: ClassifierTask, encoded: Encoded, hiding: list[Occlusion], top_k: int | None
) -> Runs[Predictions]:
    outputs = yield from graph_outputs(encoded, task.block_tokens)
    logits = outputs["logits"]
    faulty = ~np.isfinite(logits).all(1)
    importance = []
    for index, occlusion in enumerate(hiding):
        width = int(encoded.widths[index])
        scores = yield from span_scores(occlusion, width, logits[index], task.temperature)
        faulty[index] |= not np.isfinite(scores).all()
        importance.append(list(zip(occlusion.spans, scores.tolist(), strict=True)))
    message = "the model's output is not finite. Check the item's values and units."
    items = encoded.items.refuse(faulty, message)
    if items is not encoded.items:
        outputs = {name: output[~faulty] for name, output in outputs.items()}
        importance = [each for index, each in enumerate(importance) if not faulty[index]]
    shares = outputs.get("probabilities")
    if shares is None:
        shares = softmax(outputs["logits"], task.temperature)
    labels = task.contract.labels
    return Predictions(items.places, labels, shares, top_k, importance, outputs.get("levels"))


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
