"""Runs in StatsForecast's own environment: HISTORY.csv MODEL HORIZON SEASON OUT.csv."""

import sys

import pandas as pd
from statsforecast import StatsForecast, models

if __name__ == "__main__":
    history, name, horizon, season, out = sys.argv[1:]
    table = pd.read_csv(history)
    table["ds"] = table.groupby("unique_id").cumcount()
    model = getattr(models, name)(season_length=int(season), alias="point")
    forecasts = StatsForecast([model], freq=1).forecast(
        df=table, h=int(horizon), level=[20, 40, 60, 80]
    )
    forecasts.to_csv(out, index=False)
