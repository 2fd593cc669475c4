"""Times `zero-shot` on the rolling tasks beside Chronos-2's own package, on one thread.

SEQSERVE_DATA=... python -m load_tests.forecasting.cost MODELS/zero-shot [TASK...] [--windows N]

The package runs in fp32 and in batches: at its default context, and given as many steps as we read.
"""

import argparse
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from chronos import Chronos2Pipeline

from seqserve import Model
from seqserve.core.arrays import Floats
from seqserve.forecaster.zero_shot import ZeroShotTask

from ..hardware import cpu_name
from ..operators import graph_inputs, open_model
from .rolling import RollingTask, forecast_served, read_tasks

BATCH_STEPS = 4096  # of short series, which fill the package's matrix products
HEADER = (
    *("task", "ms each", "speed-up", "at our context"),
    *("MASE", "the package's", "at our context", "forecasts"),
)


def forecast_packaged(
    pipeline: Any, task: RollingTask, context: int | None, table: pd.DataFrame
) -> Floats:
    items = []
    for _, rows in table.groupby("unique_id", sort=False):
        past, future = np.split(rows[["y", *task.known]].to_numpy(np.float32), [-task.horizon])
        if not task.known:
            past = np.vstack([past, future])
        named = (dict(zip(task.known, each.T[1:], strict=True)) for each in (past, future))
        covariates = dict(zip(("past_covariates", "future_covariates"), named, strict=True))
        items.append({"target": past[:, 0]} | covariates)
    bands, _ = pipeline.predict_quantiles(
        items, task.horizon, [0.1, 0.5, 0.9], context_length=context
    )
    return torch.cat(bands).numpy()


def compare_task(
    model: Model, pipeline: Any, task: RollingTask, table: pd.DataFrame
) -> list[pd.DataFrame]:
    """Scores us, the package, and the package at our context, all on the same windows."""
    ours, limit = partial(forecast_served, model, task), cast(ZeroShotTask, model.task).contract
    first, *_ = graph_inputs(model, lambda: task.score(table, ours, 1))  # this also warms it up
    contexts = None, min(int(first["lengths"][0]), limit.context)
    theirs = (partial(forecast_packaged, pipeline, task, each) for each in contexts)
    return [task.score(table, each) for each in (ours, *theirs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("tasks", nargs="*", help="by default, the 21 of the index")
    parser.add_argument("--windows", type=int, default=1, help="the newest ones of each task")
    parser.add_argument("--all-series", action="store_true", help="and not just one batch")
    arguments = parser.parse_args()
    if not (folder := os.environ.get("SEQSERVE_DATA")):
        parser.error("set SEQSERVE_DATA to the folder of public data sets")
    torch.set_num_threads(1)
    model, pipeline = (
        open_model(arguments.model),
        Chronos2Pipeline.from_pretrained("amazon/chronos-2"),
    )
    pipeline.predict([np.zeros(512)], 16)  # warms it up
    tasks, times, errors = read_tasks(data := Path(folder, "forecasting")), [], []
    print(f"{cpu_name()}\n\n| {' | '.join(HEADER)} |\n|---{'|--:' * (len(HEADER) - 1)}|")
    for name in arguments.tasks or [*tasks][:-1]:
        table = (task := tasks[name]).read(data)
        ids = table["unique_id"].unique()
        if not arguments.all_series:
            table = table[table["unique_id"].isin(ids[: 1 + BATCH_STEPS * len(ids) // len(table)])]
        newest = replace(task, windows=min(task.windows, arguments.windows))
        scores = compare_task(model, pipeline, newest, table)
        seconds, mase = (np.array([each[x].mean() for each in scores]) for x in ("seconds", "mase"))
        times.append(seconds * task.windows * len(ids))
        errors.append(mase[0] / mase[1:])
        cells = (f"{each:.3f}" for each in mase)
        print(
            f"| {name} | {1e3 * seconds[0]:.0f} | {seconds[1] / seconds[0]:.1f} "
            f"| {seconds[2] / seconds[0]:.1f} | {' | '.join(cells)} | {len(scores[0])} |",
            flush=True,
        )
    for place, label in enumerate(("At its default context", "At our context")):
        total = sum(each[place + 1] for each in times) / sum(each[0] for each in times)
        typical = geometric_mean(each[place + 1] / each[0] for each in times)
        print(
            f"\n{label}, the package takes {total:.1f} times as long over all the tasks' "
            f"forecasts, and {typical:.1f} times for a task (geometric mean). On the timed "
            f"windows our MASE is {geometric_mean(each[place] for each in errors):.3f} of its."
        )


if __name__ == "__main__":
    main()
