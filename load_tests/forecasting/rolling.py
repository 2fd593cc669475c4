"""Daily and finer series, many with covariates, forecast from rolling origins.

Every forecast goes through `Model.predict`, on a table that ends at the window's origin.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, cast

import numpy as np
import pandas as pd

from seqserve import Model, load
from seqserve.core.arrays import Floats
from seqserve.forecaster.task import ForecastTask
from seqserve.model_export import train_forecaster

BAND = ["q0.1", "point", "q0.9"]
HEADER = (
    *("task", "MASE", "seasonal naive's", "ratio", "Chronos-2's ratio"),
    *("in the 80% band", "forecasts", "ms each"),
)
# From a table with empty targets in its future rows to `BAND`, by series and then by step.
Forecaster = Callable[[pd.DataFrame], Floats]


@dataclass(frozen=True)
class RollingTask:
    file: str
    horizon: int
    windows: int  # which follow each other to the end of each series
    season: int  # of MASE's scale
    known: tuple[str, ...] = ()
    published: float = np.nan  # Chronos-2's MASE over seasonal naive's
    baseline_lag: int | None = None  # by default the season

    def read(self, data: Path, *, earlier: bool = False) -> pd.DataFrame:
        """The table, with each row's `age` in steps. `earlier` drops the test windows."""
        table = pd.read_csv(data / f"rolling/{self.file}.csv.gz", parse_dates=["ds"])
        age = table.groupby("unique_id").cumcount(ascending=False)
        age -= earlier * self.windows * self.horizon
        return table.assign(age=age)[age >= 0]

    def origins(self, table: pd.DataFrame, sample: int | None) -> Iterator[pd.DataFrame]:
        """For each window, the rows up to its end, with an `age` of 0 at that end.

        `sample` keeps about that many forecasts, spread over the series and the windows.
        """
        series, names = pd.factorize(table["unique_id"])
        chosen = np.arange(self.windows * len(names))
        if sample and sample < len(chosen):
            chosen = np.random.default_rng(0).choice(chosen, sample, replace=False)
        for window in np.unique(chosen % self.windows):
            age = table["age"] - window * self.horizon
            wanted = np.isin(series, chosen[chosen % self.windows == window] // self.windows)
            yield table.assign(age=age)[wanted & (age >= 0)]

    def score(
        self, table: pd.DataFrame, forecast: Forecaster, sample: int | None = None
    ) -> pd.DataFrame:
        """A row for each forecast: its MASE, seasonal naive's, and its share in the 80% band."""
        rows, lag = [], self.baseline_lag or self.season
        for part in self.origins(table, sample):
            unknown = part.assign(y=part["y"].mask(part["age"] < self.horizon))
            if not self.known:
                unknown = unknown[part["age"] >= self.horizon]
            start = time.process_time()
            bands = forecast(unknown.drop(columns="age")).reshape(-1, self.horizon, len(BAND))
            seconds = (time.process_time() - start) / len(bands)
            for (_, y), band in zip(part.groupby("unique_id", sort=False)["y"], bands, strict=True):
                history, actual = y.iloc[: -self.horizon], y.to_numpy()[-self.horizon :]
                scale = history.diff(self.season).abs().mean()
                naive = np.resize(history.ffill().to_numpy()[-lag:], self.horizon)
                low, point, high = band.T
                inside = ((low <= actual) & (actual <= high))[~np.isnan(actual)]
                errors = (np.nanmean(np.abs(each - actual)) / scale for each in (point, naive))
                rows.append((*errors, inside.mean(), seconds))
        return pd.DataFrame(rows, columns=["mase", "naive", "coverage", "seconds"])


def read_tasks(data: Path) -> dict[str, RollingTask]:
    """The tasks of `rolling/index.csv`, named FILE-HORIZON, and US births a year ahead."""
    index = pd.read_csv(data / "rolling/index.csv").fillna({"known_covariates": ""})
    tasks = {
        f"{row['name']}-{row['horizon']}": RollingTask(
            row["name"],
            row["horizon"],
            row["windows"],
            row["season"],
            tuple(row["known_covariates"].split()),
            row["chronos2"] / row["snaive_mase_published"],
        )
        for row in index.to_dict("records")
    }
    # The baseline copies last year, weekday for weekday.
    year = replace(tasks["us_births_1D-30"], horizon=365, windows=5, baseline_lag=364)
    return tasks | {"us_births_1D-365": replace(year, published=np.nan)}


def forecast_served(model: Model, task: RollingTask, table: pd.DataFrame) -> Floats:
    options: dict[str, Any] = {"target": "y", "future": list(task.known)}
    if cast(ForecastTask, model.task).spec.columns:  # a trained model knows its columns
        options = {}
    with warnings.catch_warnings(action="ignore"):
        return model.predict(table, horizon=task.horizon, **options)[BAND].to_numpy()


def trained(task: RollingTask, table: pd.DataFrame, out: Path, seed: int) -> Path:
    """Trains once, with default settings, on the rows before the first window."""
    history = table[table["age"] >= task.windows * task.horizon].drop(columns="age")
    known = list(task.known)
    bundle = train_forecaster(history, out, horizon=task.horizon, future=known, seed=seed)
    return bundle.folder


def report(data: Path, names: list[str], kind: str, arguments: argparse.Namespace) -> None:
    """Prints a table for the `zero-shot` bundle, or for a model that is trained on each task."""
    tasks, ratios = read_tasks(data), {}
    print(f"\n{kind}\n\n| {' | '.join(HEADER)} |\n|---{'|--:' * (len(HEADER) - 1)}|")
    for name in names:
        task = tasks[name]
        table, path = task.read(data, earlier=arguments.earlier), arguments.zero_shot
        if kind == "trained":
            path = trained(task, table, arguments.out / name, arguments.seed)
        model = load(path, device="cpu", precision=arguments.precision, threads=1)
        scores = task.score(table, partial(forecast_served, model, task), arguments.sample)
        mase, naive, coverage, seconds = scores.mean()
        published = "" if np.isnan(task.published) else f"{task.published:.3f}"
        if published:
            ratios[name] = mase / naive
        print(
            f"| {name} | {mase:.4f} | {naive:.4f} | {mase / naive:.3f} | {published} "
            f"| {coverage:.1%} | {len(scores)} | {1e3 * seconds:.1f} |",
            flush=True,
        )
    if ratios:
        ours = geometric_mean(ratios.values())
        theirs = geometric_mean(tasks[name].published for name in ratios)
        print(f"\n{ours:.4f} on the {len(ratios)} tasks for which Chronos-2 has {theirs:.4f}")
