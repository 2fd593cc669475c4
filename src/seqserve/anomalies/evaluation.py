"""`evaluate --windows`: anomaly scores against labelled windows, beside baselines."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import NormalDist
from typing import cast

import numpy as np
import pyarrow as pa

from ..core.arrays import Floats
from ..core.errors import InputError, quote_value
from ..core.times import Times
from ..forecaster.seasons import calendar_season
from ..forecaster.task import ForecastTask
from ..io.answers import Answers
from ..io.cells import strings
from ..io.formats.reading import TABLE_SUFFIXES, read_table
from ..io.formats.streams import format_suffix, list_files, open_text
from ..io.options import Reading, Source
from ..io.table import as_arrow, quote_names, text_array, texts_at
from ..io.times.columns import table_times
from ..task import Runner, Scores
from .answers import Findings
from .metrics import Labelled, best_threshold, rolling_z, score_alarms, seasonal_naive
from .options import AnomalyOptions, Labelling
from .route import HistoryReader, plan

EVERY_SERIES = ""

Labels = dict[str, list[tuple[str, str]]]  # by series or file: each window's first and last time
Alarms = dict[str, Labelled]  # of one series: the model's, then each baseline's


@dataclass
class WindowResults:
    level: float
    series: list[Alarms] = field(default_factory=list)
    found: list[tuple[Path, Findings]] = field(default_factory=list)  # of those series, in order

    @cached_property
    def scores(self) -> Scores:
        own = [each["model"] for each in self.series]
        edge = -NormalDist().inv_cdf((1 - self.level) / 2)
        baselines = {
            name: score_alarms([each[name] for each in self.series], edge)
            for name in list(self.series[0])[1:]
        }
        return {
            **score_alarms(own, self.level),
            "baselines": baselines,
            "best_level": max(best_threshold(own), 0.0),
            "level": self.level,
            "series": len(own),
            "steps": sum(len(each.scores) for each in own),
            "windows": sum(len(each.windows) for each in own),
        }

    def rows(self, *, spelled: bool) -> Iterator[pa.Table]:
        """Gives the rows of `seqserve anomalies`, with their file and if a window holds them."""
        series = iter(self.series)
        for file, found in self.found:
            table = Answers(found.panel.roster, [found]).table(spelled=spelled)
            inside = np.concatenate(
                [each["model"].inside for each in islice(series, len(found.panel))]
            )
            labelled = inside.repeat(found.panel.values.shape[1])
            table = table.add_column(0, "file", texts_at([file.name], np.zeros(len(table), int)))
            yield table.append_column("labelled", as_arrow(labelled))


def score_windows(model: Runner, data: Source, reading: Reading, asked: Labelling) -> WindowResults:
    """Scores the alarms against labelled windows, in a table or in the files that they name."""
    if asked.windows is None:
        raise InputError("Name the labelled anomalies with --windows FILE.")
    labels, results, matched = read_labels(asked.windows), WindowResults(asked.level), False
    for source in list_sources(data, labels):
        file = source.absolute() if isinstance(source, Path) else Path("table")
        of_file = [name for name in labels if name == EVERY_SERIES or names_file(name, file)]
        for found in find_in_file(model, source, reading, asked.level):
            results.found.append((file, found))
            for index in range(len(found.panel)):
                names = {*of_file, *(labels.keys() & {str(found.panel.id(index))})}
                matched |= bool(names)
                windows = [window for name in names for window in labels[name]]
                results.series.append(label_series(found, index, windows, reading))
    if not matched:
        named = quote_names(labels) or "nothing"
        raise InputError(f"The windows are for {named}, and no series or file has such a name.")
    return results


def list_sources(given: Source, labels: Labels) -> Sequence[Source]:
    if not (isinstance(given, Path) and given.is_dir()):
        return [given]
    files = (given.absolute() / each for each in list_files(given, {*TABLE_SUFFIXES, ".gz"}))
    return [file for file in files if any(names_file(name, file) for name in labels)]


def find_in_file(model: Runner, file: Source, reading: Reading, level: float) -> Iterator[Findings]:
    task = cast(ForecastTask, model.task)
    for inputs in HistoryReader(task).read(file, reading):
        planned = plan(task, inputs, AnomalyOptions(level=level))
        inputs.roster.raise_first()
        yield from cast(list[Findings], model.run(planned).groups)


def label_series(
    found: Findings, index: int, windows: list[tuple[str, str]], reading: Reading
) -> Alarms:
    panel, steps = found.panel, slice(*found.offsets[index : index + 2])
    rows, start = found.rows[steps], panel.starts[index]
    numbered = Times.from_naive(np.arange(1.0, len(rows) + 1))
    covered = covered_steps(
        windows, numbered if panel.times is None else panel.times[rows], reading
    )
    values = panel.values[start : panel.stops[index]]
    scores: dict[str, Floats] = {
        "model": found.scores[steps],
        "rolling_z": rolling_z(values)[rows - start],
        "seasonal_naive": seasonal_naive(values, calendar_season(panel))[rows - start],
    }
    return {name: Labelled(each, covered) for name, each in scores.items()}


def read_labels(path: Path) -> Labels:
    """A table with `start`, `end` and perhaps `id`; or JSON with [start, end] pairs by name."""
    if format_suffix(path) == ".json":
        return json_labels(path)
    table, labels = read_table(path, Reading()), Labels()
    starts, ends = (
        strings(table[table.match(f"{name}_time") or table.find(name)]) for name in ("start", "end")
    )
    named = table.match("id", "unique_id", "series", "file")
    names = strings(table[named]) if named else [EVERY_SERIES] * len(table)
    for name, start, end in zip(names, starts, ends, strict=True):
        labels.setdefault(name, []).append((start, end))
    return labels


def json_labels(path: Path) -> Labels:
    with open_text(path) as text:
        try:
            given = json.load(text)
            named = given if isinstance(given, dict) else {EVERY_SERIES: given}
            return {
                name: [(str(start), str(end)) for start, end in map(list.copy, pairs)]
                for name, pairs in named.items()
            }
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(
                f"{path} must hold a list of [start, end] pairs, or such a list for each series or "
                f"file by name ({error})."
            ) from None


def names_file(name: str, file: Path) -> bool:
    """Whether `name` is the end of the file's path, with or without a suffix such as `.gz`."""
    return any(each.as_posix().endswith(f"/{name}") for each in (file, file.with_suffix("")))


