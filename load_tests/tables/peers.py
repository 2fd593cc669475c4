"""A data frame to its forecasts: seqserve, NHITS and MLForecast, in turns."""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ..workers import Ask, worker
from .series import mase

OURS = "seqserve"


@dataclass(frozen=True)
class Subject:
    name: str
    library: str  # a function of `worker.py`
    python: Path
    batches: tuple[int, ...] = (0,)  # to choose from, where it has a batch size
    model: Path | None = None  # one that needs no training


def subjects(peers: Path | None, zero_shot: Path | None = None) -> Iterator[Subject]:
    yield Subject(OURS, "seqserve", Path(sys.executable))
    if zero_shot:
        yield Subject("zero-shot", "seqserve", Path(sys.executable), model=zero_shot)
    if peers and has_package(peers, "neuralforecast"):
        yield Subject("NHITS", "nhits", peers, (256, 1024, 4096, 16_384))
    if peers:
        yield Subject("MLForecast", "mlforecast", peers)


def has_package(python: Path, name: str) -> bool:
    code = f"import importlib.util as u; exit(not u.find_spec({name!r}))"
    return not subprocess.run([python, "-c", code], check=False).returncode


@contextmanager
def started(subject: Subject, work: Path) -> Iterator[Ask]:
    with worker(subject.name, subject.python, Path(__file__).with_name("worker.py")) as ask:
        folder = subject.model or work / "models" / subject.name
        ask("open", subject.library, work / "training.csv", folder)
        yield ask


def compare(
    chosen: list[Subject],
    history: pd.DataFrame,
    test: pd.DataFrame,
    work: Path,
    rounds: int,
    season: int,
) -> None:
    """Prints each one's median seconds at its best batch size, and its MASE.

    A speed-up is over the fastest peer.
    """
    history.to_parquet(table := work / "history.parquet")
    with ExitStack() as stack:
        workers = {each.name: stack.enter_context(started(each, work)) for each in chosen}
        batches, found = {}, {}
        for subject in chosen:
            ask = workers[subject.name]
            ask("read", table)
            ask("time", subject.batches[0])  # warms it up
            batches[subject.name] = subject.batches[0]
            if len(subject.batches) > 1:
                seconds = {batch: ask("time", batch) for batch in subject.batches}
                batches[subject.name] = min(seconds, key=seconds.__getitem__)
            ask("save", points := work / "points.npy")
            found[subject.name] = {"mase": mase(history, test, np.load(points), season)}
        turns = [[ask("time", batches[n]) for n, ask in workers.items()] for _ in range(rounds)]
    for name, times in zip(workers, zip(*turns, strict=True), strict=True):
        found[name] |= {"seconds": statistics.median(times), "batch": batches[name]}
    print(f"\n{'':<12}{'seconds':>10}{'times ours':>12}{'speed-up':>10}{'MASE':>8}{'batch':>8}")
    own = {each.name for each in chosen if each.library == OURS}
    peer = min((found[name]["seconds"] for name in found.keys() - own), default=np.nan)
    for name, each in found.items():
        ratio, batch = each["seconds"] / found[OURS]["seconds"], each["batch"] or ""
        speed = f"{each['seconds']:>10.3f}{ratio:>12.1f}{peer / each['seconds']:>10.1f}"
        print(f"{name:<12}{speed}{each['mase']:>8.3f}{batch:>8}")
