"""The parent process: owns the port, starts the workers, replaces them, and stops them."""

import logging
import multiprocessing
import os
import resource
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from seqserve.data.errors import InputError
from seqserve.runtime.session import CUDA, available_cpus, providers

from ..telemetry import metrics
from . import logs
from .settings import Settings
from .worker import work

MAX_DEFAULT_WORKERS = 8  # past this, cores go to threads: each worker holds every model
BACKLOG = 4096
RETRY_SECONDS = 1.0  # before replacing a worker that died without ever being ready
LINUX = sys.platform == "linux"

log = logging.getLogger(__name__)


def share_cores(settings: Settings, cores: int, has_cuda: bool) -> Settings:
    """Fills in workers and threads. One process batches best for a GPU."""
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and has_cuda)
    fitting = min(max(1, cores // (settings.threads or 1)), MAX_DEFAULT_WORKERS)
    workers = settings.workers or (1 if on_gpu else fitting)
    threads = settings.threads or max(1, cores // workers)
    return settings.model_copy(update={"workers": workers, "threads": threads})


def listen(host: str, port: int, count: int) -> list[socket.socket]:
    """A socket for each worker. Linux spreads connections evenly over them, where one shared
    socket would give most to whichever worker woke first."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # Bound without SO_REUSEPORT first, which fails if another server has the port.
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
            address = probe.getsockname()
        listeners = [
            socket.create_server(address, family=family, backlog=BACKLOG, reuse_port=LINUX)
            for _ in range(count if LINUX else 1)
        ]
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --host or --port."
        ) from None
    listeners += [listeners[0].dup() for _ in range(count - len(listeners))]
    for listener in listeners:
        listener.setblocking(False)
    return listeners


@dataclass
class Slot:
    """The socket outlives its worker, so waiting connections pass to the replacement."""

    listener: socket.socket
    process: BaseProcess | None = None
    report: Connection | None = None
    ready: bool = False
    start_at: float = 0.0


class Supervisor:
    def __init__(self, settings: Settings, metrics_folder: Path) -> None:
        metrics.share(metrics_folder)
        self._metrics_folder = metrics_folder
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
            host, port = self._slots[0].listener.getsockname()[:2]
            url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            fields = {"url": url, "workers": len(self._slots), "threads": self._settings.threads}
            log.info("Ready at %s", url, extra={"fields": fields})
        logs.flush()

    def _start(self, slot: Slot) -> None:
        logs.flush()  # or the child would write these lines again
        slot.report, sender = self._context.Pipe(duplex=False)
        others = [other.listener for other in self._slots if other is not slot]
        arguments = (
            self._settings,
            self._metrics_folder,
            slot.listener,
            others,
            sender,
            os.getpid(),
        )
        slot.process = self._context.Process(target=work, args=arguments)
        slot.process.start()
        sender.close()

    def _read_report(self, slot: Slot) -> None:
        if slot.report is None or not slot.report.poll():
            return
        report, slot.report = slot.report, None
        with report, suppress(EOFError):
            mistake = report.recv()
            slot.ready = mistake is None
            if mistake and not self._serving:
                raise InputError(mistake)
            if mistake:
                log.error("A new worker cannot start: %s", mistake)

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
