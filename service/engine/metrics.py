"""Prometheus metrics, summed over the workers. No label holds text from a request.

Each process writes its numbers to a mapped file. prometheus-client's multiprocess mode works this
way too, but takes a lock and a system call for each update, which came to a fifth of a small
request's time. Here an update is one addition, so only one thread may update each series.
"""

import json
import math
import mmap
import os
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain, product
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from prometheus_client import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from seqserve.core.arrays import Floats
from seqserve.io.answers import Observations

CELL_BYTES = 8
BLOCK_BYTES = 64 * 1024  # a multiple of every page size

Key = tuple[str, ...]  # a metric's name, then the values of its labels
Cells: TypeAlias = "memoryview[float]"


class Counts:
    """One process's metrics, in files that other workers read, or without a folder in memory.

    PID.cells holds doubles, and each line of PID.keys places one series there.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._unshared: list[tuple[Key, Floats]] = []
        self._free: Cells = memoryview(b"").cast("d")
        self._place = 0  # of the first free cell, in the file
        self._lock = threading.Lock()

    def add_series(self, key: Key, size: int) -> Cells:
        """Gives this process's numbers for a new series, which start at zero."""
        if not self._folder:
            self._unshared.append((key, numbers := np.zeros(size)))
            return numbers.data.cast("B").cast("d")
        with self._lock, (self._folder / f"{os.getpid()}.keys").open("a") as keys:
            if len(self._free) < size:
                self._map_block(self._folder / f"{os.getpid()}.cells")
            keys.write(json.dumps([key, self._place, size]) + "\n")
            cells, self._free = self._free[:size], self._free[size:]
            self._place += size
            return cells

    def _map_block(self, path: Path) -> None:
        with path.open("a+b", buffering=0) as file:
            start = file.tell()
            file.write(bytes(BLOCK_BYTES))
            self._place = start // CELL_BYTES
            self._free = memoryview(mmap.mmap(file.fileno(), BLOCK_BYTES, offset=start)).cast("d")

    def totals(self, alike: Container[str] = ()) -> dict[Key, Floats]:
        """Sums over every process, past or present.

        The metrics in `alike` count the same things in each process, and get their largest value.
        """
        files = self._folder.glob("*.keys") if self._folder else ()
        parts: dict[Key, list[Floats]] = defaultdict(list)
        for key, cells in chain(self._unshared, *map(read_series, files)):
            parts[key].append(cells)
        return {
            key: (np.max if key[0] in alike else np.sum)(each, axis=0)
            for key, each in parts.items()
        }

    def clear(self, pid: int, names: Container[str]) -> None:
        """Zeroes these metrics of a process that has ended."""
        if self._folder and (path := self._folder / f"{pid}.keys").exists():
            for key, cells in read_series(path):
                if key[0] in names:
                    cells[:] = 0


def read_series(keys: Path) -> Iterator[tuple[Key, Floats]]:
    *lines, _unfinished = keys.read_text().split("\n")
    if lines:
        cells = np.asarray(np.memmap(keys.with_suffix(".cells"), np.float64))
        for key, place, size in map(json.loads, lines):
            yield tuple(key), cells[place : place + size]


# The metrics


SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
)
MAX_CLASSES = 100  # later ones count as OTHER_CLASSES
OTHER_CLASSES = "(other)"
# These start at 0, since `rate` cannot see the first count of a series that did not exist.
EXPECTED_STATUSES = (200, 422, 429, 500, 504)
LARGEST_DRIFT = 1000  # one wild item must not swamp the sum

_counts = Counts()
_families: dict[str, "Family"] = {}
_classes: dict[str, set[str]] = defaultdict(set)  # by model: the labels that have a series
_serving: dict[str, list[Cells]] = {}  # by model: its cells of SERVING and CANARY that are 1


