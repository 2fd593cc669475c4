"""A gRPC request's tensors as arrays, and arrays as its reply."""

from typing import Any

from seqserve.core.arrays import Array

from ..protocols.decoding import MalformedError, validate
from ..protocols.tensors import NAMES, InferRequest, chosen_outputs, to_array, to_binary
from .messages import CLASSES

MAX_LISTED = 9  # of any list in a request's description: one more than any schema takes


def parameters_of(message: Any) -> dict[str, Any]:
    chosen = ((name, each, each.WhichOneof("choice")) for name, each in message.parameters.items())
    return {name: getattr(each, kind) for name, each, kind in chosen if kind}


def read_request(message: Any) -> tuple[InferRequest, dict[str, Array]]:
    """The request, and its inputs by name. Their values are raw bytes, or typed lists."""
    described = {
        "id": message.id,
        "parameters": parameters_of(message),
        "inputs": [
            {"name": each.name, "datatype": each.datatype, "shape": each.shape[:MAX_LISTED]}
            for each in message.inputs[:MAX_LISTED]
        ],
        "outputs": [
            {"name": each.name, "parameters": parameters_of(each)}
            for each in message.outputs[:MAX_LISTED]
        ],
    }
    request, raw = validate(InferRequest, described), message.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        counts = f"{len(raw)} entries for {len(request.inputs)} input(s)"
        raise MalformedError(f"raw_input_contents has {counts}. Give one for each.")
    inputs = {}
    for place, tensor in enumerate(request.inputs):
        listed = message.inputs[place].contents.ListFields()
        tensor.data = [cell for _, cells in listed for cell in cells]
        inputs[tensor.name] = to_array(tensor, memoryview(raw[place]) if raw else None)
    return request, inputs


def write_reply(request: InferRequest, head: dict[str, Any], outputs: dict[str, Array]) -> bytes:
    parameters = {name: {"string_param": text} for name, text in head["parameters"].items()}
    reply = CLASSES["ModelInferResponse"](**head | {"parameters": parameters})
    for asked in chosen_outputs(request, outputs):
        array = outputs[asked.name]
        reply.outputs.add(name=asked.name, datatype=NAMES[array.dtype], shape=array.shape)
        reply.raw_output_contents.append(to_binary(array))
    return bytes(reply.SerializeToString())
