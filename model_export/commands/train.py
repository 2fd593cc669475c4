"""`seqserve train`."""

from typer import Typer

from seqserve.commands.evaluate import describe
from seqserve.commands.flags import File, with_flags
from seqserve.data.console import results
from seqserve.data.errors import InputError
from seqserve.model import load

from .flags import Base, Channels, Check, Config, Device, Epochs, Out, Seed, Test, WindowedReading
from .train_forecaster import forecaster

app = Typer(no_args_is_help=True)


@app.command()
@with_flags
def classifier(
    file: File,
    out: Out,
    reading: WindowedReading,
    channel: Channels = None,
    test: Test = None,
    config: Config = None,
    base: Base = None,
    epochs: Epochs = None,
    seed: Seed = None,
    device: Device = None,
    check: Check = False,
) -> None:
    """Train a classifier on sequences or texts: a file, or a folder with one folder a class."""
    reading = reading.model_copy(update={"target": tuple(channel or ())})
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


app.command()(forecaster)
