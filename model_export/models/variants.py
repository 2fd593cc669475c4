"""The other kinds of attention that `EncoderConfig` can choose."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from seqserve.core.errors import InputError

from ..graph.builder import Value
from ..graph.fused import HIDDEN_SCORE
from ..graph.graph import Graph, Layout, emit_real_tokens
from .blocks import Attention, RelativeBias, real_tokens
from .config import (
    Adjacency,
    BigBird,
    EncoderConfig,
    Linformer,
    Performer,
    Reformer,
    Swin,
    VariantSettings,
)


def get_lengths(x: Tensor, layout: Layout[Tensor]) -> Tensor:
    """Gives each row's length, and refuses a layout that hides tokens within a row."""
    if layout.key_mask is not None:
        raise InputError("This model masks tokens. Remove `attention`, `merges` and `conformer`.")
    if layout.lengths is None:
        return torch.full((len(x),), x.shape[1], device=x.device)
    return layout.lengths


def emit_lengths(graph: Graph, x: Value, layout: Layout[Value]) -> Value:
    tokens = graph.cast(graph.size(x, 1), np.int32)
    return layout.lengths or graph.op("Expand", tokens, graph.size(x, 0))


def emit_take(graph: Graph, x: Value, positions: Value) -> Value:
    """The twin of `take_tokens`."""
    indices = graph.op("Unsqueeze", graph.cast(positions, np.int64), [2])
    return graph.op("GatherND", x, indices, batch_dims=1)


class Variant(nn.Module, ABC):
    """Stands in for a layer's `Attention`. `attend` and `emit_attend` are twins."""

    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__()
        self.config, self.index = config, index
        self.settings: Any = config.attention
        self.block = Attention(config, rotary=config.positions == "rotary")

    @abstractmethod
    def attend(self, x: Tensor, lengths: Tensor, bias: RelativeBias | None) -> Tensor:
        """Attends over [batch, tokens, width], with the norm and the residual."""

    @abstractmethod
    def emit_attend(
        self, graph: Graph, x: Value, lengths: Value, bias: RelativeBias | None
    ) -> Value: ...

    def forward(self, x: Tensor, layout: Layout[Tensor], bias: RelativeBias | None) -> Tensor:
        return self.attend(x, get_lengths(x, layout), bias)

    def emit(
        self,
        graph: Graph,
        x: Value,
        layout: Layout[Value],
        bias: RelativeBias | None,
        queries: Value | None,
    ) -> Value:
        x = self.emit_attend(graph, x, emit_lengths(graph, x, layout), bias)
        return x if queries is None else emit_take(graph, x, queries)

    def emit_enter(self, graph: Graph, x: Value, lengths: Value) -> Value:
        pre_norm = self.config.norm_position == "pre"
        return graph.norm(self.block.norm, x, lengths) if pre_norm else x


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

    def emit_attend(
        self, graph: Graph, x: Value, lengths: Value, bias: RelativeBias | None
    ) -> Value:
        block, entered = self.block, self.emit_enter(graph, x, lengths)
        parts = [graph.linear(getattr(block, name), entered, lengths) for name in self.projections]
        update = graph.linear(block.out, self.emit_mix(graph, parts, lengths), lengths)
        x = graph.op("Add", x, update)
        return x if self.config.norm_position == "pre" else graph.norm(block.norm, x, lengths)


# Sparse attention: queries go in groups, and each group has its own short list of keys.


NO_KEY = -1


def cut_groups(x: Tensor, size: int) -> Tensor:
    """Cuts [batch, tokens, width] into [batch * groups, size, width], filled up with zeros."""
    return functional.pad(x, (0, 0, 0, -x.shape[1] % size)).reshape(-1, size, x.shape[2])


def emit_cut_groups(graph: Graph, x: Value, size: int) -> Value:
    op = graph.op
    missing = op("Mod", op("Neg", graph.size(x, 1)), [size])
    padded = op("Pad", x, op("Concat", [0, 0, 0, 0], missing, [0], axis=0))
    return op("Reshape", padded, op("Concat", [-1, size], graph.size(x, 2), axis=0))


