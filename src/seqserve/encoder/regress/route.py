"""From a request's items to their numbers."""

from typing import Any

import numpy as np

from ...core.items import Inputs
from ...routes.answers import Answers
from ...routes.route import Route
from ...runtime.plan import Plan, Runs
from ..classify.novelty import judge_novelty
from ..classify.options import SignalOptions
from ..classify.running import item_outputs, without_faulty
from ..classify.task import Encoded
from .answers import Estimate, Estimates
from .task import RegressorTask

OUTPUTS = ("value", "distance", "levels")


def reply_numbers(task: RegressorTask, inputs: Inputs[Any], _: SignalOptions) -> int:
    return 4 * inputs.roster.count


def plan(task: RegressorTask, inputs: Inputs[Any], options: SignalOptions) -> Plan[Answers]:
    groups = task.encode_all(inputs, options.for_encoding())

    def runs() -> "Runs[Answers]":  # quoted, or each request would build the type
        answered = []
        for encoded in groups:
            answered.append((yield from regress(task, encoded)))
        return Answers(inputs.roster, [each for each in answered if len(each.places)])

    return Plan(runs(), sum(encoded.cost for encoded in groups))


def regress(task: RegressorTask, encoded: Encoded) -> Runs[Estimates]:
    outputs = yield from item_outputs(encoded, OUTPUTS, task.block_tokens)
    items, outputs = without_faulty(encoded.items, outputs, ~np.isfinite(outputs["value"][:, 0]))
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
    options=SignalOptions,
    answer_schema=Estimate,
    reply_numbers=reply_numbers,
    plan=plan,
    judge="encoder.regress.judge",
)
