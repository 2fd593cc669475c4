"""Predicted numbers as arrays, as JSON and as the columns of a table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field

from ...core.arrays import Array, Floats
from ...routes.answers import Answer, AnswerGroup, Observations
from ...routes.route import AnswerSchema
from ..classify.answers import NOVELTY, observe_drift
from ..classify.novelty import Novelty


class Estimate(AnswerSchema):
    value: float
    interval: list[float] | None = Field(
        description="Low and high: it held 90% of the validation targets. Null without any."
    )
    novelty: float | None = NOVELTY


@dataclass(slots=True)
class Estimates(AnswerGroup):
    item_places: Array
    values: Floats  # [items]
    intervals: Floats | None  # [items, 2]
    novelty: Novelty | None
    levels: Floats | None  # [items, channels]: each one's mean, in training z-scores

    @property
    def places(self) -> Array:
        return self.item_places

    def records(self, part: slice) -> list[Answer]:
        values = self.values[part].tolist()
        bounds = [None] * len(values) if self.intervals is None else self.intervals[part].tolist()
        records = [{"value": v, "interval": b} for v, b in zip(values, bounds, strict=True)]
        if self.novelty:
            self.novelty.add_to(records, part)
        return records

    def columns(self, *, spelled: bool) -> tuple[int, dict[str, Any]]:
        columns = {"value": self.values}
        if self.intervals is not None:
            columns["low"], columns["high"] = np.ascontiguousarray(self.intervals.T)
        if self.novelty:
            columns["novelty"] = self.novelty.scores
        return 1, columns

    def observe(self, seen: Observations) -> None:
        observe_drift(seen, self.levels)
        if self.novelty:
            self.novelty.observe(seen)
