"""Which tokens of a padded batch are real, and which rows belong together."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Layout(Generic[T]):
    """Holds tensors in `forward`, and the names of graph values in `emit`."""

    lengths: T | None = None  # int32 [batch]; padding is on the right. None: there is none
    key_mask: T | None = None  # bool [batch, tokens]; False hides a token from attention
    groups: T | None = None  # int32 [batch]; neighbouring rows with one id are one series


def real_tokens(lengths: Tensor, tokens: int) -> Tensor:
    """bool [batch, tokens]: False on padding."""
    return torch.arange(tokens, device=lengths.device) < lengths[:, None]


def take_tokens(x: Tensor, positions: Tensor) -> Tensor:
    """[batch, tokens, ...] at `positions` [batch, n] -> [batch, n, ...]."""
    return x[torch.arange(len(x), device=x.device)[:, None], positions.long()]
