"""`seqserve demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from seqserve.data.console import progress, results
from seqserve.runtime.bundle import holds_bundle

PRETRAINED = {
    "sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "zero-shot": "amazon/chronos-bolt-small",
}


def demo(
    out: Annotated[Path, Option(metavar="MODELS", help="The folder of models.")] = Path("models"),
    pretrained: Annotated[
        bool, Option(help="Also import `sentiment` and `zero-shot` (460 MB from the hub).")
    ] = True,
) -> None:
    """Make the starter models that are not there yet."""
    from ..api import import_model
    from ..pretrained.checkpoint import UnreachableError
    from ..training.starters.seasonal import make_seasonal
    from ..training.starters.waves import make_waves

    for name, make in {"waves": make_waves, "seasonal": make_seasonal}.items():
        if not holds_bundle(out / name):
            progress.print(f"Training {name} on generated data")
            results.print(make(out / name).folder)
    for name, source in PRETRAINED.items():
        if pretrained and not holds_bundle(out / name):
            progress.print(f"Importing {source} as {name}")
            try:
                results.print(import_model(source, out / name).folder)
            except UnreachableError as error:
                progress.print(
                    f"{error}\nGoing on without the pretrained models. `waves` and `seasonal` are "
                    "ready; run `seqserve demo` again when the hub is in reach."
                )
                return
