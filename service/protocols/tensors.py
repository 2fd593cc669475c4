"""The Open Inference Protocol's tensors, as JSON or with the binary extension."""

import math
from typing import Any

import msgspec
import numpy as np
from pydantic import ConfigDict, Field, NonNegativeInt

from seqserve.core.arrays import Array
from seqserve.core.errors import InputError, brief

from .decoding import MalformedError, Message, decode_object, validate

DATATYPES = {
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    "BYTES": np.dtype(object),
}
NAMES = {dtype: name for name, dtype in DATATYPES.items()}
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
    """The request, and its inputs by name."""
    given = b"%d" % len(body) if header_length is None else header_length
    if not (given.isdigit() and len(given) < 20 and int(given) <= len(body)):
        raise MalformedError(f"Inference-Header-Content-Length takes 0 to {len(body)} bytes.")
    request = validate(InferRequest, decode_object(body[: int(given)]))
    binary = memoryview(body)[int(given) :]
    inputs = {}
    for tensor in request.inputs:
        if (size := tensor.parameters.get("binary_data_size")) is None:
            inputs[tensor.name] = to_array(tensor, None)
        elif type(size) is int and 0 <= size <= len(binary):
            inputs[tensor.name], binary = to_array(tensor, binary[:size]), binary[size:]
        else:
            where = f"input {brief(tensor.name)}"
            raise MalformedError(f"{where} claims {brief(size)} bytes; {len(binary)} are left.")
    if binary:
        raise MalformedError(f"{len(binary)} bytes of the body belong to no input.")
    return request, inputs


def to_array(tensor: Tensor, binary: memoryview | None) -> Array:
    """A tensor's values, from its bytes or else from its `data`."""
    where = f"input {brief(tensor.name)}"
    if tensor.datatype not in DATATYPES:
        raise InputError(f"{where} is {brief(tensor.datatype)}. Use {', '.join(DATATYPES)}.")
    flat = from_list(tensor, where) if binary is None else from_binary(tensor, binary, where)
    if not 0 < flat.size == math.prod(tensor.shape):
        raise InputError(
            f"{where} has {flat.size} values and shape {brief(tensor.shape)}. "
            "They must agree, and not be empty."
        )
    return flat.reshape(tensor.shape)


def from_list(tensor: Tensor, where: str) -> Array:
    cells = tensor.data or []
    while cells and all(type(cell) is list for cell in cells):
        cells = [inner for cell in cells for inner in cell]
    dtype = DATATYPES[tensor.datatype]
    allowed = CELL_TYPES.get(dtype.kind, {int})
    if not set(map(type, cells)) <= allowed:
        odd = next(cell for cell in cells if type(cell) not in allowed)
        raise InputError(f"{where} holds {brief(odd)}, which is not {tensor.datatype}.")
    try:
        with np.errstate(over="raise"):
            return np.array(cells, dtype)
    except (OverflowError, FloatingPointError):
        raise InputError(f"{where} holds a number too large for {tensor.datatype}.") from None


def from_binary(tensor: Tensor, data: memoryview, where: str) -> Array:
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


def chosen_outputs(request: InferRequest, outputs: dict[str, Array]) -> list[RequestedOutput]:
    """The outputs that were asked for, or all of them."""
    for asked in request.outputs or ():
        if asked.name not in outputs:
            raise InputError(f"There is no output {brief(asked.name)}. Use {', '.join(outputs)}.")
        if "classification" in asked.parameters:
            raise InputError("The classification extension is not supported. Read `label`.")
    return request.outputs or [RequestedOutput(name=name) for name in outputs]


def write_reply(
    request: InferRequest, head: dict[str, Any], outputs: dict[str, Array]
) -> list[bytes]:
    """The reply's JSON, then the bytes of each output that was asked for as binary."""
    all_binary = request.parameters.get("binary_data_output") is True
    tensors: list[dict[str, Any]] = []
    blobs = []
    for asked in chosen_outputs(request, outputs):
        array = outputs[asked.name]
        tensor = {"name": asked.name, "datatype": NAMES[array.dtype], "shape": array.shape}
        if asked.parameters.get("binary_data", all_binary) is True:
            blobs.append(to_binary(array))
            tensors.append(tensor | {"parameters": {"binary_data_size": len(blobs[-1])}})
        else:
            tensors.append(tensor | {"data": array.ravel().tolist()})
    return [msgspec.json.encode(head | {"outputs": tensors}), *blobs]


def to_binary(array: Array) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    texts = [text.encode() for text in array.flat]
    return b"".join(len(text).to_bytes(4, "little") + text for text in texts)
