"""The `[training]` settings, and the learning-rate schedules."""

import math
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from seqserve.data.record import Record


class TrainingConfig(Record):
    epochs: PositiveInt = 20
    batch_size: PositiveInt = 32
    accumulation: PositiveInt = 1  # batches in one update
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.01
    schedule: Literal["cosine", "linear", "step"] = "cosine"
    warmup: float = Field(0.1, ge=0, lt=1)  # share of all updates
    average: float = Field(0.0, ge=0, le=1)  # share of the last updates whose weights are averaged
    clip: PositiveFloat = 1.0
    patience: PositiveInt | None = None  # epochs without a better validation loss before stopping
    device: Literal["cpu", "cuda"] = "cpu"
    mixed_precision: bool = False  # bfloat16 arithmetic on float32 weights
    seed: int = Field(0, ge=0, lt=2**63)


def rate_factor(step: int, steps: int, config: TrainingConfig) -> float:
    warmup = math.ceil(config.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / max(1, steps - warmup)
    if config.schedule == "linear":
        return 1 - done
    if config.schedule == "step":
        return 1.0 if done < 0.6 else 0.1 if done < 0.85 else 0.01
    return (1 + math.cos(math.pi * done)) / 2
