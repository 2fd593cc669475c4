"""Times each graph of a bundle that this machine can run, at several batch sizes."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import seqserve
from seqserve.runtime.bundle import open_bundle
from seqserve.runtime.session import DeviceError

from .timing import interleave

BATCH_SIZES = (1, 32, 256)


def main(model: Annotated[Path, typer.Argument(metavar="MODELS/NAME")]) -> None:
    """Prints the items a second for copies of the bundle's example, over the whole call."""
    manifest, loaded = open_bundle(model).manifest, {}
    for graph in manifest.graphs:
        name = f"{graph.device} {graph.precision}"
        try:
            loaded[name] = seqserve.load(model, device=graph.device, precision=graph.precision)
        except DeviceError as error:
            print(f"{name} is left out. {error}", file=sys.stderr)

    def answer(each: seqserve.Model, size: int) -> None:
        each.ask(each.task.route, [manifest.example] * size)

    results = {}
    for size in BATCH_SIZES:
        times = interleave({name: partial(answer, each, size) for name, each in loaded.items()}, 2)
        results[f"batch {size}"] = {name: size / seconds for name, seconds in times.items()}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
