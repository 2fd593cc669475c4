"""The other kinds of attention that `EncoderConfig` can choose."""

import math
from abc import ABC, abstractmethod
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from seqserve.core.errors import InputError

from ..blocks import (
    HIDDEN_SCORE,
    Adjacency,
    Attention,
    BigBird,
    EncoderConfig,
    Heads,
    Layout,
    Linformer,
    Performer,
    Reformer,
    RelativeBias,
    Swin,
    VariantSettings,
    join_heads,
    mix_heads,
    real_tokens,
    split_heads,
)
from ..graph.builder import Value, arange, concat
from ..graph.graph import Bias, Graph, mark_real, zero_padding


def get_lengths(x: Tensor, layout: Layout[Tensor]) -> Tensor:
    """Gives each row's length, and refuses a layout that hides tokens within a row."""
    if layout.key_mask is not None:
        raise InputError("This model masks tokens. Remove `attention`, `merges` and `conformer`.")
    if layout.lengths is None:
        return torch.full((len(x),), x.shape[1], device=x.device)
    return layout.lengths


def emit_lengths(x: Value, layout: Layout[Value]) -> Value:
    return layout.lengths or x.size(1).cast(np.int32).expand(x.size(0))


def emit_take(x: Value, positions: Value) -> Value:
    """Takes the tokens at `positions` [batch, n]: the twin of `take_tokens`."""
    return x.op("GatherND", positions.cast(np.int64)[:, :, None], batch_dims=1)


class Variant(nn.Module, ABC):
    """Stands in for a layer's `Attention`. `attend` and `emit` are twins."""

    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__()
        self.config, self.index = config, index
        self.settings: Any = config.attention
        self.block = Attention(config, rotary=config.positions == "rotary")

    @abstractmethod
    def attend(self, x: Tensor, lengths: Tensor, bias: RelativeBias | None) -> Tensor:
        """Attends over [batch, tokens, width], with the norm and the residual."""

    @abstractmethod
    def emit(self, graph: Graph, x: Value, lengths: Value, bias: Bias) -> Value: ...

    def forward(self, x: Tensor, layout: Layout[Tensor], bias: RelativeBias | None) -> Tensor:
        return self.attend(x, get_lengths(x, layout), bias)


class Mixer(Variant):
    """A variant that only changes how projected queries, keys and values are mixed."""

    projections: tuple[str, ...] = ("query", "key", "value")

    @abstractmethod
    def mix(self, parts: list[Tensor], lengths: Tensor) -> Tensor:
        """Mixes the projections, each [batch, tokens, inner], into one of that shape."""

    @abstractmethod
    def emit_mix(self, graph: Graph, parts: list[Value], lengths: Value) -> Value: ...

    def attend(self, x: Tensor, lengths: Tensor, bias: RelativeBias | None) -> Tensor:
        block, entered = self.block, self.block.enter(x)
        parts = [getattr(block, name)(entered) for name in self.projections]
        return block.leave(x, block.out(self.mix(parts, lengths)))

    def emit(self, graph: Graph, x: Value, lengths: Value, bias: Bias) -> Value:
        block, entered = self.block, graph.enter(self.block, x, lengths)
        parts = [graph.linear(getattr(block, name), entered, lengths) for name in self.projections]
        x = x + graph.linear(block.out, self.emit_mix(graph, parts, lengths), lengths)
        return x if self.config.norm_position == "pre" else graph.norm(block.norm, x, lengths)


# Sparse attention: queries go in groups, and each group has its own short list of keys.


NO_KEY = -1


def cut_groups(x: Tensor, size: int) -> Tensor:
    """Cuts [batch, tokens, width] into [batch * groups, size, width], filled up with zeros."""
    return functional.pad(x, (0, 0, 0, -x.shape[1] % size)).reshape(-1, size, x.shape[2])


def emit_cut_groups(x: Value, size: int) -> Value:
    return x.pad(0, -x.size(1) % size, 0).reshape(-1, size, x.size(2))


