"""What a request will cost, the limits on that, and the errors that refuse one.

A body's size says little, since options multiply it. So costs are counted from the shapes of the
items and from the options, before the model runs.

A request is light when each of its steps is cheaper than a hand-over to a thread. Its steps then
run on the event loop. Those of any other run on the model's own threads.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import numpy as np

from seqserve.core.arrays import Array
from seqserve.core.errors import InputError, TooLargeError, stop_if_abandoned
from seqserve.core.items import Inputs, Roster
from seqserve.core.panel import Panel
from seqserve.forecaster.spec import ForecastOptions
from seqserve.forecaster.task import ForecastTask
from seqserve.io.answers import Answer, Answers
from seqserve.io.options import EXCEL
from seqserve.task import Options, Route, Task

JSON = "application/json"

LIGHT_BYTES = 128 * 1024  # of a light request's body
LIGHT_ITEMS = 64
LIGHT_NUMBERS = 8192  # in its reply
# No request with one of these is light.
MULTIPLYING_OPTIONS = ("sample_rate", "window", "stride", "holidays", "per", "totals")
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
MAX_IMAGES = 128  # decoded, each is far larger than its file
MAX_IMAGE_BYTES = 16 * 2**20


class UnknownModelError(Exception):
    """No such model or version."""


class NotReadyError(Exception):
    """The model cannot answer now, and may later."""


class OverloadedError(Exception):
    """Too much work is waiting."""

    def __init__(self, message: str = "The model's queue is full. Try again shortly.") -> None:
        super().__init__(message)


def is_light(field: str, count: int, body_bytes: int, options: Options) -> bool:
    """Whether a list of items may be parsed on the event loop."""
    return (
        body_bytes <= LIGHT_BYTES
        and count <= LIGHT_ITEMS
        and field == "sequences"  # tokenizing and decoding take long for their bytes
        and options.item_limit is None
        and not any(map(vars(options).get, MULTIPLYING_OPTIONS))
    )


def check_count(count: int, field: str, options: Options, limit: int) -> None:
    why = ""
    if (costly := options.item_limit) and costly[0] < limit:
        limit, why = costly[0], f" with `{costly[1]}`"
    if field == "images":
        limit = min(limit, MAX_IMAGES)
    if not 0 < count <= limit:
        got = f"over {limit:,}" if count else "no"
        refusal = TooLargeError if count else InputError
        raise refusal(f"{field}: got {got} items. A request{why} takes 1 to {limit:,}.")


def check_images(items: Sequence[object]) -> None:
    """Limits each file's bytes. The model's task decodes it, and limits its pixels."""
    for place, item in enumerate(items):
        file = item.get("image") if isinstance(item, dict) else item
        if isinstance(file, str | bytes):
            size = len(file) * 3 // 4 if isinstance(file, str) else len(file)
            if size > MAX_IMAGE_BYTES:
                limit = f"The limit is {MAX_IMAGE_BYTES:,}. Scale it down."
                raise TooLargeError(f"images[{place}]: the file has {size:,} bytes. {limit}")


def panels_of(inputs: Inputs[Any]) -> list[Panel]:
    return [group for group in inputs.groups if isinstance(group, Panel)]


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


def name_weight(route: Route, inputs: Inputs[Any]) -> int:
    """How many times each number counts, for the longest name of a channel in the reply."""
    weight = 1
    for panel in inputs.groups if route.serves == "forecaster" else ():
        if panel.names:
            weight = max(weight, -(-max(map(len, map(str.encode, panel.names))) // NAME_BYTES))
    return weight


def count_numbers(route: Route, task: Task, inputs: Inputs[Any], options: Options) -> int:
    """The size of the reply, in numbers."""
    return route.reply_numbers(task, inputs, options) * name_weight(route, inputs)


def check_cost(
    route: Route, task: Task, pieces: list[Inputs[Any]], options: Options, reply_type: str | None
) -> list[Array]:
    """Refuses a request that costs too much. For each piece, gives each item's numbers.

    `reply_type` is JSON or a table's media type; None for a protocol that writes its own reply.
    """
    panels = [panel for inputs in pieces for panel in panels_of(inputs)]
    if (channels := sum(len(panel) * panel.values.shape[1] for panel in panels)) > MAX_CHANNELS:
        limit = f"The limit is {MAX_CHANNELS:,}. Split the request."
        raise TooLargeError(f"The items have {channels:,} channels in all. {limit}")
    numbers = sum(count_numbers(route, task, inputs, options) for inputs in pieces)
    named = any(name_weight(route, inputs) > 1 for inputs in pieces)
    note = f", counting each once for every {NAME_BYTES} bytes of its channel's name" * named
    check_reply(numbers, note)
    sizes = [np.zeros(inputs.roster.count, np.int64) for inputs in pieces]
    for inputs, own in zip(pieces, sizes, strict=True):
        for group in filter(len, inputs.groups):
            alone = Inputs(Roster(len(group)), [group])
            own[group.places] = each = count_numbers(route, task, alone, options) // len(group)
            if reply_type == JSON and isinstance(options, ForecastOptions):
                check_forecast_json(
                    group, each, options.horizon or cast(ForecastTask, task).spec.horizon
                )
    if reply_type not in (JSON, None) and isinstance(options, ForecastOptions):
        rows = numbers // (1 + len(options.levels) + (options.mean or options.total))
        if rows > (most := MAX_EXCEL_ROWS if reply_type == EXCEL else MAX_FORECAST_ROWS):
            raise TooLargeError(
                f"The table would have {rows:,} rows{note}. The limit is {most:,}. "
                "Split the request, or ask for JSON."
            )
    return sizes


def check_forecast_json(panel: Panel, numbers: int, horizon: int) -> None:
    """Limits the JSON of one of this panel's forecasts, which holds `numbers`."""
    lists = numbers // (panel.values.shape[1] if panel.form == "steps" else horizon)
    if numbers + LIST_NUMBERS * lists > MAX_FORECAST_NUMBERS:
        raise TooLargeError(
            f"{panel.roster.name(int(panel.places[0]))}: its forecast would hold {numbers:,} "
            f"numbers in {lists:,} lists, which is too much for JSON. Ask for fewer quantiles or "
            "steps, or for a table with `Accept`."
        )


