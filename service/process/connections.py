"""A worker's sockets: binding the port, accepting connections, and speaking HTTP/1.1 on them.

httptools parses, and `Connection` hands each request to the application as ASGI. A general server
such as uvicorn spends a task, a timer, an event and two writes on each request, which cost more
than a small model's answer. It also has no way to hang up on a client that stalls.
"""

import asyncio
import logging
import resource
import socket
import sys
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from operator import attrgetter
from time import monotonic
from typing import cast
from urllib.parse import unquote

import httptools
from starlette.types import ASGIApp, Message, Scope

from seqserve.core.errors import InputError

from ..http.calls import Headers
from ..http.gateway import HttpError
from ..settings import Settings

MAX_HEAD_BYTES = 64 * 1024
MAX_UNREAD_BYTES = 64 * 1024  # of a body, before the connection stops reading
KEEP_ALIVE_SECONDS = 75  # longer than a proxy's usual 60, so that the proxy closes first
STATUS_LINES = {each.value: f"HTTP/1.1 {each.value} {each.phrase}".encode() for each in HTTPStatus}
ASGI = {"version": "3.0", "spec_version": "2.3"}

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Shared:
    """What the connections of one worker have in common."""

    app: ASGIApp
    connections: set["Connection"] = field(default_factory=set)
    date: bytes = b""  # for the header
    closing: bool = False  # each reply closes its connection


class Request:
    """One request on a connection, with ASGI's `receive` and `send`."""

    __slots__ = (
        *("chunks", "connection", "expects_continue", "head", "is_answered", "is_whole"),
        *("keeps_alive", "scope", "unread"),
    )

    def __init__(
        self, connection: "Connection", scope: Scope, keeps_alive: bool, expects_continue: bool
    ) -> None:
        self.connection = connection
        self.scope = scope
        self.keeps_alive = keeps_alive
        self.expects_continue = expects_continue
        self.chunks: list[bytes] | None = []  # None once the application has the whole body
        self.unread = 0
        self.is_whole = self.is_answered = False
        self.head = b""  # of the reply, which leaves with its body in one write

    async def receive(self) -> Message:
        connection = self.connection
        while not (self.is_answered or connection.is_lost):
            if self.chunks or (self.is_whole and self.chunks is not None):
                body, more = b"".join(self.chunks), not self.is_whole
                self.chunks, self.unread = [] if more else None, 0
                return {"type": "http.request", "body": body, "more_body": more}
            if self.expects_continue and not self.is_whole:
                self.expects_continue = False
                connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await connection.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        connection = self.connection
        if message["type"] == "http.response.start":
            self.head = self._write_head(message["status"], message.get("headers", ()))
            return
        while connection.is_backed_up and not connection.is_lost:
            await connection.wait()
        body = b"" if self.scope["method"] == "HEAD" else message.get("body", b"")
        connection.write(self.head + body)
        self.head, self.is_answered = b"", not message.get("more_body")

    def _write_head(self, status: int, headers: Headers) -> bytes:
        shared = self.connection.shared
        lines = [STATUS_LINES[status], b"date: " + shared.date, *map(b": ".join, headers)]
        head = b"\r\n".join(lines)
        if not head.count(b"\r") == head.count(b"\n") == len(lines) - 1:
            raise ValueError("A header of the reply holds a line break.")
        has_end = b"\ncontent-length:" in head or status == 304  # or it ends with its connection
        is_held = self.expects_continue and not self.is_whole  # that body may never come
        self.keeps_alive &= has_end and not (is_held or shared.closing)
        return head + (b"\r\n\r\n" if self.keeps_alive else b"\r\nconnection: close\r\n\r\n")


