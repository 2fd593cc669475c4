"""`seqserve train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from seqserve.cli.evaluate import describe
from seqserve.cli.flags import File, with_flags
from seqserve.core.console import results
from seqserve.core.errors import InputError
from seqserve.evaluate.scoring import read_holdout, score_model
from seqserve.io.options import Reading
from seqserve.model import load

from ..training.settings import Settings, read_settings
from .flags import (
    Base,
    Channels,
    Check,
    Config,
    Device,
    Epochs,
    MultiLabel,
    Out,
    Promote,
    Seed,
    Test,
    WindowedReading,
)
from .train_forecaster import forecaster

if TYPE_CHECKING:
    from ..training.targets import Targets

app = Typer(no_args_is_help=True)


@app.command()
@with_flags
def classifier(
    file: File,
    out: Out,
    reading: WindowedReading,
    multi_label: MultiLabel = False,
    channel: Channels = None,
    test: Test = None,
    config: Config = None,
    base: Base = None,
    epochs: Epochs = None,
    seed: Seed = None,
    device: Device = None,
    check: Check = False,
    promote: Promote = False,
) -> None:
    """Train a classifier on sequences or texts: a file, or a folder with one folder a class."""
    from ..training.targets import Classes, LabelSets

    reading = reading.model_copy(update={"target": tuple(channel or ())})
    settings = read_settings(config, epochs=epochs, seed=seed, device=device)
    kind = LabelSets if multi_label else Classes
    train(kind, file, out, reading, settings, base, test, check=check, promote=promote)


@app.command()
@with_flags
def regressor(
    file: File,
    out: Out,
    reading: WindowedReading,
    target: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of numbers to predict.")
    ] = None,
    channel: Channels = None,
    test: Test = None,
    config: Config = None,
    base: Base = None,
    epochs: Epochs = None,
    seed: Seed = None,
    device: Device = None,
    check: Check = False,
    promote: Promote = False,
) -> None:
    """Train a model that gives a number and its interval for each sequence or text."""
    from ..training.targets import Numbers

    columns = {"label": target or reading.label, "target": tuple(channel or ())}
    settings = read_settings(config, epochs=epochs, seed=seed, device=device)
    train(
        Numbers,
        file,
        out,
        reading.model_copy(update=columns),
        settings,
        base,
        test,
        check=check,
        promote=promote,
    )


def train(
    kind: type["Targets"],
    file: Path,
    out: Path,
    reading: Reading,
    settings: Settings,
    base: str | None,
    test: Path | None,
    *,
    check: bool,
    promote: bool,
) -> None:
    for path in filter(None, (file, test)):
        if not path.exists():  # said now, and not after training
            raise InputError(f"{path} does not exist. Check the path.")

    from ..api import choose_trainer
    from ..training.checks import print_findings

    trainer = choose_trainer(file, reading, settings, base, kind)
    reading = reading.model_copy(update={"stride": None})  # test windows do not overlap
    if check:
        print_findings(trainer.check((test, reading) if test else None))
        return
    bundle = trainer.run(out, promote=promote)
    results.print(bundle.folder)
    if test:
        model = load(bundle.folder)
        scores = score_model(model, read_holdout(model.task, test, reading))
        results.print(describe(scores | {"precision": model.session.precision}))


app.command()(forecaster)
