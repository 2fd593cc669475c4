"""Arguments and flags that several commands share. Most fill the `Reading` field of their name."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..runtime.manifest import DeviceChoice, PrecisionChoice
from ..tables.options import Reading


def table_flag(metavar: str, text: str, **settings: Any) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Reading the file", **settings)


ModelPath = Annotated[Path, Argument(metavar="MODELS/NAME")]
File = Annotated[Path, Argument(metavar="FILE")]
Precision = Annotated[PrecisionChoice, Option(help="`auto` is the bundle's default.")]
Device = Annotated[DeviceChoice, Option(help="`auto` takes a GPU if there is one.")]
Horizon = Annotated[
    int | None, Option(metavar="N", min=1, help="Steps to forecast. The model's own by default.")
]
Split = Annotated[
    str | None,
    Option(metavar="TRAIN,VALIDATION,TEST", help="Cuts each series by time, in rows or fractions."),
]

Id = Annotated[str | None, table_flag("COLUMN", "Names the series or item. Takes `a,b` too.")]
Time = Annotated[str | None, table_flag("COLUMN", "Holds the times. Takes `date,hour` too.")]
Target = Annotated[list[str] | None, table_flag("COLUMN", "To forecast. Repeat it for several.")]
Future = Annotated[
    list[str] | None, table_flag("COLUMN", "A covariate known in advance. Repeat it for several.")
]
Label = Annotated[str | None, table_flag("COLUMN", "Holds the classes.")]
Text = Annotated[str | None, table_flag("COLUMN", "Holds the texts.")]
Pair = Annotated[str | None, table_flag("COLUMN", "Holds the second text of each pair.")]
Frequency = Annotated[
    str | None, table_flag("STEP", "Such as 15min, h, D, B (weekdays), W, M, Q, Y or irregular.")
]
DateFormat = Annotated[str | None, table_flag("FORMAT", "As for strptime, such as %d/%m/%Y.")]
TimeZone = Annotated[str | None, table_flag("ZONE", "Of the times, such as Europe/Berlin.")]
Season = Annotated[int | None, table_flag("N", "Steps in one cycle, such as 24 hours.", min=1)]
Window = Annotated[int | None, table_flag("N", "Cuts recordings into windows of N steps.", min=1)]
Stride = Annotated[
    int | None, table_flag("N", "Steps from one window or forecast origin to the next.", min=1)
]


def reading_of(arguments: dict[str, Any]) -> Reading:
    """`arguments` are a command's own, by name."""
    given = {name: arguments.get(name) for name in Reading.model_fields}
    return Reading.model_validate({name: each for name, each in given.items() if each is not None})
