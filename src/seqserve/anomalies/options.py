"""What a caller may ask of `/anomalies`, and of its evaluation."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from ..core.record import Record, option
from ..io.options import Stepping
from ..task import Count, Options

DEFAULT_LEVEL = 0.999
LEVEL = "Flag the steps that score above this. Of normal steps, about 1 - level do."

Level = Annotated[float, Field(ge=0.5, lt=1)]


class AnomalyOptions(Stepping, Options):
    level: Level = option(LEVEL, "LEVEL", DEFAULT_LEVEL)
    last: Count | None = option("Score only the newest N steps.", "N")


class Labelling(Record):
    """The flags of `evaluate` that score anomalies instead of forecasts."""

    windows: Path | None = option("Score anomalies against these labelled windows.", "FILE")
    level: Level = option(f"With --windows. {LEVEL}", "LEVEL", DEFAULT_LEVEL)
