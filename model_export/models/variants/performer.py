"""Performer (Choromanski et al. 2021): softmax estimated with positive random features.

exp(q . k) is the mean over Gaussian w of exp(w . q - |q|^2 / 2) exp(w . k - |k|^2 / 2). So each
feature w sums the values once, and a query then attends to those sums instead of to the tokens.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...graph import stock
from ...graph.blocks import Layout
from ...graph.graph import Graph, Value
from ..blocks import HIDDEN_SCORE
from ..config import EncoderConfig, Performer
from ..layout import real_tokens
from .base import Mixer


def orthogonal_features(count: int, width: int) -> Tensor:
    """[count, width]: Gaussian rows, orthogonal within each run of `width`, for less variance."""
    runs = [torch.nn.init.orthogonal_(torch.empty(width, width)) for _ in range(0, count, width)]
    lengths: Tensor = torch.randn(count, width).norm(dim=1, keepdim=True)
    return torch.cat(runs)[:count] * lengths


class PerformerAttention(Mixer):
    settings: Performer
    features: Tensor  # [features, head], with the square root of the score scale

    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__(config, index)
        features = orthogonal_features(self.settings.features, config.head_size)
        self.register_buffer("features", features * math.sqrt(self.block.scale))

    def mix(self, parts: list[Tensor], lengths: Tensor) -> Tensor:
        q, k, v = (each.unflatten(2, (self.config.heads, -1)).transpose(1, 2) for each in parts)
        real = real_tokens(lengths, k.shape[2])[:, None]
        damping = torch.where(real, -self.block.scale / 2 * k.square().sum(3), HIDDEN_SCORE)
        scores = self.features @ k.mT + damping[:, :, None]  # [batch, heads, features, tokens]
        means, masses = scores.softmax(3) @ v, scores.logsumexp(3)
        weights = functional.softmax(q @ self.features.T + masses[:, :, None], 3)
        mixed: Tensor = weights @ means
        return mixed.transpose(1, 2).flatten(2)

    def emit_mix(self, graph: Graph, parts: list[Value], lengths: Value) -> Value:
        op, heads, head = graph.op, self.config.heads, self.config.head_size
        q, k, v = (op("Reshape", each, [0, 0, heads, head]) for each in parts)
        means, masses = self.emit_sums(graph, k, v, lengths)
        # One more number in each head carries the mass: [q, 1] . [w, mass].
        features = op("Expand", self.features[:, None], op("Shape", means))
        q, k, v = (
            op("Reshape", each, [0, 0, -1])
            for each in (
                append(graph, q, 1.0),
                op("Concat", features, masses, axis=3),
                append(graph, means, 0.0),
            )
        )
        mixed = graph.attention(q, k, v, Layout(), heads=heads, head_size=head + 1, scale=1.0)
        mixed = op("Slice", op("Reshape", mixed, [0, 0, heads, -1]), [0], [head], [3])
        return op("Reshape", mixed, [0, 0, -1])

    def emit_sums(self, graph: Graph, k: Value, v: Value, lengths: Value) -> tuple[Value, Value]:
        """Each feature's mean value [batch, features, heads, head], and the log of its mass.

        In float64, whose range needs no shift, and where the order of a sum, which does change
        with the batch, is lost in rounding back to float32.
        """
        op, head = graph.op, self.config.head_size
        real = op("Unsqueeze", stock.real_tokens(graph, k, lengths), [1, 3])
        k, v = (
            graph.cast(op("Transpose", each, perm=[0, 2, 1, 3]), np.float64)
            for each in (k, append(graph, v, 1.0))
        )
        damping = op("MatMul", op("Mul", k, k), np.full((head, 1), -self.block.scale / 2))
        k = op("Concat", k, op("Where", real, damping, np.float64(HIDDEN_SCORE)), axis=3)
        features = functional.pad(self.features, (0, 1), value=1.0).double()
        weights = op("Exp", op("MatMul", features, op("Transpose", k, perm=[0, 1, 3, 2])))
        sums = op("Transpose", op("MatMul", weights, v), perm=[0, 2, 1, 3])
        values, mass = graph.node("Split", [sums, [head, 1]], 2, axis=3)
        mass = op("Add", mass, np.finfo(np.float64).tiny)
        means, logs = op("Div", values, mass), op("Log", mass)
        return graph.cast(means, np.float32), graph.cast(logs, np.float32)


def append(graph: Graph, x: Value, value: float) -> Value:
    """One more entry on the last of four axes."""
    return graph.op("Pad", x, [0, 0, 0, 0, 0, 0, 0, 1], value)
