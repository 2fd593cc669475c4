"""Token ids -> encoder -> pooling -> class scores. BERT and its relatives map onto this."""

from collections.abc import Callable
from typing import Literal, cast

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from seqserve.core.record import Record

from ..graph.builder import Value
from ..graph.graph import Activation, Graph, Layout
from .blocks import ACTIVATIONS, Attention, Block, RelativeBias, make_norm, pool
from .config import EncoderConfig
from .encoder import Encoder
from .filters import NoveltyDetector
from .network import Network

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


TextPooling = Literal["first", "mean", "max"]


class TextConfig(Record):
    encoder: EncoderConfig
    vocabulary: PositiveInt
    classes: NonNegativeInt  # 0 for a model that only embeds
    token_types: int = 0  # rows of the table that tells the two sentences of a pair apart
    pooling: TextPooling = "mean"
    pooler: Literal["tanh", "linear"] | Activation | None = None  # a layer after the pooling
    pooler_width: PositiveInt | None = None  # the encoder's unless set
    pooler_norm: bool = False  # a layer norm follows that layer
    normalize: bool = False  # the embedding has length 1
    local_rotary_base: PositiveFloat | None = None  # when set, the encoder is ModernBERT's
    prototypes: NonNegativeInt = 0  # of the novelty detector; 0 for none


def make_unit_norm(width: int) -> nn.RMSNorm:
    """Makes a norm that divides a vector by its length, in a form that the kernels have."""
    norm = nn.RMSNorm(width, eps=1e-24)
    nn.init.constant_(norm.weight, width**-0.5)
    return norm.requires_grad_(False)


class TextClassifier(Network):
    kind = "text_classifier"
    Config = TextConfig
    config: TextConfig

    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.config = config
        width = config.encoder.width
        self.words = nn.Parameter(0.02 * torch.randn(config.vocabulary, width))
        self.types = (
            nn.Parameter(torch.zeros(config.token_types, width)) if config.token_types else None
        )
        base = config.local_rotary_base
        self.encoder = ModernEncoder(config.encoder, base) if base else Encoder(config.encoder)
        self.width = width = config.pooler_width or width  # of the embedding
        self.pooler = nn.Linear(config.encoder.width, width) if config.pooler else None
        self.norm = nn.LayerNorm(width, config.encoder.norm_eps) if config.pooler_norm else None
        self.unit = make_unit_norm(width) if config.normalize else None
        self.dropout = nn.Dropout(config.encoder.dropout)
        if config.classes:
            self.head = nn.Linear(width, config.classes)
        self.detector = NoveltyDetector(width, config.prototypes) if config.prototypes else None

    def set_detector(self, detector: NoveltyDetector | None) -> None:
        self.detector = detector
        self.config = self.config.model_copy(
            update={"prototypes": detector.size if detector else 0}
        )

    def features(self, inputs: dict[str, Tensor]) -> Tensor:
        """Computes what the head reads: [batch, width]."""
        x = nn.functional.embedding(inputs["ids"], self.words)
        if self.types is not None:
            x = x + nn.functional.embedding(inputs["types"], self.types)
        x = self.encoder(x, Layout(inputs["lengths"]))
        mode = self.config.pooling
        x = x[:, 0] if mode == "first" else pool(x, inputs["lengths"], mode)
        layers: list[Callable[[Tensor], Tensor] | None]
        layers = [self.pooler, self.activate, self.norm, self.unit]
        for layer in filter(None, layers):
            x = layer(x)
        return x

    def activate(self, x: Tensor) -> Tensor:
        kind = self.config.pooler
        if kind is None or kind == "linear":
            return x
        return x.tanh() if kind == "tanh" else ACTIVATIONS[kind](x)

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        embedding = self.features(inputs)
        if not self.config.classes:
            return {"embedding": embedding}
        outputs = {"logits": self.head(self.dropout(embedding)), "embedding": embedding}
        if self.detector and not self.training:
            outputs["distance"] = self.detector(embedding)
        return outputs

    def emit(self, graph: Graph) -> None:
        ids = graph.input("ids", np.int32, ["batch", "tokens"])
        lengths = graph.input("lengths", np.int32, ["batch"])
        x = graph.embedding(self.words, ids)
        if self.types is not None:
            types = graph.input("types", np.int32, ["batch", "tokens"])
            x = graph.op("Add", x, graph.op("Gather", self.types, types))
        x = self.emit_pooled(graph, x, lengths)
        if self.pooler:
            kind = self.config.pooler
            fused = None if kind == "tanh" or kind == "linear" else kind
            x = graph.linear(self.pooler, x, activation=fused, exact=True)
            x = graph.op("Tanh", x) if kind == "tanh" else x
        norms: list[nn.LayerNorm | nn.RMSNorm | None] = [self.norm, self.unit]
        for norm in filter(None, norms):
            x = graph.op("Squeeze", graph.norm(norm, graph.op("Unsqueeze", x, [1])), [1])
        if self.config.classes:
            logits = graph.linear(self.head, x, exact=True)
            graph.output("logits", logits, ["batch", self.config.classes])
        graph.output("embedding", x, ["batch", self.width])
        if self.detector:
            self.detector.emit(graph, x)

    def emit_pooled(self, graph: Graph, x: Value, lengths: Value) -> Value:
        mode = self.config.pooling
        if mode != "first":
            return graph.pool(self.encoder.emit(graph, x, Layout(lengths)), lengths, mode)
        first = graph.op("Unsqueeze", graph.op("Sub", lengths, lengths), [1])  # zeros [batch, 1]
        return graph.op("Squeeze", self.encoder.emit(graph, x, Layout(lengths), first), [1])
