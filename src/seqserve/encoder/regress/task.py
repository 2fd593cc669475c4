"""What turns a classifier's task into a regressor's: the same items, and one output."""

import numpy as np
from pydantic import PositiveFloat

from ...core.arrays import Floats
from ...core.record import Record
from ..classify.task import ClassifierTask

INTERVAL_LEVEL = 0.9


class Target(Record):
    """The number that a regressor predicts: `mean + std * logit`, within its bounds."""

    mean: float = 0.0
    std: PositiveFloat = 1.0
    low: float | None = None  # where the training targets pile up, or 0 if none was negative
    high: float | None = None
    # For a few rising values: the value, and the errors at the low and high ends of its interval.
    errors: tuple[tuple[float, float, float], ...] = ()

    @property
    def bounds(self) -> tuple[float, float]:
        return -np.inf if self.low is None else self.low, np.inf if self.high is None else self.high

    def intervals(self, values: Floats) -> Floats | None:
        """[items, 2]; None for a model that was never calibrated."""
        if not self.errors:
            return None
        knots, *ends = zip(*self.errors, strict=True)
        errors = np.column_stack([np.interp(values, knots, each) for each in ends])
        return np.asarray((values[:, None] + errors).clip(*self.bounds))


class RegressorContract(Record):
    target: Target = Target()


class RegressorTask(ClassifierTask):
    """Comes before a series or text task among a class's bases."""

    serves = "regressor"
    route = "regress"
