"""Load at a fixed rate, with the outcome of every request.

Latency counts from the planned send time, so a server that stalls cannot hide the requests that
it held up. wrk has no such mode.
"""

import math
import select
import selectors
import socket
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter

import httptools
import numpy as np

REFUSED, LOST, TIMED_OUT = "not connected", "lost", "timed out"


@dataclass
class Outcomes:
    counts: Counter[int | str] = field(default_factory=Counter)  # by status, or a name above
    latencies: dict[int | str, list[float]] = field(default_factory=dict)  # seconds
    answered_in_time: int = 0  # 200s of the latest run, before it stopped sending

    def add(self, outcome: int | str, seconds: float) -> None:
        self.counts[outcome] += 1
        self.latencies.setdefault(outcome, []).append(seconds)

    def ms(self, percentile: float, outcome: int = 200) -> float:
        return float(np.percentile(self.latencies.get(outcome, [math.nan]), percentile) * 1000)


class Line:
    """One connection. httptools calls the `on_` method."""

    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.parser = httptools.HttpResponseParser(self)
        self.planned: float | None = None  # of the request under way
        self.status = 0
        self.reusable = True

    def on_message_complete(self) -> None:
        self.status, self.reusable = self.parser.get_status_code(), self.parser.should_keep_alive()


class Load:
    def __init__(
        self,
        port: int,
        body: bytes,
        connections: int,
        outcomes: Outcomes | None = None,
        route: str = "/classify",
    ) -> None:
        head = f"POST {route} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
        self._request = f"{head}content-length: {len(body)}\r\n\r\n".encode() + body
        self._port, self._connections = port, connections
        self._idle: list[Line] = []
        self._busy = 0
        self.outcomes = outcomes or Outcomes()

    def run(
        self,
        rate: float,
        seconds: float,
        until: Callable[[], bool] = lambda: False,
        patience: float = 30,
    ) -> Outcomes:
        """At an infinite rate, every connection sends again as soon as it has an answer."""
        with selectors.DefaultSelector() as self._selector:
            start, sent, before = perf_counter(), 0, self.outcomes.counts[200]
            while (now := perf_counter()) < start + seconds and not until():
                due = start + sent / rate
                while due <= now and self._busy < self._connections:
                    sent += 1
                    if not self._send(due if math.isfinite(rate) else perf_counter()):
                        break
                    due = start + sent / rate
                self._receive(min(due - now, 0.01) if due > now else 0.01)
            self.outcomes.answered_in_time = self.outcomes.counts[200] - before
            while self._busy and perf_counter() < now + patience:
                self._receive(0.1)
            for key in list(self._selector.get_map().values()):
                self._close(key.data, TIMED_OUT)
        return self.outcomes

    def _send(self, planned: float) -> bool:
        if not self._idle:
            try:
                self._idle.append(line := Line(self._port))
            except ConnectionError:
                self.outcomes.add(REFUSED, 0)
                return False
            self._selector.register(line.socket, selectors.EVENT_READ, line)
        line = self._idle.pop()
        line.planned, line.status = planned, 0
        self._busy += 1
        try:
            line.socket.sendall(self._request)
        except ConnectionError:
            self._close(line, LOST)
        return True

    def _receive(self, timeout: float) -> None:
        select.select([self._selector], [], [], timeout)  # its own time-out rounds up to 1 ms
        for key, _ in self._selector.select(0):
            line: Line = key.data
            try:
                data = line.socket.recv(1 << 16)
            except ConnectionError:
                data = b""
            line.parser.feed_data(data)
            if line.status and line.planned is not None:
                self._settle(line, line.status)
                self._idle.append(line)
            if not data or not line.reusable:
                self._close(line, LOST)

    def _settle(self, line: Line, outcome: int | str) -> None:
        self.outcomes.add(outcome, perf_counter() - (line.planned or 0))
        line.planned = None
        self._busy -= 1

    def _close(self, line: Line, outcome: str) -> None:
        if line.planned is None:
            self._idle.remove(line)
        else:
            self._settle(line, outcome)
        self._selector.unregister(line.socket)
        line.socket.close()
