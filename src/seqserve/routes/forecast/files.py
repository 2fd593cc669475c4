"""A user's files, as items to forecast or as a backtest."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd

from ...data.console import progress
from ...data.errors import InputError
from ...tables.histories import Dataset, TableReader, arrange, read_dataset
from ...tables.options import Reading, Source
from ...tables.table import JSON_LINES, json_lines, listed, match_column, read_table
from .backtest import Backtest, Span, stride_within
from .base import MAX_HORIZON, Outline
from .history import Columns, History
from .seasons import usual_season
from .split import VALIDATION_SHARE, cut, fingerprint, parse_split

SERIES_IN_FLIGHT = 1024


def read_items(
    source: Source, reading: Reading, outline: Outline, future: Path | None
) -> Iterator[object]:
    if isinstance(source, Path) and source.suffix.lower() in JSON_LINES:
        items = (item for _, item in json_lines(source))
        first = list(islice(items, 1))
        if first and (not isinstance(first[0], dict) or "values" in first[0]):
            yield from chain(first, items)
            return
    if future and not outline.columns and not reading.future:
        reading = reading.model_copy(update={"future": future_names(future, reading)})
    reader = TableReader(source, reading, outline.columns)
    later = None if future is None else read_future(future, reading, reader.columns)
    keep = outline.context + 1 + (MAX_HORIZON if reader.columns.future else 0)
    remaining, described = reader.histories(keep), False
    while histories := list(islice(remaining, SERIES_IN_FLIGHT)):
        if later is not None:
            histories = [joined(history, later, future) for history in histories]
        histories = arrange(histories, reading, outline.frequency)
        if not described and isinstance(source, Path):
            progress.print(Dataset(histories, reader.columns, reader.ignored).choices())
        described = True
        yield from map(up_to_origin, histories)


def up_to_origin(history: History) -> History:
    """Rows after the last target value only carry the covariates that are known in advance."""
    seen = np.flatnonzero(~np.isnan(history.targets).all(1))
    if not history.future or not len(seen):
        return history
    return history.window(0, int(seen[-1]) + 1, len(history))


def future_names(path: Path, reading: Reading) -> tuple[str, ...]:
    columns = TableReader(path, reading.model_copy(update={"target": ()})).columns
    return (*columns.channels, *columns.categorical)


def read_future(path: Path, reading: Reading, columns: Columns) -> dict[object, History]:
    """The covariates in `path`, as rows whose targets are missing."""
    if not columns.future:
        raise InputError(
            f"The model has no covariate that is known in advance, so it cannot use {path}. "
            "Train it with --future COLUMN."
        )
    table = read_table(path, text=True)
    for name in (*columns.targets, *columns.past):
        table[match_column(table, name) or name] = np.nan
    reader = TableReader(pd.DataFrame(table), reading, columns)
    return {history.id: history for history in reader.histories()}


def joined(history: History, later: dict[object, History], path: Path | None) -> History:
    """The series, continued by its rows in another file."""
    if history.id not in later:
        raise InputError(f"{path} has no series {history.id!r}. It has {listed(later)}.")
    more = later[history.id]
    kinds = {each.times and each.times.dated for each in (history, more)}
    if len(kinds) > 1:
        raise InputError(f"{path} has another kind of time column. Give both files the same.")
    if history.times and more.times and more.times.instants.min() <= history.times.instants.max():
        raise InputError(f"{path} starts before the history ends. It must hold only later rows.")
    return replace(
        history,
        targets=np.concatenate([history.targets, more.targets]),
        past={name: np.concatenate([each, more.past[name]]) for name, each in history.past.items()},
        future={n: np.concatenate([each, more.future[n]]) for n, each in history.future.items()},
        times=history.times and more.times and history.times.then(more.times),
    )


def read_backtest(path: Path, reading: Reading, outline: Outline, test: Path | None) -> Backtest:
    notes: list[str] = []
    if test is None:
        dataset = read_dataset(path, reading, outline.columns, outline.frequency)
        progress.print(dataset.describe())
        horizon = reading.horizon or outline.horizon
        spans = test_spans(dataset.histories, reading.split, horizon, outline, notes)
    else:
        spans = continued_spans(path, test, reading, outline)
        longest = max(span.stop - span.start for span in spans)
        horizon = reading.horizon or (min(longest, outline.horizon) if outline.columns else longest)
    whole = [span for span in spans if span.start > 0 and span.stop - span.start >= horizon]
    if not whole:
        raise InputError(
            f"No series has {horizon} steps to forecast after some history. Shorten --horizon, "
            "or give a longer test part with --split."
        )
    if len(whole) < len(spans):
        notes.append(f"{len(spans) - len(whole)} series were too short to test.")
    before = [span.history.window(0, span.start, 0) for span in whole]
    same_steps = before[0].frequency == outline.frequency
    season = reading.season or (same_steps and outline.season) or usual_season(before)
    stride = reading.stride or stride_within(whole, horizon, season, outline.backtest_forecasts)
    return Backtest(whole, outline.context, horizon, season, stride, reading.scaled, notes)


def continued_spans(path: Path, test: Path, reading: Reading, outline: Outline) -> list[Span]:
    if reading.split:
        raise InputError("--test is the test part, so it takes no --split. Leave one out.")
    reader = TableReader(path, reading, outline.columns)
    earlier = list(reader.histories())
    follows = TableReader(test, reading, None if reader.steps else reader.columns).histories()
    later: dict[object, History] = {}
    for index, history in enumerate(follows):
        later[index if history.id is None else history.id] = history
    for index, history in enumerate(earlier):
        history.id = index if history.id is None else history.id
    whole = arrange([joined(each, later, test) for each in earlier], reading, outline.frequency)
    progress.print(Dataset(whole, reader.columns, reader.ignored).describe())
    starts = [each.step_after(len(part)) for each, part in zip(whole, earlier, strict=True)]
    return [Span(each, at, at, len(each)) for each, at in zip(whole, starts, strict=True)]


def test_spans(
    histories: list[History], split: str | None, horizon: int, outline: Outline, notes: list[str]
) -> list[Span]:
    """The split's test part; else what training left of this file; else the end of each series."""
    histories = [up_to_origin(history) for history in histories] if not split else histories
    first, seen = histories[0], outline.seen
    if seen and seen.fingerprint != fingerprint(first):
        seen = None
    if not split and seen and seen.split and parse_split(seen.split)[2] > 0:
        split = seen.split if len(first) >= seen.steps + horizon else None
    spans = []
    for history in histories:
        if split:
            parts = cut(history, split)
            spans.append(Span(history, parts.train, parts.validation, parts.test))
        else:
            unseen = len(first) - seen.steps if seen else 0
            share = max(horizon, math.floor(VALIDATION_SHARE * len(history)))
            start = len(history) - (unseen if unseen >= horizon else share)
            spans.append(Span(history, start, start, len(history)))
    if seen and spans[0].start < seen.steps:
        notes.append(
            "Training or calibration used these rows, so the scores flatter the model. "
            "Train with --split to keep a test part."
        )
    return spans
