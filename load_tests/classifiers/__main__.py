"""`python -m load_tests.classifiers`. docs/performance.md has the method and the figures."""

import json
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ..accuracy.rocket import rocket
from ..accuracy.trial import Trial
from ..hardware import cpu_name
from ..operators import graph_inputs, open_model, profile
from ..timing import interleave
from ..workers import Ask, worker

SETS = ("ECG200", "OSULeaf", "JapaneseVowels")  # short, long, and of 12 channels
OURS = "seqserve"
BATCH = 64


def compare(trial: Trial, ours: Ask, aeon: Ask | None, seconds: float) -> dict[str, Any]:
    items, classes = trial.test_set
    truth = np.array(trial.run(0).contract.labels)[classes]
    np.savez(arrays := trial.folder / "items.npz", *items)
    labels = ours("open", trial.train, trial.folder / OURS, arrays)
    accuracy = {OURS: float(np.mean(labels == truth))}
    if aeon:
        accuracy["MultiRocket"] = trial.multirocket(aeon, 0)
    found: dict[str, Any] = {"accuracy": accuracy}
    for size in (BATCH, 1):
        # A lone item is timed over many calls, so that asking the worker counts for nothing.
        jobs = {OURS: partial(ours, "predict", BATCH, size)}
        counts = dict.fromkeys(jobs, BATCH)
        if aeon:
            jobs["MultiRocket"], counts["MultiRocket"] = partial(aeon, "predict", size), size
            jobs["MultiRocket"]()  # compiles
        times = {name: each / counts[name] for name, each in interleave(jobs, seconds).items()}
        ratios = {name: round(times[name] / times[OURS], 2) for name in times if name != OURS}
        found[f"{size} in a call"] = {
            "microseconds": round(1e6 * times[OURS], 1),
            "speedup": ratios,
        }
    model, timed = open_model(trial.folder / OURS), items[:BATCH]
    runs = graph_inputs(model, partial(model.classify, timed))
    return found | profile(model, runs, model.task.first_rows(timed))


def main(
    sets: Annotated[list[str] | None, typer.Argument(help="Public sets; by default three.")] = None,
    aeon: Annotated[Path | None, typer.Option(help="A Python that has aeon installed.")] = None,
    seconds: Annotated[float, typer.Option(help="Of timing, for each figure.")] = 2,
    work: Annotated[Path, typer.Option(help="Keeps the models.")] = Path("build/classifiers"),
) -> None:
    """Times arrays to labels on one thread, and prints JSON. The figures are for one item."""
    print(cpu_name(), file=sys.stderr)
    script = Path(__file__).with_name("worker.py")
    with ExitStack() as stack:
        ours = stack.enter_context(worker(OURS, Path(sys.executable), script))
        peer = stack.enter_context(rocket(aeon)) if aeon else None
        results = {name: compare(Trial(name, work), ours, peer, seconds) for name in sets or SETS}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
