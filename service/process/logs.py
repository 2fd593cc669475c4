"""JSON lines on standard error, written by a thread so that a blocked reader stalls no request."""

import logging
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

FLUSH_SECONDS = 0.1

_lines: deque[bytes] = deque(maxlen=20_000)  # the oldest go when nobody reads
_encode = msgspec.json.Encoder(enc_hook=str).encode


def emit(level: str, message: str, fields: dict[str, Any]) -> None:
    """Costs a tenth of a call to `logging`, which matters for one line a request."""
    entry = {"time": datetime.now(UTC), "level": level, "message": message, **fields}
    _lines.append(_encode(entry))


class JsonHandler(logging.Handler):
    """Takes further keys from `extra={"fields": ...}`."""

    def emit(self, record: logging.LogRecord) -> None:
        fields = {"pid": record.process, **getattr(record, "fields", {})}
        if record.exc_info:
            fields["traceback"] = logging.Formatter().formatException(record.exc_info)
        emit(record.levelname.lower(), record.getMessage(), fields)


def configure() -> None:
    logging.basicConfig(handlers=[JsonHandler()], level=logging.WARNING, force=True)
    logging.getLogger("seqserve").setLevel(logging.INFO)
    logging.captureWarnings(True)


def flush() -> None:
    """Workers share one pipe, and only writes up to PIPE_BUF never interleave."""
    while _lines:
        chunk = _lines.popleft() + b"\n"
        while _lines and len(chunk) + len(_lines[0]) < select.PIPE_BUF:
            chunk += _lines.popleft() + b"\n"
        with suppress(OSError):
            os.write(sys.stderr.fileno(), chunk)


@contextmanager
def flushing() -> Iterator[None]:
    done = threading.Event()

    def keep_flushing() -> None:
        while not done.wait(FLUSH_SECONDS):
            flush()
        flush()

    writer = threading.Thread(target=keep_flushing, name="logs", daemon=True)
    writer.start()
    try:
        yield
    finally:
        done.set()
        writer.join(timeout=1)
