"""The work that one item needs, and how several items share one run of a graph."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.arrays import Array, Tensors

Answer = dict[str, Any]  # one entry of `predictions` or `forecasts`, ready for JSON


@dataclass(slots=True)
class Rows:
    """One item's share of one run.

    Each input is [count, ...]. Items may differ on axis 1, which `collate` pads with zeros, and on
    no other. An input named `groups` numbers the item's series from 0; `collate` keeps items apart.
    """

    inputs: Tensors
    count: int
    width: int  # tokens in the longest row
    key: Hashable = None  # only rows with equal keys may share a run

    @property
    def tokens(self) -> int:
        return self.count * self.width


class Plan(ABC):
    """One validated item on its way to an answer: run `rows`, `accept`, until `rows` is None."""

    __slots__ = ("cost", "rows")

    rows: Rows | None
    cost: int  # tokens over all of its runs

    @abstractmethod
    def accept(self, outputs: Tensors) -> None:
        """Takes this item's rows of the graph's outputs, and sets `rows` for the next run."""

    @abstractmethod
    def finish(self) -> Answer:
        """The answer in the user's terms. Raises `InputError` if it would not be finite."""


def collate(batch: Sequence[Rows]) -> Tensors:
    if len(batch) == 1:
        return batch[0].inputs
    inputs = {name: stack([rows.inputs[name] for rows in batch]) for name in batch[0].inputs}
    if "groups" in inputs:
        counts = [rows.count for rows in batch]
        inputs["groups"] += np.cumsum([0, *counts[:-1]], dtype=np.int32).repeat(counts)
    return inputs


def stack(parts: Sequence[Array]) -> Array:
    """Joins along axis 0, padding axis 1 with zeros on the right."""
    first = parts[0]
    if first.ndim == 1 or len(steps := {part.shape[1] for part in parts}) == 1:
        return np.concatenate(parts)
    stacked = np.zeros((sum(map(len, parts)), max(steps), *first.shape[2:]), first.dtype)
    start = 0
    for part in parts:
        stacked[start : start + len(part), : part.shape[1]] = part
        start += len(part)
    return stacked
