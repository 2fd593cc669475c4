"""Linear heads on frozen features: a text model's own, and those that `audit` judges labels by."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from seqserve.core.arrays import Array
from seqserve.encoder.text import TextInput

from ...models.text import TextClassifier
from ..targets import Targets
from .objective import embed_in_torch, encode_texts

PENALTY = 0.05  # on the squared weights, beside the loss summed over items
WORD_BREAK = re.compile(r"[_\-./]+|(?<=[a-z])(?=[A-Z])")
NAMED_ITEMS = 50  # for each label; beside more, its name makes no difference


@torch.enable_grad()
def fit_head(head: nn.Linear, features: Tensor, values: Array, targets: Targets) -> None:
    """Fits `head` to `values` by L-BFGS, on features centred and scaled to a mean length of 1."""
    error = targets.loss(np.arange(len(targets.values)), smoothing=0, balance=0)
    wanted = torch.tensor(values)
    centre = features.mean(0)
    spread = (features - centre).norm(dim=1).mean().clamp(min=1e-6)
    inputs = (features - centre) / spread
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)

    def loss(weight: Tensor, bias: Tensor) -> Tensor:
        logits = nn.functional.linear(inputs, weight, bias)
        return len(inputs) * error(logits, wanted) + PENALTY * weight.square().sum()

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


class FrozenHead:
    """A head on a frozen encoder's `features`, with out-of-fold `logits` for the `held` items.

    Each label's name serves as one more example of it, where that lowers the loss on those items:
    `card_lost` says as much as an example, and `3` nothing.
    """

    def __init__(
        self,
        network: TextClassifier,
        task: TextInput,
        features: Tensor,
        targets: Targets,
        folds: Sequence[Array],
    ) -> None:
        self.head, self.targets, count = network.head, targets, len(targets.names)
        self.held = held = np.sort(np.concatenate([np.zeros(0, int), *folds]))
        choices = [(features, targets.values)]
        if targets.serves == "classifier" and len(features) <= NAMED_ITEMS * count:
            names = [WORD_BREAK.sub(" ", name).strip() or name for name in targets.names]
            own = np.eye(count, dtype=bool) if targets.multi_label else np.arange(count)
            named = embed_in_torch(network, encode_texts(task, names, own), np.arange(count)).mean
            choices.append((torch.cat([features, named]), np.concatenate([targets.values, own])))
        tried = [predict_out_of_fold(*choice, targets, folds) for choice in choices]
        if len(held):
            best = int(np.argmin([targets.least_misfit(each[held], held) for each in tried]))
        else:
            best = -all(len(name) > 2 and name[-1].isalpha() for name in targets.names)
        (self.features, self.values), self.logits = choices[best], tried[best]

    def install(self, without: Array) -> None:
        """Fits the network's own head, on all but these items."""
        others = np.delete(np.arange(len(self.features)), without)
        fit_head(self.head, self.features[others], self.values[others], self.targets)
