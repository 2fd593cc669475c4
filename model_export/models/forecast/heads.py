"""Heads that make all future patches at once, and the readout that every head ends in."""

from abc import ABC, abstractmethod
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from ...graph.graph import Graph, Value
from ..blocks import FeedForward
from ..config import EncoderConfig


def linear_layer(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight, layer.bias = nn.Parameter(weight.detach()), nn.Parameter(bias.detach())
    return layer


class Readout(nn.Module):
    """One token for each future patch -> the median and the log distances of its steps.

    The median is a linear model of the step's future features, with `fixed` weights, plus a
    correction: the token chooses a change to those weights, and an offset.
    """

    fixed: Tensor

    def __init__(
        self, config: EncoderConfig, horizon: int, patch: int, features: int, dropout: float
    ) -> None:
        super().__init__()
        self.horizon, self.patch, self.features = horizon, patch, features
        self.patches = -(-horizon // patch)
        self.feed_forward = FeedForward(config)
        self.dropout = nn.Dropout(dropout)
        self.steps = nn.Linear(config.width, 3 * patch)
        self.choice = nn.Linear(config.width, features, bias=False)
        self.register_buffer("fixed", torch.zeros(self.patches, patch, features))
        for each in (self.steps.weight, self.steps.bias, self.choice.weight):
            nn.init.zeros_(each)  # training starts from the linear model
        with torch.no_grad():
            self.steps.bias.view(patch, 3)[:, 1:] = 0.3

    def linear(self, future: Tensor) -> Tensor:
        """[batch, horizon, features] -> the median without the correction."""
        return (self.fixed.flatten(0, 1)[: future.shape[1]] * future).sum(2)

    @torch.no_grad()
    def scale_correction(self, share: float) -> None:
        for each in (self.steps.weight[::3], self.steps.bias[::3], self.choice.weight):
            each *= share

    def forward(self, tokens: Tensor, future: Tensor) -> Tensor:
        """[batch, n, width] and [batch, n, patch, features] -> [batch, n, patch, 3]."""
        tokens = self.dropout(self.feed_forward(tokens))
        weights = self.choice(tokens)[:, :, None] + self.fixed[: tokens.shape[1]]
        guided = nn.functional.pad((weights * future).sum(3, keepdim=True), (0, 2))
        return cast(Tensor, self.steps(tokens).unflatten(2, (self.patch, 3)) + guided)

    def joined(self) -> nn.Linear:
        """`steps` and `choice` as one layer."""
        weight = torch.cat([self.steps.weight, self.choice.weight])
        return linear_layer(weight, nn.functional.pad(self.steps.bias, (0, self.features)))

    def emit(
        self, graph: Graph, joined: nn.Linear, tokens: Value, future: Value, steps: range
    ) -> Value:
        """As `forward` for the patches that hold `steps`, but by step: [batch, steps, 3]."""
        tokens = graph.feed_forward(self.feed_forward, tokens, None)
        fixed = self.fixed.flatten(0, 1)[steps.start : steps.stop]
        return graph.readout(joined, tokens, fixed, future, self.patch)


class Head(nn.Module, ABC):
    def __init__(self, config: EncoderConfig, tokens: int, readout: Readout) -> None:
        super().__init__()
        self.width, self.tokens, self.readout = config.width, tokens, readout

    @abstractmethod
    def forward(
        self, memory: Tensor, known: Tensor, future: Tensor, teacher: Tensor | None
    ) -> Tensor:
        """`known` [batch, patches, width] embeds `future`. Gives what `Readout.forward` does."""

    @abstractmethod
    def emit(self, graph: Graph, memory: Value, known: Value, future: Value) -> Value:
        """By step: `future` is [batch, horizon, features], and the result [batch, horizon, 3]."""

    def emit_queries(self, graph: Graph, x: Value) -> Value | None:
        """The encoder's tokens that `emit` reads; None for all."""
        return None


class LinearHead(Head):
    """A linear projection over all tokens."""

    def __init__(self, config: EncoderConfig, tokens: int, readout: Readout) -> None:
        super().__init__(config, tokens, readout)
        self.project = nn.Linear(tokens * config.width, readout.patches * config.width)

    def forward(
        self, memory: Tensor, known: Tensor, future: Tensor, teacher: Tensor | None
    ) -> Tensor:
        tokens = self.project(self.readout.dropout(memory[:, -self.tokens :].flatten(1)))
        return cast(Tensor, self.readout(tokens.view_as(known) + known, future))

    def emit(self, graph: Graph, memory: Value, known: Value, future: Value) -> Value:
        size, readout = self.project.in_features, self.readout
        tokens = graph.patch_linear(self.project, memory, size, width=self.width, residual=known)
        return readout.emit(graph, readout.joined(), tokens, future, range(readout.horizon))


class LastHead(LinearHead):
    """Directly from the last token, which is then all that the last layer computes."""

    def __init__(self, config: EncoderConfig, tokens: int, readout: Readout) -> None:
        super().__init__(config, 1, readout)
        self.last = tokens - 1

    def emit_queries(self, graph: Graph, x: Value) -> Value:
        shape = graph.op("Concat", graph.size(x, 0), [1], axis=0)
        return graph.op("Expand", np.int32(self.last), shape)
