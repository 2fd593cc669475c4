"""The log on standard error: JSON lines, or plain ones at a terminal.

A thread writes them, so that a blocked reader stalls no request.
"""

import logging
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from typing import Any

import msgspec

FLUSH_SECONDS = 0.1

_lines: deque[bytes] = deque(maxlen=20_000)  # the oldest go when nobody reads
_encode = msgspec.json.Encoder(enc_hook=str).encode


@cache
def at_terminal() -> bool:
    return sys.stderr.isatty()


def format_line(level: str, message: str, fields: dict[str, Any]) -> str:
    if "status" in fields:  # a request's line
        model = f" {fields['model']}, {fields['items']:,} item(s)," if fields["model"] else ""
        return f"{fields['status']} /{fields['route']}{model} {fields['ms']:,.1f} ms"
    line = message if level == "info" else f"{level}: {message}"
    return f"{line}\n{fields['traceback']}" if "traceback" in fields else line


def emit(level: str, message: str, fields: dict[str, Any]) -> None:
    """Queues a line, at a tenth of the cost of `logging`, which matters for one a request."""
    if at_terminal():
        _lines.append(format_line(level, message, fields).encode(errors="replace"))
    else:
        entry = {"time": datetime.now(UTC), "level": level, "message": message, **fields}
        _lines.append(_encode(entry))


class Handler(logging.Handler):
    """Takes further keys from `extra={"fields": ...}`."""

    def emit(self, record: logging.LogRecord) -> None:
        fields = {"pid": record.process, **getattr(record, "fields", {})}
        if record.exc_info:
            fields["traceback"] = logging.Formatter().formatException(record.exc_info)
        emit(record.levelname.lower(), record.getMessage(), fields)


def configure(*, repeats: bool = False) -> None:
    """Sends `logging` here. With `repeats`, a terminal skips what another worker also says."""

    def is_news(record: logging.LogRecord) -> bool:
        if getattr(record, "in_banner", False):
            return False
        return not repeats or "request_id" in getattr(record, "fields", {})

    handler = Handler()
    if at_terminal():
        handler.addFilter(is_news)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("seqserve").setLevel(logging.INFO)
    logging.captureWarnings(True)


def flush() -> None:
    """Writes the queued lines, at most PIPE_BUF at once, so that workers' never interleave."""
    while _lines:
        chunk = _lines.popleft() + b"\n"
        while _lines and len(chunk) + len(_lines[0]) < select.PIPE_BUF:
            chunk += _lines.popleft() + b"\n"
        with suppress(OSError):
            os.write(sys.stderr.fileno(), chunk)


@contextmanager
def flush_periodically() -> Iterator[None]:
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
