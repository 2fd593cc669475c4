"""Checks a graph against torch, on the inputs that real items produce."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from seqserve.core.arrays import Tensors
from seqserve.runtime.plan import Rows, Run, collate

from ..graph.framing.base import Framing
from ..models.network import Network

BATCH_SIZES = (1, 3, 5)
BATCH_TOLERANCE = 1e-6


class ExportError(RuntimeError):
    """A graph does not compute what its network does. This is a fault of ours."""


def run_torch(network: Network, inputs: Tensors) -> Tensors:
    with torch.no_grad():
        outputs = network({name: torch.tensor(array) for name, array in inputs.items()})
    return {name: output.numpy() for name, output in outputs.items()}


def run_framed(network: Network, framing: Framing, inputs: Tensors) -> Tensors:
    """What the whole graph should give for raw inputs, with torch as its network."""
    return framing.run(partial(run_torch, network), inputs)


def deal(rows: Sequence[Rows], sizes: Sequence[int]) -> list[list[Rows]]:
    """Batches whose sizes cycle through `sizes`, with lengths mixed as they come."""
    batches: list[list[Rows]] = []
    for key in dict.fromkeys(each.key for each in rows):
        alike = [each for each in rows if each.key == key]
        while alike:
            size = sizes[len(batches) % len(sizes)]
            batches.append(alike[:size])
            alike = alike[size:]
    return batches


class Reference:
    """What torch gives for each item alone. Without a framing, the graph is the bare network."""

    def __init__(
        self, network: Network, rows: Sequence[Rows], framing: Framing | None = None
    ) -> None:
        self.framing = framing
        self.batches = deal(rows, BATCH_SIZES)
        self.rows = [each for batch in self.batches for each in batch]
        run = partial(run_framed, network, framing) if framing else partial(run_torch, network)
        self.outputs = self.alone(run)

    def compared(self, run: Run, inputs: Tensors) -> Tensors:
        outputs = run(inputs)
        return self.framing.in_network_units(inputs, outputs) if self.framing else outputs

    def alone(self, run: Run) -> list[Tensors]:
        return [self.compared(run, each.inputs) for each in self.rows]

    def batched(self, run: Run) -> list[Tensors]:
        """Each item's outputs from a shared, padded run, cut to the shape they have alone."""
        results: list[Tensors] = []
        for batch in self.batches:
            outputs, start = self.compared(run, collate(batch)), 0
            for rows in batch:
                alone = self.outputs[len(results)]
                own = {name: output[start : start + rows.count] for name, output in outputs.items()}
                results.append({name: own[name][:, : alone[name].shape[1]] for name in alone})
                start += rows.count
        return results

    def error(self, run: Run) -> float:
        return relative_error(self.batched(run), self.outputs)

    def mean_error(self, run: Run) -> float:
        """The mean difference in the first output, relative to its mean size."""
        name = next(iter(self.outputs[0]))
        actual, expected = (
            np.concatenate([each[name].ravel() for each in outputs])
            for outputs in (self.batched(run), self.outputs)
        )
        return float(np.abs(actual - expected).mean() / max(np.abs(expected).mean(), 1e-6))

    def check_batch_independence(self, run: Run, name: str) -> None:
        error = relative_error(self.batched(run), self.alone(run))
        if not error <= BATCH_TOLERANCE:
            raise ExportError(f"{name} answers differently alone and in a batch, by {error:.2g}.")


def flatten(outputs: Sequence[Tensors]) -> np.ndarray:
    return np.concatenate([each[name].ravel() for each in outputs for name in sorted(each)])


def relative_error(actual: Sequence[Tensors], expected: Sequence[Tensors]) -> float:
    """The largest difference, relative to the outputs' scale (at least 1). NaN stays NaN."""
    wanted = flatten(expected)
    return float(np.abs(flatten(actual) - wanted).max() / max(1.0, np.abs(wanted).max()))
