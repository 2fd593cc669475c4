"""aeon's MultiRocket with its default settings, on one thread of another process."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from seqserve.core.arrays import Array, Floats
from seqserve.runtime.plan import stack

from ..workers import Ask, worker


def rocket(python: Path) -> AbstractContextManager[Ask]:
    """Calls the methods of `rocket_worker.Worker`."""
    return worker("MultiRocket", python, Path(__file__).with_name("rocket_worker.py"))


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
