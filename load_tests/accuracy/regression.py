"""`python -m load_tests.accuracy.regression`: the table of docs/regression.md."""

import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import torch
import typer

from seqserve import load
from seqserve.core.console import progress
from seqserve.model_export import train_regressor

from .sets import public_folder
from .tables import markdown

TURBOFANS = "cmapss_fd001"
SETS = (TURBOFANS, "FloodModeling1", "FloodModeling3")
CAP = 125  # cycles, in training and in the test
TURBOFAN_COLUMNS = {"id": "1", "time": "2", "target": "27"}


def turbofan_files(folder: Path, work: Path) -> tuple[Path, Path]:
    """NASA's files with one more column: the cycles left, in the test only at the last cycle."""
    train, test, left = (
        pd.read_csv(folder / f"{name}_FD001.txt.gz", sep=r"\s+", header=None)
        for name in ("train", "test", "RUL")
    )
    train[26] = (train.groupby(0)[1].transform("max") - train[1]).clip(upper=CAP)
    test.loc[test.groupby(0).tail(1).index, 26] = left[0].clip(upper=CAP).to_numpy()
    paths = work / "train.txt", work / "test.txt"
    for table, path in zip((train, test), paths, strict=True):
        table.to_csv(path, sep=" ", header=False, index=False, na_rep="NaN")
    return paths


def measure(name: str, seed: int, work: Path) -> dict[str, float]:
    folder = public_folder("regression", name)
    columns: dict[str, Any] = {}
    if name == TURBOFANS:
        (train, test), columns = turbofan_files(folder, work), TURBOFAN_COLUMNS
    else:
        train, test = next(folder.glob("*_TRAIN.*")), next(folder.glob("*_TEST.*"))
    start = time.process_time()
    bundle = train_regressor(train, work / name, seed=seed, **columns)
    seconds = time.process_time() - start
    model = load(bundle.folder, device="cpu", precision="int8")
    scores = model.evaluate(test)
    return {
        "Test items": scores["items"],
        "RMSE": scores["rmse"],
        "MAE": scores["mae"],
        "RMSE of the mean": scores["baselines"]["mean"]["rmse"],
        "In the interval": scores["coverage"],
        "Training, s": seconds,
    }


def main(
    sets: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None, seed: int = 0
) -> None:
    """Trains with the default settings on one thread, and scores the INT8 graph."""
    torch.set_num_threads(1)
    progress.quiet = True
    with tempfile.TemporaryDirectory() as work:
        table = pd.DataFrame({name: measure(name, seed, Path(work)) for name in sets or SETS}).T
    print(markdown(table, dict.fromkeys(table.columns, "{:.4g}")))


if __name__ == "__main__":
    typer.run(main)
