"""Trains text classifiers with default settings, and scores the served graph."""

import tempfile
import time
from pathlib import Path
from typing import Annotated, Literal

import pandas as pd
import typer
from sklearn.model_selection import train_test_split

import seqserve
from seqserve.model_export import train_classifier
from seqserve.tables.options import Reading

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"


def waimai_files(data: Path, work: Path) -> list[Path]:
    """It has no official split, so a stratified fifth is the test part."""
    table = pd.read_csv(data / "text/waimai_10k/waimai_10k.csv")
    parts = train_test_split(table, test_size=0.2, stratify=table["label"], random_state=0)
    files = [work / "train.csv", work / "test.csv"]
    for part, file in zip(parts, files, strict=True):
        part.to_csv(file, index=False)
    return files


def main(
    name: Annotated[Literal["banking77", "waimai"], typer.Argument()],
    data: Annotated[Path, typer.Option(envvar="SEQSERVE_DATA", help="The public data sets.")],
) -> None:
    """Fine-tunes MiniLM on Banking77, or trains from scratch on waimai_10k."""
    with tempfile.TemporaryDirectory() as folder:
        work, start = Path(folder), time.perf_counter()
        if name == "waimai":
            train, test = waimai_files(data, work)
        else:
            train, test = (data / f"text/banking77/{part}.csv" for part in ("train", "test"))
        bundle = train_classifier(train, work / name, base=None if name == "waimai" else MINI_LM)
        seconds, model = time.perf_counter() - start, seqserve.load(bundle.folder, device="cpu")
        accuracy = model.task.read_holdout(test, Reading()).score(model)["accuracy"]
        print(f"{name}: {accuracy:.4f} in {model.session.precision}, after {seconds:.0f} s")


if __name__ == "__main__":
    typer.run(main)
