"""Token merging: later layers work on fewer, coarser tokens."""

from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from ...graph.blocks import Layout
from ...graph.graph import Graph, Value
from ..config import EncoderConfig
from ..stems import emit_shorten, segments, shorten
from .base import emit_lengths, lengths_of


class Merges(nn.Module):
    """Before a layer, runs of tokens become one: a linear layer on their mean and their maximum.

    After the last layer each is repeated, so that a head gets as many tokens as the stem made.
    Without `merges` in the config, nothing here does anything.
    """

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.sizes = {index: size for index, size in enumerate(config.merges) if size > 1}
        self.total = config.merged
        for index in self.sizes:
            project = nn.Linear(2 * config.width, config.width)
            with torch.no_grad():  # it starts out passing the residual stream on
                project.weight.copy_(torch.eye(config.width).repeat(1, 2) / 2)
                project.bias.zero_()
            self.add_module(str(index), project)

    def before(self, index: int) -> nn.Linear:
        return cast(nn.Linear, self.get_submodule(str(index)))

    def forward(
        self, index: int, x: Tensor, layout: Layout[Tensor]
    ) -> tuple[Tensor, Layout[Tensor]]:
        if not (size := self.sizes.get(index)):
            return x, layout
        lengths = lengths_of(x, layout)
        x = self.before(index)(segments(x, lengths, size))
        return x, replace(layout, lengths=shorten(lengths, size))

    def emit(
        self, graph: Graph, index: int, x: Value, layout: Layout[Value]
    ) -> tuple[Value, Layout[Value]]:
        if not (size := self.sizes.get(index)):
            return x, layout
        lengths = emit_lengths(graph, x, layout)
        x, lengths = graph.segments(x, lengths, size), emit_shorten(graph, lengths, size)
        return graph.linear(self.before(index), x, lengths), replace(layout, lengths=lengths)

    def spread(self, x: Tensor, given: Tensor) -> Tensor:
        """As many tokens as `given` has."""
        return x.repeat_interleave(self.total, 1)[:, : given.shape[1]] if self.sizes else x

    def emit_spread(self, graph: Graph, x: Value, given: Value) -> Value:
        if not self.sizes:
            return x
        return graph.op("Gather", x, graph.op("Div", graph.count(given, 1), self.total), axis=1)

    def emit_places(self, graph: Graph, positions: Value) -> Value:
        """Where the tokens at int32 `positions` are in the last layer."""
        return graph.op("Div", positions, np.int32(self.total)) if self.sizes else positions
