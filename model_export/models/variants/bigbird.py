"""BigBird (Zaheer et al. 2020): a block sees its neighbours, the first block and random ones."""

import numpy as np
import torch
from torch import Tensor

from ...graph.blocks import Layout
from ...graph.graph import Graph, Value
from ..config import BigBird, EncoderConfig
from ..layout import real_tokens
from .base import Mixer
from .groups import NO_KEY, Softmax, emit_group_starts, group_starts

DRAWS = 256  # rows of random numbers; later blocks use them again


class BigBirdAttention(Mixer):
    """A random block is a stored number modulo the row's own blocks, so no batch can change it."""

    settings: BigBird
    draws: Tensor  # int64 [DRAWS, 1 + random blocks]; column 0 always draws the first block

    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__(config, index)
        self.softmax = Softmax(config.heads, config.head_size, self.block.scale)
        draws = torch.randint(2**30, (DRAWS, 1 + self.settings.random_blocks))
        draws[:, 0] = 0
        self.register_buffer("draws", draws)

    def keys(self, x: Tensor, lengths: Tensor) -> Tensor:
        """int64 [batch, blocks, listed]. A block that comes up twice is listed once."""
        size = self.settings.block
        own = group_starts(x, size) // size
        drawn = self.draws[own[:, 0] % DRAWS] % ((lengths[:, None, None] + size - 1) // size)
        near = (own + own.new_tensor([-1, 0, 1])).expand(len(x), -1, -1)
        blocks = torch.cat([near, drawn], 2)
        repeated = (blocks[..., None] == blocks[..., None, :]).tril(-1).any(3)
        starts = blocks.masked_fill(repeated, NO_KEY)[..., None] * size
        return (starts + torch.arange(size, device=x.device)).flatten(2)

    def emit_keys(self, graph: Graph, x: Value, lengths: Value) -> Value:
        op, size = graph.op, self.settings.block
        own = op("Div", emit_group_starts(graph, x, size), size)
        ends = op("Unsqueeze", graph.cast(lengths, np.int64), [1, 2])
        draws = op("Gather", self.draws, op("Mod", op("Squeeze", own, [1]), DRAWS))
        drawn = op("Mod", draws, op("Div", op("Add", ends, size - 1), size))
        near = op("Expand", op("Add", own, [-1, 0, 1]), op("Shape", ends))
        blocks = op("Concat", near, drawn, axis=2)
        same = op("Equal", op("Unsqueeze", blocks, [3]), op("Unsqueeze", blocks, [2]))
        earlier = np.tri(3 + self.draws.shape[1], k=-1, dtype=np.float32)
        repeats = op("ReduceSum", op("Where", same, earlier, 0.0), [3])
        blocks = op("Where", op("Greater", repeats, 0.0), NO_KEY, op("Unsqueeze", blocks, [3]))
        return op("Reshape", op("Add", op("Mul", blocks, size), np.arange(size)), [0, 0, -1])

    def mix(self, parts: list[Tensor], lengths: Tensor) -> Tensor:
        (q, k, v), size = parts, self.settings.block
        first = self.softmax.dense(q[:, :size], k, v, real_tokens(lengths, k.shape[1]))
        rest = self.softmax.sparse(parts, lengths, size, self.keys(q, lengths))
        return torch.cat([first, rest[:, size:]], 1)

    def emit_mix(self, graph: Graph, parts: list[Value], lengths: Value) -> Value:
        op, (q, k, v), size = graph.op, parts, self.settings.block
        first = self.softmax.emit_dense(
            graph, op("Slice", q, [0], [size], [1]), k, v, Layout(lengths)
        )
        keys = self.emit_keys(graph, q, lengths)
        rest = self.softmax.emit_sparse(graph, parts, lengths, size, keys)
        return op("Concat", first, op("Slice", rest, [size], graph.size(q, 1), [1]), axis=1)
