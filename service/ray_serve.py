"""The service as a Ray Serve application: `serve run seqserve.service.ray_serve:build`."""

from typing import Any

from ray import serve

from .settings import Settings

# Ray's default of 5 would keep requests out of the queue from which batches are made.
ONGOING_REQUESTS = 256


class Replica:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def __serve_build_asgi_app__(self) -> Any:
        from .app import Service  # its metrics hold locks, which Ray cannot send to a replica

        return Service(self._settings)


def build(arguments: dict[str, Any]) -> serve.Application:
    """Takes the flags of `seqserve serve`. Ray has the port, the processes and the access log."""
    settings = Settings(**{"threads": 1, **arguments})
    deployment = serve.deployment(
        name="seqserve",
        max_ongoing_requests=ONGOING_REQUESTS,
        graceful_shutdown_timeout_s=settings.timeout,
        ray_actor_options={
            "num_cpus": settings.threads,
            "num_gpus": int(settings.device == "cuda"),
        },
    )
    return deployment(serve.ingress()(Replica)).bind(settings)
