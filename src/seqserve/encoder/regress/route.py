"""From a request's items to their numbers."""

from typing import Any

import numpy as np

from ...core.items import Inputs, Texts
from ...routes.answers import Answers
from ...routes.route import Route
from ...runtime.plan import Plan, Runs
from ..classify.novelty import judge_novelty
from ..classify.options import WindowOptions
from ..classify.running import row_outputs, without_faulty
from ..classify.task import Encoded
from .answers import Estimate, Estimates
from .task import RegressorTask

OUTPUTS = ("value", "distance", "levels")


def reply_numbers(task: RegressorTask, inputs: Inputs[Any], options: WindowOptions) -> int:
    return 4 * task.count_rows(inputs, options)


def plan(task: RegressorTask, inputs: Inputs[Any], options: WindowOptions) -> Plan[Answers]:
    groups = task.encode_all(inputs, options.for_encoding())

    def runs() -> "Runs[Answers]":  # quoted, or each request would build the type
        answered = []
        for encoded in groups:
            answered.append((yield from regress(task, encoded)))
        return Answers(inputs.roster, [each for each in answered if len(each.places)])

    return Plan(runs(), sum(encoded.cost for encoded in groups))


def regress(task: RegressorTask, encoded: Encoded) -> Runs[Estimates]:
    outputs = rows = yield from row_outputs(encoded, OUTPUTS, task.block_tokens)
    if cuts := encoded.cuts:
        outputs = cuts.merge(rows)
        if isinstance(encoded.items, Texts) and encoded.items.pairs is not None:
            # A pair scores as its best window does, as a passage does for a query in search.
            paired = encoded.items.pairs.astype(bool)
            outputs["value"][paired] = cuts.reduce(np.maximum, rows["value"])[paired]
    faulty = ~np.isfinite(outputs["value"][:, 0])
    items, outputs = without_faulty(encoded.items, outputs, faulty)
    values, contract = outputs["value"][:, 0], task.contract
    novelty = judge_novelty(items, outputs, contract.novelty)
    intervals = contract.target.intervals(values)
    return Estimates(items.places, values, intervals, novelty, outputs.get("levels"))


REGRESS = Route(
    name="regress",
    summary="Predict a number from each sequence or text",
    serves="regressor",
    item_fields=("sequences", "texts"),
    reply_field="predictions",
    options=WindowOptions,
    answer_schema=Estimate,
    reply_numbers=reply_numbers,
    plan=plan,
)
