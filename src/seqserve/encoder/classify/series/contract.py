"""What a series model's bundle says about its inputs."""

from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from ..head import HeadContract
from .scaling import Statistics


class SeriesContract(Statistics, HeadContract):
    channels: tuple[str, ...] = Field(min_length=1)
    min_steps: PositiveInt  # the lengths seen in training
    max_steps: PositiveInt
    step_limit: PositiveInt  # longer items are cut
    token_steps: PositiveInt
    window: PositiveInt | None = None  # set when it was trained on windows of recordings
    per_step: bool = False  # its target changes at each step, so it reads only the newest window
    sample_rate: PositiveFloat | None = None  # of its training data, where that was known
    columns: dict[str, str] = Field({})  # as flags named them
    example: list[Any] | None = None

    @model_validator(mode="after")
    def _check_channels(self) -> Self:
        if {len(self.mean), len(self.std), len(self.amplitude)} != {len(self.channels)}:
            raise ValueError("mean, std and amplitude need one number for each channel")
        return self
