"""The settings of the registry and the schedulers."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic_settings import BaseSettings, SettingsConfigDict

from seqserve.runtime.manifest import DeviceChoice, PrecisionChoice

Seconds = Annotated[float, Field(ge=0)]


class EngineSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="SEQSERVE_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    models: Path = Field(description="The folder of models, as in MODELS/NAME/VERSION.")
    device: DeviceChoice = Field("auto", description="Where models run.")
    precision: PrecisionChoice = Field(
        "auto", description="Which graph runs; auto takes the one that export chose."
    )
    threads: int | None = Field(
        None,
        gt=0,
        description="Threads in one run of a model. By default cores divided by workers.",
    )
    lone_threads: int | None = Field(
        None,
        gt=0,
        description="Threads in a run of a large model while all workers are idle. "
        "By default every core, unless --threads is set.",
    )
    default_models: str = Field(
        "sentiment,zero-shot",
        description="Names, separated by commas. When several models fit a request that names "
        "none, the first of these that fits answers.",
    )
    reload_seconds: Seconds = Field(
        1, description="How often to look for new versions; 0 turns reloading off."
    )
    warm_models: NonNegativeInt = Field(
        8, description="How many models load at the start, and stay while idle. Others load on use."
    )
    idle_seconds: PositiveFloat = Field(
        600, description="How long a model beyond --warm-models stays loaded without a request."
    )
    max_model_bytes: PositiveInt = Field(
        4 * 2**30,
        description="The weights that one worker holds. Past it, idle models make room.",
    )

    max_items: PositiveInt = Field(20_000, description="The most items in one request.")
    max_queue: PositiveInt = Field(
        1024, description="The most requests that wait for one model in one worker."
    )
    queue_seconds: PositiveFloat = Field(
        1, description="The expected wait past which a busy model refuses requests."
    )
    batch_tokens: PositiveInt | None = Field(
        None,
        description="The most padded tokens in one run. By default 8,192, or what a GPU measures.",
    )
    timeout: PositiveFloat = Field(60, description="Seconds before a request ends with a 504.")
