"""One version of a model in memory, and the steps of a request to it."""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from pathlib import Path
from threading import Event
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from seqserve.core.errors import ABANDONED
from seqserve.core.items import Inputs
from seqserve.io.answers import Answers
from seqserve.io.options import EXCEL, Body, Reading
from seqserve.model import load
from seqserve.runtime.bundle import open_bundle
from seqserve.task import Options, Route

from ..settings import EngineSettings
from . import metrics
from .limits import (
    JSON,
    LIGHT_ITEMS,
    LIGHT_NUMBERS,
    MAX_REPLY_NUMBERS,
    Outcome,
    OverloadedError,
    Question,
    Timing,
    check_cost,
    check_values,
)
from .scheduler import Cores, Scheduler

HELPER_THREADS = 2  # for quick work, and as many again for slow work, so that it stalls no other
SLOW_BYTES = 2**20  # of a table's body. One in Excel is slow at any size
SLOW_NUMBERS = 250_000  # in a reply
# Past these, only requests with few items and short replies are taken.
MAX_HELD_ITEMS = 100_000
MAX_HELD_NUMBERS = MAX_REPLY_NUMBERS

T = TypeVar("T")


class LoadedModel:
    def __init__(self, folder: Path, settings: EngineSettings, cores: Cores) -> None:
        """Verifies, loads and warms `MODELS/NAME/VERSION`. This blocks."""
        open_bundle(folder).verify()
        self.model = model = load(
            folder, device=settings.device, precision=settings.precision, threads=settings.threads
        )
        self.name, self.version = model.bundle.name, model.bundle.version
        self.field = model.task.field
        self.last_used = perf_counter()
        self.max_items = settings.max_items
        self._scheduler = Scheduler(model, settings, cores)
        self._helpers = ThreadPoolExecutor(HELPER_THREADS, f"prepare-{self.name}")
        self._slow_helpers = ThreadPoolExecutor(HELPER_THREADS, f"slow-{self.name}")
        self._preparing = 0  # requests that are with the helpers
        self._held_items = 0
        self._held_numbers = 0

    @property
    def idle(self) -> bool:
        return not (self._held_items or self._preparing or self._scheduler.depth)

    def check_room(self, items: int = 1) -> None:
        """Refuses before work is spent on a request."""
        too_many = items > LIGHT_ITEMS and self._held_items > MAX_HELD_ITEMS
        if too_many or self._scheduler.is_full(items, self._preparing):
            raise OverloadedError

    async def off_loop(self, work: Callable[..., T], *arguments: object, slow: bool = False) -> T:
        """Runs work on this model's own threads. Cancelling the caller makes it stop soon."""
        threads, loop = self._slow_helpers if slow else self._helpers, asyncio.get_running_loop()
        context, abandoned = Context(), Event()
        context.run(ABANDONED.set, abandoned)
        self._preparing += 1
        try:
            return await loop.run_in_executor(threads, context.run, partial(work, *arguments))
        finally:
            abandoned.set()
            self._preparing -= 1

    @contextmanager
    def _hold(self, items: int = 0, numbers: int = 0) -> Iterator[None]:
        """Counts a large request's items and its reply's numbers, while the block lasts."""
        self._held_items += items
        self._held_numbers += numbers
        try:
            yield
        finally:
            self._held_items -= items
            self._held_numbers -= numbers
            self.last_used = perf_counter()

    async def answer_items(
        self, question: Question, items: Sequence[object], body_bytes: int, reply_type: str | None
    ) -> Outcome:
        """Answers items in the forms that a JSON request has, or an array with one a row.

        `reply_type` is `check_cost`'s.
        """
        count, task = len(items), self.model.task
        question.check_count(count, self.field, self.max_items)
        task.check_request(items)
        self.check_room(count)
        if count <= LIGHT_ITEMS and body_bytes <= task.quick_bytes and not question.multiplies:
            self.last_used = perf_counter()
            alone = reply_type not in (JSON, None)  # a table is written from a whole piece
            if outcome := await self._scheduler.answer(question, items, body_bytes, alone):
                return outcome
        parse = question.route.reader(task).with_options(question.options).parse
        with self._hold(count):
            return await self._answer(question, [await self.off_loop(parse, items)], reply_type)

    async def answer_table(
        self, question: Question, table: Body, reading: Reading, reply_type: str
    ) -> Outcome:
        self.check_room()
        slow = table.media_type == EXCEL or len(table.data) > SLOW_BYTES
        pieces = await self.off_loop(self._read, question, table, reading, slow=slow)
        return await self.answer_inputs(question, pieces, reply_type)

    async def answer_inputs(
        self, question: Question, pieces: list[Inputs[Any]], reply_type: str | None = None
    ) -> Outcome:
        """Answers items that are already parsed, such as a panel that a protocol has built."""
        count = sum(inputs.roster.count for inputs in pieces)
        question.check_count(count, self.field, self.max_items)
        self.check_room(count)
        with self._hold(count):
            return await self._answer(question, pieces, reply_type)

    async def write_reply(self, outcome: Outcome, write: Callable[[], T]) -> T:
        """Calls `write` on a thread, and holds the reply's numbers meanwhile."""
        with self._hold(numbers=outcome.numbers):
            return await self.off_loop(write, slow=outcome.numbers > SLOW_NUMBERS)

    def _read(self, question: Question, table: Body, reading: Reading) -> list[Inputs[Any]]:
        """Reads the table's pieces, and stops once they pass the limit on items."""
        pieces, count, values = [], 0, 0
        reader = question.route.reader(self.model.task).with_options(question.options)
        for inputs in reader.read(table, reading):
            pieces.append(inputs)
            check_values(values := values + sum(math.prod(each.shape) for each in inputs.groups))
            if (count := count + inputs.roster.count) > self.max_items:
                break
        return pieces

    async def _answer(
        self, question: Question, pieces: list[Inputs[Any]], reply_type: str | None
    ) -> Outcome:
        """Answers a request that is not light."""
        route, options = question.route, question.options
        check = partial(check_cost, route, self.model.task, pieces, options, reply_type)
        few = sum(len(inputs.groups) for inputs in pieces) <= LIGHT_ITEMS
        sizes = check() if few else await self.off_loop(check)
        numbers = sum(int(each.sum()) for each in sizes)
        if numbers > LIGHT_NUMBERS and self._held_numbers > MAX_HELD_NUMBERS:
            raise OverloadedError
        add_totals = route.add_totals if vars(options).get("totals") else None
        if add_totals:
            options = options.model_copy(update={"mean": True})
        timing = Timing(perf_counter())
        with self._hold(numbers=numbers):
            answers = [await self._run(route, inputs, options, timing) for inputs in pieces]
        if add_totals:
            added = add_totals(lambda _: iter(answers), options)  # they were answered with means
            answers = await self.off_loop(list, added, slow=numbers > SLOW_NUMBERS)
            largest = max((int(each.max(initial=0)) for each in sizes), default=0)
            sizes += [np.full(len(each), largest) for each in answers[len(sizes) :]]
        outcome = Outcome(pieces, answers, numbers, False, timing, slice(0, sum(map(len, answers))))
        outcome.sizes, outcome.has_actuals = sizes, not vars(options).get("per")
        return outcome

    async def _run(
        self, route: Route, inputs: Inputs[Any], options: Options, timing: Timing
    ) -> Answers:
        plan = await self.off_loop(self.model.plan, route, inputs, options)
        queued = perf_counter()
        compute = await self._scheduler.run(plan, inputs.roster.count)
        now = perf_counter()
        timing.compute += compute
        timing.waiting += now - queued - compute
        timing.queued = now - timing.waiting - timing.compute
        answers = self.model.finish(plan, options)
        metrics.count_answers(self.name, self.version, await self.off_loop(answers.observations))
        return answers
