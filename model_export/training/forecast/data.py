"""A forecaster's table: read, cut by time into training, validation and test parts, and checked."""

from dataclasses import replace

import numpy as np

from seqserve.cli.printing import describe_scores
from seqserve.core.arrays import Array, Floats
from seqserve.core.console import progress
from seqserve.core.errors import InputError, quote_value
from seqserve.core.panel import Columns, Panel, pad_rows
from seqserve.core.windows import last_origins
from seqserve.evaluate.backtest import Backtest, Spans, choose_stride
from seqserve.evaluate.learned import digest_steps
from seqserve.evaluate.scoring import read_holdout
from seqserve.forecaster.covariates import is_given, take_static_values
from seqserve.forecaster.dataset import (
    blank_launch_zeros,
    blank_missing_codes,
    check_magnitudes,
    cut_for_training,
    find_usual_season,
    fingerprint,
    parse_split,
)
from seqserve.forecaster.spec import ForecasterSpec, TrainedRows, Training
from seqserve.io.options import Reading
from seqserve.io.series import read_dataset
from seqserve.io.table import quote_names, simplify_name
from seqserve.model import load
from seqserve.runtime.bundle import Bundle

from ...graph.classical import WINDOW, choose_season
from ...graph.forecaster import choose_item_seasons
from ..job import Job
from ..trainer import Finding, Item, Trainer, check_constants, check_duplicates, problem_if

CHECKED_FORECASTS = 2000  # when export compares INT8 with fp32
BLOCK = 48  # steps; so many changing values do not repeat by chance
COPY_CORRELATION = 0.999


class ForecastData:
    def __init__(
        self, job: Job, asked: Training, earlier: ForecasterSpec | None, *, covariates: bool
    ) -> None:
        """Reads and cuts the table. With an `earlier` model, it reads that model's columns."""
        known = (earlier.columns, earlier.frequency) if earlier else ()
        dataset = read_dataset(job.table, job.reading, *known, training=True)
        progress.print(dataset.describe())
        panel, columns = dataset.panel, dataset.columns
        if not asked.split:
            panel = panel.cut_series(panel.starts, last_origins(panel))
        if not covariates and (columns.past or columns.future):
            progress.print("This model reads no covariates, so they are left out.")
            panel, names = replace(panel, past={}, future={}), columns.targets
            columns = Columns(id=columns.id, time=columns.time, targets=names, channels=names)
        check_magnitudes(panel)
        seen = cut_for_training(panel, asked.split, asked.horizon).validation
        panel = blank_launch_zeros(blank_missing_codes(panel), seen)
        self.panel, self.asked, self.horizon = panel, asked, asked.horizon
        self.cuts = cuts = cut_for_training(panel, asked.split, asked.horizon)
        self.training: Panel = panel.cut_series(panel.starts, cuts.train)
        if static := find_static_columns(self.training, job.reading):
            progress.print(f"Fixed for each series: {quote_names(static)}.")
        self.columns = columns.model_copy(update={"static": static})
        self.season = asked.season or find_usual_season(panel, cuts.train, run_season_operators)
        self.training_values = int(np.count_nonzero(~np.isnan(self.training.values)))
        self.validation_steps = int((cuts.validation - cuts.train).sum())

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
        stride = choose_stride(panel, spans, horizon, season, forecasts)
        options = {"scaled": self.asked.scaled, "allow_negative": self.asked.allow_negative}
        backtest = Backtest(panel, spans, context, horizon, season, stride, notes=[], **options)
        return backtest if len(backtest.windows) else None


def run_season_operators(values: Floats, offsets: Array) -> Array:
    """Finds each series' season with a graph's operators, which need no compiled kernels."""
    lengths, unknown = np.diff(offsets).astype(np.int32), np.zeros(1, np.int32)
    series = pad_rows(values, offsets[:-1], int(lengths.max())), lengths
    (found,) = choose_season(*series, unknown, window=WINDOW)
    return np.asarray(choose_item_seasons(*series, found, unknown, unknown, context=WINDOW)[0])


def find_static_columns(panel: Panel, reading: Reading) -> tuple[str, ...]:
    """Finds the past covariates that keep one value in each series, with `--static` or without."""
    named, found = {simplify_name(name) for name in reading.static}, []
    for name, column in panel.past.items():
        own = take_static_values(column, panel.starts, panel.stops).repeat(panel.lengths)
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


class PanelTrainer(Trainer):
    """What the trainers of our own forecaster and of Chronos share."""

    data: ForecastData

    def digest_learned(self) -> Array:
        panel = self.data.panel
        return digest_steps(panel.cut_series(panel.starts, self.data.cuts.validation))

    def print_test_scores(self, bundle: Bundle) -> None:
        job, asked = self.job, self.data.asked
        if not asked.split or parse_split(asked.split)[2] <= 0:
            return
        model = load(bundle.folder, device="cpu")
        try:
            scores = read_holdout(model.task, job.table, job.reading, asked).score(model)
        except InputError as error:  # the model is made, so this is no failure
            progress.print(f"The test part cannot be scored. {error}")
        else:
            progress.print(f"On the test part:\n{describe_scores(scores)}")

    def check_data(self) -> list[Finding]:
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
            if column.dtype != object and measure_correlation(column, target) > COPY_CORRELATION
        ]
        leaks = problem_if(
            "Covariates that copy a target",
            quote_names(copies),
            "Their coming values cannot be known. Leave out their --future.",
        )
        return [find_repeats(data), check_constants(constant, "--target"), leaks]


def measure_correlation(one: np.ndarray, other: np.ndarray) -> float:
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
