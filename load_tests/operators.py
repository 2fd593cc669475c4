"""Where a model's time goes, by operator, and how near its arithmetic comes to the core's peak."""

import json
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Annotated, Any

import numpy as np
import typer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import seqserve
from seqserve.core.arrays import Tensors
from seqserve.evaluate.scoring import read_holdout
from seqserve.io.options import Reading
from seqserve.model_export.export.bundle import load_network
from seqserve.model_export.export.kinds import make_framing
from seqserve.model_export.export.verify import run_framed
from seqserve.runtime.plan import Rows
from seqserve.runtime.session import (  # type: ignore[attr-defined]
    find_graph,
    kernel_library,
    onnxruntime,
    session_options,
)

from .hardware import peak

ROUNDS = 3  # each node's quickest counts
COUNTED_ITEMS = 8
SMALLEST_SHARE = 0.02  # operators below it are summed as "others"


def open_model(bundle: Path) -> seqserve.Model:
    return seqserve.load(bundle, device="cpu", precision="int8", threads=1)


def graph_inputs(model: seqserve.Model, call: Callable[[], object]) -> list[Tensors]:
    """Of each run that `call` makes."""
    runs, run_graph = [], model.run_graph

    def record(inputs: Tensors) -> Tensors:
        runs.append(inputs)
        return run_graph(inputs)

    model.run_graph = record
    call()
    model.run_graph = run_graph
    return runs


def operator_shares(model: seqserve.Model, runs: Sequence[Tensors]) -> dict[str, float]:
    """From ONNX Runtime's profiler, the largest first."""
    path = model.bundle.folder / find_graph(model.bundle, "cpu", model.session.precision).file
    options = session_options(threads=1)
    options.register_custom_ops_library(str(kernel_library()))
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        for inputs in [*runs] * ROUNDS:
            session.run(None, inputs)
        events = json.loads(Path(session.end_profiling()).read_text())
    by_node = defaultdict(list)
    for event in events:
        if event["cat"] == "Node":
            by_node[event["args"]["op_name"], event["name"]].append(event["dur"])
    totals: Counter[str] = Counter()
    for (operator, _), microseconds in by_node.items():
        totals[operator] += int(np.reshape(microseconds, (ROUNDS, -1)).min(0).sum())
    shares = {name: each / totals.total() for name, each in totals.most_common()}
    large = {name: round(share, 2) for name, share in shares.items() if share >= SMALLEST_SHARE}
    return large | {"others": round(sum(shares[name] for name in shares.keys() - large), 2)}


def multiply_adds(model: seqserve.Model, items: Sequence[Rows]) -> float:
    """Of the network as torch computes it, for an average item. The graph skips some of them."""
    network, framing = load_network(model.bundle).requires_grad_(False), make_framing(model.task)
    counts = []
    for rows in items[:: -(-len(items) // COUNTED_ITEMS)]:
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            run_framed(network, framing, rows.inputs)
        counts.append(counter.get_total_flops() / 2)
    return float(mean(counts))


def profile(
    model: seqserve.Model, runs: Sequence[Tensors], items: Sequence[Rows]
) -> dict[str, Any]:
    """`runs` are the graph's inputs in batches, and `items` those of some of their items alone."""
    seconds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for inputs in runs:
            model.session.run(inputs)
        seconds.append(time.perf_counter() - start)
    each = min(seconds) / sum(len(next(iter(inputs.values()))) for inputs in runs)
    work = multiply_adds(model, items) / mean(rows.count for rows in items)
    return {
        "graph_microseconds": round(1e6 * each, 1),
        "million_multiply_adds": round(work / 1e6, 2),
        "share_of_peak": round(work / each / peak(int8=True), 2),
        "operators": operator_shares(model, runs),
    }


def main(
    model: Annotated[Path, typer.Argument(metavar="MODELS/NAME")],
    file: Annotated[Path, typer.Argument(help="Data that `seqserve evaluate` takes.")],
    runs: Annotated[int, typer.Option(help="The most runs to profile, spread over the file.")] = 8,
) -> None:
    """Profiles the INT8 graph on one thread, and prints JSON. The figures are for one item."""
    loaded = open_model(model)
    route = loaded.route(loaded.task.route)
    pieces = loaded.answer_table(route, file, Reading(), route.options())
    inputs = graph_inputs(loaded, lambda: list(islice(pieces, 1)))
    items = read_holdout(loaded.task, file, Reading()).sample(loaded.task, COUNTED_ITEMS)
    print(json.dumps(profile(loaded, inputs[:: -(-len(inputs) // runs)], items), indent=2))


if __name__ == "__main__":
    typer.run(main)
