"""`evaluate --windows`: scores alarms against labelled windows, beside two simple detectors.

`nab` is the standard profile of the Numenta Anomaly Benchmark (Lavin and Ahmad, 2015).
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import NormalDist
from typing import Any, cast

import numpy as np
import pyarrow as pa

from ..core.arrays import Array, Floats
from ..core.errors import InputError, quote_value
from ..core.times import Times
from ..forecaster.history import find_seasons
from ..forecaster.task import ForecastTask
from ..io.answers import Answers
from ..io.cells import list_strings
from ..io.formats.reading import TABLE_SUFFIXES, read_table
from ..io.formats.streams import format_suffix, list_files, open_text
from ..io.options import Reading, Source
from ..io.table import Table, as_arrow, quote_names, text_array, texts_at
from ..io.time_columns import table_times
from ..task import Runner, Scores
from .answers import Findings
from .route import AnomalyOptions, HistoryReader, Labelling, plan

FALSE_ALARM = 0.11  # its cost, where a window earns from -1 to 1
PROBATION_SHARE, PROBATION_STEPS = 0.15, 750
BRIDGED_STEPS = 5  # unflagged steps in a row that an event may hold
ROLLING_STEPS, LEAST_STEPS = 1000, 10
EVERY_SERIES = ""


def count_probation_steps(steps: int) -> int:
    """Counts the first steps of a series, which are not scored."""
    return min(int(PROBATION_SHARE * steps), PROBATION_STEPS)


def sigmoid(position: Floats) -> Floats:
    return np.where(position > 3, -1, 2 / (1 + np.exp(5 * position.clip(max=3))) - 1)


@dataclass
class Labelled:
    """One series' scores, with NaN for none, and its windows of steps [start, stop), in order."""

    scores: Floats
    windows: list[tuple[int, int]]

    @cached_property
    def counted(self) -> Floats:
        """The scores, with -inf where no alarm can be."""
        scores = np.where(np.isnan(self.scores), -np.inf, self.scores)
        scores[: count_probation_steps(len(scores))] = -np.inf
        return scores

    @cached_property
    def inside(self) -> Array:
        inside = np.zeros(len(self.scores), bool)
        for start, stop in self.windows:
            inside[start:stop] = True
        return inside

    @cached_property
    def gains(self) -> Floats:
        """[steps]: what an alarm adds to those of the steps with higher scores."""
        gains = np.full(len(self.scores), -FALSE_ALARM)
        for start, stop in self.windows:
            width = stop - start
            after = np.arange(1, len(gains) - stop + 1) / max(width - 1, 1)
            gains[stop:] = FALSE_ALARM * sigmoid(after)
            # Only a window's earliest alarm counts. It lifts the window from -1.
            worth = 1 + sigmoid(np.arange(-width, 0) / width) / sigmoid(np.array(-1.0))
            order = np.argsort(-self.counted[start:stop], kind="stable")
            gains[start + order] = np.diff(np.maximum.accumulate(worth[order]), prepend=0)
        return gains


def score_at(series: Sequence[Labelled], threshold: float) -> float | None:
    """Gives NAB's score: 0 with no alarm, and 100 with one at the start of each window."""
    windows = sum(len(each.windows) for each in series)
    gain = sum(float(each.gains[each.counted > threshold].sum()) for each in series)
    return 50 * gain / windows if windows else None


def best_threshold(series: Sequence[Labelled]) -> float:
    """Finds the one threshold for all series that scores best on them."""
    scores = np.concatenate([each.counted for each in series])
    gains = np.concatenate([each.gains for each in series])
    distinct, which = np.unique(scores, return_inverse=True)
    own = np.bincount(which, gains)
    above = own.sum() - own.cumsum()  # the gain of the scores above each
    return float(distinct[len(above) - 1 - above[::-1].argmax()])


