"""What surrounds a request to a model: its key, its body, its deadline, its refusal and its log.

This speaks ASGI, since FastAPI's routing and body handling cost more than a small model's run.
"""

import asyncio
import itertools
import logging
import math
import re
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from email.message import Message
from functools import lru_cache
from hashlib import sha256
from http import HTTPStatus
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from starlette.types import Receive, Scope, Send

from seqserve.core.errors import InputError, TooLargeError, quote_value
from seqserve.io.options import TABLE_TYPES

from ..engine import metrics
from ..engine.limits import JSON, NotReadyError, OverloadedError, UnknownModelError
from ..engine.registry import Registry
from ..engine.scheduler import Cores
from ..settings import HttpSettings
from .calls import Call, Handler, Headers, Reply
from .messages import MalformedError, encode
from .tracing import Tracing

if TYPE_CHECKING:
    from ..engine.record import RecordWriter

MEDIA_TYPE = "application/problem+json"
CLIENT_LEFT = 499  # as in nginx: counted and logged, never sent

STATUSES: dict[type[Exception], int] = {  # the first that fits
    MalformedError: 400,
    UnknownModelError: 404,
    TooLargeError: 413,
    InputError: 422,
    OverloadedError: 429,
    NotReadyError: 503,
}
HUGGING_FACE_PATHS = re.compile(r"/(embed|predict|rerank|similarity|info|health|models/.+)?")
# The kinds of error that other protocols' clients know, by status.
OPENAI_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}
TEI_TYPES = {429: "Overloaded", 500: "Backend", 503: "Unhealthy", 504: "Backend"}
EXTRA_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}

log = logging.getLogger(__name__)


