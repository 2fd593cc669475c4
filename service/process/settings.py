"""What an operator may set. Each field is a flag of `serve` and a `SEQSERVE_*` variable."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from seqserve.runtime.manifest import DeviceChoice, PrecisionChoice

MAX_NESTING = 8  # levels of JSON lists and objects; the deepest valid request has 5
MAX_CONTAINERS = 2_000_000  # lists and objects in one body; each costs far more than its bytes
MAX_QUANTILES = 32
MAX_REPLY_NUMBERS = 10_000_000
MAX_EXPLAINED_ITEMS = 256
MAX_IMAGES = 128  # decoded, each is far larger than its file
MAX_IMAGE_BYTES = 16 * 2**20
MAX_ECHOED_ITEMS = 100
MAX_HEAD_BYTES = 64 * 1024

Seconds = Annotated[float, Field(ge=0)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="SEQSERVE_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    models: Path = Field(description="The folder of models, as in MODELS/NAME/VERSION.")
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port; 0 takes a free one.")
    device: DeviceChoice = Field("auto", description="Where models run.")
    precision: PrecisionChoice = Field(
        "auto", description="Which graph runs; auto takes the one that export chose."
    )
    workers: int | None = Field(
        None, gt=0, description="Processes. By default one for each core of the CPU quota, up to 8."
    )
    threads: int | None = Field(
        None,
        gt=0,
        description="Threads in one run of a model. By default cores divided by workers.",
    )
    default_models: str = Field(
        "sentiment,zero-shot",
        description="Names, separated by commas. When several models fit a request that names "
        "none, the first of these that fits answers.",
    )
    api_key: SecretStr | None = Field(
        None, min_length=1, description="A key that requests must carry."
    )

    max_body_bytes: PositiveInt = Field(32 * 2**20, description="The largest request body.")
    max_items: PositiveInt = Field(20_000, description="The most items in one request.")
    max_queue: PositiveInt = Field(
        1024, description="The most requests that wait for one model in one worker."
    )
    queue_seconds: PositiveFloat = Field(
        1, description="The expected wait past which a busy model refuses requests."
    )
    batch_tokens: PositiveInt = Field(8192, description="The most padded tokens in one run.")
    timeout: PositiveFloat = Field(60, description="Seconds before a request ends with a 504.")

    reload_seconds: Seconds = Field(
        1, description="How often to look for new versions; 0 turns reloading off."
    )
    drain_seconds: Seconds = Field(
        0,
        description="How long to keep accepting requests after SIGTERM, while readiness fails, "
        "so that a load balancer has time to notice.",
    )
    access_log: bool = Field(True, description="Log one JSON line for each model request.")
    traces: bool = Field(
        False, description="Send OpenTelemetry traces to OTEL_EXPORTER_OTLP_ENDPOINT."
    )
