"""Runs the outside programs that a deployment is made of."""

import os
import random
import shutil
import socket
import subprocess
import sys
import sysconfig
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.servers import PATIENCE, wait_until

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def find(program):
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path(), "/usr/sbin"]
    found = shutil.which(program, path=os.pathsep.join(folders))
    return found or pytest.skip(f"{program} is not installed")


def run(program, *arguments, cwd=ROOT, **options):
    """The standard output of a command that must succeed."""
    command = [find(str(program)), *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def free_port():
    """Below the range of client ports, so that none takes it while its server restarts."""
    for port in random.SystemRandom().sample(range(20_000, 32_000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("No port is free.")


@contextmanager
def daemon(program, *arguments, port, ready):
    """Yields a client for the program's port once the path `ready` answers."""
    with (
        subprocess.Popen([find(program), *map(str, arguments)]) as process,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False
        ) as client,
    ):

        def answers():
            assert process.poll() is None, f"{program} ended"
            with suppress(httpx.TransportError):
                return client.get(ready).is_success

        try:
            wait_until(answers, f"{program} to start")
            yield client
        finally:
            process.terminate()


def watcher(model, prometheus_port, query, *flags, port=None):
    """`seqserve watch` as a daemon."""
    port, url = port or free_port(), f"http://127.0.0.1:{prometheus_port}"
    flags = "--prometheus", url, "--query", query, "--port", port, *flags
    command = sys.executable, "-m", "seqserve", "watch", model
    return daemon(*command, *flags, port=port, ready="/metrics")


def replaced(text, changes):
    """A shipped configuration, with the test's own addresses."""
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    return text