class HttpError(Exception):
    def __init__(self, status: int, detail: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.headers = {"content-type": MEDIA_TYPE, **(headers or EXTRA_HEADERS.get(status, {}))}

    def write_document(self, path: str) -> bytes:
        """Writes the problem document, with the cause repeated where this path's clients look."""
        status, detail, title = self.status, self.detail, HTTPStatus(self.status).phrase
        fields = {"type": "about:blank", "title": title, "status": status, "detail": detail}
        if path.startswith("/v1/"):
            kind = "server_error" if status >= 500 else "invalid_request_error"
            named = re.match(r"(\w+)(\[\d+])?: ", detail)
            param, code = named and named[1], OPENAI_CODES.get(status)
            if status == 404 and not path.startswith(("/v1/embeddings", "/v1/models/")):
                code = None
            error = {"message": detail, "type": kind, "param": param, "code": code}
            fields |= {"message": detail, "error": error}
        elif path.startswith("/v2"):
            fields |= {"error": detail}
        elif HUGGING_FACE_PATHS.fullmatch(path):
            fields |= {"error": detail, "error_type": TEI_TYPES.get(status, "Validation")}
        return encode(fields)


def encode_headers(headers: dict[str, str]) -> Headers:
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def to_http_error(error: Exception, request_id: str) -> HttpError:
    """Makes the refusal for any error. One that no input explains is logged, and is a 500."""
    if status := next((code for kind, code in STATUSES.items() if isinstance(error, kind)), None):
        refusal = HttpError(status, str(error))
    elif isinstance(error, HttpError):
        refusal = error
    else:
        log.error("A request failed.", exc_info=error, extra={"fields": {"request_id": request_id}})
        refusal = HttpError(500, f"A fault in the service. The log has it as {request_id}.")
    error.__traceback__ = error.__context__ = None  # their frames hold the parsed body
    return refusal


# API keys


REREAD_SECONDS = 0.25


def read_keys(file: Path) -> list[str]:
    try:
        lines = [line.strip() for line in file.read_text("utf-8-sig").splitlines()]
    except (OSError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8")
        raise InputError(f"The key file {file} cannot be read: {cause}.") from None
    if keys := [line for line in lines if line and not line.startswith("#")]:
        return keys
    raise InputError(f"The key file {file} holds no key. Put one on each line.")


class Keys:
    """Checks keys by their digests, so that the time of a look-up says nothing about a key."""

    def __init__(self, settings: HttpSettings) -> None:
        self._fixed = [settings.api_key.get_secret_value()] if settings.api_key else []
        self._file = settings.api_key_file
        self.required = bool(self._fixed or self._file)
        self._read_at = perf_counter()
        self._use(read_keys(self._file) if self._file else [])

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        if not self.required:
            return
        if self._file and perf_counter() > self._read_at + REREAD_SECONDS:
            self._reread(self._file)
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        bearer = token.strip() if scheme.lower() == b"bearer" else b""
        if sha256(headers.get(b"x-api-key") or bearer).digest() not in self._digests:
            raise HttpError(
                401, "Send the API key as `Authorization: Bearer KEY` or `X-API-Key: KEY`."
            )

    def _reread(self, file: Path) -> None:
        """Reads the key file again. One that is gone or empty revokes its keys."""
        self._read_at = perf_counter()
        try:
            listed = read_keys(file)
        except InputError as error:
            if self._listed:
                log.error("%s Its keys are refused until then.", error)
                self._use([])
            return
        if listed != self._listed:
            log.info("The key file now holds %d key(s).", len(listed))
            self._use(listed)

    def _use(self, listed: list[str]) -> None:
        self._listed = listed
        self._digests = {sha256(key.encode()).digest() for key in self._fixed + listed}


# Content-Type, Content-Encoding and Accept


CODECS = {b"deflate": "deflate", b"gzip": "gzip", b"x-gzip": "gzip", b"zstd": "zstd"}


def parse_media_type(header: str) -> tuple[str, Message]:
    """Gives a media type in lower case, and a message that has its parameters."""
    message = Message()
    message["content-type"] = header
    return header.partition(";")[0].strip().lower(), message


@lru_cache(maxsize=64)
def parse_content_type(header: bytes) -> tuple[str, str | None]:
    """Gives the media type and the charset."""
    media_type, message = parse_media_type(header[:256].decode("latin-1"))
    return media_type, message.get_content_charset()


@lru_cache(maxsize=64)
def choose_table_type(header: bytes) -> str | None:
    """Gives a table's media type, if Accept prefers one to JSON. Of equals, the first listed."""
    weights: dict[str, float] = {}
    for choice in header[:2048].decode("latin-1").split(","):
        media_type, message = parse_media_type(choice)
        weight = str(message.get_param("q", "1"))
        weights[media_type] = float(weight) if weight.replace(".", "", 1).isdecimal() else 0
    weights.setdefault(JSON, weights.get("application/*", weights.get("*/*", 0)))
    if weights.keys().isdisjoint(TABLE_TYPES):
        return None
    from seqserve.io.writing import BY_MEDIA_TYPE

    offered = (each for each in weights if each == JSON or each in BY_MEDIA_TYPE)
    best = max(offered, key=weights.__getitem__)
    return best if best != JSON and weights[best] else None


def choose_codec(header: bytes) -> str | None:
    if (name := header.strip().lower()) not in (*CODECS, b"identity"):
        shown = quote_value(header.decode("latin-1"))
        fix = "Send deflate, gzip or zstd, or leave it out."
        raise HttpError(415, f"Content-Encoding is {shown}. {fix}")
    return CODECS.get(name)


def unpack_body(packed: bytes, codec: str, limit: int) -> bytes:
    """Decompresses a body, and stops as soon as it passes the limit. This blocks."""
    import pyarrow as pa

    reader = "gzip" if codec == "deflate" else codec  # Arrow's takes either header
    try:
        body = pa.input_stream(pa.py_buffer(packed), compression=reader).read_buffer(limit + 1)
    except OSError as error:
        raise HttpError(400, f"The body is not valid {codec} ({error}).") from None
    if len(body) > limit:
        raise make_size_error(limit, "Unpacked, the body")
    return bytes(body)


def make_size_error(limit: int, what: str = "The body") -> HttpError:
    return HttpError(413, f"{what} is over the limit of {limit:,} bytes. Split the request.")


# The request, from its head to its reply


WATCH_AFTER_SECONDS = 0.02  # most requests end sooner, and never pay for a watcher
BODIES_IN_MEMORY = 4  # a worker holds this many of the largest body, over requests and replies
SMALL_BODY_BYTES = 64 * 1024
SENT_BYTES = 2**20  # of a reply at once
REFUSALS_PER_SECOND = 500
REFUSAL_BURST = 200
REFUSAL_TICK_SECONDS = 0.05

REQUEST_ID = re.compile(rb"[\w.:=+/-]{1,128}")
START, BODY = "http.response.start", "http.response.body"

Log = Callable[[str, str, dict[str, Any]], None]  # takes a level, a message and further fields


class Gateway:
    """What the requests of one worker share, over HTTP and gRPC."""

    def __init__(self, settings: HttpSettings, access_log: Log | None, cores: Cores) -> None:
        """Loads and warms the first models, so that it is ready when it exists. This blocks."""
        self.settings = settings
        self._tracing = Tracing() if settings.traces else None
        self.keys = Keys(settings)
        self.record: RecordWriter | None = None
        if settings.record:
            from ..engine import record  # it loads the drivers

            self.record = record.RecordWriter(settings)
        self.registry = Registry(settings, cores)
        self._access_log = access_log
        self._id_prefix, self._id_numbers = secrets.token_hex(6).encode(), itertools.count()
        self._held_bytes = 0
        self._most_bytes = BODIES_IN_MEMORY * settings.body_limit(table=True)
        self._unpacker = ThreadPoolExecutor(1, "unpack")
        self._next_refusal = 0.0
        self._unwatched: dict[Call, tuple[Receive, float, asyncio.Task[None]]] = {}
        self._sweep_is_due = False

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Follows the models folder and writes the record, for as long as the block lasts."""
        reloading = asyncio.create_task(self.registry.keep_fresh())
        metrics.WORKERS.cells()[0] = 1
        writing = asyncio.create_task(self.record.keep_writing()) if self.record else None
        yield
        reloading.cancel()
        if self.record and writing:
            writing.cancel()
            await self.record.drain()
        if self._tracing:
            self._tracing.close()

    def begin_call(self, route: str, method: str, headers: dict[bytes, bytes]) -> Call:
        id = headers.get(b"x-request-id")
        if not (id and REQUEST_ID.fullmatch(id)):
            id = b"%s-%x" % (self._id_prefix, next(self._id_numbers))
        return Call(self.registry, route, method, headers, id)

    def count_call(self, call: Call) -> float:
        """Counts a request before its reply leaves, and gives its seconds."""
        labels = call.route, call.model or "", call.version or "", call.status
        metrics.REQUESTS.cells(*labels)[0] += 1
        return perf_counter() - call.started

    def end_call(self, call: Call, seconds: float) -> None:
        """Records the rest, which can be done while the client reads."""
        if (outcome := call.outcome) and (loaded := call.loaded):
            call.items = outcome.items
            metrics.TOTAL.observe(seconds, loaded.name, loaded.version)
            metrics.QUEUE.observe(outcome.timing.waiting, loaded.name)
            if self.record and call.status == 200 and call.headers.get(b"seqserve-record") != b"no":
                self.record.add(loaded, outcome, call.id.decode())
        if self._access_log:
            fields = {
                "request_id": call.id.decode(),
                "route": call.route,
                "status": call.status,
                "model": call.model,
                "version": call.version,
                "items": call.items,
                "ms": round(seconds * 1000, 3),
            }
            self._access_log("info", "request", fields)
        if self._tracing:
            self._tracing.record(call)
        call.loaded = call.outcome = None

    async def serve(
        self, handler: Handler, route: str, path: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        call = self.begin_call(route, scope["method"], dict(scope["headers"]))
        call.query = scope["query_string"]
        try:
            body, headers = await self._answer(handler, call, receive)
            if len(body) > SMALL_BODY_BYTES and self._held_bytes > self._most_bytes:
                raise OverloadedError("Too many large replies are under way. Try again shortly.")
        except Exception as error:
            body, headers = await self._refuse(call, path, to_http_error(error, call.id.decode()))
        seconds, size = self.count_call(call), len(body)
        if call.status != CLIENT_LEFT:
            headers = [*headers, (b"content-length", b"%d" % size), (b"x-request-id", call.id)]
            if outcome := call.outcome:
                spans = (outcome.timing.waiting * 1000, outcome.timing.compute * 1000)
                headers.append((b"server-timing", b"queue;dur=%.3f, compute;dur=%.3f" % spans))
            self._held_bytes += size
            try:
                await send({"type": START, "status": call.status, "headers": headers})
                for start in range(0, size, SENT_BYTES):  # each part waits for the client
                    stop = start + SENT_BYTES
                    await send({"type": BODY, "body": body[start:stop], "more_body": stop < size})
            finally:
                self._held_bytes -= size
        self.end_call(call, seconds)

    async def _answer(self, handler: Handler, call: Call, receive: Receive) -> Reply:
        if call.method != "POST":
            raise HttpError(405, "This route takes POST. See /docs.", {"allow": "POST"})
        self.keys.check(call.headers)
        timeout = self._read_timeout(call.headers.get(b"x-request-timeout"))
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
            self._held_bytes -= call.size
            call.body = b""
            self._unwatched.pop(call, None)
            if call.watcher:
                call.watcher.cancel()
                call.watcher = call.ending = None

    def _sweep(self) -> None:
        """Gives a watcher to each request that has lasted. One timer serves them all."""
        lasting = perf_counter() - WATCH_AFTER_SECONDS
        for call in [call for call in self._unwatched if call.started <= lasting]:
            call.watcher = asyncio.create_task(watch_call(call, *self._unwatched.pop(call)))
        self._sweep_is_due = bool(self._unwatched)
        if self._sweep_is_due:
            asyncio.get_running_loop().call_later(WATCH_AFTER_SECONDS, self._sweep)

    def _read_timeout(self, given: bytes | None) -> float:
        if given is None:
            return self.settings.timeout
        if not re.fullmatch(rb"\d*\.?\d+", given[:32]) or not float(given[:32]):
            shown = quote_value(given.decode("latin-1"))
            raise HttpError(400, f"X-Request-Timeout is {shown}. It takes seconds, such as 0.5.")
        return min(float(given[:32]), self.settings.timeout)

    async def _read_body(self, call: Call, receive: Receive) -> bytes:
        if (stated := call.headers.get(b"content-type")) is not None:
            call.media_type, call.charset = parse_content_type(stated)
        limit = self.settings.body_limit(table=call.media_type in TABLE_TYPES)
        encoding = call.headers.get(b"content-encoding")
        codec = encoding and choose_codec(encoding)
        if int(call.headers.get(b"content-length", 0)) > limit:
            raise make_size_error(limit)
        chunks, more = [], True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise HttpError(CLIENT_LEFT, "")
            chunks.append(message.get("body", b""))
            self._hold(call, len(chunks[-1]))
            if call.size > limit:
                raise make_size_error(limit)
            more = message.get("more_body", False)
        body = b"".join(chunks)
        if body and codec:
            loop = asyncio.get_running_loop()
            body = await loop.run_in_executor(self._unpacker, unpack_body, body, codec, limit)
            self._hold(call, len(body) - call.size)
        if not body:
            raise HttpError(400, "The body is empty. See /docs for what it takes.")
        return body

    def _hold(self, call: Call, size: int) -> None:
        self._held_bytes += size
        call.size += size
        if call.size > SMALL_BODY_BYTES and self._held_bytes > self._most_bytes:
            raise OverloadedError("Too many large requests are under way. Try again shortly.")

    async def _refuse(self, call: Call, path: str, error: HttpError) -> Reply:
        call.status, call.outcome = error.status, None
        if error.status == CLIENT_LEFT:
            return b"", []
        if error.status == 429:
            await self._pace_refusal()
        return error.write_document(path), encode_headers(error.headers)

    async def _pace_refusal(self) -> None:
        """Holds back refusals past a rate, for at most `Retry-After`.

        Clients that retry in a tight loop would otherwise take the CPU from the model. Those that
        wait leave in groups, which costs less than waking for each.
        """
        now = perf_counter()
        earliest = now - REFUSAL_BURST / REFUSALS_PER_SECOND
        turn = max(self._next_refusal, earliest) + 1 / REFUSALS_PER_SECOND
        self._next_refusal = min(turn, now + 1)
        if self._next_refusal > now:
            tick = math.ceil(self._next_refusal / REFUSAL_TICK_SECONDS) * REFUSAL_TICK_SECONDS
            await asyncio.sleep(tick - now)


async def watch_call(
    call: Call, receive: Receive, timeout: float, task: asyncio.Task[None]
) -> None:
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
