"""`seqserve distill` and `seqserve prune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import PositiveInt
from typer import Argument, Option

from seqserve.cli.flags import Flags, ModelPath, with_flags
from seqserve.core.console import progress, results
from seqserve.core.record import Record, option
from seqserve.io.options import Reading

from ..training.settings import Settings, read_settings
from .flags import Config, Epochs, LabelledReading, Out, Promote, Seed, Test

if TYPE_CHECKING:
    from ..training.compress.student import Recipe

Labelled = Annotated[
    Path, Argument(metavar="FILE", help="Labelled items, such as the model's training file.")
]


class Sizes(Record):
    layers: PositiveInt | None = option("Layers to keep.", "N")
    heads: PositiveInt | None = option("Heads to keep in each layer.", "N")
    ff_width: PositiveInt | None = option("Feed-forward units to keep in each layer.", "N")


@with_flags
def distill(
    model: ModelPath,
    file: Labelled,
    out: Out,
    reading: LabelledReading,
    unlabelled: Annotated[
        Path | None, Option(metavar="FILE", help="More items, which the teacher answers.")
    ] = None,
    test: Test = None,
    config: Config = None,
    epochs: Epochs = None,
    seed: Seed = None,
    promote: Promote = False,
) -> None:
    """Teach a much smaller classifier to answer as this one does, and compare the two."""
    from ..training.compress.student import DISTILL

    settings = read_settings(config, epochs=epochs, seed=seed)
    compress(DISTILL, model, file, out, reading, settings, test, unlabelled, promote=promote)


@with_flags
def prune(
    model: ModelPath,
    file: Labelled,
    out: Out,
    sizes: Annotated[Sizes, Flags(Sizes)],
    reading: LabelledReading,
    test: Test = None,
    config: Config = None,
    epochs: Epochs = None,
    seed: Seed = None,
    promote: Promote = False,
) -> None:
    """Remove a classifier's least useful parts, fine-tune it, and compare the two.

    Without --layers, --heads or --ff-width, about a third of the heads and units go.
    """
    from ..training.compress.student import PRUNE

    settings = read_settings(config, epochs=epochs, seed=seed)
    settings["encoder"] |= sizes.model_dump(exclude_none=True)
    compress(PRUNE, model, file, out, reading, settings, test, promote=promote)


def compress(
    recipe: "Recipe",
    model: Path,
    file: Path,
    out: Path,
    reading: Reading,
    settings: Settings,
    test: Path | None,
    unlabelled: Path | None = None,
    *,
    promote: bool,
) -> None:
    from ..training.compress.trainer import StudentTrainer, compare, open_teacher, read_labelled

    teacher = open_teacher(model)
    labelled = read_labelled(teacher, file, reading)
    without_label = reading.model_copy(update={"label": None})
    more = teacher.task.read(unlabelled, without_label) if unlabelled else ()
    without_overlap = reading.model_copy(update={"stride": None})
    scored = read_labelled(teacher, test, without_overlap) if test else None
    trainer = StudentTrainer(teacher, labelled, more, recipe, settings)
    bundle = trainer.run(out, promote=promote)
    results.print(bundle.folder)
    results.print(compare(teacher.bundle, bundle, scored or trainer.holdout))
    if trainer.holdout and not scored:
        progress.print(
            "These scores are from held-out items of FILE. If the first model was trained on them, "
            "they flatter it: --test gives a fair comparison."
        )
