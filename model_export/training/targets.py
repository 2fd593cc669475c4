"""What a model is trained to give: a class or a number. The trainers work with any `Targets`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax
from torch import Tensor
from torch.nn.functional import mse_loss

from seqserve.core.arrays import Array, Floats
from seqserve.core.console import cell, progress
from seqserve.core.errors import InputError
from seqserve.encoder.classify.holdout import ItemHoldout, LabelledHoldout
from seqserve.encoder.classify.scores import Outcome
from seqserve.encoder.regress.holdout import Estimated, NumericHoldout, parse_targets
from seqserve.encoder.regress.task import INTERVAL_LEVEL, Target
from seqserve.routes.task import Scores

from .classes import ClassLoss, class_weights, encode_labels, smoothed_log_loss

Loss = Callable[[Tensor, Tensor], Tensor]  # takes a batch's logits and its `targets`

MOST_STRATA, STRATUM_ITEMS = 8, 25
PILED_SHARE = 0.02  # of the targets at their least or greatest value, which makes that a bound
MOST_BANDS, BAND_ITEMS = 6, 100  # of predicted values, each with an interval of its own


@dataclass(frozen=True)
class Calibration:
    fields: dict[str, Any]  # of the contract
    holdout: ItemHoldout | None
    scores: Scores | None  # on the held-out items

    def tell(self, targets: "Targets") -> None:
        if not (scores := self.scores):
            return
        name, (baseline,) = targets.headline, scores["baselines"].values()
        progress.print(
            f"Validation {name if len(name) > 4 else name.upper()}: {cell(scores[name])} on "
            f"{scores['items']:,} held-out items. A constant answer gets {cell(baseline[name])}."
        )
        if scores[name] == baseline[name]:
            progress.print("The model has learned nothing yet. --check looks for the cause.")


class Targets(ABC):
    """Every item's target. `logits` below are [indices, outputs], for the items at `indices`."""

    serves: ClassVar[str]  # the kind of model that they train, as a task names it
    headline: ClassVar[str]  # the score to tell the user
    multi_label: ClassVar[bool] = False
    # The usual weight of each part's logits: an encoder's alone, or its and a filter bank's.
    usual_weights: ClassVar[dict[int, tuple[float, ...]]]

    names: tuple[str, ...]  # of the outputs
    values: Array  # [items, ...]: a batch's `targets`
    strata: Array  # int [items], from 0: the groups for a split and for the novelty detector

    @abstractmethod
    def __init__(self, labels: Sequence[str], name: str = "value") -> None:
        """From the cells of the label column, and its name."""

    @abstractmethod
    def loss(self, indices: Array, smoothing: float, balance: float = 0.5) -> Loss:
        """For training on these items."""

    @abstractmethod
    def least_squares(self, indices: Array, balance: float) -> tuple[Floats, Floats]:
        """What a ridge regression should give [indices, outputs], and each item's weight."""

    @abstractmethod
    def misfit(self, logits: Array, indices: Array) -> float:
        """The negative log-likelihood, summed over the items."""

    @abstractmethod
    def error(self, logits: Array, indices: Array) -> float:
        """What the user loses: the share of wrong labels, or the RMSE."""

    @abstractmethod
    def epoch_scores(self, logits: Array, indices: Array) -> dict[str, float]: ...

    @abstractmethod
    def calibrate(
        self, logits: Array, indices: Array, items: Sequence[object], scale: float, *, refit: bool
    ) -> Calibration:
        """For a network whose held-out logits are to be multiplied by `scale`.

        With `refit`, it goes on to train on these items too.
        """

    def renumber(self, names: Sequence[str]) -> None:  # noqa: B027
        """For a model that has these labels already, and perhaps others."""

    def best_scale(self, logits: Array, indices: Array) -> float:
        """The factor that calibrates held-out logits. For classes, one over the temperature."""
        if not len(indices):
            return 1.0

        def loss(log: float) -> float:
            return self.misfit(logits * np.exp(log), indices)

        return float(np.exp(minimize_scalar(loss, bounds=(-3, 5), method="bounded").x))


