"""A series model's random filters: the bank with its ridge head, and the novelty detector."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from seqserve.core.arrays import Array

from ...blocks import real_tokens
from ...models.filters import TAPS, THRESHOLDS, Filters, Signature
from ...models.series import SeriesClassifier
from ..heads import fit_novelty, fit_ridge
from ..loop import Batch
from ..splits import stratified_folds, stratified_sample
from .data import ScaledSeries, SeriesData
from .objective import SeriesTraining

SAMPLED_ITEMS, SAMPLED_STEPS = 24, 512  # for the thresholds
RAMP = 0.1  # of a response's interquartile range
LEVEL_SHARE = 0.25  # of the filters; the others sum to zero, and so ignore the level
USED_TAPS = 4  # of a filter's taps on one channel; all nine are no more accurate
MOST_MIXED = 9  # channels in one filter
CHUNK_STEPS = 2048  # a chunk's responses stay in the cache

RIDGE_ITEMS = 2500  # in a ridge fit, whose time grows with their cube
RIDGE_STEPS = 4_000_000
LONE_WEIGHT = 5.0  # of ridge scores, where no class has two items to calibrate them on

SIGNATURE_DILATIONS = 4
DETECTOR_ITEMS, DETECTOR_FOLDS = 4000, 25
ENOUGH_HELD = 200  # validation items, to need no other folds
MARGIN, SHRINKAGE, FALSE_ALARMS = 2.75, 0.1, 0.01  # see `fit_novelty`


def draw_weights(filters: int, channels: int, rng: np.random.Generator) -> Tensor:
    """Draws weights [filters, 2 * channels, taps] on a few channels' values or differences.

    The kernel skips zeros, and is fastest where neighbours have equally many.
    """
    shape = filters, 2, channels, TAPS
    used = rng.random(shape).argsort(-1) < USED_TAPS
    weights = rng.normal(size=shape) * used
    centred = rng.random(filters) >= LEVEL_SHARE
    weights[centred] -= (used * weights.sum(-1, keepdims=True) / USED_TAPS)[centred]
    counts = (min(channels, MOST_MIXED) + 1) ** np.sort(rng.random((filters, 1)), 0)
    ranks = rng.random((filters, channels)).argsort(1)
    weights *= (ranks < counts.astype(int))[:, None, :, None]
    weights[0::2, 0] = weights[1::2, 1] = 0
    return torch.tensor(weights, dtype=torch.float32).flatten(1, 2)


def draw_filters(group: Filters, x: Tensor, lengths: Tensor, rng: np.random.Generator) -> None:
    """Draws a group's weights, and sets its thresholds at random quantiles of its responses."""
    filters, inputs, _ = group.layer.weight.shape
    if group.selection is not None:
        chosen = torch.tensor(rng.choice(x.shape[2] // 2, inputs // 2, replace=False))
        group.selection.copy_(torch.cat([chosen, chosen + x.shape[2] // 2]))
    group.layer.weight.copy_(draw_weights(filters, inputs // 2, rng))
    responses = group.respond(x, lengths)[real_tokens(lengths, x.shape[1])]
    ordered = responses[rng.integers(len(responses), size=SAMPLED_STEPS)].sort(0).values
    quartiles = ordered[3 * SAMPLED_STEPS // 4] - ordered[SAMPLED_STEPS // 4]
    width = RAMP * (quartiles + 0.05 * ordered.std(0)) + 1e-3 * ordered.abs().mean(0) + 1e-4
    shares = (np.arange(THRESHOLDS)[:, None] + rng.random((THRESHOLDS, filters))) / THRESHOLDS
    quantiles = ordered.gather(0, torch.tensor(shares * SAMPLED_STEPS).long())
    group.layer.weight /= width[:, None, None]
    group.thresholds.copy_(quantiles / width - 0.5)


def draw_groups(
    groups: nn.ModuleList, network: SeriesClassifier, items: ScaledSeries, indices: Array, seed: int
) -> None:
    rng = np.random.default_rng(seed)
    for group in cast(list[Filters], groups):
        batch = items.batch(rng.choice(indices, SAMPLED_ITEMS))
        draw_filters(group, network.differences(batch["values"]), batch["lengths"], rng)


def measure_features(
    features: Callable[[Tensor, Tensor], Tensor],
    network: SeriesClassifier,
    items: ScaledSeries,
    indices: Array,
) -> Tensor:
    """Computes a bank's rates or a signature [indices, width] for these items."""

    def measure_batch(batch: Batch) -> Tensor:
        return features(network.differences(batch["values"]), batch["lengths"])

    return items.apply(measure_batch, indices, CHUNK_STEPS)


class BankFit:
    """Draws the filters of a network's bank, and fits its head."""

    def __init__(
        self, network: SeriesClassifier, items: ScaledSeries, training: Array, seed: int
    ) -> None:
        assert network.bank
        self.network, self.bank, self.items = network, network.bank, items
        self.known: dict[int, Tensor] = {}  # the rates of each item that has been measured
        draw_groups(self.bank.groups, network, items, training, seed)

    def measure_rates(self, indices: Array) -> Tensor:
        new = np.setdiff1d(indices, list(self.known))
        rates = measure_features(self.bank.rates, self.network, self.items, new)
        self.known.update(zip(new.tolist(), rates, strict=True))
        return torch.stack([self.known[index] for index in indices]) if len(indices) else rates

    def fit(self, data: SeriesData, indices: Array, config: SeriesTraining) -> None:
        """Fits the head on these items, and calibrates it on leave-one-out answers."""
        targets = data.targets
        # An item that is left out must leave no copy behind, so each is fitted on once.
        kinds = np.column_stack([data.copies[indices], targets.values[indices]])
        indices = indices[np.sort(np.unique(kinds, axis=0, return_index=True)[1])]
        share = min(1, RIDGE_ITEMS / len(indices), RIDGE_STEPS / self.items.lengths[indices].sum())
        indices = stratified_sample(indices, targets.strata, share, config.seed)
        wanted, weights = targets.make_ridge_targets(indices, config.balance)
        left_out = fit_ridge(self.bank.head, self.measure_rates(indices), wanted, weights)
        # Leaving out a class's only item says nothing about the fit that has it.
        strata = targets.strata[indices]
        shared = np.bincount(strata)[strata] > 1
        weight = targets.find_best_scale(left_out[shared], indices[shared])
        self.scale_logits(weight if shared.any() else LONE_WEIGHT)

    def scale_logits(self, factor: float) -> None:
        for weights in self.bank.head.parameters():
            weights.mul_(factor)


def add_detector(
    network: SeriesClassifier, data: SeriesData, scaled: ScaledSeries, validation: Array, seed: int
) -> tuple[float, ...]:
    """Gives the network a novelty detector, and returns the contract's `novelty`.

    It reads a signature of the raw signal that training does not touch, so any item can calibrate.
    """
    strata = data.targets.strata
    indices = stratified_sample(np.arange(len(strata)), strata, DETECTOR_ITEMS / len(strata), seed)
    widest = max(1, (data.usual_steps - 1) / (TAPS - 1))
    dilations = np.geomspace(1, widest, SIGNATURE_DILATIONS).astype(int).tolist()
    signature = Signature(len(data.channels), dilations)
    draw_groups(signature.groups, network, scaled, indices, seed + 1)
    features = measure_features(signature, network, scaled, indices)
    held = np.flatnonzero(np.isin(indices, validation))
    # Overlapping windows would vouch for each other, and the validation ones overlap no others.
    alone = len(held) >= (1 if data.window else ENOUGH_HELD)
    groups, strata = data.copies[indices], strata[indices]
    if len(np.unique(groups)) < 2:  # nothing else to measure them against
        groups = indices
    folds = [held] if alone else stratified_folds(strata, DETECTOR_FOLDS, seed, groups)
    detector, quantiles = fit_novelty(features, strata, folds, MARGIN, SHRINKAGE, FALSE_ALARMS)
    network.set_detector(signature, detector)
    return quantiles
