"""One version of a model, warmed and ready for requests."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

from seqserve.model import Model, load
from seqserve.plan import Answer
from seqserve.task import Options

from . import metrics
from .scheduler import QueueFullError, Scheduler
from .settings import Settings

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
        self.model = load(
            folder, device=settings.device, precision=settings.precision, threads=settings.threads
        )
        self.model.bundle.verify()
        self.name, self.version = self.model.bundle.name, self.model.bundle.version
        self.route, self.field = self.model.task.route, self.model.task.field
        self.metrics = metrics.of_model(self.name)
        self._scheduler = Scheduler(self.model, settings, *warm_up(self.model))
        self._helper = ThreadPoolExecutor(1, f"prepare-{self.name}")
        self._preparing = 0

    def check_room(self) -> None:
        """Refuses before any work is spent on a request."""
        if self._scheduler.is_full(self._preparing):
            raise QueueFullError

    async def off_loop(self, work: Callable[..., T], *arguments: object) -> T:
        """Runs on this model's own helper thread, so that no other model waits for it."""
        self._preparing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._helper, work, *arguments)
        finally:
            self._preparing -= 1

    async def answer(
        self, items: Sequence[object], options: Options, *, light: bool
    ) -> tuple[list[Answer], Timing]:
        """A `light` request is prepared and finished on the event loop."""
        prepare, finish = self.model.prepare, self.model.finish
        plans = prepare(items, options) if light else await self.off_loop(prepare, items, options)
        job = await self._scheduler.run(plans)
        timing = Timing(job.queued, perf_counter() - job.queued - job.compute, job.compute)
        answers = finish(plans) if light else await self.off_loop(finish, plans)
        self.metrics.watch(plans, answers)
        return answers, timing

    def announce(self, serving: bool) -> None:
        session = self.model.session
        kernels = "native" if session.uses_kernels else "stock"
        labels = (self.name, self.version, session.device, session.precision, kernels)
        metrics.SERVING.labels(*labels).set(serving)

    def example(self) -> dict[str, Any]:
        return {"model": self.name, self.field: [self.model.bundle.manifest.example]}

    def summary(self) -> dict[str, Any]:
        session, manifest = self.model.session, self.model.bundle.manifest
        return {
            "name": self.name,
            "version": self.version,
            "task": manifest.task,
            "route": f"/{self.route}",
            "field": self.field,
            "device": session.device,
            "precision": session.precision,
            "reason": session.reason or manifest.precision_reason,
            "kernels": session.uses_kernels,
            "created": manifest.created,
        }


def warm_up(model: Model) -> tuple[float, int]:
    """Answers the task's probes, then times the cheapest again: its seconds and tokens."""
    probes = model.task.probes()
    plans = model.prepare(probes, Options())
    cheapest = min(range(len(plans)), key=lambda place: plans[place].cost)
    model.run(plans)
    model.finish(plans)
    (plan,) = model.prepare([probes[cheapest]], Options())
    tokens, start = plan.cost, perf_counter()
    model.run([plan])
    return perf_counter() - start, tokens
