"""Writes a network's graphs, verifies them, and publishes them as a new version."""

from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from seqserve.bundle import WEIGHTS, Bundle, checksum, publish, staging
from seqserve.console import progress
from seqserve.manifest import GraphEntry, Manifest, Precision
from seqserve.model import Model
from seqserve.runtime import Session
from seqserve.task import Holdout, Task

from ..models.network import Network, build_network
from .cpu import CpuGraph
from .graph import Graph
from .verify import ExportError, Reference, first_rows

CHECKED_ITEMS = 18
# The largest error that rounding explains. Beyond it, the graph is wrong.
TOLERANCES = {"fp32": 1e-3, "fp16": 5e-2}
# Without answers to score, INT8 is judged by its mean distance from torch on the probes.
PROBE_TOLERANCE = 0.05


def load_network(bundle: Bundle) -> Network:
    bundle.verify([WEIGHTS])
    network = build_network(bundle.manifest.architecture)
    network.load_state_dict(load_file(bundle.folder / WEIGHTS))
    return network.eval()


def export_bundle(
    network: Network,
    task: Task,
    out: Path,
    *,
    holdout: Holdout | None = None,
    training: dict[str, Any] | None = None,
    source: dict[str, Any] | None = None,
) -> Bundle:
    """Adds a version to `out` (`MODELS/NAME`). `holdout` decides between INT8 and fp32."""
    network = network.cpu().eval()
    probes = task.probes()
    samples = list(holdout.sample(CHECKED_ITEMS)) if holdout else []
    reference = Reference(network, first_rows(task, [*probes, *samples]))
    with staging(out) as folder:
        task.save(folder)
        weights = {name: each.contiguous() for name, each in network.state_dict().items()}
        save_file(weights, folder / WEIGHTS)
        manifest = Manifest(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            producer=f"seqserve {version('seqserve')}",
            task="classifier" if task.route == "classify" else "forecaster",
            kind=task.kind,
            contract=task.contract.model_dump(mode="json"),
            architecture=network.architecture(),
            graphs=(),
            precision="fp32",
            precision_reason="",
            checked_on="data" if holdout else "probes",
            example=probes[0],
            training=training,
            source=source,
            checksums={},
        )
        models: dict[Precision, Model] = {}
        entries: dict[Precision, GraphEntry] = {}
        for precision in ("fp32", "int8"):
            progress.print(f"Exporting and verifying the {precision} graph")
            entry = write_graph(network, CpuGraph(precision), folder, "cpu", precision)
            models[precision] = Model(
                Bundle(folder, manifest), Session(folder / entry.file, precision)
            )
            entries[precision] = check_cpu_graph(entry, models[precision], reference, holdout)
        precision, reason = choose_precision(entries, models["int8"], reference, holdout)
        bundle = publish(
            folder,
            manifest.model_copy(
                update={
                    "graphs": tuple(entries.values()),
                    "precision": precision,
                    "precision_reason": reason,
                    "checksums": {path.name: checksum(path) for path in sorted(folder.iterdir())},
                }
            ),
        )
    progress.print(f"The default on a CPU is {precision}: {reason}.")
    return bundle


def write_graph(
    network: Network, graph: Graph, folder: Path, device: Any, precision: Precision
) -> GraphEntry:
    file = f"{device}-{precision}.onnx"
    network.emit(graph)
    graph.save(folder / file)
    return GraphEntry(
        device=device, precision=precision, file=file, operators=tuple(graph.operators())
    )


def check_cpu_graph(
    entry: GraphEntry, model: Model, reference: Reference, holdout: Holdout | None
) -> GraphEntry:
    error = reference.error(model.session.run)
    if not error <= TOLERANCES.get(entry.precision, float("inf")):
        raise ExportError(f"{entry.file} differs from torch by {error:.2g}.")
    if model.session.uses_kernels:
        reference.check_batch_independence(model.session.run, entry.file)
    return entry.model_copy(update={"error": error, "scores": holdout and holdout.score(model)})


def choose_precision(
    entries: dict[Precision, GraphEntry], int8: Model, reference: Reference, holdout: Holdout | None
) -> tuple[Precision, str]:
    if holdout:
        harm = holdout.harm(entries["fp32"].scores or {}, entries["int8"].scores or {})
        if harm:
            return "fp32", f"with INT8, {harm} on the validation data"
        return "int8", "it does as well as fp32 on the validation data"
    error = reference.mean_error(int8.session.run)
    reason = f"INT8 is within {error:.1%} of fp32 on built-in probes; `--data` checks real inputs"
    return "int8" if error <= PROBE_TOLERANCE else "fp32", reason
