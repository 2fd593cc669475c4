"""What all classifiers share: items that are ready for the graph, a row each."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...data.arrays import Array, Tensors
from ...data.items import Inputs, Items
from ...runtime.plan import Rows
from ..task import Task
from .explain import Occlusion
from .options import ClassifyOptions


@dataclass(frozen=True, slots=True)
class Encoded:
    """A group's items that passed their checks."""

    items: Items
    widths: Array  # [items]: tokens
    inputs: Callable[[Array], Tensors]  # the graph's, for the items at these indices
    occlusion: Callable[[int], Occlusion] | None = None  # for the item at this index

    def rows(self, indices: Array, width: int) -> Rows:
        return Rows(self.inputs(indices), len(indices), width)


class ClassifierTask(Task):
    """Its contract has `labels`, in the order of the graph's logits."""

    serves = "classifier"
    route = "classify"

    @property
    def temperature(self) -> float:
        """Divides the logits."""
        return float(getattr(self.contract, "temperature", 1))

    @abstractmethod
    def encode(self, items: Any, options: ClassifyOptions) -> Encoded:
        """Checks one group of the items that `parse` or `read` gave."""

    def item_rows(self, inputs: Inputs[Any]) -> dict[int, Rows]:
        """The row of each item that passes its checks, by rising place in the roster."""
        groups = (self.encode(group, ClassifyOptions()) for group in inputs.groups)
        by_place = {
            place: encoded.rows(np.array([index]), int(encoded.widths[index]))
            for encoded in groups
            for index, place in enumerate(encoded.items.places.tolist())
        }
        return {place: by_place[place] for place in sorted(by_place)}

    def first_rows(self, items: Sequence[object]) -> list[Rows]:
        return list(self.item_rows(self.parse(items)).values())
