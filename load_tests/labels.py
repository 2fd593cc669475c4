"""Scores `candidate_labels` on a public data set, from its labels' names alone."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import seqserve

from .texts import read_split


def main(
    model: Annotated[Path, typer.Argument(help="An embedder or an NLI model.")],
    name: Annotated[Literal["banking77", "clinc150"], typer.Argument()],
    data: Annotated[Path, typer.Option(envvar="SEQSERVE_DATA", help="The public data sets.")],
    split: Literal["test", "train"] = "test",
    sample: Annotated[int | None, typer.Option(help="Score so many rows.")] = None,
) -> None:
    """CLINC150 is scored without its out-of-scope rows."""
    table = read_split(name, data, split).query("label != 'oos'")
    labels = sorted(set(table["label"]))
    table = table.sample(sample, random_state=0) if sample else table
    answers = seqserve.load(model).predict(table[["text"]], candidate_labels=labels, top_k=1)
    accuracy = (answers["label"].to_numpy() == table["label"].to_numpy()).mean()
    print(f"{name}: accuracy {accuracy:.4f} on {len(table):,} rows, with {len(labels)} labels")


if __name__ == "__main__":
    typer.run(main)
