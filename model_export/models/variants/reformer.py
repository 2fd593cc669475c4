"""Reformer (Kitaev et al. 2020): tokens are sorted by a hash, so that similar ones meet."""

import numpy as np
import torch
from torch import Tensor, nn

from ...graph import stock
from ...graph.graph import Graph, Value
from ..config import EncoderConfig, Reformer
from ..layout import real_tokens
from .base import Mixer, emit_take
from .groups import Softmax, emit_group_starts, group_starts, take


class ReformerAttention(Mixer):
    """Keys are the queries, normalised. Each head hashes once, and is then a row of its own.

    In sorted order, a chunk sees itself and the chunk before. Padding sorts last.
    """

    settings: Reformer
    projections = ("query", "value")

    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__(config, index)
        del self.block.key
        self.softmax = Softmax(1, config.head_size, self.block.scale)
        self.key_norm = nn.RMSNorm(config.head_size, config.norm_eps)
        self.hash = nn.Linear(config.head_size, self.settings.buckets, bias=False)
        directions = torch.randn(self.settings.buckets // 2, config.head_size)
        self.hash.weight = nn.Parameter(torch.cat([directions, -directions]), requires_grad=False)

    def mix(self, parts: list[Tensor], lengths: Tensor) -> Tensor:
        heads, size = self.config.heads, self.settings.chunk
        q, v = (each.unflatten(2, (heads, -1)).transpose(1, 2).flatten(0, 1) for each in parts)
        lengths = lengths.repeat_interleave(heads)
        real = real_tokens(lengths, q.shape[1])
        order = torch.where(real, self.hash(q).argmax(2), self.settings.buckets).argsort(
            stable=True
        )
        q, v = take(q, order), take(v, order)
        keys = group_starts(q, size) + torch.arange(-size, size, device=q.device)
        mixed = self.softmax.sparse([q, self.key_norm(q.float()).to(q), v], lengths, size, keys)
        return (
            torch.unflatten(take(mixed, order.argsort()), 0, (-1, heads)).transpose(1, 2).flatten(2)
        )

    def emit_mix(self, graph: Graph, parts: list[Value], lengths: Value) -> Value:
        op, size = graph.op, self.settings.chunk
        heads, head, tokens = self.config.heads, self.config.head_size, graph.size(parts[0], 1)
        rows = op("Concat", [-1], tokens, [head], axis=0)
        split = (op("Reshape", each, [0, 0, heads, head]) for each in parts)
        q, v = (op("Reshape", op("Transpose", each, perm=[0, 2, 1, 3]), rows) for each in split)
        lengths = op("Reshape", op("Expand", op("Unsqueeze", lengths, [1]), [1, heads]), [-1])

        buckets = op("ArgMax", graph.linear(self.hash, q, lengths, exact=True), axis=2, keepdims=0)
        buckets = op("Where", stock.real_tokens(graph, q, lengths), buckets, self.settings.buckets)
        places = graph.count(q, 1)
        _, order = graph.node(
            "TopK", [op("Add", op("Mul", buckets, tokens), places), tokens], 2, largest=0
        )
        q, v = emit_take(graph, q, order), emit_take(graph, v, order)
        keys = op("Add", emit_group_starts(graph, q, size), np.arange(-size, size))
        k = graph.norm(self.key_norm, q, lengths)
        mixed = self.softmax.emit_sparse(graph, [q, k, v], lengths, size, keys)

        back = op("ScatterElements", order, order, op("Expand", places, op("Shape", order)), axis=1)
        by_head = op("Concat", [-1, heads], tokens, [head], axis=0)
        mixed = op("Reshape", emit_take(graph, mixed, back), by_head)
        return op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
