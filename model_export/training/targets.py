"""What a model is trained to give: a class, several labels or a number."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_expit, log_softmax, softmax
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from seqserve.core.arrays import Array, Floats
from seqserve.core.console import format_score, progress
from seqserve.core.errors import InputError, quote_value
from seqserve.core.items import Examples
from seqserve.encoder.classify import CLASSIFY
from seqserve.encoder.input import INTERVAL_LEVEL, Target
from seqserve.encoder.regress import REGRESS
from seqserve.evaluate.items import (
    ClassHoldout,
    LabelledItems,
    ValueHoldout,
    mark_labels,
    order_labels,
    parse_targets,
    tabulate_numbers,
)
from seqserve.evaluate.metrics import LabelRows, NumberRows, macro_f1
from seqserve.io.cells import join_labels, split_labels, unify
from seqserve.task import Route

MAX_CLASSES = 5000
MOST_CELLS = 500_000_000  # items times labels
MOST_STRATA, STRATUM_ITEMS = 8, 25
PILED_SHARE = 0.02  # of the targets at their least or greatest value, which makes that a bound
MOST_BANDS, BAND_ITEMS = 6, 100  # of predicted values, each with an interval of its own
THRESHOLDS = np.linspace(0.05, 0.95, 91)
TRUSTED_ITEMS = 20  # with so many validation items of a label, they and the model count equally

Loss = Callable[[Tensor, Tensor], Tensor]  # takes a batch's logits and its `targets`
Fields = dict[str, Any]


def weigh_classes(targets: Array, classes: int, power: float = 0.5) -> Floats:
    """Weighs the classes, with a mean of 1 over the items. Power 1 gives each the same total."""
    weights = np.bincount(targets, minlength=classes).clip(1) ** -float(power)
    return np.asarray(weights / weights[targets].mean())


def sum_log_loss(logits: Array, targets: Array) -> float:
    """Sums the cross-entropy over the items, with half an item's worth of doubt in the labels.

    Without the doubt, a validation set with no mistakes would ask for certainty.
    """
    logs = log_softmax(logits.astype(np.float64), axis=1)
    true = logs[np.arange(len(targets)), targets]
    rival = np.where(np.arange(logs.shape[1]) == targets[:, None], -np.inf, logs).max(1)
    doubt = 0.5 / (len(targets) + 1)
    return float(-((1 - doubt) * true + doubt * rival).sum())


def find_scale(misfit: Callable[[float], float]) -> float:
    """Finds the factor of some logits that has the least `misfit`."""
    found = minimize_scalar(lambda log: misfit(np.exp(log)), bounds=(-3, 5), method="bounded")
    return float(np.exp(found.x))


class Calibration(NamedTuple):
    fields: Fields  # of the contract
    facts: Fields  # for the manifest's `training`
    holdout: LabelledItems | None


class Targets(ABC):
    """Every item's target. `logits` below are [indices, outputs], for the items at `indices`."""

    route: ClassVar[Route]  # the head of the model that they train
    Holdout: ClassVar[type[LabelledItems]]
    headline: ClassVar[str]  # the score to tell the user
    multi_label: ClassVar[bool] = False
    # The usual weight of each part's logits: an encoder's alone, or its and a filter bank's.
    usual_weights: ClassVar[dict[int, tuple[float, ...]]]

    names: tuple[str, ...]  # of the outputs
    cells: Array  # [items]: each target as a label column spells it
    values: Array  # [items, ...]: a batch's `targets`
    strata: Array  # int [items], from 0: the groups for a split and for the novelty detector

    @abstractmethod
    def __init__(self, labels: Sequence[str], name: str = "value") -> None:
        """Reads the targets from the cells of the label column, which has this name."""

    @abstractmethod
    def make_loss(self, indices: Array, smoothing: float, balance: float = 0.5) -> Loss:
        """Makes the loss for training on these items."""

    @abstractmethod
    def make_ridge_targets(self, indices: Array, balance: float) -> tuple[Floats, Floats]:
        """Gives a ridge regression's targets [indices, outputs], and each item's weight."""

    @abstractmethod
    def misfit(self, logits: Array, indices: Array) -> float:
        """Sums the negative log-likelihood over the items."""

    @abstractmethod
    def error(self, logits: Array, indices: Array) -> float:
        """Measures what the user loses: the share of wrong labels, or the RMSE."""

    @abstractmethod
    def answer(
        self, logits: Array, indices: Array, scale: float
    ) -> tuple[Fields, LabelRows | NumberRows]:
        """Gives the contract's fields that suit `scale` times these logits, and their answers."""

    def make_plain_loss(self) -> Loss:
        """Makes the loss with no smoothing, in which all items weigh the same."""
        return self.make_loss(np.arange(len(self.values)), smoothing=0, balance=0)

    def score_epoch(self, logits: Array, indices: Array) -> dict[str, float]:
        return {self.headline: 1 - self.error(logits, indices)}

    def list_present(self) -> list[str]:
        """Lists the labels that the items have. A head that `--from` kept may have more."""
        places = np.nonzero(self.values)[1] if self.multi_label else self.values
        return [self.names[place] for place in np.unique(places)]

    def calibrate(
        self, logits: Array, indices: Array, items: Examples, scale: float, *, refit: bool
    ) -> Calibration:
        """Calibrates on held-out `items`, and tells the user their score.

        With `refit`, the network goes on to train on these items too.
        """
        fields, rows = self.answer(logits, indices, scale)
        facts: Fields = {"labels": self.list_present()} if isinstance(rows, LabelRows) else {}
        if not len(indices):
            progress.print("There are too few different items to hold any out for validation.")
            return Calibration(fields, facts, None)
        scores = self.Holdout.score_rows(rows)
        name, (baseline,) = self.headline, scores["baselines"].values()
        progress.print(
            f"Validation {name if len(name) > 4 else name.upper()}: {format_score(scores[name])} "
            f"on {scores['items']:,} held-out items. "
            f"A constant answer gets {format_score(baseline[name])}."
        )
        if scores[name] == baseline[name]:
            progress.print("The model has learned nothing yet. --check looks for the cause.")
        holdout = self.Holdout(items, self.cells[indices].tolist(), rows if refit else None)
        return Calibration(fields, facts | {"validation": scores}, holdout)

    def renumber(self, names: Sequence[str]) -> None:  # noqa: B027
        """Adopts the label order of a model that has these labels, and perhaps others."""

    def keep(self, indices: Array) -> None:
        """Keeps only these items."""
        self.values, self.strata = self.values[indices], self.strata[indices]
        self.cells = self.cells[indices]

    def find_least_misfit(self, logits: Array, indices: Array) -> float:
        """Measures the misfit of held-out logits at their best scale."""
        return self.misfit(self.find_best_scale(logits, indices) * logits, indices)

    def find_best_scale(self, logits: Array, indices: Array) -> float:
        """Finds the factor that calibrates held-out logits: for classes, 1 / temperature."""
        if not len(indices):
            return 1.0
        return find_scale(lambda factor: self.misfit(factor * logits, indices))


