"""Times a forecaster with no training on one thread, from a data frame to its forecasts.

SEQSERVE_DATA=... python -m load_tests.forecasting.cost MODELS/NAME... [--rounds N]
"""

import argparse
import os
import time
import warnings
from pathlib import Path
from statistics import median

import pandas as pd

from seqserve import Model, load

from .cases import CASES

SERIES = {"m3_yearly": 645, "m3_monthly": 1428, "m4_weekly": 10}  # short, middling and long ones


def count_seconds(model: Model, table: pd.DataFrame, horizon: int) -> float:
    start = time.process_time()
    model.predict(table, horizon=horizon)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if not (data := os.environ.get("SEQSERVE_DATA")):
        parser.error("set SEQSERVE_DATA to the folder of public data sets")
    warnings.filterwarnings("ignore", ".*Only the newest")
    models = [load(path, device="cpu", precision="int8", threads=1) for path in arguments.models]
    print(f"| µs a series | {' | '.join(map(str, arguments.models))} |")
    print(f"|---|{'--:|' * len(models)}")
    for name, count in SERIES.items():
        case = CASES[name]
        table = pd.read_csv(Path(data, "forecasting", case.file))
        ids = table["unique_id"].unique()
        table = table[table["unique_id"].isin(ids[:: len(ids) // count][:count])]
        rounds = [
            [count_seconds(model, table, case.horizon) for model in models]
            for _ in range(arguments.rounds)
        ]
        micros = (f"{1e6 * median(each) / count:,.0f}" for each in zip(*rounds, strict=True))
        print(f"| {name} | {' | '.join(micros)} |", flush=True)


if __name__ == "__main__":
    main()
