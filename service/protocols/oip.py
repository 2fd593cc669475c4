"""The Open Inference Protocol, version 2: its tensors, in JSON or binary, to items and back."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version as installed_version
from typing import Annotated, Any, TypeVar

import numpy as np
from fastapi import APIRouter, Depends, Request
from pydantic import ConfigDict, Field, NonNegativeInt

from seqserve.core.arrays import Array
from seqserve.core.errors import InputError, quote_value
from seqserve.encoder.classify import Predictions
from seqserve.encoder.embed import EMBED
from seqserve.forecaster.answers import Forecasts
from seqserve.io.answers import AnswerGroup

from ..engine.limits import LIGHT_BYTES, Outcome, Question
from ..engine.loaded import LoadedModel
from ..http.calls import JSON_HEADERS, Call, Reply
from ..http.messages import (
    MalformedError,
    Message,
    decode_object,
    encode,
    validate,
    validate_parameters,
)
from ..http.pages import Models, Open

INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
HEADER_LENGTH = b"inference-header-content-length"  # of the JSON before a body's binary tensors
DATATYPES = {
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    "BYTES": np.dtype(object),
}
NAMES = {dtype: name for name, dtype in DATATYPES.items()}
PLATFORM = "onnx_onnxv1"
EXTENSIONS = ["binary_tensor_data", "model_configuration"]
CELL_TYPES: dict[str, set[type]] = {"O": {str, bytes}, "f": {int, float, type(None)}}


class Parameterised(Message):
    model_config = ConfigDict(extra="ignore")

    parameters: dict[str, Any] = Field(default_factory=dict)


class Tensor(Parameterised):
    name: str
    shape: list[NonNegativeInt] = Field(max_length=4)
    datatype: str
    data: list[Any] | None = Field(None, description="Row-major, flat or nested.")


class RequestedOutput(Parameterised):
    name: str


class InferRequest(Parameterised):
    id: str | None = None
    inputs: list[Tensor] = Field(max_length=8)
    outputs: list[RequestedOutput] | None = Field(None, max_length=8)


class InferReply(Parameterised):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[Tensor]


def read_request(body: bytes, header_length: bytes | None) -> tuple[InferRequest, dict[str, Array]]:
    """Reads a body of JSON and binary tensors. Gives the request, and its inputs by name."""
    given = b"%d" % len(body) if header_length is None else header_length
    if not (given.isdigit() and len(given) < 20 and int(given) <= len(body)):
        raise MalformedError(f"Inference-Header-Content-Length takes 0 to {len(body)} bytes.")
    request = validate(InferRequest, decode_object(body[: int(given)]))
    binary = memoryview(body)[int(given) :]
    inputs = {}
    for tensor in request.inputs:
        if (size := tensor.parameters.get("binary_data_size")) is None:
            inputs[tensor.name] = read_tensor(tensor, None)
        elif type(size) is int and 0 <= size <= len(binary):
            inputs[tensor.name], binary = read_tensor(tensor, binary[:size]), binary[size:]
        else:
            where = f"input {quote_value(tensor.name)}"
            raise MalformedError(
                f"{where} claims {quote_value(size)} bytes; {len(binary)} are left."
            )
    if binary:
        raise MalformedError(f"{len(binary)} bytes of the body belong to no input.")
    return request, inputs


def read_tensor(tensor: Tensor, binary: memoryview | None) -> Array:
    """Reads a tensor's values, from its bytes or else from its `data`."""
    where = f"input {quote_value(tensor.name)}"
    if tensor.datatype not in DATATYPES:
        raise InputError(f"{where} is {quote_value(tensor.datatype)}. Use {', '.join(DATATYPES)}.")
    flat = read_cells(tensor, where) if binary is None else read_bytes(tensor, binary, where)
    if not 0 < flat.size == math.prod(tensor.shape):
        raise InputError(
            f"{where} has {flat.size} values and shape {quote_value(tensor.shape)}. "
            "They must agree, and not be empty."
        )
    return flat.reshape(tensor.shape)


def read_cells(tensor: Tensor, where: str) -> Array:
    cells = tensor.data or []
    while cells and all(type(cell) is list for cell in cells):
        cells = [inner for cell in cells for inner in cell]
    dtype = DATATYPES[tensor.datatype]
    allowed = CELL_TYPES.get(dtype.kind, {int})
    if not set(map(type, cells)) <= allowed:
        odd = next(cell for cell in cells if type(cell) not in allowed)
        raise InputError(f"{where} holds {quote_value(odd)}, which is not {tensor.datatype}.")
    try:
        with np.errstate(over="raise"):
            return np.array(cells, dtype)
    except (OverflowError, FloatingPointError):
        raise InputError(f"{where} holds a number too large for {tensor.datatype}.") from None


