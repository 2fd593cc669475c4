"""Writes a network's graphs, verifies them, and publishes them as a new version."""

import json
import math
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file
from torch import nn

from seqserve.core.arrays import Array
from seqserve.core.console import progress
from seqserve.core.panel import offsets_of
from seqserve.evaluate.items import LabelledItems, predict_column, predict_items
from seqserve.evaluate.metrics import EntityRows, LabelRows, count_labels, mean_cosine
from seqserve.evaluate.scoring import Holdout, score_items, score_model
from seqserve.model import Model
from seqserve.runtime.bundle import (
    LEARNED,
    REPORT,
    WEIGHTS,
    Bundle,
    Device,
    GraphEntry,
    Manifest,
    Precision,
    checksum,
    publish,
    stage_bundle,
)
from seqserve.runtime.session import Session
from seqserve.task import Runner, Scores, Task

from ..graph.builder import as_array
from ..graph.cpu import CpuGraph
from ..graph.cuda import CudaGraph
from ..graph.framing import Framing
from ..graph.fused import LinearPlan, pack_matrix
from ..graph.graph import CACHE_LINE, Graph, StoredOffsets, digest_array
from ..kinds import build_network, make_framing
from ..models.chronos import Chronos2, ZeroShot
from ..models.network import Network
from ..models.text import TextConfig
from .calibration import FINE_ABOVE, find_fp16_overflows, plan_int8, record_ranges, remove_dead_work
from .release import announce_release, find_reason_to_hold
from .verify import ExportError, Reference

CHECKED_ITEMS = 18
COARSE_LIMIT = 0.03  # in place of `FINE_ABOVE`, for networks whose answers bear more rounding
# The largest error that rounding explains. Beyond it, the graph is wrong.
# INT8 only has to be finite here: `choose_precision` judges it.
TOLERANCES = {"fp32": 1e-3, "fp16": 0.1, "int8": sys.float_info.max}
# What INT8 may cost on validation data: a fall in a score, or a rise in an error as a share of it.
CLASS_FALLS = {"accuracy": 0.005, "macro_f1": 0.02}
LABEL_SET_FALLS = {"micro_f1": 0.01, "macro_f1": 0.03}
ENTITY_FALLS = {"entity_f1": 0.01}
FORECAST_RISES = {"mase": 0.01, "mae": 0.01, "pinball": 0.01}
RMSE_RISE = {"rmse": 0.02}
LEAST_COSINE = 0.99  # between a text's vectors in INT8 and in fp32, on average
# Without answers to score, INT8 is judged by its mean distance from torch on the probes.
PROBE_TOLERANCE = 0.05
# The share of a layer's strength that its dead units may take with them: less than rounding does.
NEGLIGIBLE = 2e-3
PANELS = "_panels"  # ends the stored name of a matrix that is laid out as the fp32 kernels read it


def store_network(network: Network, path: Path) -> StoredOffsets:
    """Writes a safetensors file whose arrays the graphs can map as they lie.

    The library's own writer does not align them to cache lines.
    """
    arrays = {name: as_array(each) for name, each in network.state_dict().items()}
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Linear):
            del arrays[f"{name}.weight"]
            matrix = pack_matrix(layer.weight, None, LinearPlan(exact=True))
            arrays[f"{name}.weight{PANELS}"] = matrix.weights
    # The format allows no gaps, so the arrays whose sizes keep the most alignment come first.
    ordered = sorted(arrays.items(), key=lambda each: -math.gcd(each[1].nbytes, CACHE_LINE))
    edges = offsets_of([array.nbytes for _, array in ordered]).tolist()
    entries = {
        name: {
            "dtype": "BOOL"
            if each.dtype == bool
            else f"{each.dtype.kind.upper()}{8 * each.itemsize}",
            "shape": each.shape,
            "data_offsets": span,
        }
        for (name, each), span in zip(ordered, pairwise(edges), strict=True)
    }
    header, offsets = json.dumps(entries).encode(), {}
    header += b" " * (-(8 + len(header)) % CACHE_LINE)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _, array in ordered:
            offsets[digest_array(array)] = file.tell()
            file.write(np.ascontiguousarray(array).data)
    return offsets


