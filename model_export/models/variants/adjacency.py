"""Attention along the edges of a fixed graph."""

import torch
from torch import Tensor

from ...graph.graph import Graph, Value
from ..config import Adjacency, EncoderConfig
from .base import Mixer
from .groups import Softmax, emit_group_starts, group_starts

NOWHERE = -(2**40)  # an offset that leads out of any row


class AdjacencyAttention(Mixer):
    """Token i is node i, and sees itself and the nodes it lists. Longer rows repeat the graph."""

    settings: Adjacency
    offsets: Tensor  # int64 [nodes, most seen]: from each node to those that it sees

    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__(config, index)
        self.softmax = Softmax(config.heads, config.head_size, self.block.scale)
        lists = enumerate(self.settings.neighbours)
        seen = [torch.tensor(sorted({node, *others})) - node for node, others in lists]
        offsets = torch.nn.utils.rnn.pad_sequence(seen, batch_first=True, padding_value=NOWHERE)
        self.register_buffer("offsets", offsets, persistent=False)

    def mix(self, parts: list[Tensor], lengths: Tensor) -> Tensor:
        tokens = group_starts(parts[0], 1)
        keys = tokens + self.offsets[tokens[:, 0] % len(self.offsets)]
        return self.softmax.sparse(parts, lengths, 1, keys)

    def emit_mix(self, graph: Graph, parts: list[Value], lengths: Value) -> Value:
        op, tokens = graph.op, emit_group_starts(graph, parts[0], 1)
        nodes = op("Mod", op("Squeeze", tokens, [1]), len(self.offsets))
        keys = op("Add", tokens, op("Gather", self.offsets, nodes))
        return self.softmax.emit_sparse(graph, parts, lengths, 1, keys)