class Connection(asyncio.Protocol):
    """Reads requests as they come, and answers them in order, all in one task."""

    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        self.heard = monotonic()  # when the client last sent or read anything
        self.is_lost = self.is_backed_up = False
        self._parser = self._make_parser()
        self._requests: deque[Request] = deque()  # the first is being answered
        self._arriving: Request | None = None  # its body is not yet whole
        self._url = b""
        self._headers: Headers = []
        self._in_message = self._expects_continue = self._is_paused = False
        self._head_bytes = self._replies = 0
        self._waiters: list[asyncio.Future[None]] = []
        self._awaited: Hashable = None
        self._awaited_since = self.heard

    def _make_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # that is never answered
        return parser

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._loop = cast(asyncio.Transport, transport), asyncio.get_running_loop()
        self.shared.connections.add(self)
        self._task = self._loop.create_task(self._serve())

    def connection_lost(self, error: Exception | None) -> None:
        self.is_lost = True
        self._wake()

    def pause_writing(self) -> None:
        self.is_backed_up = True

    def resume_writing(self) -> None:
        self.is_backed_up = False
        self._wake()

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def wait(self) -> asyncio.Future[None]:
        """Waits for the client to send, read or leave."""
        if self._is_paused and self._can_read() and not self._transport.is_closing():
            self._is_paused = False
            self._transport.resume_reading()
        self._waiters.append(waiter := self._loop.create_future())
        return waiter

    def _wake(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).cancelled():
                waiter.set_result(None)

    def _can_read(self) -> bool:
        requests = self._requests
        return not requests or (len(requests) == 1 and requests[0].unread <= MAX_UNREAD_BYTES)

    async def _serve(self) -> None:
        requests, app = self._requests, self.shared.app
        try:
            while not self.is_lost:
                if not requests or self._transport.is_closing():
                    await self.wait()
                    continue
                request = requests[0]
                try:
                    await app(request.scope, request.receive, request.send)
                except Exception:
                    log.exception("A request failed.")
                if not (request.is_answered and request.keeps_alive):
                    self._transport.close()
                self._replies += 1
                requests.popleft()
                if requests:  # a client that sends many at once must not hold the event loop
                    await asyncio.sleep(0)
        finally:
            self.shared.connections.discard(self)
            self.abort()
            del self._parser  # it points back at this

    # Reading

    def data_received(self, data: bytes) -> None:
        self.heard = monotonic()
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            return self._read_without_upgrade(data[offer.args[0] :])
        except httptools.HttpParserError:
            return self._hang_up(HttpError(400, "The request is not valid HTTP/1.1."))
        if self._head_bytes > MAX_HEAD_BYTES:
            return self._hang_up(HttpError(431, f"The headers pass {MAX_HEAD_BYTES:,} bytes."))
        if not self._can_read():
            self._is_paused = True
            self._transport.pause_reading()
        return self._wake()

    def on_message_begin(self) -> None:
        self._url, self._headers, self._head_bytes = b"", [], 0
        self._in_message, self._expects_continue = True, False

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._arriving is None:  # trailers are dropped
            self._headers.append(header := (name.lower(), value.rstrip(b" \t")))
            if header[0] == b"expect":
                self._expects_continue = header[1].lower() == b"100-continue"

    def on_headers_complete(self) -> None:
        parser, self._head_bytes = self._parser, 0
        if parser.should_upgrade():
            return
        url, version = httptools.parse_url(self._url), parser.get_http_version()
        path = url.path.decode("ascii")
        scope = {
            "type": "http",
            "asgi": ASGI,
            "http_version": version,
            "scheme": "http",
            "method": parser.get_method().decode(),
            "path": unquote(path) if "%" in path else path,
            "raw_path": url.path,
            "query_string": url.query or b"",
            "headers": self._headers,
        }
        keeps_alive = version != "1.0" and parser.should_keep_alive()
        self._arriving = Request(self, scope, keeps_alive, self._expects_continue)
        self._requests.append(self._arriving)

    def on_body(self, chunk: bytes) -> None:
        self._head_bytes = 0
        if (request := self._arriving) and not request.is_answered and request.chunks is not None:
            request.chunks.append(chunk)
            request.unread += len(chunk)

    def on_message_complete(self) -> None:
        if self._arriving:
            self._arriving.is_whole = True
        self._arriving, self._in_message = None, False

    def _read_without_upgrade(self, rest: bytes) -> None:
        """Reads a request as HTTP/1.1, though it offers HTTP/2, as Java's and curl's may."""
        headers = [b"%s: %s\r\n" % header for header in self._headers if header[0] != b"upgrade"]
        if len(headers) == len(self._headers):  # CONNECT
            self._hang_up(HttpError(400, "This is not a proxy."))
        else:
            start = b"%s %s HTTP/1.1\r\n" % (self._parser.get_method(), self._url)
            self._parser = self._make_parser()
            self.data_received(b"".join([start, *headers, b"\r\n", rest]))

    # Ending

    @property
    def working(self) -> bool:
        """Whether the next move is the service's."""
        return self._awaits() is None

    def _awaits(self) -> tuple[object, ...] | None:
        """What the client owes, in a form that changes when it makes progress."""
        if self.is_lost:
            return None
        if unsent := self._transport.get_write_buffer_size():
            return "reading", self._replies, unsent
        if self._requests:
            is_owed = not (self._requests[0].is_whole or self._is_paused)
            return ("body", self.heard) if is_owed else None
        # More bytes of a head are no progress.
        return "head" if self._in_message or not self._replies else "next", self._replies

    def end_if_stalled(self, patience: float) -> None:
        """Closes the connection if its client has made no progress for `patience` seconds."""
        awaited, now = self._awaits(), monotonic()
        if awaited is None or awaited != self._awaited:
            self._awaited, self._awaited_since = awaited, now
            if awaited and awaited[0] == "reading":
                self.heard = now
        elif now - self._awaited_since > (KEEP_ALIVE_SECONDS if awaited[0] == "next" else patience):
            if awaited[0] == "reading" or not self._in_message:
                self.abort()
            else:
                self._hang_up(HttpError(408, f"The request stalled for {patience:g} s."))

    def retire(self) -> None:
        """Closes after the reply that is under way, if there is one."""
        if self._requests:
            self._requests[0].keeps_alive = False
        else:
            self._transport.close()

    def abort(self) -> None:
        """Closes at once, and drops what is unsent."""
        self._transport.abort()

    def _hang_up(self, error: HttpError) -> None:
        body = error.write_document("")
        headers = error.headers | {"content-length": str(len(body)), "connection": "close"}
        lines = "".join(f"\r\n{name}: {value}" for name, value in headers.items())
        self.write(STATUS_LINES[error.status] + lines.encode() + b"\r\n\r\n" + body)
        self._transport.close()