class ReplyBuffer(io.BytesIO):
    """The body of a reply, which refuses to grow past the limit."""

    refused = False  # a writer that is cleaning up may then write again

    def write(self, data: Any) -> int:
        if self.tell() > MAX_REPLY_BYTES and not self.refused:
            self.refused = True
            raise TooLargeError(
                f"The reply is over {MAX_REPLY_BYTES:,} bytes. Split the request, or ask for "
                "Parquet, which is the smallest."
            )
        return super().write(data)


@dataclass(slots=True)
class Timing:
    """Of one request's time with the scheduler, in seconds."""

    queued: float  # on `perf_counter`'s clock
    waiting: float = 0.0
    compute: float = 0.0


@dataclass(slots=True)
class Outcome:
    """A request's answers and their cost. A table may be read in several pieces; a list is one."""

    inputs: list[Inputs[Any]]
    answers: list[Answers]
    numbers: int  # in the reply
    light: bool
    timing: Timing
    records: list[Answer] | None = None  # in place of the answers, for coalesced requests
    sizes: Sequence[Array] = ()  # as `check_cost` gives them, unless the request is light
    has_actuals: bool = True  # sums over periods have none: an actual is that of one step
    whole: "Outcome | None" = None  # of the coalesced requests
    first: int = 0  # the place of this one's first item in that

    @property
    def items(self) -> int:
        return len(self.records) if self.records else sum(map(len, self.answers))

    def part(self, start: int, stop: int) -> "Outcome":
        """One request's share of a group's records."""
        assert self.records
        return Outcome(
            [], [], 0, True, self.timing, self.records[start:stop], whole=self, first=start
        )

    def record_slices(self) -> Iterator[list[Answer]]:
        """The entries of a JSON reply, a few at a time. A large one comes alone."""
        for piece, sizes in zip(self.answers, self.sizes, strict=True):
            large = sizes > SLICE_NUMBERS
            cuts = (np.diff(sizes.cumsum() // SLICE_NUMBERS) > 0) | large[:-1]
            for start, stop in pairwise([0, *(np.flatnonzero(cuts) + 1).tolist(), len(piece)]):
                stop_if_abandoned()
                yield piece.records(start, stop)
