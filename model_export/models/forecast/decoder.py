"""The autoregressive head: each future patch attends to the history and to those before it."""

from typing import cast

import torch
from torch import Tensor, nn

from ...graph.blocks import Layout
from ...graph.graph import Graph, Value
from ..blocks import Attention
from ..config import EncoderConfig
from .heads import Head, Readout


class DecoderHead(Head):
    """Masked attention and cross attention; the readout brings the feed-forward block.

    Training feeds it the true patch before each one. The graph feeds it its own medians: the
    patches are unrolled there, each adding one key and value to those cached.
    """

    def __init__(self, config: EncoderConfig, tokens: int, readout: Readout) -> None:
        super().__init__(config, tokens, readout)
        self.previous = nn.Linear(readout.patch, config.width, bias=False)
        self.positions = nn.Parameter(0.1 * torch.randn(readout.patches, config.width))
        self.attention = Attention(config, causal=True)
        self.cross = Attention(config)

    def decode(self, memory: Tensor, known: Tensor, future: Tensor, before: Tensor) -> Tensor:
        """The first n + 1 patches, given the values of the first n: [batch, n, patch]."""
        count = before.shape[1] + 1
        x = self.previous(nn.functional.pad(before, (0, 0, 1, 0)))
        x = self.attention(x + known[:, :count] + self.positions[:count], Layout())
        return cast(Tensor, self.readout(self.cross(x, Layout(), None, memory), future[:, :count]))

    def forward(
        self, memory: Tensor, known: Tensor, future: Tensor, teacher: Tensor | None
    ) -> Tensor:
        if teacher is not None:
            return self.decode(memory, known, future, teacher[:, :-1])
        forecast = self.decode(memory, known, future, future[:, :0, :, 0])
        while forecast.shape[1] < self.readout.patches:  # no cache: the graph's plain twin
            forecast = self.decode(memory, known, future, forecast[..., 0])
        return forecast

    def emit(self, graph: Graph, memory: Value, known: Value, future: Value) -> Value:
        own, cross = self.attention, self.cross
        history = [graph.linear(layer, memory) for layer in (cross.key, cross.value)]
        known = graph.op("Add", known, self.positions)
        cache: list[Value] = []
        patches: list[Value] = []
        readout, joined = self.readout, self.readout.joined()
        for place in range(readout.patches):
            steps = range(readout.horizon)[place * readout.patch : (place + 1) * readout.patch]
            x = graph.op("Slice", known, [place], [place + 1], [1])
            ahead = graph.op("Slice", future, [steps.start], [steps.stop], [1])
            if patches:
                median = graph.op("Gather", patches[-1], [0], axis=2)
                median = graph.op("Reshape", median, [0, 1, self.readout.patch])
                x = graph.op("Add", x, graph.linear(self.previous, median, exact=True))
            normed = graph.norm(own.norm, x)
            new = [graph.linear(layer, normed) for layer in (own.key, own.value)]
            cache = [
                graph.op("Concat", *pair, axis=1) for pair in zip(cache, new, strict=False)
            ] or new
            x = attend(graph, own, x, normed, *cache)
            x = attend(graph, cross, x, graph.norm(cross.norm, x), *history)
            patches.append(readout.emit(graph, joined, x, ahead, steps))
        return graph.op("Concat", *patches, axis=1)


def attend(graph: Graph, block: Attention, x: Value, normed: Value, k: Value, v: Value) -> Value:
    q = graph.linear(block.query, normed)
    heads, head_size = block.config.heads, block.config.head_size
    mixed = graph.attention(q, k, v, Layout(), heads=heads, head_size=head_size, scale=block.scale)
    return graph.op("Add", x, graph.linear(block.out, mixed))
