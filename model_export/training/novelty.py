"""Fits a novelty detector, and calibrates it on items that the fit has not seen."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from seqserve.core.arrays import Array

from ..models.filters import NoveltyDetector

SHRINKAGE = 0.1  # of the mean variance within a group, added in every direction
LEAST_VARIANCE = 0.002  # of the total, for groups of one item or of equal ones
QUANTILES = 101
FALSE_ALARMS = 0.01  # the most, as a share of the validation items


@torch.no_grad()
def fit_detector(features: Tensor, groups: Array, shrinkage: float = SHRINKAGE) -> NoveltyDetector:
    """Fits a Gaussian to each group of `features` [items, width], all with the same covariance."""
    x = features.double()
    centre, spread = x.mean(0), x.std(0, correction=0)
    scale = 1 / (spread + 0.1 * spread.median() + 1e-3)
    x = (x - centre) * scale
    _, places, counts = map(
        torch.tensor, np.unique(groups, return_inverse=True, return_counts=True)
    )
    means = x.new_zeros(len(counts), x.shape[1]).index_add_(0, places, x) / counts[:, None]
    residuals = x - means[places]
    variances, directions = torch.linalg.eigh(residuals.T @ residuals / len(x))
    variances = variances.clamp(min=0) + shrinkage * variances.mean() + LEAST_VARIANCE
    whitening = directions / variances.sqrt()
    prototypes = means @ whitening

    detector = NoveltyDetector(x.shape[1], len(prototypes))
    detector.whiten.weight.copy_(whitening.T * scale)
    detector.whiten.bias.copy_(-(centre * scale) @ whitening)
    detector.prototypes.weight.copy_(-2 * prototypes)
    detector.prototypes.bias.copy_(prototypes.square().sum(1))
    return detector


@torch.no_grad()
def fit_novelty(
    features: Tensor,
    groups: Array,
    folds: Sequence[Array],
    margin: float,
    shrinkage: float = SHRINKAGE,
    false_alarms: float = FALSE_ALARMS,
) -> tuple[NoveltyDetector, tuple[float, ...]]:
    """Fits a detector, and gives the quantiles for its contract's `novelty`.

    Each fold's items are measured by a fit without them. The warning starts beyond nearly all of
    those distances, and at no less than `margin` times the median one: items that were collected
    together lie far closer than another day's will.
    """
    held = []
    for fold in folds:
        others = np.delete(np.arange(len(groups)), fold)
        detector = fit_detector(features[others], groups[others], shrinkage)
        held.append(detector(features[fold])[:, 0])
    squares = torch.cat(held).double().numpy()
    nearly_all = np.quantile(squares, 1 - false_alarms, method="higher")
    threshold = float(max(nearly_all, margin**2 * np.median(squares), 1.0))

    if len(folds) > 1:  # one large fold stays out, since a fit on more items sees all as nearer
        detector = fit_detector(features, groups, shrinkage)
    for weights in (detector.total.weight, *detector.prototypes.parameters()):
        weights /= threshold
    quantiles = np.quantile(squares / threshold, np.linspace(0, 1, QUANTILES))
    return detector, tuple(quantiles.tolist())
