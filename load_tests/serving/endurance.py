"""seqserve alone: under overload, through faults, and over time."""

import math
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, median
from typing import Any

from . import processes, subjects
from .fixed_rate import Load, Outcomes
from .processes import Running

RELOADS = 20


def counts(outcomes: Outcomes) -> dict[str, int]:
    return {str(outcome): count for outcome, count in outcomes.counts.items()}


def overload(folder: Path) -> dict[str, Any]:
    subjects.export(folder / "wide", subjects.COMPUTE_BOUND)
    subjects.export(folder / "small")
    with processes.seqserve(folder / "wide") as server:
        found = {
            "compute-bound, 1,000 connections": flood(server.port, math.inf),
            "compute-bound, 5 times capacity": flood(server.port, 5),
        }
    with processes.seqserve(folder / "small") as server:
        return found | {"small, 1,000 connections": flood(server.port, math.inf)}


def flood(port: int, times_capacity: float, trials: int = 3, seconds: float = 8) -> dict[str, Any]:
    """Capacity is measured before and after each trial, since a machine's speed wanders."""
    request, total, shares = subjects.body(1), Outcomes(), []

    def capacity() -> float:
        return Load(port, request, 64).run(math.inf, 1.5).answered_in_time / 1.5

    capacities = [capacity()]
    for _ in range(trials):
        Load(port, request, 1000, total).run(times_capacity * capacities[-1], seconds)
        capacities.append(capacity())
        shares.append(round(total.answered_in_time / seconds / mean(capacities[-2:]), 2))
    return {
        "capacity": round(median(capacities)),
        "answered_shares": shares,
        "outcomes": counts(total),
        "p50_p99_ms": {
            status: [round(total.ms(percentile, status), 1) for percentile in (50, 99)]
            for status in (200, 429)
            if status in total.counts
        },
    }


def under_load(server: Running, fault: Callable[[], object]) -> dict[str, int]:
    def strike() -> None:
        time.sleep(0.5)
        fault()
        time.sleep(1)

    with ThreadPoolExecutor() as threads:
        striking = threads.submit(strike)
        outcomes = Load(server.port, subjects.body(1), 64).run(math.inf, 120, striking.done)
        striking.result()
    return counts(outcomes)


def faults(folder: Path) -> dict[str, Any]:
    """The outcomes of 64 busy connections across each fault, and the time to start."""
    subjects.export(folder)
    model = folder / "waves"

    def reload() -> None:
        for version in map(str, range(2, 2 + RELOADS)):
            shutil.copytree(model / "1", model / version)
            while server.ask(subjects.body(1))["version"] != version:
                time.sleep(0.02)

    def corrupt() -> None:
        damaged = shutil.copytree(model / "1", model / ".damaged")
        (damaged / "cpu-int8.onnx").write_bytes(b"damaged")
        damaged.rename(model / "99")

    starts = []
    for _ in range(5):
        with processes.seqserve(folder) as server:
            starts.append(server.start_seconds)
    with processes.seqserve(folder, "--workers", 2, "--reload-seconds", 0.1) as server:
        return {
            "seconds_to_first_answer": round(median(starts), 2),
            f"{RELOADS} reloads": under_load(server, reload),
            "a corrupt bundle": under_load(server, corrupt),
            "a killed worker": under_load(server, server.family()[-1].kill),
            "SIGTERM": under_load(server, server.process.terminate),
        }


def soak(folder: Path, seconds: float = 300, rate: float = 1000) -> dict[str, Any]:
    """The memory of all processes after each tenth of the time. Shared pages count once."""
    subjects.export(folder)
    total, megabytes, invalid = Outcomes(), [], b'{"sequences": [[1, "2"]]}'
    with processes.seqserve(folder) as server:
        for _ in range(10):
            for request, share in ((subjects.body(1), 1), (subjects.body(32), 0.1), (invalid, 0.2)):
                Load(server.port, request, 64, total).run(rate * share, seconds / 30)
            used = sum(process.memory_full_info().pss for process in server.family())
            megabytes.append(round(used / 1e6, 1))
    return {"outcomes": counts(total), "megabytes": megabytes}
