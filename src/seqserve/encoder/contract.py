"""What a bundle says about the outputs of an encoder. Each input's contract adds to it."""

import numpy as np
from pydantic import PositiveFloat

from ..core.arrays import Floats
from ..core.record import Record
from ..task import Contract, Facts

INTERVAL_LEVEL = 0.9


class Target(Record, defer_build=True):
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
        """Gives each value's low and high end, [items, 2], or None if it was never calibrated."""
        if not self.errors:
            return None
        knots, *ends = zip(*self.errors, strict=True)
        errors = np.column_stack([np.interp(values, knots, each) for each in ends])
        return np.asarray((values[:, None] + errors).clip(*self.bounds))


class EncoderContract(Contract):
    labels: tuple[
        str, ...
    ]  # of the logits; a regressor's one is its target, and an embedder has none
    temperature: PositiveFloat = 1.0  # divides the logits
    thresholds: tuple[float, ...] = ()  # a multi-label model has one for each label
    target: Target | None = None  # a regressor has one
    embedding_width: int = 0  # export sets it; 0 for a graph that gives no `embedding`
    # Evenly spaced quantiles of the graph's `distance` on validation items; empty if it has none.
    novelty: tuple[float, ...] = ()

    def describe_extras(self) -> Facts:
        """Says what the model gives besides the answer of its head."""
        extras = ["a novelty score"] if self.novelty else []
        if self.embedding_width:
            extras.append(f"a vector of {self.embedding_width:,} numbers on /embed")
        return {"also": " and ".join(extras)} if extras else {}
