"""Times functions in turns, so that a change in the machine's speed falls on all of them."""

import statistics
import time
from collections.abc import Callable, Mapping

Job = Callable[[], object]

TURN_SECONDS = 0.02  # a short job repeats for this long, so that it runs from a warm cache


def turn(job: Job) -> float:
    """Seconds a call: the median of one turn."""
    times: list[float] = []
    begin = time.perf_counter()
    while (start := time.perf_counter()) < begin + TURN_SECONDS or not times:
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def interleave(jobs: Mapping[str, Job], seconds: float, least_turns: int = 3) -> dict[str, float]:
    """Each job's median turn, from about `seconds` in all."""
    turns: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(turns) < least_turns or time.perf_counter() < end:
        turns.append([turn(job) for job in jobs.values()])
    return dict(zip(jobs, map(statistics.median, zip(*turns, strict=True)), strict=True))
