"""`seqserve train classifier`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from seqserve.commands import flags
from seqserve.console import results
from seqserve.errors import InputError
from seqserve.readers.options import Reading


def classifier(
    file: flags.File,
    out: Annotated[Path, Option(metavar="MODELS/NAME", help="Where the new version goes.")],
    test: Annotated[
        Path | None, Option(metavar="FILE", help="Scored at the end. It changes nothing.")
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE.toml", help="Changes to the default settings.")
    ] = None,
    base: Annotated[
        str | None,
        Option("--from", metavar="HUB_ID|FOLDER", help="Start from this encoder or bundle."),
    ] = None,
    epochs: Annotated[int | None, Option(metavar="N", min=1, help="Passes over the data.")] = None,
    seed: Annotated[int | None, Option(metavar="N", min=0, help="0 by default.")] = None,
    device: Annotated[str | None, Option(metavar="cpu|cuda", help="Where to train.")] = None,
    check: Annotated[
        bool, Option("--check", help="Look for problems in the data and the model; do not train.")
    ] = False,
    label: flags.Label = None,
    id: flags.Id = None,
    time: flags.Time = None,
    channel: Annotated[
        list[str] | None,
        flags.table_flag("NAME", "To read. Repeat it for several; all by default."),
    ] = None,
    text: flags.Text = None,
    pair: flags.Pair = None,
    date_format: flags.DateFormat = None,
    window: flags.Window = None,
    stride: flags.Stride = None,
) -> None:
    """Train a classifier on sequences or texts: a file, or a folder with one folder a class."""
    reading = flags.reading_of(locals() | {"target": channel})
    for path in filter(None, (file, test)):
        if not path.exists():  # said now, and not after training
            raise InputError(f"{path} does not exist. Check the path.")

    from seqserve.commands.evaluate import describe
    from seqserve.model import load

    from ..training.series import train_classifier

    choices = {"epochs": epochs, "seed": seed, "device": device}
    test_reading = reading.model_copy(update={"stride": None})  # its windows do not overlap
    if check:
        check_classifier(file, test, reading, config, choices, base)
        return
    bundle = train_classifier(
        file,
        out,
        config=config,
        base=base,
        epochs=epochs,
        seed=seed,
        device=device,
        **dict(reading),
    )
    results.print(bundle.folder)
    if test:
        model = load(bundle.folder)
        scores = model.task.read_holdout(test, test_reading).score(model)
        results.print(describe(scores | {"precision": model.session.precision}))


def check_classifier(
    file: Path,
    test: Path | None,
    reading: Reading,
    config: Path | None,
    choices: dict[str, int | str | None],
    base: str | None,
) -> None:
    from ..training.checks import print_findings
    from ..training.series import open_training
    from ..training.series_checks import check_series
    from ..training.settings import read_settings

    run = open_training(file, reading, read_settings(config), choices, base)
    print_findings(check_series(run, test, reading))