def read_bytes(tensor: Tensor, data: memoryview, where: str) -> Array:
    dtype = DATATYPES[tensor.datatype]
    if dtype.kind != "O":
        if len(data) % dtype.itemsize:
            raise MalformedError(f"{where} has {len(data)} bytes, not whole {tensor.datatype}s.")
        return np.frombuffer(data, dtype)
    cells: list[bytes] = []
    start = 0
    while start < len(data):  # each is a four-byte length, then that many bytes
        stop = start + 4 + int.from_bytes(data[start : start + 4], "little")
        if stop > len(data):
            raise MalformedError(f"Element {len(cells)} of {where} runs past the tensor's end.")
        cells.append(bytes(data[start + 4 : stop]))
        start = stop
    return np.array(cells, object)


def choose_outputs(request: InferRequest, outputs: dict[str, Array]) -> list[RequestedOutput]:
    """Chooses the outputs that were asked for, once each, or all of them."""
    for asked in request.outputs or ():
        if asked.name not in outputs:
            raise InputError(
                f"There is no output {quote_value(asked.name)}. Use {', '.join(outputs)}."
            )
    once = {asked.name: asked for asked in request.outputs or ()}
    return list(once.values()) or [RequestedOutput(name=name) for name in outputs]


def write_reply(
    call: Call, request: InferRequest, head: dict[str, Any], outputs: dict[str, Array]
) -> Reply:
    """Writes the reply's JSON, then the bytes of each output that was asked for as binary."""
    all_binary = request.parameters.get("binary_data_output") is True
    tensors, blobs = [], []
    for asked in choose_outputs(request, outputs):
        array = outputs[asked.name]
        tensor: dict[str, Any] = {
            "name": asked.name,
            "datatype": NAMES[array.dtype],
            "shape": array.shape,
        }
        if asked.parameters.get("binary_data", all_binary) is True:
            blobs.append(to_binary(array))
            tensor["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            tensor["data"] = array.ravel()
        tensors.append(tensor)
    text = call.encode_json(head | {"outputs": iter(tensors)})
    if not blobs:
        return text, JSON_HEADERS
    headers = [(b"content-type", b"application/octet-stream"), (HEADER_LENGTH, b"%d" % len(text))]
    return b"".join([text, *blobs]), headers


def to_binary(array: Array) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    texts = [text.encode() for text in array.flat]
    return b"".join(len(text).to_bytes(4, "little") + text for text in texts)


# Tensors to items


def check_parameters(owner: str, given: Iterable[str], known: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise InputError(
            f"{owner} has the parameter {quote_value(unknown[0])}, which is not supported. "
            f"It takes {', '.join(known)}."
        )


def read_items(
    loaded: LoadedModel, request: InferRequest, inputs: dict[str, Array]
) -> tuple[Any, Question]:
    """Turns a request's tensors into items, and its parameters into a question.

    That is for the main route, unless it asks a classifier for vectors, or the reverse.
    """
    wants_vectors = {asked.name for asked in request.outputs or ()} == {"embedding"}
    if wants_vectors and EMBED.name in loaded.model.routes:
        route = EMBED
    else:
        route = loaded.model.choose_route(request.parameters)
    schema, field = route.options, loaded.field
    every = [name for name in schema.model_fields if name != "on_error"]
    names = find_translation(route.name).options or every
    check_parameters("The request", request.parameters, [*names, "binary_data_output"])
    for tensor in request.inputs:
        check_parameters(
            f"input {quote_value(tensor.name)}", tensor.parameters, ["binary_data_size"]
        )
    for asked in request.outputs or ():
        if "classification" in asked.parameters:
            raise InputError("The classification extension is not supported. Read `label`.")
        check_parameters(f"output {quote_value(asked.name)}", asked.parameters, ["binary_data"])
    given = {name: request.parameters[name] for name in names if name in request.parameters}
    question = Question.of(route, validate_parameters(schema, given))
    read, optional = INPUTS[field].read, INPUTS[field].optional
    if inputs.keys() - optional != {field}:
        raise InputError(f"The inputs are {quote_value(list(inputs))}. The model takes `{field}`.")
    return read(inputs[field], *map(inputs.get, optional)), question


def read_texts(tensor: Array) -> Sequence[object]:
    if tensor.dtype.kind != "O" or tensor.ndim == 0 or tensor.shape[1:] not in ((), (1,), (2,)):
        raise InputError("`texts` takes BYTES of shape [batch], or [batch, 2] for pairs.")
    try:
        cells = [cell if isinstance(cell, str) else cell.decode() for cell in tensor.flat]
    except UnicodeDecodeError as error:
        raise InputError(
            f"`texts` holds {quote_value(error.object)}, which is not UTF-8."
        ) from None
    if tensor.shape[1:] == (2,):
        pairs = zip(cells[::2], cells[1::2], strict=True)
        return [{"text": text, "pair": pair} for text, pair in pairs]
    return cells


def read_images(tensor: Array) -> Sequence[object]:
    """Reads image files, which come as they are in binary data, and in base64 in JSON."""
    if tensor.dtype.kind != "O" or tensor.ndim == 0 or tensor.shape[1:] not in ((), (1,)):
        raise InputError("`images` takes BYTES of shape [batch].")
    return list(tensor.flat)


def read_sequences(tensor: Array, lengths: Array | None) -> Sequence[object] | Array:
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


def describe_sequences(contract: dict[str, Any]) -> tuple[str, list[int]]:
    named = contract if "channels" in contract else contract.get("columns") or {}
    return "FP32", [-1, -1, len(named.get("channels", ())) or -1]


@dataclass(frozen=True)
class InputTensor:
    """How the tensor that is named after a model's field becomes its items."""

    read: Callable[..., Any]  # takes the tensor, and then each optional one or None
    optional: tuple[str, ...] = ()
    describe: Callable[[dict[str, Any]], tuple[str, list[int]]] = lambda _: ("BYTES", [-1])


INPUTS = {
    "sequences": InputTensor(read_sequences, ("lengths",), describe_sequences),
    "texts": InputTensor(read_texts),
    "images": InputTensor(read_images),
}


# Answers to tensors


Encoded = TypeVar("Encoded")
Spec = tuple[str, str, list[int]]  # a tensor's name, datatype and shape; -1 is any length


@dataclass(frozen=True)
class Translation:
    """How a route's answers become tensors. The last two take a group of that route's answers."""

    options: tuple[str, ...] | None  # the parameters that it reads; None for all of its options
    specs: Callable[[dict[str, Any]], list[Spec]]
    tensors: Callable[[Any, slice], dict[str, Array]]  # of some of the group's rows
    parameters: Callable[[Any], dict[str, str]] = lambda group: {}  # of the reply


def make_class_tensors(group: Predictions, rows: slice) -> dict[str, Array]:
    labels = np.array(group.spell_labels(rows), object)
    return {"probabilities": group.probabilities[rows].astype(np.float32), "label": labels}


def make_forecast_tensors(group: Forecasts, rows: slice) -> dict[str, Array]:
    values = group.values[rows]
    return {"point": values[:, 0], "quantiles": values[:, 1 : 1 + len(group.levels)]}


def make_json_tensors(group: AnswerGroup, rows: slice) -> dict[str, Array]:
    texts = [encode(each).decode() for each in group.records(rows)]
    return {"answer": np.array(texts, object)}


TRANSLATIONS = {
    "classify": Translation(
        (
            *("truncate", "window", "stride", "normal", "sample_rate"),
            *("candidate_labels", "hypothesis_template", "multi_label"),
        ),
        lambda contract: [
            ("probabilities", "FP32", [-1, len(contract["labels"])]),
            ("label", "BYTES", [-1]),
        ],
        make_class_tensors,
    ),
    "embed": Translation(
        None,
        lambda contract: [("embedding", "FP32", [-1, contract["embedding_width"]])],
        lambda group, rows: {"embedding": group.vectors[rows]},
    ),
    "forecast": Translation(
        ("truncate", "horizon", "quantiles"),
        lambda _: [("point", "FP64", [-1, -1, -1]), ("quantiles", "FP64", [-1, -1, -1, -1])],
        make_forecast_tensors,
        lambda group: {"quantiles": ",".join(map(str, group.levels))},
    ),
}
# Any other route gives each item's JSON.
AS_JSON = Translation(None, lambda _: [("answer", "BYTES", [-1])], make_json_tensors)


def find_translation(route: str) -> Translation:
    return TRANSLATIONS.get(route, AS_JSON)


def make_tensors(
    outcome: Outcome, field: str, translate: Translation
) -> tuple[dict[str, str], dict[str, Array]]:
    """Gives the reply's parameters, which say what tensors cannot, and its outputs."""
    groups = outcome.find_groups()
    parts = [translate.tensors(group, rows) for group, rows in groups]
    outputs = parts[0]
    if len(parts) > 1:
        order = np.argsort(np.concatenate([group.places[rows] for group, rows in groups]))
        outputs = {name: np.concatenate([part[name] for part in parts])[order] for name in outputs}
    parameters = translate.parameters(groups[0][0])
    if warnings := sorted(outcome.list_warnings().items()):
        lines = (f"{field}[{place}]: {text}" for place, own in warnings for text in sorted(own))
        parameters["warnings"] = "\n".join(lines)
    return parameters, outputs


async def infer(
    call: Call,
    name: str,
    version: str | None,
    read: Callable[[], tuple[InferRequest, dict[str, Array]]],
    write: Callable[[InferRequest, dict[str, Any], dict[str, Array]], Encoded],
) -> Encoded:
    """Answers a request. REST and gRPC differ only in `read` and `write`."""

    def parse() -> tuple[InferRequest, Any, Question]:
        request, inputs = read()
        return request, *read_items(loaded, request, inputs)

    def translate() -> Encoded:
        parameters, outputs = make_tensors(outcome, loaded.field, translation)
        head = {
            "model_name": loaded.name,
            "model_version": loaded.version,
            "parameters": parameters,
        }
        return write(request, head | ({} if request.id is None else {"id": request.id}), outputs)

    loaded = await call.load(call.registry.find_named(name), version)
    loaded.check_room()
    request, items, question = parse() if call.size <= LIGHT_BYTES else await loaded.off_loop(parse)
    translation = find_translation(question.route.name)
    outcome = await call.answer(question, items, call.size)
    return await call.write(translate)


async def answer(name: str, version: str | None, call: Call) -> Reply:
    read = partial(read_request, call.body, call.headers.get(HEADER_LENGTH))
    return await infer(call, name, version, read, partial(write_reply, call))


# Health and metadata. Each route's `name` makes its id in OpenAPI.


router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])


