"""The REST routes of the Open Inference Protocol."""

import re
from functools import partial
from typing import Any

from fastapi import APIRouter, Request

from ..engine.registry import Registry
from ..protocols import oip
from ..protocols.oip import read_request, write_reply
from .gateway import JSON_HEADERS, Exchange, Reply
from .pages import Models

INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
HEADER_LENGTH = b"inference-header-content-length"  # of the JSON before a body's binary tensors

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])


@router.get("")
@router.get("/", include_in_schema=False)
async def server_metadata(_: Models) -> dict[str, Any]:
    return oip.server_metadata()


@router.get("/health/live")
async def server_live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready")
async def server_ready(request: Request) -> dict[str, bool]:
    request.app.state.registry.check_ready()
    return {"ready": True}


@router.get("/models/{name}")
async def model_metadata(name: str, registry: Models) -> dict[str, Any]:
    return oip.model_metadata(await registry.load(registry.named(name)), registry.versions(name))


@router.get("/models/{name}/versions/{version}")
async def version_metadata(name: str, version: str, registry: Models) -> dict[str, Any]:
    loaded = await registry.load(registry.named(name), version)
    return oip.model_metadata(loaded, registry.versions(name))


@router.get("/models/{name}/ready")
async def model_ready(name: str, registry: Models) -> dict[str, Any]:
    await registry.load(registry.named(name))
    return {"name": name, "ready": True}


@router.get("/models/{name}/versions/{version}/ready")
async def version_ready(name: str, version: str, registry: Models) -> dict[str, Any]:
    await registry.load(registry.named(name), version)
    return {"name": name, "ready": True}


async def infer(registry: Registry, name: str, version: str | None, call: Exchange) -> Reply:
    loaded = await registry.load(registry.named(name), version, call.routing_key())
    read = partial(read_request, call.body, call.headers.get(HEADER_LENGTH))
    head, *blobs = await oip.infer(loaded, call, len(call.body), read, write_reply)
    if not blobs:
        return [head], JSON_HEADERS
    headers = [(b"content-type", b"application/octet-stream"), (HEADER_LENGTH, b"%d" % len(head))]
    return [head, *blobs], headers
