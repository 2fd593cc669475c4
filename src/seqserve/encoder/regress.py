"""The head that gives each item a number and its interval."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from pydantic import Field

from ..core.arrays import Floats
from ..core.items import Inputs, Texts
from ..io.answers import Answer
from ..runtime.plan import Runs
from ..task import AnswerSchema, Facts, Route
from .input import (
    NOVELTY_FIELD,
    NOVELTY_OUTPUTS,
    Encoded,
    Encoder,
    EncoderContract,
    ItemAnswers,
    plan_items,
    refuse_faulty,
)
from .windows import WindowOptions


class Estimate(AnswerSchema):
    value: float
    interval: list[float] | None = Field(
        description="Low and high: it held 90% of the validation targets. Null without any."
    )
    novelty: float | None = NOVELTY_FIELD


@dataclass
class Estimates(ItemAnswers):
    values: Floats  # [items]
    intervals: Floats | None  # [items, 2]

    def records(self, part: slice) -> list[Answer]:
        values = self.values[part].tolist()
        bounds = [None] * len(values) if self.intervals is None else self.intervals[part].tolist()
        records = [{"value": v, "interval": b} for v, b in zip(values, bounds, strict=True)]
        return self.add_novelty(records, part)

    def columns(self, *, spelled: bool) -> tuple[int, dict[str, Any]]:
        columns = {"value": self.values}
        if self.intervals is not None:
            columns["low"], columns["high"] = np.ascontiguousarray(self.intervals.T)
        return 1, columns | ({} if self.novelty is None else {"novelty": self.novelty})


def regress(task: Encoder, encoded: Encoded, options: WindowOptions) -> Runs[Estimates]:
    outputs = rows = yield from task.run_rows(encoded, ("value", *NOVELTY_OUTPUTS))
    if cuts := encoded.cuts:
        outputs = cuts.merge(rows)
        if isinstance(texts := encoded.items, Texts) and texts.pairs is not None:
            # A pair scores as its best window does, as a passage does for a query in search.
            paired = texts.pairs != ""
            outputs["value"][paired] = cuts.reduce(np.maximum, rows["value"])[paired]
    items, outputs = refuse_faulty(encoded.items, outputs, ~np.isfinite(outputs["value"][:, 0]))
    values, target = outputs["value"][:, 0], task.contract.target
    intervals = target.intervals(values) if target else None
    return Estimates(items.places, values, intervals).judge_novelty(task, items, outputs)


def count_numbers(task: Encoder, inputs: Inputs[Any], options: WindowOptions) -> int:
    return 4 * task.count_rows(inputs, options)


def describe_value(contract: EncoderContract) -> Facts:
    interval = ", with an interval" if contract.target and contract.target.errors else ""
    return {"gives": f"a value of {contract.labels[0]}{interval}"} | contract.describe_extras()


REGRESS = Route(
    name="regress",
    summary="Predict a number from each sequence or text",
    serves="regressor",
    item_fields=("sequences", "texts"),
    reply_field="predictions",
    options=WindowOptions,
    answer_schema=Estimate,
    reply_numbers=count_numbers,
    plan=partial(plan_items, regress),
    describe=describe_value,
)
