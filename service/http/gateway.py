"""One request to a model, straight on ASGI.

FastAPI's routing and body handling cost more than a small model's run, so the model routes come
through here: the key, the body's size, the deadline, the reply, and its metrics and log line.
"""

import asyncio
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from starlette.types import Receive, Scope, Send

from seqserve.core.errors import brief
from seqserve.io.options import TABLE_TYPES

from ..engine.errors import OverloadedError
from ..telemetry.calls import Call, Recorder
from . import media
from .keys import Keys
from .problems import CLIENT_LEFT, HttpError, as_http_error
from .settings import HttpSettings

WATCH_AFTER_SECONDS = 0.02  # most requests end sooner, and never pay for a watcher
BODIES_IN_MEMORY = 4  # a worker holds this many of the largest body, over requests and replies
SMALL_BODY_BYTES = 64 * 1024
REFUSALS_PER_SECOND = 500
REFUSAL_BURST = 200
REFUSAL_TICK_SECONDS = 0.05

Headers = list[tuple[bytes, bytes]]
Reply = tuple[Sequence[bytes], Headers]  # a long body comes in several chunks
Handler = Callable[["Exchange"], Awaitable[Reply]]

START, BODY = "http.response.start", "http.response.body"
JSON_HEADERS: Headers = [(b"content-type", b"application/json")]


class Exchange(Call):
    """A call over HTTP. A handler finds its body whole and unpacked."""

    __slots__ = ("body", "charset", "ending", "held", "media_type", "path", "query", "watcher")

    def __init__(self, route: str, path: str, scope: Scope) -> None:
        super().__init__(route, scope["method"], dict(scope["headers"]))
        self.path = path
        self.query: bytes = scope["query_string"]
        stated = self.headers.get(b"content-type", b"application/json")
        self.media_type, self.charset = media.content_type(stated)
        self.body = b""
        self.held = 0  # bytes that count against the worker's memory
        self.watcher: asyncio.Task[None] | None = None
        self.ending: HttpError | None = None  # why the watcher cancelled it


