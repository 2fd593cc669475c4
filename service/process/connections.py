"""A worker's sockets: binding the port, accepting connections, and speaking HTTP/1.1 on them.

httptools parses, and `Connection` hands each request to the application as ASGI. A general server
such as uvicorn spends a task, a timer, an event and two writes on each request, which under load
add 14 to 20% to a small request's CPU. It also has no way to hang up on a client that stalls.
"""

import asyncio
import logging
import resource
import socket
import sys
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from email.utils import formatdate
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
from ..http.gateway import HttpError, encode_headers
from ..settings import Settings

MAX_HEAD_BYTES = 64 * 1024
MAX_UNREAD_BYTES = 64 * 1024  # of a body, before the connection stops reading
KEEP_ALIVE_SECONDS = 75  # longer than a proxy's usual 60, so that the proxy closes first
STATUS_LINES = {each.value: f"HTTP/1.1 {each.value} {each.phrase}".encode() for each in HTTPStatus}
ASGI = {"version": "3.0", "spec_version": "2.3"}

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Request:
    """One request on a connection, with ASGI's `receive` and `send`."""

    connection: "Connection"
    scope: Scope
    keeps_alive: bool = False
    expects_continue: bool = False
    chunks: list[bytes] | None = field(default_factory=list)  # None once all have been handed on
    unread: int = 0
    is_whole: bool = False
    refusal: HttpError | None = None  # why it will never be whole
    head: bytes | None = None  # of the reply, which leaves with its body in one write
    is_answered: bool = False

    async def receive(self) -> Message:
        connection = self.connection
        while not (self.is_answered or self.refusal or connection.is_lost):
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
        connection.write((self.head or b"") + body)
        self.head, self.is_answered = b"", not message.get("more_body")

    async def send_refusal(self, error: HttpError) -> None:
        body = error.write_document("")
        headers = encode_headers(error.headers | {"content-length": str(len(body))})
        self.head = self._write_head(error.status, headers)
        await self.send({"type": "http.response.body", "body": body})

    def _write_head(self, status: int, headers: Headers) -> bytes:
        server = self.connection.server
        lines = [STATUS_LINES[status], b"date: " + server.date, *map(b": ".join, headers)]
        head = b"\r\n".join(lines)
        if not head.count(b"\r") == head.count(b"\n") == len(lines) - 1:
            raise ValueError("A header of the reply holds a line break.")
        has_end = b"\ncontent-length:" in head or status == 304  # or it ends with its connection
        is_held = self.expects_continue and not self.is_whole  # that body may never come
        self.keeps_alive &= has_end and not (is_held or server.closing)
        return head + (b"\r\n\r\n" if self.keeps_alive else b"\r\nconnection: close\r\n\r\n")