def join_flags(flags: Array) -> list[tuple[int, int]]:
    """Finds the steps [start, stop) of each event that these flags make."""
    flagged = np.flatnonzero(flags)
    opens = np.diff(flagged, prepend=-np.inf) > BRIDGED_STEPS + 1
    starts, lasts = flagged[opens], flagged[np.roll(opens, -1)]
    return list(zip(starts.tolist(), (lasts + 1).tolist(), strict=True))


def score_alarms(series: Sequence[Labelled], threshold: float) -> dict[str, Any]:
    """Scores the alarms at this threshold, and as `best_nab` at the best one for these series."""
    caught, real, flags = [], [], []
    for each in series:
        flags.append(flagged := each.counted > threshold)
        caught += [flagged[start:stop].any() for start, stop in each.windows]
        real += [each.inside[start:stop].any() for start, stop in join_flags(flagged)]
    return {
        "best_nab": score_at(series, best_threshold(series)),
        "nab": score_at(series, threshold),
        "window_recall": float(np.mean(caught)) if caught else None,
        "event_precision": float(np.mean(real)) if real else None,
        "flagged_share": float(np.concatenate(flags).mean()),
    }


def score_rolling_z(values: Floats) -> Floats:
    """Scores each step by the furthest channel's distance from the mean of its newest steps."""
    seen = ~np.isnan(values)
    first = values[seen.argmax(0), np.arange(values.shape[1])]
    centred = np.where(seen, values - first, 0)
    totals = np.pad(np.cumsum([seen, centred, centred**2], axis=1), ((0, 0), (1, 0), (0, 0)))
    steps = np.arange(len(values))
    count, total, squares = totals[:, steps] - totals[:, (steps - ROLLING_STEPS).clip(0)]
    mean = total / count.clip(1)
    deviation = np.sqrt((squares / count.clip(1) - mean**2).clip(0))
    distance = np.abs(centred - mean) / np.maximum(deviation, 1e-6 * np.abs(mean) + 1e-100)
    return np.asarray(np.fmax.reduce(np.where(seen & (count >= LEAST_STEPS), distance, np.nan), 1))


def score_seasonal_naive(values: Floats, calendar: int) -> Floats:
    """Scores the change over one season, the calendar's or the first steps', as a rolling z."""
    season = calendar or find_seasons(values, np.array([0, count_probation_steps(len(values))]))[0]
    changes = np.full(values.shape, np.nan)
    changes[season:] = values[season:] - values[:-season]
    return score_rolling_z(changes)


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
    covered = find_covered_steps(
        windows, numbered if panel.times is None else panel.times[rows], reading
    )
    values = panel.values[start : panel.stops[index]]
    scores: dict[str, Floats] = {
        "model": found.scores[steps],
        "rolling_z": score_rolling_z(values)[rows - start],
        "seasonal_naive": score_seasonal_naive(values, panel.season)[rows - start],
    }
    return {name: Labelled(each, covered) for name, each in scores.items()}


def read_labels(path: Path) -> Labels:
    """Reads a table of `start`, `end` and perhaps `id`, or JSON with such pairs by name."""
    if format_suffix(path) == ".json":
        return read_json_labels(path)
    table, labels = read_table(path, Reading()), Labels()
    starts, ends = (
        list_strings(table[table.match(f"{name}_time") or table.find(name)])
        for name in ("start", "end")
    )
    named = table.match("id", "unique_id", "series", "file")
    names = list_strings(table[named]) if named else [EVERY_SERIES] * len(table)
    for name, start, end in zip(names, starts, ends, strict=True):
        labels.setdefault(name, []).append((start, end))
    return labels


def read_json_labels(path: Path) -> Labels:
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


def find_covered_steps(
    windows: list[tuple[str, str]], times: Times, reading: Reading
) -> list[tuple[int, int]]:
    """Finds the steps [start, stop) of each window, in order. Those that overlap become one."""
    if not windows:
        return []
    cells = text_array([each for window in windows for each in window])
    ends = table_times(Table({"--windows": cells}, np.arange(len(cells)) // 2 + 1), reading)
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
