"""One request to a model, over HTTP or gRPC, and the steps that every protocol takes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import TypeVar

from seqserve.core.errors import InputError
from seqserve.io.answers import SKIP_ADVICE

from ..engine.limits import JSON, Outcome, Question
from ..engine.loaded import LoadedModel
from ..engine.registry import Listing, Registry
from .messages import encode, encode_in_parts

Headers = list[tuple[bytes, bytes]]
Reply = tuple[bytes, Headers]
Handler = Callable[["Call"], Awaitable[Reply]]
T = TypeVar("T")

JSON_HEADERS: Headers = [(b"content-type", b"application/json")]


@dataclass(slots=True, eq=False)
class Call:
    """One request, with its body whole and unpacked. Handlers `load`, `answer` and `write`."""

    registry: Registry
    route: str  # as the metrics and the log name it
    method: str
    headers: dict[bytes, bytes]
    id: bytes
    started: float = field(default_factory=perf_counter)
    query: bytes = b""
    media_type: str = JSON
    charset: str | None = None
    body: bytes = b""
    size: int = 0  # the body's bytes, which count against the worker's memory
    # For the metrics, the log and the record:
    status: int = 200
    model: str | None = None
    version: str | None = None
    items: int = 0
    loaded: LoadedModel | None = None
    outcome: Outcome | None = None  # of an answered request
    # Of a request that has lasted:
    watcher: asyncio.Task[None] | None = None
    ending: Exception | None = None  # why the watcher cancelled it

    async def load(
        self, listing: Listing, version: str | None = None, first_item: object = None
    ) -> LoadedModel:
        key = self._choose_key(first_item) if listing.canary else None
        self.loaded = loaded = await self.registry.load(listing, version, key)
        self.model, self.version = loaded.name, loaded.version
        return loaded

    def _choose_key(self, first_item: object) -> bytes:
        """Chooses the key that keeps related requests on one side of a canary."""
        if key := self.headers.get(b"x-request-key"):
            return key
        item_id = first_item.get("id") if isinstance(first_item, dict) else None
        return str(item_id).encode() if isinstance(item_id, str | int) else self.id

    async def answer(
        self, question: Question, items: Sequence[object], size: int, reply_type: str | None = None
    ) -> Outcome:
        """Answers a list of `size` bytes. Other servers' protocols have no `reply_type`."""
        assert self.loaded
        self.items = len(items)
        try:
            self.outcome = await self.loaded.answer_items(question, items, size, reply_type)
        except InputError as error:
            if reply_type:
                raise
            # Those protocols have no place for an item that was skipped.
            raise type(error)(str(error).removesuffix(f" {SKIP_ADVICE}")) from None
        return self.outcome

    async def write(self, write: Callable[[], T]) -> T:
        """Writes the reply, on the event loop only for a light request."""
        assert self.loaded
        assert self.outcome
        return write() if self.outcome.light else await self.loaded.write_reply(self.outcome, write)

    async def write_json(self, make: Callable[[], object]) -> bytes:
        """Writes the document that `make` gives. It may hold arrays and iterators."""
        return await self.write(lambda: self.encode_json(make()))

    def encode_json(self, document: object) -> bytes:
        assert self.outcome
        return encode(document) if self.outcome.light else encode_in_parts(document)
