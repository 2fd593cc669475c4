"""Forecasts as arrays, as JSON and as the columns of a table."""

from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field

from ..core.arrays import Array, Floats
from ..core.panel import Panel
from ..core.windows import Windows
from ..io.answers import SAMPLED_ITEMS, Answer, AnswerGroup, Observations
from ..io.table import as_arrow, texts_at
from ..io.writing import time_column
from ..task import AnswerSchema
from .spec import ForecastOptions, TrainingScale

Path = list[float] | list[list[float]] | dict[str, list[float]]
Step = float | list[float] | dict[str, float]


class Total(BaseModel):
    """The sum over the horizon, for each channel."""

    point: Step
    mean: Step
    quantiles: dict[str, Step]


class Forecast(AnswerSchema):
    point: Path = Field(description="The median, in the form that the values had.")
    quantiles: dict[str, Path] = Field({})
    mean: Path | None = None
    total: Total | None = None
    components: dict[str, Path] | None = Field(None, description="They add up to `point`.")
    timestamps: list[str] | list[float] | None = None


class Forecasts(AnswerGroup):
    """The forecasts of some windows, from the `lines` that a task's `forecast` gives."""

    def __init__(
        self, windows: Windows, lines: Floats, options: ForecastOptions, scale: TrainingScale | None
    ) -> None:
        self.windows, self.levels, self.training_scale = windows, options.levels, scale
        count, steps = 1 + len(self.levels), lines.shape[2] - options.total
        # Each is [windows, lines, steps, channels].
        self.values = lines[:, :count, :steps]  # the median, then each level
        self.moments = lines[:, count:, :steps] if options.mean else None  # mean and deviation
        self.total = lines[:, : count + 1, steps:] if options.total else None  # also the mean
        self.components: dict[str, Floats] = {}  # [windows, steps, channels]

    @property
    def places(self) -> Array:
        return self.windows.places

    def records(self, part: slice) -> list[Answer]:
        names, panel = name_levels(self.levels), self.windows.panel
        records = [
            {"point": point, "quantiles": dict(zip(names, quantiles, strict=True))}
            for point, *quantiles in to_request_form(self.values[part], panel)
        ]
        if self.moments is not None:
            means = to_request_form(self.moments[part, :1], panel)
            for record, (mean,) in zip(records, means, strict=True):
                record["mean"] = mean
        if self.total is not None:
            totals = to_request_form(self.total[part, :, 0], panel)
            for record, (point, *quantiles, mean) in zip(records, totals, strict=True):
                by_level = dict(zip(names, quantiles, strict=True))
                record["total"] = {"point": point, "mean": mean, "quantiles": by_level}
        if self.components:
            parts = to_request_form(np.stack([x[part] for x in self.components.values()], 1), panel)
            for record, paths in zip(records, parts, strict=True):
                record["components"] = dict(zip(self.components, paths, strict=True))
        if following := self.windows.continue_times(self.values.shape[2]):
            labels = following.labels
            for record, case in zip(records, following.which[part].tolist(), strict=True):
                record["timestamps"] = labels[case].copy()
        return records

    def columns(self, *, spelled: bool) -> tuple[int, dict[str, Any]]:
        """Gives a row for each channel and step. Where there are no times, `time` counts steps."""
        count, _, horizon, channels = self.values.shape
        names = self.windows.panel.names or [str(number) for number in range(1, channels + 1)]
        steps = np.tile(np.arange(horizon), count * channels)
        times = as_arrow(steps + 1)
        if following := self.windows.continue_times(horizon):
            labels = [each for case in following.labels for each in case] if spelled else None
            firsts = (following.which * horizon).repeat(channels * horizon)
            times = time_column(following.times, labels).take(as_arrow(firsts + steps))
        elif (own := self.windows.panel.times) is not None:  # one time shows no later ones
            times = pa.nulls(len(steps), time_column(own).type)
        columns = {
            "channel": texts_at(names, np.tile(np.arange(channels).repeat(horizon), count)),
            "time": times.cast(pa.large_string()) if spelled else times,
        }
        headers = ["point", *(f"q{level}" for level in self.levels)]
        lines = dict(zip(headers, self.values.swapaxes(0, 1), strict=True))
        if self.moments is not None:
            lines["mean"] = self.moments[:, 0]
        if self.total is not None:  # repeated on each row, so that the other columns still add up
            for header, line in zip([*headers, "mean"], self.total.swapaxes(0, 1), strict=True):
                lines[f"total_{header}"] = line.repeat(horizon, axis=1)
        lines |= {f"component_{name}": each for name, each in self.components.items()}
        numbers = {header: line.swapaxes(1, 2).ravel() for header, line in lines.items()}
        return channels * horizon, columns | numbers

    def observe(self, seen: Observations) -> None:
        if self.training_scale is None:
            return
        windows, drift = self.windows, []
        for index in range(0, len(windows), -(-len(windows) // SAMPLED_ITEMS)):
            past = windows.panel.values[windows.starts[index] : windows.origins[index]]
            means = (np.add.reduce(past) / len(past)).tolist()
            if any(mean != mean for mean in means):
                means = np.nanmean(past, 0).tolist()
            scores = zip(means, *self.training_scale, strict=True)
            drift.append(max(abs(mean - usual) / spread for mean, usual, spread in scores))
        seen.drift = drift


@lru_cache(64)
def name_levels(levels: tuple[float, ...]) -> tuple[str, ...]:
    return tuple(map(str, levels))


def to_request_form(values: Floats, panel: Panel) -> list[list[Any]]:
    """Lists [items, lines, any steps, channels], with each line in the request's form."""
    if panel.form == "flat":
        return list(values[..., 0].tolist())
    if panel.form == "steps":
        return list(values.tolist())
    return [
        [dict(zip(panel.names or (), line, strict=True)) for line in item]
        for item in values.swapaxes(2, -1).tolist()
    ]
