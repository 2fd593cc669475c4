"""What a request will cost, the limits on that, and the errors that refuse one.

A body's size says little, since options multiply it. So costs are counted from the shapes of the
items and from the options, before the model runs.

A request is light when each of its steps is cheaper than a hand-over to a thread. Its steps then
run on the event loop, and it may join a batch. Any other is prepared on the model's own threads.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

import numpy as np

from seqserve.core.arrays import Array
from seqserve.core.errors import InputError, TooLargeError
from seqserve.core.items import Inputs, Roster, find_rows
from seqserve.io.answers import Answer, Answers
from seqserve.io.options import EXCEL
from seqserve.task import Options, Route, Task

JSON = "application/json"

LIGHT_BYTES = 128 * 1024  # this and the next: of a light request, and also of a batch of them
LIGHT_ITEMS = 64
LIGHT_NUMBERS = 8192  # in its reply
# No request with one of these is light.
MULTIPLYING_OPTIONS = (
    *("sample_rate", "window", "stride", "candidate_labels"),
    *("holidays", "per", "totals"),
)
SLICE_NUMBERS = 32_768  # of a large reply that are Python objects at one time

MAX_REPLY_NUMBERS = 10_000_000
MAX_REPLY_BYTES = 320 * 2**20
MAX_FORECAST_NUMBERS = 2_500_000  # in one forecast's JSON, which is Python objects all at once
LIST_NUMBERS = 5  # what each of its lists counts for
NAME_BYTES = 64  # a reply repeats a channel's name, so a longer one makes its numbers count more
MAX_FORECAST_ROWS = 2_500_000  # in a table of answers
MAX_EXCEL_ROWS = 1_048_575
MAX_VALUES = 32_000_000  # in a table's items, once they are cut into windows or put on a grid
MAX_CHANNELS = 1_000_000  # over all items. Each costs a forecaster a run, however short it is


class UnknownModelError(Exception):
    """No such model or version."""


class NotReadyError(Exception):
    """The model cannot answer now, and may later."""


class OverloadedError(Exception):
    """Too much work is waiting."""

    def __init__(self, message: str = "The model's queue is full. Try again shortly.") -> None:
        super().__init__(message)


@dataclass(frozen=True, slots=True)
class Question:
    """What is asked about some items. Light requests with equal questions may join a batch."""

    route: Route
    options: Options
    key: str  # equal for equal questions
    multiplies: bool  # an option makes each item costly, however small it is
    item_limit: tuple[int, str] | None

    @classmethod
    def of(cls, route: Route, options: Options) -> Self:
        given, limit = vars(options), options.item_limit
        multiplies = bool(limit) or any(map(given.get, MULTIPLYING_OPTIONS))
        return cls(route, options, f"{route.name} {given}", multiplies, limit)

    def check_count(self, count: int, list_name: str, limit: int) -> None:
        why = ""
        if self.item_limit and self.item_limit[0] < limit:
            limit, why = self.item_limit[0], f" with `{self.item_limit[1]}`"
        if not 0 < count <= limit:
            got = f"over {limit:,}" if count else "no"
            refusal = TooLargeError if count else InputError
            raise refusal(f"{list_name}: got {got} items. A request{why} takes 1 to {limit:,}.")


def check_values(values: int) -> None:
    if values > MAX_VALUES:
        raise TooLargeError(
            f"The table's items hold over {MAX_VALUES:,} values, counting each window and each "
            "step with no row. Split the request."
        )


def check_reply(numbers: int, note: str = "") -> None:
    if numbers > MAX_REPLY_NUMBERS:
        limit = f"The limit is {MAX_REPLY_NUMBERS:,}. Split the request."
        raise TooLargeError(f"The reply would hold {numbers:,} numbers{note}. {limit}")


def weigh_names(route: Route, inputs: Inputs[Any]) -> int:
    """Says how many times each number counts, for the longest name of a channel in the reply."""
    weight = 1
    for panel in inputs.groups if route.names_channels else ():
        if panel.names:
            weight = max(weight, -(-max(map(len, map(str.encode, panel.names))) // NAME_BYTES))
    return weight


def count_numbers(route: Route, task: Task, inputs: Inputs[Any], options: Options) -> int:
    return route.reply_numbers(task, inputs, options) * weigh_names(route, inputs)


def check_cost(
    route: Route, task: Task, pieces: list[Inputs[Any]], options: Options, reply_type: str | None
) -> list[Array]:
    """Refuses a request that costs too much. For each piece, gives each item's numbers.

    `reply_type` is JSON or a table's media type; None for a protocol that writes its own reply.
    """
    channels = sum(len(group) * group.shape[1] for inputs in pieces for group in inputs.groups)
    if channels > MAX_CHANNELS:
        limit = f"The limit is {MAX_CHANNELS:,}. Split the request."
        raise TooLargeError(f"The items have {channels:,} channels in all. {limit}")
    numbers = sum(count_numbers(route, task, inputs, options) for inputs in pieces)
    named = any(weigh_names(route, inputs) > 1 for inputs in pieces)
    note = f", counting each once for every {NAME_BYTES} bytes of its channel's name" * named
    check_reply(numbers, note)
    sizes, rows = [np.zeros(inputs.roster.count, np.int64) for inputs in pieces], 0
    for inputs, own in zip(pieces, sizes, strict=True):
        for group in filter(len, inputs.groups):
            alone = Inputs(Roster(len(group)), [group])
            own[group.places] = each = count_numbers(route, task, alone, options) // len(group)
            if route.measure_lines:
                in_list, in_row = route.measure_lines(task, group, options)
                rows = numbers // in_row
                lists = each // in_list
                if reply_type == JSON and each + LIST_NUMBERS * lists > MAX_FORECAST_NUMBERS:
                    raise TooLargeError(
                        f"{group.roster.name(int(group.places[0]))}: its forecast would hold "
                        f"{each:,} numbers in {lists:,} lists, which is too much for JSON. Ask for "
                        "fewer quantiles or steps, or for a table with `Accept`."
                    )
    most = MAX_EXCEL_ROWS if reply_type == EXCEL else MAX_FORECAST_ROWS
    if reply_type not in (JSON, None) and rows > most:
        raise TooLargeError(
            f"The table would have {rows:,} rows{note}. The limit is {most:,}. "
            "Split the request, or ask for JSON."
        )
    return sizes


@dataclass(slots=True)
class Timing:
    """The seconds that one request spent with the scheduler."""

    queued: float  # on `perf_counter`'s clock
    waiting: float = 0.0
    compute: float = 0.0


@dataclass(slots=True)
class Outcome:
    """A request's answers and their cost. A table may be read in several pieces; a list is one.

    A light request shares its piece with the others of its batch.
    """

    inputs: list[Inputs[Any]]
    answers: list[Answers]
    numbers: int  # in all of those answers
    light: bool
    timing: Timing
    part: slice  # its own places among the items of all pieces
    records: list[Answer] = field(default_factory=list)  # of the batch, once a reply needs them
    sizes: Sequence[Array] = ()  # as `check_cost` gives them, unless the request is light
    has_actuals: bool = True  # false for sums over periods, and for windows of a backtest

    @property
    def items(self) -> int:
        return int(self.part.stop - self.part.start)

    @property
    def roster(self) -> Roster:
        """The ids and warnings of a list's own items."""
        return self.answers[0].roster.cut(self.part)

    def find_groups(self) -> list[tuple[Any, slice]]:
        """Finds the groups that hold a list's own answers, and their rows in each."""
        found = ((group, find_rows(group.places, self.part)) for group in self.answers[0].groups)
        return [(group, rows) for group, rows in found if rows.stop > rows.start]

    def list_warnings(self) -> dict[int, list[str]]:
        """Lists a list's own warnings, by the place of their item."""
        warnings: dict[int, list[str]] = {}
        for notice in self.roster.notices:
            for place, text in zip(notice.places.tolist(), notice.texts, strict=True):
                warnings.setdefault(place, []).append(text)
        return warnings

    def list_records(self) -> list[Answer]:
        """Gives the entries of a light request's JSON reply."""
        if not self.records:
            self.records += self.answers[0].records()
        return self.records[self.part]

    def slice_records(self) -> Iterator[list[Answer]]:
        """Yields the entries of a JSON reply, a few at a time. A large one comes alone."""
        for piece, sizes in zip(self.answers, self.sizes, strict=True):
            large = sizes > SLICE_NUMBERS
            cuts = (np.diff(sizes.cumsum() // SLICE_NUMBERS) > 0) | large[:-1]
            for start, stop in pairwise([0, *(np.flatnonzero(cuts) + 1).tolist(), len(piece)]):
                yield piece.records(start, stop)
