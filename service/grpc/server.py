"""The gRPC server. It runs on the worker's event loop, so its requests join the same queues."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from seqserve.core.errors import InputError

from ..engine.errors import NotReadyError, UnknownModelError
from ..engine.loaded import LoadedModel
from ..http.app import Service
from ..http.problems import CLIENT_LEFT, HttpError, as_http_error
from ..http.settings import HttpSettings
from ..protocols import oip
from ..protocols.decoding import MalformedError
from ..telemetry.calls import Call
from .messages import CLASSES, PACKAGE
from .tensors import read_request, write_reply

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
        return await self._registry.load(self._registry.named(name), version or None, key)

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
        metadata = oip.model_metadata(loaded, self._registry.versions(request.name))
        return encode("ModelMetadataResponse", **metadata)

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
