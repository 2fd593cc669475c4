"""The framing for each kind of task."""

from collections.abc import Callable
from typing import Any

from seqserve.task import Task

from .base import Framing
from .chronos import ChronosFraming
from .classifier import ImageFraming, TextFraming
from .forecaster import ForecasterFraming
from .series import SeriesFraming

# By a task's `kind`. Each takes that task's contract.
FRAMINGS: dict[str, Callable[[Any], Framing]] = {
    "series_classifier": SeriesFraming,
    "text_classifier": TextFraming,
    "series_regressor": SeriesFraming,
    "text_regressor": TextFraming,
    "text_embedder": TextFraming,
    "image_classifier": ImageFraming,
    "forecaster": ForecasterFraming,
    "chronos": ChronosFraming,
}


def framing_for(task: Task) -> Framing:
    return FRAMINGS[task.kind](task.contract)
