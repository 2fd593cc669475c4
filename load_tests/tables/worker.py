"""One forecaster in a process of its own, which may have its own environment.

Each line of standard input is a JSON list: a method of `Worker`, then its arguments.
"""

import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

HORIZON = 18

# A table and a batch size -> the library's own result; and that result -> its point forecasts.
Forecaster = tuple[Callable[[pd.DataFrame, int], Any], Callable[[Any], Any]]


def seqserve(training: Path, folder: Path) -> Forecaster:
    if not folder.exists():
        command = ["train", "forecaster", training, "--out", folder, "--horizon", str(HORIZON)]
        subprocess.run([sys.executable, "-m", "seqserve", *map(str, command)], check=True)
    model = import_module("seqserve").load(folder, device="cpu", threads=1)
    return lambda table, _: model.predict(table, horizon=HORIZON), lambda result: result["point"]


def nhits(training: Path, folder: Path) -> Forecaster:
    library = import_module("neuralforecast")
    logging.disable(logging.WARNING)
    if not folder.exists():
        network = import_module("neuralforecast.models").NHITS(
            h=HORIZON,
            input_size=2 * HORIZON,
            scaler_type="robust",
            windows_batch_size=256,
            enable_progress_bar=False,
            logger=False,
        )
        fitted = library.NeuralForecast([network], freq="MS")
        fitted.fit(pd.read_csv(training, parse_dates=["ds"]))
        fitted.save(str(folder), save_dataset=False)
    model = library.NeuralForecast.load(str(folder))

    def predict(table: pd.DataFrame, batch: int) -> Any:
        model.models[0].valid_batch_size = model.models[0].inference_windows_batch_size = batch
        return model.predict(table)

    return predict, lambda result: result["NHITS"]


def mlforecast(training: Path, folder: Path) -> Forecaster:
    library, transforms = map(import_module, ("mlforecast", "mlforecast.target_transforms"))
    if not folder.exists():
        table = pd.read_csv(training, parse_dates=["ds"])
        frequency = pd.infer_freq(table["ds"].head(12))
        season, lags, dates = 12, 12, ["month"]
        if frequency == "D":
            season, lags, dates = 7, 28, ["month", "day", "dayofweek"]
        fitted = library.MLForecast(
            {"LightGBM": import_module("lightgbm").LGBMRegressor(n_jobs=1, verbosity=-1)},
            freq=frequency,
            lags=range(1, lags + 1),
            date_features=dates,
            target_transforms=[transforms.Differences([season]), transforms.LocalStandardScaler()],
        )
        fitted.fit(table).save(folder)
    model = library.MLForecast.load(folder)
    return lambda table, _: model.predict(HORIZON, new_df=table), lambda result: result["LightGBM"]


class Worker:
    def open(self, library: str, training: str, folder: str) -> None:
        """Trains on a CSV file, unless `folder` holds the model already."""
        opener = {each.__name__: each for each in (seqserve, nhits, mlforecast)}[library]
        self.predict, self.points = opener(Path(training), Path(folder))

    def read(self, file: str) -> None:
        self.table = pd.read_parquet(file)

    def time(self, batch: int) -> float:
        start = time.perf_counter()
        self.result = self.predict(self.table, batch)
        return time.perf_counter() - start

    def save(self, file: str) -> None:
        np.save(file, np.ravel(self.points(self.result)))


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print too
    worker = Worker()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, name)(*arguments)), file=replies, flush=True)
