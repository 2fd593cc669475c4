"""Prometheus metrics, summed over the workers. No label holds text from a request."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from seqserve.runtime.plan import Answer, Plan

from .counts import Cells, Counts

SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
)
MAX_CLASSES = 100  # later ones count as OTHER_CLASSES
OTHER_CLASSES = "(other)"
# These start at 0, since `rate` cannot see the first count of a series that did not exist.
EXPECTED_STATUSES = (200, 422, 429, 500, 504)
SAMPLED_ITEMS = 4  # of one request, for confidence and drift
LARGEST_DRIFT = 1000  # one wild item must not swamp the sum

_counts = Counts()
_families: dict[str, "Family"] = {}


@dataclass
class Family:
    """A counter or a gauge has one cell. A histogram has one for each bucket, then its sum."""

    kind: Literal["counter", "gauge", "histogram"]
    name: str
    help: str
    labels: tuple[str, ...] = ("model",)
    buckets: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        self.name = f"seqserve_{self.name}"
        _families[self.name] = self

    def cells(self, *labels: str) -> Cells:
        return _counts.cells((self.name, *labels), len(self.buckets) + 2 if self.buckets else 1)


class Histogram:
    __slots__ = ("_buckets", "_cells")

    def __init__(self, family: Family, model: str) -> None:
        self._buckets, self._cells = family.buckets, family.cells(model)

    def observe(self, value: float) -> None:
        cells = self._cells
        cells[bisect_left(self._buckets, value)] += 1
        cells[-1] += value


REQUESTS = Family("counter", "requests", "Model requests by status.", ("route", "model", "status"))
TOTAL = Family("histogram", "request_seconds", "Time of an answered request.", buckets=SECONDS)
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
LOADS = Family("counter", "model_loads", "Loads of a version by a worker.", ("model", "result"))
WORKERS = Family("gauge", "workers", "Workers that are serving.", ())
RESTARTS = Family("counter", "worker_restarts", "Workers replaced after a crash.", ())
PREDICTIONS = Family("counter", "predictions", "Items by predicted class.", ("model", "label"))
CONFIDENCE = Family(
    "histogram",
    "confidence",
    "Probability of the predicted class, for a sample of items.",
    buckets=(0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1),
)
DRIFT = Family(
    "histogram",
    "input_drift",
    "Distance of an item's furthest channel mean from the training mean, in training standard "
    "deviations, for a sample of items.",
    buckets=(0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 100),
)


def share(folder: Path) -> None:
    """Sums this process's metrics with the others in `folder`. Call it before counting."""
    global _counts
    _counts = Counts(folder)


def forget_worker(pid: int) -> None:
    """Its counters stay in the sums, and its gauges go."""
    _counts.clear(pid, [name for name, family in _families.items() if family.kind == "gauge"])


@cache
def requests(route: str, model: str, status: int) -> Cells:
    return REQUESTS.cells(route, model, str(status))


class ModelMetrics:
    """One model's series, looked up once."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.total = Histogram(TOTAL, model)
        self.queue = Histogram(QUEUE, model)
        self.compute = Histogram(COMPUTE, model)
        self.batch = Histogram(BATCH, model)
        self.depth = DEPTH.cells(model)
        self.loaded = LOADS.cells(model, "ok")
        self.failed = LOADS.cells(model, "failed")
        self._confidence = Histogram(CONFIDENCE, model)
        self._drift = Histogram(DRIFT, model)
        self._classes: dict[str, Cells] = {}

    def watch(self, plans: Sequence[Plan], answers: Sequence[Answer]) -> None:
        """Records what a request's inputs and answers say about the model's health."""
        stride = -(-len(plans) // SAMPLED_ITEMS)
        for plan in plans[::stride]:
            if (means := getattr(plan, "drift", None)) is not None:
                furthest = max(map(abs, means))
                if furthest >= 0:  # not NaN
                    self._drift.observe(min(furthest, LARGEST_DRIFT))
        if "label" in answers[0]:
            for answer in answers[::stride]:
                self._confidence.observe(answer["confidence"])
            for answer in answers:
                (self._classes.get(answer["label"]) or self._new_class(answer["label"]))[0] += 1

    def _new_class(self, label: str) -> Cells:
        label = label if len(self._classes) < MAX_CLASSES else OTHER_CLASSES
        self._classes[label] = PREDICTIONS.cells(self.model, label)
        return self._classes[label]


of_model = cache(ModelMetrics)


class Scrape(Collector):
    def collect(self) -> Iterator[Metric]:
        metrics = {name: Metric(name, each.help, each.kind) for name, each in _families.items()}
        for (name, *values), cells in sorted(_counts.totals().items()):
            family, add = _families[name], metrics[name].add_sample
            labels = dict(zip(family.labels, values, strict=True))
            if family.kind == "histogram":
                below = cells[:-1].cumsum()
                bounds = map(floatToGoString, (*family.buckets, math.inf))
                for bound, count in zip(bounds, below, strict=True):
                    add(f"{name}_bucket", labels | {"le": bound}, count)
                add(f"{name}_count", labels, below[-1])
                add(f"{name}_sum", labels, cells[-1])
            elif family is not SERVING:
                add(f"{name}_total" if family.kind == "counter" else name, labels, cells[0])
            elif cells[0]:  # a version that no worker serves any more is left out
                add(name, labels, 1)
        yield from metrics.values()


def render() -> bytes:
    return generate_latest(Scrape())
