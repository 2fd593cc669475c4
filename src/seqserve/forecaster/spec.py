"""What the code that all forecasters share needs to know about one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ..core.arrays import Array, Floats
from ..core.frequency import Frequency
from ..core.panel import Columns
from ..core.windows import Windows
from ..runtime.plan import Rows, Runs
from ..task import Facts, Signature, list_names
from .covariates import Covariate
from .split import TrainedRows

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
    covariates: dict[str, Covariate] = field(default_factory=dict)  # as training saw them


@dataclass(frozen=True, slots=True)
class Extras:
    """What is asked of a forecast besides its quantiles."""

    moments: bool = False  # the mean and the standard deviation
    total: bool = False  # the sum over the horizon; it needs `moments`
    allow_negative: bool = False


class Forecaster(Protocol):
    """A `ForecastTask`, as a backtest needs it."""

    spec: ForecasterSpec

    def tokens(self, windows: Windows, horizon: int) -> Array: ...

    def check(self, windows: Windows, horizon: int) -> Windows: ...

    def rows_of_each(self, windows: Windows, horizon: int) -> list[Rows]: ...

    def quantiles(
        self,
        windows: Windows,
        tokens: Array,
        horizon: int,
        levels: tuple[float, ...],
        extras: Extras,
    ) -> Runs[Floats]: ...


def history_signature(columns: Columns | None, frequency: Frequency | None) -> Signature:
    step = str(frequency) if frequency else None
    if not columns:
        return Signature(step=step)
    return Signature(
        channels=columns.channels,
        past=frozenset(columns.past),
        future=frozenset(columns.future),
        static=frozenset(columns.static),
        categorical=frozenset(columns.categorical),
        step=step,
    )


def describe_history(columns: Columns | None, frequency: Frequency | None, context: int) -> Facts:
    facts = {"targets": "any channels"}
    if columns:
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
    if frequency:
        facts["frequency"] = str(frequency)
    return facts | {"history": f"it reads the newest {context:,} steps"}


def describe_forecast(horizon: int, levels: Sequence[float]) -> Facts:
    return {
        "gives": f"a point forecast, and quantiles from {levels[0]} to {levels[-1]}",
        "horizon": f"{horizon:,} steps, unless a request names another",
    }
