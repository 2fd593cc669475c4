"""Writes a network's graphs, verifies them, and publishes them as a new version."""

import json
import math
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
from seqserve.evaluate.scoring import Holdout
from seqserve.runtime.bundle import (
    LEARNED,
    REPORT,
    WEIGHTS,
    Bundle,
    Manifest,
    checksum,
    publish,
    stage_bundle,
)
from seqserve.task import Task

from ..graph.builder import as_array
from ..graph.cpu import CpuGraph
from ..graph.cuda import CudaGraph
from ..graph.weights import CACHE_LINE, LinearPlan, StoredOffsets, digest_array, pack_matrix
from ..models.chronos import Chronos2, ZeroShot
from ..models.network import Network
from ..models.text import TextConfig
from .calibration import FINE_ABOVE, find_fp16_overflows, plan_int8, record_ranges, remove_dead_work
from .kinds import build_network, make_framing
from .release import announce_release, find_reason_to_hold
from .report import write_report
from .verify import Draft, Reference

CHECKED_ITEMS = 18
COARSE_LIMIT = 0.03  # in place of `FINE_ABOVE`, for networks whose answers bear more rounding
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
    origin: Bundle | None = None,
    promote: bool = False,
    cuda_int8: bool = False,
) -> Bundle:
    """Adds a version to `out` (`MODELS/NAME`). `holdout` decides between INT8 and fp32.

    `learned` has the digests of the training data, and `inherited` those of the model that training
    started from. `origin` is the version whose weights these are. A version that fails the release
    check is held back, unless `promote` is set.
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
        draft.add(network, CpuGraph("fp32"), "cpu", "fp32", stored)
        lean, lean_ranges = remove_dead_work(network, ranges)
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
            staged, candidate = Bundle(folder, manifest), draft.models[manifest.precision]
            why = find_reason_to_hold(staged, candidate, holdout, inherited, origin)
            manifest = manifest.model_copy(update={"held_because": why})
        write_report(folder / REPORT, manifest, draft)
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