def join_groups(groups: Tensor, like: Tensor, start: int = 0) -> Tensor:
    """Undoes `cut_groups`, and gives as many tokens as `like` has, from `start` on."""
    return groups.reshape(len(like), -1, groups.shape[2])[:, start : start + like.shape[1]]


def emit_join_groups(groups: Value, like: Value, start: int = 0) -> Value:
    return groups.reshape(like.size(0), -1, groups.size(2))[:, start : start + like.size(1)]


def list_group_starts(x: Tensor, size: int) -> Tensor:
    """Gives the first token of each group that `cut_groups` makes: int64 [groups, 1]."""
    return torch.arange(0, x.shape[1], size, device=x.device)[:, None]


def emit_group_starts(x: Value, size: int) -> Value:
    return arange(x.size(1).squeeze(), size)[:, None]


def take_by_index(x: Tensor, positions: Tensor) -> Tensor:
    """Does what `take_tokens` does, with a gradient that is several times as fast."""
    rows = positions + x.shape[1] * torch.arange(len(x), device=x.device)[:, None]
    return x.flatten(0, 1).index_select(0, rows.flatten()).view(len(x), -1, x.shape[2])


def attend_dense(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, heads: Heads) -> Tensor:
    """Attends to the `visible` keys, bool [batch, keys]: the twin of `Graph.attention`."""
    q, k, v = (split_heads(each, heads.number) for each in (q, k, v))
    return mix_heads(q, k, v, torch.where(visible, 0.0, HIDDEN_SCORE)[:, None, None], heads.scale)


def attend_sparse(
    parts: list[Tensor], lengths: Tensor, size: int, keys: Tensor, heads: Heads
) -> Tensor:
    """Attends from each group of `size` queries to its `keys`: [(batch,) groups, listed].

    A position outside a row, such as `NO_KEY`, is hidden.
    """
    q, k, v = parts
    visible = (keys >= 0) & (keys < lengths[:, None, None])
    places = (keys * visible).flatten(1)
    k, v = (take_by_index(each, places).view(-1, keys.shape[-1], q.shape[2]) for each in (k, v))
    return join_groups(attend_dense(cut_groups(q, size), k, v, visible.flatten(0, 1), heads), q)


def emit_sparse(
    graph: Graph, parts: list[Value], lengths: Value, size: int, keys: Value, heads: Heads
) -> Value:
    q, k, v = parts
    visible = (keys > NO_KEY) & (keys < lengths.cast(np.int64)[:, None, None])
    places = visible.where(keys, 0).op("Flatten", axis=1)
    shape = graph.join_sizes(-1, visible.size(2), q.size(2))
    k, v = (emit_take(each, places).reshape(shape) for each in (k, v))
    layout = Layout(None, visible.op("Flatten", axis=2))
    return emit_join_groups(graph.attention(emit_cut_groups(q, size), k, v, layout, heads), q)


