"""A data frame to its forecasts: seqserve, NHITS, MLForecast and a release, in turns."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .series import mase

ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "NUMBA")}
OURS = "seqserve"

Ask = Callable[..., Any]


@dataclass(frozen=True)
class Subject:
    name: str
    library: str  # a function of `worker.py`
    python: Path
    batches: tuple[int, ...] = (0,)  # to choose from, where it has a batch size


def subjects(peers: Path | None, release: Path | None) -> Iterator[Subject]:
    yield Subject(OURS, "seqserve", Path(sys.executable))
    if peers:
        yield Subject("NHITS", "nhits", peers, (256, 1024, 4096, 16_384))
        yield Subject("MLForecast", "mlforecast", peers)
    if release:
        yield Subject("release", "seqserve", release)


@contextmanager
def started(subject: Subject, work: Path) -> Iterator[Ask]:
    command = [subject.python, "-P", Path(__file__).with_name("worker.py")]
    pipe, environment = subprocess.PIPE, os.environ | ONE_THREAD
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as worker:

        def ask(*request: object) -> Any:
            assert worker.stdin and worker.stdout
            print(json.dumps(request, default=str), file=worker.stdin, flush=True)
            if not (reply := worker.stdout.readline()):
                raise SystemExit(f"{subject.name} stopped. Is it installed for {subject.python}?")
            return json.loads(reply)

        ask("open", subject.library, work / "training.csv", work / "models" / subject.name)
        yield ask


def compare(
    chosen: list[Subject], history: pd.DataFrame, test: pd.DataFrame, work: Path, rounds: int
) -> dict[str, dict[str, float]]:
    """Each one's median seconds at its best batch size, and its MASE."""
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
            found[subject.name] = {"mase": mase(history, test, np.load(points))}
        turns = [[ask("time", batches[n]) for n, ask in workers.items()] for _ in range(rounds)]
    for name, times in zip(workers, zip(*turns, strict=True), strict=True):
        found[name] |= {"seconds": statistics.median(times), "batch": batches[name]}
    return found
