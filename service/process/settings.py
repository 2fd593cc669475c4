"""What an operator may set. Each field is a flag of `serve` and a `SEQSERVE_*` variable."""

from pydantic import Field, PositiveFloat, PositiveInt

from ..engine.settings import Seconds
from ..http.settings import HttpSettings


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