class Classes(Targets):
    route, headline = CLASSIFY, "accuracy"
    Holdout = ClassHoldout
    usual_weights: ClassVar = {1: (1.4,), 2: (0.8, 0.7)}

    def __init__(self, labels: Sequence[str], name: str = "value") -> None:
        self.names = names = tuple(order_labels(labels))
        if len(names) < 2:
            raise InputError(
                f"The only label is {quote_value(list(names))}. "
                "A classifier needs examples of at least two."
            )
        if len(names) > MAX_CLASSES or (len(labels) > 20 and len(names) > 0.8 * len(labels)):
            raise InputError(
                f"{len(labels):,} items have {len(names):,} different labels, such as "
                f"{quote_value(list(names[:4]))}. These look like measurements or ids, not "
                "classes. Name the column of classes with --label."
            )
        places = {label: place for place, label in enumerate(names)}
        self.cells = np.array(labels, object)
        self.values = self.strata = np.array([places[label] for label in labels], np.int64)

    def renumber(self, names: Sequence[str]) -> None:
        self.values = np.array([names.index(name) for name in self.names])[self.values]
        self.names = tuple(names)

    def make_loss(self, indices: Array, smoothing: float, balance: float = 0.5) -> Loss:
        """Makes a cross-entropy with label smoothing, in which rare classes weigh more."""
        weights = torch.tensor(weigh_classes(self.values[indices], len(self.names), balance))

        def error(logits: Tensor, targets: Tensor) -> Tensor:
            losses = cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
            return (losses * weights.to(targets.device, torch.float32)[targets]).mean()

        return error

    def make_ridge_targets(self, indices: Array, balance: float) -> tuple[Floats, Floats]:
        classes = self.values[indices]
        one_hot = (classes[:, None] == np.arange(len(self.names))).astype(np.float64)
        return one_hot, weigh_classes(classes, len(self.names), balance)[classes]

    def misfit(self, logits: Array, indices: Array) -> float:
        return sum_log_loss(logits, self.values[indices])

    def error(self, logits: Array, indices: Array) -> float:
        return float((logits.argmax(1) != self.values[indices]).mean())

    def answer(self, logits: Array, indices: Array, scale: float) -> tuple[Fields, LabelRows]:
        shares = softmax(scale * logits, axis=1)
        rows = LabelRows(self.names, self.values[indices], shares.argmax(1), shares)
        return {"temperature": 1 / scale}, rows


