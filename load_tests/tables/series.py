"""Any number of dated series, made from M3's 1,428 monthly ones or NN5's 111 daily ones."""

from pathlib import Path

import numpy as np
import pandas as pd

HORIZON = 18


def read_m3(data: Path) -> pd.DataFrame:
    return pd.read_csv(data / "forecasting/m3_monthly/m3_monthly.csv.gz", parse_dates=["ds"])


def read_nn5(data: Path) -> pd.DataFrame:
    return pd.read_csv(data / "forecasting/rolling/nn5_daily.csv.gz", parse_dates=["ds"])


def repeated(table: pd.DataFrame, count: int) -> pd.DataFrame:
    """`count` series. Each round of copies has its own ids and its own scale."""
    ids, copies = table["unique_id"].unique(), []
    for number, done in enumerate(range(0, count, len(ids))):
        copy = table[table["unique_id"].isin(ids[: count - done])]
        values = (copy["y"] * (1 + number / 10)).round(2)
        copies.append(copy.assign(unique_id=f"{number:03}-" + copy["unique_id"], y=values))
    return pd.concat(copies, ignore_index=True)


def split(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The history, and each series' last `HORIZON` rows."""
    held_out = table.groupby("unique_id").cumcount(ascending=False) < HORIZON
    return table[~held_out].reset_index(drop=True), table[held_out].reset_index(drop=True)


def mase(history: pd.DataFrame, test: pd.DataFrame, points: np.ndarray, season: int) -> float:
    """`points` has one forecast for each row of `test`."""
    changes = history.groupby("unique_id")["y"].diff(season).abs()
    scales = changes.groupby(history["unique_id"]).mean()
    errors = (test["y"] - points).abs().groupby(test["unique_id"]).mean()
    return float((errors / scales).mean())
