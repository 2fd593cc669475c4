"""The Open Inference Protocol, version 2, over REST."""

import re
from collections.abc import Sequence
from importlib.metadata import version as installed_version
from typing import Any

import numpy as np
from fastapi import APIRouter, Request

from seqserve.data.arrays import Array
from seqserve.data.errors import InputError, brief
from seqserve.routes.forecast.base import ForecastTask
from seqserve.routes.task import Options
from seqserve.runtime.plan import Answer

from ..engine.registry import Registry
from ..engine.served import FEW_ITEMS, Served
from ..http import routes
from ..http.bodies import validate
from ..http.exchange import SMALL_BODY_BYTES, Exchange, Reply
from ..http.inference import SCHEMAS, check_images
from ..http.routes import Models
from .tensors import HEADER_LENGTH, InferRequest, read_request, write_reply

INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
OPTIONS = {"classify": ("truncate",), "forecast": ("truncate", "horizon", "quantiles")}

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])


@router.get("")
@router.get("/", include_in_schema=False)
async def server_metadata(_: Models) -> dict[str, Any]:
    version = installed_version("seqserve")
    return {"name": "seqserve", "version": version, "extensions": ["binary_tensor_data"]}


@router.get("/health/live")
async def server_live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready")
async def server_ready(request: Request) -> dict[str, bool]:
    await routes.ready(request)
    return {"ready": True}


@router.get("/models/{name}")
async def model_metadata(name: str, registry: Models) -> dict[str, Any]:
    return metadata(registry.named(name), registry)


@router.get("/models/{name}/versions/{version}")
async def version_metadata(name: str, version: str, registry: Models) -> dict[str, Any]:
    return metadata(await registry.at_version(registry.named(name), version), registry)


@router.get("/models/{name}/ready")
async def model_ready(name: str, registry: Models) -> dict[str, Any]:
    return {"name": registry.named(name).name, "ready": True}


@router.get("/models/{name}/versions/{version}/ready")
async def version_ready(name: str, version: str, registry: Models) -> dict[str, Any]:
    await registry.at_version(registry.named(name), version)
    return {"name": name, "ready": True}


def metadata(served: Served, registry: Registry) -> dict[str, Any]:
    task = served.model.task
    named = task.outline.columns if isinstance(task, ForecastTask) else task.contract
    inputs = [(served.field, "BYTES", [-1])]
    if served.field == "sequences":
        inputs = [("sequences", "FP32", [-1, -1, len(getattr(named, "channels", ())) or -1])]
    outputs = [("point", "FP64", [-1, -1, -1]), ("quantiles", "FP64", [-1, -1, -1, -1])]
    if served.route == "classify":
        outputs = [
            ("probabilities", "FP32", [-1, len(served.labels)]),
            ("label", "BYTES", [-1]),
        ]
    keys = ("name", "datatype", "shape")
    return {
        "name": served.name,
        "versions": registry.versions(served.name),
        "platform": "onnx_onnxv1",
        "inputs": [dict(zip(keys, tensor, strict=True)) for tensor in inputs],
        "outputs": [dict(zip(keys, tensor, strict=True)) for tensor in outputs],
    }


class Infer:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def handle(self, name: str, version: str | None, call: Exchange) -> Reply:
        call.served = served = await self._registry.at_version(self._registry.named(name), version)
        served.check_room()
        parts = (served, call.body, call.headers.get(HEADER_LENGTH))
        small = len(call.body) <= SMALL_BODY_BYTES
        request, items, options = read(*parts) if small else await served.off_loop(read, *parts)
        call.items = len(items)
        answers, call.timing = await served.answer(items, options, plain=small)
        if len(answers) <= FEW_ITEMS and served.route == "classify":
            return write(served, request, answers)
        return await served.off_loop(write, served, request, answers)


