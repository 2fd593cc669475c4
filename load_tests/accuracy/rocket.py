"""aeon's MultiRocket with its default settings, on one thread of another process."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from seqserve.data.arrays import Array, Floats
from seqserve.runtime.plan import stack

Ask = Callable[..., float]


@contextmanager
def rocket(python: Path) -> Iterator[Ask]:
    """Calls the methods of `rocket_worker.Worker`."""
    command = [python, Path(__file__).with_name("rocket_worker.py")]
    threads = {f"{library}_NUM_THREADS": "1" for library in ("NUMBA", "OMP", "OPENBLAS")}
    pipe, environment = subprocess.PIPE, os.environ | threads
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as worker:

        def ask(*request: object) -> float:
            assert worker.stdin and worker.stdout
            print(json.dumps(request, default=str), file=worker.stdin, flush=True)
            if not (reply := worker.stdout.readline()):
                raise SystemExit(f"MultiRocket stopped. Is aeon installed for {python}?")
            return float(reply)

        yield ask


def save_arrays(path: Path, values: Sequence[Floats], targets: Array, training: int) -> None:
    """The first `training` items train. MultiRocket takes one length, so zeros pad the rest."""
    padded = np.ascontiguousarray(stack([each[None] for each in values]).swapaxes(1, 2))
    np.savez(
        path,
        train=padded[:training],
        train_targets=targets[:training],
        test=padded[training:],
        test_targets=targets[training:],
    )
