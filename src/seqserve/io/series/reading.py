"""A forecasting table as panels on their grids of time."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...core.arrays import Array
from ...core.console import progress
from ...core.frequency import Frequency
from ...core.grid import SHARED_FREQUENCY
from ...core.items import Inputs
from ...core.panel import Columns, Panel
from ..options import Reading, Source
from .continuing import continued, find_later_rows, future_names, read_future
from .layout import Layout
from .panels import PanelReader, on_grids, on_one_grid


@dataclass(frozen=True)
class Dataset:
    """A whole table, for training or scoring."""

    panel: Panel
    layout: Layout
    test_starts: Array | None = None  # [series]: the panel's first row from the test file

    @property
    def columns(self) -> Columns:
        """By the model's names, where a model was given."""
        return self.layout.columns

    @property
    def ignored(self) -> tuple[str, ...]:
        return self.layout.ignored

    def describe(self) -> str:
        lengths = self.panel.lengths
        steps = " to ".join(f"{length:,}" for length in sorted({lengths.min(), lengths.max()}))
        doubts, roster = list(self.layout.remarks.warnings.values()), self.panel.roster
        for notice in (each for each in roster.notices if each.kind == SHARED_FREQUENCY):
            others = f", as are {len(notice.places) - 1:,} more" if len(notice.places) > 1 else ""
            series = roster.name(int(notice.places[0]), Panel.noun)
            doubts.append(f"{series} {notice.texts[0]}{others}. State --frequency to choose.")
        read = f"Read {len(self.panel):,} series of {steps} steps."
        return " ".join([read, self.layout.describe(self.panel.frequency), *doubts])


def read_series(
    source: Source,
    reading: Reading,
    columns: Columns | None = None,
    frequency: Frequency | None = None,
    keep: int | None = None,
    repeats: bool = False,
) -> Iterator[Inputs[Panel]]:
    """Yields the series in pieces of bounded size, each with at least its newest `keep` steps.

    `columns` and `frequency` are those that a trained model had. `repeats` is `arrange`'s.
    """
    future = reading.future_file
    if future and not columns and not reading.future:
        reading = reading.model_copy(update={"future": future_names(future, reading)})
    reader = PanelReader(source, reading, columns)
    later = future and read_future(future, reading, reader.layout.columns)
    untold = isinstance(source, Path)
    for panel in reader.panels(keep):
        if future and later and len(panel):
            panel = continued(panel, later, future)
        groups = on_grids(panel, reading, frequency, keep, repeats)
        panel.roster.layout = reader.layout.describe(groups[0].frequency if groups else None)
        if untold and groups:
            progress.print(panel.roster.layout)
            untold = False
        yield Inputs(panel.roster, groups)


def read_dataset(
    source: Source,
    reading: Reading,
    columns: Columns | None = None,
    frequency: Frequency | None = None,
    test: Path | None = None,
    *,
    training: bool = False,
) -> Dataset:
    """Reads every series, followed by its rows in `test`. A bad series is an error."""
    reader = PanelReader(source, reading, columns)
    earlier = panel = reader.whole()
    if test:
        follower = PanelReader(
            test, reading, None if reader.layout.steps else reader.layout.columns
        )
        follower.id_guessed = False
        panel = continued(earlier, follower.whole(), test)
    panel = on_one_grid(panel, reading, frequency, training=training)
    return Dataset(panel, reader.layout, find_later_rows(panel, earlier) if test else None)
