"""One version of a model in memory, and the steps of a request to it."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from dataclasses import dataclass, field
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
from .limits import (
    JSON,
    LIGHT_BYTES,
    LIGHT_ITEMS,
    LIGHT_NUMBERS,
    MAX_REPLY_NUMBERS,
    SLICE_NUMBERS,
    Outcome,
    OverloadedError,
    Timing,
    check_cost,
    check_count,
    check_images,
    check_values,
    count_numbers,
    is_light,
    panels_of,
)
from .scheduler import Cores, Monitor, Scheduler, warm_up

HELPER_THREADS = 2  # for quick work, and as many again for slow work, so that it stalls no other
SLOW_BYTES = 2**20  # of a table's body. One in Excel is slow at any size
SLOW_NUMBERS = 250_000  # in a reply
# Past these, only requests with few items and short replies are taken.
MAX_HELD_ITEMS = 100_000
MAX_HELD_NUMBERS = MAX_REPLY_NUMBERS

T = TypeVar("T")


class LoadedModel:
    def __init__(
        self, folder: Path, settings: EngineSettings, monitor: Monitor, cores: Cores
    ) -> None:
        """Verifies, loads and warms `MODELS/NAME/VERSION`. This blocks."""
        open_bundle(folder).verify()
        self.model = model = load(
            folder, device=settings.device, precision=settings.precision, threads=settings.threads
        )
        self.name, self.version = model.bundle.name, model.bundle.version
        self.field = model.task.field
        self.last_used = perf_counter()
        self._monitor = monitor
        self.max_items = settings.max_items
        self._scheduler = Scheduler(model, warm_up(model, settings), settings, monitor, cores)
        self._helpers = ThreadPoolExecutor(HELPER_THREADS, f"prepare-{self.name}")
        self._slow_helpers = ThreadPoolExecutor(HELPER_THREADS, f"slow-{self.name}")
        self._coalescer = Coalescer()
        self._preparing = 0  # requests that are with the helpers
        self._held_items = 0
        self._held_numbers = 0

    @property
    def idle(self) -> bool:
        return not (self._held_items or self._preparing)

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

    async def answer_items(
        self,
        route: Route,
        items: Sequence[object],
        options: Options,
        body_bytes: int,
        reply_type: str | None = None,
        key: Callable[[], Hashable] | None = None,
    ) -> Outcome:
        """Answers items in the forms that a JSON request has, or an array with one a row.

        `reply_type` is `check_cost`'s. `key` stands for all the request's options.
        """
        count, parse = len(items), route.reader(self.model.task).with_options(options).parse
        check_count(count, self.field, options, self.max_items)
        if self.field == "images":
            check_images(items)
        self.check_room(count)
        light = is_light(self.field, count, body_bytes, options)
        joinable = light and reply_type == JSON and options.on_error == "fail"
        self._held_items += count
        try:
            if joinable and key and self._worth_coalescing():
                together = partial(self._answer_together, route, options)
                if share := await self._coalescer.answer(key(), items, body_bytes, together):
                    return share
            inputs = parse(items) if light else await self.off_loop(parse, items)
            return await self._answer(route, [inputs], options, reply_type, light)
        finally:
            self._held_items -= count

    async def answer_table(
        self, route: Route, table: Body, reading: Reading, options: Options, reply_type: str
    ) -> Outcome:
        self.check_room()
        slow = table.media_type == EXCEL or len(table.data) > SLOW_BYTES
        pieces = await self.off_loop(self._read, route, table, reading, slow=slow)
        return await self.answer_inputs(route, pieces, options, reply_type)

    async def answer_inputs(
        self,
        route: Route,
        pieces: list[Inputs[Any]],
        options: Options,
        reply_type: str | None = None,
    ) -> Outcome:
        """Answers items that are already parsed, such as a panel that a protocol has built."""
        count = sum(inputs.roster.count for inputs in pieces)
        check_count(count, self.field, options, self.max_items)
        self.check_room(count)
        self._held_items += count
        try:
            return await self._answer(route, pieces, options, reply_type, light=False)
        finally:
            self._held_items -= count

    async def write_reply(self, outcome: Outcome, write: Callable[..., T], *arguments: object) -> T:
        """Calls `write(outcome, ...)`, on the event loop only for a light request."""
        if outcome.light:
            return write(outcome, *arguments)
        self._held_numbers += outcome.numbers
        try:
            return await self.off_loop(
                write, outcome, *arguments, slow=outcome.numbers > SLOW_NUMBERS
            )
        finally:
            self._held_numbers -= outcome.numbers

    def _worth_coalescing(self) -> bool:
        """Whether the model is quick and has a crowd. Joined work is not dropped with a client."""
        scheduler = self._scheduler
        return scheduler.is_quick and (scheduler.shared or self._coalescer.found_company)

    async def _answer_together(
        self, route: Route, options: Options, items: list[object], requests: int
    ) -> Outcome | None:
        inputs = route.reader(self.model.task).with_options(options).parse(items)
        numbers = count_numbers(route, self.model.task, inputs, options)
        if numbers > SLICE_NUMBERS:
            return None
        outcome = await self._run(route, [inputs], options, numbers, light=True, requests=requests)
        outcome.records = outcome.answers[0].records()
        return outcome

    def _read(self, route: Route, table: Body, reading: Reading) -> list[Inputs[Any]]:
        """Reads the table's pieces, and stops once they pass the limit on items."""
        pieces, count, values = [], 0, 0
        for inputs in route.reader(self.model.task).read(table, reading):
            pieces.append(inputs)
            check_values(values := values + sum(each.values.size for each in panels_of(inputs)))
            if (count := count + inputs.roster.count) > self.max_items:
                break
        return pieces

    async def _answer(
        self,
        route: Route,
        pieces: list[Inputs[Any]],
        options: Options,
        reply_type: str | None,
        light: bool,
    ) -> Outcome:
        task = self.model.task
        if light and (numbers := count_numbers(route, task, pieces[0], options)) <= LIGHT_NUMBERS:
            return await self._run(route, pieces, options, numbers, light=True)
        check = partial(check_cost, route, task, pieces, options, reply_type)
        few = sum(len(inputs.groups) for inputs in pieces) <= LIGHT_ITEMS
        sizes = check() if few else await self.off_loop(check)
        numbers = sum(int(each.sum()) for each in sizes)
        if numbers > LIGHT_NUMBERS and self._held_numbers > MAX_HELD_NUMBERS:
            raise OverloadedError
        add_totals = route.add_totals if vars(options).get("totals") else None
        if add_totals:
            options = options.model_copy(update={"mean": True})
        outcome = await self._run(route, pieces, options, numbers, light=False)
        if add_totals:
            added = add_totals(lambda _: iter(outcome.answers), options)
            outcome.answers = await self.off_loop(list, added, slow=numbers > SLOW_NUMBERS)
            largest = max((int(each.max(initial=0)) for each in sizes), default=0)
            sizes += [np.full(len(each), largest) for each in outcome.answers[len(sizes) :]]
        outcome.sizes = sizes
        return outcome

    async def _run(
        self,
        route: Route,
        pieces: list[Inputs[Any]],
        options: Options,
        numbers: int,
        *,
        light: bool,
        requests: int = 1,
    ) -> Outcome:
        model = self.model
        self.last_used = now = perf_counter()
        outcome = Outcome(pieces, [], numbers, light, timing := Timing(now))
        outcome.has_actuals = not vars(options).get("per")
        self._held_numbers += numbers
        try:
            for inputs in pieces:
                if light:
                    plan = model.plan(route, inputs, options)
                else:
                    plan = await self.off_loop(model.plan, route, inputs, options)
                queued = perf_counter()
                count = inputs.roster.count
                compute = await self._scheduler.run(plan, count, light=light, requests=requests)
                self.last_used = now = perf_counter()
                timing.compute += compute
                timing.waiting += now - queued - compute
                timing.queued = now - timing.waiting - timing.compute
                answers = model.finish(plan, options)
                if light:  # after the reply has left
                    asyncio.get_running_loop().call_soon(self._observe, answers)
                else:
                    seen = await self.off_loop(answers.observations)
                    self._monitor.record_answers(self.version, seen)
                outcome.answers.append(answers)
        finally:
            self._held_numbers -= numbers
        return outcome

    def _observe(self, answers: Answers) -> None:
        self._monitor.record_answers(self.version, answers.observations())


