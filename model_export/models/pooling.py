"""Reductions over the real tokens of each row."""

import torch
from torch import Tensor

from ..graph.blocks import Pooling
from .layout import real_tokens


def pool(x: Tensor, lengths: Tensor, mode: Pooling) -> Tensor:
    """[batch, tokens, width] -> [batch, width]."""
    padding = ~real_tokens(lengths, x.shape[1])[..., None]
    if mode == "max":
        return x.masked_fill(padding, -torch.inf).amax(1)
    return x.masked_fill(padding, 0.0).sum(1) / lengths[:, None]
