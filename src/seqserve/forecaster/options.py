"""What a caller may ask of a forecast, of a backtest and of training."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from ..core.record import Record, option
from ..io.options import Stepping
from ..task import Options, Whole

MAX_HORIZON = 10_000
MAX_QUANTILES = 999
DEFAULT_QUANTILES = (0.1, 0.5, 0.9)
ALLOW_NEGATIVE = "Let a series that has never been negative go below zero."

Horizon = Annotated[int, Field(ge=1, le=MAX_HORIZON), Whole]
Level = Annotated[float, Field(gt=0, lt=1)]
Levels = Annotated[list[Level], Field(max_length=MAX_QUANTILES)]


class ForecastOptions(Stepping, Options):
    horizon: Horizon | None = option("Steps to forecast. By default the model's own.", "N")
    quantiles: Levels | None = option(
        "Levels within the range of the model's own. By default 0.1, 0.5 and 0.9.",
        "LEVEL",
        flag="--quantile",
    )
    mean: bool = Field(False, description="Add the mean, which adds up where the median does not.")
    total: bool = Field(
        False, description="Add the mean and the quantiles of the sum over the horizon."
    )
    allow_negative: bool = Field(False, description=ALLOW_NEGATIVE)

    @property
    def levels(self) -> tuple[float, ...]:
        return DEFAULT_QUANTILES if self.quantiles is None else tuple(self.quantiles)


class Backtesting(Record):
    """How a table is cut into forecasts and scored, in `train forecaster` and in `evaluate`."""

    horizon: Horizon | None = option("Steps to forecast. By default the model's own.", "N")
    split: str | None = option(
        "Cuts each series by time, in rows or fractions.", "TRAIN,VALIDATION,TEST"
    )
    test: Path | None = option("Continues each series, and is the part to forecast.", "FILE")
    scaled: bool = Field(False, description="Score forecasts in z-scores of the training part.")
    season: PositiveInt | None = option("Steps in one cycle, such as 24 hours.", "N")
    allow_negative: bool = Field(False, description=ALLOW_NEGATIVE)


class Training(Backtesting):
    horizon: Horizon = Field(description="Steps to forecast.", json_schema_extra={"metavar": "N"})
    context: int | None = option("Steps to read. By default it follows the season.", "N")
    holidays: str | None = option("Adds the public holidays of US, GB-ENG and so on.", "COUNTRY")
