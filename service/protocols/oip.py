"""The Open Inference Protocol, version 2: tensors to items, and answers to tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version as installed_version
from typing import Any, TypeVar

import msgspec
import numpy as np

from seqserve.core.arrays import Array
from seqserve.core.errors import InputError, brief
from seqserve.encoder.classify.answers import Predictions
from seqserve.encoder.classify.label_sets import JOINER, LabelSetPredictions
from seqserve.forecaster.answers import Forecasts
from seqserve.routes.answers import SKIP_ADVICE, AnswerGroup
from seqserve.routes.route import Options, Route

from ..engine.loaded import LoadedModel
from ..engine.outcome import LIGHT_BYTES, Outcome
from ..telemetry.calls import Call
from .decoding import validate_parameters
from .tensors import InferRequest

Encoded = TypeVar("Encoded")
Contract = dict[str, Any]
Spec = tuple[str, str, list[int]]  # a tensor's name, datatype and shape; -1 is any length


@dataclass(frozen=True)
class Translation:
    """How a route's answers become tensors. The last two take a group of that route's answers."""

    options: tuple[str, ...] | None  # the parameters that it reads; None for all of its options
    specs: Callable[[Contract], list[Spec]]
    tensors: Callable[[Any], dict[str, Array]]
    parameters: Callable[[Any], dict[str, str]] = lambda group: {}  # of the reply


def class_tensors(group: Predictions) -> dict[str, Array]:
    if isinstance(group, LabelSetPredictions):
        labels = np.array(list(map(JOINER.join, group.label_lists(slice(None)))), object)
    else:
        labels = np.array(group.labels, object)[group.probabilities.argmax(1)]
    return {"probabilities": group.probabilities.astype(np.float32), "label": labels}


def forecast_tensors(group: Forecasts) -> dict[str, Array]:
    return {"point": group.values[:, 0], "quantiles": group.values[:, 1 : 1 + len(group.levels)]}


def json_tensors(group: AnswerGroup) -> dict[str, Array]:
    texts = [msgspec.json.encode(each).decode() for each in group.records(slice(None))]
    return {"answer": np.array(texts, object)}


TRANSLATIONS = {
    "classify": Translation(
        ("truncate",),
        lambda contract: [
            ("probabilities", "FP32", [-1, len(contract["labels"])]),
            ("label", "BYTES", [-1]),
        ],
        class_tensors,
    ),
    "forecast": Translation(
        ("truncate", "horizon", "quantiles"),
        lambda _: [("point", "FP64", [-1, -1, -1]), ("quantiles", "FP64", [-1, -1, -1, -1])],
        forecast_tensors,
        lambda group: {"quantiles": ",".join(map(str, group.levels))},
    ),
}
# Any other route gives each item's JSON.
AS_JSON = Translation(None, lambda _: [("answer", "BYTES", [-1])], json_tensors)


def main_route(loaded: LoadedModel) -> Route:
    return loaded.model.routes[loaded.model.task.route]


def translation(loaded: LoadedModel) -> Translation:
    return TRANSLATIONS.get(loaded.model.task.route, AS_JSON)


def server_metadata() -> dict[str, Any]:
    version = installed_version("seqserve")
    return {"name": "seqserve", "version": version, "extensions": ["binary_tensor_data"]}


def model_metadata(loaded: LoadedModel, versions: list[str]) -> dict[str, Any]:
    contract = loaded.model.bundle.manifest.contract
    inputs: list[Spec] = [(loaded.field, "BYTES", [-1])]
    if loaded.field == "sequences":
        named = contract if "channels" in contract else contract.get("columns") or {}
        inputs = [("sequences", "FP32", [-1, -1, len(named.get("channels", ())) or -1])]
    keys = ("name", "datatype", "shape")
    outputs = translation(loaded).specs(contract)
    return {
        "name": loaded.name,
        "versions": versions,
        "platform": "onnx_onnxv1",
        "inputs": [dict(zip(keys, tensor, strict=True)) for tensor in inputs],
        "outputs": [dict(zip(keys, tensor, strict=True)) for tensor in outputs],
    }


def read_items(
    loaded: LoadedModel, request: InferRequest, inputs: dict[str, Array]
) -> tuple[Any, Options]:
    schema, field = main_route(loaded).options, loaded.field
    names = translation(loaded).options or schema.model_fields.keys() - {"on_error"}
    given = {name: request.parameters[name] for name in names if name in request.parameters}
    options = validate_parameters(schema, given)
    known = {field, "lengths"} if field == "sequences" else {field}
    if field not in inputs or not inputs.keys() <= known:
        raise InputError(f"The inputs are {brief(list(inputs))}. The model takes `{field}`.")
    if field == "texts":
        return texts(inputs["texts"]), options
    if field == "images":
        return images(inputs["images"]), options
    return sequences(inputs["sequences"], inputs.get("lengths")), options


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
    return list(tensor.flat)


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


def write_tensors(
    outcome: Outcome, loaded: LoadedModel, request: InferRequest
) -> tuple[dict[str, Any], dict[str, Array]]:
    """The reply's fields and its outputs. Its `parameters` say what the tensors cannot."""
    translate, (answers,) = translation(loaded), outcome.answers
    parts = [translate.tensors(group) for group in answers.groups]
    outputs = parts[0]
    if len(parts) > 1:
        order = np.argsort(np.concatenate([group.places for group in answers.groups]))
        outputs = {name: np.concatenate([part[name] for part in parts])[order] for name in outputs}
    parameters = translate.parameters(answers.groups[0])
    warnings = [
        (place, f"{loaded.field}[{place}]: {text}")
        for notice in answers.roster.notices
        for place, text in zip(notice.places.tolist(), notice.texts, strict=True)
    ]
    if warnings:
        parameters["warnings"] = "\n".join(text for _, text in sorted(warnings))
    head = {"model_name": loaded.name, "model_version": loaded.version, "parameters": parameters}
    return head | ({} if request.id is None else {"id": request.id}), outputs


async def infer(
    loaded: LoadedModel,
    call: Call,
    size: int,
    read: Callable[[], tuple[InferRequest, dict[str, Array]]],
    write: Callable[[InferRequest, dict[str, Any], dict[str, Array]], Encoded],
) -> Encoded:
    """Answers a request of `size` bytes. REST and gRPC differ only in `read` and `write`."""

    def parse() -> tuple[InferRequest, Any, Options]:
        request, inputs = read()
        return request, *read_items(loaded, request, inputs)

    def encode(outcome: Outcome) -> Encoded:
        return write(request, *write_tensors(outcome, loaded, request))

    call.goes_to(loaded)
    loaded.check_room()
    request, items, options = parse() if size <= LIGHT_BYTES else await loaded.off_loop(parse)
    call.items = len(items)
    try:
        outcome = await loaded.answer_items(main_route(loaded), items, options, size)
    except InputError as error:  # a tensor has no place for an item that was skipped
        raise type(error)(str(error).removesuffix(f" {SKIP_ADVICE}")) from None
    call.answered(outcome)
    return await loaded.written(outcome, encode)
