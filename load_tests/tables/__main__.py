"""`python -m load_tests.tables`. docs/performance.md has the method and the figures."""

import json
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import pyarrow as pa
import typer

from ..hardware import cpu_name
from ..serving import processes
from . import paths
from .peers import OURS, compare, subjects
from .series import read_m3, repeated, split


def show(title: str, figures: dict[str, float]) -> None:
    print(f"\n{title}")
    for name, figure in figures.items():
        print(f"  {name:<28}{figure:>10.3f}", flush=True)


def shares_in_graph(starters: Path, data: Path, history: pd.DataFrame) -> dict[str, float]:
    series = history[history["unique_id"].isin(history["unique_id"].unique()[:1000])]
    waves = np.sin(np.arange(128) * np.random.default_rng(0).uniform(0.1, 1, (1000, 1)))
    texts = pd.read_csv(data / "text/sst2/dev.tsv", sep="\t", quoting=3)[["sentence"]]
    return {
        "zero-shot": paths.share_in_graph(starters / "zero-shot", lambda m: m.predict(series)),
        "waves": paths.share_in_graph(starters / "waves", lambda m: m.classify(waves)),
        "sentiment": paths.share_in_graph(starters / "sentiment", lambda m: m.predict(texts)),
    }


def main(
    *,
    data: Annotated[Path, typer.Option(envvar="SEQSERVE_DATA", help="The public data sets.")],
    peers: Annotated[Path | None, typer.Option(help="A Python that has the peers.")] = None,
    starters: Annotated[Path | None, typer.Option(help="What `seqserve demo` made.")] = None,
    zero_shot: Annotated[Path | None, typer.Option(help="Times this model too.")] = None,
    peers_only: Annotated[bool, typer.Option(help="Stop after the first table.")] = False,
    series: int = 10_000,
    rounds: int = 3,
    work: Annotated[Path, typer.Option(help="Keeps the trained models.")] = Path("build/tables"),
) -> None:
    """Time forecasts of dated monthly series, from table to table, on one thread."""
    pa.set_cpu_count(1)
    (work / "models").mkdir(parents=True, exist_ok=True)
    m3, ours = read_m3(data), work / "models" / OURS
    split(m3)[0].to_csv(work / "training.csv", index=False)
    history, test = split(repeated(m3, series))
    print(f"{cpu_name()}; {series:,} series, {len(history):,} rows")

    compare(list(subjects(peers, zero_shot)), history, test, work, rounds, season=12)
    if peers_only:
        return

    first = json.dumps({"model": OURS, "sequences": [[1, 2, 3]]}).encode()
    with processes.seqserve(
        ours, "--workers", 1, "--threads", 1, first=first, route="/forecast"
    ) as server:
        show("Seconds for the same series", paths.files(ours, history, server.port, work))
    large, _ = split(repeated(m3, 10 * series))
    show("Ten times the series", paths.growth(ours, history, large, work))
    show("Seconds for `evaluate`", paths.evaluation(ours, history, work))
    if starters:
        show("Share of a call inside the graph", shares_in_graph(starters, data, history))


if __name__ == "__main__":
    typer.run(main)
