"""Classifies sequences of numbers."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from ...data.arrays import Array, Floats
from ...data.errors import InputError
from ...runtime.plan import Plan, Rows
from ...tables.options import Reading, Source
from ...tables.sequences import Series, parse_series
from ..task import Options, Task
from .holdout import LabelledHoldout
from .plan import Classes, ClassPlan, ExplainPlan
from .scaling import Scaler, Statistics, complete
from .series_occlusion import occlude

STEPS_PER_TOKEN = 4  # the stem's work on this many steps costs about as much as one token


class SeriesContract(Statistics):
    labels: tuple[str, ...] = Field(min_length=2)
    channels: tuple[str, ...] = Field(min_length=1)
    min_steps: PositiveInt  # the lengths seen in training
    max_steps: PositiveInt
    step_limit: PositiveInt  # longer items are cut
    token_steps: PositiveInt
    window: PositiveInt | None = None  # set when it was trained on windows of recordings
    sample_rate: PositiveInt | None = None  # of the WAV files that it was trained on
    columns: dict[str, str] = Field({})  # as flags named them
    temperature: PositiveFloat = 1.0
    example: list[Any] | None = None

    @model_validator(mode="after")
    def _check_channels(self) -> Self:
        if {len(self.mean), len(self.std), len(self.amplitude)} != {len(self.channels)}:
            raise ValueError("mean, std and amplitude need one number for each channel")
        return self


class SeriesPlan(ClassPlan):
    __slots__ = ("drift",)

    drift: Sequence[float]  # each channel's mean, in training z-scores


@lru_cache(maxsize=4096)
def length_input(steps: int) -> Array:
    return np.array([steps], np.int32)


class SeriesTask(Task):
    kind = "series_classifier"
    route = "classify"
    field = "sequences"
    Contract = SeriesContract
    contract: SeriesContract

    def __init__(self, contract: SeriesContract, folder: Path | None = None) -> None:
        super().__init__(contract, folder)
        self.classes = Classes(contract.labels, contract.temperature)
        self.scale = Scaler(contract)
        self.token_steps = min(contract.token_steps, STEPS_PER_TOKEN)

    def prepare(self, item: object, options: Options) -> Plan:
        contract, series = self.contract, parse_series(item)
        values = self.own_channels(series)
        steps, warnings = len(values), []
        if steps > contract.step_limit:
            said = f"it has {steps:,} steps, and the model reads {contract.step_limit:,}"
            if not options.truncate:
                raise InputError(f"{said}. Cut it into shorter items.")
            values = values[: contract.step_limit]
            warnings.append(f"Truncated: {said}, from the start.")
        elif not contract.min_steps <= 2 * steps <= 4 * contract.max_steps:
            seen = " to ".join(map(str, sorted({contract.min_steps, contract.max_steps})))
            warnings.append(f"It has {steps:,} steps, and the model was trained on {seen}.")
        values, missing = complete(values, self.scale.mean)
        if missing:
            warnings.append(f"{missing:,} missing value(s) were filled in.")
        scaled, levels = self.scale(values)
        rows = self.rows(scaled)
        if options.explain:
            occlusion = occlude(scaled, self.rows)
            return ExplainPlan(self.classes, rows, options, occlusion, series.id, warnings)
        plan = SeriesPlan(self.classes, rows, options, series.id, warnings)
        plan.drift = levels
        return plan

    def own_channels(self, series: Series) -> Floats:
        channels = self.contract.channels
        if series.values.shape[1] == 1 and channels == default_channels(1):
            return series.values  # one channel that training never named takes any name
        return series.select(channels)

    def rows(self, scaled: Array) -> Rows:
        steps = len(scaled)
        inputs = {"values": scaled[None], "lengths": length_input(steps)}
        return Rows(inputs, 1, -(-steps // self.token_steps))

    def probes(self) -> list[object]:
        contract, rng = self.contract, np.random.default_rng(0)
        longer = min(contract.max_steps + 7, contract.step_limit)
        probes: list[object] = [contract.example] if contract.example else []
        for steps in (contract.max_steps, contract.min_steps, 1, 7, 29, longer):
            noise = rng.normal(size=(steps, len(contract.channels)))
            waves = np.sin(np.arange(steps)[:, None] / 3 + noise[0]) + 0.2 * noise
            probes.append(plain_values(self.scale.mean + self.scale.amplitude * waves))
        return probes

    def read_items(self, source: Source, reading: Reading) -> Iterator[object]:
        from ...tables.labelled import read_for_model  # pandas loads only when a file is read

        for example in read_for_model(source, reading, self.contract, labelled=False):
            yield example.item()

    def read_holdout(self, path: Path, reading: Reading) -> LabelledHoldout:
        from ...tables.labelled import read_for_model

        examples = list(read_for_model(path, reading, self.contract, labelled=True))
        labels = [str(example.label) for example in examples]
        return LabelledHoldout([example.item() for example in examples], labels)


@lru_cache
def default_channels(count: int) -> tuple[str, ...]:
    """For a file that does not name its channels."""
    return ("value",) if count == 1 else tuple(f"channel_{n}" for n in range(1, count + 1))


def plain_values(values: Floats) -> list[Any]:
    """[steps, channels] as a request spells it."""
    return list((values[:, 0] if values.shape[1] == 1 else values).tolist())