def join_groups(groups: Tensor, like: Tensor, start: int = 0) -> Tensor:
    """Undoes `cut_groups`, and gives as many tokens as `like` has, from `start` on."""
    return groups.reshape(len(like), -1, groups.shape[2])[:, start : start + like.shape[1]]


def emit_join_groups(graph: Graph, groups: Value, like: Value, start: int = 0) -> Value:
    op = graph.op
    shape = op("Concat", graph.size(like, 0), [-1], graph.size(groups, 2), axis=0)
    return op(
        "Slice", op("Reshape", groups, shape), [start], op("Add", graph.size(like, 1), start), [1]
    )


def group_starts(x: Tensor, size: int) -> Tensor:
    """Gives the first token of each group that `cut_groups` makes: int64 [groups, 1]."""
    return torch.arange(0, x.shape[1], size, device=x.device)[:, None]


def emit_group_starts(graph: Graph, x: Value, size: int) -> Value:
    starts = graph.op("Range", 0, graph.op("Squeeze", graph.size(x, 1)), size)
    return graph.op("Unsqueeze", starts, [1])


def take_by_index(x: Tensor, positions: Tensor) -> Tensor:
    """Does what `take_tokens` does, with a gradient that is several times as fast."""
    rows = positions + x.shape[1] * torch.arange(len(x), device=x.device)[:, None]
    return x.flatten(0, 1).index_select(0, rows.flatten()).view(len(x), -1, x.shape[2])


