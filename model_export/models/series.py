"""The series classifier: a stem, the encoder, pooling, a head, and an optional filter bank."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, cast

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from seqserve.core.record import Record

from ..blocks import (
    EncoderConfig,
    Layout,
    convolve,
    fill_padding,
    mark_padding,
    pool,
    pool_segments,
    shorten_lengths,
)
from ..graph.builder import Value, Values, concat, operator
from ..graph.graph import Graph, zero_padding
from .encoder import Encoder, emit_segments
from .filters import FilterBank, NoveltyDetector, Signature
from .network import Network
from .variants import cut_groups, emit_cut_groups


@operator("DifferencesV1")
def append_differences(x: Value, gain: Value) -> list[Value]:
    """Appends each channel's change, times its `gain`, to x [batch, steps, channels]."""
    return [concat([x, (x - concat([x[:, :1], x[:, :-1]], 1)) * gain])]


class Differences(nn.Module):
    """Appends each channel's change since the step before, scaled to about the values' size."""

    gain: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("gain", torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, x.diff(dim=1, prepend=x[:, :1]) * self.gain], -1)

    def emit(self, graph: Graph, x: Value) -> Value:
        return graph.fuse(append_differences, x, self.gain)


class Stem(nn.Module, ABC):
    """Turns steps [batch, steps, channels] into tokens [batch, tokens, width]."""

    @abstractmethod
    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Makes the tokens, and counts the real ones in each row."""

    @abstractmethod
    def emit(self, graph: Graph, x: Value, lengths: Value) -> tuple[Value, Value]: ...


class PatchStem(Stem):
    """One linear layer on each run of `size` steps. With size 1, every step is a token."""

    def __init__(self, inputs: int, width: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.project = nn.Linear(inputs * size, width)

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = fill_padding(x, mark_padding(x, lengths))
        x = functional.pad(x, (0, 0, 0, -x.shape[1] % self.size))
        patches = x.reshape(len(x), -1, self.project.in_features)
        return self.project(patches), shorten_lengths(lengths, self.size)

    def emit(self, graph: Graph, x: Value, lengths: Value) -> tuple[Value, Value]:
        if self.size > 1:
            x = zero_padding(x, lengths).pad(0, -x.size(1) % self.size, 0)
            x = x.reshape(0, -1, self.project.in_features)
        lengths = shorten_lengths(lengths, self.size)
        return graph.linear(self.project, x, lengths, exact=True), lengths


class Convolution(nn.Module):
    """Convolution, batch norm over the real steps, and ReLU. Export folds the norm away."""

    def __init__(self, inputs: int, outputs: int, taps: int, dilation: int) -> None:
        super().__init__()
        self.layer = nn.Conv1d(inputs, outputs, taps, dilation=dilation, bias=False)
        self.norm = nn.BatchNorm1d(outputs)

    def forward(self, x: Tensor, padding: Tensor | None) -> Tensor:
        """Convolves x, whose padding must be zeros. So is the result's."""
        y = convolve(self.layer, x)
        flat = y.flatten(0, 1)
        self.norm.train(self.training and len(flat) > 1)  # one step has no variance
        if padding is None:
            return cast(Tensor, self.norm(flat).relu_().view(y.shape))
        real = (~padding).flatten().nonzero()[:, 0]
        normed = self.norm(flat.index_select(0, real)).relu_()
        return torch.zeros_like(flat).index_copy_(0, real, normed).view(y.shape)

    def emit(self, graph: Graph, x: Value, lengths: Value, *, exact: bool = False) -> Value:
        layer, norm = self.layer, self.norm
        assert norm.running_var is not None and norm.running_mean is not None
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        folded = nn.Conv1d(
            layer.in_channels, layer.out_channels, layer.kernel_size[0], dilation=layer.dilation[0]
        )
        folded.weight = nn.Parameter(layer.weight * gain[:, None, None])
        folded.bias = nn.Parameter(norm.bias - norm.running_mean * gain)
        return graph.linear(folded, x, lengths, activation="relu", exact=exact)


