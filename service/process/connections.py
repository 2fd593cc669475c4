"""A worker's sockets: binding the port, accepting connections, and ending those that stall.

`Connection` and `worker.Server` extend uvicorn's own classes, since it has no hook for any of the
following. `check_uvicorn` refuses a release that they were not written against.

- A reply is one write, which saves 30% of the CPU time of a request that does nothing (84 against
  121 µs, on a busy Zen 3).
- A client that stalls is hung up on, and a request's head has a limit.
- An offer to upgrade the protocol is ignored, where uvicorn would drop the request's body.
"""

import asyncio
import logging
import resource
import socket
import sys
from collections.abc import Callable, Collection, Hashable
from operator import attrgetter
from time import monotonic
from typing import cast

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from seqserve.core.errors import InputError

from ..http.gateway import HttpError
from ..settings import Settings

UVICORN = "0.58"  # as pinned in pyproject.toml
MAX_HEAD_BYTES = 64 * 1024


def check_uvicorn() -> None:
    if not uvicorn.__version__.startswith(f"{UVICORN}."):
        raise InputError(
            f"The service extends uvicorn {UVICORN}, and {uvicorn.__version__} is installed. "
            f"Run: pip install 'uvicorn=={UVICORN}.*'"
        )


class JoinedWrites:
    """Holds a reply's head until its body comes. Sent apart, they cost a second system call and
    wake the client twice."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head = b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self.is_closing():  # uvicorn tells only the last of several pipelined requests
            return
        if self._head:
            self._transport.writelines((self._head, data))
            self._head = b""
        elif data.startswith(b"HTTP/1.1 200"):
            self._head = data
        else:
            self._transport.write(data)

    def flush(self) -> None:
        if self._head:
            self.write(b"")

    def close(self) -> None:
        self.flush()
        self._transport.close()


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = transport
        self._writes = JoinedWrites(transport)
        self.transport = cast(asyncio.Transport, self._writes)
        self._head_bytes = 0
        self._replies = 0
        self.heard = monotonic()  # when the client last sent or read anything
        self._awaited: Hashable = None
        self._awaited_since = self.heard

    @property
    def working(self) -> bool:
        """Whether the next move is the service's."""
        return self.timeout_keep_alive_task is None and self._awaits() is None

    def _awaits(self) -> tuple[object, ...] | None:
        """What the client owes, in a form that changes when it makes progress."""
        cycle = self.cycle
        if unsent := self._socket.get_write_buffer_size():
            return "reading", self._replies, unsent
        if cycle and not cycle.response_complete:
            unfinished = cycle.more_body and not self.flow.read_paused
            return ("body", self.heard) if unfinished else None
        # More bytes of a head are no progress. Between requests, uvicorn's own timer runs.
        return None if self.timeout_keep_alive_task else ("head", self._replies)

    def end_if_stalled(self, patience: float) -> None:
        """Closes the connection if its client has made no progress for `patience` seconds."""
        awaited, now = self._awaits(), monotonic()
        if awaited is None or awaited != self._awaited:
            self._awaited, self._awaited_since = awaited, now
            if awaited and awaited[0] == "reading":
                self.heard = now
        elif now - self._awaited_since > patience:
            if awaited[0] == "reading" or not self.scope:
                self.abort()
            else:
                self._hang_up(HttpError(408, f"The request stalled for {patience:g} s."))

    def abort(self) -> None:
        """Closes at once, and drops what is unsent."""
        self._socket.abort()

    def data_received(self, data: bytes) -> None:
        self.heard = monotonic()
        self._unset_keepalive_if_required()
        scope = self.scope
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            self._read_without_upgrade(data[offer.args[0] :])
        except httptools.HttpParserError:
            self._hang_up(HttpError(400, "The request is not valid HTTP/1.1."))
        else:
            if not self.cycle or self.cycle.scope is not self.scope:  # in the middle of a head
                self._head_bytes = self._head_bytes + len(data) if self.scope is scope else 0
                if self._head_bytes > MAX_HEAD_BYTES:
                    self._hang_up(HttpError(431, f"The headers pass {MAX_HEAD_BYTES:,} bytes."))

    def _should_upgrade(self) -> bool:
        """Keeps uvicorn from starting such a request, whose body the parser skips."""
        return True

    def _read_without_upgrade(self, rest: bytes) -> None:
        """Reads a request as HTTP/1.1, though it offers HTTP/2, as Java's and curl's may."""
        headers = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if len(headers) == len(self.headers):  # CONNECT
            self._hang_up(HttpError(400, "This is not a proxy."))
        else:
            start = b"%s %s HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
            self.parser = httptools.HttpRequestParser(self)
            self.data_received(b"".join([start, *headers, b"\r\n", rest]))

    def _hang_up(self, error: HttpError) -> None:
        body = error.document("")
        headers = error.headers | {"content-length": str(len(body)), "connection": "close"}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self.transport.write(STATUS_LINE[error.status] + lines.encode() + b"\r\n" + body)
        self.transport.close()

    def on_response_complete(self) -> None:
        self._replies += 1
        self._writes.flush()  # the reply to HEAD has no body
        super().on_response_complete()


# Accepting connections


SPARE_FILES = 64  # descriptors for models, metrics and the page
QUIET_SECONDS = 0.25  # a client heard since then is never closed to make room
PAUSE_SECONDS = 0.02
CLOSED_SHARE = 16  # one in this many connections is closed at a time, so that sorting them is rare

log = logging.getLogger(__name__)


def connection_limit(settings: Settings) -> int:
    """The most connections on one port. HTTP and gRPC share the process's file descriptors."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        return settings.max_connections
    ports = 1 if settings.grpc_port is None else 2
    return max(1, min(settings.max_connections, (files - SPARE_FILES) // ports))


class Listener:
    def __init__(
        self,
        listening: socket.socket,
        settings: Settings,
        protocol: Callable[[], Connection],
        connections: Collection[Connection],
    ) -> None:
        """`protocol` makes a connection, which is in `connections` for as long as it is open."""
        self._socket = listening
        self._protocol = protocol
        self._connections = connections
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
