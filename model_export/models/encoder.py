"""The one encoder: positions, then layers of attention and feed-forward blocks."""

from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..blocks import (
    ChannelAttention,
    EncoderConfig,
    FeedForward,
    Layout,
    Norm,
    PositionTable,
    RelativeBias,
    make_norm,
    pool_segments,
    real_tokens,
    shorten_lengths,
    take_tokens,
)
from ..graph.builder import Value
from ..graph.graph import Bias, Graph
from .variants import emit_attention, emit_lengths, emit_take, get_lengths, make_attention


def emit_segments(graph: Graph, x: Value, lengths: Value, size: int) -> tuple[Value, Value]:
    """Pools each run of `size` tokens, and counts the runs: the twin of `pool_segments`."""
    pooled = graph.pool(x, lengths, "mean_max", size) if size > 1 else x
    return pooled, shorten_lengths(lengths, size)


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
        y, real = self.norm(x), real_tokens(lengths, x.shape[1])[..., None]
        y = self.value(y) * functional.silu(self.gate(y)) * real
        y = functional.silu(self.depthwise(y.mT).mT)
        return cast(Tensor, x + self.dropout(self.out(self.inner_norm(y.float()))))

    def emit(self, graph: Graph, x: Value, lengths: Value) -> Value:
        y = graph.norm(self.norm, x, lengths)
        gate = graph.linear(self.gate, y, lengths, activation="silu")
        y = graph.linear(self.value, y, lengths) * gate
        y = graph.linear(self.as_dense(), y, lengths, activation="silu")
        return x + graph.linear(self.out, graph.norm(self.inner_norm, y, lengths), lengths)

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
        self, graph: Graph, x: Value, layout: Layout[Value], bias: Bias, queries: Value | None
    ) -> Value:
        lengths = emit_lengths(x, layout)
        x = graph.feed_forward(self.opening, x, lengths)
        x = emit_attention(graph, self.attention, x, layout, bias, None)
        x = self.convolution.emit(graph, x, lengths)
        x = graph.norm(self.norm, graph.feed_forward(self.feed_forward, x, lengths), lengths)
        return emit_take(x, queries) if queries else x


class Merges(nn.Module):
    """Before a layer, runs of tokens become one: a linear layer on their mean and their maximum.

    Without `merges` in the config, nothing here does anything.
    """

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.sizes = {index: size for index, size in enumerate(config.merges) if size > 1}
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
        x, lengths = pool_segments(x, get_lengths(x, layout), size)
        return self.get_layer_before(index)(x), replace(layout, lengths=lengths)

    def emit(
        self, graph: Graph, index: int, x: Value, layout: Layout[Value]
    ) -> tuple[Value, Layout[Value]]:
        if not (size := self.sizes.get(index)):
            return x, layout
        x, lengths = emit_segments(graph, x, emit_lengths(x, layout), size)
        x = graph.linear(self.get_layer_before(index), x, lengths)
        return x, replace(layout, lengths=lengths)


class Layer(nn.Module):
    """Attention along each row, optionally across channels, and a feed-forward block."""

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
        self, graph: Graph, x: Value, layout: Layout[Value], bias: Bias, queries: Value | None
    ) -> Value:
        x = emit_attention(graph, self.attention, x, layout, bias, queries)
        if queries:
            mask = layout.key_mask and layout.key_mask.take_along(queries, 1)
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
    """Encodes [batch, tokens, width], or just the tokens at `queries` (int32 [batch, n]).

    After the last layer each merged token is repeated, so that a head gets as many as were given.
    """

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
        self.entry: Norm | None = None  # a pre-norm encoder may have one before the first layer too
        self.dropout = nn.Dropout(config.dropout)

    def get_outer_norms(self) -> tuple[Norm | None, Norm | None]:
        """Gives the norms before the first layer and after the last."""
        return (self.entry, self.norm) if self.config.norm_position == "pre" else (self.norm, None)

    def forward(
        self, x: Tensor, layout: Layout[Tensor], queries: Tensor | None = None, span: Span = ALL
    ) -> Tensor:
        (first, last), merged, tokens = self.get_outer_norms(), self.config.merged, x.shape[1]
        if not span.start:
            x = self.positions(x) if self.positions else x
            x = self.dropout(first(x) if first else x)
        for index in range(len(self.layers))[slice(*span)]:
            x, layout = self.merges(index, x, layout)
            x = self.apply_layer(index, x, layout)
        if span.stop:
            return x
        x = last(x) if last else x
        x = x.repeat_interleave(merged, 1)[:, :tokens] if merged > 1 else x
        return x if queries is None else take_tokens(x, queries)

    def apply_layer(self, index: int, x: Tensor, layout: Layout[Tensor]) -> Tensor:
        return cast(Tensor, self.layers[index](x, layout, self.bias))

    def emit(
        self,
        graph: Graph,
        x: Value,
        layout: Layout[Value],
        queries: Value | None = None,
        span: Span = ALL,
    ) -> Value:
        (first, last), merged, given = self.get_outer_norms(), self.config.merged, x
        if not span.start:
            x = given = graph.add_positions(self.positions.table, x) if self.positions else x
            x = graph.norm(first, x, layout.lengths) if first else x
        queries = queries // merged if queries and merged > 1 else queries
        for index in range(len(self.layers))[slice(*span)]:
            x, layout = self.merges.emit(graph, index, x, layout)
            # The last layer computes only the tokens that the head reads.
            read = queries if index == len(self.layers) - 1 else None
            x = self.emit_layer(graph, index, x, layout, read)
        if span.stop:
            return x
        x = graph.norm(last, x, None if queries else layout.lengths) if last else x
        return x[:, given.count(1) // merged] if merged > 1 and not queries else x

    def emit_layer(
        self, graph: Graph, index: int, x: Value, layout: Layout[Value], queries: Value | None
    ) -> Value:
        bias = self.bias.by_distance() if self.bias else None
        return cast(Layer, self.layers[index]).emit(graph, x, layout, bias, queries)
