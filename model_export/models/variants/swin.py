"""Swin (Liu et al. 2021): attention within windows, which every second layer shifts by half."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...graph.blocks import Layout
from ...graph.graph import Graph, Value
from ..config import Swin
from ..positions import RelativeBias
from .base import Variant
from .groups import cut, emit_cut, emit_group_starts, emit_join, group_starts, join


class SwinAttention(Variant):
    """Each window is a row of its own in the fused block. A shift is hidden tokens on the left."""

    settings: Swin

    @property
    def shift(self) -> int:
        return self.index % 2 * (self.settings.window // 2)

    def attend(self, x: Tensor, lengths: Tensor, bias: RelativeBias | None) -> Tensor:
        size, shifted = self.settings.window, functional.pad(x, (0, 0, self.shift, 0))
        starts = group_starts(shifted, size) - self.shift
        filled = (lengths - starts).T.flatten().clamp(1, size)
        visible = (starts + torch.arange(size, device=x.device) >= 0).repeat(len(x), 1)
        return join(self.block(cut(shifted, size), Layout(filled, visible), bias), x, self.shift)

    def emit_attend(
        self, graph: Graph, x: Value, lengths: Value, bias: RelativeBias | None
    ) -> Value:
        op, size = graph.op, self.settings.window
        shifted = op("Pad", x, [0, self.shift, 0, 0, 0, 0]) if self.shift else x
        starts = op("Sub", emit_group_starts(graph, shifted, size), self.shift)
        left = op("Sub", op("Unsqueeze", graph.cast(lengths, np.int64), [1, 2]), starts)
        filled = graph.cast(op("Clip", op("Reshape", left, [-1]), 1, size), np.int32)
        visible = None
        if self.shift:
            positions = op("Expand", op("Add", starts, np.arange(size)), op("Shape", left))
            visible = op("Flatten", op("Greater", positions, -1), axis=2)
        windows = emit_cut(graph, shifted, size)
        windows = graph.attention_block(self.block, windows, Layout(filled, visible), bias=bias)
        return emit_join(graph, windows, x, self.shift)
