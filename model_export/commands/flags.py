"""The flags that the commands which make a bundle share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Out = Annotated[Path, Option(metavar="MODELS/NAME", help="Where the new version goes.")]
Test = Annotated[Path | None, Option(metavar="FILE", help="Scored at the end. It changes nothing.")]
Config = Annotated[Path | None, Option(metavar="FILE.toml", help="Changes the default settings.")]
Base = Annotated[
    str | None,
    Option("--from", metavar="HUB_ID|FOLDER", help="A checkpoint or bundle to start from."),
]
Epochs = Annotated[int | None, Option(metavar="N", min=1, help="Passes over the data.")]
Seed = Annotated[int | None, Option(metavar="N", min=0, help="0 by default.")]
Device = Annotated[str | None, Option(metavar="cpu|cuda", help="Where to train.")]
Check = Annotated[
    bool, Option("--check", help="Look for problems in the data and the model; do not train.")
]
