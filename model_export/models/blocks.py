"""The two residual blocks of a Transformer. The kernels compute exactly these."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..graph.blocks import Activation, Layout, Norm
from .config import EncoderConfig
from .layout import real_tokens
from .positions import RelativeBias, rotate

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}

# Finite, so that a query with no visible key gets a finite answer. No real token reads that answer.
HIDDEN_SCORE = -1e30


def make_norm(config: EncoderConfig) -> Norm:
    kind = nn.RMSNorm if config.norm == "rms" else nn.LayerNorm
    return kind(config.width, eps=config.norm_eps)


class Block(nn.Module):
    """x + f(norm(x)) with pre-norm, and norm(x + f(x)) with post-norm."""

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
        """x: [batch, tokens, width]. `layout` describes the keys: `memory`, or else x."""
        q, k, v = self.project(x, memory)
        mask = self.score_offsets(q, k, layout, bias)
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
        return self.leave(x, self.out(mixed.transpose(1, 2).flatten(2)))

    def project(self, x: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [batch, heads, tokens, head]."""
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
        """What is added to the scores; broadcasts to [batch, heads, queries, keys]."""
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

    def across(self, x: Tensor, layout: Layout[Tensor]) -> Tensor:
        assert layout.groups is not None
        visible = (layout.groups[:, None] == layout.groups)[None, None]  # [1, 1, batch, batch]
        if layout.key_mask is not None:
            visible = visible & layout.key_mask.T[:, None, None]
        q, k, v = self.project(x.transpose(0, 1))  # [tokens, heads, batch, head]
        mask = torch.where(visible, 0.0, HIDDEN_SCORE)
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
        return self.leave(x, self.out(mixed.permute(2, 0, 1, 3).flatten(2)))
