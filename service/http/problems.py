"""Refusals, as RFC 9457 problem documents."""

import logging
from http import HTTPStatus

import msgspec

from seqserve.core.errors import InputError, TooLargeError

from ..engine.errors import NotReadyError, OverloadedError, UnknownModelError
from ..protocols.decoding import MalformedError

MEDIA_TYPE = "application/problem+json"
CLIENT_LEFT = 499  # as in nginx: counted and logged, never sent

STATUSES: dict[type[Exception], int] = {  # the first that fits
    MalformedError: 400,
    UnknownModelError: 404,
    TooLargeError: 413,
    InputError: 422,
    OverloadedError: 429,
    NotReadyError: 503,
}
# Where each protocol's clients look for the cause, by the start of its paths.
CAUSES = {"/v2": "error", "/v1/": "message"}
EXTRA_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}

log = logging.getLogger(__name__)


class HttpError(Exception):
    def __init__(self, status: int, detail: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.headers = {"content-type": MEDIA_TYPE, **(headers or EXTRA_HEADERS.get(status, {}))}

    def document(self, path: str) -> bytes:
        title = HTTPStatus(self.status).phrase
        fields = {"type": "about:blank", "title": title, "status": self.status}
        causes = ["detail", *(name for start, name in CAUSES.items() if path.startswith(start))]
        return msgspec.json.encode(fields | dict.fromkeys(causes, self.detail))


def as_http_error(error: Exception, request_id: str) -> HttpError:
    """The refusal for any error. One that no input explains is logged, and is a 500."""
    status = next((code for kind, code in STATUSES.items() if isinstance(error, kind)), None)
    if status is None and not isinstance(error, HttpError):
        log.error("A request failed.", exc_info=error, extra={"fields": {"request_id": request_id}})
        return HttpError(500, f"A fault in the service. The log has it as {request_id}.")
    error.__traceback__ = error.__context__ = None  # their frames hold the parsed body
    return error if isinstance(error, HttpError) else HttpError(status or 500, str(error))
