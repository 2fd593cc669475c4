"""The routes of others' protocols: Open Inference, OpenAI's, Hugging Face's and TimeGPT's."""

import re
from functools import partial
from typing import Any

from fastapi import APIRouter, Request

from seqserve.encoder.embed import EMBED
from seqserve.forecaster.task import FORECAST

from ..engine.limits import JSON
from ..engine.registry import Registry
from ..protocols import huggingface, oip, openai, timegpt
from ..protocols.decoding import decode_object
from ..protocols.oip import read_request, write_reply
from .gateway import JSON_HEADERS, Exchange, Handler, HttpError, Reply
from .inference import make_headers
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
    return oip.model_metadata(
        await registry.load(registry.find_named(name)), registry.versions(name)
    )


@router.get("/models/{name}/versions/{version}")
async def version_metadata(name: str, version: str, registry: Models) -> dict[str, Any]:
    loaded = await registry.load(registry.find_named(name), version)
    return oip.model_metadata(loaded, registry.versions(name))


@router.get("/models/{name}/config")
async def model_config(name: str, registry: Models) -> dict[str, Any]:
    return oip.model_config(await registry.load(registry.find_named(name)))


@router.get("/models/{name}/versions/{version}/config")
async def version_config(name: str, version: str, registry: Models) -> dict[str, Any]:
    return oip.model_config(await registry.load(registry.find_named(name), version))


@router.get("/models/{name}/ready")
async def model_ready(name: str, registry: Models) -> dict[str, Any]:
    await registry.load(registry.find_named(name))
    return {"name": name, "ready": True}


@router.get("/models/{name}/versions/{version}/ready")
async def version_ready(name: str, version: str, registry: Models) -> dict[str, Any]:
    await registry.load(registry.find_named(name), version)
    return {"name": name, "ready": True}


async def infer(registry: Registry, name: str, version: str | None, call: Exchange) -> Reply:
    loaded = await registry.load(registry.find_named(name), version, call.routing_key())
    read = partial(read_request, call.body, call.headers.get(HEADER_LENGTH))
    head, *blobs = await oip.infer(loaded, call, len(call.body), read, write_reply)
    if not blobs:
        return [head], JSON_HEADERS
    headers = [(b"content-type", b"application/octet-stream"), (HEADER_LENGTH, b"%d" % len(head))]
    return [head, *blobs], headers


# OpenAI


openai_router = APIRouter(prefix="/v1", tags=["OpenAI"])


@openai_router.get("/models")
async def openai_models(registry: Models) -> dict[str, Any]:
    """The models that /v1/embeddings takes, with the embedders first."""
    usable = (m for m in registry.current.values() if m.field == "texts" and EMBED.name in m.routes)
    ranked = sorted(usable, key=lambda each: each.main_route != EMBED.name)
    return {"object": "list", "data": list(map(openai.describe_model, ranked))}


@openai_router.get("/models/{name:path}")
async def openai_model(name: str, registry: Models) -> dict[str, Any]:
    return openai.describe_model(registry.find_named(name))


async def answer_openai(registry: Registry, call: Exchange) -> Reply:
    return [await openai.embeddings(registry, call, call.body)], JSON_HEADERS


# Hugging Face. `/models/NAME` stands for a server that has only that model.


HUB_PATH = re.compile(rf"/|/models/(.+?)(?:/({'|'.join(huggingface.ACTIONS)}))?/?")

hub_router = APIRouter(tags=["Hugging Face"])


@hub_router.get("/health")
async def tei_health(request: Request) -> None:
    """Ready, as text-embeddings-inference says it."""
    request.app.state.registry.check_ready()


@hub_router.get("/models/{name}/health", include_in_schema=False)
async def tei_model_health(name: str, registry: Models) -> None:
    registry.check_ready()
    await registry.load(registry.find_named(name))


@hub_router.get("/info")
@hub_router.get("/models/{name}/info", include_in_schema=False)
async def tei_info(request: Request, registry: Models) -> dict[str, Any]:
    """A text model, as text-embeddings-inference describes it. An embedder comes first."""
    listing = huggingface.choose_model(registry, "info", request.path_params.get("name"))
    return huggingface.describe_model(listing, request.app.state.settings)


async def answer_hub(
    registry: Registry, name: str | None, action: str | None, call: Exchange
) -> Reply:
    if call.query:
        raise HttpError(422, "This route takes its options in the body, and no query string.")
    fields = decode_object(call.body)
    body, model, summary = await huggingface.answer(
        registry, call, name, action, fields, len(call.body)
    )
    return [body], make_headers(JSON, model, summary)


def hub_handlers(registry: Registry, own_embed: Handler) -> dict[str, Handler]:
    handlers: dict[str, Handler] = {
        f"/{action}": partial(answer_hub, registry, None, action) for action in huggingface.ACTIONS
    }
    return handlers | {"/embed": partial(answer_embed, registry, own_embed)}


async def answer_embed(registry: Registry, own: Handler, call: Exchange) -> Reply:
    """Answers `/embed`, which is text-embeddings-inference's route if the body has `inputs`."""
    may_be = call.media_type == JSON and b'"inputs"' in call.body
    is_theirs = may_be and "inputs" in decode_object(call.body)
    return await (answer_hub(registry, None, "embed", call) if is_theirs else own(call))


# TimeGPT. Its client describes these routes, so OpenAPI leaves them out.


LACKING = (
    *("/usage", "/v2/finetune", "/v2/finetuned_models", "/v2/finetuned_models/{id}"),
    *("/v2/simulate", "/v2/explain", "/v2/{task}/async"),
)

timegpt_router = APIRouter(include_in_schema=False)


def timegpt_handlers(registry: Registry) -> dict[str, Handler]:
    return {path: partial(answer_timegpt, registry) for path in timegpt.CALLS}


async def answer_timegpt(registry: Registry, call: Exchange) -> Reply:
    return await timegpt.answer(registry, call.path, call, call.body), JSON_HEADERS


@timegpt_router.get("/validate_api_key")
async def validate_api_key(_: Models) -> dict[str, str]:
    return {"detail": "The key is valid."}


@timegpt_router.get("/model_params")
async def model_params(registry: Models, model: str | None = None) -> dict[str, Any]:
    """The client sends no more of a history than the model reads."""
    spec = timegpt.spec_of(await timegpt.load(registry, model))
    return {"detail": {"input_size": spec.context, "horizon": spec.reach}}


@timegpt_router.get("/v2/models")
async def forecasters(registry: Models) -> dict[str, Any]:
    listings = registry.current.values()
    return {"models": [{"name": each.name} for each in listings if FORECAST.name in each.routes]}


async def refuse_unsupported(request: Request) -> None:
    raise HttpError(
        404,
        f"TimeGPT's {request.url.path} is not supported. The client's forecast, cross_validation, "
        "detect_anomalies and detect_anomalies_online are, without `jobs`.",
    )


for path in LACKING:
    timegpt_router.add_api_route(path, refuse_unsupported, methods=["GET", "POST", "DELETE"])