# Accepting connections


SPARE_FILES = 64  # descriptors for models, metrics and the page
QUIET_SECONDS = 0.25  # a client heard since then is never closed to make room
PAUSE_SECONDS = 0.02
CLOSED_SHARE = 16  # one in this many connections is closed at a time, so that sorting them is rare


def connection_limit(settings: Settings) -> int:
    """The most connections on one port. HTTP and gRPC share the process's file descriptors."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        return settings.max_connections
    ports = 1 if settings.grpc_port is None else 2
    return max(1, min(settings.max_connections, (files - SPARE_FILES) // ports))


class Listener:
    def __init__(self, listening: socket.socket, settings: Settings, shared: Shared) -> None:
        self._socket = listening
        self._protocol = partial(Connection, shared)
        self._connections = shared.connections
        self._connecting: set[asyncio.Task[object]] = set()
        self._limit = connection_limit(settings)
        self._patience = settings.client_seconds

    @property
    def count(self) -> int:
        return len(self._connections) + len(self._connecting)

    def listen(self) -> None:
        if self._socket.fileno() >= 0:
            asyncio.get_running_loop().add_reader(self._socket, self._accept)

    def close(self) -> None:
        """Takes the connections that the kernel has already accepted."""
        asyncio.get_running_loop().remove_reader(self._socket)
        self._accept()
        self._socket.close()

    def end_stalled(self) -> None:
        for connection in list(self._connections):
            connection.end_if_stalled(self._patience)

    def _accept(self) -> None:
        """Takes every waiting connection. libuv takes one for each turn of the loop, and under
        load the last of a thousand would wait for many seconds."""
        loop = asyncio.get_running_loop()
        if self.count >= self._limit:
            return self._make_room()
        while self.count < self._limit:
            try:
                accepted, _ = self._socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                break
            except OSError as error:  # out of file descriptors
                log.error("Connections cannot be accepted for now: %s", error)
                return self._make_room()
            task = loop.create_task(loop.connect_accepted_socket(self._protocol, accepted))
            self._connecting.add(task)
            task.add_done_callback(self._connecting.discard)
        return None

    def _make_room(self) -> None:
        """Closes those whose clients have been quiet for longest. New ones wait meanwhile."""
        long_ago = monotonic() - QUIET_SECONDS
        quiet = [each for each in self._connections if each.heard < long_ago and not each.working]
        for each in sorted(quiet, key=attrgetter("heard"))[: 1 + self._limit // CLOSED_SHARE]:
            each.abort()
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._socket)
        loop.call_later(PAUSE_SECONDS, self.listen)


# The sockets that the supervisor holds for its workers


BACKLOG = 4096
LINUX = sys.platform == "linux"


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bind(host: str, port: int, count: int, flag: str) -> list[socket.socket]:
    """Sockets that share one port. `flag` is the one that chose it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # Bound without SO_REUSEPORT first, which fails if another server has the port.
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
            address = probe.getsockname()
        bound = [socket.socket(family) for _ in range(count)]
        for each in bound:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            if family == socket.AF_INET6:
                each.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            each.bind(address)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --host or {flag}."
        ) from None
    return bound


def listen(host: str, port: int, count: int) -> list[socket.socket]:
    """A socket for each worker. Linux spreads connections evenly over them, where one shared
    socket would give most to whichever worker woke first."""
    listeners = bind(host, port, count if LINUX else 1, "--port")
    listeners += [listeners[0].dup() for _ in range(count - len(listeners))]
    for listener in listeners:
        listener.listen(BACKLOG)
        listener.setblocking(False)
    return listeners
