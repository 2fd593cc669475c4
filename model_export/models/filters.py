"""The parts that are fitted in closed form: banks of random filters, and the novelty detector.

A bank counts how often each filter passes a threshold, which is the idea behind MiniRocket.
With few examples a linear model on these rates often beats a trained network, and makes other
mistakes. Training fits it in closed form (`training/series/bank.py`), and adds it to the logits.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..blocks import convolve, fill_padding, mark_padding, pool, real_tokens
from ..graph.builder import Value, concat
from ..graph.graph import Graph

TAPS = 9
THRESHOLDS = 4  # for each filter
MOST_CHANNELS = 12  # with more, each dilation reads its own selection of this many


def select_channels(x: Any, selection: Tensor | None) -> Any:
    """Takes these channels of a tensor or of a graph's value, or with None all."""
    return x if selection is None else x[:, :, selection]


class Filters(nn.Module):
    """Gives the rates of one dilation's filters, from values and differences side by side."""

    selection: Tensor | None
    thresholds: Tensor

    def __init__(self, channels: int, filters: int, dilation: int) -> None:
        super().__init__()
        inputs = 2 * min(channels, MOST_CHANNELS)
        self.layer = nn.Conv1d(inputs, filters, TAPS, dilation=dilation, bias=False)
        self.register_buffer("thresholds", torch.zeros(THRESHOLDS, filters))
        selection = torch.arange(inputs) if channels > MOST_CHANNELS else None
        self.register_buffer("selection", selection)

    def respond(self, x: Tensor, lengths: Tensor) -> Tensor:
        x = select_channels(x, self.selection)
        return convolve(self.layer, fill_padding(x, mark_padding(x, lengths)))

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        # A steep ramp, not a step: rounding cannot then flip a count from one device to another.
        response = self.respond(x, lengths)
        shares = (real_tokens(lengths, x.shape[1]) / lengths[:, None])[:, None]
        rates = [shares @ (response - each).clamp_(0, 1) for each in self.thresholds]
        return torch.cat(rates, 2)[:, 0]

    def emit(self, graph: Graph, x: Value, lengths: Value) -> Value:
        x = select_channels(x, self.selection)
        return graph.firing_rates(self.layer, x, lengths, self.thresholds)


class FilterBank(nn.Module):
    """Scores the classes from the rates of all its filters. Gradients never change it."""

    def __init__(self, channels: int, filters: int, dilations: Sequence[int], classes: int) -> None:
        super().__init__()
        share = max(1, filters // len(dilations))
        self.groups = nn.ModuleList(Filters(channels, share, each) for each in dilations)
        self.head = nn.Linear(THRESHOLDS * share * len(dilations), classes)
        self.requires_grad_(False)

    def rates(self, x: Tensor, lengths: Tensor) -> Tensor:
        return torch.cat([group(x, lengths) for group in self.groups], 1)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        return cast(Tensor, self.head(self.rates(x, lengths)))

    def emit(self, graph: Graph, x: Value, lengths: Value) -> Value:
        rates = [group.emit(graph, x, lengths) for group in cast(list[Filters], self.groups)]
        return graph.linear(self.head, concat(rates), exact=True)


SIGNATURE_FILTERS = 16  # for each dilation
SIGNATURE_CHANNELS = 64  # whose sizes are in a signature; with more, an even spread of them
STILL = 0.003  # a channel that moves this share of its usual change counts as half dead


class NoveltyDetector(nn.Module):
    """Measures the squared Mahalanobis distance of [batch, width] to the nearest prototype.

    `training/heads.py` fits it in closed form. Gradients never change it.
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

    def emit(self, graph: Graph, x: Value) -> Value:
        y = graph.linear(self.whiten, x, exact=True)
        size = graph.linear(self.total, y * y, exact=True)
        return (size + graph.linear(self.prototypes, y, exact=True).min()).op("Relu")


class Signature(nn.Module):
    """Describes what a series [batch, steps, 2 * channels] looks like, whatever its label.

    A trained encoder learns to ignore all that does not tell its classes apart, which is where a
    new fault or a dead sensor shows. These are the rates of a few random filters, each channel's
    size and movement, and how near each is to none.
    """

    selection: Tensor | None

    def __init__(self, channels: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.dilations = tuple(dilations)
        self.groups = nn.ModuleList(Filters(channels, SIGNATURE_FILTERS, d) for d in dilations)
        kept = min(channels, SIGNATURE_CHANNELS)
        some = torch.linspace(0, channels - 1, kept).round().long()
        selection = torch.cat([some, some + channels]) if kept < channels else None
        self.register_buffer("selection", selection)
        self.width = THRESHOLDS * SIGNATURE_FILTERS * len(dilations) + 4 * kept
        self.requires_grad_(False)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        rates = [group(x, lengths) for group in self.groups]
        sizes = pool(abs(select_channels(x, self.selection)), lengths, "mean")
        return torch.cat([*rates, sizes, STILL / (sizes + STILL)], 1)

    def emit(self, graph: Graph, x: Value, lengths: Value) -> Value:
        rates = [group.emit(graph, x, lengths) for group in cast(list[Filters], self.groups)]
        sizes = graph.pool(abs(select_channels(x, self.selection)), lengths, "mean")
        return concat([*rates, sizes, STILL / (sizes + STILL)])
