"""The processes: a parent that owns the port and replaces workers, and the workers that serve."""

import asyncio
import gc
import logging
import multiprocessing
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import uvloop
from rich.console import Console
from rich.table import Table
from rich.text import Text

from seqserve.core.errors import InputError
from seqserve.runtime.session import CUDA, available_cpus, providers

from ..app import Service
from ..engine import metrics
from ..engine.scheduler import Cores
from ..settings import Settings
from . import logs
from .connections import LINUX, Server, bind, format_address, listen

SWEEP_SECONDS = 0.5  # between two looks for stalled clients, and for the supervisor
MAX_DEFAULT_WORKERS = 8  # past this, cores go to threads: each worker holds every model
RETRY_SECONDS = 1.0  # before replacing a worker that died without ever being ready

log = logging.getLogger(__name__)


# A worker


@dataclass
class Assignment:
    """What the supervisor gives a worker."""

    settings: Settings
    number: int  # from 0
    shared_folder: Path  # for the metrics, and for which workers are busy
    listener: socket.socket
    report: Connection  # gets the models' summaries once it serves, or the message of a mistake
    parent: int


def run_worker(job: Assignment, inherited: Sequence[socket.socket]) -> None:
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
    """Serves until SIGTERM, or until the supervisor is gone, and then drains."""
    settings, gateway, stop = job.settings, service.gateway, asyncio.Event()
    server, loop = Server(service.app, job.listener, settings), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)

    def sweep() -> None:
        loop.call_later(SWEEP_SECONDS, sweep)
        server.sweep()
        if os.getppid() != job.parent:
            stop.set()

    async with gateway.run():
        drains: list[Callable[[], Awaitable[None]]] = [server.drain]
        if settings.grpc_port is not None:
            from ..protocols import grpc  # only after the fork, which gRPC does not survive

            address = format_address(job.listener.getsockname()[0], settings.grpc_port)
            second = await grpc.start_server(
                gateway, address, server.limit, settings.client_seconds
            )
            drains.append(lambda: second.stop(settings.timeout))
        sweep()
        server.listen()
        with suppress(BrokenPipeError):  # the supervisor is gone, as the next sweep will see
            job.report.send([each.summarize() for each in gateway.registry.current.values()])
        await stop.wait()

        gateway.registry.draining = True
        await asyncio.sleep(settings.drain_seconds if os.getppid() == job.parent else 0)
        await asyncio.gather(*(drain() for drain in drains))


# The supervisor


