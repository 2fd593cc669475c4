"""StatsForecast's forecasts through our own scoring, which should then give published figures."""

import subprocess
from pathlib import Path

import numpy as np
import pandas as pd

from seqserve.evaluate.backtest import Backtest
from seqserve.evaluate.metrics import FORECAST_METRICS, Totals
from seqserve.task import Scores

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
