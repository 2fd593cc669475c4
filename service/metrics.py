"""Prometheus metrics. Under `seqserve serve` each worker writes a mapped file, and any worker
answers a scrape with the sum. No label holds text from a request."""

import os
from collections import Counter as Tally
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache

from prometheus_client import REGISTRY, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from seqserve.plan import Answer, Plan

SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
)
MAX_CLASSES = 100  # later ones count as OTHER_CLASSES
OTHER_CLASSES = "(other)"
# These start at 0, since `rate` cannot see the first count of a series that did not exist.
EXPECTED_STATUSES = (200, 422, 429, 500, 504)
SAMPLED_ITEMS = 4  # of one request, for confidence and drift

REQUESTS = Counter("seqserve_requests", "Model requests by status.", ["route", "model", "status"])
TOTAL = Histogram(
    "seqserve_request_seconds", "Total time of an answered request.", ["model"], buckets=SECONDS
)
QUEUE = Histogram(
    "seqserve_queue_seconds", "Time an answered request spent waiting.", ["model"], buckets=SECONDS
)
COMPUTE = Histogram(
    "seqserve_compute_seconds", "Time of one run of a model.", ["model"], buckets=SECONDS
)
BATCH = Histogram(
    "seqserve_batch_size", "Items in one run.", ["model"], buckets=[2**n for n in range(11)]
)
DEPTH = Gauge(
    "seqserve_queue_depth", "Requests queued or running.", ["model"], multiprocess_mode="livesum"
)
SERVING = Gauge(
    "seqserve_model_info",
    "The version that answers by default, and how it runs.",
    ["model", "version", "device", "precision", "kernels"],
    multiprocess_mode="livemax",
)
LOADS = Counter("seqserve_model_loads", "Loads of a version by a worker.", ["model", "result"])
WORKERS = Gauge("seqserve_workers", "Workers that are serving.", multiprocess_mode="livesum")
RESTARTS = Counter("seqserve_worker_restarts", "Workers replaced after a crash.")
PREDICTIONS = Counter("seqserve_predictions", "Items by predicted class.", ["model", "label"])
CONFIDENCE = Histogram(
    "seqserve_confidence",
    "Probability of the predicted class, for a sample of items.",
    ["model"],
    buckets=(0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1),
)
DRIFT = Histogram(
    "seqserve_input_drift",
    "Distance of an item's furthest channel mean from the training mean, in training standard "
    "deviations, for a sample of items.",
    ["model"],
    buckets=(0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 100),
)


@lru_cache(maxsize=4096)
def requests(route: str, model: str, status: int) -> Counter:
    return REQUESTS.labels(route, model, status)


class ModelMetrics:
    """One model's series, looked up once."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.total = TOTAL.labels(model)
        self.queue = QUEUE.labels(model)
        self.compute = COMPUTE.labels(model)
        self.batch = BATCH.labels(model)
        self.depth = DEPTH.labels(model)
        self.loaded = LOADS.labels(model, "ok")
        self.failed = LOADS.labels(model, "failed")
        self._confidence = CONFIDENCE.labels(model)
        self._drift = DRIFT.labels(model)
        self._classes: dict[str, Counter] = {}

    def watch(self, plans: Sequence[Plan], answers: Sequence[Answer]) -> None:
        """Records what a request's inputs and answers say about the model's health."""
        stride = -(-len(plans) // SAMPLED_ITEMS)
        for plan in plans[::stride]:
            if (means := getattr(plan, "drift", None)) is not None:
                furthest = float(max(map(abs, means)))
                if furthest >= 0:  # not NaN; and one wild item must not swamp the sum
                    self._drift.observe(min(furthest, 1000))
        if "label" not in answers[0]:
            return
        for answer in answers[::stride]:
            self._confidence.observe(answer["confidence"])
        if len(answers) == 1:
            self._class(answers[0]["label"]).inc()
        else:
            for label, count in Tally([answer["label"] for answer in answers]).items():
                self._class(label).inc(count)

    def _class(self, label: str) -> Counter:
        if label not in self._classes and len(self._classes) >= MAX_CLASSES:
            label = OTHER_CLASSES
        if label not in self._classes:
            self._classes[label] = PREDICTIONS.labels(self.model, label)
        return self._classes[label]


of_model = cache(ModelMetrics)


class Scrape(Collector):
    def collect(self) -> Iterator[Metric]:
        shared = "PROMETHEUS_MULTIPROC_DIR" in os.environ
        source = MultiProcessCollector(None) if shared else REGISTRY  # type: ignore[no-untyped-call]
        for metric in source.collect():
            if metric.name == "seqserve_model_info":  # a mapped file cannot forget a series
                metric.samples = [sample for sample in metric.samples if sample.value]
            if metric.name.startswith("seqserve_"):
                yield metric


def render() -> bytes:
    return generate_latest(Scrape())
