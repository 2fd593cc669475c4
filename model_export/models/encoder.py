"""The one encoder: positions, then layers of attention and feed-forward blocks."""

from typing import cast

from torch import Tensor, nn

from ..graph.blocks import Layout
from ..graph.graph import Graph, Value
from .blocks import ChannelAttention, FeedForward, make_norm
from .config import EncoderConfig
from .layout import take_tokens
from .positions import PositionTable, RelativeBias
from .variants.choice import emit_attention, make_attention
from .variants.conformer import ConformerLayer
from .variants.merge import Merges


class Layer(nn.Module):
    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__()
        self.attention = make_attention(config, index)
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
        x = emit_attention(graph, self.attention, x, layout, bias, queries)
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
        kind = ConformerLayer if config.conformer_taps else Layer
        self.layers = nn.ModuleList(kind(config, index) for index in range(config.layers))
        self.merges = Merges(config)
        self.norm = make_norm(config)  # after the last layer with pre-norm, else before the first
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, layout: Layout[Tensor], queries: Tensor | None = None) -> Tensor:
        pre_norm, given = self.config.norm_position == "pre", x
        if self.positions:
            x = self.positions(x)
        x = self.dropout(x if pre_norm else self.norm(x))
        for index, layer in enumerate(self.layers):
            x, layout = self.merges(index, x, layout)
            x = layer(x, layout, self.bias)
        x = self.merges.spread(self.norm(x) if pre_norm else x, given)
        return x if queries is None else take_tokens(x, queries)

    def emit(
        self, graph: Graph, x: Value, layout: Layout[Value], queries: Value | None = None
    ) -> Value:
        pre_norm, given = self.config.norm_position == "pre", x
        if self.positions:
            x = given = graph.add_positions(self.positions.table, x)
        if not pre_norm:
            x = graph.norm(self.norm, x, layout.lengths)
        # The last layer computes only the tokens that the head reads.
        last, read = len(self.layers) - 1, queries and self.merges.emit_places(graph, queries)
        for index, layer in enumerate(cast(list[Layer], self.layers)):
            x, layout = self.merges.emit(graph, index, x, layout)
            x = layer.emit(graph, x, layout, self.bias, read if index == last else None)
        if pre_norm:
            x = graph.norm(self.norm, x, None if queries else layout.lengths)
        return x if queries else self.merges.emit_spread(graph, x, given)
