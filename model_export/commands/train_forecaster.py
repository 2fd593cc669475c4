"""`seqserve train forecaster`."""

from typing import Annotated

from seqserve.cli.evaluate import describe
from seqserve.cli.flags import READING_PANEL, File, Flags, with_flags
from seqserve.core.console import progress, results
from seqserve.core.errors import InputError
from seqserve.evaluate.scoring import read_holdout, score_model
from seqserve.forecaster.spec import Training
from seqserve.forecaster.split import parse_split
from seqserve.io.options import Reading
from seqserve.model import load

from .flags import Base, Check, Config, Device, Epochs, Out, Promote, Seed

NOT_FOR_TRAINING = (
    "future_file",
    "keep",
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
    promote: Promote = False,
) -> None:
    """Train a forecaster on a wide or long table, or on one with a series in each row."""
    from ..forecaster_api import forecaster_trainer
    from ..training.checks import print_findings
    from ..training.settings import read_settings

    settings = read_settings(config, epochs=epochs, seed=seed, device=device)
    trainer = forecaster_trainer(file, reading, asked, settings, base)
    if check:
        print_findings(trainer.check())
        return
    bundle = trainer.run(out, promote=promote)
    if scores := bundle.manifest.validation_scores:
        progress.print(f"On the validation part:\n{describe(scores)}")
    results.print(bundle.folder)
    if asked.split and parse_split(asked.split)[2] > 0:
        model = load(bundle.folder, device="cpu")
        try:
            scores = score_model(model, read_holdout(model.task, file, reading, asked))
        except InputError as error:  # the model is made, so this is no failure
            progress.print(f"The test part cannot be scored. {error}")
        else:
            progress.print(f"On the test part:\n{describe(scores)}")
