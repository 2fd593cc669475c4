"""Trains text models with default settings, and scores the served graph on the test split."""

import csv
import tempfile
import time
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import typer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import seqserve
from seqserve.model_export import train_classifier

Name = Literal["banking77", "clinc150", "goemotions", "waimai"]


def read_tsv(file: Path, names: list[str] | None = None) -> pd.DataFrame:
    return pd.read_csv(
        file, sep="\t", names=names, quoting=csv.QUOTE_NONE, dtype=str, keep_default_na=False
    )


def read_split(name: Name, data: Path, split: str) -> pd.DataFrame:
    """With the columns `text` and `label`. `split` is train, validation or test."""
    folder = data / "text" / name
    if name == "clinc150":
        return read_tsv(folder / f"{split.replace('validation', 'val')}.tsv.gz")
    if name == "goemotions":
        file = folder / f"{split.replace('validation', 'dev')}.tsv.gz"
        return read_tsv(file, ["text", "label", "id"])[["text", "label"]]
    if name == "waimai":  # it has no official split, so a stratified fifth is held out
        table = pd.read_csv(data / "text/waimai_10k/waimai_10k.csv")
        parts = train_test_split(table, test_size=0.2, stratify=table["label"], random_state=0)
        return pd.DataFrame(parts[split != "train"]).rename(columns={"review": "text"})
    file = folder / ("train.csv" if split == "train" else "test.csv")
    return pd.read_csv(file).rename(columns={"category": "label"})


def score_answers(model: seqserve.Model, table: pd.DataFrame) -> str:
    """Scores the labels and their probabilities, and the novelty if some texts are out of scope."""
    strange = (table["label"] == "oos").to_numpy()
    scores = model.evaluate(table[~strange])
    names = ("accuracy", "macro_f1", "log_loss", "calibration_error")
    found = ", ".join(f"{name} {scores[name]:.4f}" for name in names if name in scores)
    if not strange.any():
        return found
    answers = model.classify(table["text"], top_k=1)["predictions"]
    auroc = roc_auc_score(strange, [each["novelty"] for each in answers])
    warned = np.array(["unlike" in str(each.get("warnings")) for each in answers])
    return (
        f"{found}, novelty AUROC {auroc:.4f}, warnings for {warned[strange].mean():.1%} of "
        f"out-of-scope rows and {warned[~strange].mean():.1%} of the others"
    )


def main(
    name: Annotated[Name, typer.Argument()],
    data: Annotated[Path, typer.Option(envvar="SEQSERVE_DATA", help="The public data sets.")],
    base: Annotated[str | None, typer.Option("--from", help="An encoder, or scratch.")] = None,
    examples: Annotated[int | None, typer.Option(help="Train on so many a class.")] = None,
    epochs: Annotated[int | None, typer.Option(help="Tune for so many, with no trial.")] = None,
    split: Literal["test", "validation"] = "test",
    out: Annotated[Path | None, typer.Option(help="Keeps the model here.")] = None,
) -> None:
    """CLINC150 is trained without its out-of-scope rows, and GoEmotions with --multi-label."""
    train = read_split(name, data, "train").query("label != 'oos'")
    if examples:
        train = train.groupby("label").sample(examples, random_state=0)
    with tempfile.TemporaryDirectory() as folder:
        start, cpu = time.perf_counter(), time.process_time()
        several = name == "goemotions"
        bundle = train_classifier(
            train, out or Path(folder, name), base=base, epochs=epochs, multi_label=several
        )
        spent = f"{time.perf_counter() - start:.0f} s ({time.process_time() - cpu:.0f} s of CPU)"
        model = seqserve.load(bundle.folder, device="cpu", precision="int8")
        found = score_answers(model, read_split(name, data, split))
        print(
            f"{name} in INT8 (the default is {bundle.manifest.precision}): {found}, after {spent}"
        )


if __name__ == "__main__":
    typer.run(main)