@dataclass
class Family:
    """One metric, with a series for each set of labels.

    A series of a counter or a gauge has one cell. A histogram's has one a bucket, then its sum.
    """

    kind: Literal["counter", "gauge", "histogram"]
    name: str
    help: str
    labels: tuple[str, ...] = ("model",)
    buckets: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        self.name = f"seqserve_{self.name}"
        self.cells = cache(self._add_series)  # takes the values of the labels
        _families[self.name] = self

    def _add_series(self, *labels: str | float) -> Cells:
        size = len(self.buckets) + 2 if self.buckets else 1
        return _counts.add_series((self.name, *map(str, labels)), size)

    def observe(self, value: float, *labels: str) -> None:
        cells = self.cells(*labels)
        cells[bisect_left(self.buckets, value)] += 1
        cells[-1] += value


BY_VERSION = ("model", "version")
REQUESTS = Family(
    "counter", "requests", "Model requests by status.", ("route", *BY_VERSION, "status")
)
TOTAL = Family("histogram", "request_seconds", "Time of an answered request.", BY_VERSION, SECONDS)
QUEUE = Family("histogram", "queue_seconds", "Time an answered request waited.", buckets=SECONDS)
COMPUTE = Family("histogram", "compute_seconds", "Time of one run of a model.", buckets=SECONDS)
BATCH = Family(
    "histogram", "batch_size", "Items in one run.", buckets=tuple(2**n for n in range(11))
)
DEPTH = Family("gauge", "queue_depth", "Requests queued or running.")
SERVING = Family(
    "gauge",
    "model_info",
    "The version that answers by default, and how it runs.",
    ("model", "version", "device", "precision", "kernels"),
)
CANARY = Family("gauge", "canary_info", "The version that answers a share.", (*BY_VERSION, "share"))
HELD = Family("gauge", "held_versions", "Newer versions that wait for `seqserve promote`.")
IN_MEMORY = Family("gauge", "model_loaded", "Workers that hold the model in memory.")
LOADS = Family("counter", "model_loads", "Loads of a version by a worker.", ("model", "result"))
WORKERS = Family("gauge", "workers", "Workers that are serving.", ())
RESTARTS = Family("counter", "worker_restarts", "Workers replaced after a crash.", ())
PREDICTIONS = Family("counter", "predictions", "Items by predicted class.", ("model", "label"))
NOVEL = Family("counter", "novel_items", "Items that are unlike the training data.")
JUDGED = Family("counter", "novelty_checks", "Items that were given a novelty score.")
CONFIDENCE = Family(
    "histogram",
    "confidence",
    "Probability of the predicted class, for a sample of items.",
    BY_VERSION,
    buckets=(0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1),
)
DRIFT = Family(
    "histogram",
    "input_drift",
    "Distance of an item's furthest channel mean from the training mean, in training standard "
    "deviations, for a sample of items.",
    buckets=(0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 100),
)
RECORDED = Family("counter", "recorded_answers", "Answers that were stored in the record.", ())
RECORD_WAITING = Family("gauge", "record_waiting", "Answers that wait for the database.", ())
RECORD_FAILURES = Family("counter", "record_failures", "Failed attempts to use the database.", ())
RECORD_DROPPED = Family(
    "counter", "record_dropped", "Answers that could not be recorded.", ("cause",)
)
# These come from the record at each scrape, and so are the same on every replica.
BY_SCORE = (*BY_VERSION, "score")
LIVE = Family("gauge", "live_score", "A score of the recorded answers that have actuals.", BY_SCORE)
BASELINE = Family(
    "gauge", "baseline_score", "A baseline's score on the same actuals.", (*BY_SCORE, "baseline")
)
VALIDATION = Family("gauge", "validation_score", "The score on validation data.", BY_SCORE)
PAIRS = Family("gauge", "live_pairs", "Answers or forecast steps behind a live score.", BY_VERSION)
STEP_ERROR = Family(
    "gauge", "live_step_mae", "The live MAE at one step of the horizon.", (*BY_VERSION, "step")
)
MAX_STEPS = 100  # of a horizon, that have a series


def share(folder: Path) -> None:
    """Sums this process's metrics with the others in `folder`. Call it before counting."""
    global _counts
    _counts = Counts(folder)


def forget_worker(pid: int) -> None:
    """Drops a dead worker's gauges. Its counters stay in the sums."""
    _counts.clear(pid, [name for name, family in _families.items() if family.kind == "gauge"])


def count_load(model: str, *, succeeded: bool) -> None:
    LOADS.cells(model, "ok")[0] += succeeded
    LOADS.cells(model, "failed")[0] += not succeeded


