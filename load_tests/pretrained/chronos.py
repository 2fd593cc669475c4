"""A Chronos model on M4 Hourly, from values to quantiles, beside `chronos-forecasting`."""

from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from chronos import BaseChronosPipeline

import seqserve
from seqserve.routes.forecast.base import ForecastTask
from seqserve.tables.options import Reading

from ..timing import interleave

HORIZON = 48
TIMED_SERIES = 32
BATCH_SIZES = (8, 32)


def compare(source: str, bundle: Path, data: Path) -> dict[str, Any]:
    torch.set_num_threads(1)
    model = seqserve.load(bundle, device="cpu", precision="int8", threads=1)
    train, test = (data / f"forecasting/m4_hourly/Hourly-{part}.csv" for part in ("train", "test"))
    backtest = cast(ForecastTask, model.task).read_holdout(train, Reading(), test)
    spread = (span.history.targets[: span.start, 0] for span, _ in backtest.spread(TIMED_SERIES))
    series = sorted(spread, key=len)  # so that the reference pads little
    tensors = [torch.tensor(each, dtype=torch.float32) for each in series]

    def reference(pipeline: Any, size: int) -> None:
        for start in range(0, len(tensors), size):
            pipeline.predict(tensors[start : start + size], HORIZON)

    jobs = {"seqserve": partial(model.forecast, series, horizon=HORIZON)}
    has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16")
    for dtype in (torch.float32, torch.bfloat16)[: 1 + bool(has_bf16)]:
        pipeline = BaseChronosPipeline.from_pretrained(source, dtype=dtype)
        jobs |= {
            f"{dtype}, batches of {size}": cast(Any, partial(reference, pipeline, size))
            for size in BATCH_SIZES
        }
    rates = {name: len(series) / seconds for name, seconds in interleave(jobs, 5).items()}
    ours = rates.pop("seqserve")
    scores = backtest.score(model)
    return {
        "speedup": ours / max(rates.values()),
        "series_per_second": ours,
        "reference": rates,
        "mase": scores["mase"],
        "smape": scores["smape"],
    }
