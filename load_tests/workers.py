"""Peers run in processes of their own, which may have other environments."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "NUMBA")}

Ask = Callable[..., Any]


@contextmanager
def worker(name: str, python: Path, script: Path) -> Iterator[Ask]:
    """Sends each call's arguments to the script as a line of JSON, and reads one line back."""
    command = [str(python), "-P", str(script)]
    pipe, environment = subprocess.PIPE, os.environ | ONE_THREAD
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:

        def ask(*request: object) -> Any:
            assert process.stdin and process.stdout
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            if not (reply := process.stdout.readline()):
                raise SystemExit(f"{name} stopped. Is it installed for {python}?")
            return json.loads(reply)

        yield ask