def load_network(bundle: Bundle) -> Network:
    bundle.verify([WEIGHTS])
    network = build_network(bundle.manifest.architecture)
    weights = load_file(bundle.folder / WEIGHTS)
    for name, own in network.state_dict().items():
        if name + PANELS in weights:
            weights[name] = weights.pop(name + PANELS).mT.flatten(0, 1)[: len(own)]
    network.load_state_dict(weights)
    return network.eval()


def export_bundle(
    network: Network,
    task: Task,
    out: Path,
    *,
    holdout: Holdout | None = None,
    training: dict[str, Any] | None = None,
    source: dict[str, Any] | None = None,
    learned: Array | None = None,
    inherited: Array | None = None,
    before_refit: Runner | None = None,
    origin: Bundle | None = None,
    promote: bool = False,
    cuda_int8: bool = False,
    report: Callable[[Path, Manifest, "Draft"], None] | None = None,
) -> Bundle:
    """Adds a version to `out` (`MODELS/NAME`). `holdout` decides between INT8 and fp32.

    `learned` has the digests of the training data, and `inherited` those of the model that training
    started from. `before_refit` is the model from before it learned `holdout`. `origin` is the
    version whose weights these are. A version that fails the release check is held back, unless
    `promote` is set.
    """
    network = network.cpu().eval()
    probes, framing = task.probes(), make_framing(task)
    samples = holdout.sample(task, CHECKED_ITEMS) if holdout else []
    with record_ranges(network) as ranges:
        reference = Reference(network, [*task.first_rows(probes), *samples], framing)
    contract = task.contract.model_dump(mode="json")
    if "embedding" in reference.outputs[0]:
        contract["embedding_width"] = reference.outputs[0]["embedding"].shape[1]
    manifest = Manifest(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        producer=f"seqserve {version('seqserve')}",
        task=task.serves,
        kind=task.kind,
        contract=contract,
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
    with stage_bundle(out) as folder:
        task.save(folder)
        if digests := [each for each in (learned, inherited) if each is not None]:
            np.unique(np.concatenate(digests)).tofile(folder / LEARNED)
        stored = store_network(network, folder / WEIGHTS)
        draft = Draft(Bundle(folder, manifest), network, framing, reference, holdout)
        draft.add(remove_dead_work(network, ranges)[0], CpuGraph("fp32"), "cpu", "fp32", stored)
        lean, lean_ranges = remove_dead_work(network, ranges, NEGLIGIBLE)
        plan = plan_int8(lean_ranges, choose_rounding_limit(network))
        draft.add(lean, CpuGraph("int8", plan), "cpu", "int8")
        draft.add(network, CudaGraph("fp16", find_fp16_overflows(ranges)), "cuda", "fp16", stored)
        if cuda_int8:
            graph = CudaGraph("int8", find_fp16_overflows(lean_ranges))
            draft.add(lean, graph, "cuda", "int8", stored)
        precision, reason = draft.choose_precision()
        found = {"graphs": tuple(draft.graphs), "precision": precision, "precision_reason": reason}
        manifest = manifest.model_copy(update=found)
        if origin and not holdout and origin.manifest.checked_on == "data":
            manifest = keep_validation(manifest, origin.manifest)
        if not promote:
            candidate = before_refit or draft.models[manifest.precision]
            why = find_reason_to_hold(
                Bundle(folder, manifest), candidate, holdout, inherited, origin
            )
            manifest = manifest.model_copy(update={"held_because": why})
        if report:
            report(folder / REPORT, manifest, draft)
        checksums = {path.name: checksum(path) for path in sorted(folder.iterdir())}
        bundle = publish(folder, manifest.model_copy(update={"checksums": checksums}))
    progress.print(f"The default on a CPU is {manifest.precision}: {manifest.precision_reason}.")
    announce_release(bundle, force=promote)
    return bundle


def choose_rounding_limit(network: Network) -> float:
    """Chooses the error, as a share of a layer's output, past which it gets finer weights."""
    # Even so, Chronos-2's rounding is a fortieth of its forecasts' own uncertainty.
    if isinstance(network, Chronos2 | ZeroShot):
        return COARSE_LIMIT
    # An embedder's mean over tokens averages their errors, and it decides no close labels.
    config = network.config
    averages = isinstance(config, TextConfig) and not config.classes and config.pooling == "mean"
    return COARSE_LIMIT if averages else FINE_ABOVE


def keep_validation(new: Manifest, old: Manifest) -> Manifest:
    """Carries over the scores and the choice of precision that data gave the same weights."""
    scores = {(graph.device, graph.precision): graph.scores for graph in old.graphs}
    graphs = tuple(
        graph.model_copy(update={"scores": scores.get((graph.device, graph.precision))})
        for graph in new.graphs
    )
    kept = old.model_dump(include={"precision", "precision_reason", "checked_on"})
    return new.model_copy(update=kept | {"graphs": graphs})


def find_int8_harm(fp32: Scores, int8: Scores, labels: int) -> str | None:
    """Says how INT8 is measurably worse, as in "accuracy falls from 0.950 to 0.910", or gives None.

    `labels` counts a classifier's true labels, of which INT8 may always miss one more.
    """
    if (cosine := int8.get("cosine_to_fp32")) is not None:
        return f"the mean cosine to fp32 is {cosine:.3f}" if cosine < LEAST_COSINE else None
    if not fp32.keys() & {"accuracy", "entity_f1"}:
        for name, allowed in (RMSE_RISE if "rmse" in fp32 else FORECAST_RISES).items():
            if fp32[name] is not None and int8[name] > fp32[name] * (1 + allowed):
                shown = "the RMSE" if name == "rmse" else name.upper()
                return f"{shown} rises from {fp32[name]:.4g} to {int8[name]:.4g}"
        return None
    falls = LABEL_SET_FALLS if "micro_f1" in fp32 else CLASS_FALLS
    falls = ENTITY_FALLS if "entity_f1" in fp32 else falls
    first = next(iter(falls))
    for name, allowed in falls.items():
        if (fp32[first] - int8[first]) * labels >= 1.5 and fp32[name] - int8[name] > allowed:
            return f"{name} falls from {fp32[name]:.3f} to {int8[name]:.3f}"
    return None


class Draft:
    """The graphs of a bundle that is not yet published, each verified as it is added."""

    def __init__(
        self,
        staged: Bundle,
        network: Network,
        framing: Framing,
        reference: Reference,
        holdout: Holdout | None,
    ) -> None:
        self.staged, self.network, self.framing = staged, network, framing
        self.reference, self.holdout = reference, holdout
        self.graphs: list[GraphEntry] = []
        self.models: dict[Precision, Model] = {}  # the CPU graphs
        self.rows: dict[Precision, Any] = {}  # their answers to the holdout's items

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
            self.models[precision] = Model(self.staged, session)
            scores = self.holdout and self.score(self.holdout, precision)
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

    def score(self, holdout: Holdout, precision: Precision) -> Scores:
        """Scores a CPU graph. An embedder has no right answers, so fp32's stand in for them."""
        model, rows = self.models[precision], self.rows
        if not isinstance(holdout, LabelledItems):
            return score_model(model, holdout)
        if model.task.serves == "embedder":
            rows[precision] = predict_column(model, holdout.items, "vectors")
            cosine = mean_cosine(rows["fp32"], rows[precision])
            return {"cosine_to_fp32": cosine, "items": len(holdout.items), "baselines": {}}
        rows[precision] = predict_items(model, holdout)
        scores = score_items(model.task, rows[precision])
        return scores | {"seen_in_training": True} if holdout.before_refit else scores

    def choose_precision(self) -> tuple[Precision, str]:
        if self.holdout:
            fp32, int8 = (graph.scores or {} for graph in self.graphs if graph.device == "cpu")
            rows = self.rows.get("fp32")
            labels = (
                int(count_labels(rows)[0].sum()) if isinstance(rows, LabelRows | EntityRows) else 0
            )
            if harm := find_int8_harm(fp32, int8, labels):
                return "fp32", f"with INT8, {harm} on the validation data"
            return "int8", "it does as well as fp32 on the validation data"
        reference, run = self.reference, self.models["int8"].session.run
        task, advice = self.staged.manifest.task, "(--data checks real inputs)"
        if task == "embedder":
            both = reference.outputs, reference.run_batched(run)
            cosine = mean_cosine(*(np.concatenate([x["embedding"] for x in each]) for each in both))
            passes = cosine >= LEAST_COSINE
            found = f"vectors have a mean cosine of {cosine:.4f} to fp32's"
        else:
            error = reference.mean_error(run)
            outputs = "forecasts" if task == "forecaster" else "logits"
            passes = error <= PROBE_TOLERANCE
            found = f"{outputs} differ from fp32's by {error:.1%} of their mean size"
        return "int8" if passes else "fp32", f"on built-in probes, INT8's {found} {advice}"
