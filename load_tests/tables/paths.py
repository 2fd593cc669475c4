"""The other ways to the same forecasts, and how their time and memory grow."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import pandas as pd
from pyarrow import csv

import seqserve
from seqserve.cli.main import build_app
from seqserve.core.arrays import Tensors

from ..timing import interleave
from ..workers import ONE_THREAD
from .series import HORIZON


def in_process(*arguments: object) -> None:
    words = [str(each) for each in arguments]
    build_app(words[0])(words, standalone_mode=False)


def as_process(*arguments: object) -> float:
    """Runs a command from its start-up on, and gives its peak memory in MB."""
    # A child's `ru_maxrss` would count this process's memory too, from before its exec.
    report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    script = f"{report}; from seqserve.cli.main import main; main()"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    printed = subprocess.check_output(command, text=True, env=os.environ | ONE_THREAD)
    return int(printed.partition("VmHWM:")[2].split()[0]) / 1024


def post(port: int, body: bytes) -> bytes:
    connection = HTTPConnection("127.0.0.1", port)
    headers = {"Content-Type": "text/csv", "Accept": "text/csv"}
    connection.request("POST", "/forecast?model=seqserve", body, headers)
    reply = connection.getresponse()
    content = reply.read()
    connection.close()
    if reply.status != 200:
        raise SystemExit(f"The service answered {reply.status}: {content[:500]!r}")
    return content


def files(folder: Path, history: pd.DataFrame, port: int, work: Path) -> dict[str, float]:
    """Seconds for the same series as a data frame, a CSV file and a CSV body."""
    history.to_csv(file := work / "history.csv", index=False)
    history.head(50).to_csv(small := work / "small.csv", index=False)
    output = ("--output", work / "forecasts.csv")
    jobs = {
        "data frame": partial(seqserve.load(folder, threads=1).predict, history),
        "pyarrow's read": partial(csv.read_csv, file, csv.ReadOptions(use_threads=False)),
        "CSV body": partial(post, port, file.read_bytes()),
        "predict": partial(in_process, "predict", folder, file, *output),
        "predict, as a process": partial(as_process, "predict", folder, file, *output),
        "the same, of one series": partial(as_process, "predict", folder, small, *output),
    }
    return interleave(jobs, 0, least_turns=5)


def growth(folder: Path, small: pd.DataFrame, large: pd.DataFrame, work: Path) -> dict[str, float]:
    model, tables = seqserve.load(folder, threads=1), {"small": small, "large": large}
    jobs = {name: partial(model.predict, each) for name, each in tables.items()}
    times = interleave(jobs, 0, least_turns=9)
    found = {"times as long": times["large"] / times["small"]}
    for name, table in tables.items():
        table.to_csv(file := work / f"{name}.csv", index=False)
        found[f"MB, {name}"] = as_process("predict", folder, file, "--output", work / "out.csv")
    return found


def evaluation(folder: Path, table: pd.DataFrame, work: Path) -> dict[str, float]:
    """`evaluate` as a process, on 3,000 series of 100 steps."""
    long_enough = table[table.groupby("unique_id")["y"].transform("size") >= 100]
    cut = long_enough.groupby("unique_id").tail(100).head(3000 * 100)
    cut.to_csv(file := work / "evaluate.csv", index=False)
    job = partial(as_process, "evaluate", folder, file, "--horizon", HORIZON, "--json")
    return interleave({f"{cut['unique_id'].nunique():,} series": job}, 0)


def share_in_graph(folder: Path, call: Callable[[seqserve.Model], object]) -> float:
    """The part of a whole call that is spent inside ONNX Runtime."""
    model, inside = seqserve.load(folder, device="cpu", threads=1), list[float]()
    run_graph = model.run_graph

    def timed(inputs: Tensors) -> Tensors:
        start = time.perf_counter()
        outputs = run_graph(inputs)
        inside.append(time.perf_counter() - start)
        return outputs

    call(model)
    model.run_graph, start = timed, time.perf_counter()
    while time.perf_counter() < start + 2:
        call(model)
    return sum(inside) / (time.perf_counter() - start)
