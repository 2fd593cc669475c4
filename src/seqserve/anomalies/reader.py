"""Reads whole histories, where a forecast needs only their newest steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.items import Inputs
from ..core.panel import Panel
from ..forecaster.inputs import parse_histories
from ..forecaster.task import ForecastTask
from ..io.options import Reading, Source
from ..task import Reader


@dataclass(frozen=True)
class WindowTest:
    """Series, and the windows in which they misbehave. Files are read as they are scored."""

    reader: Reader
    source: Source  # a table, or a folder of the files that the labels name
    reading: Reading
    windows: Path
    level: float


class HistoryReader(Reader):
    def __init__(self, task: ForecastTask) -> None:
        self.spec = task.spec

    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Panel]:
        return parse_histories(items, self.spec, first, self.stepping, whole=True)

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Panel]]:
        # Arrow loads only when a table is read.
        from ..io.formats.json import request_items
        from ..io.series import read_series

        if items := request_items(source, reading.encoding):
            return self.parse_in_pieces(items)
        return read_series(source, reading, self.spec.columns, self.spec.frequency, repeats=True)