class Gateway:
    def __init__(self, settings: HttpSettings, keys: Keys, recorder: Recorder) -> None:
        self._settings = settings
        self._keys = keys
        self._recorder = recorder
        self._held_bytes = 0
        self._most_bytes = BODIES_IN_MEMORY * settings.body_limit(table=True)
        self._unpacker = ThreadPoolExecutor(1, "unpack")
        self._next_refusal = 0.0
        self._unwatched: dict[Exchange, tuple[Receive, float, asyncio.Task[None]]] = {}
        self._sweep_is_due = False

    async def serve(self, handler: Handler, call: Exchange, receive: Receive, send: Send) -> None:
        self._recorder.begin(call)
        try:
            chunks, headers = await self._answer(handler, call, receive)
            size = sum(map(len, chunks))
            if size > SMALL_BODY_BYTES and self._held_bytes > self._most_bytes:
                raise OverloadedError("Too many large replies are under way. Try again shortly.")
        except Exception as error:
            chunks, headers = await self._refuse(call, as_http_error(error, call.id.decode()))
            size = len(chunks[0])
        seconds = self._recorder.count(call)
        if call.status != CLIENT_LEFT:
            headers = [*headers, (b"content-length", b"%d" % size), (b"x-request-id", call.id)]
            if timing := call.timing:
                spans = (timing.waiting * 1000, timing.compute * 1000)
                headers.append((b"server-timing", b"queue;dur=%.3f, compute;dur=%.3f" % spans))
            self._held_bytes += size
            try:
                await send({"type": START, "status": call.status, "headers": headers})
                for chunk in chunks[:-1]:  # each waits until the client has read the one before
                    await send({"type": BODY, "body": chunk, "more_body": True})
                await send({"type": BODY, "body": chunks[-1]})
            finally:
                self._held_bytes -= size
        self._recorder.end(call, seconds)

    async def _answer(self, handler: Handler, call: Exchange, receive: Receive) -> Reply:
        if call.method != "POST":
            raise HttpError(405, "This route takes POST. See /docs.", {"allow": "POST"})
        self._keys.check(call.headers)
        timeout = self._timeout(call.headers.get(b"x-request-timeout"))
        task = asyncio.current_task()
        assert task
        if not self._sweep_is_due:
            self._sweep_is_due = True
            task.get_loop().call_later(WATCH_AFTER_SECONDS, self._sweep)
        self._unwatched[call] = receive, timeout, task
        try:
            call.body = await self._read_body(call, receive)
            return await handler(call)
        except asyncio.CancelledError:
            if call.ending is None or task.uncancel():
                raise
            raise call.ending from None
        finally:
            self._held_bytes -= call.held
            call.body = b""
            self._unwatched.pop(call, None)
            if call.watcher:
                call.watcher.cancel()
                call.watcher = call.ending = None

    def _sweep(self) -> None:
        """Gives a watcher to each request that has lasted. One timer serves them all."""
        lasting = perf_counter() - WATCH_AFTER_SECONDS
        for call in [call for call in self._unwatched if call.started <= lasting]:
            call.watcher = asyncio.create_task(watch(call, *self._unwatched.pop(call)))
        self._sweep_is_due = bool(self._unwatched)
        if self._sweep_is_due:
            asyncio.get_running_loop().call_later(WATCH_AFTER_SECONDS, self._sweep)

    def _timeout(self, given: bytes | None) -> float:
        if given is None:
            return self._settings.timeout
        if not re.fullmatch(rb"\d*\.?\d+", given[:32]) or not float(given[:32]):
            shown = brief(given.decode("latin-1"))
            raise HttpError(400, f"X-Request-Timeout is {shown}. It takes seconds, such as 0.5.")
        return min(float(given[:32]), self._settings.timeout)

    async def _read_body(self, call: Exchange, receive: Receive) -> bytes:
        limit = self._settings.body_limit(table=call.media_type in TABLE_TYPES)
        encoding = call.headers.get(b"content-encoding")
        codec = encoding and media.codec_of(encoding)
        if int(call.headers.get(b"content-length", 0)) > limit:
            raise media.too_large(limit)
        chunks, more = [], True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise HttpError(CLIENT_LEFT, "")
            chunks.append(message.get("body", b""))
            self._hold(call, len(chunks[-1]))
            if call.held > limit:
                raise media.too_large(limit)
            more = message.get("more_body", False)
        body = b"".join(chunks)
        if body and codec:
            loop = asyncio.get_running_loop()
            body = await loop.run_in_executor(self._unpacker, media.unpack, body, codec, limit)
            self._hold(call, len(body) - call.held)
        if not body:
            raise HttpError(400, "The body is empty. See /docs for what it takes.")
        return body

    def _hold(self, call: Exchange, size: int) -> None:
        self._held_bytes += size
        call.held += size
        if call.held > SMALL_BODY_BYTES and self._held_bytes > self._most_bytes:
            raise OverloadedError("Too many large requests are under way. Try again shortly.")

    async def _refuse(self, call: Exchange, error: HttpError) -> Reply:
        call.status, call.timing = error.status, None
        if error.status == CLIENT_LEFT:
            return [b""], []
        if error.status == 429:
            await self._pace_refusal()
        headers = [(name.encode(), value.encode()) for name, value in error.headers.items()]
        return [error.document(call.path)], headers

    async def _pace_refusal(self) -> None:
        """Refusals leave at once, up to a rate. Past it they wait, for at most `Retry-After`:
        clients that retry in a tight loop would otherwise take the CPU from the model. Those that
        wait leave in groups, which costs less than waking for each."""
        now = perf_counter()
        earliest = now - REFUSAL_BURST / REFUSALS_PER_SECOND
        turn = max(self._next_refusal, earliest) + 1 / REFUSALS_PER_SECOND
        self._next_refusal = min(turn, now + 1)
        if self._next_refusal > now:
            tick = math.ceil(self._next_refusal / REFUSAL_TICK_SECONDS) * REFUSAL_TICK_SECONDS
            await asyncio.sleep(tick - now)


async def watch(call: Exchange, receive: Receive, timeout: float, task: asyncio.Task[None]) -> None:
    """Cancels a request whose client left or whose deadline passed, which drops its work."""
    try:
        async with asyncio.timeout(call.started + timeout - perf_counter()):
            while not call.body:  # until then `receive` belongs to the reader
                await asyncio.sleep(WATCH_AFTER_SECONDS)
            while (await receive())["type"] != "http.disconnect":
                pass
        call.ending = HttpError(CLIENT_LEFT, "")
    except TimeoutError:
        detail = f"No answer within the deadline of {timeout:g} s. Send fewer items, or retry."
        call.ending = HttpError(504, detail)
    task.cancel()
