"""What a trained forecaster reads. Training and serving both make the graph's inputs here."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ...data.arrays import Array, Floats, Tensors
from ...data.record import Record
from .covariates import REGRESSIONS, Covariate, Cycle, calendar, encode, features, gaps, regressions
from .framing import GUIDES, frame
from .history import Columns, History
from .split import Seen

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

    def stretch(self, horizon: int) -> Floats:
        return np.array(self.widths)[np.arange(horizon) * len(self.widths) // horizon]


@dataclass(slots=True)
class Tracks:
    """Everything but the targets: float32 [..., features, steps] with NaN."""

    past: Array  # its steps end at the origin
    future: Array  # its steps go on over the horizon
    calendar: Array  # the steps of the horizon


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
    gap: Covariate | None = None  # the time between irregular steps, as a past covariate
    calendar: tuple[Cycle, ...] = ()
    mixed: bool = False  # the channels attend to each other
    calibration: Calibration = Calibration()
    seen: Seen | None = None
    example: Any = None

    @property
    def covariate_features(self) -> int:
        return 3 * sum(each.width for each in (*self.past, *self.future, self.gap) if each)

    @property
    def future_features(self) -> int:
        known = sum(each.width for each in self.future)
        return GUIDES + 2 * len(self.calendar) + (3 * known + REGRESSIONS if known else 0)

    def past_track(self, history: History, steps: int) -> Array:
        if self.gap is None:
            return encode(self.past, history.past, steps)
        between = gaps(history.times) if history.times else np.empty(0)
        return encode((*self.past, self.gap), history.past | {self.gap.name: between}, steps)

    def calendar_track(self, wall: Array | None, steps: int) -> Array:
        if wall is None or wall.dtype.kind != "M" or not self.calendar:
            return np.zeros((2 * len(self.calendar), steps), np.float32)
        return calendar(wall, self.calendar)

    def inputs(
        self, values: Floats, channels: Array, season: int, tracks: Tracks | None
    ) -> tuple[Tensors, Floats, Floats]:
        """The graph's inputs for `values` [rows, context], and the base and unit of its output.

        `channels` is each row's place among the targets. `tracks` have `rows` rows, or one for all.
        """
        framed, rows = frame(values, season, self.horizon), len(values)
        inputs, ahead = {"history": framed.history}, [framed.guides]
        if tracks:
            ahead.append(tracks.calendar.mT)
            behind = [features(tracks.past, self.context)] if tracks.past.size else []
            if tracks.future.size:
                known = features(tracks.future, self.context)
                behind.append(known[..., : self.context])
                target = (values - framed.base[:, :1]) / np.where(framed.unit > 0, framed.unit, 1)
                fitted = regressions(target, for_rows(tracks.future, rows), season)
                ahead += [known[..., self.context :].mT, fitted.mT]
            if behind:
                inputs["covariates"] = for_rows(np.concatenate(behind, axis=1).mT, rows).copy()
        inputs["future"] = np.concatenate([for_rows(each, rows) for each in ahead], axis=2)
        if len(self.mean) > 1:
            inputs["channels"] = channels.astype(np.int32)[:, None]
        if self.mixed:
            inputs["groups"] = np.arange(rows, dtype=np.int32) // len(self.mean)
        return inputs, framed.base, framed.unit


def for_rows(array: Array, rows: int) -> Array:
    return array if len(array) == rows else np.broadcast_to(array, (rows, *array.shape[1:]))
