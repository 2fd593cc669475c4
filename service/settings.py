"""What an operator may set. Each field is a flag of `serve` and a `SEQSERVE_*` variable."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from seqserve.runtime.bundle import DeviceChoice, PrecisionChoice

Seconds = Annotated[float, Field(ge=0)]


class EngineSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="SEQSERVE_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    models: Path = Field(
        description="The folder of models, as in MODELS/NAME/VERSION, or a hub id: owner/name."
    )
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
        "sentiment,vectors,zero-shot",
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


JSON_BYTES = 32 * 2**20  # decoded, JSON is ten times its size
TABLE_BYTES = 64 * 2**20


class HttpSettings(EngineSettings):
    api_key: SecretStr | None = Field(
        None, min_length=1, description="A key that requests must carry."
    )
    api_key_file: Path | None = Field(
        None, description="A file with a key on each line. It is read again when it changes."
    )
    cors_origins: str = Field(
        "", description="Origins whose pages may call the service, separated by commas, or *."
    )
    root_path: str = Field(
        "", pattern=r"^(/[\w.~-]+)*/?$", description="The prefix that a proxy serves it under."
    )
    max_body_bytes: PositiveInt | None = Field(
        None,
        description="The largest request body, after unpacking. "
        "By default 32 MiB, or 64 MiB for a table.",
    )
    traces: bool = Field(
        False, description="Send OpenTelemetry traces to OTEL_EXPORTER_OTLP_ENDPOINT."
    )
    record: SecretStr | None = Field(
        None,
        min_length=1,
        description="Store the answers in this SQLite file, or at a postgresql:// URL.",
    )
    record_inputs: bool = Field(False, description="Store the inputs beside the answers.")
    record_days: PositiveFloat | None = Field(
        None, description="Delete recorded answers and actuals after this many days."
    )

    @model_validator(mode="after")
    def _check_record(self) -> Self:
        if not self.record and (self.record_inputs or self.record_days):
            raise ValueError("--record-inputs and --record-days need --record PATH_OR_URL")
        return self

    def body_limit(self, *, table: bool) -> int:
        return self.max_body_bytes or (TABLE_BYTES if table else JSON_BYTES)


class Settings(HttpSettings):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port; 0 takes a free one.")
    grpc_port: int | None = Field(
        None, ge=0, le=65535, description="Also serve the Open Inference Protocol over gRPC."
    )
    workers: int | None = Field(
        None, gt=0, description="Processes. By default one for each core of the CPU quota, up to 8."
    )
    max_connections: PositiveInt = Field(
        10_000, description="The most connections to one worker. Idle ones make room for new ones."
    )
    client_seconds: PositiveFloat = Field(
        20, description="How long a client may take over its headers, or stall in a body or reply."
    )
    drain_seconds: Seconds = Field(
        0,
        description="How long to keep accepting requests after SIGTERM, while readiness fails, "
        "so that a load balancer has time to notice.",
    )
    access_log: bool = Field(True, description="Log one line for each model request.")
