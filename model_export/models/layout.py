"""Masks, lookups and pooling over the tokens of a padded batch."""

import torch
from torch import Tensor

from ..graph.blocks import Pooling


def real_tokens(lengths: Tensor, tokens: int) -> Tensor:
    """bool [batch, tokens]: False on padding."""
    return torch.arange(tokens, device=lengths.device) < lengths[:, None]


def take_tokens(x: Tensor, positions: Tensor) -> Tensor:
    """[batch, tokens, ...] at `positions` [batch, n] -> [batch, n, ...]."""
    return x[torch.arange(len(x), device=x.device)[:, None], positions.long()]


def pool(x: Tensor, lengths: Tensor, mode: Pooling) -> Tensor:
    """[batch, tokens, width] -> [batch, width]."""
    padding = ~real_tokens(lengths, x.shape[1])[..., None]
    if mode == "max":
        return x.masked_fill(padding, -torch.inf).amax(1)
    return x.masked_fill(padding, 0.0).sum(1) / lengths[:, None]
