"""`python -m load_tests.anomalies.speed MODELS/NAME`: from lists to the reply, on one thread.

A peer runs from its own environment, whose Python is a flag.
"""

import argparse
import json
import os
import subprocess
from functools import partial
from typing import Any

import seqserve
from load_tests.timing import interleave

from . import seasonal_noise

THREE_DAYS = 4320  # of minutes
# Reads a series, and prints the least seconds of three runs of `job`, after one to warm it.
PEER = """
import json, sys, timeit
values = json.load(sys.stdin)
{}
job()
print(min(timeit.repeat(job, number=1, repeat=3)))
"""
SEQSERVE = """import seqserve
model = seqserve.load(sys.argv[1], threads=1)
job = lambda: model.anomalies([values])"""
STUMPY = """import numpy, stumpy
job = lambda: stumpy.stump(numpy.array(values), 64)"""


def time_peer(python: str, setup: str, values: list[float], model: str) -> float:
    threads = dict.fromkeys(("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"), "1")
    command, given = [python, "-I", "-c", PEER.format(setup), model], json.dumps(values)
    return float(subprocess.check_output(command, input=given, text=True, env=os.environ | threads))


def time_history(model: seqserve.Model, given: argparse.Namespace) -> None:
    (values,) = seasonal_noise(1, given.history, 24).tolist()
    seconds = interleave({"seqserve": partial(model.anomalies, [values])}, 2)
    peers = {"STUMPY": (given.stumpy, STUMPY), "the other seqserve": (given.other, SEQSERVE)}
    for name, (python, setup) in peers.items():
        if python:
            seconds[name] = time_peer(python, setup, values, given.model)
    for name, each in seconds.items():
        ratio = each / seconds["seqserve"]
        print(f"{name}: {given.history / each:,.0f} steps a second, {ratio:.1f} times our time")


def time_state(model: seqserve.Model, count: int) -> None:
    """Each way includes making and reading the JSON of its request and its reply."""

    def send(items: list[Any], **options: Any) -> None:
        body = json.dumps(items)
        reply = json.dumps(model.anomalies(json.loads(body), **options))
        json.loads(reply)

    series = seasonal_noise(count, THREE_DAYS + 1, 1440).round(3)
    earlier = model.anomalies(series[:, :-1], last=1, state=True)["anomalies"]
    items = [
        {"values": [value], "state": each["state"]}
        for value, each in zip(series[:, -1].tolist(), earlier, strict=True)
    ]
    jobs = {"state": partial(send, items), "again": partial(send, series[:, 1:].tolist(), last=1)}
    state, again = interleave(jobs, 0, least_turns=2).values()
    print(
        f"One new step of {count:,} series: {state:.3f} s with states of "
        f"{len(earlier[0]['state']):,} bytes, and {again:.2f} s with three days of minutes "
        f"({again / state:.0f} times)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--history", type=int, default=10_000)
    parser.add_argument("--series", type=int, default=1000)
    parser.add_argument("--stumpy", metavar="PYTHON", help="One that has STUMPY.")
    parser.add_argument("--other", metavar="PYTHON", help="One that has another seqserve.")
    given = parser.parse_args()
    model = seqserve.load(given.model, threads=1)
    time_history(model, given)
    time_state(model, given.series)


if __name__ == "__main__":
    main()
