"""Chooses the part of a user's table that `evaluate` forecasts."""

from dataclasses import replace

import numpy as np

from ...core.console import progress
from ...core.errors import InputError
from ...core.panel import Panel
from ...core.seasons import usual_season
from ...core.windows import last_origins
from ...io.options import Reading, Source
from ...io.series.reading import Dataset, read_dataset
from ..history import without_missing_codes
from ..options import Backtesting
from ..spec import ForecasterSpec
from ..split import VALIDATION_SHARE, TrainedRows, cut, fingerprint, parse_split
from .rolling import Backtest, Spans, stride_within


def read_backtest(
    source: Source, reading: Reading, asked: Backtesting, spec: ForecasterSpec
) -> Backtest:
    dataset = read_test_data(source, reading, asked, spec)
    progress.print(dataset.describe())
    return backtest_of(dataset, reading, asked, spec)


def read_test_data(
    source: Source, reading: Reading, asked: Backtesting, spec: ForecasterSpec
) -> Dataset:
    if asked.test is not None and asked.split:
        raise InputError("--test is the test part, so it takes no --split. Leave one out.")
    dataset = read_dataset(source, reading, spec.columns, spec.frequency, asked.test)
    return replace(dataset, panel=without_missing_codes(dataset.panel))


def backtest_of(
    dataset: Dataset,
    reading: Reading,
    asked: Backtesting,
    spec: ForecasterSpec,
    spans: Spans | None = None,
) -> Backtest:
    """`spans` stand in for those that the split or the model's training would choose."""
    panel, notes = dataset.panel, list[str]()
    if dataset.test_starts is None:
        horizon = asked.horizon or spec.horizon
        spans = spans or test_spans(panel, asked.split, horizon, spec.seen, notes)
    else:
        spans = Spans(dataset.test_starts, dataset.test_starts, panel.stops)
        longest = int((spans.stops - spans.starts).max())
        horizon = asked.horizon or (min(longest, spec.horizon) if spec.columns else longest)
    whole = (spans.starts > panel.starts) & (spans.stops - spans.starts >= horizon)
    if not whole.any():
        raise InputError(
            f"No series has {horizon} steps to forecast after some history. Shorten --horizon, "
            "or give a longer test part with --split."
        )
    if not whole.all():
        notes.append(f"{np.count_nonzero(~whole)} series were too short to test.")
        rows = spans.trained, spans.starts, spans.stops
        spans = Spans(*(np.where(whole, each, panel.starts) for each in rows))
    same_steps = panel.frequency == spec.frequency
    season = asked.season or (same_steps and spec.season) or usual_season(panel, spans.starts)
    stride = reading.stride or stride_within(panel, spans, horizon, season, spec.backtest_forecasts)
    return Backtest(
        panel,
        spans,
        spec.context,
        horizon,
        season,
        stride,
        asked.scaled,
        notes,
        asked.allow_negative,
    )


def test_spans(
    panel: Panel, split: str | None, horizon: int, seen: TrainedRows | None, notes: list[str]
) -> Spans:
    """The split's test part; else what training left of this file; else the end of each series."""
    stops = last_origins(panel)
    if seen and seen.fingerprint != fingerprint(panel):
        seen = None
    unseen = int(stops[0]) - seen.steps if seen else 0  # steps of the first series
    if not split and seen and seen.split and parse_split(seen.split)[2] > 0 and unseen > 0:
        split = seen.split
        notes.append(
            f"This is the test part of the split {split}, which the model was trained with."
        )
    if split:
        cuts = cut(panel, split)
        spans = Spans(cuts.train, cuts.validation, cuts.test)
    else:
        shares = (VALIDATION_SHARE * (stops - panel.starts)).astype(np.int64).clip(horizon)
        starts = np.maximum(stops - (unseen if unseen >= horizon else shares), panel.starts)
        spans = Spans(starts, starts, stops)
    if seen and spans.starts[0] < seen.steps:
        notes.append(
            "Training or calibration used these rows, so the scores flatter the model. "
            "Train with --split to keep a test part."
        )
    return spans