def show_serving(model: str, summary: dict[str, Any] | None) -> None:
    """Sets a model's gauges from its entry at `/models`, and starts its other series at 0."""
    for cells in _serving.pop(model, ()):
        cells[0] = 0
    IN_MEMORY.cells(model)[0] = bool(summary and summary["loaded"])
    HELD.cells(model)[0] = len(summary["held"]) if summary else 0
    if summary is None:
        return
    how = (summary["device"], summary["precision"], "native" if summary["kernels"] else "stock")
    versions = [summary["version"]]
    _serving[model] = [SERVING.cells(model, summary["version"], *how)]
    if canary := summary["canary"]:
        versions.append(canary["version"])
        _serving[model].append(CANARY.cells(model, canary["version"], canary["share"]))
    for cells in _serving[model]:
        cells[0] = 1

    for family in (QUEUE, COMPUTE, BATCH, DEPTH, DRIFT, NOVEL, JUDGED):
        family.cells(model)
    for result in ("ok", "failed"):
        LOADS.cells(model, result)
    for family, version in product((TOTAL, CONFIDENCE), versions):
        family.cells(model, version)
    for route, version, status in product(summary["routes"], versions, EXPECTED_STATUSES):
        REQUESTS.cells(route.removeprefix("/"), model, version, status)


def count_answers(model: str, version: str, seen: Observations) -> None:
    NOVEL.cells(model)[0] += seen.novel
    JUDGED.cells(model)[0] += seen.judged
    for drift in seen.drift:
        if drift >= 0:  # not NaN
            DRIFT.observe(min(drift, LARGEST_DRIFT), model)
    for confidence in seen.confidence:
        CONFIDENCE.observe(confidence, model, version)
    known = _classes[model]
    for label, count in seen.classes.items():
        if len(known) < MAX_CLASSES:
            known.add(label)
        PREDICTIONS.cells(model, label if label in known else OTHER_CLASSES)[0] += count


def list_live_samples(live: Mapping[str, Any]) -> Iterator[tuple[Family, tuple[str, ...], float]]:
    """Yields a version's gauges, with their labels after the model and the version."""
    yield PAIRS, (), live["pairs"]
    columns: list[tuple[Family, Any, tuple[str, ...]]] = [(LIVE, live, ())]
    columns += [(VALIDATION, live["validation"], ())]
    columns += [(BASELINE, scores, (name,)) for name, scores in live["baselines"].items()]
    for family, scores, more in columns:
        for name, value in scores.items():
            if isinstance(value, float):
                yield family, (name, *more), value
    for each in live.get("by_step", [])[:MAX_STEPS]:
        yield STEP_ERROR, (str(each["step"]),), each["mae"]


@dataclass(eq=False)
class Scrape(Collector):
    """Every worker's metrics, and the record's live scores."""

    live: Mapping[str, Mapping[str, Any]]  # by model, and then by version

    def collect(self) -> Iterator[Metric]:
        metrics = {name: Metric(name, each.help, each.kind) for name, each in _families.items()}
        for (name, *values), cells in sorted(_counts.totals(alike={HELD.name}).items()):
            family, add = _families[name], metrics[name].add_sample
            labels = dict(zip(family.labels, values, strict=True))
            if family.kind == "histogram":
                below = cells[:-1].cumsum()
                bounds = map(floatToGoString, (*family.buckets, math.inf))
                for bound, count in zip(bounds, below, strict=True):
                    add(f"{name}_bucket", labels | {"le": bound}, count)
                add(f"{name}_count", labels, below[-1])
                add(f"{name}_sum", labels, cells[-1])
            elif family not in (SERVING, CANARY):
                add(f"{name}_total" if family.kind == "counter" else name, labels, cells[0])
            elif cells[0]:  # a version that no worker serves any more is left out
                add(name, labels, 1)
        for model, versions in self.live.items():
            for version, live in versions.items():
                for family, more, value in list_live_samples(live):
                    labels = dict(zip(family.labels, (model, version, *more), strict=True))
                    metrics[family.name].add_sample(family.name, labels, value)
        yield from metrics.values()
