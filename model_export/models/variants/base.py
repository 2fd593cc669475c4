"""What the attention variants share: one block's weights, used in another way."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqserve.core.errors import InputError

from ...graph.blocks import Layout
from ...graph.graph import Graph, Value
from ..blocks import Attention
from ..config import EncoderConfig
from ..positions import RelativeBias


def lengths_of(x: Tensor, layout: Layout[Tensor]) -> Tensor:
    """For code that knows padding, but not holes."""
    if layout.key_mask is not None:
        raise InputError("This model masks tokens. Remove `attention`, `merges` and `conformer`.")
    if layout.lengths is None:
        return torch.full((len(x),), x.shape[1], device=x.device)
    return layout.lengths


def emit_lengths(graph: Graph, x: Value, layout: Layout[Value]) -> Value:
    tokens = graph.cast(graph.size(x, 1), np.int32)
    return layout.lengths or graph.op("Expand", tokens, graph.size(x, 0))


def emit_take(graph: Graph, x: Value, positions: Value) -> Value:
    """The twin of `take_tokens`."""
    indices = graph.op("Unsqueeze", graph.cast(positions, np.int64), [2])
    return graph.op("GatherND", x, indices, batch_dims=1)


class Variant(nn.Module, ABC):
    """Stands in for a layer's `Attention`. `attend` and `emit_attend` are twins."""

    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__()
        self.config, self.index = config, index
        self.settings: Any = config.attention
        self.block = Attention(config, rotary=config.positions == "rotary")

    @abstractmethod
    def attend(self, x: Tensor, lengths: Tensor, bias: RelativeBias | None) -> Tensor:
        """[batch, tokens, width] -> the same, with the norm and the residual."""

    @abstractmethod
    def emit_attend(
        self, graph: Graph, x: Value, lengths: Value, bias: RelativeBias | None
    ) -> Value: ...

    def forward(self, x: Tensor, layout: Layout[Tensor], bias: RelativeBias | None) -> Tensor:
        return self.attend(x, lengths_of(x, layout), bias)

    def emit(
        self,
        graph: Graph,
        x: Value,
        layout: Layout[Value],
        bias: RelativeBias | None,
        queries: Value | None,
    ) -> Value:
        x = self.emit_attend(graph, x, emit_lengths(graph, x, layout), bias)
        return x if queries is None else emit_take(graph, x, queries)

    def emit_enter(self, graph: Graph, x: Value, lengths: Value) -> Value:
        pre_norm = self.config.norm_position == "pre"
        return graph.norm(self.block.norm, x, lengths) if pre_norm else x


class Mixer(Variant):
    """A variant that only changes how projected queries, keys and values are mixed."""

    projections: tuple[str, ...] = ("query", "key", "value")

    @abstractmethod
    def mix(self, parts: list[Tensor], lengths: Tensor) -> Tensor:
        """The projections, each [batch, tokens, inner] -> one of that shape."""

    @abstractmethod
    def emit_mix(self, graph: Graph, parts: list[Value], lengths: Value) -> Value: ...

    def attend(self, x: Tensor, lengths: Tensor, bias: RelativeBias | None) -> Tensor:
        block, entered = self.block, self.block.enter(x)
        parts = [getattr(block, name)(entered) for name in self.projections]
        return block.leave(x, block.out(self.mix(parts, lengths)))

    def emit_attend(
        self, graph: Graph, x: Value, lengths: Value, bias: RelativeBias | None
    ) -> Value:
        block, entered = self.block, self.emit_enter(graph, x, lengths)
        parts = [graph.linear(getattr(block, name), entered, lengths) for name in self.projections]
        update = graph.linear(block.out, self.emit_mix(graph, parts, lengths), lengths)
        x = graph.op("Add", x, update)
        return x if self.config.norm_position == "pre" else graph.norm(block.norm, x, lengths)
