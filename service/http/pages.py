"""The routes around the models: descriptions, health, metrics, the docs and the page."""

from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import FileResponse, HTMLResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from ..engine.registry import Registry
from ..telemetry import metrics
from .descriptions import render_report, select_public_contract, select_public_scores
from .gateway import STATUSES, HttpError, as_http_error
from .openapi import Health, ModelDetails, ModelList

PAGE = Path(__file__).with_name("page")
PAGE_POLICY = "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'"
# A report shows names from a bundle, so it runs no script and has no access to the service.
REPORT_POLICY = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# A browser must ask again each time, or it keeps an old version's report or an old release's page.
FRESH = {"cache-control": "no-cache"}
SWAGGER_UI = ("fastapi_swagger", "resources")  # a package, and its folder of files

router = APIRouter()


async def open_registry(request: Request) -> Registry:
    request.app.state.keys.check(dict(request.headers.raw))
    registry: Registry = request.app.state.registry
    return registry


Models = Annotated[Registry, Depends(open_registry)]


@router.get("/models", tags=["Models"], response_model=ModelList)
async def list_models(registry: Models) -> dict[str, Any]:
    """The version of each model that answers by default."""
    return {"models": [each.summary() | each.release() for each in registry.current.values()]}


@router.get("/models/{name}", tags=["Models"], response_model=ModelDetails)
async def describe_model(name: str, registry: Models, request: Request) -> dict[str, Any]:
    """What a model takes, how well it scored, and a made-up request that it answers."""
    listing = registry.find_named(name)
    manifest, summary = listing.manifest, listing.summary() | listing.release()
    by_graph = {(graph.device, graph.precision): graph.scores for graph in manifest.graphs}
    scores = by_graph.get((summary["device"], summary["precision"]))
    record, settings = request.app.state.record, request.app.state.settings
    return summary | {
        "versions": registry.versions(name),
        "contract": select_public_contract(manifest.contract),
        "scores": scores and select_public_scores(scores),
        "example": listing.example(),
        "live": record.describe_live(listing) if record else None,
        "limits": {
            "items": settings.max_items,
            "json_bytes": settings.body_limit(table=False),
            "table_bytes": settings.body_limit(table=True),
        },
    }


@router.get("/models/{name}/report", tags=["Models"], response_class=HTMLResponse)
async def report(name: str, registry: Models) -> Response:
    """The served version's inputs and scores, as a page. It holds no training data."""
    page = render_report(registry.find_named(name).bundle)
    return HTMLResponse(page, headers={"content-security-policy": REPORT_POLICY} | FRESH)


@router.get("/health/live", tags=["Operations"])
async def live() -> Health:
    """The event loop is answering."""
    return Health(status="live")


@router.get("/health/ready", tags=["Operations"])
async def ready(request: Request) -> Health:
    """Models are warm, and the service is not shutting down."""
    request.app.state.registry.check_ready()
    return Health(status="ready")


class MetricsResponse(Response):
    media_type = CONTENT_TYPE_PLAIN_0_0_4


@router.get("/metrics", tags=["Operations"], response_class=MetricsResponse)
def scrape(request: Request) -> Response:
    """Prometheus metrics, summed over the workers."""
    record, listings = request.app.state.record, request.app.state.registry.current
    live = {name: record.describe_live(each) for name, each in listings.items() if record}
    return MetricsResponse(metrics.render(live))


@router.get("/openapi.json", include_in_schema=False)
def openapi(request: Request) -> dict[str, Any]:
    from .openapi import describe

    try:
        request.app.state.keys.check(dict(request.headers.raw))
        has_access = True
    except HttpError:  # the document is open to all, but not the models' names
        has_access = False
    return describe(request.app, request.scope.get("root_path", ""), examples=has_access)


@router.get("/docs", include_in_schema=False)
async def docs() -> Response:
    return FileResponse(PAGE / "docs.html", headers=FRESH)


@router.get("/", include_in_schema=False)
async def page() -> Response:
    headers = {"content-security-policy": PAGE_POLICY} | FRESH
    return FileResponse(PAGE / "index.html", headers=headers)


class PageFiles(StaticFiles):
    def file_response(self, *arguments: Any, **keywords: Any) -> Response:
        response = super().file_response(*arguments, **keywords)
        response.headers.update(FRESH)
        return response


def other_spelling(root: str, path: str) -> str | None:
    """Where a path with a slash too many or too few belongs, without a host or a scheme."""
    if root and not path:
        return f"{root}/"
    if not path.endswith("/") or path.endswith("//"):
        return None
    return quote(root + path[:-1] if root else "../" + path[:-1].rpartition("/")[2])


async def send_problem(request: Request, error: Exception) -> Response:
    root = request.scope.get("app_root_path", request.scope.get("root_path", ""))
    path = request.scope["path"].removeprefix(root)
    if isinstance(error, HTTPException):  # the router's own 404 and 405
        if error.status_code == 404 and (location := other_spelling(root, path)):
            return RedirectResponse(f"{location}?{request.url.query}".removesuffix("?"))
        detail = f"{error.detail}. See /docs for the routes and their methods."
        error = HttpError(error.status_code, detail, dict(error.headers or {}))
    refusal = as_http_error(error, quote(path))
    return Response(refusal.document(path), refusal.status, refusal.headers)


def install(api: FastAPI) -> None:
    api.include_router(router)
    api.mount("/page", PageFiles(directory=PAGE))
    api.mount("/swagger", StaticFiles(packages=[SWAGGER_UI]))
    kinds: list[type[Exception]] = [HttpError, HTTPException, *STATUSES, Exception]
    for kind in kinds:
        api.add_exception_handler(kind, send_problem)
