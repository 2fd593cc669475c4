"""A forecaster's training table: read, and cut by time into training and validation parts."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from seqserve.data.console import progress
from seqserve.routes.forecast.backtest import Backtest, Span, stride_within
from seqserve.routes.forecast.base import check_horizon, check_magnitudes
from seqserve.routes.forecast.files import up_to_origin
from seqserve.routes.forecast.split import Seen, fingerprint, training_cut
from seqserve.routes.forecast.trained import TrainedTask
from seqserve.tables.histories import Dataset, read_dataset
from seqserve.tables.options import Reading

CHECKED_FORECASTS = 2000  # when export compares INT8 with fp32


def read_training_data(
    file: Path, reading: Reading, earlier: TrainedTask | None = None, *, covariates: bool = True
) -> Dataset:
    """With an `earlier` model, the columns are those that it was trained on."""
    outline = earlier.outline if earlier else None
    known = (outline.columns, outline.frequency) if outline else ()
    dataset = read_dataset(file, reading, *known)
    if not covariates or (outline and not outline.columns):
        dataset = dataset.without_covariates()
    histories = dataset.histories if reading.split else list(map(up_to_origin, dataset.histories))
    for history in histories:
        check_magnitudes(history)
    progress.print(dataset.describe())
    return replace(dataset, histories=histories)


class ForecastData:
    def __init__(self, name: str, dataset: Dataset, reading: Reading) -> None:
        self.name, self.reading = name, reading
        self.histories, self.columns = dataset.histories, dataset.columns
        self.horizon = check_horizon(reading.horizon)
        self.cuts = [training_cut(each, reading.split, self.horizon) for each in self.histories]
        self.pairs = list(zip(self.histories, self.cuts, strict=True))
        self.training = [each.window(0, cut.train, 0) for each, cut in self.pairs]
        self.training_steps = sum(cut.train for cut in self.cuts)
        self.validation_steps = sum(cut.validation - cut.train for cut in self.cuts)

    def training_values(self) -> int:
        return sum(int(np.count_nonzero(~np.isnan(each.targets))) for each in self.training)

    def facts(self) -> dict[str, object]:
        return {"file": self.name, "series": len(self.histories)}

    def seen(self) -> Seen:
        start = fingerprint(self.histories[0])
        return Seen(fingerprint=start, steps=self.cuts[0].validation, split=self.reading.split)

    def backtest(self, context: int, season: int) -> Backtest | None:
        """Forecasts spread over the validation part."""
        spans = [
            Span(history, cut.train, cut.train, cut.validation)
            for history, cut in self.pairs
            if cut.validation > cut.train > 0
        ]
        if not spans:
            return None
        spans = spans[:: len(spans) // CHECKED_FORECASTS + 1]
        stride = stride_within(spans, self.horizon, season, CHECKED_FORECASTS)
        backtest = Backtest(spans, context, self.horizon, season, stride, self.reading.scaled)
        return backtest if next(backtest.origins(), None) else None
