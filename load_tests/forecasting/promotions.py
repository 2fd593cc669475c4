"""Orange juice sales with known prices and promotions, beside MLForecast with LightGBM.

SEQSERVE_DATA=... python -m load_tests.forecasting.promotions [--mlforecast PYTHON] [--out MODELS]
SEQSERVE_DATA=... python -m load_tests.forecasting.promotions --zero-shot BUNDLE [--every N]

Each model trains once, on the weeks up to 135. It then forecasts from the weeks 135, 137, ... 157,
and is scored on the second and third week ahead, as in Microsoft's TSPerf benchmark.
"""

import argparse
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import pandas as pd

from seqserve import Model, load
from seqserve.forecaster.task import ForecastTask
from seqserve.model_export import train_forecaster

KNOWN, STATIC = ["price", "deal", "feature"], ["store", "brand"]
ORIGINS, HORIZON = range(135, 158, 2), 3
FIRST_WEEK = pd.Timestamp("1989-09-14")
DEARER = 1.2
RECIPES = {"sales alone": [], "with prices and promotions": KNOWN}


def weekly_sales(data: Path) -> pd.DataFrame:
    """A row for every week from each series' first on. Absent weeks have no values."""
    table = pd.read_csv(data / "forecasting/orange_juice/orange_juice.csv.gz")
    firsts = table.groupby(["unique_id", *STATIC])["week"].min()
    weeks = firsts.map(lambda first: range(first, ORIGINS[-1] + HORIZON + 1)).explode()
    table = weeks.astype(int).reset_index().merge(table, how="left")
    return table.assign(ds=FIRST_WEEK + pd.to_timedelta(7 * (table["week"] - 1), "D"))


def forecasts(
    model: Model, table: pd.DataFrame, origin: int, factor: float = 1, known: Sequence[str] = ()
) -> pd.DataFrame:
    """`factor` multiplies the coming prices. `known` is for a model with no columns of its own."""
    columns = cast(ForecastTask, model.task).spec.columns
    channels, known = (columns.channels, columns.future) if columns else (("y", *known), known)
    items, rows = [], table[table["week"] <= origin + HORIZON]
    for _, series in rows.groupby("unique_id", sort=False):
        cells = {name: column.to_numpy() for name, column in series.items()}
        cells["price"] = cells["price"].copy()
        cells["price"][-HORIZON:] *= factor
        item = {
            "values": {name: cells[name][:-HORIZON] for name in channels},
            "timestamps": cells["ds"][:-HORIZON],
        }
        future = {name: cells[name][-HORIZON:] for name in known}
        items.append(item | ({"future": future} if future else {}))
    answers = model.forecast(items, horizon=HORIZON)["forecasts"]
    points = [step for each in answers for step in each["point"]["y"]]
    return rows[rows["week"] > origin][["unique_id", "week"]].assign(origin=origin, point=points)


def report(name: str, made: pd.DataFrame, table: pd.DataFrame) -> None:
    scored = made[made["week"] > made["origin"] + 1].merge(table).dropna(subset="y")
    errors = (scored["point"] - scored["y"]).abs()
    mape, wape = (errors / scored["y"]).mean(), errors.sum() / scored["y"].sum()
    print(f"| {name} | {mape:.2%} | {wape:.2%} | {len(scored):,} |", flush=True)


def measure(table: pd.DataFrame, out: Path, peer: Path | None) -> None:
    history = table[table["week"] <= ORIGINS[0]].dropna(subset="y")
    for name, known in RECIPES.items():
        columns = history[["unique_id", "ds", "y", *known, *STATIC]]
        folder = out / ("promotions" if known else "sales")
        bundle = train_forecaster(columns, folder, horizon=HORIZON, future=known, static=STATIC)
        model = load(bundle.folder, device="cpu", precision="int8", threads=1)
        report(name, pd.concat(forecasts(model, table, each) for each in ORIGINS), table)
    if peer:
        table.to_parquet(file := out / "weeks.parquet")
        worker, made = Path(__file__).with_name("mlforecast_worker.py"), out / "peer.parquet"
        subprocess.run([peer, "-P", worker, file, made, *map(str, ORIGINS)], check=True)
        for recipe, own in pd.read_parquet(made).groupby("model"):
            report(f"MLForecast, LightGBM, {recipe!s}", own, table)
    usual, dearer = (forecasts(model, table, ORIGINS[0], factor) for factor in (1, DEARER))
    priced = usual.merge(table)["price"].notna().to_numpy()
    change = (dearer["point"] - usual["point"])[priced].groupby(usual["unique_id"]).sum()
    print(f"\nA price 20% higher lowers {(change < 0).mean():.1%} of {len(change)} series.")


def measure_untrained(table: pd.DataFrame, path: Path, every: int) -> None:
    table = table[pd.factorize(table["unique_id"])[0] % every == 0]
    model = load(path, device="cpu", precision="int8", threads=1)
    for name, known in RECIPES.items():
        made = pd.concat(forecasts(model, table, each, known=known) for each in ORIGINS)
        report(name, made, table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mlforecast", type=Path, metavar="PYTHON", help="one that has it")
    parser.add_argument("--out", type=Path, help="keeps the models")
    parser.add_argument("--zero-shot", type=Path, help="scores this bundle, and trains nothing")
    parser.add_argument("--every", type=int, default=1, help="with it, takes one series in N")
    arguments = parser.parse_args()
    if not (data := os.environ.get("SEQSERVE_DATA")):
        parser.error("set SEQSERVE_DATA to the folder of public data sets")
    print("| model | MAPE | WAPE | weeks scored |\n|---|--:|--:|--:|")
    if arguments.zero_shot:
        measure_untrained(weekly_sales(Path(data)), arguments.zero_shot, arguments.every)
        return
    with TemporaryDirectory() as scratch:
        measure(weekly_sales(Path(data)), arguments.out or Path(scratch), arguments.mlforecast)


if __name__ == "__main__":
    main()
