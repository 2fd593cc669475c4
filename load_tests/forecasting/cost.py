"""Times the blend beside the same checkpoint alone, from a data frame to its forecasts.

SEQSERVE_DATA=... python -m load_tests.forecasting.cost [--out MODELS] [--rounds N]
"""

import argparse
import os
import time
import warnings
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pandas as pd

from seqserve import Model, load
from seqserve.model_export import import_model
from seqserve.model_export.demo import PRETRAINED
from seqserve.runtime.bundle import holds_bundle

from .cases import CASES

SERIES = {"m3_yearly": 200, "m3_monthly": 100, "m4_weekly": 20}  # short, middling and long ones


def starter(folder: Path, blend: bool) -> Model:
    if not holds_bundle(folder):
        import_model(PRETRAINED["zero-shot"], folder, blend=blend)
    return load(folder, device="cpu", precision="int8", threads=1)


def seconds(model: Model, table: pd.DataFrame, horizon: int) -> float:
    start = time.process_time()
    model.predict(table, horizon=horizon)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="keeps the two models")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if not (data := os.environ.get("SEQSERVE_DATA")):
        parser.error("set SEQSERVE_DATA to the folder of public data sets")
    warnings.filterwarnings("ignore", ".*Only the newest")
    print("| series | alone, µs a series | blended | blended / alone |\n|---|--:|--:|--:|")
    with TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        models = starter(out / "alone", False), starter(out / "zero-shot", True)
        for name, count in SERIES.items():
            table, horizon = (
                pd.read_csv(Path(data, "forecasting", CASES[name].file)),
                CASES[name].horizon,
            )
            ids = table["unique_id"].unique()
            table = table[table["unique_id"].isin(ids[:: len(ids) // count][:count])]
            rounds = [[seconds(m, table, horizon) for m in models] for _ in range(arguments.rounds)]
            alone, blended = (median(each) for each in zip(*rounds, strict=True))
            micros = " | ".join(f"{1e6 * each / count:,.0f}" for each in (alone, blended))
            print(f"| {name} | {micros} | {blended / alone:.3f} |", flush=True)


if __name__ == "__main__":
    main()
