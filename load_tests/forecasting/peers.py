"""StatsForecast's and MLForecast's forecasts, through our own scoring."""

import argparse
import subprocess
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd

from seqserve.evaluate.backtest import Backtest
from seqserve.evaluate.metrics import FORECAST_METRICS, Totals
from seqserve.task import Scores

from .rolling import BAND, RollingTask, read_tasks

PEERS = {"auto_theta": "AutoTheta", "auto_ets": "AutoETS"}  # by their names in published.csv
CHECKED = ("m3_yearly", "m3_quarterly")  # the larger sets take them minutes
WIDTHS = (20, 40, 60, 80)
DECILES = [*(f"point-lo-{w}" for w in WIDTHS[::-1]), "point", *(f"point-hi-{w}" for w in WIDTHS)]


def score_peer(python: Path, peer: str, history: Path, backtest: Backtest) -> Scores:
    """The peer's forecasts are kept beside `history`, and made only once."""
    out = history.with_name(f"{peer}.csv")
    if not out.exists():
        worker = Path(__file__).with_name("statsforecast_worker.py")
        arguments = [history, PEERS[peer], backtest.horizon, backtest.season, out]
        subprocess.run([python, "-P", worker, *map(str, arguments)], check=True)
    windows = backtest.windows
    ids = [windows.id(index) for index in range(len(windows))]
    rows = pd.read_csv(out, index_col="unique_id").loc[ids, DECILES].to_numpy()
    deciles = np.reshape(rows.T, (len(DECILES), len(ids), -1, 1))
    totals = Totals(FORECAST_METRICS)
    totals.add(backtest.tabulate(windows, deciles[4], deciles))
    return totals.pool() | {"baselines": backtest.baseline_scores}


def score_mlforecast(python: Path, task: RollingTask, table: pd.DataFrame, out: Path) -> float:
    """Gives MLForecast's MASE over seasonal naive's. Its forecasts are kept in `out`."""
    if not (made := out / "mlforecast.npy").exists():
        out.mkdir(parents=True, exist_ok=True)
        table.to_parquet(file := out / "table.parquet")
        worker = Path(__file__).with_name("mlforecast_rolling_worker.py")
        sizes = str(task.horizon), str(task.windows)
        subprocess.run([python, "-P", worker, file, made, *sizes, *task.known], check=True)
    points = np.load(made)
    windows = iter(points if (table["y"] < 0).any() else points.clip(0))
    scores = task.score(table, lambda _: next(windows).repeat(len(BAND))).mean()
    return float(scores["mase"] / scores["naive"])


def report_mlforecast(data: Path, names: list[str], arguments: argparse.Namespace) -> None:
    tasks, ratios = read_tasks(data), []
    print("\nMLForecast with LightGBM\n\n| task | ratio |\n|---|--:|")
    for name in names:
        table = tasks[name].read(data, earlier=arguments.earlier)
        out = arguments.out / "mlforecast" / (f"{name}-earlier" if arguments.earlier else name)
        ratio = score_mlforecast(arguments.mlforecast, tasks[name], table, out)
        print(f"| {name} | {ratio:.3f} |", flush=True)
        if not np.isnan(tasks[name].published):
            ratios.append(ratio)
    if ratios:
        print(f"\n{geometric_mean(ratios):.4f} on the {len(ratios)} tasks with a published score")
