"""A series model's random filters: the bank and its ridge head, its blend with the encoder, and
the novelty detector.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor, nn

from seqserve.core.arrays import Array, Floats

from ...models.blocks import real_tokens
from ...models.filters import TAPS, THRESHOLDS, Filters, Signature
from ...models.series import SeriesClassifier
from ...models.stems import Differences
from ..loop import Batch
from ..novelty import fit_novelty
from ..splits import stratified_folds, stratified_sample
from ..targets import Targets
from .config import SeriesTraining, usual_steps
from .data import ScaledSeries, SeriesData

SAMPLED_ITEMS, SAMPLED_STEPS = 24, 512  # for the thresholds
RAMP = 0.1  # of a response's interquartile range
LEVEL_SHARE = 0.25  # of the filters; the others sum to zero, and so ignore the level
USED_TAPS = 4  # of a filter's taps on one channel; all nine are no more accurate
MOST_MIXED = 9  # channels in one filter
CHUNK_STEPS = 2048  # a chunk's responses stay in the cache
PENALTIES = np.geomspace(1e-3, 10, 13)
INTERCEPT = 100.0  # a constant feature this large is hardly penalised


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
    groups: nn.ModuleList, differences: Differences, data: ScaledSeries, indices: Array, seed: int
) -> None:
    rng = np.random.default_rng(seed)
    for group in cast(list[Filters], groups):
        batch = data.batch(rng.choice(indices, SAMPLED_ITEMS))
        draw_filters(group, differences(batch["values"]), batch["lengths"], rng)


def measure_features(
    features: Callable[[Tensor, Tensor], Tensor],
    width: int,
    differences: Differences,
    data: ScaledSeries,
    indices: Array,
) -> Tensor:
    """Computes a bank's rates or a signature [indices, width] for these items."""

    def measure_batch(batch: Batch) -> Tensor:
        return features(differences(batch["values"]), batch["lengths"])

    return data.apply(measure_batch, indices, width, CHUNK_STEPS)


@dataclass(frozen=True)
class Ridge:
    weight: Tensor  # [classes, rates]
    bias: Tensor
    left_out: Tensor  # [items, classes]: each item's scores from a fit without it

    def __call__(self, rates: Tensor) -> Tensor:
        return torch.nn.functional.linear(rates, self.weight, self.bias)

    def multiply_by(self, factor: float) -> "Ridge":
        return Ridge(self.weight * factor, self.bias * factor, self.left_out * factor)


def fit_ridge(rates: Tensor, targets: Floats, weights: Floats) -> Ridge:
    """Fits a ridge regression, with the penalty whose leave-one-out error is least.

    `targets` are [items, outputs] and `weights` [items]. One eigendecomposition of
    [items, items] serves every penalty.
    """
    centre, spread = rates.mean(0), rates.std(0, correction=0)
    scale = 1 / ((spread + 0.1 * spread.mean() + 1e-3) * rates.shape[1] ** 0.5)
    roots = torch.tensor(weights).sqrt()[:, None]  # float64 from here
    x = (rates - centre) * scale * roots
    wanted = torch.tensor(targets) * roots
    eigenvalues, vectors = torch.linalg.eigh(x @ x.T + INTERCEPT * roots * roots.T)
    turned, squares = vectors.T @ wanted, vectors.square()

    def solve(penalty: float) -> tuple[Tensor, Tensor]:
        """The dual coefficients, and the leave-one-out residuals."""
        inverse = 1 / (eigenvalues[:, None] + penalty)
        dual = vectors @ (turned * inverse)
        return dual, dual / (squares @ inverse)

    dual, residuals = min(map(solve, PENALTIES), key=lambda fit: float(fit[1].square().sum()))
    weight = dual.T @ x * scale
    bias = INTERCEPT * (dual * roots).sum(0) - weight @ centre.double()
    return Ridge(weight.float(), bias.float(), ((wanted - residuals) / roots).float())


RIDGE_ITEMS = 2500  # in a ridge fit, whose time grows with their cube
RIDGE_STEPS = 4_000_000
USUAL_SPREAD = 0.4  # how far (as a log) a data set's weights tend to lie from the usual ones
LONE_WEIGHT = 5.0  # of ridge scores, where no class has two items to calibrate them on
DECISIVE_ITEMS = 200  # this many validation items can show that the bank adds nothing


