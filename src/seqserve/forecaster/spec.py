"""What a caller may ask of a forecaster, and what shared code needs to know about one."""

from abc import abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt, ValidationInfo, field_validator

from ..core.frequency import Frequency
from ..core.panel import Columns
from ..core.record import Record, option
from ..io.options import Stepping
from ..task import Contract, Facts, Options, Signature, Whole, list_names
from .covariates import Covariate

MAX_HORIZON = 10_000
MAX_QUANTILES = 999
DEFAULT_QUANTILES = (0.1, 0.5, 0.9)
ALLOW_NEGATIVE = "Let a series that has never been negative go below zero."

Horizon = Annotated[int, Field(ge=1, le=MAX_HORIZON), Whole]
Level = Annotated[float, Field(gt=0, lt=1)]
Levels = Annotated[list[Level], Field(max_length=MAX_QUANTILES)]
Period = Literal["W", "M", "Q", "Y"]


class ForecastOptions(Stepping, Options):
    holidays: str | None = option(
        "A country whose holidays matter, such as CZ or DE-BY, or a table's column of them.",
        "COUNTRY",
    )
    closed: str | None = option(
        "A 0/1 column of steps that teach nothing, and are forecast as 0.", "COLUMN"
    )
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
    totals: bool = Field(
        False, description="Add forecasts for each level of the ids, and for all series."
    )
    allow_negative: bool = Field(False, description=ALLOW_NEGATIVE)
    minimum: float | None = option("The least that any step's forecast may be.", "VALUE")
    maximum: float | None = option("The most that any step's forecast may be.", "VALUE")
    per: Period | None = option(
        "Sums over calendar weeks, months, quarters or years, in place of the steps.", "W|M|Q|Y"
    )
    explain: bool = Field(
        False, description="Add what an answer rests on. For a forecast, components that add up."
    )

    @field_validator("maximum")
    @classmethod
    def check_bounds(cls, maximum: float | None, given: ValidationInfo) -> float | None:
        minimum = given.data.get("minimum")
        if minimum is not None and maximum is not None and minimum > maximum:
            raise ValueError("`minimum` is above it")
        return maximum

    @property
    def levels(self) -> tuple[float, ...]:
        return DEFAULT_QUANTILES if self.quantiles is None else tuple(self.quantiles)

    @property
    def needs_mean(self) -> bool:
        """Whether each step's mean and deviation are needed, to be shown or added up."""
        return self.mean or self.total or self.totals or self.per is not None


class Backtesting(Record):
    """How a table is cut into forecasts and scored, in `train forecaster` and in `evaluate`."""

    horizon: Horizon | None = option("Steps to forecast. By default the model's own.", "N")
    split: str | None = option(
        "Cuts each series by time, in rows or fractions.", "TRAIN,VALIDATION,TEST"
    )
    test: Path | None = option("Continues each series, and is the part to forecast.", "FILE")
    scaled: bool = Field(False, description="Score forecasts in z-scores of the training part.")
    season: PositiveInt | None = option("Steps in one cycle, such as 24 hours.", "N")
    holidays: str | None = option("Adds the public holidays of US, GB-ENG and so on.", "COUNTRY")
    allow_negative: bool = Field(False, description=ALLOW_NEGATIVE)


class Training(Backtesting):
    horizon: Horizon = Field(description="Steps to forecast.", json_schema_extra={"metavar": "N"})
    context: int | None = option("Steps to read. By default it follows the season.", "N")


class TrainedRows(Record):
    """Lets `evaluate` recognise the training file, and keep to the steps that training left."""

    fingerprint: str  # of the start of the first series
    steps: int  # of that series, in training and validation
    split: str | None = None


TrainingScale = tuple[tuple[float, ...], tuple[float, ...]]  # each target's mean and deviation


@dataclass(frozen=True)
class ForecasterSpec:
    levels: tuple[float, ...]  # of its own quantiles, rising; they span 0.1 to 0.9 at least
    context: int  # the newest steps that it reads
    horizon: int  # when a request names none
    reach: int  # the steps of one run; a longer horizon rolls forward
    backtest_forecasts: int = 25_000  # origins times channels, when no stride is given
    gives_mean: bool = False  # or else its quantiles are averaged
    floored: bool = False  # a channel that was never negative gets no forecast below zero
    reads_covariates: bool = True
    # A zero-shot model has none of these.
    columns: Columns | None = None
    frequency: Frequency | None = None
    season: int | None = None
    seen: TrainedRows | None = None
    training_scale: TrainingScale | None = None
    country: str | None = None  # whose holidays the network was trained with
    covariates: dict[str, Covariate] = field(default_factory=dict)  # as training saw them


class ForecastContract(Contract):
    """What a forecaster's bundle stores. Shared code reads it as a `ForecasterSpec`."""

    @abstractmethod
    def make_spec(self) -> ForecasterSpec: ...

    def input_signature(self) -> Signature:
        spec = self.make_spec()
        step = str(spec.frequency) if spec.frequency else None
        if not (columns := spec.columns):
            return Signature(step=step)
        return Signature(
            channels=columns.channels,
            past=frozenset(columns.past),
            future=frozenset(columns.future),
            static=frozenset(columns.static),
            categorical=frozenset(columns.categorical),
            step=step,
        )

    def describe(self) -> Facts:
        spec, facts = self.make_spec(), {"targets": "any channels"}
        if columns := spec.columns:
            roles = {
                "targets": columns.targets,
                "covariates": columns.past,
                "known ahead": columns.future,
                "static": columns.static,
                "as text": columns.categorical,
                "id columns": columns.id,
                "time columns": columns.time,
            }
            facts = {role: list_names(names) for role, names in roles.items() if names}
        if spec.frequency:
            facts["frequency"] = str(spec.frequency)
        return facts | {
            "history": f"it reads the newest {spec.context:,} steps",
            "gives": f"a point forecast, and quantiles from {spec.levels[0]} to {spec.levels[-1]}",
            "horizon": f"{spec.horizon:,} steps, unless a request names another",
        }
