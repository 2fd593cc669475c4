"""The one encoder: positions, then layers of attention and feed-forward blocks."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..graph.builder import Value
from ..graph.graph import Graph, Layout
from .blocks import (
    ChannelAttention,
    FeedForward,
    PositionTable,
    RelativeBias,
    make_norm,
    real_tokens,
    take_tokens,
)
from .config import EncoderConfig
from .stems import emit_shorten_lengths, pool_segments, shorten_lengths
from .variants import emit_lengths, emit_take, get_lengths, make_attention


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
        """Puts the depthwise weights on the diagonal of an ordinary convolution."""
        width, _, taps = self.depthwise.weight.shape
        dense = nn.Conv1d(width, width, taps)
        dense.weight = nn.Parameter(torch.eye(width)[..., None] * self.depthwise.weight)
        dense.bias = self.depthwise.bias
        return dense


class ConformerLayer(nn.Module):
    """The Conformer block (Gulati et al. 2020), in place of a `Layer`.

    It has attention and a convolution between two feed-forward blocks.
    """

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
        x = self.convolution(x, get_lengths(x, layout))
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
        x = self.attention.emit(graph, x, layout, bias, None)
        x = self.convolution.emit(graph, x, lengths)
        x = graph.norm(self.norm, graph.feed_forward(self.feed_forward, x, lengths), lengths)
        return x if queries is None else emit_take(graph, x, queries)


class Merges(nn.Module):
    """Before a layer, runs of tokens become one: a linear layer on their mean and their maximum.

    After the last layer each is repeated, so that a head gets as many tokens as the stem made.
    Without `merges` in the config, nothing here does anything.
    """

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.sizes = {index: size for index, size in enumerate(config.merges) if size > 1}
        self.total = config.merged
        for index in self.sizes:
            project = nn.Linear(2 * config.width, config.width)
            with torch.no_grad():  # it starts out passing the residual stream on
                project.weight.copy_(torch.eye(config.width).repeat(1, 2) / 2)
                project.bias.zero_()
            self.add_module(str(index), project)

    def get_layer_before(self, index: int) -> nn.Linear:
        return cast(nn.Linear, self.get_submodule(str(index)))

    def forward(
        self, index: int, x: Tensor, layout: Layout[Tensor]
    ) -> tuple[Tensor, Layout[Tensor]]:
        if not (size := self.sizes.get(index)):
            return x, layout
        lengths = get_lengths(x, layout)
        x = self.get_layer_before(index)(pool_segments(x, lengths, size))
        return x, replace(layout, lengths=shorten_lengths(lengths, size))

    def emit(
        self, graph: Graph, index: int, x: Value, layout: Layout[Value]
    ) -> tuple[Value, Layout[Value]]:
        if not (size := self.sizes.get(index)):
            return x, layout
        lengths = emit_lengths(graph, x, layout)
        x, lengths = graph.segments(x, lengths, size), emit_shorten_lengths(graph, lengths, size)
        return graph.linear(self.get_layer_before(index), x, lengths), replace(
            layout, lengths=lengths
        )

    def spread(self, x: Tensor, given: Tensor) -> Tensor:
        """Repeats each merged token, to get as many as `given` has."""
        return x.repeat_interleave(self.total, 1)[:, : given.shape[1]] if self.sizes else x

    def emit_spread(self, graph: Graph, x: Value, given: Value) -> Value:
        if not self.sizes:
            return x
        return graph.op("Gather", x, graph.op("Div", graph.count(given, 1), self.total), axis=1)

    def emit_places(self, graph: Graph, positions: Value) -> Value:
        """Finds where the tokens at int32 `positions` are in the last layer."""
        return graph.op("Div", positions, np.int32(self.total)) if self.sizes else positions


class Layer(nn.Module):
    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__()
        self.attention = make_attention(config, index)
        self.channels = ChannelAttention(config) if config.channel_attention else None
        self.feed_forward = FeedForward(config)

    def forward(self, x: Tensor, layout: Layout[Tensor], bias: RelativeBias | None) -> Tensor:
        x = self.attention(x, layout, bias)
        if self.channels:
            x = self.channels.attend_across(x, layout)
        return cast(Tensor, self.feed_forward(x))

    def emit(
        self,
        graph: Graph,
        x: Value,
        layout: Layout[Value],
        bias: RelativeBias | None,
        queries: Value | None,
    ) -> Value:
        x = self.attention.emit(graph, x, layout, bias, queries)
        if queries is not None:
            mask = layout.key_mask and graph.op("GatherElements", layout.key_mask, queries, axis=1)
            layout = Layout(None, mask, layout.groups)
        if self.channels:
            x = graph.channel_block(self.channels, x, layout)
        return graph.feed_forward(self.feed_forward, x, layout.lengths)


class Span(NamedTuple):
    """Some of an encoder's layers. Running spans in turn is running them all, without `merges`."""

    start: int = 0  # 0 includes all that comes before the first layer
    stop: int | None = None  # None includes all that follows the last


ALL = Span()


class Encoder(nn.Module):
    """Encodes [batch, tokens, width], or just the tokens at `queries` (int32 [batch, n])."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        added = config.positions in ("sinusoidal", "learned")
        self.positions = PositionTable(config) if added else None
        self.bias = RelativeBias(config) if config.biased else None
        kind = ConformerLayer if config.conformer_taps else Layer
        self.layers = nn.ModuleList(kind(config, index) for index in range(config.layers))
        self.merges = Merges(config)
        self.norm = make_norm(config)  # after the last layer with pre-norm, else before the first
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, layout: Layout[Tensor], queries: Tensor | None = None, span: Span = ALL
    ) -> Tensor:
        pre_norm, given = self.config.norm_position == "pre", x
        if not span.start:
            x = self.positions(x) if self.positions else x
            x = self.dropout(x if pre_norm else self.norm(x))
        for index, layer in self.list_layers(span):
            x, layout = self.merges(index, x, layout)
            x = layer(x, layout, self.bias)
        if span.stop:
            return x
        x = self.merges.spread(self.norm(x) if pre_norm else x, given)
        return x if queries is None else take_tokens(x, queries)

    def emit(
        self,
        graph: Graph,
        x: Value,
        layout: Layout[Value],
        queries: Value | None = None,
        span: Span = ALL,
    ) -> Value:
        pre_norm, given = self.config.norm_position == "pre", x
        if self.positions and not span.start:
            x = given = graph.add_positions(self.positions.table, x)
        if not pre_norm and not span.start:
            x = graph.norm(self.norm, x, layout.lengths)
        # The last layer computes only the tokens that the head reads.
        last, read = len(self.layers) - 1, queries and self.merges.emit_places(graph, queries)
        for index, layer in self.list_layers(span):
            x, layout = self.merges.emit(graph, index, x, layout)
            x = layer.emit(graph, x, layout, self.bias, read if index == last else None)
        if span.stop:
            return x
        if pre_norm:
            x = graph.norm(self.norm, x, None if queries else layout.lengths)
        return x if queries else self.merges.emit_spread(graph, x, given)

    def list_layers(self, span: Span) -> list[tuple[int, Layer]]:
        return list(enumerate(cast(list[Layer], self.layers)))[span.start : span.stop]
