"""`python -m load_tests.tables.folders MODEL`: `predict` on a folder and on one file."""

import shutil
import statistics
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow as pa
import typer
from pyarrow import csv, dataset, parquet

from ..hardware import cpu_name
from .paths import as_process

DAYS, STORES = 1000, 100


def make_sales(rows: int) -> pa.Table:
    """Daily sales of each item in each store, grouped by series."""
    series, day = np.divmod(np.arange(rows - rows % DAYS), DAYS)
    store, item = np.divmod(series, max(1, rows // DAYS // STORES))
    noise = np.random.default_rng(0).normal(size=len(day))
    sales = (100 + series % 50 + 10 * np.sin(2 * np.pi * day / 7) + noise).round(2)
    dates = np.datetime64("2022-01-01") + day
    return pa.table({"store": store, "item": item, "date": dates, "y": sales})


def write_sources(table: pa.Table, work: Path) -> dict[str, Path]:
    """The table as one file and as a folder with a partition for each store, in both formats."""
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    parquet.write_table(table, work / "sales.parquet")
    csv.write_csv(table, work / "sales.csv")
    sources: dict[str, Path] = {}
    for kind in ("parquet", "csv"):
        layout = {"partitioning": ["store"], "partitioning_flavor": "hive", "preserve_order": True}
        dataset.write_dataset(table, work / kind, format=kind, **layout)
        sources |= {f"{kind} file": work / f"sales.{kind}", f"{kind} folder": work / kind}
    return sources


def main(
    model: Annotated[Path, typer.Argument(help="A forecaster, such as models/seasonal.")],
    rows: int = 10_000_000,
    rounds: int = 3,
    work: Annotated[Path, typer.Option(help="Holds `sales/`, which is replaced.")] = Path("build"),
) -> None:
    """Time `predict` as a process and take its peak memory, at these rows and a quarter of them."""
    print(f"{cpu_name()}\n{'':<16}{'rows':>12}{'seconds':>10}{'MB':>8}")
    work = work / "sales"
    for count in (rows // 4, rows):
        sources = write_sources(make_sales(count), work)
        runs: dict[str, list[tuple[float, float]]] = {name: [] for name in sources}
        for _ in range(rounds):
            for name, source in sources.items():
                flags = ("--id", "store,item", "--horizon", 7, "--output", work / f"{name}.out.csv")
                start = time.perf_counter()
                peak = as_process("predict", model, source, *flags)
                runs[name].append((time.perf_counter() - start, peak))
        if len({(work / f"{name}.out.csv").read_bytes() for name in sources}) > 1:
            raise SystemExit(f"The sources gave different forecasts. They are in {work}.")
        for name, found in runs.items():
            seconds, peak = map(statistics.median, zip(*found, strict=True))
            print(f"{name:<16}{count:>12,}{seconds:>10.2f}{peak:>8.0f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
