"""`MultiHeadAttention` nodes that ONNX Runtime runs on its flash or memory-efficient kernel.

Both need a head width that is a multiple of 8. Flash takes no mask and no bias. The other takes
lengths in one packed form, and a bias whose sides are multiples of 8. Anything else falls to a
kernel that stores every score, so other masks become features of the queries and the keys.
"""

from dataclasses import dataclass, replace

import numpy as np

from ..builder import Builder, Value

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
    """fp16 [batch, queries, inner] on two of [batch, keys, inner]."""
    given = q
    q, k, v = widen(g, q, k, v, heads, mask)
    if mask.bias:
        rows, columns = shortfall(g, q), shortfall(g, k)
        q, k, v = (
            g.op("Pad", x, g.op("Concat", [0, 0, 0, 0], more, [0], axis=0))
            for x, more in ((q, rows), (k, columns), (v, columns))
        )
        pads = g.op("Concat", [0] * 6, rows, columns, axis=0)
        mask = replace(mask, bias=g.op("Pad", mask.bias, pads, np.float16(HIDDEN_SCORE)))
    mixed = fused(g, q, k, v, heads, mask)
    if mask.bias:
        mixed = g.op("Slice", mixed, [0], g.size(given, 1), [1])
    return narrow(g, mixed, heads, mask)


def fused(g: Builder, q: Value, k: Value, v: Value, heads: Heads, mask: Mask) -> Value:
    """The node itself, on operands that are aligned already."""
    lengths = mask.lengths and pack_lengths(g, mask.lengths, q, k)
    settings = {"num_heads": heads.count, "scale": heads.scale, "mask_filter_value": HIDDEN_SCORE}
    return g.op("MultiHeadAttention", q, k, v, None, lengths, mask.bias, domain=CONTRIB, **settings)


def pack_lengths(g: Builder, lengths: Value, q: Value, k: Value) -> Value:
    """int32 [3 * batch + 2]: the lengths, then where each row's queries, and its keys, start."""
    rows = g.op("Add", g.size(q, 0), 1)
    starts = []
    for x in (q, k):
        tokens = g.size(x, 1)
        end = g.op("Mul", rows, tokens)
        starts.append(g.op("Range", 0, g.op("Squeeze", end), g.op("Squeeze", tokens)))
    return g.op("Concat", lengths, g.cast(g.op("Concat", *starts, axis=0), np.int32), axis=0)


def shortfall(g: Builder, x: Value) -> Value:
    """int64 [1]: the tokens that x lacks for a multiple of the alignment."""
    tokens = g.size(x, 1)
    return g.op("Sub", round_up(g, tokens), tokens)


def round_up(g: Builder, count: Value) -> Value:
    return g.op("Mul", g.op("Div", g.op("Add", count, ALIGNMENT - 1), ALIGNMENT), ALIGNMENT)


def added_width(heads: Heads, mask: Mask) -> int:
    """The features that `widen` adds to a head: those of the mask, then zeros."""
    features = 2 * GROUP_BITS if mask.groups else int(mask.visible is not None)
    return features + -(heads.width + features) % ALIGNMENT


def widen(g: Builder, q: Value, k: Value, v: Value, heads: Heads, mask: Mask) -> list[Value]:
    """Adds features whose product is exactly 0 for a visible key, and far below for another."""
    added = added_width(heads, mask)
    if not added:
        return [q, k, v]
    zeros = np.zeros(added, np.float16)
    asked, barred = g.constant(zeros), g.constant(zeros)  # [(batch,) (tokens,) (1,) added]
    if mask.groups:
        # A query asks for each bit of its group, and a key bars the opposite of each of its own.
        ones = group_bits(g, mask.groups, added)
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


def narrow(g: Builder, mixed: Value, heads: Heads, mask: Mask) -> Value:
    """Drops the features that `widen` added."""
    if not added_width(heads, mask):
        return mixed
    split = g.op("Reshape", mixed, [0, 0, heads.count, -1])
    return g.op("Reshape", g.op("Slice", split, [0], [heads.width], [3]), [0, 0, -1])


def group_bits(g: Builder, groups: Value, width: int) -> Value:
    """bool [tokens, 1, width]: each bit of a token's group number, the opposites, then False."""
    first = g.op("Slice", groups, [0], [1])
    before = g.op("Concat", first, g.op("Slice", groups, [0], [-1]), axis=0)
    starts = g.cast(g.op("Not", g.op("Equal", groups, before)), np.int32)
    numbers = g.op("Unsqueeze", g.op("CumSum", starts, 0), [1, 2])
    feature = np.arange(width, dtype=np.int32)
    bits = g.op("Mod", g.op("Div", numbers, 2 ** (feature % GROUP_BITS)), np.int32(2))
    return g.op("Equal", bits, feature // GROUP_BITS)
