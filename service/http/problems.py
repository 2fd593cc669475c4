"""Refusals, as RFC 9457 problem documents."""

from http import HTTPStatus

import msgspec

MEDIA_TYPE = "application/problem+json"
CLIENT_LEFT = 499  # as in nginx: counted and logged, never sent

EXTRA_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class HttpError(Exception):
    def __init__(self, status: int, detail: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.headers = {"content-type": MEDIA_TYPE, **(headers or EXTRA_HEADERS.get(status, {}))}

    def document(self, path: str) -> bytes:
        title = HTTPStatus(self.status).phrase
        fields = {"type": "about:blank", "title": title, "status": self.status}
        # The Open Inference Protocol's clients read `error`.
        causes = ("detail", "error") if path.startswith("/v2") else ("detail",)
        return msgspec.json.encode(fields | dict.fromkeys(causes, self.detail))
