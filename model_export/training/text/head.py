"""Linear heads on frozen features: for a start, for few examples, and for `audit`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from seqserve.core.arrays import Array

from ..targets import Loss, Targets

PENALTY = 0.05  # on the squared weights, beside the loss summed over items
FOLDS = 5


@torch.enable_grad()
def fit_head(head: nn.Linear, features: Tensor, targets: Tensor, error: Loss) -> None:
    """By L-BFGS, on features that are centred and scaled to a mean length of 1."""
    centre = features.mean(0)
    spread = (features - centre).norm(dim=1).mean().clamp(min=1e-6)
    inputs = (features - centre) / spread
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)

    def loss(weight: Tensor, bias: Tensor) -> Tensor:
        logits = nn.functional.linear(inputs, weight, bias)
        return len(inputs) * error(logits, targets) + PENALTY * weight.square().sum()

    # A bias has the gradient of a feature of length 1, and most features are far shorter.
    bias_scale = features.shape[1] ** -0.25
    optimizer = torch.optim.LBFGS(
        head.parameters(), max_iter=50, history_size=10, line_search_fn="strong_wolfe"
    )

    def step() -> Tensor:
        optimizer.zero_grad()
        torch.autograd.backward(total := loss(head.weight, bias_scale * head.bias))
        return total

    optimizer.step(step)
    with torch.no_grad():
        head.weight.div_(spread)
        head.bias.mul_(bias_scale).sub_(head.weight @ centre)


def out_of_fold(features: Tensor, values: Array, targets: Targets, folds: Sequence[Array]) -> Array:
    """Logits [items, outputs]. Each fold's come from a head fitted on all other rows.

    `features` and `values` may have further rows after the items', which every fit uses.
    """
    head = nn.Linear(features.shape[1], len(targets.names))
    error = plain_loss(targets)
    logits = np.zeros((len(targets.values), len(targets.names)), np.float32)
    for fold in folds:
        others = np.delete(np.arange(len(features)), fold)
        fit_head(head, features[others], torch.tensor(values[others]), error)
        logits[fold] = head(features[fold]).detach().numpy()
    return logits


def plain_loss(targets: Targets) -> Loss:
    return targets.loss(np.arange(len(targets.values)), smoothing=0, balance=0)
