"""Runs in MLForecast's own environment: TABLE.parquet OUT.npy HORIZON WINDOWS [KNOWN...]

Trains LightGBM once, on the rows before the first window. Saves [windows, series, horizon], with
the newest window first.
"""

import sys

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from mlforecast import MLForecast
from mlforecast.lag_transforms import RollingMean, SeasonalRollingMean
from pandas.tseries.frequencies import to_offset


def make_forecaster(step: pd.Timedelta) -> tuple[MLForecast, int]:
    """Gives lags and means over the hour, day and week, and the history that they need."""
    cycles = [pd.Timedelta(each) // step for each in ("1h", "1D", "7D")]
    short, *longer = (each for each in cycles if 4 <= each <= 2016)
    lags = set(range(1, 8))
    means = {1: [RollingMean(each, 1) for each in (3, short, 4 * short, *longer)]}
    for cycle in (short, *longer):
        lags |= {cycle, cycle + 1, 2 * cycle}
        means[cycle] = [SeasonalRollingMean(cycle, count, 1) for count in (4, 8)]
    dates = ["minute", "hour", "dayofweek", "day", "month", "dayofyear"]
    settings = {"n_estimators": 300, "learning_rate": 0.1, "num_leaves": 63, "max_bin": 127}
    trees = LGBMRegressor(objective="l1", n_jobs=1, verbosity=-1, **settings)
    forecaster = MLForecast(
        {"point": trees}, to_offset(step), sorted(lags), lag_transforms=means, date_features=dates
    )
    return forecaster, 9 * max(short, *longer, 0)


if __name__ == "__main__":
    file, out, *rest = sys.argv[1:]
    (horizon, windows), known = map(int, rest[:2]), rest[2:]
    table = pd.read_parquet(file)
    codes, names = pd.factorize(table["unique_id"])
    table = table.assign(unique_id=codes, series=pd.Categorical(codes))
    training = table["age"] >= windows * horizon
    # As LocalStandardScaler, which `new_df` would fit again on each window.
    mean, std = table[training].groupby("unique_id")["y"].agg(["mean", "std"]).to_numpy().T
    table["y"] = (table["y"] - mean[codes]) / std[codes]
    forecaster, steps = make_forecaster(table["ds"].diff().median())
    forecaster.fit(table[training].drop(columns="age"), static_features=["series"])

    # Each window is a series of its own, so that one pass forecasts them all.
    shifted = (
        table.assign(unique_id=codes + window * len(names), age=table["age"] - window * horizon)
        for window in range(windows)
    )
    parts = pd.concat([each[each["age"].between(0, horizon + steps)] for each in shifted])
    past = parts.pop("age") >= horizon
    coming = parts[~past][["unique_id", "ds", *known]] if known else None
    points = forecaster.predict(horizon, new_df=parts[past], X_df=coming)["point"].to_numpy()
    np.save(out, points.reshape(windows, len(names), horizon) * std[:, None] + mean[:, None])
