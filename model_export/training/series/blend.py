"""Weighs the encoder against the filter bank, and calibrates their sum."""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from seqserve.core.arrays import Array

from ...models.series_classifier import SeriesClassifier
from ..classes import stratified_split
from ..targets import Targets
from .bank import Ridge, draw_groups, fit_ridge, measure
from .config import SeriesTraining
from .data import ScaledSeries

MOST_ITEMS = 2500  # in a ridge fit, whose time grows with their cube
MOST_STEPS = 4_000_000
USUAL_SPREAD = 0.4  # how far (as a log) a data set's weights tend to lie from the usual ones
LONE_WEIGHT = 5.0  # of ridge scores, where no class has two items to calibrate them on
DECISIVE_ITEMS = 200  # this many validation items can show that the bank adds nothing


def fit_weights(parts: list[Array], targets: Targets, indices: Array) -> Array:
    """One weight for each part's logits. A few validation items move them only a little."""
    usual = np.log(targets.usual_weights[len(parts)])
    stacked = np.stack(parts, -1)

    def loss(logs: Array) -> float:
        doubt = np.square((logs - usual) / USUAL_SPREAD).sum() / 2
        return targets.misfit(stacked @ np.exp(logs), indices) + float(doubt)

    return np.asarray(np.exp(minimize(loss, usual, bounds=[(-8, 4)] * len(parts)).x))


class BankFit:
    """A drawn bank's rates, and the head that was last fitted on them."""

    ridge: Ridge

    def __init__(
        self,
        network: SeriesClassifier,
        data: ScaledSeries,
        targets: Targets,
        training: Array,
        config: SeriesTraining,
    ) -> None:
        assert network.bank
        self.bank, self.differences = network.bank, network.differences
        self.data, self.targets, self.config = data, targets, config
        draw_groups(self.bank.groups, self.differences, data, training, config.seed)
        self.known: dict[int, Tensor] = {}
        self.fit(training)

    def rates(self, indices: Array) -> Tensor:
        new, width = np.setdiff1d(indices, list(self.known)), self.bank.head.in_features
        rates = measure(self.bank.rates, width, self.differences, self.data, new)
        self.known.update(zip(new.tolist(), rates, strict=True))
        return torch.stack([self.known[index] for index in indices]) if len(indices) else rates

    def logits(self, indices: Array) -> Array:
        return self.ridge(self.rates(indices)).numpy()

    def fit(self, indices: Array) -> None:
        """The scores are calibrated on leave-one-out answers."""
        targets, config = self.targets, self.config
        share = min(1, MOST_ITEMS / len(indices), MOST_STEPS / self.data.lengths[indices].sum())
        indices = indices[stratified_split(targets.strata[indices], 1 - share, config.seed)[0]]
        ridge = fit_ridge(self.rates(indices), *targets.least_squares(indices, config.balance))
        # Leaving out a class's only item says nothing about the fit that has it.
        strata = targets.strata[indices]
        shared = np.bincount(strata)[strata] > 1
        weight = targets.best_scale(ridge.left_out.numpy()[shared], indices[shared])
        self.ridge = ridge.scaled(weight if shared.any() else LONE_WEIGHT)

    def install(self, weight: float) -> None:
        ridge = self.ridge.scaled(weight)
        self.bank.head.weight.copy_(ridge.weight)
        self.bank.head.bias.copy_(ridge.bias)


def bank_adds_nothing(alone: Array, blended: Array, targets: Targets, indices: Array) -> bool:
    """Whether there is enough evidence that the bank costs time and prevents no mistake."""
    if len(indices) < DECISIVE_ITEMS:
        return False
    return targets.error(alone, indices) <= targets.error(blended, indices)
