"""`python -m load_tests.tables.daily MODEL`: long daily series, which each learn a calendar."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from ..hardware import cpu_name
from .peers import OURS, compare, subjects
from .series import read_nn5, repeated, split


def main(
    model: Annotated[Path, typer.Argument(help="A forecaster, such as models/seasonal.")],
    data: Annotated[Path, typer.Option(envvar="SEQSERVE_DATA", help="The public data sets.")],
    peers: Annotated[Path | None, typer.Option(help="A Python that has MLForecast.")] = None,
    series: int = 10_000,
    rounds: int = 3,
    work: Annotated[Path, typer.Option(help="Keeps the peer's model.")] = Path("build/daily"),
) -> None:
    """Time forecasts of dated daily series, from table to table, on one thread."""
    shutil.rmtree(work / "models" / OURS, ignore_errors=True)
    shutil.copytree(model, work / "models" / OURS)
    nn5 = read_nn5(data)
    split(nn5)[0].to_csv(work / "training.csv", index=False)
    history, test = split(repeated(nn5, series))
    print(f"{cpu_name()}; {series:,} series, {len(history):,} rows")
    chosen = [each for each in subjects(peers) if each.library != "nhits"]
    compare(chosen, history, test, work, rounds, season=7)


if __name__ == "__main__":
    typer.run(main)