def fit_weights(parts: list[Array], targets: Targets, indices: Array) -> Array:
    """Fits one weight for each part's logits. A few validation items move them only a little."""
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
        data: SeriesData,
        scaled: ScaledSeries,
        training: Array,
        config: SeriesTraining,
    ) -> None:
        assert network.bank
        self.bank, self.differences = network.bank, network.differences
        self.data, self.targets, self.config = scaled, data.targets, config
        self.copies = data.copies
        draw_groups(self.bank.groups, self.differences, scaled, training, config.seed)
        self.known: dict[int, Tensor] = {}
        self.fit(training)

    def rates(self, indices: Array) -> Tensor:
        new, width = np.setdiff1d(indices, list(self.known)), self.bank.head.in_features
        rates = measure_features(self.bank.rates, width, self.differences, self.data, new)
        self.known.update(zip(new.tolist(), rates, strict=True))
        return torch.stack([self.known[index] for index in indices]) if len(indices) else rates

    def logits(self, indices: Array) -> Array:
        return self.ridge(self.rates(indices)).numpy()

    def fit(self, indices: Array) -> None:
        """Fits the head on these items, and calibrates it on leave-one-out answers."""
        targets, config = self.targets, self.config
        # An item that is left out must leave no copy behind, so each is fitted on once.
        kinds = np.column_stack([self.copies[indices], targets.values[indices]])
        indices = indices[np.sort(np.unique(kinds, axis=0, return_index=True)[1])]
        share = min(1, RIDGE_ITEMS / len(indices), RIDGE_STEPS / self.data.lengths[indices].sum())
        indices = stratified_sample(indices, targets.strata, share, config.seed)
        ridge = fit_ridge(self.rates(indices), *targets.least_squares(indices, config.balance))
        # Leaving out a class's only item says nothing about the fit that has it.
        strata = targets.strata[indices]
        shared = np.bincount(strata)[strata] > 1
        weight = targets.best_scale(ridge.left_out.numpy()[shared], indices[shared])
        self.ridge = ridge.multiply_by(weight if shared.any() else LONE_WEIGHT)

    def install(self, weight: float) -> None:
        ridge = self.ridge.multiply_by(weight)
        self.bank.head.weight.copy_(ridge.weight)
        self.bank.head.bias.copy_(ridge.bias)


def bank_adds_nothing(alone: Array, blended: Array, targets: Targets, indices: Array) -> bool:
    """Whether there is enough evidence that the bank costs time and prevents no mistake."""
    if len(indices) < DECISIVE_ITEMS:
        return False
    return targets.error(alone, indices) <= targets.error(blended, indices)


SIGNATURE_DILATIONS = 4
DETECTOR_ITEMS = 4000
DETECTOR_FOLDS = 25
ENOUGH_HELD = 200  # validation items, to need no other folds
DETECTOR_MARGIN = 2.75  # see `fit_novelty`


def add_detector(
    network: SeriesClassifier, data: SeriesData, scaled: ScaledSeries, validation: Array, seed: int
) -> tuple[float, ...]:
    """Gives the network a novelty detector, and returns the contract's `novelty`.

    It reads a signature of the raw signal that training does not touch, so any item can calibrate.
    """
    strata = data.targets.strata
    indices = stratified_sample(np.arange(len(strata)), strata, DETECTOR_ITEMS / len(strata), seed)
    widest = max(1, (usual_steps(data) - 1) / (TAPS - 1))
    dilations = np.geomspace(1, widest, SIGNATURE_DILATIONS).astype(int).tolist()
    signature = Signature(len(data.channels), dilations)
    draw_groups(signature.groups, network.differences, scaled, indices, seed + 1)
    features = measure_features(signature, signature.width, network.differences, scaled, indices)
    held = np.flatnonzero(np.isin(indices, validation))
    # Overlapping windows would vouch for each other, and the validation ones overlap no others.
    alone = len(held) >= (1 if data.window else ENOUGH_HELD)
    groups = data.copies[indices]
    if len(np.unique(groups)) < 2:  # nothing else to measure them against
        groups = indices
    folds = [held] if alone else stratified_folds(strata[indices], DETECTOR_FOLDS, seed, groups)
    detector, quantiles = fit_novelty(features, strata[indices], folds, DETECTOR_MARGIN)
    network.set_detector(signature, detector)
    return quantiles
