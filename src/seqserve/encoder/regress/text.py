"""Predicts a number from a text, or from a pair of them."""

from ..classify.text.task import TextContract, TextTask
from .task import RegressorContract, RegressorTask


class TextRegressorContract(TextContract, RegressorContract):
    pass


class TextRegressorTask(RegressorTask, TextTask):
    kind = "text_regressor"
    Contract = TextRegressorContract
