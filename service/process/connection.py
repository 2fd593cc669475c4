"""uvicorn's HTTP/1.1 connection, with three changes: a reply is one write, a request's head has a
limit, and an offer to upgrade the protocol is ignored."""

import asyncio
from typing import cast

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from ..http.problems import HttpError
from .settings import MAX_HEAD_BYTES


class JoinedWrites:
    """Holds a reply's head until its body comes. Sent apart, they cost a second system call and
    wake the client twice."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head = b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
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
        self._writes = JoinedWrites(transport)
        self.transport = cast(asyncio.Transport, self._writes)
        self._head_bytes = 0

    def data_received(self, data: bytes) -> None:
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
        self._writes.flush()  # the reply to HEAD has no body
        super().on_response_complete()
