"""`python -m load_tests.serving [peers|overload|faults|soak]`, on Linux."""

import json
import resource
import shutil
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import typer

from seqserve.runtime import kernels
from seqserve.runtime.session import available_cpus

from ..hardware import cpu_name
from . import endurance, report
from .comparison import PEERS, compare
from .defaults import CLASSIFIER, FORECASTER, fastest_setup

Test = Literal["peers", "overload", "faults", "soak"]


def main(
    test: Annotated[Test, typer.Argument()] = "peers",
    rounds: Annotated[int, typer.Option(min=1, help="Turns of one second.")] = 3,
    peer: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(PEERS)}; or all.")] = None,
    lend_kernels: Annotated[bool, typer.Option(help="The peers run our kernels too.")] = False,
    epochs: Annotated[int | None, typer.Option(help="Trains less, for a trial run.")] = None,
    out: Annotated[Path, typer.Option(help="For the results and models.")] = Path("build/serving"),
) -> None:
    """Load the service on loopback: beside its peers, past its capacity, or through faults."""
    if test == "peers" and not shutil.which("wrk"):
        sys.exit("This needs wrk. On Debian: apt-get install wrk")
    if unknown := set(peer or ()) - set(PEERS):
        sys.exit(f"There is no peer {unknown.pop()}. Choose from {', '.join(PEERS)}.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are ended too
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    out.mkdir(parents=True, exist_ok=True)
    machine = f"{cpu_name()}, {available_cpus()} cores, {kernels.active_isa()}"
    print(machine, end="\n\n", flush=True)
    found: dict[str, Any] = {}
    with TemporaryDirectory() as folder:
        if test == "peers":
            for subject in (CLASSIFIER, FORECASTER):
                model = subject.trained(out / "models", epochs)
                stock = fastest_setup(subject, model, Path(folder), lend_kernels)
                found[subject.name] = compare(subject, model, stock, peer or PEERS, rounds)
                print(report.tables(subject.name, found[subject.name]), flush=True)
                report.draw(found[subject.name], out / f"{subject.name}.png")
        else:
            found = getattr(endurance, test)(Path(folder))
            print(*(f"{name}: {json.dumps(result)}" for name, result in found.items()), sep="\n")
    (out / f"{test}.json").write_text(json.dumps({"machine": machine} | found, indent=1))


if __name__ == "__main__":
    typer.run(main)
