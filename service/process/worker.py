"""One worker process: loads the models, then serves its socket with uvicorn until told to stop."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Generator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection as Pipe
from pathlib import Path

import uvicorn

from seqserve.data.errors import InputError

from ..http.app import Service
from ..telemetry import metrics
from . import logs
from .connection import Connection
from .settings import Settings

KEEP_ALIVE_SECONDS = 75  # longer than a proxy's usual 60, so that the proxy closes first
LAST_CALL_SECONDS = 0.5  # for a request that is already on its way over an open connection

log = logging.getLogger(__name__)


def work(
    settings: Settings,
    metrics_folder: Path,
    listener: socket.socket,
    inherited: Sequence[socket.socket],
    report: Pipe,
    parent: int,
) -> None:
    """Sends `report` None once it is ready, or the message of a mistake that prevents it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the supervisor too
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for other in inherited:
        other.close()
    logs.configure()
    metrics.share(metrics_folder)
    try:
        service = Service(settings)
    except InputError as error:
        report.send(str(error))
        return
    logs.flush()
    # A thread that prepares a large request must hand the interpreter back soon.
    sys.setswitchinterval(0.001)
    gc.freeze()  # collections skip what start-up made
    gc.set_threshold(10_000)
    with logs.flushing():
        Server(service, settings, listener, report, parent).run(sockets=[])


class Server(uvicorn.Server):
    def __init__(
        self,
        service: Service,
        settings: Settings,
        listener: socket.socket,
        report: Pipe,
        parent: int,
    ) -> None:
        config = uvicorn.Config(
            service,
            loop="uvloop",
            http=Connection,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(settings.timeout) + 1,
        )
        super().__init__(config)
        self._service = service
        self._settings = settings
        self._listener = listener
        self._report = report
        self._parent = parent
        self._connecting: set[asyncio.Task[object]] = set()

    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        signal.signal(signal.SIGTERM, self.handle_exit)
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._listen()
        with suppress(BrokenPipeError):  # the supervisor is gone, as the first tick will see
            self._report.send(None)

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            asyncio.get_running_loop().add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        """Takes every waiting connection. libuv takes one for each turn of the loop, and under
        load the last of a thousand would wait for many seconds."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # out of file descriptors
                log.error("Connections cannot be accepted for now: %s", error)
                loop.remove_reader(self._listener)
                loop.call_later(0.5, self._listen)
                return
            task = loop.create_task(loop.connect_accepted_socket(self._protocol, connection))
            self._connecting.add(task)
            task.add_done_callback(self._connecting.discard)

    def _protocol(self) -> asyncio.Protocol:
        return Connection(self.config, self.server_state, self.lifespan.state)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or os.getppid() != self._parent

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Answers every connection that was ever accepted, by the kernel included."""
        self._service.start_draining()
        await asyncio.sleep(self._settings.drain_seconds if self.should_exit else 0)
        asyncio.get_running_loop().remove_reader(self._listener)
        self._accept()
        self._listener.close()
        self.server_state.lame_duck = True  # from now on, each reply closes its connection
        for connection in list(self.server_state.connections):
            connection.retire(within=LAST_CALL_SECONDS)
        last_call = time.monotonic() + LAST_CALL_SECONDS
        while (self.server_state.connections or self._connecting) and time.monotonic() < last_call:
            await asyncio.sleep(0.02)
        await super().shutdown(sockets)
