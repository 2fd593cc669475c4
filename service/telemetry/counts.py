"""Numbers that each process writes to a mapped file, and that any process can sum.

prometheus-client's multiprocess mode works this way too, but takes a lock and a system call for
each update, which came to a fifth of a small request's time. Here an update is one addition, so
only one thread may update each series.
"""

import json
import mmap
import os
import threading
from collections import defaultdict
from collections.abc import Container, Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np

from seqserve.core.arrays import Floats

CELL_BYTES = 8
BLOCK_BYTES = 64 * 1024  # a multiple of every page size

Key = tuple[str, ...]  # a metric's name, then the values of its labels
Cells: TypeAlias = "memoryview[float]"


class Counts:
    """In `folder`, PID.cells holds doubles, and each line of PID.keys places one series there.
    Without a folder the numbers stay in this process."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._series: dict[Key, Cells] = {}
        self._free: Cells = memoryview(b"").cast("d")
        self._place = 0  # of the first free cell, in the file
        self._lock = threading.Lock()

    def cells(self, key: Key, size: int) -> Cells:
        """This process's numbers for one series, which start at zero."""
        with self._lock:
            if key not in self._series:
                if len(self._free) < size:
                    self._free = memoryview(self._new_block()).cast("d")
                self._series[key], self._free = self._free[:size], self._free[size:]
                if self._folder:
                    with (self._folder / f"{os.getpid()}.keys").open("a") as keys:
                        keys.write(json.dumps([key, self._place, size]) + "\n")
                self._place += size
            return self._series[key]

    def _new_block(self) -> mmap.mmap:
        if not self._folder:
            return mmap.mmap(-1, BLOCK_BYTES)
        with (self._folder / f"{os.getpid()}.cells").open("a+b", buffering=0) as file:
            start = file.tell()
            file.write(bytes(BLOCK_BYTES))
            self._place = start // CELL_BYTES
            return mmap.mmap(file.fileno(), BLOCK_BYTES, offset=start)

    def totals(self, alike: Container[str] = ()) -> dict[Key, Floats]:
        """Sums over every process, past or present.

        The metrics in `alike` count the same things in each process, and get their largest value.
        """
        if not self._folder:
            return {key: np.array(cells) for key, cells in self._series.copy().items()}
        parts: dict[Key, list[Floats]] = defaultdict(list)
        for path in self._folder.glob("*.keys"):
            for key, cells in read_series(path):
                parts[key].append(cells)
        return {
            key: (np.max if key[0] in alike else np.sum)(each, axis=0)
            for key, each in parts.items()
        }

    def clear(self, pid: int, names: Container[str]) -> None:
        """Zeroes these metrics of a process that has ended."""
        if self._folder and (path := self._folder / f"{pid}.keys").exists():
            for key, cells in read_series(path):
                if key[0] in names:
                    cells[:] = 0


def read_series(keys: Path) -> Iterator[tuple[Key, Floats]]:
    *lines, _unfinished = keys.read_text().split("\n")
    cells = np.asarray(np.memmap(keys.with_suffix(".cells"), np.float64))
    for key, place, size in map(json.loads, lines):
        yield tuple(key), cells[place : place + size]
