"""One request to a model, as the metrics, the access log and the traces record it."""

import itertools
import re
import secrets
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ..engine.limits import Outcome, Timing
from ..engine.loaded import LoadedModel
from . import metrics

if TYPE_CHECKING:
    from .record import RecordWriter

REQUEST_ID = re.compile(rb"[\w.:=+/-]{1,128}")

Log = Callable[[str, str, dict[str, Any]], None]  # takes a level, a message and further fields


class Call:
    __slots__ = (
        *("headers", "id", "items", "method", "model", "route", "started", "status", "timing"),
        *("loaded", "outcome", "version"),
    )

    def __init__(self, route: str, method: str, headers: dict[bytes, bytes]) -> None:
        self.started = perf_counter()
        self.route = route
        self.method = method
        self.headers = headers
        self.id = b""
        self.model: str | None = None
        self.version: str | None = None
        self.items = 0
        self.timing: Timing | None = None  # of an answered request
        self.loaded: LoadedModel | None = None
        self.outcome: Outcome | None = None  # for the record; a protocol may take it back
        self.status = 200

    def routing_key(self, first_item: object = None) -> bytes:
        """Requests with the same key are on the same side of a canary."""
        if key := self.headers.get(b"x-request-key"):
            return key
        item_id = first_item.get("id") if isinstance(first_item, dict) else None
        return str(item_id).encode() if isinstance(item_id, str | int) else self.id

    def goes_to(self, loaded: LoadedModel) -> None:
        self.model, self.version = loaded.name, loaded.version
        self.loaded = loaded

    def record_outcome(self, outcome: Outcome) -> None:
        self.items, self.timing, self.outcome = outcome.items, outcome.timing, outcome


class Recorder:
    def __init__(
        self,
        access_log: Log | None,
        trace: Callable[[Call], None] | None,
        record: "RecordWriter | None" = None,
    ) -> None:
        self._record = record
        self._access_log = access_log
        self._trace = trace
        self._id_prefix = secrets.token_hex(6).encode()
        self._id_numbers = itertools.count()

    def begin(self, call: Call) -> None:
        given = call.headers.get(b"x-request-id")
        if given and REQUEST_ID.fullmatch(given):
            call.id = given
        else:
            call.id = b"%s-%x" % (self._id_prefix, next(self._id_numbers))

    def count(self, call: Call) -> float:
        """Counts a request before its reply leaves, and gives its seconds."""
        metrics.requests(call.route, call.model or "", call.version or "", call.status)[0] += 1
        return perf_counter() - call.started

    def end(self, call: Call, seconds: float) -> None:
        """The rest of the record, which can be made while the client reads."""
        if call.timing:
            metrics.of_version(call.model, call.version).total.observe(seconds)
            metrics.of_model(call.model).queue.observe(call.timing.waiting)
            is_wanted = call.status == 200 and call.headers.get(b"seqserve-record") != b"no"
            if self._record and call.loaded and call.outcome and is_wanted:
                self._record.add(call.loaded, call.outcome, call.id.decode())
        call.loaded = call.outcome = None
        if self._access_log:
            fields = {
                "request_id": call.id.decode(),
                "route": call.route,
                "status": call.status,
                "model": call.model,
                "version": call.version,
                "items": call.items,
                "ms": round(seconds * 1000, 3),
            }
            self._access_log("info", "request", fields)
        if self._trace:
            self._trace(call)
