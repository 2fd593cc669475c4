"""What a caller may ask of `train forecaster`, besides how to read the table."""

from pydantic import Field

from ...core.record import option
from ..options import Backtesting, Horizon


class Training(Backtesting):
    horizon: Horizon = Field(description="Steps to forecast.", json_schema_extra={"metavar": "N"})
    context: int | None = option("Steps to read. By default it follows the season.", "N")
    holidays: str | None = option("Adds the public holidays of US, GB, DE-BY and so on.", "COUNTRY")
