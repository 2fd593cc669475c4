"""One worker process: loads the models, then serves its socket until told to stop."""

import asyncio
import gc
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from email.utils import formatdate
from multiprocessing.connection import Connection as Pipe
from pathlib import Path

import uvloop

from seqserve.core.errors import InputError

from ..engine.scheduler import Cores
from ..http.app import Service
from ..settings import Settings
from ..telemetry import metrics
from . import logs
from .connections import Listener, Shared, authority, connection_limit

LAST_CALL_SECONDS = 0.5  # for a request that is already on its way over an open connection
SWEEP_SECONDS = 0.5  # between two looks for stalled clients, and for the supervisor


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
            uvloop.run(serve(service, job))
    except InputError as error:
        job.report.send(str(error))


async def serve(service: Service, job: Assignment) -> None:
    """Serves until SIGTERM. Then answers every connection that was accepted, by the kernel too."""
    settings, shared, stop, grpc = job.settings, Shared(service), asyncio.Event(), None
    listener, loop = Listener(job.listener, settings, shared), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)

    def sweep() -> None:
        loop.call_later(SWEEP_SECONDS, sweep)
        shared.date = formatdate(usegmt=True).encode()
        listener.end_stalled()
        if os.getppid() != job.parent:
            stop.set()

    async def wait_for_connections(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while listener.count and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    async with service.running():
        if settings.grpc_port is not None:
            from ..grpc import start  # only after the fork, which gRPC does not survive

            address = authority(job.listener.getsockname()[0], settings.grpc_port)
            limits = (connection_limit(settings), settings.client_seconds)
            grpc = await start(service, settings, address, *limits)
        sweep()
        listener.listen()
        with suppress(BrokenPipeError):  # the supervisor is gone, as the next sweep will see
            job.report.send([each.summary() for each in service.registry.current.values()])
        await stop.wait()

        service.registry.draining = True
        await asyncio.sleep(settings.drain_seconds if os.getppid() == job.parent else 0)
        listener.close()
        shared.closing = True
        stopping = grpc and asyncio.create_task(grpc.stop(settings.timeout))
        await wait_for_connections(LAST_CALL_SECONDS)
        for connection in list(shared.connections):
            connection.retire()
        await wait_for_connections(settings.timeout + 1)
        if stopping:  # before the application ends, which writes the last of the record
            await stopping