def read(
    served: Served, body: bytes, header_length: bytes | None
) -> tuple[InferRequest, Any, Options]:
    request, inputs = read_request(body, header_length)
    given = {
        name: request.parameters[name]
        for name in OPTIONS[served.route]
        if name in request.parameters
    }
    if isinstance(given.get("quantiles"), str | float):  # the protocol's parameters are scalars
        given["quantiles"] = str(given["quantiles"]).split(",")
    options = validate(SCHEMAS[served.route], given, strict=False).options()
    known = {served.field, "lengths"} if served.field == "sequences" else {served.field}
    if served.field not in inputs or not inputs.keys() <= known:
        raise InputError(f"The inputs are {brief(list(inputs))}. The model takes `{served.field}`.")
    if served.field == "texts":
        return request, texts(inputs["texts"]), options
    if served.field == "images":
        return request, images(inputs["images"]), options
    return request, sequences(inputs["sequences"], inputs.get("lengths")), options


def texts(tensor: Array) -> Sequence[object]:
    if tensor.dtype.kind != "O" or tensor.ndim == 0 or tensor.shape[1:] not in ((), (1,), (2,)):
        raise InputError("`texts` takes BYTES of shape [batch], or [batch, 2] for pairs.")
    try:
        cells = [cell if isinstance(cell, str) else cell.decode() for cell in tensor.flat]
    except UnicodeDecodeError as error:
        raise InputError(f"`texts` holds {brief(error.object)}, which is not UTF-8.") from None
    if tensor.shape[1:] == (2,):
        pairs = zip(cells[::2], cells[1::2], strict=True)
        return [{"text": text, "pair": pair} for text, pair in pairs]
    return cells


def images(tensor: Array) -> Sequence[object]:
    """Files as they are in binary data, and in base64 in JSON."""
    if tensor.dtype.kind != "O" or tensor.ndim == 0 or tensor.shape[1:] not in ((), (1,)):
        raise InputError("`images` takes BYTES of shape [batch].")
    check_images(files := list(tensor.flat))
    return files


def sequences(tensor: Array, lengths: Array | None) -> Sequence[object] | Array:
    if tensor.dtype.kind == "O" or tensor.ndim not in (2, 3):
        raise InputError(
            f"`sequences` has shape {list(tensor.shape)}. "
            "It takes numbers, as [batch, steps, channels]."
        )
    if lengths is None:
        return tensor
    batch, steps = tensor.shape[:2]
    fits = lengths.dtype.kind in "iu" and lengths.size == batch
    if not (fits and lengths.min() > 0 and lengths.max() <= steps):
        raise InputError(f"`lengths` takes {batch} integers from 1 to {steps}, one for each item.")
    return [item[:length] for item, length in zip(tensor, lengths.flat, strict=True)]


def write(served: Served, request: InferRequest, answers: list[Answer]) -> Reply:
    """The reply's `parameters` say what the tensors cannot: quantile levels and warnings."""
    parameters = {}
    if served.route == "classify":
        chances = [[each["probabilities"][label] for label in served.labels] for each in answers]
        outputs = {
            "probabilities": np.array(chances, np.float32),
            "label": np.array([answer["label"] for answer in answers], object),
        }
    else:
        point = np.atleast_3d(np.array([answer["point"] for answer in answers], np.float64))
        bands = [answer.get("quantiles", {}) for answer in answers]
        shape = (len(point), len(bands[0]), *point.shape[1:])  # [batch, levels, horizon, targets]
        quantiles = np.array([list(band.values()) for band in bands], np.float64).reshape(shape)
        outputs = {"point": point, "quantiles": quantiles}
        parameters["quantiles"] = ",".join(bands[0])
    if warnings := [
        f"{served.field}[{place}]: {warning}"
        for place, answer in enumerate(answers)
        for warning in answer.get("warnings", ())
    ]:
        parameters["warnings"] = "\n".join(warnings)
    head = {"model_name": served.name, "model_version": served.version, "parameters": parameters}
    return write_reply(request, head, outputs)
