"""Chronos-Bolt, Chronos-2 and `zero-shot` on our encoder. `ChronosFraming` scales and patches."""

from functools import partial
from typing import cast

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from seqserve.core.record import Record

from ..blocks import (
    ACTIVATIONS,
    Activation,
    Attention,
    Block,
    EncoderConfig,
    FeedForward,
    Layout,
    make_norm,
    take_tokens,
)
from ..graph.builder import Value, Values
from ..graph.graph import Graph
from .encoder import Encoder
from .network import Network
from .variants import emit_take


class ChronosConfig(Record):
    encoder: EncoderConfig
    patch_features: PositiveInt  # numbers that describe one patch
    steps: PositiveInt  # future steps that one output token forecasts
    quantiles: PositiveInt
    decoder_layers: NonNegativeInt = 0


class ResidualMlp(nn.Module):
    """Embeds patches on the way in, and makes quantiles on the way out."""

    def __init__(self, inputs: int, hidden: int, outputs: int, activation: Activation) -> None:
        super().__init__()
        self.activation: Activation = activation
        self.up = nn.Linear(inputs, hidden)
        self.down = nn.Linear(hidden, outputs)
        self.skip = nn.Linear(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.down(ACTIVATIONS[self.activation](self.up(x))) + self.skip(x))

    def emit(self, graph: Graph, x: Value, lengths: Value | None, *, exact: bool) -> Value:
        # `up` and `skip` meet raw values, whose rounding would be noise on the series itself.
        hidden = graph.linear(self.up, x, lengths, activation=self.activation, exact=True)
        skipped = graph.linear(self.skip, x, lengths, exact=True)
        return graph.add_residual(skipped, graph.linear(self.down, hidden, lengths, exact=exact))


class Chronos(Network):
    """What both families share: embedded `patches`, with a learned token at `separator`."""

    Config = ChronosConfig
    config: ChronosConfig

    def __init__(self, config: ChronosConfig) -> None:
        super().__init__()
        self.config = config
        width, hidden = config.encoder.width, config.encoder.ff_width
        activation = config.encoder.activation
        self.stem = ResidualMlp(config.patch_features, hidden, width, activation)
        self.separator = nn.Parameter(torch.zeros(width))
        self.encoder = Encoder(config.encoder)
        self.head = ResidualMlp(width, hidden, config.quantiles * config.steps, activation)

    def embed(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Layout[Tensor]]:
        x = self.stem(inputs["patches"])
        at = torch.arange(x.shape[1], device=x.device) == inputs["separator"][:, None]
        layout = Layout(inputs["lengths"], inputs["observed"], inputs.get("groups"))
        return torch.where(at[..., None], self.separator, x), layout

    def emit_embed(self, graph: Graph, inputs: Values) -> tuple[Value, Layout[Value]]:
        patches, lengths = inputs["patches"], inputs["lengths"]
        at = patches.count(1).cast(np.int32)[:, None].equals(inputs["separator"][:, None, None])
        x = at.where(self.separator, self.stem.emit(graph, patches, lengths, exact=False))
        return x, Layout(lengths, inputs["observed"], inputs.get("groups"))


