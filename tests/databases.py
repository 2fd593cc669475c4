"""A real PostgreSQL of a test's own, which listens only on a socket in its own folder."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.servers import PATIENCE, wait_until


def find_programs():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    found = shutil.which("initdb") or (debian[-1] if debian else None)
    return Path(found).resolve().parent if found else pytest.skip("PostgreSQL is not installed")


class Postgres:
    def __init__(self, folder):
        self._programs, self._folder, self._databases = find_programs(), folder, 0
        self._as_user = {"cwd": folder, "user": None if os.geteuid() else "nobody"}  # not as root
        if self._as_user["user"]:
            shutil.chown(folder, "nobody")
        self._run("initdb", "--no-sync", "--auth=trust", "-U", "test", "-E", "UTF8", "-D", "data")

    def _run(self, program, *arguments, check=True):
        command = [self._programs / program, *arguments]
        return subprocess.run(command, capture_output=True, check=check, **self._as_user)

    def start(self):
        command = [self._programs / "postgres", "-D", "data", "-F", "-h", "", "-k", self._folder]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._as_user)
        wait_until(lambda: not self._run("pg_isready", "-h", self._folder, check=False).returncode)

    def stop(self):
        """Ends it at once, as a crash would."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(PATIENCE)

    def create_database(self):
        """Gives the URL of a new, empty database."""
        self._databases += 1
        self._run("createdb", "-h", self._folder, "-U", "test", name := f"db{self._databases}")
        return f"postgresql://test:hunter2@/{name}?host={self._folder}"


@contextmanager
def run_postgres():
    with TemporaryDirectory(prefix="postgres-") as folder:
        server = Postgres(folder)
        server.start()
        try:
            yield server
        finally:
            server.stop()
