"""`python -m load_tests.accuracy.segments`: how often a short fault in a recording is found."""

import tempfile
from itertools import permutations
from pathlib import Path

import numpy as np
import torch
import typer
from scipy.io import loadmat

from seqserve import Model, load
from seqserve.core.arrays import Floats
from seqserve.core.console import progress
from seqserve.model_export import train_classifier

from .sets import files

FAULT_STEPS, RECORDING_STEPS = 512, 5120
STARTS = range(1664, 1920, 16)  # each fault crosses step 2,048


def read_drive_end(file: Path) -> Floats:
    found = next(values for key, values in loadmat(file).items() if key.endswith("DE_time"))
    return np.asarray(found[:, 0])


def count_found(
    model: Model, recordings: dict[str, Floats], normal: str, fault: str, stride: int | None
) -> int:
    """A fault is found if it decides the label, and a segment with that label overlaps it."""
    rng, found = np.random.default_rng(0), 0
    for start in STARTS:
        item, part = (
            recordings[name][rng.integers(len(recordings[name]) - steps) :][:steps].copy()
            for name, steps in ((normal, RECORDING_STEPS), (fault, FAULT_STEPS))
        )
        item[start : start + FAULT_STEPS] = part
        (answer,) = model.classify([item], normal=normal, stride=stride)["predictions"]
        found += answer["label"] == fault and any(
            each["label"] == fault and each["start"] - FAULT_STEPS < start < each["end"]
            for each in answer["segments"]
        )
    return found


def main(window: int | None = None, epochs: int | None = None) -> None:
    """Trains on CWRU at load 0, and puts each fault into a recording of each other at load 1."""
    torch.set_num_threads(1)
    progress.quiet = True
    with tempfile.TemporaryDirectory() as work:
        train, test = files("CWRU", Path(work))
        out = Path(work, "model")
        train_classifier(train, out, target=["DE_time"], window=window, epochs=epochs)
        model = load(out)
        steps = model.task.contract.window
        accuracy = model.evaluate(test, target=["DE_time"])["accuracy"]
        print(f"Accuracy on unmixed windows: {accuracy:.4f}")
        recordings = {file.parent.name: read_drive_end(file) for file in test.glob("*/*.mat")}
        for normal, fault in permutations(sorted(recordings), 2):
            found, apart = (count_found(model, recordings, normal, fault, n) for n in (None, steps))
            print(f"{fault} in {normal}: {found} of {len(STARTS)}, and {apart} with no overlap")


if __name__ == "__main__":
    typer.run(main)
