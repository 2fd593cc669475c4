"""One model's queue, and the warm-up that measures its speed. Only the event loop touches it.

There is no timer: when the model is free it takes the waiting rows, up to a budget of tokens.
Requests wait in lanes by their size, and the lanes take turns, so none waits for a far larger one.
"""

import asyncio
import mmap
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any, Protocol

from seqserve.io.answers import Observations
from seqserve.model import Model, load
from seqserve.runtime.plan import BATCH_TOKENS, Plan, Run, step

from ..settings import EngineSettings
from .limits import OverloadedError

CELL_BYTES = 8
MARGIN_SECONDS = 0.002  # bridges the gaps between a busy worker's short runs


class Cores:
    """Tells whether any worker is running a model, so that a lone run may take every core.

    Each worker writes when it expects to be free. A time lapses by itself if a worker dies.
    """

    def __init__(self, file: Path | None = None, worker: int = 0, workers: int = 1) -> None:
        """Maps `file` into memory. Workers that are given the same file see each other."""
        size = workers * CELL_BYTES
        if file is None:
            memory = mmap.mmap(-1, size)
        else:
            with file.open("a+b") as shared:
                shared.truncate(size)
                memory = mmap.mmap(shared.fileno(), size)
        self._busy_until = memoryview(memory).cast("d")
        self._worker = worker

    def are_idle(self) -> bool:
        return max(self._busy_until) <= monotonic()

    def occupy(self, expected_seconds: float) -> None:
        self._busy_until[self._worker] = monotonic() + 2 * expected_seconds + MARGIN_SECONDS

    def release(self) -> None:
        self._busy_until[self._worker] = 0


class Monitor(Protocol):
    """What the engine reports about each model. The metrics implement it."""

    def count_load(self, *, succeeded: bool) -> None: ...

    def set_serving(self, summary: dict[str, Any] | None) -> None:
        """A listing's summary and release: what now answers requests that name no version."""

    def add_depth(self, change: int) -> None:
        """Requests joined or left the queue."""

    def record_run(self, seconds: float, rows: int) -> None: ...

    def record_answers(self, version: str, seen: Observations) -> None: ...


RUN_SECONDS = 0.010  # the budget aims at this, so that a turn comes round soon
MIN_BUDGET = 256  # tokens; below this a wide model spends its time reading weights
INLINE_SECONDS = 0.002  # a run this short costs less on the event loop than handed to a thread
QUICK_SECONDS = 0.0005  # for one item: about what checking a request costs
BURST = 32  # requests that may wait even on a model too slow for `queue_seconds`
LANE_RUNS = (1, 8, 64)  # the most runs that a request in each lane needs; a last lane has the rest
MEMORY = 0.9  # how much of a running average carries over to the next


class Job:
    """A plan in the queue."""

    __slots__ = ("compute", "done", "error", "lane", "light", "plan", "requests", "tokens")

    def __init__(
        self, plan: Plan[object], done: asyncio.Future[None], light: bool, requests: int
    ) -> None:
        self.plan = plan
        self.done = done
        self.light = light  # its own work between runs may be done on the event loop
        self.requests = requests  # that were coalesced into it
        self.tokens = plan.cost  # still to run
        self.error: Exception | None = None
        self.lane: Lane | None = None
        self.compute = 0.0  # seconds of the runs that it was part of


Batch = list[tuple[Job, int]]  # each job, and how many of its waiting rows join the run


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
        """Rows of the first job's key within a budget of padded tokens, and their real tokens."""
        batch: Batch = []
        count = width = tokens = 0
        key = None
        for job in self.jobs:
            rows = job.plan.rows
            assert rows
            if count and rows.key != key:
                continue
            key, width = rows.key, max(width, rows.width)
            room = budget // width - count
            if count and room <= 0:
                break
            taken = min(rows.count, max(room, 1))  # a row wider than the budget runs alone
            batch.append((job, taken))
            count += taken
            tokens += taken * rows.width
            spent = min(job.tokens, taken * rows.width)
            job.tokens -= spent
            self.tokens -= spent
        return batch, tokens


@dataclass(frozen=True)
class Runner:
    """How a model runs, as warm-up found it."""

    seconds: float  # that it took for
    tokens: int
    wide: Run | None = None  # the same graph on every core, for a model that gains by it


