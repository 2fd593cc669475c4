"""`seqserve train`."""

from typing import Annotated

from typer import Option, Typer

from seqserve.commands import flags
from seqserve.commands.evaluate import describe
from seqserve.data.console import progress, results
from seqserve.data.errors import InputError
from seqserve.model import load

from .flags import Base, Check, Config, Device, Epochs, Out, Seed, Test

app = Typer(no_args_is_help=True)


@app.command()
def classifier(
    file: flags.File,
    out: Out,
    test: Test = None,
    config: Config = None,
    base: Base = None,
    epochs: Epochs = None,
    seed: Seed = None,
    device: Device = None,
    check: Check = False,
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

    from ..api import classifier_trainer
    from ..training.checks import print_findings
    from ..training.settings import read_settings

    settings = read_settings(config, epochs=epochs, seed=seed, device=device)
    trainer = classifier_trainer(file, reading, settings, base)
    reading = reading.model_copy(update={"stride": None})  # test windows do not overlap
    if check:
        print_findings(trainer.check((test, reading) if test else None))
        return
    bundle = trainer.run(out)
    results.print(bundle.folder)
    if test:
        model = load(bundle.folder)
        scores = model.task.read_holdout(test, reading).score(model)
        results.print(describe(scores | {"precision": model.session.precision}))


@app.command()
def forecaster(
    file: flags.File,
    out: Out,
    horizon: Annotated[int, Option(metavar="N", min=1, help="Steps to forecast.")],
    context: Annotated[
        int | None, Option(metavar="N", help="Steps to read. By default it follows the season.")
    ] = None,
    split: flags.Split = None,
    config: Config = None,
    base: Base = None,
    epochs: Epochs = None,
    seed: Seed = None,
    device: Device = None,
    check: Check = False,
    scaled: Annotated[
        bool, Option("--scaled", help="Print the scores in z-scores of the training part.")
    ] = False,
    id: flags.Id = None,
    time: flags.Time = None,
    target: flags.Target = None,
    future: flags.Future = None,
    frequency: flags.Frequency = None,
    date_format: flags.DateFormat = None,
    time_zone: flags.TimeZone = None,
    season: flags.Season = None,
) -> None:
    """Train a forecaster on a wide or long table, or on one with a series in each row."""
    reading = flags.reading_of(locals())
    from ..api import forecaster_trainer
    from ..training.checks import print_findings
    from ..training.settings import read_settings

    settings = read_settings(config, epochs=epochs, seed=seed, device=device)
    trainer = forecaster_trainer(file, reading, settings, base, context)
    if check:
        print_findings(trainer.check())
        return
    bundle = trainer.run(out)
    manifest = bundle.manifest
    for graph in manifest.graphs:
        if graph.scores and (graph.device, graph.precision) == ("cpu", manifest.precision):
            progress.print(f"On the validation part:\n{describe(graph.scores)}")
    results.print(bundle.folder)
