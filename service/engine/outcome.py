"""What a model made of a request.

A request is light when its shapes make each step cheaper than a hand-over to a thread. Its steps
then run on the event loop. Those of any other run on the model's own threads.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from seqserve.core.items import Inputs
from seqserve.routes.answers import Answer, Answers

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
