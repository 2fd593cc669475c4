"""The flags that the commands which make a bundle share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from seqserve.cli.flags import READING_PANEL, Flags
from seqserve.io.options import Reading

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
LabelledReading = Annotated[Reading, Flags(Reading, only=LABELLED, panel=READING_PANEL)]
WindowedReading = Annotated[
    Reading, Flags(Reading, only=(*LABELLED, "window", "sample_rate"), panel=READING_PANEL)
]
Channels = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="A channel to read. Repeat it for several; all by default.",
        rich_help_panel=READING_PANEL,
    ),
]

Out = Annotated[Path, Option(metavar="MODELS/NAME", help="Where the new version goes.")]
Test = Annotated[Path | None, Option(metavar="FILE", help="Scored at the end. It changes nothing.")]
Config = Annotated[Path | None, Option(metavar="FILE.toml", help="Changes the default settings.")]
Base = Annotated[
    str | None,
    Option(
        "--from",
        metavar="HUB_ID|FOLDER",
        help="A checkpoint or bundle to start from. For texts, `scratch` takes none.",
    ),
]
MultiLabel = Annotated[
    bool,
    Option(
        "--multi-label",
        help="An item has any number of labels: joined by , ; or |, or a 0/1 column for each.",
    ),
]
Epochs = Annotated[int | None, Option(metavar="N", min=1, help="Passes over the data.")]
Seed = Annotated[int | None, Option(metavar="N", min=0, help="0 by default.")]
Device = Annotated[str | None, Option(metavar="cpu|cuda", help="Where to train.")]
Check = Annotated[
    bool, Option("--check", help="Look for problems in the data and the model; do not train.")
]
Promote = Annotated[
    bool, Option("--promote", help="Serve the new version even if it would be held back.")
]
