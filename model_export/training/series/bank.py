"""Draws a filter bank, and fits its linear head by ridge regression."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from seqserve.core.arrays import Array, Floats

from ...models.filter_bank import TAPS, THRESHOLDS, Filters
from ...models.layout import real_tokens
from ...models.stems import Differences
from ..batching import Batch
from .data import ScaledSeries

SAMPLED_ITEMS, SAMPLED_STEPS = 24, 512  # for the thresholds
RAMP = 0.1  # of a response's interquartile range
LEVEL_SHARE = 0.25  # of the filters; the others sum to zero, and so ignore the level
MOST_MIXED = 9  # channels in one filter
CHUNK_STEPS = 2048  # a chunk's responses stay in the cache
PENALTIES = np.geomspace(1e-3, 10, 13)
INTERCEPT = 100.0  # a constant feature this large is hardly penalised


def draw_weights(filters: int, channels: int, rng: np.random.Generator) -> Tensor:
    """[filters, 2 * channels, taps]. Each reads a few channels' values, or their differences."""
    weights = rng.normal(size=(filters, 2, channels, TAPS))
    centred = rng.random(filters) >= LEVEL_SHARE
    weights[centred] -= weights[centred].mean(-1, keepdims=True)
    counts = (min(channels, MOST_MIXED) + 1) ** rng.random((filters, 1))
    ranks = rng.random((filters, channels)).argsort(1)
    weights *= (ranks < counts.astype(int))[:, None, :, None]
    weights[0::2, 0] = weights[1::2, 1] = 0
    return torch.tensor(weights, dtype=torch.float32).flatten(1, 2)


def draw_filters(group: Filters, x: Tensor, lengths: Tensor, rng: np.random.Generator) -> None:
    """Random weights, with thresholds at random quantiles of their responses to x."""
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


def measure(
    features: Callable[[Tensor, Tensor], Tensor],
    width: int,
    differences: Differences,
    data: ScaledSeries,
    indices: Array,
) -> Tensor:
    """[indices, width]: a bank's rates or a signature, for each of these items."""

    def of_batch(batch: Batch) -> Tensor:
        return features(differences(batch["values"]), batch["lengths"])

    return data.apply(of_batch, indices, width, CHUNK_STEPS)


@dataclass(frozen=True)
class Ridge:
    weight: Tensor  # [classes, rates]
    bias: Tensor
    left_out: Tensor  # [items, classes]: each item's scores from a fit without it

    def __call__(self, rates: Tensor) -> Tensor:
        return torch.nn.functional.linear(rates, self.weight, self.bias)

    def scaled(self, factor: float) -> "Ridge":
        return Ridge(self.weight * factor, self.bias * factor, self.left_out * factor)


def fit_ridge(rates: Tensor, targets: Floats, weights: Floats) -> Ridge:
    """Onto `targets` [items, outputs], with the penalty whose leave-one-out error is least.

    `weights` are [items]. One eigendecomposition of [items, items] serves every penalty.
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
