"""Stem, encoder, masked pooling and a linear head, with an optional filter bank beside them."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from seqserve.core.record import Record

from ..graph.builder import Value
from ..graph.framing import STRETCHED_POSITIONS
from ..graph.graph import Graph, Layout
from .blocks import pool
from .config import EncoderConfig
from .encoder import Encoder
from .filters import FilterBank, NoveltyDetector, Signature
from .network import Network
from .stems import ConvolutionStem, Differences, PatchStem, SpectrogramStem, Stem

StemKind = Literal["convolution", "patch", "step", "spectrogram"]


class SeriesConfig(Record):
    channels: PositiveInt
    classes: PositiveInt
    encoder: EncoderConfig = EncoderConfig()
    stem: StemKind = "convolution"
    patch: PositiveInt = 1  # steps in one token, after `stride`; the step stem ignores it
    stride: PositiveInt = 1  # this and the next two shape the convolutional stem
    stem_width: int = Field(64, ge=2, multiple_of=2)
    dilations: tuple[PositiveInt, ...] = (1, 2, 4)
    bins: PositiveInt = 16  # channels in one token of the spectrogram stem
    position_rows: int = Field(16, ge=2)  # of learned positions
    pooling: Literal["mean", "mean_max"] = "mean_max"  # a mean alone dilutes a short event
    filters: NonNegativeInt = 0  # in the bank
    filter_dilations: tuple[PositiveInt, ...] = Field((1,), min_length=1)
    prototypes: NonNegativeInt = 0  # of the novelty detector; 0 for none
    signature_dilations: tuple[PositiveInt, ...] = ()

    @property
    def token_steps(self) -> int:
        return {"convolution": self.stride * self.patch, "step": 1}.get(self.stem, self.patch)

    @property
    def bands(self) -> int:
        """The tokens that each run of `token_steps` becomes."""
        return -(-self.channels // self.bins) if self.stem == "spectrogram" else 1


class StretchedPositions(nn.Module):
    """A learned table, interpolated so that its ends meet each row's first and last token."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(0.2 * torch.randn(rows, width))

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        last = len(self.table) - 1
        tokens = torch.arange(x.shape[1], device=x.device)
        place = (tokens * last / (lengths[:, None] - 1).clamp(min=1)).clamp(max=last)
        low = place.floor().clamp(max=last - 1)
        rises = self.table.diff(dim=0)[low.long()]
        return x + (self.table[low.long()] + rises * (place - low)[..., None])

    def emit(self, graph: Graph, x: Value, lengths: Value) -> Value:
        return graph.fuse(STRETCHED_POSITIONS, x, lengths, self.table)


def make_stem(config: SeriesConfig) -> Stem:
    inputs, width = 2 * config.channels, config.encoder.width
    if config.stem == "spectrogram":
        return SpectrogramStem(config.channels, width, config.patch, config.bins)
    if config.stem != "convolution":
        return PatchStem(inputs, width, config.token_steps)
    return ConvolutionStem(
        inputs, width, config.stem_width, config.dilations, config.stride, config.patch
    )


def make_bank(config: SeriesConfig) -> FilterBank:
    return FilterBank(config.channels, config.filters, config.filter_dilations, config.classes)


class SeriesClassifier(Network):
    """Maps `values` [batch, steps, channels] and `lengths` to `logits`, `embedding`, `distance`."""

    kind = "series_classifier"
    Config = SeriesConfig
    config: SeriesConfig

    def __init__(self, config: SeriesConfig) -> None:
        super().__init__()
        self.config, encoder = config, config.encoder
        self.differences = Differences(config.channels)
        self.stem = make_stem(config)
        self.positions = None
        if encoder.positions == "learned":
            self.positions = StretchedPositions(config.position_rows, encoder.width)
            encoder = encoder.model_copy(update={"positions": "none"})
        self.encoder = Encoder(encoder)
        pooled = encoder.width * (1 if config.pooling == "mean" else 2)
        self.head = nn.Linear(pooled, config.classes)
        self.bank = make_bank(config) if config.filters else None
        self.signature: Signature | None = None
        self.detector: NoveltyDetector | None = None
        if config.prototypes:
            self.signature = Signature(config.channels, config.signature_dilations)
            self.detector = NoveltyDetector(self.signature.width, config.prototypes)

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        features, lengths = self.differences(inputs["values"]), inputs["lengths"]
        embedding = self.embed(features, lengths)
        outputs = {"logits": self.head(embedding), "embedding": embedding}
        if self.bank:
            outputs["logits"] = outputs["logits"] + self.bank(features, lengths)
        if self.signature and self.detector and not self.training:
            outputs["distance"] = self.detector(self.signature(features, lengths))
        return outputs

    def embed(self, features: Tensor, lengths: Tensor) -> Tensor:
        x, lengths = self.stem(features, lengths)
        if self.positions:
            x = self.positions(x, lengths)
        x = self.encoder(x, Layout(lengths))
        if self.config.pooling == "mean":
            return pool(x, lengths, "mean")
        return torch.cat([pool(x, lengths, "mean"), pool(x, lengths, "max")], 1)

    def encoder_logits(self, inputs: dict[str, Tensor]) -> Tensor:
        """Computes the logits without the bank: the part that gradients train."""
        logits: Tensor = self.head(
            self.embed(self.differences(inputs["values"]), inputs["lengths"])
        )
        return logits

    def set_detector(self, signature: Signature, detector: NoveltyDetector) -> None:
        self.signature, self.detector = signature, detector
        sizes = {"prototypes": detector.size, "signature_dilations": signature.dilations}
        self.config = self.config.model_copy(update=sizes)

    def reset_bank(self, filters: int) -> None:
        """Puts in a blank bank of this size. 0 leaves none."""
        self.config = self.config.model_copy(update={"filters": filters})
        self.bank = make_bank(self.config) if filters else None

    def emit(self, graph: Graph) -> None:
        values = graph.input("values", np.float32, ["batch", "steps", self.config.channels])
        steps = graph.input("lengths", np.int32, ["batch"])
        features = self.differences.emit(graph, values)
        x, lengths = self.stem.emit(graph, features, steps)
        if self.positions:
            x = self.positions.emit(graph, x, lengths)
        x = self.encoder.emit(graph, x, Layout(lengths))
        alone = self.config.pooling == "mean"
        x = graph.pool(x, lengths, "mean") if alone else graph.segments(x, lengths, 0)
        logits = graph.linear(self.head, x, exact=True)
        if self.bank:
            logits = graph.op("Add", logits, self.bank.emit(graph, features, steps))
        graph.output("logits", logits, ["batch", self.config.classes])
        graph.output("embedding", x, ["batch", self.head.in_features])
        if self.signature and self.detector:
            distance = self.detector.emit(graph, self.signature.emit(graph, features, steps))
            graph.output("distance", distance, ["batch", 1])
