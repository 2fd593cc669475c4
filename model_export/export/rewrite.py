"""A copy of a network that gives its answers with less work. Only the graphs are made from it."""

from copy import deepcopy
from itertools import chain
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from ..graph.weights import BURST, PANEL, QUAD
from ..models.blocks import FeedForward
from ..models.filter_bank import THRESHOLDS, FilterBank, Filters
from ..models.forecast.chronos import ResidualMlp
from ..models.network import Network
from .calibration import Range, Ranges

NARROWEST_REWRITTEN = 512  # hidden units; only large pretrained layers have idle ones
UNIT_MULTIPLE = 64  # that a rewritten layer keeps, so that no tile is partly empty


def rewritten(network: Network, ranges: Ranges, negligible: float) -> tuple[Network, Ranges]:
    """The copy, and the ranges of its layers. It shares each tensor that it does not change.

    `negligible` is the share of a layer's strength that may be dropped with its weakest units.
    """
    shared = {id(each): each for each in chain(network.parameters(), network.buffers())}
    copy = deepcopy(network, shared)
    twins = zip(network.modules(), copy.modules(), strict=True)
    own = {twin: ranges[layer] for layer, twin in twins if layer in ranges}
    with torch.no_grad():
        for module in copy.modules():
            if isinstance(module, FilterBank):
                group_filters(module)
            elif isinstance(module, FeedForward | ResidualMlp) and module.down in own:
                own[module.down] = trim_units(module.up, module.down, own[module.down], negligible)
    return copy, own


def trim_units(up: nn.Linear, down: nn.Linear, seen: Range, negligible: float) -> Range:
    """Drops dead hidden units, and groups the others by how often they fire.

    Weight decay leaves a unit that never fires with almost no weights. After a ReLU the kernels
    skip each four neighbours that are silent, so the few busy units should lie together.
    """
    if up.out_features < NARROWEST_REWRITTEN:
        return seen
    reach = up.weight.square().sum(1) + (0 if up.bias is None else up.bias.square())
    powers = (reach * down.weight.square().sum(0)).double()
    ordered, strongest = powers.sort(descending=True)
    dead = int((ordered.flip(0).cumsum(0) <= negligible**2 * powers.sum()).sum())
    needed = max(1, len(powers) - dead)
    kept = strongest[: needed + -needed % UNIT_MULTIPLE].sort().values
    firing = torch.cat(seen.tokens).ne(0).float().mean(0)[kept]
    if firing.mean() < 0.5 and len(kept) % UNIT_MULTIPLE == 0:
        quads = kept[firing.argsort(descending=True, stable=True)].view(BURST, -1, QUAD)
        # Busy units have large weights, and a burst of them would need coarser levels.
        kept = quads.transpose(0, 1).flatten()
    elif len(kept) == len(powers):
        return seen
    up.weight, down.weight = nn.Parameter(up.weight[kept]), nn.Parameter(down.weight[:, kept])
    if up.bias is not None:
        up.bias = nn.Parameter(up.bias[kept])
    up.out_features = down.in_features = len(kept)
    return Range(seen.inputs[kept], seen.output, [each[:, kept] for each in seen.tokens])


def group_filters(bank: FilterBank) -> None:
    """Puts filters that read the same inputs side by side, and moves the head's weights along."""
    groups = cast(list[Filters], bank.groups)
    orders = torch.stack([panel_order(group.layer.weight) for group in groups])
    for group, order in zip(groups, orders, strict=True):
        group.layer.weight = nn.Parameter(group.layer.weight[order])
        group.thresholds = group.thresholds[:, order]
    by_group = bank.head.weight.unflatten(1, (len(groups), THRESHOLDS, -1))
    bank.head.weight = nn.Parameter(by_group.take_along_dim(orders[None, :, None], 3).flatten(1))


def panel_order(weight: Tensor) -> Tensor:
    """[filters, inputs, taps] -> an order in which each `PANEL` neighbours read few inputs.

    The kernel skips what no filter of a panel reads. Each panel starts with the filter that reads
    the most, and takes those that add the fewest inputs, the widest of them first.
    """
    reads = weight.ne(0).any(2).numpy()
    counts, left, order = reads.sum(1), list(range(len(reads))), []
    for place in range(len(reads)):
        if place % PANEL == 0:
            read = reads[left[counts[left].argmax()]]
        added = (reads[left] & ~read).sum(1)
        order.append(left.pop(int(np.lexsort((-counts[left], added))[0])))
        read = read | reads[order[-1]]
    return torch.tensor(order)
