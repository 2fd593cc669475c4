"""What a contract says about the outputs of a model for series or texts."""

from pydantic import Field, PositiveFloat

from ...core.record import Record


class HeadContract(Record):
    labels: tuple[str, ...] = Field(min_length=1)  # of the logits; a regressor's one is its target
    temperature: PositiveFloat = 1.0
    thresholds: tuple[float, ...] = ()  # a multi-label model has one for each label
    embedding_width: int = 0  # export sets it; 0 for a graph that gives no `embedding`
    # Evenly spaced quantiles of the graph's `distance` on validation items; empty if it has none.
    novelty: tuple[float, ...] = ()
