"""What a request will cost, the limits on that, and the errors that refuse one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from seqserve.core.errors import InputError, TooLargeError
from seqserve.core.items import Inputs
from seqserve.core.panel import Panel
from seqserve.routes.answers import Answer, Answers
from seqserve.routes.route import Options


class UnknownModelError(Exception):
    """No such model or version."""


class NotReadyError(Exception):
    """The model cannot answer now, and may later."""


class OverloadedError(Exception):
    """Too much work is waiting."""

    def __init__(self, message: str = "The model's queue is full. Try again shortly.") -> None:
        super().__init__(message)


LIGHT_BYTES = 128 * 1024  # of a light request's body
LIGHT_ITEMS = 64
LIGHT_NUMBERS = 8192  # in its reply
SLICE_NUMBERS = 32_768  # of a large reply that are Python objects at one time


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
    records: list[Answer] | None = None  # in place of the answers, for coalesced requests

    @property
    def items(self) -> int:
        return len(self.records) if self.records else sum(map(len, self.answers))

    def part(self, start: int, stop: int) -> "Outcome":
        """One request's share of a group's records."""
        assert self.records
        return Outcome([], [], 0, True, self.timing, self.records[start:stop])

    def record_slices(self) -> Iterator[list[Answer]]:
        """The entries of a JSON reply, a few at a time."""
        size = max(1, SLICE_NUMBERS * self.items // max(1, self.numbers))
        for piece in self.answers:
            for start in range(0, len(piece), size):
                yield piece.records(start, start + size)


MAX_REPLY_NUMBERS = 10_000_000
MAX_CHANNELS = 1_000_000  # over all items. Each costs a forecaster a run, however short it is
MAX_IMAGES = 128  # decoded, each is far larger than its file
MAX_IMAGE_BYTES = 16 * 2**20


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


def check_channels(pieces: Sequence[Inputs[Any]]) -> None:
    panels = (group for inputs in pieces for group in inputs.groups if isinstance(group, Panel))
    channels = sum(len(panel) * panel.values.shape[1] for panel in panels)
    if channels > MAX_CHANNELS:
        limit = f"The limit is {MAX_CHANNELS:,}. Split the request."
        raise TooLargeError(f"The items have {channels:,} channels in all. {limit}")


def check_reply(numbers: int) -> None:
    if numbers > MAX_REPLY_NUMBERS:
        limit = f"The limit is {MAX_REPLY_NUMBERS:,}. Split the request."
        raise TooLargeError(f"The reply would hold {numbers:,} numbers. {limit}")


def check_images(items: Sequence[object]) -> None:
    """Limits each file's bytes. The model's task decodes it, and limits its pixels."""
    for place, item in enumerate(items):
        file = item.get("image") if isinstance(item, dict) else item
        if isinstance(file, str | bytes):
            size = len(file) * 3 // 4 if isinstance(file, str) else len(file)
            if size > MAX_IMAGE_BYTES:
                limit = f"The limit is {MAX_IMAGE_BYTES:,}. Scale it down."
                raise TooLargeError(f"images[{place}]: the file has {size:,} bytes. {limit}")
