"""One model's queue, and the warm-up that measures its speed. Only the event loop touches it.

Light requests that ask the same question join a batch, which is parsed, checked and run as one list
of items. There is no timer: a batch closes when it is full, or when the model is free for it.
Work waits in lanes by its size, and the lanes take turns, so none waits for a far larger one.
"""

import asyncio
import logging
import mmap
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any

from seqserve.core.errors import InputError
from seqserve.core.items import Inputs
from seqserve.io.answers import SKIP_ADVICE, Answer, Answers
from seqserve.model import Model, load
from seqserve.runtime.plan import BATCH_TOKENS, Plan, Run

from ..settings import EngineSettings
from . import metrics
from .limits import (
    LIGHT_BYTES,
    LIGHT_ITEMS,
    LIGHT_NUMBERS,
    SLICE_NUMBERS,
    Outcome,
    OverloadedError,
    Question,
    Timing,
    count_numbers,
)

log = logging.getLogger(__name__)

CELL_BYTES = 8
MARGIN_SECONDS = 0.002  # bridges the gaps between a busy worker's short runs
RUN_SECONDS = 0.010  # the budget aims at this, so that a turn comes round soon
MIN_BUDGET = 256  # tokens; below this a wide model spends its time reading weights
INLINE_SECONDS = 0.002  # a run this short costs less on the event loop than handed to a thread
BURST = 32  # requests that may wait even on a model too slow for `queue_seconds`
LANE_RUNS = (1, 8, 64)  # the most runs that a request in each lane needs; a last lane has the rest
MEMORY = 0.9  # how much of a running average carries over to the next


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


@dataclass(slots=True, eq=False)
class Request:
    job: "Job"
    items: Sequence[object]
    done: asyncio.Future[Any]
    arrived: float
    part: slice = field(init=False)  # its places among the items of its batch


@dataclass(slots=True, eq=False)
class Job:
    """A batch of light requests with one question, or else the plan of one other request."""

    question: Question | None = None
    plan: Plan[Answers] | None = None  # a batch has none until it closes
    requests: list[Request] = field(default_factory=list)
    lane: "Lane | None" = None
    compute: float = 0.0  # seconds of its runs
    # Of a batch:
    items: int = 0
    body_bytes: int = 0
    seen: int = 1  # its requests, when it last had a turn
    inputs: Inputs[Any] = field(init=False)
    numbers: int = 0  # in its replies
    checking: float = 0.0  # seconds

    @property
    def is_wanted(self) -> bool:
        return not all(each.done.done() for each in self.requests)

    def join_lane(self, lane: "Lane", tokens: float) -> None:
        """Goes to the end of a lane, or only changes its tokens if it is in that lane already."""
        if self.lane is not None and self.lane is not lane:
            del self.lane[self]
        self.lane, lane[self] = lane, tokens


# Jobs, first come first served, each with the tokens that it has still to run. They are a guess
# until it has a plan.
Lane = dict[Job, float]


