"""The Open Inference Protocol over gRPC: its messages, their tensors, and the server.

The server runs on the worker's event loop, so its requests join the same queues as HTTP's. The
messages are built from a table. Generated code would tie the service to one release of protobuf,
and would clash with a client's copy of the same messages in one process.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from seqserve.core.arrays import Array
from seqserve.core.errors import InputError

from ..engine.limits import NotReadyError, UnknownModelError
from ..engine.loaded import LoadedModel
from ..http.calls import Call
from ..http.gateway import CLIENT_LEFT, Gateway, HttpError, to_http_error
from ..http.messages import MalformedError, validate
from . import oip
from .oip import NAMES, InferRequest, choose_outputs, read_tensor, to_binary

PACKAGE = "inference"
PARAMETERS = "map Parameter parameters"

# Each message's fields, numbered from 1 in this order; None stands for one that is left out.
# Only the numbers and types are on the wire.
MESSAGES: dict[str, tuple[str | None, ...]] = {
    "ServerLiveResponse": ("bool live",),
    "ReadyResponse": ("bool ready",),
    "ServerMetadataResponse": ("string name", "string version", "repeated string extensions"),
    "ModelRequest": ("string name", "string version"),
    "TensorMetadata": ("string name", "string datatype", "repeated int64 shape"),
    "ModelMetadataResponse": (
        *("string name", "repeated string versions", "string platform"),
        *("repeated TensorMetadata inputs", "repeated TensorMetadata outputs"),
    ),
    "ModelInput": ("string name", "int32 data_type", None, "repeated int64 dims"),
    "ModelOutput": ("string name", "int32 data_type", "repeated int64 dims"),
    "ModelConfig": (
        *("string name", "string platform", None, "int32 max_batch_size"),
        *("repeated ModelInput input", "repeated ModelOutput output"),
    ),
    "ModelConfigResponse": ("ModelConfig config",),
    "Parameter": (
        *("oneof bool bool_param", "oneof int64 int64_param", "oneof string string_param"),
        *("oneof double double_param", "oneof uint64 uint64_param"),
    ),
    "Contents": (
        *("repeated bool bool_contents", "repeated int32 int_contents"),
        *("repeated int64 int64_contents", "repeated uint32 uint_contents"),
        *("repeated uint64 uint64_contents", "repeated float fp32_contents"),
        *("repeated double fp64_contents", "repeated bytes bytes_contents"),
    ),
    "Tensor": (
        *("string name", "string datatype", "repeated int64 shape"),
        *(PARAMETERS, "Contents contents"),
    ),
    "RequestedOutput": ("string name", PARAMETERS),
    "ModelInferRequest": (
        *("string model_name", "string model_version", "string id", PARAMETERS),
        *("repeated Tensor inputs", "repeated RequestedOutput outputs"),
        "repeated bytes raw_input_contents",
    ),
    "ModelInferResponse": (
        *("string model_name", "string model_version", "string id", PARAMETERS),
        *("repeated Tensor outputs", "repeated bytes raw_output_contents"),
    ),
}

DATA_TYPES = {"TYPE_FP32": 11, "TYPE_FP64": 12, "TYPE_STRING": 13}  # of Triton's DataType

FieldProto = descriptor_pb2.FieldDescriptorProto


def declare_fields(message: Any, fields: tuple[str | None, ...]) -> None:
    for number, declaration in enumerate(fields, 1):
        if declaration is None:
            continue
        *marks, kind, name = declaration.split()
        field = message.field.add(name=name, number=number, label=FieldProto.LABEL_OPTIONAL)
        if marks == ["map"]:  # a repeated pair of a string and this kind
            entry = message.nested_type.add(name=f"{name.title()}Entry")
            entry.options.map_entry = True
            declare_fields(entry, ("string key", f"{kind} value"))
            marks, kind = ["repeated"], f"{message.name}.{entry.name}"
        if marks == ["repeated"]:
            field.label = FieldProto.LABEL_REPEATED
        if marks == ["oneof"]:
            field.oneof_index = 0
            if not message.oneof_decl:
                message.oneof_decl.add(name="choice")
        if kind.islower():
            field.type = getattr(FieldProto, f"TYPE_{kind.upper()}")
        else:
            field.type, field.type_name = FieldProto.TYPE_MESSAGE, f".{PACKAGE}.{kind}"


def build_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="oip.proto", package=PACKAGE, syntax="proto3")
    for name, fields in MESSAGES.items():
        declare_fields(file.message_type.add(name=name), fields)
    built = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name.removeprefix(f"{PACKAGE}."): each for name, each in built.items()}


CLASSES = build_classes()


# Tensors


MAX_LISTED = 9  # of any list in a request's description: one more than any schema takes


def read_parameters(message: Any) -> dict[str, Any]:
    chosen = ((name, each, each.WhichOneof("choice")) for name, each in message.parameters.items())
    return {name: getattr(each, kind) for name, each, kind in chosen if kind}


def read_request(message: Any) -> tuple[InferRequest, dict[str, Array]]:
    """Gives the request, and its inputs by name. Their values are raw bytes, or typed lists."""
    described = {
        "id": message.id,
        "parameters": read_parameters(message),
        "inputs": [
            {"name": each.name, "datatype": each.datatype, "shape": each.shape[:MAX_LISTED]}
            | {"parameters": read_parameters(each)}
            for each in message.inputs[:MAX_LISTED]
        ],
        "outputs": [
            {"name": each.name, "parameters": read_parameters(each)}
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
        inputs[tensor.name] = read_tensor(tensor, memoryview(raw[place]) if raw else None)
    return request, inputs


def write_reply(request: InferRequest, head: dict[str, Any], outputs: dict[str, Array]) -> bytes:
    parameters = {name: {"string_param": text} for name, text in head["parameters"].items()}
    reply = CLASSES["ModelInferResponse"](**head | {"parameters": parameters})
    for asked in choose_outputs(request, outputs):
        array = outputs[asked.name]
        reply.outputs.add(name=asked.name, datatype=NAMES[array.dtype], shape=array.shape)
        reply.raw_output_contents.append(to_binary(array))
    return bytes(reply.SerializeToString())


# The server


IDLE_SECONDS = 75
MAX_DETAIL = 1000  # characters; a client refuses trailers of over 8 KiB
CODES = {  # by the status that HTTP would give, which the metrics and the log keep
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}

Method = Callable[[Call], Awaitable[bytes]]


def decode(name: str, data: bytes) -> Any:
    try:
        return CLASSES[name].FromString(data)
    except DecodeError:
        raise MalformedError(f"The message is not a valid {name}.") from None


def encode(message: str, /, **fields: Any) -> bytes:
    return bytes(CLASSES[message](**fields).SerializeToString())


async def load_model(call: Call) -> LoadedModel:
    request, registry = decode("ModelRequest", call.body), call.registry
    return await registry.load(registry.find_named(request.name), request.version or None)


async def check_live(call: Call) -> bytes:
    return encode("ServerLiveResponse", live=True)


async def check_ready(call: Call) -> bytes:
    with suppress(NotReadyError):
        call.registry.check_ready()
        return encode("ReadyResponse", ready=True)
    return encode("ReadyResponse", ready=False)


async def check_model(call: Call) -> bytes:
    with suppress(NotReadyError, UnknownModelError):
        await load_model(call)
        return encode("ReadyResponse", ready=True)
    return encode("ReadyResponse", ready=False)


async def describe_server(call: Call) -> bytes:
    return encode("ServerMetadataResponse", **await oip.describe_server(call.registry))


async def describe_model(call: Call) -> bytes:
    metadata = await oip.describe_model(await load_model(call), call.registry)
    return encode("ModelMetadataResponse", **metadata)


async def describe_config(call: Call) -> bytes:
    config = await oip.describe_config(await load_model(call))
    for tensor in (*config["input"], *config["output"]):
        tensor["data_type"] = DATA_TYPES[tensor["data_type"]]
    return encode("ModelConfigResponse", config=config)


async def infer(call: Call) -> bytes:
    request = decode("ModelInferRequest", call.body)
    name, version = request.model_name, request.model_version or None
    return await oip.infer(call, name, version, partial(read_request, request), write_reply)


METHODS: dict[str, Method] = {
    "ServerLive": check_live,
    "ServerReady": check_ready,
    "ServerMetadata": describe_server,
    "ModelReady": check_model,
    "ModelMetadata": describe_model,
    "ModelConfig": describe_config,
    "ModelInfer": infer,
}


async def serve(gateway: Gateway, method: Method, data: bytes, context: Any) -> bytes:
    given, timeout = context.invocation_metadata(), gateway.settings.timeout
    headers = {key.encode(): text.encode() for key, text in given if isinstance(text, str)}
    call = gateway.begin_call("grpc", "POST", headers)
    call.body, call.size = data, len(data)
    context.set_trailing_metadata((("x-request-id", call.id.decode()),))
    try:
        if method not in (check_live, check_ready):
            gateway.keys.check(headers)
        async with asyncio.timeout(timeout):
            return await method(call)
    except asyncio.CancelledError:  # its client left, or its client's deadline passed
        call.status = CLIENT_LEFT
        raise
    except Exception as error:
        if isinstance(error, TimeoutError):
            error = HttpError(504, f"No answer within the deadline of {timeout:g} s.")
        refusal = to_http_error(error, call.id.decode())
        call.status, call.outcome = refusal.status, None
        context.set_code(CODES.get(refusal.status, grpc.StatusCode.INVALID_ARGUMENT))
        context.set_details(refusal.detail[:MAX_DETAIL])
        return b""
    finally:
        if method is infer:
            gateway.end_call(call, gateway.count_call(call))


async def start_server(gateway: Gateway, address: str, connections: int, patience: float) -> Any:
    """Listens on `HOST:PORT`, which the workers share. The server's `stop` drains it."""
    settings = gateway.settings
    options = {
        "grpc.max_receive_message_length": settings.body_limit(table=False),
        "grpc.max_allowed_incoming_connections": connections,
        "grpc.server_handshake_timeout_ms": int(patience * 1000),
        "grpc.max_connection_idle_ms": IDLE_SECONDS * 1000,
        "grpc.keepalive_time_ms": IDLE_SECONDS * 1000,
        "grpc.keepalive_timeout_ms": int(patience * 1000),
    }
    server = grpc.aio.server(options=options.items(), maximum_concurrent_rpcs=settings.max_queue)
    wrap = grpc.unary_unary_rpc_method_handler
    methods = {name: wrap(partial(serve, gateway, each)) for name, each in METHODS.items()}
    name = f"{PACKAGE}.GRPCInferenceService"
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise InputError(f"Cannot listen on {address}. Choose another --grpc-port.") from None
    await server.start()
    return server
