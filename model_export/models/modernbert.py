"""ModernBERT's changes to the encoder (Warner et al. 2024), made of the same blocks."""

from typing import cast

from torch import Tensor, nn

from ..graph.blocks import Layout
from ..graph.graph import Graph, Value
from .blocks import ACTIVATIONS, Attention, Block, make_norm
from .config import EncoderConfig
from .encoder import Encoder
from .positions import RelativeBias

# The first attention block has no norm, and the fused block always has one. An RMS norm with this
# gain, and its square as epsilon, changes nothing in float32.
IDENTITY_GAIN = 2.0**13


class GatedFeedForward(Block):
    """x + down(activation(gate(y)) * up(y)), for y = norm(x)."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.gate = nn.Linear(config.width, config.ff_width, config.bias)
        self.up = nn.Linear(config.width, config.ff_width, config.bias)
        self.down = nn.Linear(config.ff_width, config.width, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        y = self.enter(x)
        gates = ACTIVATIONS[self.config.activation](self.gate(y))
        return self.leave(x, self.down(gates * self.up(y)))

    def emit(self, graph: Graph, x: Value, lengths: Value | None) -> Value:
        y = graph.norm(self.norm, x, lengths)
        gates = graph.linear(self.gate, y, lengths, activation=self.config.activation)
        hidden = graph.op("Mul", gates, graph.linear(self.up, y, lengths))
        return graph.op("Add", x, graph.linear(self.down, hidden, lengths))


class ModernLayer(nn.Module):
    def __init__(self, config: EncoderConfig, index: int, local_rotary_base: float) -> None:
        super().__init__()
        window = config.window(index)
        changes: dict[str, object] = {"rotary_base": local_rotary_base} if window else {}
        if index == 0:
            changes |= {"norm": "rms", "norm_eps": IDENTITY_GAIN**2}
        self.attention = Attention(config.model_copy(update=changes), window=window, rotary=True)
        if index == 0:
            nn.init.constant_(self.attention.norm.weight, IDENTITY_GAIN).requires_grad_(False)
        self.feed_forward = GatedFeedForward(config)

    def forward(self, x: Tensor, layout: Layout[Tensor], bias: RelativeBias | None) -> Tensor:
        return cast(Tensor, self.feed_forward(self.attention(x, layout)))

    def emit(
        self,
        graph: Graph,
        x: Value,
        layout: Layout[Value],
        bias: RelativeBias | None,
        queries: Value | None,
    ) -> Value:
        x = graph.attention_block(self.attention, x, layout, queries=queries)
        return self.feed_forward.emit(graph, x, None if queries else layout.lengths)


class ModernEncoder(Encoder):
    """A norm on the embeddings, gated feed-forward blocks, and a rotary base for the windows."""

    def __init__(self, config: EncoderConfig, local_rotary_base: float) -> None:
        super().__init__(config.model_copy(update={"layers": 0}))
        self.config = config
        self.entry = make_norm(config)
        self.layers.extend(ModernLayer(config, n, local_rotary_base) for n in range(config.layers))

    def forward(self, x: Tensor, layout: Layout[Tensor], queries: Tensor | None = None) -> Tensor:
        return super().forward(self.entry(x), layout, queries)

    def emit(
        self, graph: Graph, x: Value, layout: Layout[Value], queries: Value | None = None
    ) -> Value:
        return super().emit(graph, graph.norm(self.entry, x, layout.lengths), layout, queries)
