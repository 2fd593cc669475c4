"""The ASGI application: model requests take the lean path, and FastAPI answers the rest."""

from functools import partial
from importlib.metadata import version

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from seqserve.kinds import ROUTES

from . import openapi
from .engine.scheduler import Cores
from .http import descriptions, feedback, pages
from .http.calls import Handler
from .http.gateway import Gateway, Log
from .http.inference import Inference
from .protocols import huggingface, oip, openai, timegpt
from .settings import HttpSettings

EXPOSED_HEADERS = (  # that a page from another origin may read
    *("retry-after", "server-timing", "x-request-id", oip.HEADER_LENGTH.decode()),
    *("seqserve-model", "seqserve-version", "seqserve-warnings"),
)


class Service:
    def __init__(
        self, settings: HttpSettings, access_log: Log | None = None, cores: Cores | None = None
    ) -> None:
        """Loads and warms the first models, so that it is ready when it exists. This blocks."""
        self.gateway = gateway = Gateway(settings, access_log, cores or Cores())
        # By path. The path without its first slash is the `route` of the metrics.
        own = {f"/{name}": Inference(route, settings) for name, route in ROUTES.items()}
        self._handlers: dict[str, Handler] = {
            **own,
            **openai.HANDLERS,
            **huggingface.HANDLERS,
            **timegpt.HANDLERS,
            "/embed": partial(huggingface.answer_either_embed, own["/embed"]),
            feedback.PATH: feedback.Feedback(gateway.registry, gateway.record, settings),
        }
        self._api = FastAPI(
            title="seqserve",
            summary="Classify and forecast sequences.",
            version=version("seqserve"),
            openapi_url=None,  # ours has every route, and the models' examples
            redirect_slashes=False,  # its redirects name the host and the scheme behind a proxy
            lifespan=lambda _: gateway.run(),
            telemetry={"tracing": False, "metrics": False, "logs": False},
        )
        self._api.state.gateway = gateway
        for module in (descriptions, pages, openapi, oip, openai, huggingface, timegpt):
            self._api.include_router(module.router)
        pages.mount_pages(self._api)
        self._root_path = settings.root_path.rstrip("/")
        self.app: ASGIApp = self._dispatch
        if settings.cors_origins:
            self.app = CORSMiddleware(
                self._dispatch,
                allow_origins=[
                    each.strip().rstrip("/") for each in settings.cors_origins.split(",")
                ],
                allow_methods=("GET", "HEAD", "POST"),
                allow_headers=("*",),
                expose_headers=EXPOSED_HEADERS,
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._api(scope, receive, send)
        path, root = scope["path"], self._root_path or scope.get("root_path", "")
        if root and f"{path}/".startswith(f"{root}/"):  # a proxy may or may not have removed it
            path = path.removeprefix(root)
        if handler := self._handlers.get(path):
            route = path[1:]
        elif infer := oip.INFER_PATH.fullmatch(path):
            route, handler = "infer", partial(oip.answer, infer[1], infer[2])
        elif scope["method"] == "POST" and (hub := huggingface.MODEL_PATH.fullmatch(path)):
            route, handler = hub[2] or "pipeline", partial(huggingface.answer, hub[1], hub[2])
        else:
            # The server's own scope still says HEAD, so it leaves the body out.
            method = "GET" if scope["method"] == "HEAD" else scope["method"]
            changes = {"method": method, "root_path": root, "path": root + path}
            return await self._api({**scope, **changes}, receive, send)
        return await self.gateway.serve(handler, route, path, scope, receive, send)
