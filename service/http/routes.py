"""The routes around the models: descriptions, health, metrics, the docs and the page."""

from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from ..engine.registry import Registry
from ..telemetry import metrics
from .exchange import check_key
from .problems import HttpError
from .schemas import Health, ModelDetails, ModelList

PAGE = Path(__file__).with_name("page")
PAGE_POLICY = "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'"

router = APIRouter()


async def open_registry(request: Request) -> Registry:
    check_key(request.app.state.settings, dict(request.headers.raw))
    registry: Registry = request.app.state.registry
    return registry


Models = Annotated[Registry, Depends(open_registry)]


@router.get("/models", tags=["Models"], response_model=ModelList)
async def list_models(registry: Models) -> dict[str, Any]:
    """The version of each model that answers by default."""
    return {"models": [served.summary() for served in registry.current.values()]}


@router.get("/models/{name}", tags=["Models"], response_model=ModelDetails)
async def describe_model(name: str, registry: Models) -> dict[str, Any]:
    """What a model takes, how well it scored, and a request that it answers."""
    served = registry.named(name)
    manifest, session = served.model.bundle.manifest, served.model.session
    scores = {(graph.device, graph.precision): graph.scores for graph in manifest.graphs}
    return served.summary() | {
        "versions": registry.versions(name),
        "contract": manifest.contract,
        "scores": scores[session.device, session.precision],
        "example": served.example(),
    }


@router.get("/health/live", tags=["Operations"])
async def live() -> Health:
    """The event loop is answering."""
    return Health(status="live")


@router.get("/health/ready", tags=["Operations"])
async def ready(request: Request) -> Health:
    """Models are warm, and the service is not shutting down."""
    if request.app.state.draining:
        raise HttpError(503, "The service is shutting down.")
    if not request.app.state.registry.current:
        raise HttpError(503, "No model is loaded. The log says why.")
    return Health(status="ready")


class MetricsResponse(Response):
    media_type = CONTENT_TYPE_PLAIN_0_0_4


@router.get("/metrics", tags=["Operations"], response_class=MetricsResponse)
def scrape() -> Response:
    """Prometheus metrics, summed over the workers."""
    return MetricsResponse(metrics.render())


@router.get("/openapi.json", include_in_schema=False)
def openapi(request: Request) -> dict[str, Any]:
    from .openapi import describe

    return describe(request.app)


@router.get("/docs", include_in_schema=False)
async def docs() -> Response:
    return get_swagger_ui_html(openapi_url="openapi.json", title="seqserve")


@router.get("/", include_in_schema=False)
async def page() -> Response:
    return FileResponse(PAGE / "index.html", headers={"content-security-policy": PAGE_POLICY})


async def send_problem(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # the router's own 404 and 405
        detail = f"{error.detail}. See /docs for the routes and their methods."
        error = HttpError(error.status_code, detail, dict(error.headers or {}))
    elif not isinstance(error, HttpError):
        error = HttpError(500, "A fault in the service. The log has it.")
    return Response(error.document(request.scope["path"]), error.status, error.headers)


def install(api: FastAPI) -> None:
    api.include_router(router)
    api.mount("/page", StaticFiles(directory=PAGE))
    for kind in (HttpError, HTTPException, Exception):
        api.add_exception_handler(kind, send_problem)
