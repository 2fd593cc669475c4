"""Items with known numbers, and how near a regressor comes to them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.arrays import Floats
from ...core.errors import InputError, brief
from ...core.segments import LARGEST
from ...routes.task import Runner, Scores
from ..classify.holdout import ItemHoldout, answered

ALLOWED_RISE = 0.02  # INT8 does harm when it raises the RMSE by more than this share


@dataclass(frozen=True)
class Estimated:
    """True values, and a model's answers."""

    truth: Floats
    values: Floats
    intervals: Floats | None  # [items, 2]

    def scores(self, usual: float) -> Scores:
        """`usual` is the baseline's answer: the mean of the training targets."""
        scores: Scores = error_scores(self.truth, self.values)
        if self.intervals is not None:
            low, high = self.intervals.T
            scores["coverage"] = float(((low <= self.truth) & (self.truth <= high)).mean())
        baselines = {"mean": error_scores(self.truth, np.full_like(self.truth, usual))}
        return scores | {"items": len(self.truth), "baselines": baselines}


def error_scores(truth: Floats, values: Floats) -> dict[str, float]:
    errors = values - truth
    return {"rmse": float(np.sqrt(np.square(errors).mean())), "mae": float(np.abs(errors).mean())}


class NumericHoldout(ItemHoldout):
    """Where training went on to learn from these items, `before_refit` has the earlier answers."""

    def __init__(
        self, items: Sequence[object], truth: Floats, before_refit: Estimated | None = None
    ) -> None:
        super().__init__(items)
        self.truth, self.before_refit = truth, before_refit

    def estimated(self, model: Runner) -> Estimated:
        values = estimates(model, self.items)
        return Estimated(self.truth, values, model.task.contract.target.intervals(values))

    def score(self, model: Runner) -> Scores:
        scores = self.estimated(model).scores(model.task.contract.target.mean)
        return scores | {"seen_in_training": True} if self.before_refit else scores

    def harm(self, fp32: Scores, int8: Scores) -> str | None:
        if int8["rmse"] <= (1 + ALLOWED_RISE) * fp32["rmse"]:
            return None
        return f"the RMSE rises from {fp32['rmse']:.4g} to {int8['rmse']:.4g}"


def estimates(model: Runner, items: Sequence[object]) -> Floats:
    values = np.empty(len(items))
    for places, group in answered(model, items):
        values[places] = group.values
    return values


def parse_targets(labels: Sequence[str]) -> Floats:
    """A column that was read as labels, as numbers."""
    advice = "Name a column of numbers with --target, or use `seqserve train classifier`."
    try:
        values = np.array([float(label) for label in labels])
    except ValueError as error:
        raise InputError(f"A target is not a number: {error}. {advice}") from None
    if len(bad := np.flatnonzero(~(np.abs(values) <= LARGEST))):
        raise InputError(f"A target is {brief(labels[bad[0]])}. It takes sizes up to {LARGEST:g}.")
    return values
