"""The commands that make a bundle. Each imports torch only once it runs, so `--help` is quick."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from pydantic import NonNegativeInt, PositiveInt
from typer import Argument, Option, Typer

from seqserve.cli.flags import ENCODER_PANEL, TRAINING_PANEL, File, Flags, ModelPath, with_flags
from seqserve.core.console import results
from seqserve.core.errors import InputError
from seqserve.core.record import Record, option
from seqserve.forecaster.spec import Training
from seqserve.io.options import Reading

from .training.job import Job, read_settings

# The reading flags that apply to a file of labelled items.
LABELLED = (
    "label",
    "id",
    "time",
    "text",
    "pair",
    "date_format",
    "encoding",
    "decimal",
    "sheet",
    "na",
    "stride",
)
LabelledReading = Annotated[Reading, Flags(Reading, only=LABELLED)]
WindowedReading = Annotated[Reading, Flags(Reading, only=(*LABELLED, "window", "sample_rate"))]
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
Channels = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="A channel to read. Repeat it for several; all by default.",
        rich_help_panel=ENCODER_PANEL,
    ),
]

Out = Annotated[Path, Option(metavar="MODELS/NAME", help="Where the new version goes.")]
Test = Annotated[Path | None, Option(metavar="FILE", help="Scored at the end. It changes nothing.")]
Base = Annotated[
    str | None,
    Option(
        "--from",
        metavar="HUB_ID|FOLDER",
        help="A checkpoint or bundle to start from. For texts, `scratch` takes none.",
        rich_help_panel=TRAINING_PANEL,
    ),
]
MultiLabel = Annotated[
    bool,
    Option(
        "--multi-label",
        help="An item has any number of labels: joined by , ; or |, or a 0/1 column for each.",
        rich_help_panel=ENCODER_PANEL,
    ),
]
Check = Annotated[
    bool, Option("--check", help="Look for problems in the data and the model; do not train.")
]
Promote = Annotated[
    bool, Option("--promote", help="Serve the new version even if it would be held back.")
]


Data = Annotated[
    Path | None,
    Option(metavar="FILE", help="Real, labelled inputs for calibrating and checking INT8."),
]
Labelled = Annotated[
    Path, Argument(metavar="FILE", help="Labelled items, such as the model's training file.")
]
Encoder = Annotated[
    str | None,
    Option("--from", metavar="HUB_ID|FOLDER", help="The encoder that compares texts."),
]


class Fitting(Record):
    """The flags that change the training settings."""

    config: Path | None = option("Changes the default settings.", "FILE.toml")
    epochs: PositiveInt | None = option("Passes over the data.", "N")
    seed: NonNegativeInt | None = option("0 by default.", "N")
    device: str | None = option("Where to train.", "cpu|cuda")

    def make_job(
        self, file: Path, reading: Reading, base: str | None, out: Path | None, test: Path | None
    ) -> Job:
        for path in filter(None, (file, test)):
            if not path.exists():  # said now, and not after training
                raise InputError(f"{path} does not exist. Check the path.")
        settings = read_settings(self.config, **self.model_dump(exclude={"config"}))
        return Job(file, reading, settings, base, out, test)


class Sizes(Record):
    layers: PositiveInt | None = option("Layers to keep.", "N")
    heads: PositiveInt | None = option("Heads to keep in each layer.", "N")
    ff_width: PositiveInt | None = option("Feed-forward units to keep in each layer.", "N")


FittingFlags = Annotated[Fitting, Flags(Fitting)]
StudentFlags = Annotated[Fitting, Flags(Fitting, without=("device",))]

app = Typer(no_args_is_help=True)


@app.command()
@with_flags
def classifier(
    file: File,
    out: Out,
    fitting: FittingFlags,
    reading: WindowedReading,
    multi_label: MultiLabel = False,
    channel: Channels = None,
    test: Test = None,
    base: Base = None,
    check: Check = False,
    promote: Promote = False,
) -> None:
    """Train a classifier on sequences or texts: a file, or a folder with one folder a class."""
    from .api import choose_trainer
    from .training.targets import Classes, LabelSets

    reading = reading.model_copy(update={"target": tuple(channel or ())})
    job = fitting.make_job(file, reading, base, out, test)
    trainer = choose_trainer(job, LabelSets if multi_label else Classes)
    trainer.run_command(check=check, promote=promote)


@app.command()
@with_flags
def regressor(
    file: File,
    out: Out,
    fitting: FittingFlags,
    reading: WindowedReading,
    target: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of numbers to predict.")
    ] = None,
    channel: Channels = None,
    test: Test = None,
    base: Base = None,
    check: Check = False,
    promote: Promote = False,
) -> None:
    """Train a model that gives a number and its interval for each sequence or text."""
    from .api import choose_trainer
    from .training.targets import Numbers

    columns = {"label": target or reading.label, "target": tuple(channel or ())}
    job = fitting.make_job(file, reading.model_copy(update=columns), base, out, test)
    choose_trainer(job, Numbers).run_command(check=check, promote=promote)


@app.command()
@with_flags
def tagger(
    file: File,
    out: Out,
    reading: Annotated[Reading, Flags(Reading, only=("text", "label", "encoding"))],
    fitting: FittingFlags,
    test: Test = None,
    base: Base = None,
    promote: Promote = False,
) -> None:
    """Train a model that finds entities, on a CoNLL file or on JSON Lines with spans."""
    from .training.text.tagger import TaggerTrainer

    job = fitting.make_job(file, reading, base, out, test)
    TaggerTrainer(job).run_command(check=False, promote=promote)


@app.command()
@with_flags
def forecaster(
    file: File,
    out: Out,
    fitting: FittingFlags,
    asked: Annotated[Training, Flags(Training, without=("test",))],
    reading: Annotated[Reading, Flags(Reading, without=NOT_FOR_TRAINING)],
    base: Base = None,
    check: Check = False,
    promote: Promote = False,
) -> None:
    """Train a forecaster on a wide or long table, or on one with a series in each row."""
    from .api import choose_forecast_trainer

    job = fitting.make_job(file, reading, base, out, None)
    choose_forecast_trainer(job, asked).run_command(check=check, promote=promote)


def import_(
    source: Annotated[
        str, Argument(metavar="HUB_ID|FOLDER", help="A hub id may end in @revision.")
    ],
    out: Out,
    data: Data = None,
    blend: Annotated[
        bool, Option(help="Blend Chronos with classical forecasts, or let it answer alone.")
    ] = True,
    exits: Annotated[
        bool, Option(help="With --data, try early exits for a text classifier.")
    ] = True,
    promote: Promote = False,
) -> None:
    """Make a bundle from a text or image classifier, a cross-encoder, a token classifier, a
    sentence-transformers model, or Chronos."""
    from .api import import_model

    bundle = import_model(source, out, data=data, blend=blend, exits=exits, promote=promote)
    results.print(bundle.folder)


def export(
    model: Annotated[Path, Argument(metavar="MODELS/NAME")],
    data: Data = None,
    cuda_int8: Annotated[
        bool,
        Option("--cuda-int8", help="Add a CUDA graph with INT8 weights: smaller, but slower."),
    ] = False,
    exits: Annotated[bool, Option(help="Keep a text classifier's early exits.")] = True,
    promote: Promote = False,
) -> None:
    """Export a new version from a model's stored weights."""
    from .api import export_model

    bundle = export_model(model, data=data, cuda_int8=cuda_int8, exits=exits, promote=promote)
    results.print(bundle.folder)


