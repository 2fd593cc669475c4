"""Batches of tensors, and the bucketing that puts items of similar length together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from seqserve.core.arrays import Array, Tensors
from seqserve.runtime.plan import Rows, collate

Batch = dict[str, Tensor]
Augment = Callable[[Batch, np.random.Generator], Batch]

# How many batches are sorted together. A larger pool saves more padding, but where length tells
# the classes apart, a series model's batch norm would see one class at a time.
TEXT_POOL, SERIES_POOL = 32, 3


def as_batch(arrays: Tensors) -> Batch:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def to_device(batch: Batch, network: nn.Module) -> Batch:
    device = next(network.parameters()).device
    return {name: tensor.to(device) for name, tensor in batch.items()}


def in_groups(indices: Array, size: int) -> list[Array]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


class TrainingSet(ABC):
    """Items with their targets, in the form that a network reads."""

    lengths: Array  # [items]
    targets: Array  # [items, ...]

    @abstractmethod
    def inputs(self, indices: Array) -> Tensors:
        """The network's inputs for these items, padded to the longest."""

    def batch(self, indices: Array) -> Batch:
        return as_batch(self.inputs(indices) | {"targets": self.targets[indices]})

    def by_length(self, indices: Array) -> Array:
        return indices[np.argsort(self.lengths[indices], kind="stable")]

    def epoch(
        self, groups: Sequence[Array], pool: int, rng: np.random.Generator, augment: Augment | None
    ) -> Iterator[Batch]:
        """A batch for each group, in random order. Each `pool` groups are redealt by length."""
        buckets: list[Array] = []
        for start in range(0, len(groups), pool):
            pooled = groups[start : start + pool]
            ends = np.cumsum([len(group) for group in pooled])
            buckets += np.split(self.by_length(np.concatenate(pooled)), ends[:-1])
        for index in rng.permutation(len(buckets)):
            batch = self.batch(buckets[index])
            yield augment(batch, rng) if augment else batch


class EncodedSet(TrainingSet):
    """Items as a task encodes them for its graph."""

    def __init__(self, rows: Sequence[Rows], targets: Array) -> None:
        self.rows, self.targets = rows, targets
        self.lengths = np.array([each.inputs.get("lengths", [0])[0] for each in rows])

    def inputs(self, indices: Array) -> Tensors:
        arrays = collate([self.rows[index] for index in indices])
        return {name: np.array(array) for name, array in arrays.items()}  # torch wants writable
