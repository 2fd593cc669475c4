"""Starts a server on a free loopback port, and ends it with all of its children."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import msgspec
import psutil

from .peers.stock import VARIABLE, Setup
from .subjects import body

START_SECONDS = 120


@dataclass
class Running:
    process: psutil.Popen
    port: int
    route: str
    start_seconds: float = 0.0  # from the command to the first answer

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def count_cpu_seconds(self) -> float:
        return float(sum(sum(process.cpu_times()[:2]) for process in self.family()))

    def suspend(self) -> None:
        """Some servers poll while idle, which would slow the one being timed."""
        for process in self.family():
            process.suspend()

    @contextmanager
    def resumed(self) -> Iterator[int]:
        for process in self.family():
            process.resume()
        time.sleep(0.05)  # it clears what the last turn left
        yield self.port
        time.sleep(0.2)
        self.suspend()

    def ask(self, request: bytes) -> Any:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=START_SECONDS)
        try:
            connection.request("POST", self.route, request, {"content-type": "application/json"})
            reply = connection.getresponse()
            return json.load(reply) if reply.status == 200 else None
        finally:
            connection.close()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def launched(
    arguments: list[str], port: int, variables: dict[str, str], first: bytes | None, route: str
) -> Iterator[Running]:
    """Yields once the server has answered `first`; by default, one sequence."""
    start = time.perf_counter()
    process = psutil.Popen(
        arguments,
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} | variables,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    server = Running(process, port, route)
    try:
        while not server.start_seconds:
            if process.poll() is not None or time.perf_counter() > start + START_SECONDS:
                raise RuntimeError(f"`{' '.join(arguments)}` did not start: {variables}")
            with suppress(ConnectionError):
                if server.ask(first or body(1)):
                    server.start_seconds = time.perf_counter() - start
            time.sleep(0.02)
        yield server
    finally:
        with suppress(psutil.NoSuchProcess):
            family = server.family()
            for member in family:
                member.resume()
            process.terminate()
            for member in psutil.wait_procs(family, 1)[1]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()


@contextmanager
def seqserve(
    models: Path,
    *flags: object,
    first: bytes | None = None,
    route: str = "/classify",
) -> Iterator[Running]:
    """With its defaults, the access log and the metrics included."""
    port = free_port()
    command = [sys.executable, "-P", "-m", "seqserve", "serve", models, "--port", port]
    with launched([*map(str, (*command, *flags))], port, {}, first, route) as server:
        yield server


@contextmanager
def peer(name: str, setup: Setup, first: bytes) -> Iterator[Running]:
    setup = msgspec.structs.replace(setup, port=free_port())
    variables = {VARIABLE: msgspec.json.encode(setup).decode()}
    command = [sys.executable, "-m", f"{__package__}.peers.with_{name.lower()}"]
    with launched(command, setup.port, variables, first, setup.route) as server:
        yield server
