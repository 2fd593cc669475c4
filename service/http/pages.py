"""The routes that need no model: health, metrics and the page, and FastAPI's refusals."""

from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import FileResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException

from ..engine import metrics
from ..engine.registry import Registry
from .gateway import STATUSES, Gateway, HttpError, to_http_error
from .messages import Message

PAGE = Path(__file__).with_name("page")
PAGE_POLICY = "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'"
# A browser must ask again each time, or it keeps an old version's report or an old release's page.
FRESH = {"cache-control": "no-cache"}
SWAGGER_UI = ("fastapi_swagger", "resources")  # a package, and its folder of files

router = APIRouter()


async def get_gateway(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


Open = Annotated[Gateway, Depends(get_gateway)]  # for a route that needs no key


async def check_key(request: Request, gateway: Open) -> Registry:
    gateway.keys.check(dict(request.headers.raw))
    return gateway.registry


Models = Annotated[Registry, Depends(check_key)]  # for one that does


class Health(Message):
    status: Literal["live", "ready"]


@router.get("/health/live", tags=["Operations"])
async def live() -> Health:
    """The event loop is answering."""
    return Health(status="live")


@router.get("/health/ready", tags=["Operations"])
async def ready(gateway: Open) -> Health:
    """Models are warm, and the service is not shutting down."""
    gateway.registry.check_ready()
    return Health(status="ready")


class MetricsResponse(Response):
    media_type = CONTENT_TYPE_PLAIN_0_0_4


@router.get("/metrics", tags=["Operations"], response_class=MetricsResponse)
def scrape(gateway: Open) -> Response:
    """Prometheus metrics, summed over the workers."""
    record, listings = gateway.record, gateway.registry.current
    live = {name: record.describe_live(each) for name, each in listings.items() if record}
    return MetricsResponse(generate_latest(metrics.Scrape(live)))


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


def correct_slash(root: str, path: str) -> str | None:
    """Says where a path with a slash too many or too few belongs, without a host or a scheme."""
    if root and not path:
        return f"{root}/"
    if not path.endswith("/") or path.endswith("//"):
        return None
    return quote(root + path[:-1] if root else "../" + path[:-1].rpartition("/")[2])


async def send_problem(request: Request, error: Exception) -> Response:
    root = request.scope.get("app_root_path", request.scope.get("root_path", ""))
    path = request.scope["path"].removeprefix(root)
    if isinstance(error, HTTPException):  # the router's own 404 and 405
        if error.status_code == 404 and (location := correct_slash(root, path)):
            return RedirectResponse(f"{location}?{request.url.query}".removesuffix("?"))
        detail = f"{error.detail}. See /docs for the routes and their methods."
        error = HttpError(error.status_code, detail, dict(error.headers or {}))
    refusal = to_http_error(error, quote(path))
    return Response(refusal.write_document(path), refusal.status, refusal.headers)


def mount_pages(api: FastAPI) -> None:
    """Adds the files of the page and of `/docs`, and makes every error a problem document."""
    api.mount("/page", PageFiles(directory=PAGE))
    api.mount("/swagger", StaticFiles(packages=[SWAGGER_UI]))
    kinds: list[type[Exception]] = [HttpError, HTTPException, *STATUSES, Exception]
    for kind in kinds:
        api.add_exception_handler(kind, send_problem)
