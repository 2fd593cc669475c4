"""Sliding windows and global tokens (Longformer: Beltagy et al. 2020), cheap in training too."""

import torch
from torch import Tensor
from torch.nn import functional

from ...graph.blocks import Layout
from ..blocks import HIDDEN_SCORE, Attention
from ..positions import RelativeBias
from .base import lengths_of
from .groups import cut, group_starts, join


class SlidingAttention(Attention):
    """Gives what `Attention` gives with a window, without its tokens-by-tokens mask."""

    def forward(
        self,
        x: Tensor,
        layout: Layout[Tensor],
        bias: RelativeBias | None = None,
        memory: Tensor | None = None,
    ) -> Tensor:
        first, heads = self.config.global_tokens, self.config.heads
        if x.shape[1] <= 4 * self.window + first or layout.key_mask is not None:
            return super().forward(x, layout, bias)
        q, k, v = self.project(x)
        keys, offsets = self.bands(x, lengths_of(x, layout), bias)
        grouped = cut(q.transpose(1, 2).flatten(2), self.window).unflatten(2, (heads, -1))
        near_k, near_v = (
            each.transpose(1, 2)
            .index_select(1, keys.flatten())
            .unflatten(1, keys.shape)
            .flatten(0, 1)
            for each in (k, v)
        )
        near_q, near_k, near_v = (each.transpose(1, 2) for each in (grouped, near_k, near_v))
        mixed = functional.scaled_dot_product_attention(
            near_q, near_k, near_v, offsets, scale=self.scale
        )
        mixed = join(mixed.transpose(1, 2).flatten(2), x)
        if first:
            q = q[:, :, :first]
            mask = self.score_offsets(q, k, layout, bias)
            whole = functional.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
            mixed = torch.cat([whole.transpose(1, 2).flatten(2), mixed[:, first:]], 1)
        return self.leave(x, self.out(mixed))

    def bands(self, x: Tensor, lengths: Tensor, bias: RelativeBias | None) -> tuple[Tensor, Tensor]:
        """For each group of `window` queries: its keys, and what is added to its scores.

        [groups, listed], with the global tokens first, and [batch * groups, heads, window, listed].
        """
        size, reach, first = self.window, self.window // 2, self.config.global_tokens
        starts = group_starts(x, size)
        listed = torch.arange(first + size + 2 * reach, device=x.device)
        is_global = listed < first
        keys = torch.where(is_global, listed, starts + listed - first - reach)
        distances = keys[:, None] - (starts + listed[:size])[..., None]
        visible = is_global | ((distances.abs() <= reach) & (keys >= first)[:, None])
        visible = visible & (keys < lengths[:, None, None])[:, :, None]
        scores = 0.0 if bias is None else bias(distances).transpose(0, 1)
        offsets = torch.where(visible[:, :, None], scores, HIDDEN_SCORE)
        return keys.clamp(0, x.shape[1] - 1), offsets.flatten(0, 1)
