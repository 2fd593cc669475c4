"""Token ids -> encoder -> pooling -> class scores. BERT and its relatives map onto this."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from seqserve.core.record import Record

from ..graph.blocks import Activation, Layout
from ..graph.graph import Graph, Value
from .blocks import ACTIVATIONS
from .config import EncoderConfig
from .encoder import Encoder
from .layout import pool
from .modernbert import ModernEncoder
from .network import Network
from .novelty import NoveltyDetector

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


def unit_length(width: int) -> nn.RMSNorm:
    """Divides a vector by its length, as a norm that the kernels have."""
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
        self.unit = unit_length(width) if config.normalize else None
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
        """[batch, width]: what the head reads."""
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
