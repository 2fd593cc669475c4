"""The ASGI application: model requests take the lean path, and FastAPI answers the rest."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from seqserve.kinds import ROUTES

from ..engine.registry import Registry
from ..engine.scheduler import Cores
from ..protocols import openai
from ..settings import HttpSettings
from ..telemetry import metrics
from ..telemetry.calls import Log, Recorder
from ..telemetry.tracing import Tracing
from . import feedback, pages, protocol_routes
from .gateway import Exchange, Gateway, Handler, Keys
from .inference import Inference

if TYPE_CHECKING:
    from ..telemetry.record import RecordWriter

EXPOSED_HEADERS = (  # that a page from another origin may read
    *("retry-after", "server-timing", "x-request-id", protocol_routes.HEADER_LENGTH.decode()),
    *("seqserve-model", "seqserve-version", "seqserve-warnings"),
)


class Service:
    def __init__(
        self, settings: HttpSettings, access_log: Log | None = None, cores: Cores | None = None
    ) -> None:
        """Loads and warms the first models, so that it is ready when it exists. This blocks."""
        self._tracing = Tracing() if settings.traces else None
        self.keys = Keys(settings)
        self.record: RecordWriter | None = None
        if settings.record:
            from ..telemetry import record  # it loads Arrow and the drivers

            self.record = record.RecordWriter(settings)
        self.registry = Registry(settings, metrics.of_model, cores or Cores())
        trace = self._tracing.record if self._tracing else None
        self.recorder = Recorder(access_log, trace, self.record)
        self._gateway = Gateway(settings, self.keys, self.recorder)
        # By path. The path without its first slash is the `route` of the metrics.
        self._handlers: dict[str, Handler] = {
            f"/{name}": Inference(route, self.registry, settings) for name, route in ROUTES.items()
        }
        self._handlers[openai.PATH] = partial(protocol_routes.answer_openai, self.registry)
        self._handlers |= protocol_routes.hub_handlers(self.registry, self._handlers["/embed"])
        self._handlers[feedback.PATH] = feedback.Feedback(self.registry, self.record, settings)
        self._handlers |= protocol_routes.timegpt_handlers(self.registry)
        self._api = FastAPI(
            title="seqserve",
            summary="Classify and forecast sequences.",
            version=version("seqserve"),
            openapi_url=None,  # `pages` adds one with the models' examples
            redirect_slashes=False,  # its redirects name the host and the scheme behind a proxy
            lifespan=lambda _: self.running(),
            telemetry={"tracing": False, "metrics": False, "logs": False},
        )
        self._api.state.keys = self.keys
        self._api.state.registry = self.registry
        self._api.state.record = self.record
        self._api.state.settings = settings
        pages.install(self._api)
        self._api.include_router(protocol_routes.router)
        self._api.include_router(protocol_routes.openai_router)
        self._api.include_router(protocol_routes.hub_router)
        self._api.include_router(protocol_routes.timegpt_router)
        self._root_path = settings.root_path.rstrip("/")
        self._app = add_cors(self._dispatch, settings.cors_origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._api(scope, receive, send)
        path, root = scope["path"], self._root_path or scope.get("root_path", "")
        if root and f"{path}/".startswith(f"{root}/"):  # a proxy may or may not have removed it
            path = path.removeprefix(root)
        if handler := self._handlers.get(path):
            call = Exchange(path[1:], path, scope)
        elif infer := protocol_routes.INFER_PATH.fullmatch(path):
            handler = partial(protocol_routes.infer, self.registry, infer[1], infer[2])
            call = Exchange("infer", path, scope)
        elif scope["method"] == "POST" and (hub := protocol_routes.HUB_PATH.fullmatch(path)):
            handler = partial(protocol_routes.answer_hub, self.registry, hub[1], hub[2])
            call = Exchange(hub[2] or "pipeline", path, scope)
        else:
            # The server's own scope still says HEAD, so it leaves the body out.
            method = "GET" if scope["method"] == "HEAD" else scope["method"]
            changes = {"method": method, "root_path": root, "path": root + path}
            return await self._api({**scope, **changes}, receive, send)
        return await self._gateway.serve(handler, call, receive, send)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Follows the models folder and writes the record, for as long as the block lasts."""
        reloading = asyncio.create_task(self.registry.keep_fresh())
        metrics.WORKERS.cells()[0] = 1
        writing = asyncio.create_task(self.record.keep_writing()) if self.record else None
        yield
        reloading.cancel()
        if self.record and writing:
            writing.cancel()
            await self.record.drain()
        if self._tracing:
            self._tracing.close()


def add_cors(app: ASGIApp, origins: str) -> ASGIApp:
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=[origin.strip().rstrip("/") for origin in origins.split(",")],
        allow_methods=("GET", "HEAD", "POST"),
        allow_headers=("*",),
        expose_headers=EXPOSED_HEADERS,
    )
