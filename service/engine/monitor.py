"""What the engine reports about each model. The metrics implement it."""

from typing import Any, Protocol

from seqserve.routes.answers import Observations


class Monitor(Protocol):
    def count_load(self, *, succeeded: bool) -> None: ...

    def set_serving(self, summary: dict[str, Any] | None) -> None:
        """A listing's summary and release: what now answers requests that name no version."""

    def add_depth(self, change: int) -> None:
        """Requests joined or left the queue."""

    def record_run(self, seconds: float, rows: int) -> None: ...

    def record_answers(self, version: str, seen: Observations) -> None: ...
