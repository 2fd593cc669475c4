"""Checks a network's graphs against torch, and chooses the precision that is the default."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from seqserve.core.arrays import Tensors
from seqserve.core.console import progress
from seqserve.evaluate.metrics import (
    HIGHER_IS_BETTER,
    count_labels,
    mean_cosine,
)
from seqserve.evaluate.scoring import Holdout
from seqserve.model import Model
from seqserve.runtime.bundle import Bundle, Device, GraphEntry, Precision
from seqserve.runtime.plan import Plan, Result, Rows, Run, collate, complete
from seqserve.runtime.session import Session
from seqserve.task import Scores, Task

from ..graph.cpu import CpuGraph
from ..graph.framing import Framing
from ..graph.graph import Graph
from ..graph.weights import StoredOffsets
from ..models.network import Network
from .kinds import BLUEPRINTS, Blueprint, Head, make_framing

BATCH_SIZES = (1, 3, 5)
BATCH_TOLERANCE = 1e-6
# The largest error that rounding explains. Beyond it, the graph is wrong.
# INT8 only has to be finite here: `choose_precision` judges it.
TOLERANCES = {"fp32": 1e-3, "fp16": 0.1, "int8": sys.float_info.max}
# Without answers to score, INT8 is judged by its mean distance from torch on the probes.
PROBE_TOLERANCE = 0.05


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
        return measure_error(self.run_batched(run), self.outputs)

    def check_batch_independence(self, run: Run, name: str) -> None:
        error = measure_error(self.run_batched(run), self.run_alone(run))
        if not error <= BATCH_TOLERANCE:
            raise ExportError(f"{name} answers differently alone and in a batch, by {error:.2g}.")


def join_outputs(outputs: Sequence[Tensors]) -> np.ndarray:
    return np.concatenate([each[name].ravel() for each in outputs for name in sorted(each)])


def measure_error(actual: Sequence[Tensors], expected: Sequence[Tensors]) -> float:
    """Measures the largest difference, relative to the outputs' scale (at least 1). NaN stays."""
    wanted = join_outputs(expected)
    return float(np.abs(join_outputs(actual) - wanted).max() / max(1.0, np.abs(wanted).max()))


@dataclass
class Draft:
    """The graphs of a bundle that is not yet published, each verified as it is added."""

    staged: Bundle
    network: Network
    framing: Framing
    reference: Reference
    holdout: Holdout | None
    graphs: list[GraphEntry] = field(default_factory=list)
    models: dict[Precision, Model] = field(default_factory=dict)  # the CPU graphs
    answers: dict[Precision, Any] = field(default_factory=dict)  # theirs to the holdout

    @property
    def blueprint(self) -> Blueprint:
        return BLUEPRINTS[self.staged.manifest.kind]

    def add(
        self,
        network: Network,
        graph: Graph,
        device: Device,
        precision: Precision,
        stored: StoredOffsets | None = None,
    ) -> None:
        """Writes and verifies a graph. Without `stored`, its own two files hold all of it."""
        progress.print(f"Exporting and verifying the {precision} graph for {device}")
        path = self.staged.folder / f"{device}-{precision}.onnx"
        self.framing.emit(graph, network.emit)
        graph.save(path, stored)
        # A CUDA graph is checked on the CPU too, so that exporting needs no GPU.
        session = Session(path, precision, use_kernels=device == "cpu")
        error = self.reference.error(session.run)
        if not error <= TOLERANCES[precision]:
            raise ExportError(f"{path.name} differs from torch by {error:.2g}.")
        if session.uses_kernels:
            self.reference.check_batch_independence(session.run, path.name)
        scores = None
        if device == "cpu":
            self.models[precision] = model = Model(self.staged, session)
            if self.holdout:
                exact = self.answers.get("fp32")
                scores, self.answers[precision] = self.holdout.score_graph(model, exact)
        entry = GraphEntry(
            device=device,
            precision=precision,
            file=path.name,
            operators=tuple(graph.operators()),
            error=error,
            scores=scores,
            shares_weights=stored is not None,
        )
        self.graphs.append(entry)

    def choose_precision(self) -> tuple[Precision, str]:
        """Chooses the default on a CPU, and says why."""
        head = self.blueprint.head
        if self.holdout:
            fp32, int8 = (graph.scores or {} for graph in self.graphs if graph.device == "cpu")
            if harm := find_int8_harm(head, fp32, int8, self.answers["fp32"]):
                return "fp32", f"with INT8, {harm} on the validation data"
            return "int8", "it does as well as fp32 on the validation data"
        expected = self.reference.outputs
        both = expected, self.reference.run_batched(self.models["int8"].session.run)
        if head.least_cosine:
            cosine = mean_cosine(*(np.concatenate([x["embedding"] for x in each]) for each in both))
            passes = cosine >= head.least_cosine
            found = f"have a mean cosine of {cosine:.4f} to fp32's"
        else:
            name = next(iter(expected[0]))
            exact, rounded = (np.concatenate([x[name].ravel() for x in each]) for each in both)
            error = np.abs(rounded - exact).mean() / max(np.abs(exact).mean(), 1e-6)
            passes = error <= PROBE_TOLERANCE
            found = f"differ from fp32's by {error:.1%} of their mean size"
        reason = f"on built-in probes, INT8's {head.outputs} {found} (--data checks real inputs)"
        return "int8" if passes else "fp32", reason


def find_int8_harm(head: Head, fp32: Scores, int8: Scores, rows: Any) -> str | None:
    """Says how INT8 is measurably worse, as in "accuracy falls from 0.950 to 0.910", or gives None.

    Of the true labels in a classifier's or a tagger's `rows`, INT8 may always miss one more.
    """
    if head.least_cosine:
        cosine = int8["cosine_to_fp32"]
        return f"the mean cosine to fp32 is {cosine:.3f}" if cosine < head.least_cosine else None
    costs = next(each for each in head.int8_costs if each.keys() <= fp32.keys())
    first = next(iter(costs))
    for name, allowed in costs.items():
        if name in HIGHER_IS_BETTER:
            missed = (fp32[first] - int8[first]) * count_labels(rows)[0].sum()
            if missed >= 1.5 and fp32[name] - int8[name] > allowed:
                return f"{name} falls from {fp32[name]:.3f} to {int8[name]:.3f}"
        elif fp32[name] is not None and int8[name] > fp32[name] * (1 + allowed):
            shown = "the RMSE" if name == "rmse" else name.upper()
            return f"{shown} rises from {fp32[name]:.4g} to {int8[name]:.4g}"
    return None


class Preview:
    """A `Runner` on one fp32 graph, made when it first runs. It can be pickled."""

    def __init__(self, network: Network, task: Task) -> None:
        self.network, self.task = network.cpu().eval(), task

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
