"""A forecaster's training table: read, and cut by time into training, validation and test parts."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from seqserve.core.arrays import Array
from seqserve.core.console import progress
from seqserve.core.errors import InputError, quote_value
from seqserve.core.panel import Columns, Panel
from seqserve.core.windows import last_origins
from seqserve.evaluate.backtest import Backtest, Spans, digest_steps, stride_within
from seqserve.forecaster.covariates import is_given, static_values
from seqserve.forecaster.dataset import (
    blank_launch_zeros,
    blank_missing_codes,
    check_magnitudes,
    find_usual_season,
    fingerprint,
    training_cuts,
)
from seqserve.forecaster.spec import ForecasterSpec, TrainedRows, Training
from seqserve.io.options import Reading, Source
from seqserve.io.series import read_dataset
from seqserve.io.table import quote_names, simplify_name

from ..trainer import (
    Finding,
    Item,
    TestFile,
    Trainer,
    check_constants,
    check_duplicates,
    problem_if,
    source_name,
)

CHECKED_FORECASTS = 2000  # when export compares INT8 with fp32


class ForecastData:
    def __init__(
        self,
        table: Source,
        reading: Reading,
        asked: Training,
        earlier: ForecasterSpec | None = None,
        *,
        covariates: bool = True,
    ) -> None:
        """Reads and cuts the table. With an `earlier` model, it reads that model's columns."""
        known = (earlier.columns, earlier.frequency) if earlier else ()
        dataset = read_dataset(table, reading, *known, training=True)
        progress.print(dataset.describe())
        panel, columns = dataset.panel, dataset.columns
        if not asked.split:
            panel = panel.cut_series(panel.starts, last_origins(panel))
        if not covariates and (columns.past or columns.future):
            progress.print("This model reads no covariates, so they are left out.")
            panel, columns = replace(panel, past={}, future={}), drop_covariates(columns)
        check_magnitudes(panel)
        seen = training_cuts(panel, asked.split, asked.horizon).validation
        panel = blank_launch_zeros(blank_missing_codes(panel), seen)
        self.name = source_name(table)
        self.panel, self.asked, self.horizon = panel, asked, asked.horizon
        self.cuts = cuts = training_cuts(panel, asked.split, asked.horizon)
        self.training: Panel = panel.cut_series(panel.starts, cuts.train)
        self.columns = columns.model_copy(
            update={"static": find_static_columns(self.training, reading)}
        )
        if self.columns.static:
            progress.print(f"Fixed for each series: {quote_names(self.columns.static)}.")
        self.validation_steps = int((cuts.validation - cuts.train).sum())

    @cached_property
    def season(self) -> int:
        return self.asked.season or find_usual_season(self.panel, self.cuts.train)

    def training_values(self) -> int:
        return int(np.count_nonzero(~np.isnan(self.training.values)))

    def facts(self) -> dict[str, object]:
        return {"file": self.name, "series": len(self.panel)}

    def describe_trained_rows(self) -> TrainedRows:
        steps = int(self.cuts.validation[0])
        return TrainedRows(fingerprint=fingerprint(self.panel), steps=steps, split=self.asked.split)

    def backtest(
        self, context: int, season: int, forecasts: int = CHECKED_FORECASTS
    ) -> Backtest | None:
        """Spreads about so many forecasts over the validation part."""
        panel, cuts, horizon = self.panel, self.cuts, self.horizon
        chosen = np.arange(len(panel)) % (len(panel) // forecasts + 1) == 0
        spans = Spans(cuts.train, cuts.train, np.where(chosen, cuts.validation, cuts.train))
        stride = stride_within(panel, spans, horizon, season, forecasts)
        options = {"scaled": self.asked.scaled, "allow_negative": self.asked.allow_negative}
        backtest = Backtest(panel, spans, context, horizon, season, stride, notes=[], **options)
        return backtest if len(backtest.windows) else None


def find_static_columns(panel: Panel, reading: Reading) -> tuple[str, ...]:
    """Finds the past covariates that keep one value in each series, with `--static` or without."""
    named, found = {simplify_name(name) for name in reading.static}, []
    for name, column in panel.past.items():
        own = static_values(column, panel.starts, panel.stops).repeat(panel.lengths)
        changed = np.flatnonzero(is_given(column) & (column != own))
        if len(changed) and simplify_name(name) in named:
            series = panel.places[panel.offsets.searchsorted(changed[0], "right") - 1]
            raise InputError(
                f"{panel.roster.name(series, panel.noun)}: {quote_value(name)} changes, so it is "
                "not static. Leave out its --static."
            )
        if not len(changed) and len(panel) > 1:
            found.append(name)
    return tuple(found)


def drop_covariates(columns: Columns) -> Columns:
    targets = columns.targets
    return Columns(id=columns.id, time=columns.time, targets=targets, channels=targets)


BLOCK = 48  # steps; so many changing values do not repeat by chance
COPY_CORRELATION = 0.999


class PanelTrainer(Trainer):
    """What the trainers of our own forecaster and of Chronos share."""

    data: ForecastData

    def digest_learned(self) -> Array:
        panel = self.data.panel
        return digest_steps(panel.cut_series(panel.starts, self.data.cuts.validation))

    def check_data(self, test: TestFile | None) -> list[Finding]:
        data = self.data
        past, future = data.training.past, data.training.future
        targets = dict(zip(data.columns.targets, data.training.values.T, strict=True))
        constant = [
            name
            for name, column in (targets | past | future).items()
            if len({cell for cell in column.tolist() if cell is not None and cell == cell}) < 2
        ]
        copies = [
            name
            for name, column in future.items()
            for target in targets.values()
            if column.dtype != object and correlation(column, target) > COPY_CORRELATION
        ]
        leaks = problem_if(
            "Covariates that copy a target",
            quote_names(copies),
            "Their coming values cannot be known. Leave out their --future.",
        )
        return [find_repeats(data), check_constants(constant, "--target"), leaks]


def correlation(one: np.ndarray, other: np.ndarray) -> float:
    pairs = np.stack([one, other])[:, ~np.isnan(one + other)]
    varied = pairs.shape[1] > 2 and np.ptp(pairs, axis=1).all()
    return abs(float(np.corrcoef(pairs)[0, 1])) if varied else 0.0


def find_repeats(data: ForecastData) -> Finding:
    """Finds runs of validation steps that the training part holds too, as from a double paste."""
    splits: dict[str, list[Item]] = {"training": [], "validation": []}
    panel, cuts = data.panel, data.cuts
    for series, first in enumerate(panel.starts):
        train, validation = cuts.train[series], cuts.validation[series]
        starts = {
            "training": range(first, train - BLOCK + 1),
            "validation": range(train, validation - BLOCK + 1, BLOCK),
        }
        for split, items in splits.items():
            for start in starts[split]:
                block = panel.values[start : start + BLOCK]
                if len(np.unique(block)) > BLOCK // 2:
                    name = f"{panel.id(series) or ''} step {start - first + 1}".strip()
                    items.append(Item(name, hash(block.tobytes())))
    return check_duplicates(splits)[0]
