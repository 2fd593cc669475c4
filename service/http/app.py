"""The ASGI application: model requests take the lean path, and FastAPI answers the rest."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from ..engine.registry import Registry
from ..process.settings import Settings
from ..protocols import oip
from ..telemetry import metrics
from ..telemetry.tracing import Tracing
from . import routes
from .exchange import Exchange, Gateway
from .inference import Inference

MODEL_ROUTES = {"/classify": "classify", "/forecast": "forecast"}


class Service:
    def __init__(self, settings: Settings) -> None:
        """Loads and warms the models, so that it is ready when it exists. This blocks."""
        self._tracing = Tracing() if settings.traces else None
        self._registry = Registry(settings)
        self._registry.open()
        self._gateway = Gateway(settings, self._tracing.record if self._tracing else None)
        self._inference = Inference(settings, self._registry)
        self._oip = oip.Infer(self._registry)
        self._api = FastAPI(
            title="seqserve",
            summary="Classify and forecast sequences.",
            version=version("seqserve"),
            openapi_url=None,  # `routes` adds one with the loaded models' examples
            lifespan=self._lifespan,
            telemetry={"tracing": False, "metrics": False, "logs": False},
        )
        self._api.state.settings = settings
        self._api.state.registry = self._registry
        self._api.state.draining = False
        routes.install(self._api)
        self._api.include_router(oip.router)

    def start_draining(self) -> None:
        """Readiness fails from now on. Requests are still answered."""
        self._api.state.draining = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            if route := MODEL_ROUTES.get(path):
                call = Exchange(route, scope)
                return await self._gateway.serve(self._inference.handle, call, receive, send)
            if infer := oip.INFER_PATH.fullmatch(path):
                handler = partial(self._oip.handle, infer[1], infer[2])
                return await self._gateway.serve(handler, Exchange("infer", scope), receive, send)
        return await self._api(scope, receive, send)

    @asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        reloading = asyncio.create_task(self._registry.keep_fresh())
        metrics.WORKERS.cells()[0] = 1
        yield
        reloading.cancel()
        if self._tracing:
            self._tracing.close()
