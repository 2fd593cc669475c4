"""Starts the real `seqserve serve` on a free loopback port, and stops it."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 60  # seconds; only a failing test waits this long


def wait_until(condition, what="the condition"):
    """Returns the first true result of `condition()`."""
    for _ in range(PATIENCE * 50):  # counted, not timed, so a paused machine fails nothing
        if result := condition():
            return result
        time.sleep(0.02)
    raise TimeoutError(f"Gave up waiting for {what}.")


class Server:
    """`process` is the supervisor, and `client` an httpx client for `url`."""

    def __init__(self, process, log):
        self.process, self._log = process, log
        started = wait_until(self._started, "the service to start")
        self.url, self.grpc_port = started["url"], started.get("grpc_port")
        self.port = httpx.URL(self.url).port
        self.client = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)

    def _started(self):
        assert self.process.poll() is None, self._log.read_text()
        return next((line for line in self.log() if "url" in line), None)

    def log(self):
        """The complete JSON lines so far."""
        lines = self._log.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def workers(self):
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if child.status() != psutil.STATUS_ZOMBIE]

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def stop(self):
        """Sends SIGTERM, waits for the drain, and returns the exit status."""
        self.client.close()
        self.process.terminate()
        return self.process.wait(PATIENCE)


@contextmanager
def serve(models, *flags, env=None, ulimit=None):
    """One worker on a free port, unless `flags` say otherwise. Yields once it listens."""
    command = [sys.executable, "-m", "seqserve", "serve", str(models), *map(str, flags)]
    if ulimit:
        command = ["sh", "-c", f'ulimit {ulimit} && exec "$@"', "sh", *command]
    defaults = {"SEQSERVE_PORT": "0", "SEQSERVE_WORKERS": "1", "SEQSERVE_THREADS": "1"}
    with TemporaryDirectory() as folder, (log := Path(folder, "log")).open("ab") as stderr:
        defaults["XDG_STATE_HOME"] = folder
        process = subprocess.Popen(command, stderr=stderr, env=os.environ | defaults | (env or {}))
        try:
            server = Server(process, log)
            try:
                yield server
            finally:
                server.stop()
        finally:
            process.kill()
            process.wait()
