"""What all classifiers share: turning checked items into the rows of a graph."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ...core.arrays import Array, Tensors
from ...core.errors import InputError
from ...core.items import Inputs, Items
from ...routes.task import Task
from ...runtime.plan import Rows
from .explain import Occlusion
from .options import ClassifyOptions, WindowOptions
from .segments import Cuts


@dataclass(frozen=True, slots=True)
class Encoded:
    """A group's items that passed their checks. Without `cuts`, each is one row."""

    items: Items
    widths: Array  # [rows]: tokens
    inputs: Callable[[Array], Tensors]  # the graph's, for the rows at these indices
    occlusion: Callable[[int], Occlusion] | None = None  # for the row at this index
    cuts: Cuts | None = None
    blank: Array | None = None  # bool [items]: texts with nothing to read, which get no label

    @property
    def cost(self) -> int:
        return int(sum(self.widths.tolist()))

    def first_row(self, index: int) -> int:
        return int(self.cuts.offsets[index]) if self.cuts else index

    def rows(self, indices: Array, width: int) -> Rows:
        return Rows(self.inputs(indices), len(indices), width)


class ClassifierTask(Task):
    """Its contract has `labels`, in the order of the graph's logits."""

    serves = "classifier"
    route = "classify"
    first_row_options: ClassVar = ClassifyOptions()  # for training and checks, which read one row

    @property
    def temperature(self) -> float:
        """Divides the logits."""
        return float(getattr(self.contract, "temperature", 1))

    @abstractmethod
    def encode(self, items: Any, options: ClassifyOptions) -> Encoded:
        """Checks one group of the items that `parse` or `read` gave."""

    def estimate_windows(self, items: Any, options: WindowOptions) -> int:
        """About how many rows a group will take, from its shapes alone."""
        return len(items)

    def count_rows(self, inputs: Inputs[Any], options: WindowOptions) -> int:
        """The size of a request: its items, with a long one counted once for each window."""
        added = (self.estimate_windows(items, options) - len(items) for items in inputs.groups)
        return inputs.roster.count + sum(added)

    def encode_all(self, inputs: Inputs[Any], options: ClassifyOptions) -> list[Encoded]:
        """The groups that still have items after their checks."""
        if self.field != "sequences" and options.sample_rate:
            raise InputError(f"`sample_rate` is for sequences, not {self.field}.")
        if self.field == "images" and options.in_windows:
            raise InputError("`window`, `stride` and `normal` are for sequences and texts.")
        groups = (self.encode(items, options) for items in inputs.groups)
        return [encoded for encoded in groups if len(encoded.items)]

    def item_rows(self, inputs: Inputs[Any]) -> dict[int, Rows]:
        """The first row of each item that passes its checks, by rising place in the roster."""
        by_place = {}
        for encoded in self.encode_all(inputs, self.first_row_options):
            for index, place in enumerate(encoded.items.places.tolist()):
                row = encoded.first_row(index)
                by_place[place] = encoded.rows(np.array([row]), int(encoded.widths[row]))
        return {place: by_place[place] for place in sorted(by_place)}

    def first_rows(self, items: Sequence[object]) -> list[Rows]:
        return list(self.item_rows(self.parse(items)).values())