AnswerAll = Callable[[list[object], int], Awaitable[Outcome | None]]


@dataclass(slots=True)
class Group:
    items: list[object] = field(default_factory=list)
    body_bytes: int = 0
    followers: list[asyncio.Future[Outcome | None]] = field(default_factory=list)


class Coalescer:
    """Answers small requests that arrive together as one.

    Checking a request takes about a hundred NumPy calls however few its items, several times what a
    small model's run costs. No item's answer depends on its neighbours, so they can share those.
    The first request of a group waits for one turn of the event loop, and then does the work.
    """

    def __init__(self) -> None:
        self._open: dict[Hashable, Group] = {}
        self.found_company = False  # whether the last group had several requests

    async def answer(
        self, key: Hashable, items: Sequence[object], body_bytes: int, answer_all: AnswerAll
    ) -> Outcome | None:
        """Joins a request to those with an equal key, which have the same options.

        None means that it must be answered alone. If the joint run fails, each request is.
        """
        group = self._open.get(key)
        if (
            group is None
            or len(group.items) + len(items) > LIGHT_ITEMS
            or group.body_bytes + body_bytes > LIGHT_BYTES
        ):
            group = self._open[key] = Group()
        start = len(group.items)
        group.items += items
        group.body_bytes += body_bytes
        if start:
            group.followers.append(asyncio.get_running_loop().create_future())
            whole = await group.followers[-1]
        else:
            whole = await self._lead(key, group, answer_all)
        return whole and whole.part(start, start + len(items))

    async def _lead(self, key: Hashable, group: Group, answer_all: AnswerAll) -> Outcome | None:
        whole = None
        try:
            try:
                await asyncio.sleep(0)
            finally:
                if self._open.get(key) is group:
                    del self._open[key]
            self.found_company = bool(group.followers)
            if group.followers:
                whole = await answer_all(group.items, 1 + len(group.followers))
        except Exception:
            return None
        finally:
            for follower in group.followers:
                if not follower.cancelled():
                    follower.set_result(whole)
        return whole