class SlidingAttention(Attention):
    """Sliding windows and global tokens (Longformer: Beltagy et al. 2020), cheap in training too.

    It gives what `Attention` gives with a window, without its tokens-by-tokens mask.
    """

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
        keys, offsets = self.list_window_keys(x, get_lengths(x, layout), bias)
        grouped = split_heads(cut_groups(join_heads(q), self.window), heads)
        near = (join_heads(each).index_select(1, keys.flatten()) for each in (k, v))
        near_k, near_v = (split_heads(y.view(-1, keys.shape[1], y.shape[2]), heads) for y in near)
        mixed = join_groups(mix_heads(grouped, near_k, near_v, offsets, self.scale), x)
        if first:
            q = q[:, :, :first]
            whole = mix_heads(q, k, v, self.score_offsets(q, k, layout, bias), self.scale)
            mixed = torch.cat([whole, mixed[:, first:]], 1)
        return self.leave(x, self.out(mixed))

    def list_window_keys(
        self, x: Tensor, lengths: Tensor, bias: RelativeBias | None
    ) -> tuple[Tensor, Tensor]:
        """Lists each group's keys, and what is added to its scores. A group has `window` queries.

        [groups, listed], with the global tokens first, and [batch * groups, heads, window, listed].
        """
        size, reach, first = self.window, self.window // 2, self.config.global_tokens
        starts = list_group_starts(x, size)
        listed = torch.arange(first + size + 2 * reach, device=x.device)
        is_global = listed < first
        keys = torch.where(is_global, listed, starts + listed - first - reach)
        distances = keys[:, None] - (starts + listed[:size])[..., None]
        visible = is_global | ((distances.abs() <= reach) & (keys >= first)[:, None])
        visible = visible & (keys < lengths[:, None, None])[:, :, None]
        scores = 0.0 if bias is None else bias(distances).transpose(0, 1)
        offsets = torch.where(visible[:, :, None], scores, HIDDEN_SCORE)
        return keys.clamp(0, x.shape[1] - 1), offsets.flatten(0, 1)


