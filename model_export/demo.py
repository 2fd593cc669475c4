"""`seqserve demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from seqserve.core.console import progress, results
from seqserve.core.errors import BundleError, InputError
from seqserve.runtime.bundle import holds_bundle, open_bundle

TRAINED = ("waves", "seasonal")
PRETRAINED = {
    "sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "vectors": "sentence-transformers/all-MiniLM-L6-v2",
    "zero-shot": "amazon/chronos-2",
}


def demo(
    out: Annotated[Path, Option(metavar="MODELS", help="The folder of models.")] = Path("models"),
    pretrained: Annotated[
        bool, Option(help="Also make `sentiment`, `vectors` and `zero-shot` (840 MB from the hub).")
    ] = True,
    upgrade: Annotated[
        bool, Option("--upgrade", help="Add today's `zero-shot` as a new version of an older one.")
    ] = False,
) -> None:
    """Make the starter models that are not there yet."""
    for name in [*TRAINED, *PRETRAINED] if pretrained else TRAINED:
        if name == "vectors" and any(read_kind(each) == "text_embedder" for each in out.glob("*")):
            continue  # as a default model, it would take over that one's requests
        if not holds_bundle(out / name):
            make_starter(name, out)
        elif name == "zero-shot" and read_kind(out / name) not in (None, "zero_shot"):
            if upgrade:
                make_starter(name, out)
            else:
                progress.print(
                    f"{out / name} is another model than today's `zero-shot`, and stays as it is. "
                    f"To add today's as a new version: seqserve demo --out {out} --upgrade"
                )


def read_kind(model: Path) -> str | None:
    try:
        return open_bundle(model).manifest.kind
    except BundleError:  # the service reports a damaged model, and must still start
        return None


def make_starter(name: str, out: Path) -> None:
    # torch is imported only for a missing model, since `make serve` runs `demo` at every start.
    from .api import import_model
    from .training.starters import make_seasonal, make_waves, make_zero_shot

    if name in TRAINED:
        progress.print(f"Training {name} on generated data")
        results.print({"waves": make_waves, "seasonal": make_seasonal}[name](out / name).folder)
        return
    progress.print(f"Importing {PRETRAINED[name]} as {name}")
    make = make_zero_shot if name == "zero-shot" else import_model
    try:
        results.print(make(PRETRAINED[name], out / name).folder)
    except InputError as error:  # the hub is out of reach, or a download stopped half way
        progress.print(
            f"{error}\nGoing on without `{name}`. `make serve` and `seqserve demo` try it again."
        )
