"""The settings of the HTTP application."""

from pathlib import Path

from pydantic import Field, PositiveInt, SecretStr

from ..engine.settings import EngineSettings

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

    def body_limit(self, *, table: bool) -> int:
        return self.max_body_bytes or (TABLE_BYTES if table else JSON_BYTES)
