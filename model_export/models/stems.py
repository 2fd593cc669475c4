"""From steps to tokens. Each stem maps [batch, steps, channels] to [batch, tokens, width]."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..graph.builder import Value
from ..graph.framing import DIFFERENCES
from ..graph.graph import Graph, emit_real_tokens
from .blocks import real_tokens
from .variants import cut_groups, emit_cut_groups


def shorten_lengths(lengths: Tensor, size: int) -> Tensor:
    return (lengths + size - 1) // size


def emit_shorten_lengths(graph: Graph, lengths: Value, size: int) -> Value:
    if size == 1:
        return lengths
    return graph.op("Div", graph.op("Add", lengths, np.int32(size - 1)), np.int32(size))


def mark_padding(x: Tensor, lengths: Tensor) -> Tensor | None:
    """Marks the padding as bool [batch, steps], or gives None where there is none."""
    return ~real_tokens(lengths, x.shape[1]) if bool((lengths < x.shape[1]).any()) else None


def fill_padding(x: Tensor, padding: Tensor | None, value: float = 0.0) -> Tensor:
    return x if padding is None else x.masked_fill(padding[..., None], value)


def as_image(x: Tensor) -> Tensor:
    """Views x as [batch, channels, 1, steps] with channels last, which is fastest on a CPU."""
    return x.unsqueeze(1).permute(0, 3, 1, 2)


def from_image(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).squeeze(1)  # indexing would copy the gradient


def pool_segments(x: Tensor, lengths: Tensor, size: int) -> Tensor:
    """The twin of `Graph.segments`."""
    padding = mark_padding(x, lengths)
    image = as_image(fill_padding(x, padding))
    sums = from_image(functional.avg_pool2d(image, (1, size), ceil_mode=True, divisor_override=1))
    image = as_image(fill_padding(x, padding, -1e30))
    peaks = from_image(functional.max_pool2d(image, (1, size), ceil_mode=True))
    counts = (lengths[:, None] - size * torch.arange(sums.shape[1], device=x.device)).clamp(0, size)
    peaks = fill_padding(peaks, None if padding is None else counts == 0)
    return torch.cat([sums / counts.clamp(min=1)[..., None], peaks], -1)


def convolve(layer: nn.Conv1d, x: Tensor) -> Tensor:
    """Convolves [batch, steps, in], with zeros beyond the ends and no transposing."""
    (taps,), (dilation,) = layer.kernel_size, layer.dilation
    padding, spread = (0, taps // 2 * dilation), (1, dilation)
    weight = layer.weight.unsqueeze(2)
    return from_image(functional.conv2d(as_image(x), weight, layer.bias, 1, padding, spread))


class Differences(nn.Module):
    """Appends each channel's change since the step before, scaled to about the values' size."""

    gain: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("gain", torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, x.diff(dim=1, prepend=x[:, :1]) * self.gain], -1)

    def emit(self, graph: Graph, x: Value) -> Value:
        return graph.fuse(DIFFERENCES, x, self.gain)


class Stem(nn.Module, ABC):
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
            real = graph.op("Unsqueeze", emit_real_tokens(graph, x, lengths), [2])
            extra = graph.op("Mod", graph.op("Neg", graph.size(x, 1)), [self.size])
            pads = graph.op("Concat", [0, 0, 0, 0], extra, [0], axis=0)
            x = graph.op("Pad", graph.op("Where", real, x, 0.0), pads)
            x = graph.op("Reshape", x, [0, -1, self.project.in_features])
        lengths = emit_shorten_lengths(graph, lengths, self.size)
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
        return graph.convolution(folded, x, lengths, activation="relu", exact=exact)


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
        if self.stride > 1:
            x, lengths = (
                pool_segments(x, lengths, self.stride),
                shorten_lengths(lengths, self.stride),
            )
            padding = mark_padding(x, lengths)
        for layer in self.layers:
            x = x + layer(x, padding)
        if self.size > 1:
            x, lengths = pool_segments(x, lengths, self.size), shorten_lengths(lengths, self.size)
        return self.project(x), lengths

    def emit(self, graph: Graph, x: Value, lengths: Value) -> tuple[Value, Value]:
        x = self.first.emit(graph, x, lengths, exact=True)  # INT8 would blur the raw values
        if self.stride > 1:
            x = graph.segments(x, lengths, self.stride)
            lengths = emit_shorten_lengths(graph, lengths, self.stride)
        for layer in cast(list[Convolution], self.layers):
            x = graph.add_residual(x, layer.emit(graph, x, lengths))
        if self.size > 1:
            x, lengths = (
                graph.segments(x, lengths, self.size),
                emit_shorten_lengths(graph, lengths, self.size),
            )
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
        op, (bands, width) = graph.op, self.bands.shape
        real = op("Unsqueeze", emit_real_tokens(graph, x, lengths), [2])
        runs = emit_cut_groups(graph, op("Where", real, x, 0.0), self.frames)
        planes = op("Pad", op("Reshape", runs, [0, -1, self.channels]), [0, 0, 0, 0, 0, self.spare])
        patches = op("Transpose", op("Reshape", planes, [0, 0, bands, -1]), perm=[0, 2, 1, 3])
        tokens = graph.linear(self.project, op("Reshape", patches, [0, 0, -1]), exact=True)
        shape = op("Concat", graph.size(x, 0), [-1, width], axis=0)
        lengths = op("Mul", emit_shorten_lengths(graph, lengths, self.frames), np.int32(bands))
        return op("Reshape", op("Add", tokens, self.bands), shape), lengths
