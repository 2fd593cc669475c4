"""Token ids -> encoder -> pooling -> class scores. BERT and its relatives map onto this."""

from typing import Literal, cast

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from seqserve.data.record import Record

from ..graph.blocks import Layout
from ..graph.graph import Graph, Value
from .config import EncoderConfig
from .encoder import Encoder
from .layout import pool
from .network import Network
from .novelty import NoveltyDetector

TextPooling = Literal["first", "mean", "max"]


class TextConfig(Record):
    encoder: EncoderConfig
    vocabulary: PositiveInt
    classes: PositiveInt
    token_types: int = 0  # rows of the table that tells the two sentences of a pair apart
    pooling: TextPooling = "mean"
    pooler: Literal["tanh", "relu"] | None = None  # a square layer before the class scores
    prototypes: NonNegativeInt = 0  # of the novelty detector; 0 for none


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
        self.encoder = Encoder(config.encoder)
        self.pooler = nn.Linear(width, width) if config.pooler else None
        self.dropout = nn.Dropout(config.encoder.dropout)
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
        if self.pooler:
            x = cast(Tensor, self.pooler(x))
            x = x.tanh() if self.config.pooler == "tanh" else x.relu()
        return x

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        embedding = self.features(inputs)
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
            x = graph.linear(self.pooler, x, exact=True)
            x = graph.op("Tanh" if self.config.pooler == "tanh" else "Relu", x)
        logits = graph.linear(self.head, x, exact=True)
        graph.output("logits", logits, ["batch", self.config.classes])
        graph.output("embedding", x, ["batch", self.head.in_features])
        if self.detector:
            self.detector.emit(graph, x)

    def emit_pooled(self, graph: Graph, x: Value, lengths: Value) -> Value:
        mode = self.config.pooling
        if mode != "first":
            return graph.pool(self.encoder.emit(graph, x, Layout(lengths)), lengths, mode)
        first = graph.op("Unsqueeze", graph.op("Sub", lengths, lengths), [1])  # zeros [batch, 1]
        return graph.op("Squeeze", self.encoder.emit(graph, x, Layout(lengths), first), [1])
