"""`seqserve train forecaster`."""

from typing import Annotated

from seqserve.commands.evaluate import describe
from seqserve.commands.flags import READING_PANEL, File, Flags, with_flags
from seqserve.data.console import progress, results
from seqserve.routes.forecast.trained.options import Training
from seqserve.tables.options import Reading

from .flags import Base, Check, Config, Device, Epochs, Out, Seed

NOT_FOR_TRAINING = (
    "future_file",
    "label",
    "text",
    "pair",
    "window",
    "stride",
    "segments",
    "sample_rate",
)


@with_flags
def forecaster(
    file: File,
    out: Out,
    asked: Annotated[Training, Flags(Training, without=("test",))],
    reading: Annotated[Reading, Flags(Reading, without=NOT_FOR_TRAINING, panel=READING_PANEL)],
    config: Config = None,
    base: Base = None,
    epochs: Epochs = None,
    seed: Seed = None,
    device: Device = None,
    check: Check = False,
) -> None:
    """Train a forecaster on a wide or long table, or on one with a series in each row."""
    from ..training.checks import print_findings
    from ..training.forecast.api import forecaster_trainer
    from ..training.settings import read_settings

    settings = read_settings(config, epochs=epochs, seed=seed, device=device)
    trainer = forecaster_trainer(file, reading, asked, settings, base)
    if check:
        print_findings(trainer.check())
        return
    bundle = trainer.run(out)
    manifest = bundle.manifest
    for graph in manifest.graphs:
        if graph.scores and (graph.device, graph.precision) == ("cpu", manifest.precision):
            progress.print(f"On the validation part:\n{describe(graph.scores)}")
    results.print(bundle.folder)
