"""One version of a model, warmed and ready for requests."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar, cast

from seqserve.model import Model, load
from seqserve.routes.forecast.base import DEFAULT_QUANTILES, Forecast, ForecastTask
from seqserve.routes.task import Options
from seqserve.runtime.bundle import open_bundle
from seqserve.runtime.plan import Answer, Plan

from ..http.problems import HttpError
from ..process.settings import MAX_EXPLAINED_ITEMS, MAX_IMAGES, MAX_REPLY_NUMBERS, Settings
from ..telemetry import metrics
from .scheduler import QueueFullError, Scheduler

FEW_ITEMS = 64
FEW_NUMBERS = 16_384
SLICE_ITEMS = 256
HELPER_THREADS = 2  # one is free while the other reads a large table
MAX_HELD_ITEMS = 100_000  # past this, only requests with few items are taken

T = TypeVar("T")


@dataclass(slots=True)
class Timing:
    """Of one request's time with the scheduler, in seconds."""

    queued: float  # on `perf_counter`'s clock
    waiting: float
    compute: float


class Served:
    def __init__(self, folder: Path, settings: Settings) -> None:
        """Verifies, loads and warms `MODELS/NAME/VERSION`. This blocks."""
        open_bundle(folder).verify()
        self.model = load(
            folder, device=settings.device, precision=settings.precision, threads=settings.threads
        )
        self.name, self.version = self.model.bundle.name, self.model.bundle.version
        self.route, self.field = self.model.task.route, self.model.task.field
        self.labels: Sequence[str] = self.model.bundle.manifest.contract.get("labels", ())
        self.metrics = metrics.of_model(self.name)
        self._max_items = settings.max_items
        self._scheduler = Scheduler(self.model, settings, *warm_up(self.model))
        self._helpers = ThreadPoolExecutor(HELPER_THREADS, f"prepare-{self.name}")
        self._preparing = 0  # requests that are with the helpers
        self._held_items = 0

    def check_room(self, items: int = 1) -> None:
        """Refuses before work is spent on a request."""
        too_many = items > FEW_ITEMS and self._held_items > MAX_HELD_ITEMS
        if too_many or self._scheduler.is_full(items, self._preparing):
            raise QueueFullError

    async def off_loop(self, work: Callable[..., T], *arguments: object) -> T:
        """Runs on this model's own threads, so that no other model waits for it."""
        self._preparing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._helpers, work, *arguments)
        finally:
            self._preparing -= 1

    async def answer(
        self, items: Sequence[Any], options: Options, *, plain: bool
    ) -> tuple[list[Answer], Timing]:
        """`plain` items are short lists of numbers. A few of those are prepared on the event loop,
        which costs less than a thread. Texts, images, dates and bulk never are."""
        count, model = len(items), self.model
        few = count <= FEW_ITEMS
        self._check_count(count, options)
        self.check_room(count)
        self._held_items += count
        try:
            if plain and few and self.field == "sequences":
                plans = model.prepare(items, options)
            else:
                plans = await self._in_slices(model.prepare, items, options)
            numbers = self._reply_numbers(plans, options)
            job = await self._scheduler.run(plans)
            timing = Timing(job.queued, perf_counter() - job.queued - job.compute, job.compute)
            if few and numbers <= FEW_NUMBERS:
                answers = model.finish(plans)
            else:
                answers = await self._in_slices(model.finish, plans)
        finally:
            self._held_items -= count
        self.metrics.watch(plans, answers)
        return answers, timing

    async def _in_slices(
        self, work: Callable[..., list[T]], items: Sequence[Any], *arguments: object
    ) -> list[T]:
        """Between slices other requests get their turn, and a cancelled one stops."""
        done: list[T] = []
        for first in range(0, len(items), SLICE_ITEMS):
            done += await self.off_loop(work, items[first : first + SLICE_ITEMS], *arguments, first)
        return done

    def _check_count(self, count: int, options: Options) -> None:
        limit, why = self._max_items, ""
        if options.explain and limit > MAX_EXPLAINED_ITEMS:
            limit, why = MAX_EXPLAINED_ITEMS, " with `explain`"
        if self.field == "images":
            limit = min(limit, MAX_IMAGES)
        if not 0 < count <= limit:
            got = f"over {limit:,}" if count else "no"
            detail = f"{self.field}: got {got} items. A request{why} takes 1 to {limit:,}."
            raise HttpError(413 if count else 422, detail)

    def _reply_numbers(self, plans: Sequence[Plan], options: Options) -> int:
        """How many the reply will hold. Refuses too many."""
        task = self.model.task
        if isinstance(task, ForecastTask):
            channels = sum(cast(Forecast, plan).history.targets.shape[1] for plan in plans)
            levels = DEFAULT_QUANTILES if options.quantiles is None else options.quantiles
            numbers = channels * (options.horizon or task.outline.horizon) * (1 + len(levels))
        else:
            numbers = len(plans) * len(self.labels)
        if numbers > MAX_REPLY_NUMBERS:
            limit = f"The limit is {MAX_REPLY_NUMBERS:,}. Split the request."
            raise HttpError(413, f"The reply would hold {numbers:,} numbers. {limit}")
        return numbers

    def announce(self, serving: bool) -> None:
        session = self.model.session
        kernels = "native" if session.uses_kernels else "stock"
        labels = (self.name, self.version, session.device, session.precision, kernels)
        metrics.SERVING.cells(*labels)[0] = serving
        for status in metrics.EXPECTED_STATUSES:
            metrics.requests(self.route, self.name, status)

    def example(self) -> dict[str, Any]:
        return {"model": self.name, self.field: [self.model.bundle.manifest.example]}

    def summary(self) -> dict[str, Any]:
        session, manifest = self.model.session, self.model.bundle.manifest
        reason = f"It runs on {session.device}: {session.reason}."
        if (session.device, session.precision) == ("cpu", manifest.precision):
            reason += f" Export chose {session.precision}: {manifest.precision_reason}."
        if session.device == "cpu" and not session.uses_kernels:
            reason += " The native kernels did not load, so it uses the slower portable graph."
        return {
            "name": self.name,
            "version": self.version,
            "task": manifest.task,
            "route": f"/{self.route}",
            "field": self.field,
            "device": session.device,
            "precision": session.precision,
            "reason": reason,
            "kernels": session.uses_kernels,
            "created": manifest.created,
        }


def warm_up(model: Model) -> tuple[float, int]:
    """Answers the task's probes, then times the first again: its seconds and tokens."""
    probes = model.task.probes()
    plans = model.prepare(probes, Options())
    model.run(plans)
    model.finish(plans)
    (plan,) = model.prepare(probes[:1], Options())
    tokens, start = plan.cost, perf_counter()
    model.run([plan])
    return perf_counter() - start, tokens
