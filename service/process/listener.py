"""Accepts a worker's connections, bounds their number, and ends those that stall."""

import asyncio
import logging
import resource
import socket
from collections.abc import Callable, Collection
from operator import attrgetter
from time import monotonic

from .connection import Connection
from .settings import Settings

SPARE_FILES = 64  # descriptors for models, metrics and the page
QUIET_SECONDS = 0.25  # a client heard since then is never closed to make room
PAUSE_SECONDS = 0.02
CLOSED_SHARE = 16  # one in this many connections is closed at a time, so that sorting them is rare

log = logging.getLogger(__name__)


def connection_limit(settings: Settings) -> int:
    """For each port: HTTP and gRPC share the process's file descriptors."""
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
