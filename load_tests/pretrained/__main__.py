"""Times DistilBERT on SST-2 and Chronos on M4 Hourly, on one thread, beside their peers."""

import json
import sys
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from seqserve.runtime import kernels
from seqserve.runtime.bundle import holds_bundle

from ..hardware import cpu_name, hold_peers

SOURCES = {
    "sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "bolt": "amazon/chronos-bolt-small",
    "chronos-2": "amazon/chronos-2",
}


class Name(StrEnum):
    SENTIMENT = "sentiment"
    BOLT = "bolt"
    CHRONOS_2 = "chronos-2"


def main(
    data: Annotated[Path, typer.Option(envvar="SEQSERVE_DATA", help="The public data sets.")],
    names: Annotated[list[Name] | None, typer.Argument(help="By default, all.")] = None,
    files: Annotated[Path | None, typer.Option(help="Keep the converted models here.")] = None,
    prepare: Annotated[bool, typer.Option("--prepare", help="Only fill --files.")] = False,
) -> None:
    """Prints one JSON object. Each `speedup` is our ratio to the fastest peer."""
    print(f"{cpu_name()}, kernels on {kernels.active_isa()}; {hold_peers()}.", file=sys.stderr)
    from seqserve.model_export import import_model  # a peer reads the CPU's features at its import

    from . import chronos, sentiment, sentiment_peers

    results: dict[Name, object] = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = files or Path(temporary)
        for name in names or Name:
            source, bundle = SOURCES[name], folder / name
            if not holds_bundle(bundle):
                import_model(source, bundle)
            if name is Name.SENTIMENT:
                sentiment_peers.convert(source, bundle, data, folder / "peers")
            if prepare:
                continue
            if name is Name.SENTIMENT:
                results[name] = sentiment.compare(bundle, data, folder / "peers")
            else:
                results[name] = chronos.compare(source, bundle, data)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
