"""One version of a model in memory, and the steps of a request to it.

A request is light when its shapes make each step cheaper than a hand-over to a thread. Its steps
then run on the event loop. Those of any other run on the model's own threads.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

from seqserve.data.items import Inputs
from seqserve.model import load
from seqserve.routes.answers import Answer, Answers
from seqserve.routes.route import Options, Route
from seqserve.runtime.bundle import open_bundle
from seqserve.tables.options import Body, Reading

from .cores import Cores
from .errors import OverloadedError
from .limits import MAX_REPLY_NUMBERS, check_channels, check_count, check_images, check_reply
from .monitor import Monitor
from .scheduler import Scheduler
from .settings import EngineSettings
from .warm_up import warm_up

LIGHT_BYTES = 128 * 1024  # of a light request's body
LIGHT_ITEMS = 64
LIGHT_NUMBERS = 8192  # in its reply
SLICE_NUMBERS = 32_768  # of a large reply that are Python objects at one time
HELPER_THREADS = 2  # one is free while the other reads a large table
# Past these, only requests with few items and short replies are taken.
MAX_HELD_ITEMS = 100_000
MAX_HELD_NUMBERS = MAX_REPLY_NUMBERS

T = TypeVar("T")


@dataclass(slots=True)
class Timing:
    """Of one request's time with the scheduler, in seconds."""

    queued: float  # on `perf_counter`'s clock
    waiting: float = 0.0
    compute: float = 0.0


@dataclass(slots=True)
class Outcome:
    """A request's answers. A table may be read in several pieces, and a list is one."""

    inputs: list[Inputs[Any]]
    answers: list[Answers]
    numbers: int  # in the reply
    light: bool
    timing: Timing

    @property
    def items(self) -> int:
        return sum(map(len, self.answers))

    def record_slices(self) -> Iterator[list[Answer]]:
        """The entries of a JSON reply, a few at a time."""
        size = max(1, SLICE_NUMBERS * self.items // max(1, self.numbers))
        for piece in self.answers:
            for start in range(0, len(piece), size):
                yield piece.records(start, start + size)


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
        self._max_items = settings.max_items
        self._scheduler = Scheduler(model, warm_up(model, settings), settings, monitor, cores)
        self._helpers = ThreadPoolExecutor(HELPER_THREADS, f"prepare-{self.name}")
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

    async def off_loop(self, work: Callable[..., T], *arguments: object) -> T:
        """Runs on this model's own threads, so that no other model waits for it."""
        self._preparing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._helpers, work, *arguments)
        finally:
            self._preparing -= 1

    async def answer_items(
        self, route: Route, items: Sequence[object], options: Options, body_bytes: int
    ) -> Outcome:
        """Answers items in the forms that a JSON request has, or an array with one a row."""
        count, parse = len(items), route.reader(self.model.task).parse
        check_count(count, self.field, options, self._max_items)
        if self.field == "images":
            check_images(items)
        self.check_room(count)
        light = (
            body_bytes <= LIGHT_BYTES
            and count <= LIGHT_ITEMS
            and self.field == "sequences"  # tokenizing and decoding take long for their bytes
            and options.item_limit is None
        )
        self._held_items += count
        try:
            inputs = parse(items) if light else await self.off_loop(parse, items)
            return await self._answer(route, [inputs], options, light)
        finally:
            self._held_items -= count

    async def answer_table(
        self, route: Route, table: Body, reading: Reading, options: Options
    ) -> Outcome:
        self.check_room()
        pieces = await self.off_loop(self._read, route, table, reading)
        return await self.answer_inputs(route, pieces, options)

    async def answer_inputs(
        self, route: Route, pieces: list[Inputs[Any]], options: Options
    ) -> Outcome:
        """Answers items that are already parsed, such as a panel that a protocol has built."""
        count = sum(inputs.roster.count for inputs in pieces)
        check_count(count, self.field, options, self._max_items)
        self.check_room(count)
        self._held_items += count
        try:
            return await self._answer(route, pieces, options, light=False)
        finally:
            self._held_items -= count

    async def written(self, outcome: Outcome, write: Callable[..., T], *arguments: object) -> T:
        """`write(outcome, ...)`, on the event loop only for a light request."""
        if outcome.light:
            return write(outcome, *arguments)
        self._held_numbers += outcome.numbers
        try:
            return await self.off_loop(write, outcome, *arguments)
        finally:
            self._held_numbers -= outcome.numbers

    def _read(self, route: Route, table: Body, reading: Reading) -> list[Inputs[Any]]:
        """The table's pieces. It stops reading once they pass the limit on items."""
        pieces, count = [], 0
        for inputs in route.reader(self.model.task).read(table, reading):
            pieces.append(inputs)
            if (count := count + inputs.roster.count) > self._max_items:
                break
        return pieces

    async def _answer(
        self, route: Route, pieces: list[Inputs[Any]], options: Options, light: bool
    ) -> Outcome:
        model, numbers = self.model, 0
        if not light:
            check_channels(pieces)
        for inputs in pieces:
            numbers += route.reply_numbers(model.task, inputs, options)
        if numbers > LIGHT_NUMBERS:
            check_reply(numbers)
            if self._held_numbers > MAX_HELD_NUMBERS:
                raise OverloadedError
            light = False
        self.last_used = now = perf_counter()
        outcome = Outcome(pieces, [], numbers, light, timing := Timing(now))
        self._held_numbers += numbers
        try:
            for inputs in pieces:
                if light:
                    plan = model.plan(route, inputs, options)
                else:
                    plan = await self.off_loop(model.plan, route, inputs, options)
                queued = perf_counter()
                compute = await self._scheduler.run(plan, inputs.roster.count, light=light)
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
