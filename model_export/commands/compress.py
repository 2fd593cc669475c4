"""`seqserve distill` and `seqserve prune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from seqserve.commands import flags
from seqserve.data.console import progress, results

from .flags import Config, Epochs, Out, Seed, Test

if TYPE_CHECKING:
    from ..training.compress.student import Recipe

Labelled = Annotated[
    Path, Argument(metavar="FILE", help="Labelled items, such as the model's training file.")
]
Layers = Annotated[int | None, Option(metavar="N", min=1, help="Layers to keep.")]
Heads = Annotated[int | None, Option(metavar="N", min=1, help="Heads to keep in each layer.")]
Units = Annotated[
    int | None, Option(metavar="N", min=1, help="Feed-forward units to keep in each layer.")
]


def distill(
    model: flags.ModelPath,
    file: Labelled,
    out: Out,
    unlabelled: Annotated[
        Path | None, Option(metavar="FILE", help="More items, which the teacher answers.")
    ] = None,
    test: Test = None,
    config: Config = None,
    epochs: Epochs = None,
    seed: Seed = None,
    label: flags.Label = None,
    id: flags.Id = None,
    time: flags.Time = None,
    text: flags.Text = None,
    pair: flags.Pair = None,
    date_format: flags.DateFormat = None,
    stride: flags.Stride = None,
) -> None:
    """Teach a much smaller classifier to answer as this one does, and compare the two."""
    from ..training.compress.student import DISTILL

    compress(DISTILL, locals())


def prune(
    model: flags.ModelPath,
    file: Labelled,
    out: Out,
    layers: Layers = None,
    heads: Heads = None,
    ff_width: Units = None,
    test: Test = None,
    config: Config = None,
    epochs: Epochs = None,
    seed: Seed = None,
    label: flags.Label = None,
    id: flags.Id = None,
    time: flags.Time = None,
    text: flags.Text = None,
    pair: flags.Pair = None,
    date_format: flags.DateFormat = None,
    stride: flags.Stride = None,
) -> None:
    """Remove a classifier's least useful parts, fine-tune it, and compare the two.

    Without --layers, --heads or --ff-width, about a third of the heads and units go.
    """
    from ..training.compress.student import PRUNE

    compress(PRUNE, locals())


def compress(recipe: "Recipe", arguments: dict[str, Any]) -> None:
    """`arguments` are the command's own, by name."""
    from ..training.compress.comparison import compare
    from ..training.compress.trainer import StudentTrainer, open_teacher, read_labelled
    from ..training.settings import read_settings

    settings, reading = read_settings(arguments["config"]), flags.reading_of(arguments)
    flagged = {"encoder": ("layers", "heads", "ff_width"), "training": ("epochs", "seed")}
    for table, names in flagged.items():
        settings[table] |= {key: arguments[key] for key in names if arguments.get(key) is not None}

    teacher = open_teacher(arguments["model"])
    labelled = read_labelled(teacher, arguments["file"], reading)
    more, file = arguments.get("unlabelled"), arguments["test"]
    without_label = reading.model_copy(update={"label": None})
    unlabelled = list(teacher.task.read_items(more, without_label)) if more else []
    test = file and read_labelled(teacher, file, reading.model_copy(update={"stride": None}))
    trainer = StudentTrainer(teacher, labelled, unlabelled, recipe, settings)
    bundle, held_out = trainer.run(arguments["out"]), trainer.holdout
    results.print(bundle.folder)
    results.print(compare(teacher.bundle, bundle, test or held_out))
    if held_out and not test:
        progress.print(
            "These scores are from held-out items of FILE. If the first model was trained on them, "
            "they flatter it: --test gives a fair comparison."
        )
