"""What a caller may ask of `/anomalies`, and of its evaluation."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from ..core.record import Record, option
from ..io.options import Stepping
from ..task import Count, Options

DEFAULT_LEVEL = 0.9999
LEVEL = "Flag the steps that score above this. Of normal steps, about 1 - level do."

Level = Annotated[float, Field(ge=0.5, lt=1)]


class AnomalyOptions(Stepping, Options):
    level: Level = option(LEVEL, "LEVEL", DEFAULT_LEVEL)
    last: Count | None = option("Answer only the newest N steps.", "N")
    direction: Literal["both", "up", "down"] = option(
        "Flag only what is above the expected value (up), or below it (down).", "SIDE", "both"
    )
    reference: Annotated[Count, Field(ge=10)] | None = option(
        "The first N steps are known to be healthy. Later ones are also compared with those.", "N"
    )
    state: bool = Field(
        False, description="Add a `state` to each answer, to send back with only the next steps."
    )


class Labelling(Record):
    """The flags of `evaluate` that score anomalies instead of forecasts."""

    windows: Path | None = option("Score anomalies against these labelled windows.", "FILE")
    level: Level = option(f"With --windows. {LEVEL}", "LEVEL", DEFAULT_LEVEL)
