"""The routes that TimeGPT's client calls. It is their description, so OpenAPI leaves them out."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request

from seqserve.forecaster.route import FORECAST

from ..engine.registry import Registry
from ..protocols import timegpt
from .gateway import JSON_HEADERS, Exchange, Handler, HttpError, Reply
from .pages import Models

LACKING = (
    *("/usage", "/v2/finetune", "/v2/finetuned_models", "/v2/finetuned_models/{id}"),
    *("/v2/simulate", "/v2/explain", "/v2/{task}/async"),
)

router = APIRouter(include_in_schema=False)


def handlers(registry: Registry) -> dict[str, Handler]:
    return {path: partial(answer, registry) for path in timegpt.CALLS}


async def answer(registry: Registry, call: Exchange) -> Reply:
    return await timegpt.answer(registry, call.path, call, call.body), JSON_HEADERS


@router.get("/validate_api_key")
async def validate_api_key(_: Models) -> dict[str, str]:
    return {"detail": "The key is valid."}


@router.get("/model_params")
async def model_params(registry: Models, model: str | None = None) -> dict[str, Any]:
    """The client sends no more of a history than the model reads."""
    spec = timegpt.spec_of(await timegpt.load(registry, model))
    return {"detail": {"input_size": spec.context, "horizon": spec.reach}}


@router.get("/v2/models")
async def forecasters(registry: Models) -> dict[str, Any]:
    listings = registry.current.values()
    return {"models": [{"name": each.name} for each in listings if FORECAST.name in each.routes]}


async def refuse(request: Request) -> None:
    raise HttpError(
        404,
        f"TimeGPT's {request.url.path} is not supported. The client's forecast, cross_validation, "
        "detect_anomalies and detect_anomalies_online are, without `jobs`.",
    )


for path in LACKING:
    router.add_api_route(path, refuse, methods=["GET", "POST", "DELETE"])
