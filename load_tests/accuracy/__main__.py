"""`python -m load_tests.accuracy`: prints the tables of docs/classification.md."""

import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import pandas as pd
import torch
import typer

from seqserve import InputError
from seqserve.core.console import progress
from seqserve.runtime import kernels

from ..hardware import cpu_name
from ..workers import Ask
from .networks import NETWORKS
from .rocket import rocket
from .sets import NINETEEN, SETS, SEVEN
from .tables import markdown
from .trial import Trial


def accuracy_row(
    trial: Trial, seeds: int, baseline_seeds: int, ask: Ask | None
) -> dict[str, float]:
    ours = pd.DataFrame([trial.ours(seed) for seed in range(seeds)])
    row = {
        "INT8": ours["int8"].mean(),
        "Worst seed": ours["int8"].min(),
        "fp32": ours["fp32"].mean(),
        "Encoder alone": ours["encoder"].mean(),
        "Bank alone": ours["bank"].mean(),
    }
    if baseline_seeds:
        for kind in NETWORKS:
            row[kind] = sum(trial.network(kind, n) for n in range(baseline_seeds)) / baseline_seeds
        if ask:
            scores = (trial.multirocket(ask, seed) for seed in range(baseline_seeds))
            row["MultiRocket"] = sum(scores) / baseline_seeds
    if "explained" in ours:
        print(f"{trial.name}: {ours['explained'].mean():.1%} of explanations point at both events.")
    if not ours["int8_is_default"].all():
        print(f"{trial.name}: export chose fp32 for {(~ours['int8_is_default']).sum()} seed(s).")
    return row | {
        "Calibration error": ours["calibration_error"].mean(),
        "Flagged as novel": ours["flagged"].mean(),
        "Novelty over 0.95": ours["unusual"].mean(),
        "Training, s": ours["seconds"].mean(),
    }


def main(
    sets: Annotated[
        list[str] | None, typer.Argument(help="Names, `seven` or `nineteen`; or else all.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    baseline_seeds: Annotated[int, typer.Option(min=0, help="0 leaves the baselines out.")] = 1,
    aeon: Annotated[Path | None, typer.Option(help="A Python that has aeon installed.")] = None,
    files: Annotated[Path | None, typer.Option(help="Keep results here, and reuse them.")] = None,
) -> None:
    """Trains with the default settings on one thread, and scores the exported graphs."""
    groups = {"seven": SEVEN, "nineteen": NINETEEN}
    sets = [each for name in sets or SETS for each in groups.get(name, [name])]
    if unknown := set(sets) - set(SETS):
        raise typer.BadParameter(f"{min(unknown)} is not one of: {', '.join(SETS)}")
    print(f"{cpu_name()}, kernels on {kernels.active_isa()}.", file=sys.stderr)
    torch.set_num_threads(1)
    progress.quiet = True
    with ExitStack() as stack:
        work = files or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        try:
            trials = [Trial(name, work) for name in sets]
        except InputError as error:
            raise typer.BadParameter(str(error)) from None
        ask = stack.enter_context(rocket(aeon)) if aeon else None
        rows = {}
        for trial in trials:
            print(f"Training on {trial.name}", file=sys.stderr)
            rows[trial.name] = accuracy_row(trial, seeds, baseline_seeds, ask)
        table = pd.DataFrame(rows).T
        cost = 100 * (table["fp32"] - table["INT8"]).mean()
        for name, group in groups.items():
            if set(group) <= rows.keys():
                table.loc[f"Mean of the {name}"] = table.loc[list(group)].mean()
        print(markdown(table, {"Training, s": "{:.0f}"}))
        print(f"INT8 costs {cost:.2f} points of accuracy on average.\n")


if __name__ == "__main__":
    typer.run(main)
