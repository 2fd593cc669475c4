"""Weighs the encoder against the filter bank, and calibrates their sum."""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from seqserve.data.arrays import Array

from ...models.series_classifier import SeriesClassifier
from ..classes import class_weights, fit_temperature, smoothed_log_loss, stratified_split
from .bank import Ridge, draw_bank, fit_ridge, measure_rates
from .config import SeriesTraining
from .data import ScaledSeries

MOST_ITEMS = 2500  # in a ridge fit, whose time grows with their cube
MOST_STEPS = 4_000_000
# The usual weights of the two sets of logits, and how far (as a log) a set tends to differ.
USUAL_WEIGHTS, USUAL_SPREAD = (0.8, 0.7), 0.4
USUAL_ALONE = 1.4
LONE_WEIGHT = 5.0  # of ridge scores, where no class has two items to calibrate them on
DECISIVE_ITEMS = 200  # this many validation items can show that the bank adds nothing


def fit_weights(parts: list[Array], targets: Array) -> Array:
    """One weight for each part's logits. A few validation items move them only a little."""
    usual = np.log(USUAL_WEIGHTS if len(parts) == 2 else [USUAL_ALONE])
    stacked = np.stack(parts, -1)

    def loss(logs: Array) -> float:
        doubt = np.square((logs - usual) / USUAL_SPREAD).sum() / 2
        return smoothed_log_loss(stacked @ np.exp(logs), targets) + float(doubt)

    return np.asarray(np.exp(minimize(loss, usual, bounds=[(-8, 4)] * len(parts)).x))


class BankFit:
    """A drawn bank's rates, and the head that was last fitted on them."""

    ridge: Ridge

    def __init__(
        self, network: SeriesClassifier, data: ScaledSeries, training: Array, config: SeriesTraining
    ) -> None:
        assert network.bank
        self.bank, self.differences = network.bank, network.differences
        self.data, self.config = data, config
        draw_bank(self.bank, self.differences, data, training, config.seed)
        self.known: dict[int, Tensor] = {}
        self.fit(training)

    def rates(self, indices: Array) -> Tensor:
        new = np.setdiff1d(indices, list(self.known))
        rates = measure_rates(self.bank, self.differences, self.data, new)
        self.known.update(zip(new.tolist(), rates, strict=True))
        return torch.stack([self.known[index] for index in indices]) if len(indices) else rates

    def logits(self, indices: Array) -> Array:
        return self.ridge(self.rates(indices)).numpy()

    def fit(self, indices: Array) -> None:
        """The scores are calibrated on leave-one-out answers."""
        data = self.data
        share = min(1, MOST_ITEMS / len(indices), MOST_STEPS / data.lengths[indices].sum())
        indices = indices[stratified_split(data.targets[indices], 1 - share, self.config.seed)[0]]
        targets = data.targets[indices]
        weights = class_weights(targets, self.bank.head.out_features, self.config.balance)
        ridge = fit_ridge(self.rates(indices), targets, weights)
        # Leaving out a class's only item says nothing about the fit that has it.
        shared = np.bincount(targets)[targets] > 1
        temperature = fit_temperature(ridge.left_out.numpy()[shared], targets[shared])
        self.ridge = ridge.scaled(1 / temperature if shared.any() else LONE_WEIGHT)

    def install(self, weight: float) -> None:
        ridge = self.ridge.scaled(weight)
        self.bank.head.weight.copy_(ridge.weight)
        self.bank.head.bias.copy_(ridge.bias)


def bank_adds_nothing(alone: Array, blended: Array, targets: Array) -> bool:
    """Whether there is enough evidence that the bank costs time and prevents no mistake."""
    right = [np.count_nonzero(each.argmax(1) == targets) for each in (alone, blended)]
    return len(targets) >= DECISIVE_ITEMS and bool(right[0] >= right[1])