async def load_from_path(request: Request, registry: Models) -> LoadedModel:
    path = request.path_params
    return await registry.load(registry.find_named(path["name"]), path.get("version"))


Loaded = Annotated[LoadedModel, Depends(load_from_path)]


@router.get("", name="server_metadata")
@router.get("/", include_in_schema=False)
async def describe_server(_: Models) -> dict[str, Any]:
    return {"name": "seqserve", "version": installed_version("seqserve"), "extensions": EXTENSIONS}


@router.get("/health/live", name="server_live")
async def check_live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready", name="server_ready")
async def check_ready(gateway: Open) -> dict[str, bool]:
    gateway.registry.check_ready()
    return {"ready": True}


@router.get("/models/{name}/versions/{version}/ready", name="version_ready")
@router.get("/models/{name}/ready", name="model_ready")
async def check_model(request: Request, _: Loaded) -> dict[str, Any]:
    return {"name": request.path_params["name"], "ready": True}


@router.get("/models/{name}/versions/{version}", name="version_metadata")
@router.get("/models/{name}", name="model_metadata")
async def describe_model(loaded: Loaded, registry: Models) -> dict[str, Any]:
    versions = registry.list_versions(loaded.name)
    metadata: dict[str, Any] = {"name": loaded.name, "versions": versions, "platform": PLATFORM}
    for side, specs in list_tensors(loaded).items():
        metadata[f"{side}s"] = [
            {"name": name, "datatype": datatype, "shape": shape} for name, datatype, shape in specs
        ]
    return metadata


@router.get("/models/{name}/versions/{version}/config", name="version_config")
@router.get("/models/{name}/config", name="model_config")
async def describe_config(loaded: Loaded) -> dict[str, Any]:
    """Describes a model as Triton does. With a `max_batch_size` of 0, `dims` include the batch."""
    config = {"name": loaded.name, "platform": PLATFORM, "max_batch_size": 0}
    for side, specs in list_tensors(loaded).items():
        config[side] = [
            {"name": name, "data_type": f"TYPE_{kind.replace('BYTES', 'STRING')}", "dims": shape}
            for name, kind, shape in specs
        ]
    return config


def list_tensors(loaded: LoadedModel) -> dict[str, list[Spec]]:
    contract = loaded.model.bundle.manifest.contract
    given = loaded.field, *INPUTS[loaded.field].describe(contract)
    return {"input": [given], "output": find_translation(loaded.model.task.route).specs(contract)}
