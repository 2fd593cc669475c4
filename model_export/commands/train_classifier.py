"""`seqserve train classifier`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from seqserve.commands import flags
from seqserve.data.console import results
from seqserve.data.errors import InputError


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

    from ..training.checks import print_findings
    from ..training.classifier import open_run

    run = open_run(file, reading, config, {"epochs": epochs, "seed": seed, "device": device}, base)
    reading = reading.model_copy(update={"stride": None})  # test windows do not overlap
    if check:
        print_findings(run.check(test, reading))
        return
    bundle = run.run(out)
    results.print(bundle.folder)
    if test:
        model = load(bundle.folder)
        scores = model.task.read_holdout(test, reading).score(model)
        results.print(describe(scores | {"precision": model.session.precision}))
