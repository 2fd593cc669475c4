"""Predicts a number from a sequence of numbers."""

from ..classify.series.contract import SeriesContract
from ..classify.series.task import SeriesTask
from .task import RegressorContract, RegressorTask


class SeriesRegressorContract(SeriesContract, RegressorContract):
    pass


class SeriesRegressorTask(RegressorTask, SeriesTask):
    kind = "series_regressor"
    Contract = SeriesRegressorContract