def covered_steps(
    windows: list[tuple[str, str]], times: Times, reading: Reading
) -> list[tuple[int, int]]:
    """The steps [start, stop) of each window, in order. Those that overlap become one."""
    if not windows:
        return []
    cells = text_array([each for window in windows for each in window])
    ends = table_times({"--windows": cells}, reading, lambda cell: cell // 2 + 1)
    if ends.dated != times.dated:
        ends, times = ends.as_given(), times.as_given()
    if ends.dated != times.dated:
        kind = "dates" if times.dated else "numbers"
        raise InputError(
            f"The series' times are {kind}, and a window is {quote_value(windows[0])}."
        )
    # A time with no zone is read on the series' own clock.
    own = np.maximum.accumulate(times.wall if ends.zone is None else times.instants)
    starts, stops = (
        own.searchsorted(ends.instants[::2]),
        own.searchsorted(ends.instants[1::2], "right"),
    )
    if (empty := stops <= starts).any():
        raise InputError(
            f"The window {quote_value(windows[empty.argmax()])} holds no step of its series, which "
            f"runs from {times.label(0)} to {times.label(-1)}."
        )
    found: list[tuple[int, int]] = []
    for start, stop in sorted(zip(starts.tolist(), stops.tolist(), strict=True)):
        if found and start < found[-1][1]:
            start, earlier_stop = found.pop()
            stop = max(stop, earlier_stop)
        found.append((start, stop))
    return found
