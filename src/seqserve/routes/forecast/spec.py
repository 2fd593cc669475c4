"""What the code that all forecasters share needs to know about one."""

from dataclasses import dataclass

from ...data.frequency import Frequency
from ...data.panel import Columns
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
    # A zero-shot model has none of these.
    columns: Columns | None = None
    frequency: Frequency | None = None
    season: int | None = None
    seen: TrainedRows | None = None
    training_scale: TrainingScale | None = None
