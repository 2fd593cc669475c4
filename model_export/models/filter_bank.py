"""Fixed random filters, and how often each one passes a threshold: the idea behind MiniRocket.

With few examples a linear model on these rates often beats a trained network, and makes other
mistakes. Training fits it in closed form (`training/series/bank.py`), and adds it to the logits.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from ..graph.graph import Graph, Value
from .layout import real_tokens
from .stems import convolve, fill_padding, padding_of

TAPS = 9
THRESHOLDS = 4  # for each filter
MOST_CHANNELS = 12  # with more, each dilation reads its own selection of this many


class Filters(nn.Module):
    """One dilation: values, then differences [batch, steps, 2 * channels] -> [batch, rates]."""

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
        x = x if self.selection is None else x[..., self.selection]
        return convolve(self.layer, fill_padding(x, padding_of(x, lengths)))

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        # A steep ramp, not a step: rounding cannot then flip a count from one device to another.
        response = self.respond(x, lengths)
        shares = (real_tokens(lengths, x.shape[1]) / lengths[:, None])[:, None]
        rates = [shares @ (response - each).clamp_(0, 1) for each in self.thresholds]
        return torch.cat(rates, 2)[:, 0]

    def emit(self, graph: Graph, x: Value, lengths: Value) -> Value:
        if self.selection is not None:
            x = graph.op("Gather", x, self.selection, axis=2)
        return graph.firing_rates(self.layer, x, lengths, self.thresholds)


class FilterBank(nn.Module):
    """[batch, steps, 2 * channels] -> [batch, classes]. Gradients never change it."""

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
        return graph.linear(self.head, graph.op("Concat", *rates, axis=1), exact=True)
