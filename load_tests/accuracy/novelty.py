"""`python -m load_tests.accuracy.novelty`: how often unknown and known windows are flagged."""

import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import torch
import typer

from seqserve import Model, load
from seqserve.core.arrays import Floats
from seqserve.core.console import progress
from seqserve.encoder.series import SeriesInput
from seqserve.io.labelled import read_labelled
from seqserve.io.options import Reading
from seqserve.model_export import train_classifier

from .sets import files
from .tables import markdown

GRAVITY = 9.81  # from g to m/s²


def flagged_share(model: Model, windows: Floats) -> float:
    found = model.classify(windows)["predictions"]
    return float(
        np.mean([SeriesInput.novelty_warning in each.get("warnings", ()) for each in found])
    )


def windows_of(model: Model, folder: Path) -> dict[str, Floats]:
    """[windows, steps, channels] for each fault."""
    found = read_labelled(folder, Reading(), model.task.describe_expected())  # type: ignore[attr-defined]
    return {name: np.stack(found.take(found.labels == name).arrays) for name in set(found.labels)}


def without_fault(fault: str, channels: list[str], epochs: int, work: Path) -> dict[str, float]:
    """Trains on the other faults at load 0, and is shown load 1."""
    train, test = files("CWRU", work)
    (train / fault).rename(work / "left-out")
    bundle = train_classifier(train, work / "model", epochs=epochs, target=channels)
    model = load(bundle.folder, device="cpu", precision="int8")
    windows = windows_of(model, test)
    unknown, known = windows.pop(fault), np.concatenate(list(windows.values()))
    dead = known.copy()
    dead[..., 0] = 0
    cases = {"Known": known, "New fault": unknown, "Dead sensor": dead, "m/s²": GRAVITY * known}
    if len(channels) > 1:
        cases["Wrong order"] = known[..., ::-1]
    return {name: flagged_share(model, each) for name, each in cases.items()}


def main(
    channel: Annotated[list[str] | None, typer.Option(help="By default, both ends.")] = None,
    epochs: Annotated[int, typer.Option(help="The detector does not depend on them.")] = 1,
) -> None:
    """Leaves each CWRU fault out of training in turn."""
    torch.set_num_threads(1)
    progress.quiet = True
    rows = {}
    for fault in ("B007", "IR007", "OR007@6"):
        with tempfile.TemporaryDirectory() as work:
            channels = channel or ["DE_time", "FE_time"]
            rows[f"Without {fault}"] = without_fault(fault, channels, epochs, Path(work))
    print(markdown(pd.DataFrame(rows).T, {}))


if __name__ == "__main__":
    typer.run(main)