class Connection(asyncio.Protocol):
    """Reads requests as they come, and answers them in order, all in one task."""

    def __init__(self, server: "Server") -> None:
        self.server = server
        self.heard = monotonic()  # when the client last sent or read anything
        self.is_lost = self.is_backed_up = False
        self._parser = self._make_parser()
        self._requests: deque[Request] = deque()  # the first is being answered
        self._arriving: Request | None = None  # its body is not yet whole
        self._url = b""
        self._headers: Headers = []
        self._in_message = self._expects_continue = self._is_paused = False
        self._is_deaf = False  # whatever else the client sends is dropped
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
        self.server.connections.add(self)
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
        requests, app = self._requests, self.server.app
        try:
            while not self.is_lost:
                if not requests or self._transport.is_closing():
                    await self.wait()
                    continue
                request = requests[0]
                try:
                    if not request.refusal:
                        await app(request.scope, request.receive, request.send)
                except Exception:
                    log.exception("A request failed.")
                if request.refusal and request.head is None:
                    await request.send_refusal(request.refusal)
                self._replies += 1
                requests.popleft()
                if not (request.is_answered and request.keeps_alive):
                    self._close()
                elif requests:  # a client that sends many at once must not hold the event loop
                    await asyncio.sleep(0)
        finally:
            self.server.connections.discard(self)
            self.abort()
            del self._parser  # it points back at this

    # Reading

    def data_received(self, data: bytes) -> None:
        if self._is_deaf:
            return
        self.heard = monotonic()
        self._head_bytes += len(data)
        while data:
            data = self._parse(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(HttpError(431, f"The headers pass {MAX_HEAD_BYTES:,} bytes."))
        if not self._can_read():
            self._is_paused = True
            self._transport.pause_reading()
        self._wake()

    def _parse(self, data: bytes) -> bytes:
        """Feeds the parser, and gives what must be parsed again.

        The parser stops at an offer of HTTP/2, which Java and curl may make. That request is then
        read again without its offer.
        """
        parser = self._parser
        try:
            parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(HttpError(400, "The request is not valid HTTP/1.1."))
        except httptools.HttpParserUpgrade as offer:
            headers = [b": ".join(each) for each in self._headers if each[0] != b"upgrade"]
            if len(headers) < len(self._headers):  # or else it is a CONNECT
                version = parser.get_http_version().encode()
                start = b"%s %s HTTP/%s" % (parser.get_method(), self._url, version)
                self._parser = self._make_parser()
                return b"\r\n".join([start, *headers, b"", data[offer.args[0] :]])
            self._refuse(HttpError(400, "This is not a proxy."))
        return b""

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
        raw_path = url.path or b"/"
        path = raw_path.decode("ascii")
        scope = {
            "type": "http",
            "asgi": ASGI,
            "http_version": version,
            "scheme": "http",
            "method": parser.get_method().decode(),
            "path": unquote(path) if "%" in path else path,
            "raw_path": raw_path,
            "query_string": url.query or b"",
            "headers": self._headers,
        }
        self._arriving = Request(self, scope)
        if version != "1.0":  # which has neither of these
            self._arriving.keeps_alive = parser.should_keep_alive()
            self._arriving.expects_continue = self._expects_continue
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

    # Ending

    def find_awaited(self) -> tuple[object, ...] | None:
        """Says what the client owes, in a form that changes when it makes progress.

        None means that the next move is the service's.
        """
        if self.is_lost:
            return None
        if unsent := self._transport.get_write_buffer_size():
            return "reading", self._replies, unsent
        if self._requests:
            is_owed = not (self._requests[0].is_whole or self._is_paused)
            return ("body", self.heard) if is_owed else None
        is_between = self._replies and not (self._in_message or self._is_deaf)
        # More bytes of a head are no progress.
        return "next" if is_between else "head", self._replies

    def end_if_stalled(self, patience: float) -> None:
        """Closes the connection if its client has made no progress for `patience` seconds."""
        awaited, now = self.find_awaited(), monotonic()
        if awaited is None or awaited != self._awaited:
            self._awaited, self._awaited_since = awaited, now
            if awaited and awaited[0] == "reading":
                self.heard = now
        elif now - self._awaited_since > (KEEP_ALIVE_SECONDS if awaited[0] == "next" else patience):
            if awaited[0] == "reading" or self._is_deaf or not self._in_message:
                self.abort()
            else:
                self._refuse(HttpError(408, f"The request stalled for {patience:g} s."))

    def retire(self) -> None:
        """Closes after the reply that is under way, if there is one."""
        if self._requests:
            self._requests[0].keeps_alive = False
        else:
            self._transport.close()

    def abort(self) -> None:
        """Closes at once, and drops what is unsent."""
        self._transport.abort()

    def _refuse(self, error: HttpError) -> None:
        """Stops reading. The arriving request gets the error in its turn, and is the last."""
        if self._is_deaf:
            return
        request, self._is_deaf = self._arriving, True
        self._in_message = error.status != 408  # a client that has not stalled may still be sending
        if request is None:
            self._requests.append(request := Request(self, {"method": "GET"}))
        request.refusal, request.keeps_alive = error, False
        if not self._requests:  # it was answered before its body ended
            self._close()
        self._wake()

    def _close(self) -> None:
        """Closes once the replies have left, or waits for a client that is still sending to close.

        Closing with unread bytes resets the connection, and the client may then lose its reply.
        """
        is_sending = self._in_message or bool(self._requests)
        self._is_deaf = True
        self._requests.clear()
        if is_sending and not (self.server.closing or self._transport.is_closing()):
            self._transport.write_eof()
        else:
            self._transport.close()


# Accepting connections


SPARE_FILES = 64  # descriptors for models, metrics and the page
QUIET_SECONDS = 0.25  # a client heard since then is never closed to make room
PAUSE_SECONDS = 0.02
LAST_CALL_SECONDS = 0.5  # for a request that is already on its way over an open connection
CLOSED_SHARE = 16  # one in this many connections is closed at a time, so that sorting them is rare


def limit_connections(settings: Settings) -> int:
    """Gives the most connections on one port. HTTP and gRPC share the file descriptors."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        return settings.max_connections
    ports = 1 if settings.grpc_port is None else 2
    return max(1, min(settings.max_connections, (files - SPARE_FILES) // ports))


class Server:
    """One worker's socket and its connections."""

    def __init__(self, app: ASGIApp, listening: socket.socket, settings: Settings) -> None:
        self.app = app
        self.connections: set[Connection] = set()
        self.date = b""  # for the header
        self.closing = False  # each reply closes its connection
        self.limit = limit_connections(settings)
        self._socket = listening
        self._settings = settings
        self._connecting: set[asyncio.Task[object]] = set()

    @property
    def count(self) -> int:
        return len(self.connections) + len(self._connecting)

    def listen(self) -> None:
        if not self.closing:
            asyncio.get_running_loop().add_reader(self._socket, self._accept)

    def sweep(self) -> None:
        """Renews the date, and ends the connections that have stalled."""
        self.date = formatdate(usegmt=True).encode()
        for connection in list(self.connections):
            connection.end_if_stalled(self._settings.client_seconds)

    async def drain(self) -> None:
        """Closes the port, and answers every connection that was accepted, by the kernel too."""
        self.closing = True
        asyncio.get_running_loop().remove_reader(self._socket)
        self._accept()
        self._socket.close()
        await self._wait_for_connections(LAST_CALL_SECONDS)
        for connection in list(self.connections):
            connection.retire()
        await self._wait_for_connections(self._settings.timeout + 1)

    async def _wait_for_connections(self, seconds: float) -> None:
        deadline = monotonic() + seconds
        while self.count and monotonic() < deadline:
            await asyncio.sleep(PAUSE_SECONDS)

    def _accept(self) -> None:
        """Takes every waiting connection.

        libuv takes one in each turn of the loop, so under load the last would wait for seconds.
        """
        loop = asyncio.get_running_loop()
        if self.count >= self.limit:
            return self._make_room()
        while self.count < self.limit:
            try:
                accepted, _ = self._socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                break
            except OSError as error:  # out of file descriptors
                log.error("Connections cannot be accepted for now: %s", error)
                return self._make_room()
            task = loop.create_task(
                loop.connect_accepted_socket(partial(Connection, self), accepted)
            )
            self._connecting.add(task)
            task.add_done_callback(self._connecting.discard)
        return None

    def _make_room(self) -> None:
        """Closes those whose clients have been quiet for longest. New ones wait meanwhile."""
        long_ago = monotonic() - QUIET_SECONDS
        quiet = [each for each in self.connections if each.heard < long_ago and each.find_awaited()]
        for each in sorted(quiet, key=attrgetter("heard"))[: 1 + self.limit // CLOSED_SHARE]:
            each.abort()
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._socket)
        loop.call_later(PAUSE_SECONDS, self.listen)


# The sockets that the supervisor holds for its workers


BACKLOG = 4096
LINUX = sys.platform == "linux"


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bind(host: str, port: int, count: int, flag: str) -> list[socket.socket]:
    """Binds sockets that share one port. `flag` is the one that chose it."""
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
    """Opens a socket for each worker.

    Linux spreads connections evenly over them. One would give most to the worker that woke first.
    """
    listeners = bind(host, port, count if LINUX else 1, "--port")
    listeners += [listeners[0].dup() for _ in range(count - len(listeners))]
    for listener in listeners:
        listener.listen(BACKLOG)
        listener.setblocking(False)
    return listeners
