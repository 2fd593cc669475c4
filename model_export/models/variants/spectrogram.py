"""Two-dimensional patches, for a spectrogram whose steps are frames and whose channels are bins."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...graph import stock
from ...graph.graph import Graph, Value
from ..stems import Stem, emit_shorten, fill_padding, padding_of, shorten
from .groups import cut, emit_cut


class SpectrogramStem(Stem):
    """A token is `frames` steps of one band of `bins` channels. Tokens go by time, then by band.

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
        runs = cut(fill_padding(x, padding_of(x, lengths)), self.frames)
        planes = functional.pad(runs.view(len(runs), -1, self.channels), (0, self.spare))
        patches = planes.unflatten(2, (bands, -1)).transpose(1, 2).flatten(2)
        tokens = self.project(patches) + self.bands
        return tokens.view(len(x), -1, width), shorten(lengths, self.frames) * bands

    def emit(self, graph: Graph, x: Value, lengths: Value) -> tuple[Value, Value]:
        op, (bands, width) = graph.op, self.bands.shape
        real = op("Unsqueeze", stock.real_tokens(graph, x, lengths), [2])
        runs = emit_cut(graph, op("Where", real, x, 0.0), self.frames)
        planes = op("Pad", op("Reshape", runs, [0, -1, self.channels]), [0, 0, 0, 0, 0, self.spare])
        patches = op("Transpose", op("Reshape", planes, [0, 0, bands, -1]), perm=[0, 2, 1, 3])
        tokens = graph.linear(self.project, op("Reshape", patches, [0, 0, -1]), exact=True)
        shape = op("Concat", graph.size(x, 0), [-1, width], axis=0)
        lengths = op("Mul", emit_shorten(graph, lengths, self.frames), np.int32(bands))
        return op("Reshape", op("Add", tokens, self.bands), shape), lengths
