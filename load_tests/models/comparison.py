"""Measures one workload: against the peers, against the core's limit, and as it scales."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from seqserve.core.arrays import Array
from seqserve.runtime.session import Session, available_cpus

from ..hardware import peak
from ..memory import memory_above_idle
from ..timing import Job, interleave, turn
from . import peers
from .workloads import WORKLOADS, Classifier, Workload, long

OURS = "seqserve"
FINALISTS = 3  # recipes of one peer that go on from the first timing
CLOSE = 1.3  # a recipe this much slower than the peer's best does not
TOLERANCE = 1e-3  # for fp32 recipes, which shows that a peer runs the same model


def expected(workload: Workload) -> Array:
    inputs = map(torch.from_numpy, workload.inputs().values())
    return np.asarray(Classifier(workload)(*inputs).numpy())


def relative_error(logits: Array, wanted: Array) -> float:
    return float(np.abs(logits - wanted).max() / np.abs(wanted).max())


def our_job(workload: Workload, path: Path, threads: int = 1) -> Job:
    if not path.exists():
        Classifier(workload).export(path)
    return partial(Session(path, "int8", threads=threads).run, workload.inputs())


def finalists(workload: Workload, folder: Path) -> list[peers.Recipe]:
    """The fastest few recipes of each peer, by one short timing of them all."""
    network, ways, wanted = (
        Classifier(workload),
        peers.splits(workload.inputs()),
        expected(workload),
    )
    chosen = []
    for peer in peers.installed():
        best: list[tuple[float, peers.Recipe]] = []
        for recipe in peer(network, ways, folder):
            error = relative_error(recipe.logits(), wanted)  # this also warms it up
            if recipe.name.endswith("fp32") and not error < TOLERANCE:
                raise RuntimeError(f"{recipe.peer} {recipe.name} is wrong by {error:.2g}")
            best = sorted([*best, (turn(recipe), recipe)], key=lambda each: each[0])[:FINALISTS]
        chosen += [recipe for seconds, recipe in best if seconds < CLOSE * best[0][0]]
    return chosen


def compare(name: str, files: Path, seconds: float) -> dict[str, Any]:
    workload, folder = WORKLOADS[name], files / name
    folder.mkdir(parents=True, exist_ok=True)
    ours = our_job(workload, folder / "seqserve.onnx")
    error = relative_error(ours()["logits"], expected(workload))  # type: ignore[index]
    # No peer has an operator that skips the work outside a window, so none runs the same model.
    rivals = [] if workload.config.window(0) else finalists(workload, folder)
    recipes = {f"{each.peer}, {each.name}, {each.split.name}": each for each in rivals}
    times = interleave({OURS: ours, **recipes}, seconds)
    our_time = times.pop(OURS)
    best: dict[str, Any] = {}
    for key in sorted(times, key=times.__getitem__):
        recipe = key.partition(", ")[2]
        best.setdefault(recipes[key].peer, {"ms": 1e3 * times[key], "recipe": recipe})
    peaks = {"int8": peak(int8=True), "fp32": peak(int8=False)}
    return {
        "speedup": min(times.values()) / our_time if times else None,
        "ms": 1e3 * our_time,
        "error": error,
        "peers": best,
        "peak_gmacs": {key: rate / 1e9 for key, rate in peaks.items()},
        "share_of_peak": workload.multiply_adds() / peaks["int8"] / our_time,
        **scaling(workload, folder, seconds / 2),
    }


def scaling(workload: Workload, folder: Path, seconds: float) -> dict[str, float]:
    path, found = folder / "seqserve.onnx", {}
    jobs = {"base": our_job(workload, path)}
    if available_cpus() > 1:
        jobs["two threads"] = our_job(workload, path, 2)
    if window := workload.config.window(0):
        jobs["longer"] = our_job(long(10 * workload.lengths[0], window), folder / "longer.onnx")
    times = interleave(jobs, seconds)
    if "two threads" in times:
        found["two_thread_gain"] = times["base"] / times["two threads"]
    if "longer" in times:
        found["time_for_ten_times_the_steps"] = times["longer"] / times["base"]
    if sys.platform == "linux":
        found["mb_above_idle"] = memory_above_idle(path, workload.inputs())
    return found