class Numbers(Targets):
    """One number for each item. The network learns them as z-scores."""

    route, headline = REGRESS, "rmse"
    Holdout = ValueHoldout
    usual_weights: ClassVar = {1: (1.0,), 2: (0.5, 0.5)}

    def __init__(self, labels: Sequence[str], name: str = "value") -> None:
        self.names, self.cells = (name,), np.array(labels, object)
        self.truth = parse_targets(labels)
        self.mean, self.std = float(self.truth.mean()), float(self.truth.std())
        if np.ptp(self.truth) == 0:
            raise InputError(
                f"Every target is {self.truth[0]:g}. Name another column with --target."
            )
        self.values = ((self.truth - self.mean) / self.std).astype(np.float32)[:, None]
        count = min(MOST_STRATA, max(1, len(labels) // STRATUM_ITEMS))
        edges = np.quantile(self.truth, np.arange(1, count) / count)
        self.strata = np.unique(np.searchsorted(edges, self.truth), return_inverse=True)[1]

    def keep(self, indices: Array) -> None:
        super().keep(indices)
        self.truth = self.truth[indices]

    def make_loss(self, indices: Array, smoothing: float, balance: float = 0.5) -> Loss:
        return lambda logits, targets: mse_loss(logits.float(), targets)

    def make_ridge_targets(self, indices: Array, balance: float) -> tuple[Floats, Floats]:
        return self.values[indices].astype(np.float64), np.ones(len(indices))

    def misfit(self, logits: Array, indices: Array) -> float:
        if not len(indices):
            return 0.0
        squares = np.square(logits.astype(np.float64) - self.values[indices])
        return float(len(indices) / 2 * np.log(squares.mean() + 1e-12))

    def error(self, logits: Array, indices: Array) -> float:
        return self.std * float(np.sqrt(np.square(logits - self.values[indices]).mean()))

    def score_epoch(self, logits: Array, indices: Array) -> dict[str, float]:
        return {"rmse": self.error(logits, indices)}

    def answer(self, logits: Array, indices: Array, scale: float) -> tuple[Fields, NumberRows]:
        low, high = (self.bound(each) for each in (self.truth.min(), self.truth.max()))
        if low is None and self.truth.min() >= 0:
            low = 0.0
        target = Target(mean=self.mean, std=self.std * scale, low=low, high=high)
        truth = self.truth[indices]
        values = (target.mean + target.std * logits[:, 0].astype(np.float64)).clip(*target.bounds)
        if len(indices):
            target = target.model_copy(update={"errors": interval_errors(values, truth)})
        return {"target": target}, tabulate_numbers(truth, values, target)

    def bound(self, extreme: float) -> float | None:
        """Returns `extreme` if many targets pile up on it, as on a rating's top mark."""
        count = np.count_nonzero(self.truth == extreme)
        return float(extreme) if count >= max(3, PILED_SHARE * len(self.truth)) else None


def interval_errors(values: Floats, truth: Floats) -> tuple[tuple[float, float, float], ...]:
    """Finds `Target.errors`, by split conformal prediction in each band of predicted values."""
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


class LabelSets(Targets):
    route, headline = CLASSIFY, "macro_f1"
    Holdout = ClassHoldout
    multi_label = True
    usual_weights: ClassVar = {1: (1.2,), 2: (0.7, 0.6)}

    def __init__(self, labels: Sequence[str], name: str = "value") -> None:
        sets = list(map(split_labels, labels))
        spelled = iter(unify((label for each in sets for label in each), progress.print))
        sets = [[next(spelled) for _ in each] for each in sets]
        self.names = tuple(order_labels(label for each in sets for label in each))
        count = len(self.names)
        if count < 2:
            raise InputError(
                f"The only labels are {quote_value(list(self.names))}. "
                "--multi-label needs at least two."
            )
        if count > MAX_CLASSES or count * len(sets) > MOST_CELLS or 20 < len(sets) < count:
            raise InputError(
                f"{len(sets):,} items have {count:,} different labels, such as "
                f"{quote_value(self.names[:4])}: too many. Name the column of labels with --label."
            )
        self.cells = np.array(list(map(join_labels, sets)), object)
        self.values = mark_labels(sets, self.names)
        # An item goes with its rarest label, so that a split leaves none of those out.
        rarity = self.values * (1 / self.values.sum(0, dtype=np.float32))
        rarest = np.where(self.values.any(1), rarity.argmax(1), -1)
        self.strata = np.unique(rarest, return_inverse=True)[1]

    def renumber(self, names: Sequence[str]) -> None:
        values = np.zeros((len(self.values), len(names)), bool)
        values[:, [names.index(name) for name in self.names]] = self.values
        self.names, self.values = tuple(names), values

    def make_loss(self, indices: Array, smoothing: float, balance: float = 0.5) -> Loss:
        """Makes a binary cross-entropy in which a rare label's items weigh more.

        Adding the weight's log keeps the logits calibrated.
        """
        having = self.values[indices].sum(0) + 1
        weights = torch.tensor(((len(indices) + 2 - having) / having) ** balance).float()

        def error(logits: Tensor, targets: Tensor) -> Tensor:
            own = weights.to(logits.device)
            total = binary_cross_entropy_with_logits(
                logits.float() + own.log(), targets.float(), pos_weight=own, reduction="sum"
            )
            return total / len(logits)

        return error

    def make_ridge_targets(self, indices: Array, balance: float) -> tuple[Floats, Floats]:
        return self.values[indices] - 0.5, np.ones(len(indices))

    def misfit(self, logits: Array, indices: Array) -> float:
        """Sums the negative log-likelihood, with half an item's doubt, as for classes."""
        margins = np.where(self.values[indices], logits, -logits).astype(np.float64)
        doubt = 0.5 / (len(indices) + 1)
        return float(-(log_expit(margins) - doubt * margins).sum())

    def error(self, logits: Array, indices: Array) -> float:
        return 1 - macro_f1(self.answer(logits, indices, 1)[1])

    def answer(self, logits: Array, indices: Array, scale: float) -> tuple[Fields, LabelRows]:
        shares, truth = expit((scale * logits).astype(np.float64)), self.values[indices]
        thresholds = np.array(list(map(best_threshold, shares.T, truth.T)))
        fields = {"temperature": 1 / scale, "thresholds": tuple(thresholds.round(2).tolist())}
        return fields, LabelRows(self.names, truth, shares >= thresholds)


def best_threshold(shares: Floats, truth: Array) -> float:
    """Finds a label's threshold with the best expected F1; of equal ones, the nearest to 0.5.

    A rare label has too few validation items to choose by. The model's own probabilities say how
    many hits to expect too, and they count for more the fewer those items are.
    """
    trust = truth.sum() / (truth.sum() + TRUSTED_ITEMS)
    expected = trust * truth + (1 - trust) * shares
    chosen = shares >= THRESHOLDS[:, None]
    f1 = 2 * (chosen @ expected) / (chosen.sum(1) + expected.sum() + 1e-9)
    return float(THRESHOLDS[(f1 - 1e-6 * np.abs(THRESHOLDS - 0.5)).argmax()])