class Classes(Targets):
    serves, headline = "classifier", "accuracy"
    usual_weights: ClassVar = {1: (1.4,), 2: (0.8, 0.7)}

    def __init__(self, labels: Sequence[str], name: str = "value") -> None:
        self.names, self.values = encode_labels(labels)
        self.strata = self.values

    def renumber(self, names: Sequence[str]) -> None:
        self.values = np.array([names.index(name) for name in self.names])[self.values]
        self.names = tuple(names)

    def loss(self, indices: Array, smoothing: float, balance: float = 0.5) -> Loss:
        return ClassLoss(self.values[indices], len(self.names), smoothing, balance)

    def least_squares(self, indices: Array, balance: float) -> tuple[Floats, Floats]:
        classes = self.values[indices]
        one_hot = (classes[:, None] == np.arange(len(self.names))).astype(np.float64)
        return one_hot, class_weights(classes, len(self.names), balance)[classes]

    def misfit(self, logits: Array, indices: Array) -> float:
        return smoothed_log_loss(logits, self.values[indices])

    def error(self, logits: Array, indices: Array) -> float:
        return float((logits.argmax(1) != self.values[indices]).mean())

    def epoch_scores(self, logits: Array, indices: Array) -> dict[str, float]:
        return {"accuracy": 1 - self.error(logits, indices)}

    def calibrate(
        self, logits: Array, indices: Array, items: Sequence[object], scale: float, *, refit: bool
    ) -> Calibration:
        fields = {"temperature": 1 / scale}
        if not len(indices):
            return Calibration(fields, None, None)
        truth = self.values[indices]
        outcome = Outcome(items, self.names, truth, softmax(scale * logits, axis=1))
        labels = [self.names[each] for each in truth]
        holdout = LabelledHoldout(items, labels, outcome if refit else None)
        return Calibration(fields, holdout, outcome.scores())


class Numbers(Targets):
    """The network learns them in z-scores."""

    serves, headline = "regressor", "rmse"
    usual_weights: ClassVar = {1: (1.0,), 2: (0.5, 0.5)}

    def __init__(self, labels: Sequence[str], name: str = "value") -> None:
        self.names, self.truth = (name,), parse_targets(labels)
        self.mean, self.std = float(self.truth.mean()), float(self.truth.std())
        if np.ptp(self.truth) == 0:
            raise InputError(
                f"Every target is {self.truth[0]:g}. Name another column with --target."
            )
        self.values = ((self.truth - self.mean) / self.std).astype(np.float32)[:, None]
        count = min(MOST_STRATA, max(1, len(labels) // STRATUM_ITEMS))
        edges = np.quantile(self.truth, np.arange(1, count) / count)
        self.strata = np.unique(np.searchsorted(edges, self.truth), return_inverse=True)[1]

    def loss(self, indices: Array, smoothing: float, balance: float = 0.5) -> Loss:
        return lambda logits, targets: mse_loss(logits.float(), targets)

    def least_squares(self, indices: Array, balance: float) -> tuple[Floats, Floats]:
        return self.values[indices].astype(np.float64), np.ones(len(indices))

    def misfit(self, logits: Array, indices: Array) -> float:
        if not len(indices):
            return 0.0
        squares = np.square(logits.astype(np.float64) - self.values[indices])
        return float(len(indices) / 2 * np.log(squares.mean() + 1e-12))

    def error(self, logits: Array, indices: Array) -> float:
        return self.std * float(np.sqrt(np.square(logits - self.values[indices]).mean()))

    def epoch_scores(self, logits: Array, indices: Array) -> dict[str, float]:
        return {"rmse": self.error(logits, indices)}

    def calibrate(
        self, logits: Array, indices: Array, items: Sequence[object], scale: float, *, refit: bool
    ) -> Calibration:
        low, high = (self.bound(each) for each in (self.truth.min(), self.truth.max()))
        if low is None and self.truth.min() >= 0:
            low = 0.0
        target = Target(mean=self.mean, std=self.std * scale, low=low, high=high)
        if not len(indices):
            return Calibration({"target": target}, None, None)
        truth = self.truth[indices]
        values = (target.mean + target.std * logits[:, 0].astype(np.float64)).clip(*target.bounds)
        target = target.model_copy(update={"errors": interval_errors(values, truth)})
        estimated = Estimated(truth, values, target.intervals(values))
        holdout = NumericHoldout(items, truth, estimated if refit else None)
        return Calibration({"target": target}, holdout, estimated.scores(self.mean))

    def bound(self, extreme: float) -> float | None:
        """Such as a rating's top mark, or a cap on the remaining life."""
        count = np.count_nonzero(self.truth == extreme)
        return float(extreme) if count >= max(3, PILED_SHARE * len(self.truth)) else None


def interval_errors(values: Floats, truth: Floats) -> tuple[tuple[float, float, float], ...]:
    """`Target.errors`, by split conformal prediction within each band of predicted values."""
    count = min(MOST_BANDS, max(1, len(values) // BAND_ITEMS))
    edges = np.quantile(values, np.arange(1, count) / count)
    bands, found = np.searchsorted(edges, values), []
    for band in np.unique(bands):
        errors = (truth - values)[bands == band]
        if len(errors) >= BAND_ITEMS / 2:
            tail = (1 - INTERVAL_LEVEL) / 2
            below, above = np.quantile(errors, [tail, 1 - tail], method="weibull")
        else:  # too few to tell the two tails apart
            above = np.quantile(np.abs(errors), INTERVAL_LEVEL, method="weibull")
            below = -above
        middle = np.median(values[bands == band])
        found.append((float(middle), min(float(below), 0), max(float(above), 0)))
    return tuple(found)
