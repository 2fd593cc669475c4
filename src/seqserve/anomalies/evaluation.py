"""`evaluate --windows`: anomaly scores against labelled windows, beside baselines."""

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
from ..core.errors import InputError
from ..core.times import Times
from ..forecaster.seasons import calendar_season
from ..forecaster.task import ForecastTask
from ..io.answers import Answers
from ..io.formats.reading import TABLE_SUFFIXES
from ..io.formats.streams import list_files
from ..io.options import Reading, Source
from ..io.table import as_arrow, listed, texts_at
from ..task import Runner, Scores
from .answers import Findings
from .baselines import rolling_z, seasonal_naive
from .events import Events
from .labels import EVERY_SERIES, Labels, covered_steps, names_file, read_labels
from .nab import Labelled, best_threshold, score_at
from .options import AnomalyOptions
from .reader import WindowTest
from .route import plan

Detections = dict[str, Labelled]  # of one series: the model's, then each baseline's


@dataclass
class WindowResults:
    level: float
    series: list[Detections] = field(default_factory=list)
    found: list[tuple[Path, Findings]] = field(default_factory=list)  # of those series, in order

    @cached_property
    def scores(self) -> Scores:
        own = [each["model"] for each in self.series]
        edge = -NormalDist().inv_cdf((1 - self.level) / 2)
        baselines = {
            name: measures([each[name] for each in self.series], edge)
            for name in list(self.series[0])[1:]
        }
        return {
            **measures(own, self.level),
            "baselines": baselines,
            "best_level": max(best_threshold(own), 0.0),
            "level": self.level,
            "series": len(own),
            "steps": sum(len(each.scores) for each in own),
            "windows": sum(len(each.windows) for each in own),
        }

    def rows(self, *, spelled: bool) -> Iterator[pa.Table]:
        """Those of `seqserve anomalies`, with their file and whether a window holds them."""
        series = iter(self.series)
        for file, found in self.found:
            table = Answers(found.panel.roster, [found]).table(spelled=spelled)
            inside = np.concatenate(
                [each["model"].inside for each in islice(series, len(found.panel))]
            )
            labelled = inside.repeat(found.panel.values.shape[1])
            table = table.add_column(0, "file", texts_at([file.name], np.zeros(len(table), int)))
            yield table.append_column("labelled", as_arrow(labelled))


def assess(test: WindowTest, model: Runner) -> WindowResults:
    labels, results, matched = read_labels(test.windows), WindowResults(test.level), False
    for source in sources(test.source, labels):
        file = source.absolute() if isinstance(source, Path) else Path("table")
        of_file = [name for name in labels if name == EVERY_SERIES or names_file(name, file)]
        for found in findings(test, model, source):
            results.found.append((file, found))
            for index in range(len(found.panel)):
                names = {*of_file, *(labels.keys() & {str(found.panel.id(index))})}
                matched |= bool(names)
                windows = [window for name in names for window in labels[name]]
                results.series.append(detections(found, index, windows, test.reading))
    if not matched:
        named = listed(labels) or "nothing"
        raise InputError(f"The windows are for {named}, and no series or file has such a name.")
    return results


def sources(given: Source, labels: Labels) -> Sequence[Source]:
    if not (isinstance(given, Path) and given.is_dir()):
        return [given]
    files = (given.absolute() / each for each in list_files(given, {*TABLE_SUFFIXES, ".gz"}))
    return [file for file in files if any(names_file(name, file) for name in labels)]


def findings(test: WindowTest, model: Runner, source: Source) -> Iterator[Findings]:
    for inputs in test.reader.read(source, test.reading):
        planned = plan(cast(ForecastTask, model.task), inputs, AnomalyOptions(level=test.level))
        inputs.roster.raise_first()
        yield from cast(list[Findings], model.run(planned).groups)


def detections(
    found: Findings, index: int, windows: list[tuple[str, str]], reading: Reading
) -> Detections:
    panel, steps = found.panel, slice(*found.offsets[index : index + 2])
    rows, start = found.steps.rows[steps], panel.starts[index]
    numbered = Times.plain(np.arange(1.0, len(rows) + 1))
    covered = covered_steps(
        windows, numbered if panel.times is None else panel.times[rows], reading
    )
    values = panel.values[start : panel.stops[index]]
    scores: dict[str, Floats] = {
        "model": found.steps.scores[steps],
        "rolling_z": rolling_z(values)[rows - start],
        "seasonal_naive": seasonal_naive(values, calendar_season(panel))[rows - start],
    }
    return {name: Labelled(each, covered) for name, each in scores.items()}


def measures(series: Sequence[Labelled], threshold: float) -> Scores:
    """`best_nab` is at the threshold that suits these series best, and the rest at this one."""
    caught, real, flags = [], [], []
    for each in series:
        flags.append(flagged := each.counted > threshold)
        events = Events.among(each.counted, flagged, np.array([0, len(flagged)]))
        caught += [flagged[start:stop].any() for start, stop in each.windows]
        real += [
            each.inside[start:end].any()
            for start, end in zip(events.starts, events.ends, strict=True)
        ]
    return {
        "best_nab": score_at(series, best_threshold(series)),
        "nab": score_at(series, threshold),
        "window_recall": float(np.mean(caught)) if caught else None,
        "event_precision": float(np.mean(real)) if real else None,
        "flagged_share": float(np.concatenate(flags).mean()),
    }
