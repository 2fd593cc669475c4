"""`python -m load_tests.serving [peers|overload|faults|soak]`, on Linux."""

import json
import resource
import shutil
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import typer

from seqserve.runtime import kernels
from seqserve.runtime.session import available_cpus

from ..hardware import cpu_name
from . import endurance, report
from .comparison import compare


def main(
    test: Annotated[Literal["peers", "overload", "faults", "soak"], typer.Argument()] = "peers",
    rounds: Annotated[int, typer.Option(min=1, help="Turns of one second, for `peers`.")] = 7,
    out: Annotated[Path, typer.Option(help="For the results.")] = Path("build/serving"),
) -> None:
    """Load the service on loopback: beside its peers, past its capacity, or through faults."""
    if test == "peers" and not shutil.which("wrk"):
        sys.exit("This needs wrk. On Debian: apt-get install wrk")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are ended too
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    out.mkdir(parents=True, exist_ok=True)
    machine = f"{cpu_name()}, {available_cpus()} cores, {kernels.active_isa()}"
    print(machine, end="\n\n", flush=True)
    with TemporaryDirectory() as folder:
        if test == "peers":
            found = compare(Path(folder), rounds)
            print(report.tables(found))
            report.draw(found, out / "peers.png")
        else:
            found = getattr(endurance, test)(Path(folder))
            print(*(f"{name}: {json.dumps(result)}" for name, result in found.items()), sep="\n")
    (out / f"{test}.json").write_text(json.dumps({"machine": machine} | found, indent=1))


if __name__ == "__main__":
    typer.run(main)
