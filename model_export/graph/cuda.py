"""The CUDA graph: fp16 products, and ONNX Runtime's own fused attention and norm operators.

`MultiHeadAttention` must run on the flash or the memory-efficient kernel. Both need a head width
that is a multiple of 8. Flash takes no mask and no bias. The other takes lengths in one packed
form, and a bias whose sides are multiples of 8. Anything else falls to a kernel that stores every
score, so other masks become features of the queries and the keys.
"""

from collections.abc import Collection, Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor, nn

from ..blocks import Activation, Attention, Block, Heads, Layout
from .builder import Value, Values, arange, concat
from .graph import Bias, Graph, Linear, list_rotary_rates, mark_real, zero_padding
from .weights import INT8_BLOCK, LinearPlan, pack_blocks, pack_matrix

CONTRIB = "com.microsoft"
ALIGNMENT = 8
HIDDEN_SCORE = np.float16(-30_000)  # two of these added together still fit fp16
GROUP_BITS = 16  # a run has fewer than 65,536 rows
SMALLEST_GROUP = 32  # queries that share a window's keys; the kernel's tiles are no smaller


def attend(parts: list[Value], heads: Heads, lengths: Value | None, bias: Value | None) -> Value:
    """Adds the `MultiHeadAttention` node itself, on fp16 q, k and v that are aligned already."""
    q, k, v = parts
    if lengths:  # [3 * batch + 2]: the lengths, then where each row's queries and keys start
        rows, tokens = q.size(0) + 1, (q.size(1), k.size(1))
        starts = [arange((rows * each).squeeze(), each.squeeze()) for each in tokens]
        lengths = concat([lengths, concat(starts, 0).cast(np.int32)], 0)
    hidden = float(HIDDEN_SCORE)
    settings = {"num_heads": heads.number, "scale": heads.scale, "mask_filter_value": hidden}
    return q.op("MultiHeadAttention", k, v, None, lengths, bias, domain=CONTRIB, **settings)