def share_cores(settings: Settings, cores: int, has_cuda: bool) -> Settings:
    """Fills in workers and threads. One process batches best for a GPU."""
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and has_cuda)
    fitting = min(max(1, cores // (settings.threads or 1)), MAX_DEFAULT_WORKERS)
    workers = settings.workers or (1 if on_gpu else fitting)
    threads = settings.threads or max(1, cores // workers)
    lone_threads = settings.lone_threads or settings.threads or cores
    shares = {"workers": workers, "threads": threads, "lone_threads": lone_threads}
    return settings.model_copy(update=shares)


def check_grpc() -> None:
    if not (find_spec("grpc") and find_spec("google") and find_spec("google.protobuf")):
        raise InputError("--grpc-port needs an extra. Run: pip install '.[grpc]'")


@dataclass
class Slot:
    """A worker's place. Its socket outlives it, so waiting connections pass to a replacement."""

    listener: socket.socket
    process: BaseProcess | None = None
    report: Connection | None = None
    ready: bool = False
    start_at: float = 0.0


class Supervisor:
    def __init__(self, settings: Settings, shared_folder: Path) -> None:
        metrics.share(shared_folder)
        self._shared_folder = shared_folder
        self._restarts = metrics.RESTARTS.cells()
        has_cuda = CUDA in providers()
        self._settings = share_cores(settings, available_cpus(), has_cuda)
        # Forked workers share what this process imported. CUDA does not survive a fork.
        fork = LINUX and not has_cuda
        self._context = (
            multiprocessing.get_context("fork") if fork else multiprocessing.get_context("spawn")
        )
        listeners = listen(settings.host, settings.port, self._settings.workers or 1)
        self._slots = [Slot(listener) for listener in listeners]
        if settings.grpc_port is not None:
            check_grpc()
            # This socket only holds the port. Each worker's gRPC server binds its own.
            (self._grpc_socket,) = bind(settings.host, settings.grpc_port, 1, "--grpc-port")
            port = self._grpc_socket.getsockname()[1]
            self._settings = self._settings.model_copy(update={"grpc_port": port})
        self._models: list[dict[str, Any]] = []  # as a worker reported them
        self._serving = False
        self._stop_requests = 0

    def run(self) -> None:
        with suppress(ValueError, OSError):  # a usual limit of 1,024 files is too few connections
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        logs.configure()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._request_stop)
        try:
            while not self._stop_requests:
                self._tend()
        finally:
            self._stop()

    def _request_stop(self, number: int, _: object) -> None:
        if number == signal.SIGINT or not self._stop_requests:  # a second Ctrl-C does not wait
            self._stop_requests += 1

    def _tend(self) -> None:
        for slot in self._slots:
            if slot.process is None and time.monotonic() >= slot.start_at:
                self._start(slot)
        reports = [slot.report for slot in self._slots if slot.report]
        wait([*reports, *(slot.process.sentinel for slot in self._slots if slot.process)], 0.1)
        for slot in self._slots:
            self._read_report(slot)
            if slot.process and not slot.process.is_alive() and not self._stop_requests:
                self._read_report(slot)
                self._bury(slot, slot.process)
        if not self._serving and all(slot.ready for slot in self._slots):
            self._serving = True
            self._announce()
        logs.flush()

    def _announce(self) -> None:
        settings = self._settings
        url = f"http://{format_address(*self._slots[0].listener.getsockname()[:2])}"
        fields = {"url": url, "workers": len(self._slots), "threads": settings.threads}
        if settings.grpc_port is not None:
            fields["grpc_port"] = settings.grpc_port
        if logs.at_terminal():
            show_banner(fields, self._models)
        else:
            state = "Ready" if self._models else "Waiting for a model"
            log.info("%s at %s", state, url, extra={"fields": fields})

    def _start(self, slot: Slot) -> None:
        logs.flush()  # or the child would write these lines again
        slot.report, sender = self._context.Pipe(duplex=False)
        others = [other.listener for other in self._slots if other is not slot]
        number = self._slots.index(slot)
        job = Assignment(
            self._settings, number, self._shared_folder, slot.listener, sender, os.getpid()
        )
        slot.process = self._context.Process(target=run_worker, args=(job, others))
        slot.process.start()
        sender.close()

    def _read_report(self, slot: Slot) -> None:
        if slot.report is None or not slot.report.poll():
            return
        report, slot.report = slot.report, None
        with report, suppress(EOFError):
            sent = report.recv()
            if isinstance(sent, list):
                slot.ready, self._models = True, sent
            elif self._serving:
                log.error("A new worker cannot start: %s", sent)
            else:
                raise InputError(sent)

    def _bury(self, slot: Slot, process: BaseProcess) -> None:
        if not self._serving and not slot.ready:
            raise RuntimeError(f"A worker ended with status {process.exitcode} while starting.")
        log.error("Worker %s ended with status %s. Replacing it.", process.pid, process.exitcode)
        metrics.forget_worker(process.pid or 0)
        self._restarts[0] += 1
        slot.start_at = time.monotonic() + (0 if slot.ready else RETRY_SECONDS)
        slot.process, slot.ready = None, False

    def _stop(self) -> None:
        if self._serving:
            log.info("Finishing the accepted requests, then stopping.")
        for slot in self._slots:
            slot.listener.close()
        running = [slot.process for slot in self._slots if slot.process]
        for process in running:
            process.terminate()
        logs.flush()
        deadline = time.monotonic() + self._settings.drain_seconds + self._settings.timeout + 5
        for process in running:
            while process.is_alive() and self._stop_requests < 2 and time.monotonic() < deadline:
                process.join(0.1)
            process.kill()
            process.join()


def show_banner(fields: dict[str, Any], models: list[dict[str, Any]]) -> None:
    """Prints the models, then where to reach them. `fields` are those of the log's line."""
    console = Console(stderr=True, highlight=False, markup=False)
    table = Table("Model", "Version", "Route", "Takes", "Runs on", box=None, pad_edge=False)
    for model in models:
        runs = f"{model['device']}, {model['precision']}"
        runs += "" if model["loaded"] else ", from first use"
        cells = (model["name"], model["version"], model["route"], model["field"], runs)
        table.add_row(*map(Text, cells))
    if models:
        console.print(table, "")
    grpc = f", and gRPC on port {fields['grpc_port']}" if "grpc_port" in fields else ""
    console.print(f"Serving at {fields['url']}{grpc}", style="bold")
    workers = f"{fields['workers']} worker(s)"
    console.print(f"Open it to try the models, or /docs for the API. {workers}; Ctrl-C stops.")
