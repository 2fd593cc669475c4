"""The runs of a graph that a list of items needs, a block of rows at a time."""

from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from ..core.arrays import Array, Tensors

BATCH_TOKENS = 8192  # padded tokens in one run, outside the service

Result = TypeVar("Result", covariant=True)
Run = Callable[[Tensors], Tensors]


@dataclass(slots=True)
class Rows:
    """Rows for a graph that do not depend on each other, so any range of them may run alone.

    Each input is [count, ...]. Rows with equal keys may differ on axis 1, which `collate` pads on
    the right, and on no other. So may an output that has an entry for each token.
    """

    inputs: Tensors
    count: int
    width: int  # tokens in the longest row
    key: Hashable = None  # only rows with equal keys may share a run

    @property
    def tokens(self) -> int:
        return self.count * self.width

    def __getitem__(self, part: slice) -> "Rows":
        inputs = {name: array[part] for name, array in self.inputs.items()}
        return Rows(inputs, len(range(self.count)[part]), self.width, self.key)


# Yields a block of rows at a time, is sent that block's outputs, and returns its result.
Runs = Generator[Rows, Tensors, Result]


class Plan(Generic[Result]):
    """Checked items on their way to a result: `step` it until `rows` is None.

    Only one block of rows exists at a time, so memory does not grow with the request.
    """

    __slots__ = ("_outputs", "_result", "_runs", "cost", "rows")

    rows: Rows | None  # what is left of the current block

    def __init__(self, runs: Runs[Result], cost: int = 0) -> None:
        self.cost = cost  # tokens over all of its runs, for the service's queue
        self._runs = runs
        self._outputs: list[Tensors] = []
        self._advance(None)

    def count_next(self, budget: int) -> int:
        """Counts the waiting rows that fit a budget of padded tokens. A wider one runs alone."""
        assert self.rows
        return max(1, min(self.rows.count, budget // self.rows.width))

    def step(self, run: Run, count: int) -> None:
        """Runs the graph once, on the first `count` waiting rows."""
        rows = self.rows
        assert rows
        if count < rows.count:
            self._outputs.append(run(rows[:count].inputs))
            self.rows = rows[count:]
            return
        outputs = run(rows.inputs)
        if self._outputs:
            parts, self._outputs = [*self._outputs, outputs], []
            outputs = {name: stack([part[name] for part in parts]) for name in outputs}
        self._advance(outputs)

    def _advance(self, outputs: Tensors | None) -> None:
        self.rows = None
        try:
            self.rows = next(self._runs) if outputs is None else self._runs.send(outputs)
        except StopIteration as done:
            self._result: Result = done.value

    def result(self) -> Result:
        return self._result


def complete(run: Run, plan: Plan[Result], budget: int = BATCH_TOKENS) -> Result:
    """Steps one plan to its end, within a budget of padded tokens for each run."""
    while plan.rows:
        plan.step(run, plan.count_next(budget))
    return plan.result()


def blocks(widths: Array, budget: int = BATCH_TOKENS) -> Iterator[tuple[Array, int]]:
    """Yields the indices and the width of similar rows, within a budget of padded tokens."""
    if len(widths) == 1:
        yield np.zeros(1, np.int64), int(widths[0])
        return
    order = np.argsort(widths, kind="stable")
    stop = len(order)
    while stop:  # from the widest, since that one sets how many fit
        width = int(widths[order[stop - 1]])
        start = max(0, stop - max(1, budget // width))
        yield order[start:stop], width
        stop = start


def collate(batch: Sequence[Rows]) -> Tensors:
    """Joins blocks of rows into the inputs of one run."""
    if len(batch) == 1:
        return batch[0].inputs
    return {name: stack([rows.inputs[name] for rows in batch]) for name in batch[0].inputs}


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
