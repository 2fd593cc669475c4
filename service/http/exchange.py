"""One request to a model, straight on ASGI.

FastAPI's routing and body handling cost more than a small model's run, so the model routes come
through here: the key, the body's size, the deadline, the reply, and its metrics and log line.
"""

import asyncio
import hmac
import itertools
import logging
import math
import re
import secrets
from collections.abc import Awaitable, Callable, Mapping
from time import perf_counter

from starlette.types import Receive, Scope, Send

from seqserve.data.errors import InputError, brief

from ..engine.scheduler import QueueFullError
from ..engine.served import Served, Timing
from ..process import logs
from ..process.settings import Settings
from ..telemetry import metrics
from .problems import CLIENT_LEFT, HttpError

REQUEST_ID = re.compile(rb"[\w.:=+/-]{1,128}")
WATCH_AFTER_SECONDS = 0.02  # most requests end sooner, and never pay for a watcher
BODIES_IN_MEMORY = 4  # a worker holds this many times `max_body_bytes`, over all requests
SMALL_BODY_BYTES = 64 * 1024
REFUSALS_PER_SECOND = 500
REFUSAL_BURST = 200
REFUSAL_TICK_SECONDS = 0.05

Headers = list[tuple[bytes, bytes]]
Reply = tuple[bytes, Headers]
Handler = Callable[["Exchange"], Awaitable[Reply]]

JSON_HEADERS: Headers = [(b"content-type", b"application/json")]

log = logging.getLogger(__name__)


class Exchange:
    """What a handler reads, and what it leaves for the metrics, the log and the trace."""

    __slots__ = (
        *("body", "body_bytes", "ending", "headers", "id", "items", "route", "scope", "served"),
        *("started", "status", "timing", "watcher"),
    )

    def __init__(self, route: str, scope: Scope) -> None:
        self.started = perf_counter()
        self.route = route
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.id = b""
        self.body = b""
        self.body_bytes = 0
        self.items = 0
        self.served: Served | None = None
        self.timing: Timing | None = None
        self.status = 200
        self.watcher: asyncio.Task[None] | None = None
        self.ending: HttpError | None = None  # why the watcher cancelled it


def check_key(settings: Settings, headers: Mapping[bytes, bytes]) -> None:
    if settings.api_key is None:
        return
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    given = headers.get(b"x-api-key") or (token.strip() if scheme.lower() == b"bearer" else b"")
    if not hmac.compare_digest(given, settings.api_key.get_secret_value().encode()):
        raise HttpError(401, "Send the API key as `Authorization: Bearer KEY` or `X-API-Key: KEY`.")


class Gateway:
    def __init__(self, settings: Settings, trace: Callable[[Exchange], None] | None) -> None:
        self._settings = settings
        self._trace = trace
        self._id_prefix = secrets.token_hex(6).encode()
        self._id_numbers = itertools.count()
        self._held_bytes = 0
        self._next_refusal = 0.0
        self._unwatched: dict[Exchange, tuple[Receive, float, asyncio.Task[None]]] = {}
        self._sweep_is_due = False

    async def serve(self, handler: Handler, call: Exchange, receive: Receive, send: Send) -> None:
        given = call.headers.get(b"x-request-id")
        if given and REQUEST_ID.fullmatch(given):
            call.id = given
        else:
            call.id = b"%s-%x" % (self._id_prefix, next(self._id_numbers))
        try:
            body, headers = await self._answer(handler, call, receive)
        except Exception as error:
            body, headers = await self._refuse(call, as_http_error(error, call))
        served, seconds = call.served, perf_counter() - call.started
        metrics.requests(call.route, served.name if served else "", call.status)[0] += 1
        if call.status != CLIENT_LEFT:
            headers = [*headers, (b"content-length", b"%d" % len(body)), (b"x-request-id", call.id)]
            if timing := call.timing:
                spans = (timing.waiting * 1000, timing.compute * 1000)
                headers.append((b"server-timing", b"queue;dur=%.3f, compute;dur=%.3f" % spans))
            await send({"type": "http.response.start", "status": call.status, "headers": headers})
            await send({"type": "http.response.body", "body": body})
        self._record(call, seconds)  # while the client reads

    async def _answer(self, handler: Handler, call: Exchange, receive: Receive) -> Reply:
        if call.scope["method"] != "POST":
            raise HttpError(405, "This route takes POST. See /docs.", {"allow": "POST"})
        check_key(self._settings, call.headers)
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
            self._held_bytes -= call.body_bytes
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
        limit = self._settings.max_body_bytes
        if call.headers.get(b"content-encoding", b"identity") != b"identity":
            raise HttpError(415, "The body is compressed. Send it without Content-Encoding.")
        size = int(call.headers.get(b"content-length", 0))
        chunks = []
        while size <= limit:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise HttpError(CLIENT_LEFT, "")
            chunks.append(chunk := message.get("body", b""))
            self._held_bytes += len(chunk)
            size = call.body_bytes = call.body_bytes + len(chunk)
            if size > SMALL_BODY_BYTES and self._held_bytes > BODIES_IN_MEMORY * limit:
                raise HttpError(429, "Too many large requests are under way. Try again shortly.")
            if size <= limit and not message.get("more_body"):
                if not size:
                    raise HttpError(400, "The body is empty. See /docs for what it takes.")
                return b"".join(chunks)
        raise HttpError(413, f"The body is over the limit of {limit:,} bytes. Split the request.")

    async def _refuse(self, call: Exchange, error: HttpError) -> Reply:
        call.status, call.timing, call.body = error.status, None, b""
        error.__traceback__ = error.__context__ = None  # their frames hold the parsed body
        if error.status == CLIENT_LEFT:
            return b"", []
        if error.status == 429:
            await self._pace_refusal()
        headers = [(name.encode(), value.encode()) for name, value in error.headers.items()]
        return error.document(call.scope["path"]), headers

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

    def _record(self, call: Exchange, seconds: float) -> None:
        served = call.served
        if served and call.timing:
            served.metrics.total.observe(seconds)
            served.metrics.queue.observe(call.timing.waiting)
        if self._settings.access_log:
            fields = {
                "request_id": call.id.decode(),
                "route": call.route,
                "status": call.status,
                "model": served and served.name,
                "version": served and served.version,
                "items": call.items,
                "ms": round(seconds * 1000, 3),
            }
            logs.emit("info", "request", fields)
        if self._trace:
            self._trace(call)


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


def as_http_error(error: Exception, call: Exchange) -> HttpError:
    if not isinstance(error, HttpError | InputError | QueueFullError):
        fields = {"request_id": call.id.decode()}
        log.error("A request failed.", exc_info=error, extra={"fields": fields})
        return HttpError(500, f"A fault in the service. The log has it as {call.id.decode()}.")
    error.__traceback__ = None
    if isinstance(error, QueueFullError):
        return HttpError(429, "The model's queue is full. Try again shortly.")
    return error if isinstance(error, HttpError) else HttpError(422, str(error))
