"""uvicorn's HTTP/1.1 connection, extended.

uvicorn has no hook for any of these, so this class and `worker.Server` reach into its own classes,
and `check_uvicorn` refuses a release that they were not written against:

- a reply is one write, which saves 30% of the CPU time of a request that does nothing (84 against
  121 µs, on a busy Zen 3);
- a client that stalls is hung up on, and a request's head has a limit;
- an offer to upgrade the protocol is ignored, where uvicorn would drop the request's body.
"""

import asyncio
from collections.abc import Hashable
from time import monotonic
from typing import cast

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from seqserve.core.errors import InputError

from ..http.problems import HttpError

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
        """Called now and then, which costs a request nothing."""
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
        """Java's HttpClient and `curl --http2` offer HTTP/2 with every first request."""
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
