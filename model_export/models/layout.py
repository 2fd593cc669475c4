"""Masks and lookups over the tokens of a padded batch."""

import torch
from torch import Tensor


def real_tokens(lengths: Tensor, tokens: int) -> Tensor:
    """bool [batch, tokens]: False on padding."""
    return torch.arange(tokens, device=lengths.device) < lengths[:, None]


def take_tokens(x: Tensor, positions: Tensor) -> Tensor:
    """[batch, tokens, ...] at `positions` [batch, n] -> [batch, n, ...]."""
    return x[torch.arange(len(x), device=x.device)[:, None], positions.long()]
