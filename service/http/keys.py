"""API keys: the one in the settings, and those in a file that may change."""

import logging
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from time import perf_counter

from seqserve.core.errors import InputError

from .problems import HttpError
from .settings import HttpSettings

REREAD_SECONDS = 0.25

log = logging.getLogger(__name__)


def read_keys(file: Path) -> list[str]:
    try:
        lines = [line.strip() for line in file.read_text("utf-8-sig").splitlines()]
    except (OSError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8")
        raise InputError(f"The key file {file} cannot be read: {cause}.") from None
    if keys := [line for line in lines if line and not line.startswith("#")]:
        return keys
    raise InputError(f"The key file {file} holds no key. Put one on each line.")


class Keys:
    """Holds digests, so that the time of a look-up says nothing about a key."""

    def __init__(self, settings: HttpSettings) -> None:
        self._fixed = [settings.api_key.get_secret_value()] if settings.api_key else []
        self._file = settings.api_key_file
        self.required = bool(self._fixed or self._file)
        self._read_at = perf_counter()
        self._listed: list[str] = []
        self._use(read_keys(self._file) if self._file else [])

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        if not self.required:
            return
        if self._file and perf_counter() > self._read_at + REREAD_SECONDS:
            self._reread(self._file)
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        bearer = token.strip() if scheme.lower() == b"bearer" else b""
        if sha256(headers.get(b"x-api-key") or bearer).digest() not in self._digests:
            raise HttpError(
                401, "Send the API key as `Authorization: Bearer KEY` or `X-API-Key: KEY`."
            )

    def _reread(self, file: Path) -> None:
        """A file that is gone or empty revokes its keys. It never opens the service."""
        self._read_at = perf_counter()
        try:
            listed = read_keys(file)
        except InputError as error:
            if self._listed:
                log.error("%s Its keys are refused until then.", error)
                self._use([])
            return
        if listed != self._listed:
            log.info("The key file now holds %d key(s).", len(listed))
            self._use(listed)

    def _use(self, listed: list[str]) -> None:
        self._listed = listed
        self._digests = {sha256(key.encode()).digest() for key in self._fixed + listed}
