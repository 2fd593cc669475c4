"""Forecasts as arrays, as JSON and as the columns of a table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field

from ...data.arrays import Array, Floats
from ...data.panel import Panel
from ...data.windows import Windows
from ..answers import SAMPLED_ITEMS, Answer, AnswerGroup, Observations
from ..route import AnswerSchema
from .spec import TrainingScale

Path = list[float] | list[list[float]] | dict[str, list[float]]


class Forecast(AnswerSchema):
    point: Path = Field(description="The median, in the form that the values had.")
    quantiles: dict[str, Path] = Field({})
    timestamps: list[str] | list[float] | None = None


@dataclass(slots=True)
class Forecasts(AnswerGroup):
    windows: Windows
    levels: tuple[float, ...]
    values: Floats  # [windows, 1 + levels, horizon, channels]: the median, then each level
    training_scale: TrainingScale | None

    @property
    def places(self) -> Array:
        return self.windows.places

    def records(self, part: slice) -> list[Answer]:
        names = [str(level) for level in self.levels]
        records = [
            {"point": point, "quantiles": dict(zip(names, quantiles, strict=True))}
            for point, *quantiles in in_form(self.values[part], self.windows.panel)
        ]
        if following := self.windows.following(self.values.shape[2]):
            labels = following.labels()
            for record, case in zip(records, following.which[part].tolist(), strict=True):
                record["timestamps"] = labels[case].copy()
        return records

    def columns(self, *, spelled: bool) -> tuple[int, dict[str, Any]]:
        """One row for each channel and step. Where there are no times, `time` counts steps."""
        import pyarrow as pa

        from ...tables.arrow import as_arrow, texts_at
        from ...tables.writing.times import time_column

        count, _, horizon, channels = self.values.shape
        names = self.windows.panel.names or [str(number) for number in range(1, channels + 1)]
        steps = np.tile(np.arange(horizon), count * channels)
        times = as_arrow(steps + 1)
        if following := self.windows.following(horizon):
            labels = [each for case in following.labels() for each in case] if spelled else None
            firsts = (following.which * horizon).repeat(channels * horizon)
            times = time_column(following.times, labels).take(as_arrow(firsts + steps))
        columns = {
            "channel": texts_at(names, np.tile(np.arange(channels).repeat(horizon), count)),
            "time": times.cast(pa.large_string()) if spelled else times,
        }
        headers = ["point", *(f"q{level}" for level in self.levels)]
        numbers = (level.swapaxes(1, 2).ravel() for level in self.values.swapaxes(0, 1))
        return channels * horizon, columns | dict(zip(headers, numbers, strict=True))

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


def in_form(values: Floats, panel: Panel) -> list[list[Any]]:
    """[items, lines, steps, channels] as lists, with each line in the form that the request had."""
    if panel.form == "flat":
        return list(values[..., 0].tolist())
    if panel.form == "steps":
        return list(values.tolist())
    return [
        [dict(zip(panel.names or (), line, strict=True)) for line in item]
        for item in values.swapaxes(2, 3).tolist()
    ]
