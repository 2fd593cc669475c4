"""One worker process: loads the models, then serves its socket with uvicorn until told to stop."""

import asyncio
import gc
import os
import signal
import socket
import sys
import time
from collections.abc import Generator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe
from pathlib import Path
from typing import Any, cast

import uvicorn

from seqserve.core.errors import InputError

from ..engine.scheduler import Cores
from ..http.app import Service
from ..settings import Settings
from ..telemetry import metrics
from . import logs
from .connections import Connection, Listener, authority, connection_limit

KEEP_ALIVE_SECONDS = 75  # longer than a proxy's usual 60, so that the proxy closes first
LAST_CALL_SECONDS = 0.5  # for a request that is already on its way over an open connection
TICKS_A_SWEEP = 5  # uvicorn ticks ten times a second


@dataclass
class Assignment:
    """What the supervisor gives a worker."""

    settings: Settings
    number: int  # from 0
    shared_folder: Path  # for the metrics, and for which workers are busy
    listener: socket.socket
    report: Pipe  # gets the models' summaries once it serves, or the message of a mistake
    parent: int


def work(job: Assignment, inherited: Sequence[socket.socket]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the supervisor too
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for other in inherited:
        other.close()
    settings = job.settings
    logs.configure(repeats=job.number > 0)
    metrics.share(job.shared_folder)
    cores = Cores(job.shared_folder / "busy", job.number, settings.workers or 1)
    try:
        service = Service(settings, logs.emit if settings.access_log else None, cores)
        logs.flush()
        # A thread that prepares a large request must hand the interpreter back soon.
        sys.setswitchinterval(0.001)
        gc.freeze()  # collections skip what start-up made
        gc.set_threshold(10_000)
        with logs.flush_periodically():
            Server(service, job).run(sockets=[])
    except InputError as error:
        job.report.send(str(error))


class Server(uvicorn.Server):
    """Serves one worker's socket, and drains it. `connections` says why it extends uvicorn's."""

    def __init__(self, service: Service, job: Assignment) -> None:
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
            timeout_graceful_shutdown=int(job.settings.timeout) + 1,
        )
        super().__init__(config)
        self._service = service
        self._job = job
        self._connections = cast(set[Connection], self.server_state.connections)
        self._listener = Listener(job.listener, job.settings, self._protocol, self._connections)
        self._grpc: Any = None

    def _protocol(self) -> Connection:
        return Connection(self.config, self.server_state, self.lifespan.state)

    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        signal.signal(signal.SIGTERM, self.handle_exit)
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        settings = self._job.settings
        if settings.grpc_port is not None:
            from ..grpc import start  # only after the fork, which gRPC does not survive

            address = authority(self._job.listener.getsockname()[0], settings.grpc_port)
            limits = (connection_limit(settings), settings.client_seconds)
            self._grpc = await start(self._service, settings, address, *limits)
        await super().startup(sockets)
        self._listener.listen()
        models = [each.summary() for each in self._service.registry.current.values()]
        with suppress(BrokenPipeError):  # the supervisor is gone, as the first tick will see
            self._job.report.send(models)

    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_A_SWEEP == 0:
            self._listener.end_stalled()
        return await super().on_tick(counter) or os.getppid() != self._job.parent

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Answers every connection that was ever accepted, by the kernel included."""
        settings = self._job.settings
        self._service.registry.draining = True
        await asyncio.sleep(settings.drain_seconds if self.should_exit else 0)
        self._listener.close()
        stopping = self._grpc and asyncio.create_task(self._grpc.stop(settings.timeout))
        self.server_state.lame_duck = True  # from now on, each reply closes its connection
        for connection in list(self._connections):
            connection.retire(within=LAST_CALL_SECONDS)
        last_call = time.monotonic() + LAST_CALL_SECONDS
        while self._listener.count and time.monotonic() < last_call:
            await asyncio.sleep(0.02)
        if stopping:  # before the application ends, which writes the last of the record
            await stopping
        await super().shutdown(sockets)