@with_flags
def distill(
    model: ModelPath,
    file: Labelled,
    out: Out,
    fitting: StudentFlags,
    reading: LabelledReading,
    unlabelled: Annotated[
        Path | None, Option(metavar="FILE", help="More items, which the teacher answers.")
    ] = None,
    test: Test = None,
    promote: Promote = False,
) -> None:
    """Teach a much smaller classifier to answer as this one does, and compare the two."""
    from .training.compress import DISTILL, compress_model

    job = fitting.make_job(file, reading, str(model), out, test)
    compress_model(job, DISTILL, unlabelled, promote)


@with_flags
def prune(
    model: ModelPath,
    file: Labelled,
    out: Out,
    fitting: StudentFlags,
    sizes: Annotated[Sizes, Flags(Sizes)],
    reading: LabelledReading,
    test: Test = None,
    promote: Promote = False,
) -> None:
    """Remove a classifier's least useful parts, fine-tune it, and compare the two.

    Without --layers, --heads or --ff-width, about a third of the heads and units go.
    """
    from .training.compress import PRUNE, compress_model

    job = fitting.make_job(file, reading, str(model), out, test)
    job.settings["encoder"] |= sizes.model_dump(exclude_none=True)
    compress_model(job, PRUNE, None, promote)


@with_flags
def audit(
    file: File,
    reading: WindowedReading,
    base: Encoder = None,
    output: Annotated[
        Path | None,
        Option(metavar="FILE", help="A table, .json or .jsonl. By default, prints CSV."),
    ] = None,
    multi_label: MultiLabel = False,
    channel: Channels = None,
) -> None:
    """List a file's rows by how doubtful their label is, from out-of-fold predictions."""
    from .training.audit import write_audit
    from .training.targets import Classes, LabelSets

    reading = reading.model_copy(update={"target": tuple(channel or ())})
    job = Fitting().make_job(file, reading, base, None, None)
    write_audit(job, LabelSets if multi_label else Classes, output)


TRAINING_COMMANDS: dict[str, Callable[..., None] | Typer] = {
    "train": app,
    "import": import_,
    "export": export,
    "distill": distill,
    "prune": prune,
    "audit": audit,
}
