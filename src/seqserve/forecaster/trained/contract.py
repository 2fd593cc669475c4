"""What a trained forecaster's bundle says about its inputs and its bands."""

from typing import Any

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ...core.arrays import Floats
from ...core.panel import Columns
from ...core.record import Record
from ..split import TrainedRows
from .covariates import Covariate, Cycle
from .holidays import Holidays

LOWER_LEVELS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.25, 0.3, 0.4)
LEVELS = (*LOWER_LEVELS, 0.5, *(round(1 - level, 3) for level in reversed(LOWER_LEVELS)))
# Student's t with 5 degrees of freedom, as a share of its 0.9 quantile.
USUAL_FACTORS = (2.28, 1.742, 1.365, 1.0, 0.623, 0.492, 0.379, 0.181)
Factors = tuple[NonNegativeFloat, ...]


class Calibration(Record):
    """The network gives a median and a distance on each side. Quantiles lie at multiples."""

    below: Factors = Field(USUAL_FACTORS, min_length=8, max_length=8)  # from the outermost level
    above: Factors = Field(USUAL_FACTORS, min_length=8, max_length=8)
    widths: Factors = Field((1.0,), min_length=1)  # stretch equal parts of the horizon

    @property
    def factors(self) -> Floats:
        """One for each level. The distances are never negative, so the quantiles never cross."""
        return np.sort([*np.negative(self.below), 0.0, *self.above])

    def stretch(self, horizon: int) -> Floats:
        return np.array(self.widths)[np.arange(horizon) * len(self.widths) // horizon]


class ForecasterContract(Record):
    context: PositiveInt
    horizon: PositiveInt
    season: PositiveInt | None = None  # None: it is found in each item
    frequency: str | None = None
    columns: Columns | None = None  # None: any channels, each on its own
    mean: tuple[float, ...] = ()  # of each target in training, to measure drift
    std: tuple[PositiveFloat, ...] = ()
    past: tuple[Covariate, ...] = ()
    future: tuple[Covariate, ...] = ()
    static: tuple[Covariate, ...] = ()
    holidays: Holidays | None = None
    gap: Covariate | None = None  # the time between irregular steps, as a past covariate
    calendar: tuple[Cycle, ...] = ()
    mixed: bool = False  # the channels attend to each other
    seasonal: bool = True  # if not, the season serves only the baselines and MASE
    classical: bool = False  # it reads classical forecasts, and its band follows recent errors
    floored: bool = False  # a series that was never negative gets no negative forecast
    sparse: bool = False  # trained on many zeros: whatever it forecasts below 0 stands for 0
    log_unit: PositiveFloat | None = None  # if set, it reads asinh(value / log_unit)
    calibration: Calibration = Calibration()
    seen: TrainedRows | None = None
    example: Any = None

    @property
    def known(self) -> tuple[Covariate, ...]:
        """The columns of the graph's input `future`."""
        return self.future + (self.holidays.covariates if self.holidays else ())

    def scaled(self, values: Floats) -> Floats:
        """From the user's units to the scale that the model works on."""
        return np.arcsinh(values / self.log_unit) if self.log_unit else values

    def unscaled(self, values: Floats) -> Floats:
        return np.sinh(values) * self.log_unit if self.log_unit else values
