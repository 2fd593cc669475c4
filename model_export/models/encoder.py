"""The one encoder: positions, then layers of attention and feed-forward blocks."""

from typing import cast

from torch import Tensor, nn

from ..export.graph import Graph, Value
from .blocks import Attention, ChannelAttention, FeedForward, make_norm
from .config import EncoderConfig
from .layout import Layout, take_tokens
from .positions import PositionTable, RelativeBias


class Layer(nn.Module):
    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__()
        rotary = config.positions == "rotary"
        self.attention = Attention(config, window=config.window(index), rotary=rotary)
        self.channels = ChannelAttention(config) if config.channel_attention else None
        self.feed_forward = FeedForward(config)

    def forward(self, x: Tensor, layout: Layout[Tensor], bias: RelativeBias | None) -> Tensor:
        x = self.attention(x, layout, bias)
        if self.channels:
            x = self.channels.across(x, layout)
        return cast(Tensor, self.feed_forward(x))

    def emit(
        self,
        graph: Graph,
        x: Value,
        layout: Layout[Value],
        bias: RelativeBias | None,
        queries: Value | None,
    ) -> Value:
        x = graph.attention_block(self.attention, x, layout, bias=bias, queries=queries)
        if queries is not None:
            mask = layout.key_mask and graph.op("GatherElements", layout.key_mask, queries, axis=1)
            layout = Layout(None, mask, layout.groups)
        if self.channels:
            x = graph.channel_block(self.channels, x, layout)
        return graph.feed_forward(self.feed_forward, x, layout.lengths)


class Encoder(nn.Module):
    """[batch, tokens, width] -> the same, or just the tokens at `queries` (int32 [batch, n])."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        added = config.positions in ("sinusoidal", "learned")
        self.positions = PositionTable(config) if added else None
        self.bias = RelativeBias(config) if config.positions == "relative" else None
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.layers))
        self.norm = make_norm(config)  # after the last layer with pre-norm, else before the first
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, layout: Layout[Tensor], queries: Tensor | None = None) -> Tensor:
        pre_norm = self.config.norm_position == "pre"
        if self.positions:
            x = self.positions(x)
        x = self.dropout(x if pre_norm else self.norm(x))
        for layer in self.layers:
            x = layer(x, layout, self.bias)
        if queries is not None:
            x = take_tokens(x, queries)
        return self.norm(x) if pre_norm else x

    def emit(
        self, graph: Graph, x: Value, layout: Layout[Value], queries: Value | None = None
    ) -> Value:
        pre_norm = self.config.norm_position == "pre"
        if self.positions:
            x = graph.add_positions(self.positions.table, x)
        if not pre_norm:
            x = graph.norm(self.norm, x, layout.lengths)
        for layer in cast(list[Layer], self.layers):
            # The last layer computes only the tokens that the head reads.
            x = layer.emit(graph, x, layout, self.bias, queries if layer is self.layers[-1] else None)
        lengths = layout.lengths if queries is None else None
        return graph.norm(self.norm, x, lengths) if pre_norm else x
