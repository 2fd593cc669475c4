"""A regressor's errors item by item."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...core.arrays import Floats
from ...io.options import Reading, Source
from ...routes.assessment import Entrant, SharedRows
from ...routes.task import Runner, Scores
from ..classify.judging import ItemAssessment, assess_unlearned_items, read_shared_items
from .holdout import NumericHoldout


class NumberAssessment(ItemAssessment):
    def __init__(self, holdout: NumericHoldout, model: Runner) -> None:
        super().__init__(holdout, model)
        self.estimated = holdout.before_refit or holdout.estimated(model)
        self.usual = model.task.contract.target.mean
        self.errors = self.estimated.values - self.estimated.truth

    @cached_property
    def scores(self) -> Scores:
        return self.estimated.scores(self.usual)

    def columns(self) -> dict[str, Any]:
        found = self.estimated
        columns = {"actual": found.truth, "value": found.values, "error": self.errors}
        if found.intervals is not None:
            columns["low"], columns["high"] = np.ascontiguousarray(found.intervals.T)
        return columns

    @property
    def losses(self) -> Floats:
        return np.abs(self.errors)

    def weighted_items(self, weights: Floats) -> dict[str, float]:
        shares = weights / weights.sum()
        return {"rmse": float(shares @ self.errors**2) ** 0.5, "mae": float(shares @ self.losses)}


assess = NumberAssessment


def read_shared(
    entrants: Sequence[Entrant], source: Source, reading: Reading, _: object
) -> SharedRows:
    return read_shared_items(entrants, source, reading, label_cells)


def label_cells(holdout: NumericHoldout) -> list[str]:
    return list(map(repr, holdout.truth.tolist()))


assess_unlearned = partial(assess_unlearned_items, assess, label_cells)