def round_up(count: Value) -> Value:
    """Rounds up to a multiple of `ALIGNMENT`."""
    return (count + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT


def count_added_features(heads: Heads, layout: Layout[Value]) -> int:
    """Counts the features that `widen_heads` adds to a head: those of the masks, then zeros."""
    features = 2 * GROUP_BITS if layout.groups else int(layout.key_mask is not None)
    return features + -(heads.width + features) % ALIGNMENT


def widen_heads(parts: list[Value], heads: Heads, layout: Layout[Value]) -> list[Value]:
    """Adds features whose product is exactly 0 for a visible key, and far below for another."""
    if not (added := count_added_features(heads, layout)):
        return parts
    asked = barred = zeros = parts[0].like(np.zeros(added))  # [(batch,) (tokens,) (1,) added]
    if layout.groups:
        # A query asks for each bit of its group, and a key bars the opposite of each of its own.
        ones = encode_groups(layout.groups, added)
        asked, barred = ones.where(np.float16(1 / heads.scale), 0), ones.where(0, HIDDEN_SCORE)
    elif layout.key_mask:
        asked = zeros.like(np.eye(1, added, dtype=np.float16)[0] / np.float16(heads.scale))
    if layout.key_mask:
        barred = layout.key_mask[:, :, None, None].where(barred, HIDDEN_SCORE)

    def append(x: Value, features: Value) -> Value:
        features = features.expand(x.shape(end=2), heads.number, added)
        return concat([x.reshape(0, 0, heads.number, heads.width), features], 3).reshape(0, 0, -1)

    return list(map(append, parts, (asked, barred, zeros)))


def narrow_heads(mixed: Value, heads: Heads, layout: Layout[Value]) -> Value:
    """Drops the features that `widen_heads` added."""
    if not count_added_features(heads, layout):
        return mixed
    return mixed.reshape(0, 0, heads.number, -1)[:, :, :, : heads.width].reshape(0, 0, -1)


def encode_groups(groups: Value, width: int) -> Value:
    """Gives each bit of a token's group number, the opposites, then False: [tokens, 1, width]."""
    starts = ~groups.equals(concat([groups[:1], groups[:-1]], 0))
    numbers, feature = starts.cast(np.int32).cumsum(0)[:, None, None], np.arange(width)
    return (numbers // 2 ** (feature % GROUP_BITS) % 2).equals(feature // GROUP_BITS)


def list_window_keys(block: Attention, tokens: Value) -> tuple[Value, Value, Value]:
    """Lists each group's queries [groups, size] and keys [groups, listed], and which keys count.

    The global tokens are listed first. Both sides are aligned, so positions may pass the end. A
    short row is one group, which lists no more keys than the row has.
    """
    first, reach = block.config.global_tokens, block.window // 2
    size = round_up(tokens).at_most(max(SMALLEST_GROUP, block.window + -block.window % ALIGNMENT))
    starts = arange(tokens, size)[:, None]
    slots = arange(round_up((size + 2 * reach).at_most(tokens) + first))
    is_global = slots < first
    keys = is_global.where(slots, (starts - reach).at_least(0) + (slots - first))
    return starts + arange(size), keys, (is_global | (keys > first - 1)) & (keys < tokens)


class CudaGraph(Graph):
    """Writes fp16 products. With "int8" only the stored weights are INT8.

    Dynamic INT8 has no CUDA kernels.

    Layers in `wide` reach values too large for fp16, and stay in fp32. So does the residual stream
    of a pre-norm model, which grows with depth.
    """

    hidden_score = HIDDEN_SCORE

    def __init__(
        self, precision: Literal["fp16", "int8"], wide: Collection[nn.Module] = ()
    ) -> None:
        super().__init__()
        self.precision, self.wide = precision, wide
        self._halves: Values = {}
        self._weights: dict[tuple[object, ...], list[Value]] = {}

    def to_half(self, x: Value) -> Value:
        """Casts x to fp16. A value that came from `to_full` is not cast there and back."""
        if x.name not in self._halves:
            self._halves[x.name] = x if x.dtype == np.float16 else x.cast(np.float16)
        return self._halves[x.name]

    def to_full(self, half: Value) -> Value:
        """Casts an fp16 value to fp32, and remembers where it came from."""
        x = half.cast(np.float32)
        self._halves[x.name] = half
        return x

    def embedding(self, table: Tensor, ids: Value) -> Value:
        with self.write_to(self.at_load):
            halved = self.value(table).cast(np.float16)
        return self.to_full(halved[ids])

    def linear(
        self,
        layer: Linear,
        x: Value,
        lengths: Value | None = None,
        *,
        activation: Activation | None = None,
        exact: bool = False,
    ) -> Value:
        x = zero_padding(x, lengths) if isinstance(layer, nn.Conv1d) else x
        if exact or layer in self.wide:
            return self.activate(self.multiply(layer, x), activation)
        return self.to_full(self.activate(self.multiply(layer, self.to_half(x)), activation))

    def multiply(self, layer: Linear, x: Value) -> Value:
        if isinstance(layer, nn.Conv1d):
            return super().multiply(layer, x)
        return self._multiply_together([layer], x)

    def project(self, x: Value, *layers: nn.Linear) -> list[Value]:
        y = self._multiply_together(layers, self.to_half(x))
        return y.split(len(layers), 2) if layers[1:] else [y]

    def _multiply_together(self, layers: Sequence[nn.Linear], x: Value) -> Value:
        """Computes the layers' outputs side by side, in one matrix product."""
        inputs, outputs = layers[0].in_features, sum(layer.out_features for layer in layers)
        packed = self.precision == "int8" and x.dtype == np.float16 and inputs % INT8_BLOCK == 0
        if (key := (*layers, x.dtype)) not in self._weights:
            if packed:
                weight = torch.cat([layer.weight for layer in layers])
                self._weights[key] = [self.value(each) for each in pack_blocks(weight)]
            else:
                with self.write_to(self.at_load):
                    parts = [self._load_matrix(layer, x.dtype) for layer in layers]
                    self._weights[key] = [concat(parts, 1)] if parts[1:] else parts
        if packed:
            sizes = {"K": inputs, "N": outputs, "bits": 8, "block_size": INT8_BLOCK}
            y = x.op("MatMulNBits", *self._weights[key], domain=CONTRIB, **sizes)
        else:
            y = x.op("MatMul", *self._weights[key])
        biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
        return y + torch.cat(biases) if biases else y

    def _load_matrix(self, layer: nn.Linear, dtype: DTypeLike) -> Value:
        """Makes [in, out] from the CPU's fp32 panels, so that a bundle stores those alone."""
        panels = pack_matrix(layer.weight, None, LinearPlan(exact=True)).weights
        x = self.value(panels).cast(dtype) if dtype == np.float16 else self.value(panels)
        x = x.transpose(1, 0, 2).reshape(layer.in_features, -1)
        return x[:, : layer.out_features] if panels.size > layer.weight.numel() else x

    def activate(self, x: Value, activation: Activation | None) -> Value:
        if activation == "silu":
            return x.op("QuickGelu", alpha=1.0, domain=CONTRIB)  # x * sigmoid(alpha * x)
        return super().activate(x, activation)

    def leave(self, block: Block, x: Value, hidden: Value, last: nn.Linear) -> Value:
        if block.config.norm_position == "pre" or last in self.wide:
            return super().leave(block, x, hidden, last)
        kind = "SkipSimplified" if block.config.norm == "rms" else "Skip"
        update = self.to_half(self.linear(last, hidden))
        operands = self.to_half(x), *map(update.like, block.norm.parameters())
        fused = update.op(
            f"{kind}LayerNormalization", *operands, epsilon=block.norm.eps, domain=CONTRIB
        )
        return self.to_full(fused)

    def swap(self, x: Value) -> Value:
        # The Reshape moves no data. It keeps ONNX Runtime 1.32 from fusing the Transpose into the
        # next product, after which opening the graph on a CPU crashes.
        return self.to_full(super().swap(self.to_half(x)).reshape(0, 0, -1))

    def rotate(self, block: Attention, source: Value, *parts: tuple[Value, Value]) -> list[Value]:
        heads, rows = block.heads, self.join_sizes(source.size(0), 1)
        rates = list_rotary_rates(block.config.rotary_base, heads.width)
        angles = source.count(1).cast(np.float32)[:, None] * rates
        tables = [self.to_half(angles.op(kind)) for kind in ("Cos", "Sin")]
        settings = {"num_heads": heads.number, "rotary_embedding_dim": heads.width}
        return [
            x.op("RotaryEmbedding", positions.expand(rows), *tables, domain=CONTRIB, **settings)
            for x, positions in parts
        ]

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        layout: Layout[Value],
        heads: Heads,
        offsets: Value | None = None,
    ) -> Value:
        parts = widen_heads([self.to_half(each) for each in (q, k, v)], heads, layout)
        if not offsets:
            mixed = attend(parts, heads, layout.lengths, None)
            return self.to_full(narrow_heads(mixed, heads, layout))
        rows, columns = (round_up(size) - size for size in (parts[0].size(1), parts[1].size(1)))
        parts = [x.pad(0, more, 0) for x, more in zip(parts, (rows, columns, columns), strict=True)]
        offsets = offsets.pad(0, 0, rows, columns, value=HIDDEN_SCORE)
        mixed = attend(parts, heads, layout.lengths, offsets)[:, : q.size(1)]
        return self.to_full(narrow_heads(mixed, heads, layout))

    def attend_by_position(
        self,
        block: Attention,
        parts: list[Value],
        layout: Layout[Value],
        bias: Bias,
        positions: tuple[Value, Value],
        whole: bool,
    ) -> Value:
        """Mixes q, k and v, in memory that grows with the length alone if there is a window.

        Each group of queries then reads only the keys that it can reach.
        """
        if not (block.window and whole) or isinstance(bias, tuple):
            return super().attend_by_position(block, parts, layout, bias, positions, whole)
        heads, first = block.heads, block.config.global_tokens
        visible = layout.key_mask or self.value(np.True_).expand(parts[1].shape(end=2))
        visible = visible & mark_real(parts[1], layout.lengths) if layout.lengths else visible
        q, k, v = widen_heads(parts, heads, Layout())
        tokens = q.size(1).squeeze()
        asking, near, listed = list_window_keys(block, tokens)
        last = tokens - 1
        query_places, key_places = asking.at_most(last), near.at_most(last)
        seen = (visible[:, key_places] & listed)[:, :, None, None]
        offsets = self.hide_keys(seen, self.score_offsets(block, asking, near, bias))
        groups = [  # each [batch * groups, places, inner]
            x[:, places].reshape(-1, places.size(1), x.size(2))
            for x, places in ((q, query_places), (k, key_places), (v, key_places))
        ]
        mixed = attend(groups, heads, None, offsets.reshape(-1, offsets.shape(2)))
        mixed = narrow_heads(mixed, heads, Layout())
        mixed = mixed.reshape(q.size(0), -1, mixed.size(2))[:, first : q.size(1)]
        if first:  # the global tokens see every key
            q, k, v = parts[0][:, :first], *parts[1:]
            by_place = self.score_offsets(block, q.count(1)[None], k.count(1)[None], bias)
            offsets = self.hide_keys(visible[:, None, None], by_place)
            leading = self.attention(q, k, v, Layout(), heads, offsets)
            mixed = concat([self.to_half(leading), mixed], 1)
        return self.to_full(mixed)
