"""One model's queue. It knows nothing of HTTP, and only the event loop touches it.

There is no timer: when the model is free it takes what is waiting, up to a budget of tokens.
Requests wait in lanes by their size, and the lanes take turns, so none waits for a far larger one.
"""

import asyncio
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from seqserve.model import Model
from seqserve.runtime.plan import Plan

from ..process.settings import Settings
from ..telemetry import metrics

RUN_SECONDS = 0.010  # the budget aims at this, so that a turn comes round soon
MIN_BUDGET = 256  # tokens; below this a wide model spends its time reading weights
INLINE_SECONDS = 0.002  # a run this short costs less on the event loop than handed to a thread
BURST = 32  # requests that may wait even on a model too slow for `queue_seconds`
LANE_RUNS = (1, 8, 64)  # the most runs that a request in each lane needs; a last lane has the rest
MEMORY = 0.9  # how much of a running average carries over to the next


class QueueFullError(Exception):
    pass


class Job:
    """One request's plans, its reply channel and its timings."""

    __slots__ = ("compute", "done", "error", "lane", "pending", "queued", "tokens")

    def __init__(self, plans: Sequence[Plan]) -> None:
        self.pending = deque(plans)
        self.tokens = sum([plan.cost for plan in plans])  # still to run
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.error: Exception | None = None
        self.lane: Lane | None = None
        self.queued = perf_counter()
        self.compute = 0.0  # seconds of the runs that it was part of


Batch = list[tuple[Job, list[Plan]]]


class Lane:
    """Jobs, first come first served."""

    def __init__(self) -> None:
        self.jobs: dict[Job, None] = {}
        self.tokens = 0

    def add(self, job: Job) -> None:
        job.lane = self
        self.jobs[job] = None
        self.tokens += job.tokens

    def remove(self, job: Job) -> None:
        job.lane = None
        del self.jobs[job]
        self.tokens -= job.tokens

    def take(self, budget: int) -> tuple[Batch, int]:
        """Plans of the first job's key within a budget of padded tokens, and their real tokens."""
        batch: Batch = []
        count = width = tokens = 0
        key = None
        for job in self.jobs:
            plans: list[Plan] = []
            before, full = tokens, False
            while job.pending and (rows := job.pending[0].rows):
                if count and rows.key != key:
                    break
                if full := count > 0 and (count + rows.count) * max(width, rows.width) > budget:
                    break
                key, count, width = rows.key, count + rows.count, max(width, rows.width)
                tokens += rows.count * rows.width
                plans.append(job.pending.popleft())
            if plans:
                batch.append((job, plans))
                job.tokens -= tokens - before
            if full:
                break
        self.tokens -= tokens
        return batch, tokens


class Scheduler:
    def __init__(self, model: Model, settings: Settings, seconds: float, tokens: int) -> None:
        """`seconds` for `tokens` is the speed that warm-up measured."""
        self._model = model
        self._settings = settings
        self._metrics = metrics.of_model(model.bundle.name)
        self._thread = ThreadPoolExecutor(1, f"run-{model.bundle.name}")
        self._inline_seconds = INLINE_SECONDS if model.session.device == "cpu" else 0
        self._lanes = [Lane() for _ in range(len(LANE_RUNS) + 1)]
        self._turns = deque(self._lanes)  # the next to run is first
        self._depth = 0  # jobs in all lanes
        self._busy = False
        self._seconds, self._tokens = seconds, float(tokens)  # of recent runs
        self._item_tokens = float(tokens)  # of a recent item
        self._learn(0, 0)

    def is_full(self, items: int, preparing: int) -> bool:
        """Whether this many items of the recent size would be refused once they were prepared."""
        if self._depth + preparing == 0:
            return False
        return self._refuses(self._lane(items * min(self._item_tokens, self._budget)), preparing)

    async def run(self, plans: Sequence[Plan]) -> Job:
        """Runs the plans to their end. Cancelling the caller drops what has not run."""
        job = Job(plans)
        lane = self._lane(job.tokens)
        self._item_tokens = MEMORY * self._item_tokens + (1 - MEMORY) * job.tokens / len(plans)
        if self._refuses(lane, 0):
            raise QueueFullError
        if job.tokens > self._budget:  # runs of similar widths waste less on padding
            job.pending = deque(sorted(plans, key=lambda plan: plan.rows.width if plan.rows else 0))
        lane.add(job)
        self._depth += 1
        self._metrics.depth[0] += 1
        if not self._busy:
            self._busy = True
            # Requests that arrived together join first.
            asyncio.get_running_loop().call_soon(self._start_run)
        try:
            await job.done
        finally:
            if job.lane:
                self._remove(job, job.lane)
        if job.error:
            raise job.error
        return job

    def _lane(self, tokens: float) -> Lane:
        return self._lanes[bisect_left(LANE_RUNS, tokens / self._budget)]

    def _refuses(self, lane: Lane, preparing: int) -> bool:
        wait = lane.tokens * self._token_seconds
        return (
            self._depth + preparing >= self._settings.max_queue
            or (len(lane.jobs) + preparing >= BURST and wait > self._settings.queue_seconds)
            or wait > self._settings.timeout / 2
        )

    def _remove(self, job: Job, lane: Lane) -> None:
        lane.remove(job)
        self._depth -= 1
        self._metrics.depth[0] -= 1

    def _start_run(self) -> None:
        if not self._depth:  # their clients left
            self._busy = False
            return
        while not self._turns[0].jobs:
            self._turns.rotate(-1)
        batch, tokens = self._turns[0].take(self._budget)
        self._turns.rotate(-1)
        if tokens * self._token_seconds <= self._inline_seconds:
            self._end_run(batch, tokens, self._compute(batch))
        else:
            run = asyncio.get_running_loop().run_in_executor(self._thread, self._compute, batch)
            run.add_done_callback(lambda _: self._end_run(batch, tokens, run.result()))

    def _compute(self, batch: Batch) -> float:
        start = perf_counter()
        try:
            self._model.step([plan for _, plans in batch for plan in plans if plan.rows])
        except Exception as error:
            if len(batch) == 1:
                batch[0][0].error = error
            else:  # only the request at fault may fail
                for job, plans in batch:
                    if any(plan.rows for plan in plans):
                        self._compute([(job, plans)])
        return perf_counter() - start

    def _end_run(self, batch: Batch, tokens: int, seconds: float) -> None:
        items = 0
        for job, plans in batch:
            items += len(plans)
            job.compute += seconds
            job.pending.extendleft([plan for plan in reversed(plans) if plan.rows])
            if job.lane and (job.error or not job.pending):
                self._remove(job, job.lane)
                if not job.done.cancelled():
                    job.done.set_result(None)
        # A process that was paused must not pass for a slow model.
        self._learn(min(seconds, 4 * tokens * self._token_seconds + INLINE_SECONDS), tokens)
        self._metrics.compute.observe(seconds)
        self._metrics.batch.observe(items)
        self._busy = self._depth > 0
        if self._busy:
            asyncio.get_running_loop().call_soon(self._start_run)

    def _learn(self, seconds: float, tokens: int) -> None:
        """Updates the model's speed, and the budget that follows from it."""
        self._seconds = self._seconds * MEMORY + seconds
        self._tokens = self._tokens * MEMORY + tokens
        self._token_seconds = self._seconds / self._tokens
        timely = max(MIN_BUDGET, int(RUN_SECONDS / self._token_seconds))
        self._budget = min(timely, self._settings.batch_tokens)