class Scheduler:
    def __init__(self, model: Model, settings: EngineSettings, cores: Cores) -> None:
        """Makes the model's first runs, which fault in its weights and measure its speed."""
        probes = model.task.probes()
        time_runs(model, probes)
        seconds, tokens = time_runs(model, probes[:1])
        self._model, self._name = model, model.bundle.name
        self._run_wide = open_wide_session(model, settings, probes)
        self._cores = cores
        self._device_budget = model.session.batch_tokens  # a GPU's, which needs no learning
        self._most_tokens = settings.batch_tokens or self._device_budget or BATCH_TOKENS
        self._settings = settings
        self._thread = ThreadPoolExecutor(1, f"run-{self._name}")
        self._inline_seconds = INLINE_SECONDS if model.session.device == "cpu" else 0
        self._lanes: list[Lane] = [{} for _ in range(len(LANE_RUNS) + 1)]
        self._turns = deque(self._lanes)  # the next to run is first
        self._open: dict[str, Job] = {}  # the batch that each question's requests may join
        self.depth = 0  # requests in all lanes
        self._depth_gauge = metrics.DEPTH.cells(self._name)  # which the model's versions share
        self._busy = False
        self._seconds, self._tokens = seconds, float(tokens)  # of recent runs
        # Of a recent item, and of one in a batch, so that a long recording does not shrink batches.
        self._item_tokens = self._light_tokens = float(tokens)
        self._learn(0, 0)

    def is_full(self, items: int, preparing: int) -> bool:
        """Whether this many items of the recent size would be refused once they were prepared."""
        if not (waiting := self.depth + preparing):
            return False
        lane = self._choose_lane(items * min(self._item_tokens, self._budget))
        return waiting >= self._settings.max_queue or self._is_long(lane, preparing)

    async def run(self, plan: Plan[Answers], items: int) -> float:
        """Runs a plan to its end, and gives the seconds of its runs.

        Cancelling the caller drops what has not run.
        """
        if plan.rows is None:  # every item was skipped
            return 0.0
        lane = self._choose_lane(plan.cost)
        self._item_tokens = average(self._item_tokens, plan.cost / items)
        if self.depth >= self._settings.max_queue or self._is_long(lane):
            raise OverloadedError
        job = Job(plan=plan)
        job.join_lane(lane, plan.cost)
        await self._wait(self._join(job, ()))
        return job.compute

    async def answer(
        self, question: Question, items: Sequence[object], body_bytes: int, alone: bool = False
    ) -> Outcome | None:
        """Answers a light request in a batch. None means that its reply is too long to be light."""
        job = None if alone else self._open.get(question.key)
        if job and not self._has_room(job, len(items), body_bytes):
            self._close(job)
            job = None
        if job is None:
            job = Job(question)
            if not alone:
                self._open[question.key] = job
        request = self._join(job, items)
        job.items += len(items)
        job.body_bytes += body_bytes
        job.join_lane(self._lanes[0], job.items * self._light_tokens)
        if alone or not self._has_room(job, 1, 0):
            self._close(job)
        outcome: Outcome | None = await self._wait(request)
        return outcome

    def _join(self, job: Job, items: Sequence[object]) -> Request:
        loop = asyncio.get_running_loop()
        job.requests.append(request := Request(job, items, loop.create_future(), perf_counter()))
        if not self._busy:
            self._busy = True
            loop.call_soon(self._take_turn, loop)  # requests that arrived together join first
        return request

    async def _wait(self, request: Request) -> Any:
        self.depth += 1
        self._depth_gauge[0] += 1
        try:
            return await request.done
        finally:
            self.depth -= 1
            self._depth_gauge[0] -= 1
            if request.job.lane and not request.job.is_wanted:
                self._remove(request.job)

    def _choose_lane(self, tokens: float) -> Lane:
        return self._lanes[bisect_left(LANE_RUNS, tokens / self._budget)]

    def _is_long(self, lane: Lane, preparing: int = 0) -> bool:
        wait, settings = sum(lane.values()) * self._token_seconds, self._settings
        is_crowded = len(lane) + preparing >= BURST
        return (is_crowded and wait > settings.queue_seconds) or wait > settings.timeout / 2

    def _remove(self, job: Job) -> None:
        if job.lane:
            del job.lane[job]
            self._stop_joining(job)
            job.lane, job.requests = None, []  # each points back at it

    # Batches

    def _has_room(self, job: Job, items: int, body_bytes: int) -> bool:
        items += job.items
        is_light = items <= LIGHT_ITEMS and job.body_bytes + body_bytes <= LIGHT_BYTES
        return is_light and items * self._light_tokens <= self._budget

    def _stop_joining(self, job: Job) -> None:
        if job.question and self._open.get(job.question.key) is job:
            del self._open[job.question.key]

    def _close(self, job: Job) -> None:
        """Checks a batch's items, and moves it to the lane for what it proves to cost."""
        self._stop_joining(job)
        start = perf_counter()
        job.requests = [each for each in job.requests if not each.done.cancelled()]
        try:
            job.plan = plan = self._make_plan(job) if job.requests else None
        except Exception as error:
            return self._retry(job, error)
        if plan is None or (len(job.requests) > 1 and plan.cost > 2 * self._budget):
            return self._retry(job, None)
        job.checking = perf_counter() - start
        self._refuse_faulty(job)
        lane = self._choose_lane(plan.cost)
        if not job.is_wanted:
            return self._remove(job)
        if lane is not job.lane and self._is_long(lane):
            return self._retry(job, OverloadedError())
        return job.join_lane(lane, plan.cost)

    def _make_plan(self, job: Job) -> Plan[Answers] | None:
        """Plans for all of a batch's items, unless their answers would take too long to write."""
        assert job.question
        task, route, options = self._model.task, job.question.route, job.question.options
        count, items, most = 0, job.requests[0].items, LIGHT_NUMBERS
        for request in job.requests:
            request.part = slice(count, count := count + len(request.items))
        if len(job.requests) > 1:
            items, most = list(chain(*(each.items for each in job.requests))), SLICE_NUMBERS
            options = options.model_copy(update={"on_error": "skip"})  # the others go on
        job.inputs = inputs = route.reader(task).with_options(options).parse(items)
        job.numbers = count_numbers(route, task, inputs, options)
        if job.numbers > most:
            return None
        plan = route.plan(task, inputs, options)
        if plan.cost:
            self._item_tokens = average(self._item_tokens, plan.cost / count)
            self._light_tokens = average(self._light_tokens, plan.cost / count)
        return plan

    def _refuse_faulty(self, job: Job) -> None:
        """Gives each request the errors of its own items."""
        assert job.question
        errors = job.inputs.roster.errors
        if not errors or job.question.options.on_error == "skip":
            return
        for request in job.requests:
            own = [place for place in errors if request.part.start <= place < request.part.stop]
            if own and not request.done.done():
                message = renumber(errors[min(own)], min(own), request.part)
                request.done.set_exception(InputError(f"{message} {SKIP_ADVICE}"))

    def _retry(self, job: Job, error: Exception | None) -> None:
        """Makes two batches of one that failed or was too large. A lone request gets the error."""
        requests = [each for each in job.requests if not each.done.done()]
        is_lone = len(job.requests) == 1
        self._remove(job)
        if is_lone and requests:
            done = requests[0].done
            return done.set_exception(error) if error else done.set_result(None)
        if error and not isinstance(error, InputError | OverloadedError):
            log.error("A batch failed. Any requests that wait are tried apart.", exc_info=error)
        for half in filter(None, (requests[: len(requests) // 2], requests[len(requests) // 2 :])):
            own = Job(job.question, requests=half)
            own.join_lane(self._lanes[0], 0)
            for request in half:
                request.job = own
            self._close(own)
        return None

    def _finish(self, job: Job, loop: asyncio.AbstractEventLoop) -> None:
        assert job.plan
        if job.question is None:
            if not (done := job.requests[0].done).done():
                done.set_result(None)
            return self._remove(job)
        self._refuse_faulty(job)
        answers, errors, now = job.plan.result(), job.inputs.roster.errors, perf_counter()
        records: list[Answer] = []
        for request in job.requests:
            if not request.done.done():
                part, queued = request.part, request.arrived + job.checking
                for place in errors.keys() & range(part.start, part.stop) if errors else ():
                    errors[place] = renumber(errors[place], place, part)
                timing = Timing(queued, now - queued - job.compute, job.compute)
                outcome = Outcome([job.inputs], [answers], job.numbers, True, timing, part, records)
                request.done.set_result(outcome)
        loop.call_soon(self._observe, answers)  # after the replies have left
        return self._remove(job)

    def _observe(self, answers: Answers) -> None:
        metrics.count_answers(self._name, self._model.bundle.version, answers.observations())

    # Runs

    def _take_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        """Gives the next lane's first job one run of the model."""
        self._busy = any(self._lanes)
        if not self._busy:
            return None
        while not (lane := self._turns[0]):
            self._turns.rotate(-1)
        job = next(iter(lane))
        if not job.is_wanted:
            self._remove(job)
        elif job.plan is None and job.seen < len(job.requests):
            job.seen = len(job.requests)  # more may be on their way, in the next turn of the loop
        elif job.plan is None:
            self._close(job)
        if job.lane is lane and job.plan:
            self._turns.rotate(-1)
            if job.plan.rows:
                return self._start_run(loop, job, job.plan)
            self._finish(job, loop)
        loop.call_soon(self._take_turn, loop)
        return None

    def _start_run(self, loop: asyncio.AbstractEventLoop, job: Job, plan: Plan[Answers]) -> None:
        assert plan.rows
        assert job.lane
        count = plan.count_next(self._budget)
        tokens = count * plan.rows.width
        job.lane[job] = max(0, job.lane[job] - tokens)
        expected = tokens * self._token_seconds
        short = expected <= self._inline_seconds
        wide = self._run_wide if self._run_wide and not short and self._cores.are_idle() else None
        self._cores.occupy(expected)

        def compute() -> tuple[float, Exception | None]:
            start = perf_counter()
            try:
                plan.step(wide or self._model.run_graph, count)
            except Exception as error:
                return perf_counter() - start, error
            return perf_counter() - start, None

        def end(seconds: float, error: Exception | None) -> None:
            job.compute += seconds
            if not wide:  # a process that was paused must not pass for a slow model
                self._learn(min(seconds, 4 * expected + INLINE_SECONDS), tokens)
            metrics.COMPUTE.observe(seconds, self._name)
            metrics.BATCH.observe(count, self._name)
            if error:
                self._retry(job, error)
            elif job.lane and not plan.rows:
                self._finish(job, loop)
            loop.call_soon(self._take_turn, loop)

        def end_on_thread(run: asyncio.Future[tuple[float, Exception | None]]) -> None:
            self._cores.release()
            end(*run.result())

        if short and job.question:
            end(*compute())
        else:
            loop.run_in_executor(self._thread, compute).add_done_callback(end_on_thread)

    def _learn(self, seconds: float, tokens: int) -> None:
        """Updates the model's speed, and the budget that follows from it."""
        self._seconds = self._seconds * MEMORY + seconds
        self._tokens = self._tokens * MEMORY + tokens
        self._token_seconds = self._seconds / self._tokens
        timely = max(MIN_BUDGET, int(RUN_SECONDS / self._token_seconds))
        self._budget = min(self._device_budget or timely, self._most_tokens)


def average(recent: float, newest: float) -> float:
    return MEMORY * recent + (1 - MEMORY) * newest


def renumber(message: str, place: int, part: slice) -> str:
    """Names an item by its place in its own request, in an error that starts with its batch's."""
    return message.replace(f"[{place}]", f"[{place - part.start}]", 1)


def open_wide_session(model: Model, settings: EngineSettings, probes: list[object]) -> Run | None:
    """Opens the same graph on every core, for a model that gains by it.

    ONNX Runtime fixes a session's threads, so this takes a second session.
    """
    session, threads = model.session, settings.lone_threads or 0
    has_spare_cores = session.device == "cpu" and threads > (settings.threads or threads)
    if not (has_spare_cores and any(time_runs(model, [p])[0] > INLINE_SECONDS for p in probes)):
        return None
    wide = load(model.bundle.folder, device="cpu", precision=session.precision, threads=threads)
    time_runs(wide, probes[:1])
    return wide.run_graph


def time_runs(model: Model, items: Sequence[object]) -> tuple[float, int]:
    """Runs these items, and gives the seconds and the tokens that they took."""
    route = model.main_route
    options = route.options()
    plan = model.plan(route, model.task.parse(items), options)
    start = perf_counter()
    model.run(plan)
    seconds = perf_counter() - start
    model.finish(plan, options).records()
    return seconds, plan.cost