@dataclass(frozen=True)
class Softmax:
    heads: int
    head_size: int
    scale: float

    def attend_dense(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        """The twin of `Graph.attention`. `visible` is bool [batch, keys]."""
        q, k, v = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in (q, k, v))
        mask = torch.where(visible, 0.0, HIDDEN_SCORE)[:, None, None]
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
        return mixed.transpose(1, 2).flatten(2)

    def emit_dense(
        self, graph: Graph, q: Value, k: Value, v: Value, layout: Layout[Value]
    ) -> Value:
        return graph.attention(
            q, k, v, layout, heads=self.heads, head_size=self.head_size, scale=self.scale
        )

    def attend_sparse(
        self, parts: list[Tensor], lengths: Tensor, size: int, keys: Tensor
    ) -> Tensor:
        """Attends from each group of `size` queries to its `keys`: [(batch,) groups, listed].

        A position outside a row, such as `NO_KEY`, is hidden.
        """
        q, k, v = parts
        visible = (keys >= 0) & (keys < lengths[:, None, None])
        places = (keys * visible).flatten(1)
        k, v = (take_by_index(each, places).view(-1, keys.shape[-1], q.shape[2]) for each in (k, v))
        return join_groups(self.attend_dense(cut_groups(q, size), k, v, visible.flatten(0, 1)), q)

    def emit_sparse(
        self, graph: Graph, parts: list[Value], lengths: Value, size: int, keys: Value
    ) -> Value:
        op, (q, k, v) = graph.op, parts
        ends = op("Unsqueeze", graph.cast(lengths, np.int64), [1, 2])
        visible = op("And", op("Greater", keys, NO_KEY), op("Less", keys, ends))
        places = op("Flatten", op("Where", visible, keys, 0), axis=1)
        shape = op("Concat", [-1], graph.size(visible, 2), graph.size(q, 2), axis=0)
        k, v = (op("Reshape", emit_take(graph, each, places), shape) for each in (k, v))
        layout = Layout(None, op("Flatten", visible, axis=2))
        return emit_join_groups(
            graph, self.emit_dense(graph, emit_cut_groups(graph, q, size), k, v, layout), q
        )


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
        grouped = cut_groups(q.transpose(1, 2).flatten(2), self.window).unflatten(2, (heads, -1))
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
        mixed = join_groups(mixed.transpose(1, 2).flatten(2), x)
        if first:
            q = q[:, :, :first]
            mask = self.score_offsets(q, k, layout, bias)
            whole = functional.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
            mixed = torch.cat([whole.transpose(1, 2).flatten(2), mixed[:, first:]], 1)
        return self.leave(x, self.out(mixed))

    def list_window_keys(
        self, x: Tensor, lengths: Tensor, bias: RelativeBias | None
    ) -> tuple[Tensor, Tensor]:
        """Lists each group's keys, and what is added to its scores. A group has `window` queries.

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
        starts = group_starts(shifted, size) - self.shift
        filled = (lengths - starts).T.flatten().clamp(1, size)
        visible = (starts + torch.arange(size, device=x.device) >= 0).repeat(len(x), 1)
        return join_groups(
            self.block(cut_groups(shifted, size), Layout(filled, visible), bias), x, self.shift
        )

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
        windows = emit_cut_groups(graph, shifted, size)
        windows = graph.attention_block(self.block, windows, Layout(filled, visible), bias=bias)
        return emit_join_groups(graph, windows, x, self.shift)


DRAWS = 256  # rows of random numbers; later blocks use them again


class BigBirdAttention(Mixer):
    """BigBird (Zaheer et al. 2020): a block sees its neighbours, the first block and random ones.

    A random block is a stored number modulo the row's own blocks, so no batch can change it.
    """

    settings: BigBird
    draws: Tensor  # int64 [DRAWS, 1 + random blocks]; column 0 always draws the first block

    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__(config, index)
        self.softmax = Softmax(config.heads, config.head_size, self.block.scale)
        draws = torch.randint(2**30, (DRAWS, 1 + self.settings.random_blocks))
        draws[:, 0] = 0
        self.register_buffer("draws", draws)

    def keys(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Lists each block's keys, each once: int64 [batch, blocks, listed]."""
        size = self.settings.block
        own = group_starts(x, size) // size
        drawn = self.draws[own[:, 0] % DRAWS] % ((lengths[:, None, None] + size - 1) // size)
        near = (own + own.new_tensor([-1, 0, 1])).expand(len(x), -1, -1)
        blocks = torch.cat([near, drawn], 2)
        repeated = (blocks[..., None] == blocks[..., None, :]).tril(-1).any(3)
        starts = blocks.masked_fill(repeated, NO_KEY)[..., None] * size
        return (starts + torch.arange(size, device=x.device)).flatten(2)

    def emit_keys(self, graph: Graph, x: Value, lengths: Value) -> Value:
        op, size = graph.op, self.settings.block
        own = op("Div", emit_group_starts(graph, x, size), size)
        ends = op("Unsqueeze", graph.cast(lengths, np.int64), [1, 2])
        draws = op("Gather", self.draws, op("Mod", op("Squeeze", own, [1]), DRAWS))
        drawn = op("Mod", draws, op("Div", op("Add", ends, size - 1), size))
        near = op("Expand", op("Add", own, [-1, 0, 1]), op("Shape", ends))
        blocks = op("Concat", near, drawn, axis=2)
        same = op("Equal", op("Unsqueeze", blocks, [3]), op("Unsqueeze", blocks, [2]))
        earlier = np.tri(3 + self.draws.shape[1], k=-1, dtype=np.float32)
        repeats = op("ReduceSum", op("Where", same, earlier, 0.0), [3])
        blocks = op("Where", op("Greater", repeats, 0.0), NO_KEY, op("Unsqueeze", blocks, [3]))
        return op("Reshape", op("Add", op("Mul", blocks, size), np.arange(size)), [0, 0, -1])

    def mix(self, parts: list[Tensor], lengths: Tensor) -> Tensor:
        (q, k, v), size = parts, self.settings.block
        first = self.softmax.attend_dense(q[:, :size], k, v, real_tokens(lengths, k.shape[1]))
        rest = self.softmax.attend_sparse(parts, lengths, size, self.keys(q, lengths))
        return torch.cat([first, rest[:, size:]], 1)

    def emit_mix(self, graph: Graph, parts: list[Value], lengths: Value) -> Value:
        op, (q, k, v), size = graph.op, parts, self.settings.block
        first = self.softmax.emit_dense(
            graph, op("Slice", q, [0], [size], [1]), k, v, Layout(lengths)
        )
        keys = self.emit_keys(graph, q, lengths)
        rest = self.softmax.emit_sparse(graph, parts, lengths, size, keys)
        return op("Concat", first, op("Slice", rest, [size], graph.size(q, 1), [1]), axis=1)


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

    def emit_attend(
        self, graph: Graph, x: Value, lengths: Value, bias: RelativeBias | None
    ) -> Value:
        op = graph.op
        mask = op("Unsqueeze", emit_real_tokens(graph, x, lengths), [2])
        real = op("Where", mask, self.emit_enter(graph, x, lengths), 0.0)
        missing = op("Sub", [self.config.max_tokens], graph.size(x, 1))
        pads = op("Concat", [0, 0, 0, 0, 0], missing, axis=0)
        across = op(
            "Pad", op("Transpose", real, perm=[0, 2, 1]), pads
        )  # [batch, width, max_tokens]
        memory = op("Transpose", graph.linear(self.mixtures, across, exact=True), perm=[0, 2, 1])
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
        q, k, v = (each.unflatten(2, (self.config.heads, -1)).transpose(1, 2) for each in parts)
        real = real_tokens(lengths, k.shape[2])[:, None]
        damping = torch.where(real, -self.block.scale / 2 * k.square().sum(3), HIDDEN_SCORE)
        scores = self.features @ k.mT + damping[:, :, None]  # [batch, heads, features, tokens]
        means, masses = scores.softmax(3) @ v, scores.logsumexp(3)
        weights = functional.softmax(q @ self.features.T + masses[:, :, None], 3)
        mixed: Tensor = weights @ means
        return mixed.transpose(1, 2).flatten(2)

    def emit_mix(self, graph: Graph, parts: list[Value], lengths: Value) -> Value:
        op, heads, head = graph.op, self.config.heads, self.config.head_size
        q, k, v = (op("Reshape", each, [0, 0, heads, head]) for each in parts)
        means, masses = self.emit_sums(graph, k, v, lengths)
        # One more number in each head carries the mass: [q, 1] . [w, mass].
        features = op("Expand", self.features[:, None], op("Shape", means))
        q, k, v = (
            op("Reshape", each, [0, 0, -1])
            for each in (
                append_entry(graph, q, 1.0),
                op("Concat", features, masses, axis=3),
                append_entry(graph, means, 0.0),
            )
        )
        mixed = graph.attention(q, k, v, Layout(), heads=heads, head_size=head + 1, scale=1.0)
        mixed = op("Slice", op("Reshape", mixed, [0, 0, heads, -1]), [0], [head], [3])
        return op("Reshape", mixed, [0, 0, -1])

    def emit_sums(self, graph: Graph, k: Value, v: Value, lengths: Value) -> tuple[Value, Value]:
        """Gives each feature's mean value [batch, features, heads, head], and its log mass.

        In float64, whose range needs no shift, and where the order of a sum, which does change with
        the batch, is lost in rounding back to float32.
        """
        op, head = graph.op, self.config.head_size
        real = op("Unsqueeze", emit_real_tokens(graph, k, lengths), [1, 3])
        k, v = (
            graph.cast(op("Transpose", each, perm=[0, 2, 1, 3]), np.float64)
            for each in (k, append_entry(graph, v, 1.0))
        )
        damping = op("MatMul", op("Mul", k, k), np.full((head, 1), -self.block.scale / 2))
        k = op("Concat", k, op("Where", real, damping, np.float64(HIDDEN_SCORE)), axis=3)
        features = functional.pad(self.features, (0, 1), value=1.0).double()
        weights = op("Exp", op("MatMul", features, op("Transpose", k, perm=[0, 1, 3, 2])))
        sums = op("Transpose", op("MatMul", weights, v), perm=[0, 2, 1, 3])
        values, mass = graph.node("Split", [sums, [head, 1]], 2, axis=3)
        mass = op("Add", mass, np.finfo(np.float64).tiny)
        means, logs = op("Div", values, mass), op("Log", mass)
        return graph.cast(means, np.float32), graph.cast(logs, np.float32)


def append_entry(graph: Graph, x: Value, value: float) -> Value:
    """Appends `value` along the last of four axes."""
    return graph.op("Pad", x, [0, 0, 0, 0, 0, 0, 0, 1], value)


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
        self.softmax = Softmax(1, config.head_size, self.block.scale)
        self.key_norm = nn.RMSNorm(config.head_size, config.norm_eps)
        self.hash = nn.Linear(config.head_size, self.settings.buckets, bias=False)
        directions = torch.randn(self.settings.buckets // 2, config.head_size)
        self.hash.weight = nn.Parameter(torch.cat([directions, -directions]), requires_grad=False)

    def mix(self, parts: list[Tensor], lengths: Tensor) -> Tensor:
        heads, size = self.config.heads, self.settings.chunk
        q, v = (each.unflatten(2, (heads, -1)).transpose(1, 2).flatten(0, 1) for each in parts)
        lengths = lengths.repeat_interleave(heads)
        real = real_tokens(lengths, q.shape[1])
        order = torch.where(real, self.hash(q).argmax(2), self.settings.buckets).argsort(
            stable=True
        )
        q, v = take_by_index(q, order), take_by_index(v, order)
        keys = group_starts(q, size) + torch.arange(-size, size, device=q.device)
        mixed = self.softmax.attend_sparse(
            [q, self.key_norm(q.float()).to(q), v], lengths, size, keys
        )
        return (
            torch.unflatten(take_by_index(mixed, order.argsort()), 0, (-1, heads))
            .transpose(1, 2)
            .flatten(2)
        )

    def emit_mix(self, graph: Graph, parts: list[Value], lengths: Value) -> Value:
        op, size = graph.op, self.settings.chunk
        heads, head, tokens = self.config.heads, self.config.head_size, graph.size(parts[0], 1)
        rows = op("Concat", [-1], tokens, [head], axis=0)
        split = (op("Reshape", each, [0, 0, heads, head]) for each in parts)
        q, v = (op("Reshape", op("Transpose", each, perm=[0, 2, 1, 3]), rows) for each in split)
        lengths = op("Reshape", op("Expand", op("Unsqueeze", lengths, [1]), [1, heads]), [-1])

        buckets = op("ArgMax", graph.linear(self.hash, q, lengths, exact=True), axis=2, keepdims=0)
        buckets = op("Where", emit_real_tokens(graph, q, lengths), buckets, self.settings.buckets)
        places = graph.count(q, 1)
        _, order = graph.node(
            "TopK", [op("Add", op("Mul", buckets, tokens), places), tokens], 2, largest=0
        )
        q, v = emit_take(graph, q, order), emit_take(graph, v, order)
        keys = op("Add", emit_group_starts(graph, q, size), np.arange(-size, size))
        k = graph.norm(self.key_norm, q, lengths)
        mixed = self.softmax.emit_sparse(graph, [q, k, v], lengths, size, keys)

        back = op("ScatterElements", order, order, op("Expand", places, op("Shape", order)), axis=1)
        by_head = op("Concat", [-1, heads], tokens, [head], axis=0)
        mixed = op("Reshape", emit_take(graph, mixed, back), by_head)
        return op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])