class Scheduler:
    def __init__(
        self, model: Model, runner: Runner, settings: EngineSettings, monitor: Monitor, cores: Cores
    ) -> None:
        self._run_graph, self._run_wide = model.run_graph, runner.wide
        self._cores = cores
        self._device_budget = model.session.batch_tokens  # a GPU's, which needs no learning
        self._most_tokens = settings.batch_tokens or self._device_budget or BATCH_TOKENS
        self._settings = settings
        self._monitor = monitor
        self._thread = ThreadPoolExecutor(1, f"run-{model.bundle.name}")
        self._inline_seconds = INLINE_SECONDS if model.session.device == "cpu" else 0
        self._lanes = [Lane() for _ in range(len(LANE_RUNS) + 1)]
        self._turns = deque(self._lanes)  # the next to run is first
        self._depth = 0  # requests in all lanes
        self._busy = False
        self.shared = False  # whether the last run served several jobs
        self._seconds, self._tokens = runner.seconds, float(runner.tokens)  # of recent runs
        self._item_tokens = float(runner.tokens)  # of a recent item
        self._learn(0, 0)

    @property
    def is_quick(self) -> bool:
        return self._item_tokens * self._token_seconds < QUICK_SECONDS

    def is_full(self, items: int, preparing: int) -> bool:
        """Whether this many items of the recent size would be refused once they were prepared."""
        if self._depth + preparing == 0:
            return False
        return self._refuses(self._lane(items * min(self._item_tokens, self._budget)), preparing)

    async def run(self, plan: Plan[object], items: int, *, light: bool, requests: int = 1) -> float:
        """Runs a plan to its end, and gives the seconds of its runs.

        Cancelling the caller drops what has not run.
        """
        if plan.rows is None:  # every item was skipped
            return 0.0
        lane = self._lane(plan.cost)
        self._item_tokens = MEMORY * self._item_tokens + (1 - MEMORY) * plan.cost / items
        if (self._depth or requests > 1) and self._refuses(lane, requests - 1):
            raise OverloadedError
        loop = asyncio.get_running_loop()
        lane.add(job := Job(plan, loop.create_future(), light, requests))
        self._depth += requests
        self._monitor.add_depth(requests)
        try:
            if not self._busy:
                await self._lead(loop)
            await job.done
        finally:
            if job.lane:
                self._remove(job, job.lane)
        if job.error:
            raise job.error
        return job.compute

    async def _lead(self, loop: asyncio.AbstractEventLoop) -> None:
        """Starts an idle model from the request's own task, which a short run then never leaves."""
        self._busy = True
        try:
            await asyncio.sleep(0)  # requests that arrived together join first
        except asyncio.CancelledError:
            loop.call_soon(self._start_run, loop)
            raise
        self._start_run(loop)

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
        self._depth -= job.requests
        self._monitor.add_depth(-job.requests)

    def _start_run(self, loop: asyncio.AbstractEventLoop) -> None:
        if not self._depth:  # their clients left
            self._busy = False
            return
        while not self._turns[0].jobs:
            self._turns.rotate(-1)
        batch, tokens = self._turns[0].take(self._budget)
        self._turns.rotate(-1)
        self.shared = len(batch) > 1
        expected = tokens * self._token_seconds
        short = expected <= self._inline_seconds
        wide = self._run_wide if self._run_wide and not short and self._cores.are_idle() else None
        self._cores.occupy(expected)
        if short and all(job.light for job, _ in batch):
            self._end_run(loop, batch, tokens, self._compute(self._run_graph, batch))
            return

        def end(run: asyncio.Future[float]) -> None:
            self._cores.release()
            self._end_run(loop, batch, 0 if wide else tokens, run.result())

        graph = wide or self._run_graph
        loop.run_in_executor(self._thread, self._compute, graph, batch).add_done_callback(end)

    def _compute(self, graph: Run, batch: Batch) -> float:
        """Runs a batch and gives its seconds. After an error, requests not at fault run alone."""
        start = perf_counter()
        waiting = [job.plan.rows for job, _ in batch]
        try:
            step(graph, [(job.plan, count) for job, count in batch])
        except Exception as error:
            # Plans take their outputs in order, so if any did, the last of those raised.
            moved = sum(job.plan.rows is not waiting[n] for n, (job, _) in enumerate(batch))
            if len(batch) == 1:
                moved = 1
            if moved:
                batch[moved - 1][0].error = error
            for share in batch[moved:]:
                self._compute(graph, [share])
        return perf_counter() - start

    def _end_run(
        self, loop: asyncio.AbstractEventLoop, batch: Batch, tokens: int, seconds: float
    ) -> None:
        """Finishes the jobs that a run completed, and notes its speed.

        `tokens` is 0 for a run that says nothing of the model's usual speed.
        """
        rows = 0
        for job, count in batch:
            rows += count
            job.compute += seconds
            if job.lane and (job.error or job.plan.rows is None):
                self._remove(job, job.lane)
                if not job.done.cancelled():
                    job.done.set_result(None)
        if tokens:  # a process that was paused must not pass for a slow model
            self._learn(min(seconds, 4 * tokens * self._token_seconds + INLINE_SECONDS), tokens)
        self._monitor.record_run(seconds, rows)
        self._busy = self._depth > 0
        if self._busy:
            loop.call_soon(self._start_run, loop)

    def _learn(self, seconds: float, tokens: int) -> None:
        """Updates the model's speed, and the budget that follows from it."""
        self._seconds = self._seconds * MEMORY + seconds
        self._tokens = self._tokens * MEMORY + tokens
        self._token_seconds = self._seconds / self._tokens
        timely = max(MIN_BUDGET, int(RUN_SECONDS / self._token_seconds))
        self._budget = min(self._device_budget or timely, self._most_tokens)


def warm_up(model: Model, settings: EngineSettings) -> Runner:
    """Makes a model's first runs, which fault in its weights and measure its speed."""
    probes = model.task.probes()
    time_runs(model, probes)
    seconds, tokens = time_runs(model, probes[:1])
    session, lone_threads = model.session, settings.lone_threads or 0
    has_spare_cores = session.device == "cpu" and lone_threads > (settings.threads or lone_threads)
    if has_spare_cores and any(time_runs(model, [each])[0] > INLINE_SECONDS for each in probes):
        # ONNX Runtime fixes a session's threads, so this takes a second session.
        folder = model.bundle.folder
        wide = load(folder, device="cpu", precision=session.precision, threads=lone_threads)
        time_runs(wide, probes[:1])
        return Runner(seconds, tokens, wide.run_graph)
    return Runner(seconds, tokens)


def time_runs(model: Model, items: Sequence[object]) -> tuple[float, int]:
    """The seconds and the tokens of these items' runs."""
    route = model.routes[model.task.route]
    options = route.options()
    plan = model.plan(route, model.task.parse(items), options)
    start = perf_counter()
    model.run(plan)
    seconds = perf_counter() - start
    model.finish(plan, options).records()
    return seconds, plan.cost
