"""`seqserve demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from seqserve.core.console import progress, results
from seqserve.core.errors import InputError
from seqserve.runtime.bundle import holds_bundle

TRAINED = ("waves", "seasonal")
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
    wanted = [*TRAINED, *PRETRAINED] if pretrained else TRAINED
    for name in wanted:
        if holds_bundle(out / name):
            continue
        if name in TRAINED:
            train_starter(name, out)
        else:
            import_starter(name, out)


# These import torch only once a model is missing, since `make serve` runs `demo` at every start.
def train_starter(name: str, out: Path) -> None:
    from .training.starters import make_seasonal, make_waves

    progress.print(f"Training {name} on generated data")
    make = {"waves": make_waves, "seasonal": make_seasonal}[name]
    results.print(make(out / name).folder)


def import_starter(name: str, out: Path) -> None:
    from .api import import_model

    progress.print(f"Importing {PRETRAINED[name]} as {name}")
    try:
        results.print(import_model(PRETRAINED[name], out / name).folder)
    except InputError as error:  # the hub is out of reach, or a download stopped half way
        progress.print(
            f"{error}\nGoing on without `{name}`. `make serve` and `seqserve demo` try it again."
        )
