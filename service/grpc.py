"""The Open Inference Protocol over gRPC: its messages, their tensors, and the server.

The server runs on the worker's event loop, so its requests join the same queues as HTTP's. The
messages are built from a table. Generated code would tie the service to one release of protobuf,
and would clash with a client's copy of the same messages in one process.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from seqserve.core.arrays import Array
from seqserve.core.errors import InputError

from .engine.limits import NotReadyError, UnknownModelError
from .engine.loaded import LoadedModel
from .http.app import Service
from .http.gateway import CLIENT_LEFT, HttpError, as_http_error
from .protocols import oip
from .protocols.decoding import MalformedError, validate
from .protocols.oip import NAMES, InferRequest, choose_outputs, to_array, to_binary
from .settings import HttpSettings
from .telemetry.calls import Call

PACKAGE = "inference"
MODEL = ("string name", "string version")
PARAMETERS = "map Parameter parameters"

# Each message's fields, numbered from 1 in this order; None stands for one that is left out.
# Only the numbers and types are on the wire.
MESSAGES: dict[str, tuple[str | None, ...]] = {
    "Empty": (),
    "ServerLiveResponse": ("bool live",),
    "ReadyResponse": ("bool ready",),
    "ServerMetadataResponse": ("string name", "string version", "repeated string extensions"),
    "ModelRequest": MODEL,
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


def describe(message: Any, fields: tuple[str | None, ...]) -> None:
    for number, declaration in enumerate(fields, 1):
        if declaration is None:
            continue
        *marks, kind, name = declaration.split()
        field = message.field.add(name=name, number=number, label=FieldProto.LABEL_OPTIONAL)
        if marks == ["map"]:  # a repeated pair of a string and this kind
            entry = message.nested_type.add(name=f"{name.title()}Entry")
            entry.options.map_entry = True
            describe(entry, ("string key", f"{kind} value"))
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


def build() -> dict[str, Any]:
    """Each message's class, by name."""
    file = descriptor_pb2.FileDescriptorProto(name="oip.proto", package=PACKAGE, syntax="proto3")
    for name, fields in MESSAGES.items():
        describe(file.message_type.add(name=name), fields)
    return dict(message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))


CLASSES = {name.removeprefix(f"{PACKAGE}."): each for name, each in build().items()}


# Tensors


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
            | {"parameters": parameters_of(each)}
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

Method = Callable[[Call, bytes], Awaitable[bytes]]


def decode(name: str, data: bytes) -> Any:
    try:
        return CLASSES[name].FromString(data)
    except DecodeError:
        raise MalformedError(f"The message is not a valid {name}.") from None


def encode(message: str, /, **fields: Any) -> bytes:
    return bytes(CLASSES[message](**fields).SerializeToString())


class Methods:
    """Each takes a request's bytes, and gives those of its reply."""

    def __init__(self, service: Service, settings: HttpSettings) -> None:
        self._service = service
        self._registry = service.registry
        self._timeout = settings.timeout

    def handlers(self) -> dict[str, Any]:
        methods: dict[str, Method] = {
            "ServerLive": self._live,
            "ServerReady": self._ready,
            "ServerMetadata": self._server_metadata,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
            "ModelInfer": self._infer,
        }
        handler = grpc.unary_unary_rpc_method_handler
        return {name: handler(partial(self._serve, each)) for name, each in methods.items()}

    async def _serve(self, method: Method, data: bytes, context: Any) -> bytes:
        given = context.invocation_metadata()
        headers = {key.encode(): text.encode() for key, text in given if isinstance(text, str)}
        recorder, call = self._service.recorder, Call("grpc", "POST", headers)
        recorder.begin(call)
        context.set_trailing_metadata((("x-request-id", call.id.decode()),))
        try:
            if method not in (self._live, self._ready):
                self._service.keys.check(headers)
            async with asyncio.timeout(self._timeout):
                return await method(call, data)
        except asyncio.CancelledError:  # its client left, or its client's deadline passed
            call.status = CLIENT_LEFT
            raise
        except Exception as error:
            if isinstance(error, TimeoutError):
                error = HttpError(504, f"No answer within the deadline of {self._timeout:g} s.")
            refusal = as_http_error(error, call.id.decode())
            call.status, call.timing = refusal.status, None
            context.set_code(CODES.get(refusal.status, grpc.StatusCode.INVALID_ARGUMENT))
            context.set_details(refusal.detail[:MAX_DETAIL])
            return b""
        finally:
            if method == self._infer:
                recorder.end(call, recorder.count(call))

    async def _load(self, name: str, version: str, key: bytes | None = None) -> LoadedModel:
        return await self._registry.load(self._registry.find_named(name), version or None, key)

    async def _live(self, call: Call, data: bytes) -> bytes:
        return encode("ServerLiveResponse", live=True)

    async def _ready(self, call: Call, data: bytes) -> bytes:
        try:
            self._registry.check_ready()
        except NotReadyError:
            return encode("ReadyResponse", ready=False)
        return encode("ReadyResponse", ready=True)

    async def _server_metadata(self, call: Call, data: bytes) -> bytes:
        return encode("ServerMetadataResponse", **oip.server_metadata())

    async def _model_ready(self, call: Call, data: bytes) -> bytes:
        request = decode("ModelRequest", data)
        try:
            await self._load(request.name, request.version)
        except (NotReadyError, UnknownModelError):
            return encode("ReadyResponse", ready=False)
        return encode("ReadyResponse", ready=True)

    async def _model_metadata(self, call: Call, data: bytes) -> bytes:
        request = decode("ModelRequest", data)
        loaded = await self._load(request.name, request.version)
        metadata = oip.model_metadata(loaded, self._registry.versions(loaded.name))
        return encode("ModelMetadataResponse", **metadata)

    async def _model_config(self, call: Call, data: bytes) -> bytes:
        request = decode("ModelRequest", data)
        config = oip.model_config(await self._load(request.name, request.version))
        for tensor in (*config["input"], *config["output"]):
            tensor["data_type"] = DATA_TYPES[tensor["data_type"]]
        return encode("ModelConfigResponse", config=config)

    async def _infer(self, call: Call, data: bytes) -> bytes:
        request = decode("ModelInferRequest", data)
        loaded = await self._load(request.model_name, request.model_version, call.routing_key())
        return await oip.infer(loaded, call, len(data), partial(read_request, request), write_reply)


async def start(
    service: Service, settings: HttpSettings, address: str, connections: int, patience: float
) -> Any:
    """Listens on `HOST:PORT`, which the workers share. The server's `stop` drains it."""
    options = {
        "grpc.max_receive_message_length": settings.body_limit(table=False),
        "grpc.max_allowed_incoming_connections": connections,
        "grpc.server_handshake_timeout_ms": int(patience * 1000),
        "grpc.max_connection_idle_ms": IDLE_SECONDS * 1000,
        "grpc.keepalive_time_ms": IDLE_SECONDS * 1000,
        "grpc.keepalive_timeout_ms": int(patience * 1000),
    }
    server = grpc.aio.server(options=options.items(), maximum_concurrent_rpcs=settings.max_queue)
    methods = Methods(service, settings).handlers()
    name = f"{PACKAGE}.GRPCInferenceService"
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise InputError(f"Cannot listen on {address}. Choose another --grpc-port.") from None
    await server.start()
    return server
