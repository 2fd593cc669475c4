"""Trains each forecasting case with default settings, and scores the served graph.

SEQSERVE_DATA=... python -m load_tests.forecasting [CASE...] [--out MODELS]
"""

import argparse
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from seqserve import load
from seqserve.model_export import train_forecaster
from seqserve.routes.forecast.base import ForecastTask
from seqserve.tables.options import Reading

PRICES = "electricity_prices/electricity-short-with-ex-vars.csv"
KNOWN = ["Exogenous1", "Exogenous2", *(f"day_{day}" for day in range(7))]
SCORES = ("mse", "mae", "mase", "smape", "coverage")


@dataclass(frozen=True)
class Case:
    file: str
    horizon: int
    flags: dict[str, Any] = field(default_factory=dict)
    model: str = ""  # a line of the [model] table
    test: str | None = None


def etth1(horizon: int, model: str = "") -> Case:
    return Case("ETTh1/ETTh1.csv", horizon, {"split": "8640,2880,2880", "scaled": True}, model)


CASES = {
    **{f"etth1-{horizon}": etth1(horizon) for horizon in (96, 192, 336, 720)},
    "etth1-96-last": etth1(96, 'head = "last"'),
    "etth1-96-decoder": etth1(96, 'head = "decoder"'),
    "etth1-96-mixed": etth1(96, 'channels = "mixed"'),
    "m4-hourly": Case("m4_hourly/Hourly-train.csv", 48, test="m4_hourly/Hourly-test.csv"),
    "air-passengers": Case("air_passengers/airline-passengers.csv", 12, {"split": "132,0,12"}),
    "electricity-alone": Case(PRICES, 24, {"split": "0.7,0.15,0.15"}, "covariates = false"),
    "electricity-covariates": Case(PRICES, 24, {"split": "0.7,0.15,0.15", "future": KNOWN}),
    "beijing": Case(
        "beijing_pm25/pollution.csv", 24, {"split": "0.6,0.2,0.2", "target": ["pm2.5"]}
    ),
}


def measure(case: Case, data: Path, out: Path, seed: int) -> list[str]:
    out.mkdir(parents=True, exist_ok=True)
    config = out / "config.toml"
    config.write_text(f"[model]\n{case.model}\n")
    start = time.process_time()
    train_forecaster(
        data / case.file, out, horizon=case.horizon, config=config, seed=seed, **case.flags
    )
    seconds = time.process_time() - start
    model = load(out, device="cpu", threads=1)
    task, test = cast(ForecastTask, model.task), data / case.test if case.test else None
    scores = task.read_holdout(data / case.file, Reading(stride=1, **case.flags), test).score(model)
    baseline = scores["baselines"]["seasonal_naive"]
    figures = [*(scores[name] for name in SCORES), baseline["mse"], baseline["mase"]]
    cells = [f"{each:.3f}" if each < 100 else f"{each:,.0f}" for each in figures]
    return [*cells, f"{scores['windows']:,}", model.session.precision, f"{seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--out", type=Path, help="keeps the models")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()}")
    if not (data := os.environ.get("SEQSERVE_DATA")):
        parser.error("set SEQSERVE_DATA to the folder of public data sets")
    header = ["case", *SCORES, "seasonal naive mse", "its mase", "windows", "graph", "CPU seconds"]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    with TemporaryDirectory() as scratch:
        for name in arguments.cases or CASES:
            out = (arguments.out or Path(scratch)) / name
            cells = measure(CASES[name], Path(data) / "forecasting", out, arguments.seed)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
