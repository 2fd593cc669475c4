"""A Chronos model from values to quantiles, beside `chronos-forecasting`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from chronos import BaseChronosPipeline

from seqserve.core.arrays import Floats

from ..operators import graph_inputs, open_model, profile
from ..tables.series import read_m3
from ..timing import Job, interleave


@dataclass(frozen=True)
class Case:
    series: list[Floats]  # by length, so that the package pads little
    horizon: int
    batches: tuple[int, ...]  # that the package tries


def spread(series: list[Floats], count: int) -> list[Floats]:
    stride = len(series) // count
    return sorted(series, key=len)[stride // 2 :: stride][:count]


def cases(data: Path, count: int) -> dict[str, Case]:
    """`count` of M4's hourly series (700 or 960 steps), and more of M3's monthly (66 to 144)."""
    table = pd.read_csv(data / "forecasting/m4_hourly/Hourly-train.csv", index_col=0)
    hourly = [row.dropna().to_numpy(float) for _, row in table.iterrows()]
    monthly = [each.to_numpy(float) for _, each in read_m3(data).groupby("unique_id")["y"]]
    return {
        "long": Case(spread(hourly, count), 48, (count // 4, count)),
        "short": Case(spread(monthly, 8 * count), 18, (2 * count, 8 * count)),
        "one long": Case(spread(hourly, 1), 48, (1,)),
        "one short": Case(spread(monthly, 1), 18, (1,)),
    }


def in_batches(pipeline: Any, case: Case, size: int) -> Job:
    tensors = [torch.tensor(each, dtype=torch.float32) for each in case.series]
    batches = [tensors[start : start + size] for start in range(0, len(tensors), size)]
    return lambda: [pipeline.predict(batch, case.horizon) for batch in batches]


def compare(source: str, bundle: Path, data: Path, count: int, seconds: float) -> dict[str, Any]:
    torch.set_num_threads(1)
    model, found = open_model(bundle), {}
    has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16")
    pipelines = {
        dtype: BaseChronosPipeline.from_pretrained(source, dtype=dtype)
        for dtype in (torch.float32, torch.bfloat16)[: 1 + bool(has_bf16)]
    }
    for name, case in cases(data, count).items():
        ours = partial(model.forecast, case.series, horizon=case.horizon)
        recipes = {
            f"{dtype}, batches of {size}": in_batches(pipeline, case, size)
            for dtype, pipeline in pipelines.items()
            for size in case.batches
        }
        runs = graph_inputs(model, ours)  # this also warms it up
        times = interleave({"seqserve": ours, **recipes}, seconds)
        best = min(recipes, key=times.__getitem__)
        found[name] = {
            "speedup": round(times[best] / times["seqserve"], 2),
            "ms_a_series": round(1e3 * times["seqserve"] / len(case.series), 2),
            "package": best,
        }
        if len(case.series) > 1:
            found[name] |= profile(model, runs, model.task.first_rows(case.series))
    return found
