"""Position information: added tables, rotary angles and relative score biases."""

import math

import torch
from torch import Tensor, nn

from .config import EncoderConfig


def rotary_angles(tokens: int, width: int, base: float) -> Tensor:
    """float64 [tokens, width / 2]."""
    rates = base ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    return torch.arange(tokens, dtype=torch.float64)[:, None] * rates


def rotate(x: Tensor, base: float) -> Tensor:
    """Turns [batch, heads, tokens, head] by position; feature i pairs with i + head / 2."""
    angles = rotary_angles(x.shape[-2], x.shape[-1], base)
    cos, sin = angles.cos().to(x), angles.sin().to(x)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


class PositionTable(nn.Module):
    """A sinusoidal or learned vector added to each token."""

    table: Tensor  # [max_tokens, width]

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        if config.positions == "learned":
            self.table = nn.Parameter(0.02 * torch.randn(config.max_tokens, config.width))
        else:
            angles = rotary_angles(config.max_tokens, config.width, 10_000.0)
            waves = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
            self.register_buffer("table", waves[:, : config.width].float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.table[: x.shape[1]]


class RelativeBias(nn.Module):
    """T5's learned score bias: near distances have a bucket each, far ones share them."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.reach = config.relative_distance
        self.weight = nn.Parameter(torch.zeros(config.relative_buckets, config.heads))

    def by_distance(self) -> Tensor:
        """[heads, 2 * reach + 1], indexed by key - query + reach. Farther keys use the ends."""
        offsets = torch.arange(-self.reach, self.reach + 1, device=self.weight.device)
        side = len(self.weight) // 2
        exact = side // 2
        distance = offsets.abs()
        growth = torch.log(distance.clamp(min=1) / exact) / math.log(self.reach / exact)
        shared = (exact + (growth * (side - exact)).long()).clamp(max=side - 1)
        return self.weight[torch.where(distance < exact, distance, shared) + side * (offsets > 0)].T

    def forward(self, offsets: Tensor) -> Tensor:
        """key - query [queries, keys] -> [heads, queries, keys]."""
        return self.by_distance()[:, offsets.clamp(-self.reach, self.reach) + self.reach]
