"""Runs a network without a bundle, in torch or as a graph, and checks one against the other."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from seqserve.core.arrays import Tensors
from seqserve.kinds import ROUTES
from seqserve.runtime.plan import Plan, Result, Rows, Run, collate, complete
from seqserve.runtime.session import Session
from seqserve.task import Route, Task

from ..graph.cpu import CpuGraph
from ..graph.framing import Framing
from ..kinds import make_framing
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
    """Computes what the whole graph should give for raw inputs, with torch as its network."""
    return framing.run(partial(run_torch, network), inputs)


def deal_batches(rows: Sequence[Rows], sizes: Sequence[int]) -> list[list[Rows]]:
    """Deals rows into batches whose sizes cycle through `sizes`, with lengths mixed."""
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
        self.batches = deal_batches(framing.pin_choices(rows) if framing else rows, BATCH_SIZES)
        self.rows = [each for batch in self.batches for each in batch]
        run = partial(run_framed, network, framing) if framing else partial(run_torch, network)
        self.outputs = self.run_alone(run)

    def run_comparably(self, run: Run, inputs: Tensors) -> Tensors:
        outputs = run(inputs)
        return self.framing.in_network_units(inputs, outputs) if self.framing else outputs

    def run_alone(self, run: Run) -> list[Tensors]:
        return [self.run_comparably(run, each.inputs) for each in self.rows]

    def run_batched(self, run: Run) -> list[Tensors]:
        """Runs the items in shared, padded batches, and cuts each output to its shape alone."""
        results: list[Tensors] = []
        for batch in self.batches:
            outputs, start = self.run_comparably(run, collate(batch)), 0
            for rows in batch:
                alone = self.outputs[len(results)]
                own = {name: output[start : start + rows.count] for name, output in outputs.items()}
                results.append({name: own[name][:, : alone[name].shape[1]] for name in alone})
                start += rows.count
        return results

    def error(self, run: Run) -> float:
        return relative_error(self.run_batched(run), self.outputs)

    def mean_error(self, run: Run) -> float:
        """Measures the mean difference in the first output, relative to its mean size."""
        name = next(iter(self.outputs[0]))
        actual, expected = (
            np.concatenate([each[name].ravel() for each in outputs])
            for outputs in (self.run_batched(run), self.outputs)
        )
        return float(np.abs(actual - expected).mean() / max(np.abs(expected).mean(), 1e-6))

    def check_batch_independence(self, run: Run, name: str) -> None:
        error = relative_error(self.run_batched(run), self.run_alone(run))
        if not error <= BATCH_TOLERANCE:
            raise ExportError(f"{name} answers differently alone and in a batch, by {error:.2g}.")


def flatten(outputs: Sequence[Tensors]) -> np.ndarray:
    return np.concatenate([each[name].ravel() for each in outputs for name in sorted(each)])


def relative_error(actual: Sequence[Tensors], expected: Sequence[Tensors]) -> float:
    """Measures the largest difference, relative to the outputs' scale (at least 1). NaN stays."""
    wanted = flatten(expected)
    return float(np.abs(flatten(actual) - wanted).max() / max(1.0, np.abs(wanted).max()))


class Preview:
    """A `Runner` on one fp32 graph, made when it first runs. It can be pickled."""

    def __init__(self, network: Network, task: Task) -> None:
        self.network, self.task = network.cpu().eval(), task

    @property
    def main_route(self) -> Route:
        return ROUTES[self.task.route]

    @cached_property
    def session(self) -> Session:
        graph = CpuGraph("fp32")
        make_framing(self.task).emit(graph, self.network.emit)
        with TemporaryDirectory() as folder:  # the session keeps the weights open
            graph.save(path := Path(folder) / "cpu-fp32.onnx")
            return Session(path, "fp32")

    def run(self, plan: Plan[Result]) -> Result:
        return complete(self.session.run, plan, self.task.block_tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        return Preview, (self.network, self.task)


class TorchModel:
    """A `Runner` that answers as the exported graph will, with the network still in torch."""

    def __init__(self, network: Network, task: Task) -> None:
        self.task = task
        self._run = partial(run_framed, network.eval(), make_framing(task))

    def run(self, plan: Plan[Result]) -> Result:
        return complete(self._run, plan)
