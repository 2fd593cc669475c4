"""What is fitted on fixed features: a linear head, a ridge regression and a novelty detector."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqserve.core.arrays import Array, Floats

from ..models.filters import NoveltyDetector
from .targets import Targets

PENALTY = 0.05  # on a head's squared weights, beside the loss summed over items
RIDGE_PENALTIES = np.geomspace(1e-3, 10, 13)
INTERCEPT = 100.0  # a constant feature this large is hardly penalised
LEAST_VARIANCE = 0.002  # of the total, for groups of one item or of equal ones
QUANTILES = 101


@torch.enable_grad()
def fit_by_lbfgs(
    head: nn.Linear,
    features: Tensor,
    spread: Tensor,
    compute_loss: Callable[[Tensor], Tensor],
    bias_scale: float = 1.0,
    **limits: Any,
) -> None:
    """Minimizes a loss of the head's logits, from zero weights and the bias that it has.

    The fit sees the features centred and divided by `spread`. The head then takes them as they are.
    """
    centre = features.mean(0)
    inputs = (features - centre) / spread
    nn.init.zeros_(head.weight)
    optimizer = torch.optim.LBFGS(head.parameters(), line_search_fn="strong_wolfe", **limits)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss(nn.functional.linear(inputs, head.weight, bias_scale * head.bias))
        torch.autograd.backward(loss)
        return loss

    optimizer.step(step)
    with torch.no_grad():
        head.bias.mul_(bias_scale).sub_(head.weight.div_(spread) @ centre)


def fit_head(head: nn.Linear, features: Tensor, values: Array, targets: Targets) -> None:
    """Fits `head` to `values`, on features that are scaled together to a mean length of 1."""
    wanted, error = torch.tensor(values), targets.make_plain_loss()

    def compute_loss(logits: Tensor) -> Tensor:
        return len(logits) * error(logits, wanted) + PENALTY * head.weight.square().sum()

    spread = (features - features.mean(0)).norm(dim=1).mean().clamp(min=1e-6)
    # A bias has the gradient of a feature of length 1, and most features are far shorter.
    bias_scale = features.shape[1] ** -0.25
    nn.init.zeros_(head.bias)
    fit_by_lbfgs(head, features, spread, compute_loss, bias_scale, max_iter=50, history_size=10)


def predict_out_of_fold(
    features: Tensor, values: Array, targets: Targets, folds: Sequence[Array]
) -> Array:
    """Gives logits [items, outputs]. Each fold's come from a head fitted on all other rows.

    `features` and `values` may have further rows after the items', which every fit uses.
    """
    head = nn.Linear(features.shape[1], len(targets.names))
    logits = np.zeros((len(targets.values), len(targets.names)), np.float32)
    for fold in folds:
        others = np.delete(np.arange(len(features)), fold)
        fit_head(head, features[others], values[others], targets)
        logits[fold] = head(features[fold]).detach().numpy()
    return logits


@torch.no_grad()
def fit_ridge(head: nn.Linear, features: Tensor, targets: Floats, weights: Floats) -> Array:
    """Fits `head` with the best penalty. Gives each item's scores from a fit without it.

    `targets` are [items, outputs] and `weights` [items]. One eigendecomposition of
    [items, items] serves every penalty.
    """
    centre, spread = features.mean(0), features.std(0, correction=0)
    scale = 1 / ((spread + 0.1 * spread.mean() + 1e-3) * features.shape[1] ** 0.5)
    roots = torch.tensor(weights).sqrt()[:, None]  # float64 from here
    x = (features - centre) * scale * roots
    wanted = torch.tensor(targets) * roots
    eigenvalues, vectors = torch.linalg.eigh(x @ x.T + INTERCEPT * roots * roots.T)
    turned, squares = vectors.T @ wanted, vectors.square()

    def solve(penalty: float) -> tuple[Tensor, Tensor]:
        """Gives the dual coefficients, and the leave-one-out residuals."""
        inverse = 1 / (eigenvalues[:, None] + penalty)
        dual = vectors @ (turned * inverse)
        return dual, dual / (squares @ inverse)

    dual, residuals = min(map(solve, RIDGE_PENALTIES), key=lambda fit: float(fit[1].square().sum()))
    weight = dual.T @ x * scale
    head.weight.copy_(weight)
    head.bias.copy_(INTERCEPT * (dual * roots).sum(0) - weight @ centre.double())
    return np.asarray(((wanted - residuals) / roots).float())


@torch.no_grad()
def fit_detector(features: Tensor, groups: Array, shrinkage: float) -> NoveltyDetector:
    """Fits a Gaussian to each group of `features` [items, width], all with the same covariance.

    `shrinkage` times the mean variance within a group is added in every direction.
    """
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
    shrinkage: float,
    false_alarms: float,
) -> tuple[NoveltyDetector, tuple[float, ...]]:
    """Fits a detector, and gives the quantiles for its contract's `novelty`.

    Each fold's items are measured by a fit without them. The warning starts beyond all but
    `false_alarms` of those distances, and at no less than `margin` times the median one: items
    that were collected together lie far closer than another day's will.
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
