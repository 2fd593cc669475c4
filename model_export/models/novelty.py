"""Measures how far an item lies from the training data."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from ..graph.graph import Graph, Value
from .filter_bank import THRESHOLDS, Filters
from .layout import pool

SIGNATURE_FILTERS = 16  # for each dilation
MOST_CHANNELS = 64  # whose sizes are in a signature; with more, an even spread of them
STILL = 0.003  # a channel that moves this share of its usual change counts as half dead


class NoveltyDetector(nn.Module):
    """[batch, width] -> [batch, 1]: the squared Mahalanobis distance to the nearest prototype.

    `training/novelty.py` fits it in closed form. Gradients never change it.
    """

    def __init__(self, width: int, prototypes: int) -> None:
        super().__init__()
        self.size = prototypes
        # |y - c|² = |y|² + (|c|² - 2 c·y). Even the sum is a linear layer, since a stock ReduceSum
        # gives other bits in another batch.
        self.whiten = nn.Linear(width, width)
        self.total = nn.Linear(width, 1, bias=False)
        self.prototypes = nn.Linear(width, prototypes)
        nn.init.ones_(self.total.weight)
        self.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.whiten(x)
        return cast(Tensor, (self.total(y * y) + self.prototypes(y).amin(1, keepdim=True)).relu())

    def emit(self, graph: Graph, x: Value) -> None:
        """Declares the output `distance`."""
        y = graph.linear(self.whiten, x, exact=True)
        size = graph.linear(self.total, graph.op("Mul", y, y), exact=True)
        nearest = graph.op("ReduceMin", graph.linear(self.prototypes, y, exact=True), [1])
        graph.output("distance", graph.op("Relu", graph.op("Add", size, nearest)), ["batch", 1])


class Signature(nn.Module):
    """What a series looks like, whatever its label: [batch, steps, 2 * channels] -> [batch, width].

    A trained encoder learns to ignore all that does not tell its classes apart, which is where a
    new fault or a dead sensor shows. These are the rates of a few random filters, each channel's
    size and movement, and how near each is to none.
    """

    selection: Tensor | None

    def __init__(self, channels: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.dilations = tuple(dilations)
        self.groups = nn.ModuleList(Filters(channels, SIGNATURE_FILTERS, d) for d in dilations)
        kept = min(channels, MOST_CHANNELS)
        some = torch.linspace(0, channels - 1, kept).round().long()
        selection = torch.cat([some, some + channels]) if kept < channels else None
        self.register_buffer("selection", selection)
        self.width = THRESHOLDS * SIGNATURE_FILTERS * len(dilations) + 4 * kept
        self.requires_grad_(False)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        rates = [group(x, lengths) for group in self.groups]
        sizes = pool(
            (x if self.selection is None else x[..., self.selection]).abs(), lengths, "mean"
        )
        return torch.cat([*rates, sizes, STILL / (sizes + STILL)], 1)

    def emit(self, graph: Graph, x: Value, lengths: Value) -> Value:
        rates = [group.emit(graph, x, lengths) for group in cast(list[Filters], self.groups)]
        if self.selection is not None:
            x = graph.op("Gather", x, self.selection, axis=2)
        sizes = graph.pool(graph.op("Abs", x), lengths, "mean")
        stillness = graph.op("Div", STILL, graph.op("Add", sizes, STILL))
        return graph.op("Concat", *rates, sizes, stillness, axis=1)
