"""A bundle's graphs side by side: scores, size and latency."""

import time
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import Any

from seqserve.model import Model
from seqserve.runtime.manifest import Manifest, Precision
from seqserve.runtime.plan import Rows

FEWEST_RUNS, MOST_RUNS, SECONDS = 3, 50, 0.2


def latencies(models: Mapping[Precision, Model], rows: Rows) -> dict[Precision, float]:
    """The median seconds of one run. The graphs take turns, so a busy machine slows them alike."""
    times: dict[Precision, list[float]] = {precision: [] for precision in models}
    deadline = time.perf_counter() + SECONDS
    for run in range(1, MOST_RUNS + 1):
        for precision, model in models.items():
            start = time.perf_counter()
            model.session.run(rows.inputs)
            times[precision].append(time.perf_counter() - start)
        if run >= FEWEST_RUNS and time.perf_counter() > deadline:
            break
    return {precision: median(each) for precision, each in times.items()}


def graph_rows(
    folder: Path, manifest: Manifest, models: Mapping[Precision, Model], rows: Rows
) -> list[dict[str, Any]]:
    seconds = latencies(models, rows)
    return [
        {
            "name": f"{graph.device} {graph.precision}",
            "default": (graph.device, graph.precision) == ("cpu", manifest.precision),
            "scores": {
                key: each for key, each in (graph.scores or {}).items() if type(each) is float
            },
            "bytes": sum((folder / name).stat().st_size for name in graph.files),
            "seconds": seconds[graph.precision] if graph.device == "cpu" else None,
            "error": graph.error,
        }
        for graph in manifest.graphs
    ]
