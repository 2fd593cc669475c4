"""Series that go on in a second file: the coming covariates, or the test part."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ...core.arrays import Array
from ...core.errors import InputError
from ...core.panel import Columns, Panel, offsets_of, ranges
from ...core.times import Times
from ..formats.reading import read_table
from ..options import Reading
from ..table import listed
from .panels import PanelReader


def future_names(path: Path, reading: Reading) -> tuple[str, ...]:
    columns = PanelReader(
        path, reading.model_copy(update={"target": (), "keep": (), "aggregate": None})
    ).layout.columns
    return (*columns.channels, *columns.categorical)


def read_future(path: Path, reading: Reading, columns: Columns) -> Panel:
    """The covariates in `path`, as rows whose targets are missing."""
    if not columns.future:
        raise InputError(
            f"The model has no covariate that is known in advance, so it cannot use {path}. "
            "Train it with --future COLUMN."
        )
    table = read_table(path, reading)
    unknown = [table.match(name) or name for name in (*columns.targets, *columns.past)]
    table = table.select(name for name in table.names if name not in unknown)
    reading = reading.model_copy(update={"keep": (), "aggregate": None})
    reader = PanelReader(table.select([*table.names, *unknown]), reading, columns)
    reader.id_guessed = False  # one coming row for each series is fine
    return reader.whole()


def series_keys(panel: Panel) -> list[str]:
    """What finds a series in another file: its id as text, or else its number."""
    ids, first = panel.roster.ids, panel.roster.first
    return [
        str(first + place + 1 if ids is None else ids[place]) for place in panel.places.tolist()
    ]


def continued(panel: Panel, later: Panel, path: Path) -> Panel:
    """Each series, followed by its rows in `later`."""
    if len({each.times and each.times.dated for each in (panel, later)}) > 1:
        raise InputError(f"{path} has another kind of time column. Give both files the same.")
    places = {key: place for place, key in enumerate(series_keys(later))}
    found = np.array([places.get(key, -1) for key in series_keys(panel)])
    panel = panel.refuse(found < 0, f"{path} has no such series. It has {listed(places)}.")
    if not len(panel):
        return panel
    later = later.take(found[found >= 0])
    both = replace(
        panel,
        values=np.concatenate([panel.values, later.values]),
        past={name: np.concatenate([own, later.past[name]]) for name, own in panel.past.items()},
        future={
            name: np.concatenate([own, later.future[name]]) for name, own in panel.future.items()
        },
        times=panel.times and later.times and Times.join([panel.times, later.times]),
    )
    starts = np.column_stack([panel.starts, later.starts + len(panel.values)]).ravel()
    stops = np.column_stack([panel.stops, later.stops + len(panel.values)]).ravel()
    both = both.with_rows(ranges(starts, stops), offsets_of(panel.lengths + later.lengths))
    if panel.times is None or later.times is None:
        return both
    ends = np.maximum.reduceat(panel.times.instants, panel.starts)
    early = np.minimum.reduceat(later.times.instants, later.starts) <= ends
    return both.refuse(
        early, f"{path} starts before the history ends. It must hold only later rows."
    )


def find_later_rows(panel: Panel, earlier: Panel) -> Array:
    """[series]: the first row of `panel` that was given after the series' end in `earlier`."""
    if panel.times is None or earlier.times is None:
        return np.asarray(panel.starts + earlier.lengths)
    ends = np.maximum.reduceat(earlier.times.ticks, earlier.starts)
    later = panel.times.ticks > ends.repeat(panel.lengths)
    rows = np.flatnonzero(later if panel.given is None else later & panel.given)
    firsts = np.r_[rows, len(later)][rows.searchsorted(panel.starts)]
    return np.asarray(np.minimum(firsts, panel.stops))
