"""The Conformer block (Gulati et al. 2020): attention and convolution between two feed-forwards."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...graph.blocks import Layout
from ...graph.graph import Graph, Value
from ..blocks import FeedForward, make_norm
from ..config import EncoderConfig
from ..layout import real_tokens
from ..positions import RelativeBias
from .base import emit_lengths, emit_take, lengths_of
from .choice import emit_attention, make_attention


class ConvolutionModule(nn.Module):
    """Norm, gate, depthwise convolution, SiLU, norm, linear layer, residual.

    The paper's sigmoid gate is a SiLU here, and its batch norm a layer norm after the activation,
    so that every step is one of the fused operators.
    """

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width, taps = config.width, config.conformer_taps
        self.norm, self.inner_norm = make_norm(config), make_norm(config)
        self.value, self.gate, self.out = (nn.Linear(width, width, config.bias) for _ in range(3))
        self.depthwise = nn.Conv1d(width, width, taps, padding="same", groups=width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        y = self.norm(x)
        y = (
            self.value(y)
            * functional.silu(self.gate(y))
            * real_tokens(lengths, x.shape[1])[..., None]
        )
        y = functional.silu(self.depthwise(y.mT).mT)
        return cast(Tensor, x + self.dropout(self.out(self.inner_norm(y.float()))))

    def emit(self, graph: Graph, x: Value, lengths: Value) -> Value:
        y = graph.norm(self.norm, x, lengths)
        gate = graph.linear(self.gate, y, lengths, activation="silu")
        y = graph.op("Mul", graph.linear(self.value, y, lengths), gate)
        y = graph.convolution(self.as_dense(), y, lengths, activation="silu")
        y = graph.linear(self.out, graph.norm(self.inner_norm, y, lengths), lengths)
        return graph.op("Add", x, y)

    def as_dense(self) -> nn.Conv1d:
        """The depthwise weights on the diagonal of an ordinary convolution."""
        width, _, taps = self.depthwise.weight.shape
        dense = nn.Conv1d(width, width, taps)
        dense.weight = nn.Parameter(torch.eye(width)[..., None] * self.depthwise.weight)
        dense.bias = self.depthwise.bias
        return dense


class ConformerLayer(nn.Module):
    """Stands in for a `Layer`."""

    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__()
        self.opening = FeedForward(config)
        self.attention = make_attention(config, index)
        self.convolution = ConvolutionModule(config)
        self.feed_forward = FeedForward(config)
        self.norm = make_norm(config)
        with torch.no_grad():  # the half-step residuals, as a factor that the weights absorb
            for block in (self.opening, self.feed_forward):
                block.down.weight /= 2

    def forward(self, x: Tensor, layout: Layout[Tensor], bias: RelativeBias | None) -> Tensor:
        x = self.attention(self.opening(x), layout, bias)
        x = self.convolution(x, lengths_of(x, layout))
        return cast(Tensor, self.norm(self.feed_forward(x)))

    def emit(
        self,
        graph: Graph,
        x: Value,
        layout: Layout[Value],
        bias: RelativeBias | None,
        queries: Value | None,
    ) -> Value:
        lengths = emit_lengths(graph, x, layout)
        x = graph.feed_forward(self.opening, x, lengths)
        x = emit_attention(graph, self.attention, x, layout, bias)
        x = self.convolution.emit(graph, x, lengths)
        x = graph.norm(self.norm, graph.feed_forward(self.feed_forward, x, lengths), lengths)
        return x if queries is None else emit_take(graph, x, queries)
