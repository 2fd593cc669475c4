"""Sparse attention: queries go in groups, and each group has its own short list of keys."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...graph.blocks import Layout
from ...graph.graph import Graph, Value
from ..blocks import HIDDEN_SCORE
from .base import emit_take

NO_KEY = -1


def cut(x: Tensor, size: int) -> Tensor:
    """[batch, tokens, width] -> [batch * groups, size, width]. Zeros fill the last group."""
    return functional.pad(x, (0, 0, 0, -x.shape[1] % size)).reshape(-1, size, x.shape[2])


def emit_cut(graph: Graph, x: Value, size: int) -> Value:
    op = graph.op
    missing = op("Mod", op("Neg", graph.size(x, 1)), [size])
    padded = op("Pad", x, op("Concat", [0, 0, 0, 0], missing, [0], axis=0))
    return op("Reshape", padded, op("Concat", [-1, size], graph.size(x, 2), axis=0))


def join(groups: Tensor, like: Tensor, start: int = 0) -> Tensor:
    """Undoes `cut`, and gives as many tokens as `like` has, from `start` on."""
    return groups.reshape(len(like), -1, groups.shape[2])[:, start : start + like.shape[1]]


def emit_join(graph: Graph, groups: Value, like: Value, start: int = 0) -> Value:
    op = graph.op
    shape = op("Concat", graph.size(like, 0), [-1], graph.size(groups, 2), axis=0)
    return op(
        "Slice", op("Reshape", groups, shape), [start], op("Add", graph.size(like, 1), start), [1]
    )


def group_starts(x: Tensor, size: int) -> Tensor:
    """int64 [groups, 1]: the first token of each group that `cut` makes."""
    return torch.arange(0, x.shape[1], size, device=x.device)[:, None]


def emit_group_starts(graph: Graph, x: Value, size: int) -> Value:
    starts = graph.op("Range", 0, graph.op("Squeeze", graph.size(x, 1)), size)
    return graph.op("Unsqueeze", starts, [1])


def take(x: Tensor, positions: Tensor) -> Tensor:
    """As `take_tokens`, with a gradient that is several times as fast."""
    rows = positions + x.shape[1] * torch.arange(len(x), device=x.device)[:, None]
    return x.flatten(0, 1).index_select(0, rows.flatten()).view(len(x), -1, x.shape[2])


@dataclass(frozen=True)
class Softmax:
    heads: int
    head_size: int
    scale: float

    def dense(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        """The twin of `Graph.attention`. `visible` is bool [batch, keys]."""
        q, k, v = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in (q, k, v))
        mask = torch.where(visible, 0.0, HIDDEN_SCORE)[:, None, None]
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
        return mixed.transpose(1, 2).flatten(2)

    def emit_dense(
        self, graph: Graph, q: Value, k: Value, v: Value, layout: Layout[Value]
    ) -> Value:
        return graph.attention(
            q, k, v, layout, heads=self.heads, head_size=self.head_size, scale=self.scale
        )

    def sparse(self, parts: list[Tensor], lengths: Tensor, size: int, keys: Tensor) -> Tensor:
        """Each group of `size` queries sees its `keys`, int64 [(batch,) groups, listed].

        A position outside a row, such as `NO_KEY`, is hidden.
        """
        q, k, v = parts
        visible = (keys >= 0) & (keys < lengths[:, None, None])
        places = (keys * visible).flatten(1)
        k, v = (take(each, places).view(-1, keys.shape[-1], q.shape[2]) for each in (k, v))
        return join(self.dense(cut(q, size), k, v, visible.flatten(0, 1)), q)

    def emit_sparse(
        self, graph: Graph, parts: list[Value], lengths: Value, size: int, keys: Value
    ) -> Value:
        op, (q, k, v) = graph.op, parts
        ends = op("Unsqueeze", graph.cast(lengths, np.int64), [1, 2])
        visible = op("And", op("Greater", keys, NO_KEY), op("Less", keys, ends))
        places = op("Flatten", op("Where", visible, keys, 0), axis=1)
        shape = op("Concat", [-1], graph.size(visible, 2), graph.size(q, 2), axis=0)
        k, v = (op("Reshape", emit_take(graph, each, places), shape) for each in (k, v))
        layout = Layout(None, op("Flatten", visible, axis=2))
        return emit_join(graph, self.emit_dense(graph, emit_cut(graph, q, size), k, v, layout), q)
