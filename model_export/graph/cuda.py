"""The CUDA graph: fp16 products, and ONNX Runtime's own fused attention and norm operators."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from .builder import Builder, Value
from .fused import LinearPlan, pack_matrix
from .graph import (
    Activation,
    Attention,
    Block,
    FeedForward,
    Graph,
    Layout,
    Norm,
    Pooling,
    RelativeBias,
    emit_distances,
    emit_pool,
    emit_real_tokens,
)

# `MultiHeadAttention` nodes that ONNX Runtime runs on its flash or memory-efficient kernel.
#
# Both need a head width that is a multiple of 8. Flash takes no mask and no bias. The other takes
# lengths in one packed form, and a bias whose sides are multiples of 8. Anything else falls to a
# kernel that stores every score, so other masks become features of the queries and the keys.


CONTRIB = "com.microsoft"
ALIGNMENT = 8
HIDDEN_SCORE = -30_000.0  # two of these added together still fit fp16
GROUP_BITS = 16  # a run has fewer than 65,536 rows


@dataclass(frozen=True)
class Heads:
    count: int
    width: int
    scale: float


@dataclass(frozen=True)
class Mask:
    """Which keys a query sees. The parts apply together."""

    lengths: Value | None = None  # int32 [batch]: the keys before these
    visible: Value | None = None  # bool [batch, keys]
    groups: Value | None = None  # int32 [tokens]: a query sees its own run of equal ids
    bias: Value | None = None  # fp16 [batch or 1, heads or 1, queries, keys], added to the scores


def attend(g: Builder, q: Value, k: Value, v: Value, heads: Heads, mask: Mask) -> Value:
    """Adds attention of fp16 q [batch, queries, inner] on k and v [batch, keys, inner]."""
    given = q
    q, k, v = widen_heads(g, q, k, v, heads, mask)
    if mask.bias:
        rows, columns = count_missing_tokens(g, q), count_missing_tokens(g, k)
        q, k, v = (
            g.op("Pad", x, g.op("Concat", [0, 0, 0, 0], more, [0], axis=0))
            for x, more in ((q, rows), (k, columns), (v, columns))
        )
        pads = g.op("Concat", [0] * 6, rows, columns, axis=0)
        mask = replace(mask, bias=g.op("Pad", mask.bias, pads, np.float16(HIDDEN_SCORE)))
    mixed = attend_aligned(g, q, k, v, heads, mask)
    if mask.bias:
        mixed = g.op("Slice", mixed, [0], g.size(given, 1), [1])
    return narrow_heads(g, mixed, heads, mask)


def attend_aligned(g: Builder, q: Value, k: Value, v: Value, heads: Heads, mask: Mask) -> Value:
    """Adds the `MultiHeadAttention` node itself, on operands that are aligned already."""
    lengths = mask.lengths and pack_lengths(g, mask.lengths, q, k)
    settings = {"num_heads": heads.count, "scale": heads.scale, "mask_filter_value": HIDDEN_SCORE}
    return g.op("MultiHeadAttention", q, k, v, None, lengths, mask.bias, domain=CONTRIB, **settings)


def pack_lengths(g: Builder, lengths: Value, q: Value, k: Value) -> Value:
    """Packs the lengths, then where each row's queries and keys start: int32 [3 * batch + 2]."""
    rows = g.op("Add", g.size(q, 0), 1)
    starts = []
    for x in (q, k):
        tokens = g.size(x, 1)
        end = g.op("Mul", rows, tokens)
        starts.append(g.op("Range", 0, g.op("Squeeze", end), g.op("Squeeze", tokens)))
    return g.op("Concat", lengths, g.cast(g.op("Concat", *starts, axis=0), np.int32), axis=0)


def count_missing_tokens(g: Builder, x: Value) -> Value:
    """Counts the tokens that x lacks for a multiple of the alignment: int64 [1]."""
    tokens = g.size(x, 1)
    return g.op("Sub", round_up(g, tokens), tokens)


def round_up(g: Builder, count: Value) -> Value:
    return g.op("Mul", g.op("Div", g.op("Add", count, ALIGNMENT - 1), ALIGNMENT), ALIGNMENT)


