"""The parts of a Transformer: masks, positions, and the two blocks that the kernels compute."""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..graph.builder import Value
from ..graph.fused import HIDDEN_SCORE
from ..graph.graph import Activation, Graph, Layout, Norm, Pooling
from .config import EncoderConfig


def real_tokens(lengths: Tensor, tokens: int) -> Tensor:
    """Marks the tokens that are not padding: bool [batch, tokens]."""
    return torch.arange(tokens, device=lengths.device) < lengths[:, None]


def take_tokens(x: Tensor, positions: Tensor) -> Tensor:
    """Takes the tokens at `positions` [batch, n] from [batch, tokens, ...]."""
    return x[torch.arange(len(x), device=x.device)[:, None], positions.long()]


def pool(x: Tensor, lengths: Tensor, mode: Pooling) -> Tensor:
    """Pools the real tokens of [batch, tokens, width] into [batch, width]."""
    padding = ~real_tokens(lengths, x.shape[1])[..., None]
    if mode == "max":
        return x.masked_fill(padding, -torch.inf).amax(1)
    return x.masked_fill(padding, 0.0).sum(1) / lengths[:, None]


def make_rotary_angles(tokens: int, width: int, base: float) -> Tensor:
    """Makes each position's angles: float64 [tokens, width / 2]."""
    rates = base ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    return torch.arange(tokens, dtype=torch.float64)[:, None] * rates


def rotate(x: Tensor, base: float) -> Tensor:
    """Turns [batch, heads, tokens, head] by position; feature i pairs with i + head / 2."""
    angles = make_rotary_angles(x.shape[-2], x.shape[-1], base)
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
            angles = make_rotary_angles(config.max_tokens, config.width, 10_000.0)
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
        """Tabulates the bias as [heads, 2 * reach + 1], indexed by key - query + reach.

        Farther keys use the ends.
        """
        offsets = torch.arange(-self.reach, self.reach + 1, device=self.weight.device)
        side = len(self.weight) // 2
        exact = side // 2
        distance = offsets.abs()
        growth = torch.log(distance.clamp(min=1) / exact) / math.log(self.reach / exact)
        shared = (exact + (growth * (side - exact)).long()).clamp(max=side - 1)
        return self.weight[torch.where(distance < exact, distance, shared) + side * (offsets > 0)].T

    def forward(self, offsets: Tensor) -> Tensor:
        """Looks up the bias [heads, queries, keys] for key - query [queries, keys]."""
        return self.by_distance()[:, offsets.clamp(-self.reach, self.reach) + self.reach]


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}


def make_norm(config: EncoderConfig) -> Norm:
    kind = nn.RMSNorm if config.norm == "rms" else nn.LayerNorm
    return kind(config.width, eps=config.norm_eps)


class Block(nn.Module):
    """A residual block: x + f(norm(x)) with pre-norm, and norm(x + f(x)) with post-norm."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.norm = make_norm(config)
        self.dropout = nn.Dropout(config.dropout)

    def enter(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.config.norm_position == "pre" else x

    def leave(self, x: Tensor, update: Tensor) -> Tensor:
        x = x + self.dropout(update)
        return cast(Tensor, x if self.config.norm_position == "pre" else self.norm(x))


class FeedForward(Block):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.up = nn.Linear(config.width, config.ff_width, config.bias)
        self.down = nn.Linear(config.ff_width, config.width, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.leave(x, self.down(ACTIVATIONS[self.config.activation](self.up(self.enter(x)))))


class Attention(Block):
    """Self-attention along each row, or cross attention when `memory` is given."""

    def __init__(
        self, config: EncoderConfig, *, window: int = 0, causal: bool = False, rotary: bool = False
    ) -> None:
        super().__init__(config)
        self.window, self.causal, self.rotary = window, causal, rotary
        self.scale: float = config.score_scale or config.head_size**-0.5
        inner = config.heads * config.head_size
        self.query = nn.Linear(config.width, inner, config.bias)
        self.key = nn.Linear(config.width, inner, config.bias)
        self.value = nn.Linear(config.width, inner, config.bias)
        self.out = nn.Linear(inner, config.width, config.bias)

    def forward(
        self,
        x: Tensor,
        layout: Layout[Tensor],
        bias: RelativeBias | None = None,
        memory: Tensor | None = None,
    ) -> Tensor:
        """Attends from x [batch, tokens, width]. `layout` describes the keys: `memory`, or x."""
        q, k, v = self.project(x, memory)
        mask = self.score_offsets(q, k, layout, bias)
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
        return self.leave(x, self.out(mixed.transpose(1, 2).flatten(2)))

    def emit(
        self,
        graph: Graph,
        x: Value,
        layout: Layout[Value],
        bias: RelativeBias | None,
        queries: Value | None,
    ) -> Value:
        return graph.attention_block(self, x, layout, bias=bias, queries=queries)

    def project(self, x: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Makes the queries, keys and values, each [batch, heads, tokens, head]."""
        x = self.enter(x)
        source = x if memory is None else memory
        q, k, v = (
            part.unflatten(-1, (self.config.heads, -1)).transpose(1, 2)
            for part in (self.query(x), self.key(source), self.value(source))
        )
        if self.rotary:
            q, k = rotate(q, self.config.rotary_base), rotate(k, self.config.rotary_base)
        return q, k, v

    def score_offsets(
        self, q: Tensor, k: Tensor, layout: Layout[Tensor], bias: RelativeBias | None
    ) -> Tensor | None:
        """Makes what is added to the scores. It broadcasts to [batch, heads, queries, keys]."""
        keys = torch.arange(k.shape[2], device=q.device)
        queries = torch.arange(q.shape[2], device=q.device)[:, None]
        rules = []
        if layout.lengths is not None and bool((layout.lengths < k.shape[2]).any()):
            rules.append(real_tokens(layout.lengths, k.shape[2])[:, None, None])
        if layout.key_mask is not None:
            rules.append(layout.key_mask[:, None, None])
        if self.causal:
            rules.append(keys <= queries)
        if self.window:
            first = self.config.global_tokens
            near = (keys - queries).abs() <= self.window // 2
            rules.append(near | (keys < first) | (queries < first))
        offsets: Tensor | None = None if bias is None else bias(keys - queries)
        for visible in rules:
            offsets = torch.where(visible, 0.0 if offsets is None else offsets, HIDDEN_SCORE)
        return offsets


class ChannelAttention(Attention):
    """At each position, the rows of one series attend to each other."""

    def attend_across(self, x: Tensor, layout: Layout[Tensor]) -> Tensor:
        assert layout.groups is not None
        visible = (layout.groups[:, None] == layout.groups)[None, None]  # [1, 1, batch, batch]
        if layout.key_mask is not None:
            visible = visible & layout.key_mask.T[:, None, None]
        q, k, v = self.project(x.transpose(0, 1))  # [tokens, heads, batch, head]
        mask = torch.where(visible, 0.0, HIDDEN_SCORE)
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
        return self.leave(x, self.out(mixed.permute(2, 0, 1, 3).flatten(2)))