class SwinAttention(Variant):
    """Swin (Liu et al. 2021): attention within windows, which every second layer shifts by half.

    Each window is a row of its own in the fused block. A shift is hidden tokens on the left.
    """

    settings: Swin

    @property
    def shift(self) -> int:
        return self.index % 2 * (self.settings.window // 2)

    def attend(self, x: Tensor, lengths: Tensor, bias: RelativeBias | None) -> Tensor:
        size, shifted = self.settings.window, functional.pad(x, (0, 0, self.shift, 0))
        starts = list_group_starts(shifted, size) - self.shift
        filled = (lengths - starts).T.flatten().clamp(1, size)
        visible = (starts + torch.arange(size, device=x.device) >= 0).repeat(len(x), 1)
        windows = self.block(cut_groups(shifted, size), Layout(filled, visible), bias)
        return join_groups(windows, x, self.shift)

    def emit(self, graph: Graph, x: Value, lengths: Value, bias: Bias) -> Value:
        size, shifted = self.settings.window, x.pad(0, (self.shift, 0), 0) if self.shift else x
        starts = emit_group_starts(shifted, size) - self.shift
        left = lengths.cast(np.int64)[:, None, None] - starts
        filled = left.reshape(-1).clip(1, size).cast(np.int32)
        visible = ((starts + np.arange(size)).expand(left.shape()) > -1).op("Flatten", axis=2)
        layout = Layout(filled, visible if self.shift else None)
        windows = graph.attention_block(self.block, emit_cut_groups(shifted, size), layout, bias)
        return emit_join_groups(windows, x, self.shift)


DRAWS = 256  # rows of random numbers; later blocks use them again


class BigBirdAttention(Mixer):
    """BigBird (Zaheer et al. 2020): a block sees its neighbours, the first block and random ones.

    A random block is a stored number modulo the row's own blocks, so no batch can change it.
    """

    settings: BigBird
    draws: Tensor  # int64 [DRAWS, 1 + random blocks]; column 0 always draws the first block

    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__(config, index)
        draws = torch.randint(2**30, (DRAWS, 1 + self.settings.random_blocks))
        draws[:, 0] = 0
        self.register_buffer("draws", draws)

    def list_keys(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Lists each block's keys, each once: int64 [batch, blocks, listed]."""
        size = self.settings.block
        own = list_group_starts(x, size) // size
        drawn = self.draws[own[:, 0] % DRAWS] % ((lengths[:, None, None] + size - 1) // size)
        near = (own + own.new_tensor([-1, 0, 1])).expand(len(x), -1, -1)
        blocks = torch.cat([near, drawn], 2)
        repeated = (blocks[..., None] == blocks[..., None, :]).tril(-1).any(3)
        starts = blocks.masked_fill(repeated, NO_KEY)[..., None] * size
        return (starts + torch.arange(size, device=x.device)).flatten(2)

    def emit_keys(self, x: Value, lengths: Value) -> Value:
        size, ends = self.settings.block, lengths.cast(np.int64)[:, None, None]
        own = emit_group_starts(x, size) // size
        drawn = own.like(self.draws)[own.squeeze(1) % DRAWS] % ((ends + (size - 1)) // size)
        blocks = concat([(own + np.arange(-1, 2)).expand(ends.shape()), drawn])
        earlier = x.like(np.tri(3 + self.draws.shape[1], k=-1))
        repeats = blocks[..., None].equals(blocks[..., None, :]).where(earlier, 0).sum()
        starts = (repeats > 0).where(NO_KEY, blocks[..., None]) * size
        return (starts + np.arange(size)).reshape(0, 0, -1)

    def mix(self, parts: list[Tensor], lengths: Tensor) -> Tensor:
        (q, k, v), size, heads = parts, self.settings.block, self.block.heads
        first = attend_dense(q[:, :size], k, v, real_tokens(lengths, k.shape[1]), heads)
        rest = attend_sparse(parts, lengths, size, self.list_keys(q, lengths), heads)
        return torch.cat([first, rest[:, size:]], 1)

    def emit_mix(self, graph: Graph, parts: list[Value], lengths: Value) -> Value:
        (q, k, v), size, heads = parts, self.settings.block, self.block.heads
        first = graph.attention(q[:, :size], k, v, Layout(lengths), heads)
        rest = emit_sparse(graph, parts, lengths, size, self.emit_keys(q, lengths), heads)
        return concat([first, rest[:, size : q.size(1)]], 1)


class LinformerAttention(Variant):
    """Linformer (Wang et al. 2020): keys and values come from a few learned mixtures of tokens.

    Keys, values and heads share one projection, which has a weight for each of `max_tokens`.
    """

    settings: Linformer

    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__(config, index)
        self.mixtures = nn.Linear(config.max_tokens, self.settings.rank, bias=False)

    def attend(self, x: Tensor, lengths: Tensor, bias: RelativeBias | None) -> Tensor:
        real = self.block.enter(x) * real_tokens(lengths, x.shape[1])[..., None]
        memory = functional.linear(real.mT, self.mixtures.weight[:, : x.shape[1]]).mT
        return cast(Tensor, self.block(x, Layout(), None, memory))

    def emit(self, graph: Graph, x: Value, lengths: Value, bias: Bias) -> Value:
        real = zero_padding(graph.enter(self.block, x, lengths), lengths)
        across = real.transpose(0, 2, 1).pad(0, 0, self.config.max_tokens - x.size(1))
        memory = graph.linear(self.mixtures, across, exact=True).transpose(0, 2, 1)
        return graph.attention_block(self.block, x, Layout(), memory=memory)


def draw_orthogonal_features(count: int, width: int) -> Tensor:
    """Draws Gaussian rows [count, width], orthogonal within each run of `width`, to vary less."""
    runs = [torch.nn.init.orthogonal_(torch.empty(width, width)) for _ in range(0, count, width)]
    lengths: Tensor = torch.randn(count, width).norm(dim=1, keepdim=True)
    return torch.cat(runs)[:count] * lengths


class PerformerAttention(Mixer):
    """Performer (Choromanski et al. 2021): softmax estimated with positive random features.

    exp(q . k) is the mean over Gaussian w of exp(w . q - |q|^2 / 2) exp(w . k - |k|^2 / 2). So each
    feature w sums the values once, and a query then attends to those sums instead of to the tokens.
    """

    settings: Performer
    features: Tensor  # [features, head], with the square root of the score scale

    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__(config, index)
        features = draw_orthogonal_features(self.settings.features, config.head_size)
        self.register_buffer("features", features * math.sqrt(self.block.scale))

    def mix(self, parts: list[Tensor], lengths: Tensor) -> Tensor:
        q, k, v = (split_heads(each, self.config.heads) for each in parts)
        real = real_tokens(lengths, k.shape[2])[:, None]
        damping = torch.where(real, -self.block.scale / 2 * k.square().sum(3), HIDDEN_SCORE)
        scores = self.features @ k.mT + damping[:, :, None]  # [batch, heads, features, tokens]
        means, masses = scores.softmax(3) @ v, scores.logsumexp(3)
        weights = functional.softmax(q @ self.features.T + masses[:, :, None], 3)
        return join_heads(weights @ means)

    def emit_mix(self, graph: Graph, parts: list[Value], lengths: Value) -> Value:
        heads, head, _ = self.block.heads
        q, k, v = (each.reshape(0, 0, heads, head) for each in parts)
        means, masses = self.emit_sums(k, v, lengths)
        # One more number in each head carries the mass: [q, 1] . [w, mass].
        k = concat([means.like(self.features[:, None]).expand(means.shape()), masses])
        q, v = q.pad(0, 0, 0, 1, value=1), means.pad(0, 0, 0, 1, value=0)
        q, k, v = (each.reshape(0, 0, -1) for each in (q, k, v))
        mixed = graph.attention(q, k, v, Layout(), Heads(heads, head + 1, 1.0))
        return mixed.reshape(0, 0, heads, -1)[..., :head].reshape(0, 0, -1)

    def emit_sums(self, k: Value, v: Value, lengths: Value) -> tuple[Value, Value]:
        """Gives each feature's mean value [batch, features, heads, head], and its log mass.

        In float64, whose range needs no shift, and where the order of a sum, which does change with
        the batch, is lost in rounding back to float32.
        """
        head, real = self.config.head_size, mark_real(k, lengths)[:, None, :, None]
        k, v = (each.transpose(0, 2, 1, 3).cast() for each in (k, v.pad(0, 0, 0, 1, value=1)))
        damping = real.where(k * k @ np.full((head, 1), -self.block.scale / 2), HIDDEN_SCORE)
        features = k.like(functional.pad(self.features, (0, 1), value=1.0))
        weights = (features @ concat([k, damping]).transpose(0, 1, 3, 2)).exp()
        values, mass = (weights @ v).transpose(0, 2, 1, 3).split([head, 1], 3)
        mass += np.finfo(np.float64).tiny
        return (values / mass).cast(np.float32), mass.log().cast(np.float32)


class ReformerAttention(Mixer):
    """Reformer (Kitaev et al. 2020): tokens are sorted by a hash, so that similar ones meet.

    Keys are the queries, normalised. Each head hashes once, and is then a row of its own.

    In sorted order, a chunk sees itself and the chunk before. Padding sorts last.
    """

    settings: Reformer
    projections = ("query", "value")

    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__(config, index)
        del self.block.key
        self.one_head = Heads(1, config.head_size, self.block.scale)
        self.key_norm = nn.RMSNorm(config.head_size, config.norm_eps)
        self.hash = nn.Linear(config.head_size, self.settings.buckets, bias=False)
        directions = torch.randn(self.settings.buckets // 2, config.head_size)
        self.hash.weight = nn.Parameter(torch.cat([directions, -directions]), requires_grad=False)

    def mix(self, parts: list[Tensor], lengths: Tensor) -> Tensor:
        heads, size = self.config.heads, self.settings.chunk
        q, v = (split_heads(each, heads).flatten(0, 1) for each in parts)
        lengths = lengths.repeat_interleave(heads)
        real = real_tokens(lengths, q.shape[1])
        order = self.hash(q).argmax(2).where(real, self.settings.buckets).argsort(stable=True)
        q, v = take_by_index(q, order), take_by_index(v, order)
        keys = list_group_starts(q, size) + torch.arange(-size, size, device=q.device)
        k = self.key_norm(q.float()).to(q)
        mixed = attend_sparse([q, k, v], lengths, size, keys, self.one_head)
        return join_heads(torch.unflatten(take_by_index(mixed, order.argsort()), 0, (-1, heads)))

    def emit_mix(self, graph: Graph, parts: list[Value], lengths: Value) -> Value:
        (heads, head, _), size, tokens = self.block.heads, self.settings.chunk, parts[0].size(1)
        split = (each.reshape(0, 0, heads, head).transpose(0, 2, 1, 3) for each in parts)
        rows = graph.join_sizes(-1, tokens, head)
        q, v = (each.reshape(rows) for each in split)
        lengths = lengths[:, None].expand(1, heads).reshape(-1)
        buckets = graph.linear(self.hash, q, lengths, exact=True).argmax(keepdims=0)
        buckets, places = mark_real(q, lengths).where(buckets, self.settings.buckets), q.count(1)
        _, order = (buckets * tokens + places).top(tokens, largest=0)
        q, v = emit_take(q, order), emit_take(v, order)
        keys = emit_group_starts(q, size) + np.arange(-size, size)
        k = graph.norm(self.key_norm, q, lengths)
        mixed = emit_sparse(graph, [q, k, v], lengths, size, keys, self.one_head)
        back = order.op("ScatterElements", order, places.expand(order.shape()), axis=1)
        mixed = emit_take(mixed, back).reshape(-1, heads, tokens, head)
        return mixed.transpose(0, 2, 1, 3).reshape(0, 0, -1)


NOWHERE = -(2**40)  # an offset that leads out of any row


class AdjacencyAttention(Mixer):
    """Attention along the edges of a fixed graph.

    Token i is node i, and sees itself and the nodes it lists. Longer rows repeat the graph.
    """

    settings: Adjacency
    offsets: Tensor  # int64 [nodes, most seen]: from each node to those that it sees

    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__(config, index)
        lists = enumerate(self.settings.neighbours)
        seen = [torch.tensor(sorted({node, *others})) - node for node, others in lists]
        offsets = torch.nn.utils.rnn.pad_sequence(seen, batch_first=True, padding_value=NOWHERE)
        self.register_buffer("offsets", offsets, persistent=False)

    def mix(self, parts: list[Tensor], lengths: Tensor) -> Tensor:
        tokens = list_group_starts(parts[0], 1)
        keys = tokens + self.offsets[tokens[:, 0] % len(self.offsets)]
        return attend_sparse(parts, lengths, 1, keys, self.block.heads)

    def emit_mix(self, graph: Graph, parts: list[Value], lengths: Value) -> Value:
        tokens = emit_group_starts(parts[0], 1)
        keys = tokens + tokens.like(self.offsets)[tokens.squeeze(1) % len(self.offsets)]
        return emit_sparse(graph, parts, lengths, 1, keys, self.block.heads)


VARIANTS: dict[type[VariantSettings], type[Variant]] = {
    Swin: SwinAttention,
    BigBird: BigBirdAttention,
    Linformer: LinformerAttention,
    Performer: PerformerAttention,
    Reformer: ReformerAttention,
    Adjacency: AdjacencyAttention,
}


def make_attention(config: EncoderConfig, index: int) -> Attention | Variant:
    """Builds the attention of the layer at `index`."""
    rotary = config.positions == "rotary"
    if window := config.window(index):
        return SlidingAttention(config, window=window, rotary=rotary)
    if config.attention is None:
        return Attention(config, rotary=rotary)
    return VARIANTS[type(config.attention)](config, index)


def emit_attention(
    graph: Graph, layer: Any, x: Value, layout: Layout[Value], bias: Bias, queries: Value | None
) -> Value:
    """Writes what `make_attention` built. With `queries`, it gives only those tokens."""
    if isinstance(layer, Attention):
        return graph.attention_block(layer, x, layout, bias, queries=queries)
    y: Value = layer.emit(graph, x, emit_lengths(x, layout), bias)
    return emit_take(y, queries) if queries else y