def count_added_features(heads: Heads, mask: Mask) -> int:
    """Counts the features that `widen_heads` adds to a head: those of the mask, then zeros."""
    features = 2 * GROUP_BITS if mask.groups else int(mask.visible is not None)
    return features + -(heads.width + features) % ALIGNMENT


def widen_heads(g: Builder, q: Value, k: Value, v: Value, heads: Heads, mask: Mask) -> list[Value]:
    """Adds features whose product is exactly 0 for a visible key, and far below for another."""
    added = count_added_features(heads, mask)
    if not added:
        return [q, k, v]
    zeros = np.zeros(added, np.float16)
    asked, barred = g.constant(zeros), g.constant(zeros)  # [(batch,) (tokens,) (1,) added]
    if mask.groups:
        # A query asks for each bit of its group, and a key bars the opposite of each of its own.
        ones = encode_groups(g, mask.groups, added)
        asked = g.op("Where", ones, np.float16(1 / heads.scale), np.float16(0))
        barred = g.op("Where", ones, np.float16(0), np.float16(HIDDEN_SCORE))
    elif mask.visible:
        asked = g.constant(np.eye(1, added, dtype=np.float16)[0] / np.float16(heads.scale))
    if mask.visible:
        visible = g.op("Unsqueeze", mask.visible, [2, 3])
        barred = g.op("Where", visible, barred, np.float16(HIDDEN_SCORE))

    def append(x: Value, features: Value) -> Value:
        shape = g.op("Concat", g.op("Shape", x, end=2), [heads.count, added], axis=0)
        split = g.op("Reshape", x, [0, 0, heads.count, heads.width])
        wider = g.op("Concat", split, g.op("Expand", features, shape), axis=3)
        return g.op("Reshape", wider, [0, 0, -1])

    return [append(q, asked), append(k, barred), append(v, g.constant(zeros))]


def narrow_heads(g: Builder, mixed: Value, heads: Heads, mask: Mask) -> Value:
    """Drops the features that `widen_heads` added."""
    if not count_added_features(heads, mask):
        return mixed
    split = g.op("Reshape", mixed, [0, 0, heads.count, -1])
    return g.op("Reshape", g.op("Slice", split, [0], [heads.width], [3]), [0, 0, -1])