NOWHERE = -(2**40)  # an offset that leads out of any row


class AdjacencyAttention(Mixer):
    """Attention along the edges of a fixed graph.

    Token i is node i, and sees itself and the nodes it lists. Longer rows repeat the graph.
    """

    settings: Adjacency
    offsets: Tensor  # int64 [nodes, most seen]: from each node to those that it sees

    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__(config, index)
        self.softmax = Softmax(config.heads, config.head_size, self.block.scale)
        lists = enumerate(self.settings.neighbours)
        seen = [torch.tensor(sorted({node, *others})) - node for node, others in lists]
        offsets = torch.nn.utils.rnn.pad_sequence(seen, batch_first=True, padding_value=NOWHERE)
        self.register_buffer("offsets", offsets, persistent=False)

    def mix(self, parts: list[Tensor], lengths: Tensor) -> Tensor:
        tokens = group_starts(parts[0], 1)
        keys = tokens + self.offsets[tokens[:, 0] % len(self.offsets)]
        return self.softmax.attend_sparse(parts, lengths, 1, keys)

    def emit_mix(self, graph: Graph, parts: list[Value], lengths: Value) -> Value:
        op, tokens = graph.op, emit_group_starts(graph, parts[0], 1)
        nodes = op("Mod", op("Squeeze", tokens, [1]), len(self.offsets))
        keys = op("Add", tokens, op("Gather", self.offsets, nodes))
        return self.softmax.emit_sparse(graph, parts, lengths, 1, keys)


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
