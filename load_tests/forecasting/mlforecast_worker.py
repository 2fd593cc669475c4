"""Runs in MLForecast's own environment: WEEKS.parquet OUT.parquet ORIGIN..."""

import sys

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from mlforecast import MLForecast
from mlforecast.lag_transforms import ExpandingMean, RollingMean

KNOWN, STATIC, HORIZON = ["price", "deal", "feature"], ["store", "brand"], 3
LOSSES = ("l1", "l2")

if __name__ == "__main__":
    file, out, *weeks = sys.argv[1:]
    origins = list(map(int, weeks))
    table = pd.read_parquet(file)[["unique_id", "week", "y", *KNOWN, *STATIC]]
    # It takes no holes. The log scale suits it as it does our model.
    filled = table.groupby("unique_id")[["y", *KNOWN]].ffill()
    table = table.assign(**filled).astype(dict.fromkeys(STATIC, "category"))
    table["y"] = np.log(table["y"])
    settings = {"n_estimators": 300, "learning_rate": 0.05, "n_jobs": 1, "verbosity": -1}
    forecaster = MLForecast(
        {f"{loss} loss": LGBMRegressor(objective=loss, **settings) for loss in LOSSES},
        freq=1,
        lags=[1, 2, 3, 4],
        lag_transforms={1: [ExpandingMean(), RollingMean(4, 1), RollingMean(13, 1)]},
    )
    forecaster.fit(table[table["week"] <= origins[0]], time_col="week", static_features=STATIC)
    made = []
    for origin in origins:
        coming = table[table["week"] > origin][["unique_id", "week", *KNOWN]]
        logs = forecaster.predict(HORIZON, new_df=table[table["week"] <= origin], X_df=coming)
        logs = logs.melt(["unique_id", "week"], var_name="model", value_name="point")
        made.append(logs.assign(origin=origin, point=np.exp(logs["point"])))
    pd.concat(made).to_parquet(out)