def encode_groups(g: Builder, groups: Value, width: int) -> Value:
    """Gives each bit of a token's group number, the opposites, then False: [tokens, 1, width]."""
    first = g.op("Slice", groups, [0], [1])
    before = g.op("Concat", first, g.op("Slice", groups, [0], [-1]), axis=0)
    starts = g.cast(g.op("Not", g.op("Equal", groups, before)), np.int32)
    numbers = g.op("Unsqueeze", g.op("CumSum", starts, 0), [1, 2])
    feature = np.arange(width, dtype=np.int32)
    bits = g.op("Mod", g.op("Div", numbers, 2 ** (feature % GROUP_BITS)), np.int32(2))
    return g.op("Equal", bits, feature // GROUP_BITS)


# Score biases by position, and sliding windows in memory that grows with the length alone.


SMALLEST_GROUP = 32  # queries; the kernel's tiles are no smaller


def number_tokens(g: Builder, x: Value) -> Value:
    """Numbers the tokens from 0: int64 [1, tokens]."""
    return g.op("Unsqueeze", g.count(x, 1), [0])


def hide_keys(g: Builder, visible: Value, offsets: Value | None) -> Value:
    return g.op("Where", visible, offsets or np.float16(0), np.float16(HIDDEN_SCORE))


def make_score_offsets(
    g: Builder, block: Attention, queries: Value, keys: Value, bias: RelativeBias | None
) -> Value | None:
    """Makes what is added to the scores, as fp16 [rows or 1, heads or 1, queries, keys].

    `queries` and `keys` are positions, each [rows or 1, n].
    """
    queries = g.op("Unsqueeze", g.cast(queries, np.int32), [1, 3])
    keys = g.op("Unsqueeze", g.cast(keys, np.int32), [1, 2])
    distance = g.op("Sub", keys, queries)
    offsets = None
    if bias:
        reach = np.int32(bias.reach)
        near = g.op("Min", g.op("Max", g.op("Squeeze", distance, [1]), -reach), reach)
        by_head = g.op("Gather", bias.by_distance().half(), g.op("Add", near, reach), axis=1)
        offsets = g.op("Transpose", by_head, perm=[1, 0, 2, 3])
    if block.causal:
        offsets = hide_keys(g, g.op("Less", distance, np.int32(1)), offsets)
    if block.window:
        near = g.op("Less", g.op("Abs", distance), np.int32(block.window // 2 + 1))
        first = g.op("Less", g.op("Min", keys, queries), np.int32(block.config.global_tokens))
        offsets = hide_keys(g, g.op("Or", near, first), offsets)
    return offsets


def attend_in_windows(
    g: Builder,
    block: Attention,
    parts: tuple[Value, Value, Value],
    heads: Heads,
    visible: Value,
    bias: RelativeBias | None,
) -> Value:
    """Adds self-attention in which each group of queries reads only the keys that it can reach.

    `parts` are the fp16 queries, keys and values, and `visible` is bool [batch, tokens].
    """
    q, k, v = widen_heads(g, *parts, heads, Mask())
    tokens = g.op("Squeeze", g.size(q, 1))
    queries, keys, listed = list_window_keys(g, block, tokens)
    last = g.op("Sub", tokens, 1)
    query_places, key_places = g.op("Min", queries, last), g.op("Min", keys, last)

    def gather_groups(x: Value, places: Value) -> Value:
        """Gathers by group: [batch, tokens, inner] -> [batch * groups, places, inner]."""
        shape = g.op("Concat", [-1], g.size(places, 1), g.size(x, 2), axis=0)
        return g.op("Reshape", g.op("Gather", x, places, axis=1), shape)

    seen = g.op("And", g.op("Gather", visible, key_places, axis=1), listed)
    offsets = make_score_offsets(
        g, block, queries, keys, bias
    )  # [groups, heads or 1, size, listed]
    offsets = hide_keys(g, g.op("Unsqueeze", seen, [2, 3]), offsets)
    offsets = g.op(
        "Reshape", offsets, g.op("Concat", [-1], g.op("Shape", offsets, start=2), axis=0)
    )
    near = (
        gather_groups(q, query_places),
        gather_groups(k, key_places),
        gather_groups(v, key_places),
    )
    mixed = narrow_heads(g, attend_aligned(g, *near, heads, Mask(bias=offsets)), heads, Mask())
    shape = g.op("Concat", g.size(q, 0), [-1], g.size(mixed, 2), axis=0)
    first = block.config.global_tokens
    mixed = g.op("Slice", g.op("Reshape", mixed, shape), [first], g.size(q, 1), [1])
    if not first:
        return mixed
    # The global tokens see every key.
    q, k, v = g.op("Slice", parts[0], [0], [first], [1]), parts[1], parts[2]
    offsets = make_score_offsets(g, block, number_tokens(g, q), number_tokens(g, k), bias)
    offsets = hide_keys(g, g.op("Unsqueeze", visible, [1, 2]), offsets)
    return g.op("Concat", attend(g, q, k, v, heads, Mask(bias=offsets)), mixed, axis=1)


def list_window_keys(g: Builder, block: Attention, tokens: Value) -> tuple[Value, Value, Value]:
    """Lists each group's queries [groups, size] and keys [groups, listed], and which keys count.

    The global tokens are listed first. Both sides are aligned, so positions may pass the end. A
    short row is one group, which lists no more keys than the row has.
    """
    first, reach = block.config.global_tokens, block.window // 2
    full_size = max(SMALLEST_GROUP, block.window + -block.window % ALIGNMENT)
    size = g.op("Min", round_up(g, tokens), full_size)
    span = g.op("Min", g.op("Add", size, 2 * reach), tokens)
    starts = g.op("Unsqueeze", g.op("Range", 0, tokens, size), [1])
    queries = g.op("Add", starts, g.op("Range", 0, size, 1))

    slots = g.op("Range", 0, round_up(g, g.op("Add", span, first)), 1)
    is_global = g.op("Less", slots, first)
    lowest = g.op("Max", g.op("Sub", starts, reach), 0)
    keys = g.op("Where", is_global, slots, g.op("Add", lowest, g.op("Sub", slots, first)))
    once = g.op("Or", is_global, g.op("Greater", keys, first - 1))
    return queries, keys, g.op("And", once, g.op("Less", keys, tokens))


# The CUDA graph: fp16 products, and ONNX Runtime's own fused attention and norm operators.


INT8_BLOCK = 64  # input channels that share a weight scale


class CudaGraph(Graph):
    """Writes fp16 products. With "int8" only the stored weights are INT8.

    Dynamic INT8 has no CUDA kernels.

    Layers in `wide` reach values too large for fp16, and stay in fp32. So does the residual stream
    of a pre-norm model, which grows with depth.
    """

    def __init__(
        self, precision: Literal["fp16", "int8"], wide: Collection[nn.Module] = ()
    ) -> None:
        super().__init__()
        self.precision, self.wide = precision, wide
        self._halves: dict[Value, Value] = {}
        self._weights: dict[tuple[object, ...], list[Value]] = {}

    def half(self, x: Value) -> Value:
        """Casts x to fp16. A value that came from `full` is not cast there and back."""
        if x not in self._halves:
            self._halves[x] = self.cast(x, np.float16)
        return self._halves[x]

    def cast_to_full(self, half: Value) -> Value:
        x = self.cast(half, np.float32)
        self._halves[x] = half
        return x

    def embedding(self, table: Tensor, ids: Value) -> Value:
        return self.cast_to_full(
            self.op("Gather", self.at_load.cast(self.constant(table), np.float16), ids)
        )

    def linear(
        self,
        layer: nn.Linear,
        x: Value,
        lengths: Value | None = None,
        *,
        activation: Activation | None = None,
        exact: bool = False,
    ) -> Value:
        if exact or layer in self.wide:
            return self._activate(self._product([layer], x, torch.float32), activation)
        y = self._product([layer], self.half(x), torch.float16)
        return self.cast_to_full(self._activate(y, activation))

    def convolution(
        self,
        layer: nn.Conv1d,
        x: Value,
        lengths: Value,
        *,
        activation: Activation | None = None,
        exact: bool = False,
    ) -> Value:
        """Convolves by a product with each step's taps: cuDNN would plan again for each shape."""
        x = self.op("Where", self.op("Unsqueeze", emit_real_tokens(self, x, lengths), [2]), x, 0.0)
        halved = not exact and layer not in self.wide
        dtype = torch.float16 if halved else torch.float32
        taps = np.arange(layer.kernel_size[0]) * layer.dilation[0]
        reach = int(taps[-1]) // 2
        padded = self.op("Pad", self.half(x) if halved else x, [0, reach, 0, 0, reach, 0])
        places = self.op("Add", self.op("Unsqueeze", self.count(x, 1), [1]), taps)
        spread = self.op("Reshape", self.op("Gather", padded, places, axis=1), [0, 0, -1])
        weight = layer.weight.permute(2, 1, 0).flatten(0, 1)  # [taps * in, out]
        y = self.op("MatMul", spread, weight.to(dtype))
        if layer.bias is not None:
            y = self.op("Add", y, layer.bias.to(dtype))
        y = self._activate(y, activation)
        return self.cast_to_full(y) if halved else y

    def norm(self, layer: Norm, x: Value, lengths: Value | None = None) -> Value:
        kind = (
            "SimplifiedLayerNormalization"
            if isinstance(layer, nn.RMSNorm)
            else "LayerNormalization"
        )
        return self.op(kind, x, *layer.parameters(), epsilon=layer.eps, axis=-1)

    def pool(self, x: Value, lengths: Value, mode: Pooling) -> Value:
        return emit_pool(self, x, lengths, mode, 0)

    def feed_forward(self, block: FeedForward, x: Value, lengths: Value | None) -> Value:
        hidden = self.linear(block.up, self._enter(block, x), activation=block.config.activation)
        return self._leave(block, x, hidden, block.down)

    def attention_block(
        self,
        block: Attention,
        x: Value,
        layout: Layout[Value],
        *,
        bias: RelativeBias | None = None,
        memory: Value | None = None,
        queries: Value | None = None,
        tables: tuple[Tensor, Tensor] | None = None,
    ) -> Value:
        source = self._enter(block, x) if memory is None else memory
        keys = number_tokens(self, source)
        if queries is None:
            asking = number_tokens(self, x)
        else:
            asking = self.cast(queries, np.int64)
            shape = self.op("Concat", [1, 1], self.size(x, 2), axis=0)
            indices = self.op("Expand", self.op("Unsqueeze", asking, [2]), shape)
            x = self.op("GatherElements", x, indices, axis=1)
        whole = memory is None and queries is None
        if whole:
            q, k, v = self._project(source, block.query, block.key, block.value)
        else:
            (q,) = self._project(self._enter(block, x), block.query)
            k, v = self._project(source, block.key, block.value)
        if block.rotary:
            q, k = self._rotate(block, source, (q, asking), (k, keys))
        heads = Heads(block.config.heads, block.config.head_size, float(block.scale))
        if whole and block.window:
            mixed = attend_in_windows(
                self, block, (q, k, v), heads, self._mark_visible(k, layout), bias
            )
        else:
            offsets = make_score_offsets(self, block, asking, keys, bias)
            if tables:
                split, order = [0, 0, heads.count, -1], [0, 2, 1, 3]
                by_head = [
                    self.op("Transpose", self.op("Reshape", y, split), perm=order) for y in (q, k)
                ]
                distance = self.op("Sub", self.op("Unsqueeze", asking, [1, 3]), keys)
                scaled = [
                    self.constant((each * heads.scale).half().contiguous()) for each in tables
                ]
                offsets = emit_distances(self, by_head[0], by_head[1], distance, scaled)
            mixed = attend(
                self, q, k, v, heads, Mask(layout.lengths, layout.key_mask, bias=offsets)
            )
        return self._leave(block, x, self.cast_to_full(mixed), block.out)

    def disentangled_block(
        self,
        block: Attention,
        x: Value,
        lengths: Value,
        tables: tuple[Tensor, Tensor],
        queries: Value | None = None,
    ) -> Value:
        return self.attention_block(block, x, Layout(lengths), queries=queries, tables=tables)

    def channel_block(self, block: Attention, x: Value, layout: Layout[Value]) -> Value:
        across = self._swap(self.half(self._enter(block, x)))
        q, k, v = self._project(self.cast_to_full(across), block.query, block.key, block.value)
        heads = Heads(block.config.heads, block.config.head_size, float(block.scale))
        visible = layout.key_mask and self.op("Transpose", layout.key_mask)
        mixed = attend(self, q, k, v, heads, Mask(visible=visible, groups=layout.groups))
        return self._leave(block, x, self.cast_to_full(self._swap(mixed)), block.out)

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        layout: Layout[Value],
        *,
        heads: int,
        head_size: int,
        scale: float,
    ) -> Value:
        q, k, v = self.half(q), self.half(k), self.half(v)
        mask = Mask(layout.lengths, layout.key_mask)
        return self.cast_to_full(attend(self, q, k, v, Heads(heads, head_size, float(scale)), mask))

    def _product(self, layers: Sequence[nn.Linear], x: Value, dtype: torch.dtype) -> Value:
        """Computes the layers' outputs side by side, in one matrix product."""
        inputs, outputs = layers[0].in_features, sum(layer.out_features for layer in layers)
        packed = self.precision == "int8" and dtype == torch.float16 and inputs % INT8_BLOCK == 0
        if (key := (*layers, dtype)) not in self._weights:
            if packed:
                weight = torch.cat([layer.weight for layer in layers])
                self._weights[key] = [self.constant(each) for each in pack_blocks(weight)]
            else:
                parts = [self._load_matrix(layer, dtype) for layer in layers]
                joined = self.at_load.op("Concat", *parts, axis=1) if parts[1:] else parts[0]
                self._weights[key] = [joined]
        if packed:
            sizes = {"K": inputs, "N": outputs, "bits": 8, "block_size": INT8_BLOCK}
            y = self.op("MatMulNBits", x, *self._weights[key], domain=CONTRIB, **sizes)
        else:
            y = self.op("MatMul", x, *self._weights[key])
        biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
        return self.op("Add", y, torch.cat(biases).to(dtype)) if biases else y

    def _load_matrix(self, layer: nn.Linear, dtype: torch.dtype) -> Value:
        """Makes [in, out] from the CPU's fp32 panels, so that a bundle stores those alone."""
        g, panels = self.at_load, pack_matrix(layer.weight, None, LinearPlan(exact=True)).weights
        x = g.cast(g.constant(panels), np.float16) if dtype == torch.float16 else g.constant(panels)
        x = g.op("Reshape", g.op("Transpose", x, perm=[1, 0, 2]), [layer.in_features, -1])
        padded = panels.size > layer.weight.numel()
        return g.op("Slice", x, [0], [layer.out_features], [1]) if padded else x

    def _project(self, x: Value, *layers: nn.Linear) -> list[Value]:
        y = self._product(layers, self.half(x), torch.float16)
        if len(layers) == 1:
            return [y]
        return self.node("Split", [y], len(layers), axis=2, num_outputs=len(layers))

    def _activate(self, x: Value, activation: Activation | None) -> Value:
        match activation:
            case "gelu" | "gelu_tanh":
                return self.op("Gelu", x, approximate="none" if activation == "gelu" else "tanh")
            case "silu":
                return self.op("QuickGelu", x, alpha=1.0, domain=CONTRIB)  # x * sigmoid(alpha * x)
            case "relu":
                return self.op("Relu", x)
        return x

    def _enter(self, block: Block, x: Value) -> Value:
        return self.norm(block.norm, x) if block.config.norm_position == "pre" else x

    def _leave(self, block: Block, x: Value, hidden: Value, last: nn.Linear) -> Value:
        update = self.linear(last, hidden)
        if block.config.norm_position == "pre":
            return self.op("Add", x, update)
        if last in self.wide:
            return self.norm(block.norm, self.op("Add", x, update))
        kind = "SkipSimplified" if block.config.norm == "rms" else "Skip"
        operands: list[Value | Tensor] = [
            self.half(update),
            self.half(x),
            *map(Tensor.half, block.norm.parameters()),
        ]
        fused = self.op(
            f"{kind}LayerNormalization", *operands, epsilon=block.norm.eps, domain=CONTRIB
        )
        return self.cast_to_full(fused)

    def _rotate(self, block: Attention, source: Value, *parts: tuple[Value, Value]) -> list[Value]:
        """Turns each fp16 [batch, n, inner] by its positions [batch or 1, n]."""
        config = block.config
        rates = config.rotary_base ** -(np.arange(0, config.head_size, 2) / config.head_size)
        steps = self.op("Unsqueeze", self.cast(self.count(source, 1), np.float32), [1])
        angles = self.op("Mul", steps, rates.astype(np.float32))
        tables = [self.half(self.op(kind, angles)) for kind in ("Cos", "Sin")]
        rows = self.op("Concat", self.size(source, 0), [1], axis=0)
        sizes = {"num_heads": config.heads, "rotary_embedding_dim": config.head_size}
        return [
            self.op(
                "RotaryEmbedding", x, self.op("Expand", at, rows), *tables, domain=CONTRIB, **sizes
            )
            for x, at in parts
        ]

    def _swap(self, x: Value) -> Value:
        """Swaps the batch and the tokens of [batch, tokens, width]."""
        # The Reshape moves no data. It keeps ONNX Runtime 1.32 from fusing the Transpose into the
        # next product, after which opening the graph on a CPU crashes.
        return self.op("Reshape", self.op("Transpose", x, perm=[1, 0, 2]), [0, 0, -1])

    def _mark_visible(self, x: Value, layout: Layout[Value]) -> Value:
        """Marks the tokens that attention may see: bool [batch, tokens]."""
        visible = layout.key_mask or self.op("Expand", np.True_, self.op("Shape", x, end=2))
        if layout.lengths:
            return self.op("And", visible, emit_real_tokens(self, x, layout.lengths))
        return visible


def pack_blocks(weight: Tensor) -> list[Tensor]:
    """Packs [out, in] as uint8 [out, blocks, block] around MatMulNBits' 128, with fp16 scales."""
    blocks = weight.detach().unflatten(1, (-1, INT8_BLOCK))
    scales = (blocks.abs().amax(2) / 127).clamp(min=torch.finfo(torch.float16).tiny).half()
    levels = (blocks / scales[..., None]).round().clamp(-127, 127) + 128
    return [levels.to(torch.uint8), scales]