class LoneAttention(Block):
    """Self-attention of a single token: its one weight is 1, so queries and keys drop out."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        inner = config.heads * config.head_size
        self.value = nn.Linear(config.width, inner, config.bias)
        self.out = nn.Linear(inner, config.width, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.leave(x, self.out(self.value(self.enter(x))))

    def emit(self, graph: Graph, x: Value) -> Value:
        value = graph.linear(self.value, graph.norm(self.norm, x))
        return graph.add_residual(x, graph.linear(self.out, value))


class BoltDecoderLayer(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.attention = LoneAttention(config)
        self.cross = Attention(config)
        self.feed_forward = FeedForward(config)

    def forward(self, x: Tensor, memory: Tensor, layout: Layout[Tensor]) -> Tensor:
        return cast(Tensor, self.feed_forward(self.cross(self.attention(x), layout, None, memory)))

    def emit_reading(self, graph: Graph, x: Value, memory: Value, layout: Layout[Value]) -> Value:
        """Writes what follows the self-attention: cross attention and the feed-forward block."""
        x = graph.lone_cross_block(self.cross, x, memory, layout)
        return graph.feed_forward(self.feed_forward, x)


class ChronosBolt(Chronos):
    """One decoder token reads the encoded patches. `quantiles`: [batch, 1, levels * steps]."""

    kind = "chronos_bolt"

    def __init__(self, config: ChronosConfig) -> None:
        super().__init__(config)
        self.start = nn.Parameter(torch.zeros(config.encoder.width))
        layers = (BoltDecoderLayer(config.encoder) for _ in range(config.decoder_layers))
        self.decoder = nn.ModuleList(layers)
        self.norm = make_norm(config.encoder)

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        tokens, layout = self.embed(inputs)
        memory = self.encoder(tokens, layout)
        x = self.start.expand(len(memory), 1, -1)
        for layer in self.decoder:
            x = layer(x, memory, layout)
        return {"quantiles": self.head(self.norm(x))}

    def emit(self, graph: Graph, inputs: Values) -> Values:
        tokens, layout = self.emit_embed(graph, inputs)
        memory = self.encoder.emit(graph, tokens, layout)
        first, *others = cast(list[BoltDecoderLayer], self.decoder)
        x = graph.value(first.attention(self.start))  # the same for every series
        x = first.emit_reading(graph, x.expand(memory.size(0), 1, 1), memory, layout)
        for layer in others:
            x = layer.emit_reading(graph, layer.attention.emit(graph, x), memory, layout)
        return {"quantiles": self.head.emit(graph, graph.norm(self.norm, x), None, exact=True)}


class Chronos2(Chronos):
    """The future's own patches, at `queries`, give `quantiles` [batch, patches, levels * steps]."""

    kind = "chronos_2"

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"quantiles": self.head(self.encoder(*self.embed(inputs), inputs["queries"]))}

    def emit(self, graph: Graph, inputs: Values) -> Values:
        x = self.encoder.emit(graph, *self.emit_embed(graph, inputs), inputs["queries"])
        return {"quantiles": self.head.emit(graph, x, None, exact=True)}


class GuidedChronos(Chronos2):
    """Gives its quantiles as distances from a guide, which the future's own patches hold."""

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        steps, levels = self.config.steps, self.config.quantiles
        guide = take_tokens(inputs["patches"][..., steps : 2 * steps], inputs["queries"])
        return {"quantiles": super().forward(inputs)["quantiles"] + guide.repeat(1, 1, levels)}

    def emit(self, graph: Graph, inputs: Values) -> Values:
        steps, levels = self.config.steps, self.config.quantiles
        guide = emit_take(inputs["patches"], inputs["queries"])[..., steps : 2 * steps]
        x = super().emit(graph, inputs)["quantiles"]
        return {"quantiles": x + guide.op("Tile", [1, 1, levels])}


class ZeroShotConfig(Record):
    large: ChronosConfig
    small: ChronosConfig
    median: NonNegativeInt  # its place among the levels
    widening: float  # the share of each quantile's distance from the median that is added to it


class ZeroShot(Network):
    """Chronos-2 and a small network of its shape. The first row's `small` says which one runs.

    The band is widened for the items whose future is `unknown`.
    """

    kind = "zero_shot"
    Config = ZeroShotConfig
    config: ZeroShotConfig

    def __init__(self, config: ZeroShotConfig, large: Chronos2 | None = None) -> None:
        super().__init__()
        self.config = config
        self.large, self.small = large or Chronos2(config.large), GuidedChronos(config.small)

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        x = (self.small if inputs["small"][0] else self.large)(inputs)["quantiles"]
        sizes = self.config.large
        median = x.narrow(2, self.config.median * sizes.steps, sizes.steps)
        shares = self.config.widening * inputs["unknown"][inputs["groups"], None, None]
        return {"quantiles": x + shares * (x - median.repeat(1, 1, sizes.quantiles))}

    def emit(self, graph: Graph, inputs: Values) -> Values:
        def run(network: Chronos2) -> Value:
            return network.emit(graph, inputs)["quantiles"]

        x = graph.choose(inputs["small"][0], partial(run, self.small), partial(run, self.large))
        sizes, start = self.config.large, self.config.median * self.config.large.steps
        median = x[..., start : start + sizes.steps].op("Tile", [1, 1, sizes.quantiles])
        shares = inputs["unknown"][inputs["groups"]] * self.config.widening
        return {"quantiles": x + (x - median) * shares[:, None, None]}
