"""Plants wrong labels in a sample of Banking77, and counts those that `audit` lists first."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from seqserve.model_export.api import make_job
from seqserve.model_export.training.audit import audit_labels
from seqserve.model_export.training.targets import Classes

from .texts import read_split

CLASSES, ROWS_A_CLASS, PLANTED, LISTED = 10, 20, 10, 20


def main(
    data: Annotated[Path, typer.Option(envvar="SEQSERVE_DATA", help="The public data sets.")],
    base: Annotated[str | None, typer.Option("--from", help="As for `audit`.")] = None,
    draws: int = 10,
) -> None:
    """Each draw has other classes, rows and wrong labels."""
    whole, counts = read_split("banking77", data, "train"), []
    for seed in range(draws):
        rng = np.random.default_rng(seed)
        names = rng.choice(whole["label"].unique(), CLASSES, replace=False)
        chosen = whole[whole["label"].isin(names)]
        table = (
            chosen.groupby("label").sample(ROWS_A_CLASS, random_state=seed).reset_index(drop=True)
        )
        wrong = rng.choice(len(table), PLANTED, replace=False)
        table.loc[wrong.tolist(), "label"] = [
            rng.choice(names[names != each]) for each in table["label"][wrong]
        ]
        job = make_job(table.reset_index(names="id"), None, None, base, {})
        listed = audit_labels(job, Classes)["id"]
        counts.append(len(set(listed[:LISTED]) & set(wrong)))
    print(f"Of {PLANTED} planted labels, the first {LISTED} rows have: {counts}")


if __name__ == "__main__":
    typer.run(main)
