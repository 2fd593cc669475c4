"""Tells whether any worker is running a model, so that a lone run may take every core."""

import mmap
from pathlib import Path
from time import monotonic

CELL_BYTES = 8
MARGIN_SECONDS = 0.002  # bridges the gaps between a busy worker's short runs


class Cores:
    """Each worker writes when it expects to be free. A time lapses by itself if a worker dies."""

    def __init__(self, file: Path | None = None, worker: int = 0, workers: int = 1) -> None:
        """Workers that are given the same file see each other."""
        size = workers * CELL_BYTES
        if file is None:
            memory = mmap.mmap(-1, size)
        else:
            with file.open("a+b") as shared:
                shared.truncate(size)
                memory = mmap.mmap(shared.fileno(), size)
        self._busy_until = memoryview(memory).cast("d")
        self._worker = worker

    def are_idle(self) -> bool:
        return max(self._busy_until) <= monotonic()

    def occupy(self, expected_seconds: float) -> None:
        self._busy_until[self._worker] = monotonic() + 2 * expected_seconds + MARGIN_SECONDS

    def release(self) -> None:
        self._busy_until[self._worker] = 0