class ConvolutionStem(Stem):
    """Sees the series at several scales.

    One convolution reads every step, and is pooled by `stride`. Residual convolutions with growing
    dilation follow, and their sum is pooled by `size` into tokens. Pooling keeps mean and maximum.
    """

    def __init__(
        self,
        inputs: int,
        width: int,
        filters: int,
        dilations: Sequence[int],
        stride: int,
        size: int,
    ) -> None:
        super().__init__()
        self.stride, self.size = stride, size
        self.first = Convolution(inputs, filters // 2 if stride > 1 else filters, 9, 1)
        self.layers = nn.ModuleList(Convolution(filters, filters, 3, each) for each in dilations)
        self.project = nn.Linear(2 * filters if size > 1 else filters, width)

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        padding = mark_padding(x, lengths)
        x = self.first(fill_padding(x, padding), padding)
        x, lengths = pool_segments(x, lengths, self.stride)
        padding = mark_padding(x, lengths)
        for layer in self.layers:
            x = x + layer(x, padding)
        x, lengths = pool_segments(x, lengths, self.size)
        return self.project(x), lengths

    def emit(self, graph: Graph, x: Value, lengths: Value) -> tuple[Value, Value]:
        x = self.first.emit(graph, x, lengths, exact=True)  # INT8 would blur the raw values
        x, lengths = emit_segments(graph, x, lengths, self.stride)
        for layer in cast(list[Convolution], self.layers):
            x = graph.add_residual(x, layer.emit(graph, x, lengths))
        x, lengths = emit_segments(graph, x, lengths, self.size)
        return graph.linear(self.project, x, lengths), lengths


class SpectrogramStem(Stem):
    """Makes a token of `frames` steps of each band of `bins` channels, by time and then by band.

    x holds the channels twice: the values, then their differences. All bands share one linear
    layer, so a pattern is learned once for every pitch, and a learned vector tells them apart.
    """

    def __init__(self, channels: int, width: int, frames: int, bins: int) -> None:
        super().__init__()
        self.channels, self.frames, self.bins = channels, frames, min(bins, channels)
        self.spare = -channels % self.bins  # zeros that fill the last band
        self.project = nn.Linear(2 * frames * self.bins, width)
        self.bands = nn.Parameter(0.2 * torch.randn((channels + self.spare) // self.bins, width))

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        bands, width = self.bands.shape
        runs = cut_groups(fill_padding(x, mark_padding(x, lengths)), self.frames)
        planes = functional.pad(runs.view(len(runs), -1, self.channels), (0, self.spare))
        patches = planes.unflatten(2, (bands, -1)).transpose(1, 2).flatten(2)
        tokens = self.project(patches) + self.bands
        return tokens.view(len(x), -1, width), shorten_lengths(lengths, self.frames) * bands

    def emit(self, graph: Graph, x: Value, lengths: Value) -> tuple[Value, Value]:
        bands, width = self.bands.shape
        runs = emit_cut_groups(zero_padding(x, lengths), self.frames)
        planes = runs.reshape(0, -1, self.channels).pad(0, 0, self.spare)
        patches = planes.reshape(0, 0, bands, -1).transpose(0, 2, 1, 3).reshape(0, 0, -1)
        tokens = graph.linear(self.project, patches, exact=True) + self.bands
        return tokens.reshape(x.size(0), -1, width), shorten_lengths(lengths, self.frames) * bands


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


@operator("StretchedPositionsV1")
def add_stretched_positions(x: Value, lengths: Value, table: Value) -> list[Value]:
    """Adds `table` [rows, width] to x, interpolated so that its ends meet each item's ends."""
    last, ends = table.size(0).cast(np.float32) - 1, (lengths.cast(np.float32) - 1).at_least(1)
    place = (x.count(1).cast(np.float32) * last / ends[:, None]).at_most(last)
    below = place.op("Floor").at_most(last - 1)
    rows = below.cast(np.int64)
    low, high = table[rows], table[rows + 1]
    return [x + (low + (high - low) * (place - below)[:, :, None])]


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
        return graph.fuse(add_stretched_positions, x, lengths, self.table)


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
        return pool(self.encoder(x, Layout(lengths)), lengths, self.config.pooling)

    def encoder_logits(self, inputs: dict[str, Tensor]) -> Tensor:
        """Computes the logits without the bank: the part that gradients train."""
        features = self.differences(inputs["values"])
        return cast(Tensor, self.head(self.embed(features, inputs["lengths"])))

    def set_detector(self, signature: Signature, detector: NoveltyDetector) -> None:
        self.signature, self.detector = signature, detector
        sizes = {"prototypes": detector.size, "signature_dilations": signature.dilations}
        self.config = self.config.model_copy(update=sizes)

    def reset_bank(self, filters: int) -> None:
        """Puts in a blank bank of this size. 0 leaves none."""
        self.config = self.config.model_copy(update={"filters": filters})
        self.bank = make_bank(self.config) if filters else None

    def emit(self, graph: Graph, inputs: Values) -> Values:
        features, steps = self.differences.emit(graph, inputs["values"]), inputs["lengths"]
        x, lengths = self.stem.emit(graph, features, steps)
        if self.positions:
            x = self.positions.emit(graph, x, lengths)
        x = graph.pool(self.encoder.emit(graph, x, Layout(lengths)), lengths, self.config.pooling)
        outputs = {"logits": graph.linear(self.head, x, exact=True), "embedding": x}
        if self.bank:
            outputs["logits"] += self.bank.emit(graph, features, steps)
        if self.signature and self.detector:
            signature = self.signature.emit(graph, features, steps)
            outputs["distance"] = self.detector.emit(graph, signature)
        return outputs
