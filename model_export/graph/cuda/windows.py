"""Score biases by position, and sliding windows in memory that grows with the length alone."""

import numpy as np

from ..blocks import Attention, RelativeBias
from ..builder import Builder, Value
from .attention import ALIGNMENT, HIDDEN_SCORE, Heads, Mask, attend, fused, narrow, round_up, widen

SMALLEST_GROUP = 32  # queries; the kernel's tiles are no smaller


def positions(g: Builder, x: Value) -> Value:
    """int64 [1, tokens]."""
    return g.op("Unsqueeze", g.count(x, 1), [0])


def hide(g: Builder, visible: Value, offsets: Value | None) -> Value:
    return g.op("Where", visible, offsets or np.float16(0), np.float16(HIDDEN_SCORE))


def score_offsets(
    g: Builder, block: Attention, queries: Value, keys: Value, bias: RelativeBias | None
) -> Value | None:
    """Positions [rows or 1, queries] and [rows or 1, keys] -> fp16 [rows or 1, heads or 1, ...]."""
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
        offsets = hide(g, g.op("Less", distance, np.int32(1)), offsets)
    if block.window:
        near = g.op("Less", g.op("Abs", distance), np.int32(block.window // 2 + 1))
        first = g.op("Less", g.op("Min", keys, queries), np.int32(block.config.global_tokens))
        offsets = hide(g, g.op("Or", near, first), offsets)
    return offsets


def attend_in_windows(
    g: Builder,
    block: Attention,
    parts: tuple[Value, Value, Value],
    heads: Heads,
    visible: Value,
    bias: RelativeBias | None,
) -> Value:
    """Self-attention in which each group of queries reads only the keys that it can reach.

    `parts` are the fp16 queries, keys and values, and `visible` is bool [batch, tokens].
    """
    q, k, v = widen(g, *parts, heads, Mask())
    tokens = g.op("Squeeze", g.size(q, 1))
    queries, keys, listed = bands(g, block, tokens)
    last = g.op("Sub", tokens, 1)
    query_places, key_places = g.op("Min", queries, last), g.op("Min", keys, last)

    def grouped(x: Value, places: Value) -> Value:
        """[batch, tokens, inner] -> [batch * groups, places, inner]."""
        shape = g.op("Concat", [-1], g.size(places, 1), g.size(x, 2), axis=0)
        return g.op("Reshape", g.op("Gather", x, places, axis=1), shape)

    seen = g.op("And", g.op("Gather", visible, key_places, axis=1), listed)
    offsets = score_offsets(g, block, queries, keys, bias)  # [groups, heads or 1, size, listed]
    offsets = hide(g, g.op("Unsqueeze", seen, [2, 3]), offsets)
    offsets = g.op(
        "Reshape", offsets, g.op("Concat", [-1], g.op("Shape", offsets, start=2), axis=0)
    )
    near = grouped(q, query_places), grouped(k, key_places), grouped(v, key_places)
    mixed = narrow(g, fused(g, *near, heads, Mask(bias=offsets)), heads, Mask())
    shape = g.op("Concat", g.size(q, 0), [-1], g.size(mixed, 2), axis=0)
    first = block.config.global_tokens
    mixed = g.op("Slice", g.op("Reshape", mixed, shape), [first], g.size(q, 1), [1])
    if not first:
        return mixed
    # The global tokens see every key.
    q, k, v = g.op("Slice", parts[0], [0], [first], [1]), parts[1], parts[2]
    offsets = score_offsets(g, block, positions(g, q), positions(g, k), bias)
    offsets = hide(g, g.op("Unsqueeze", visible, [1, 2]), offsets)
    return g.op("Concat", attend(g, q, k, v, heads, Mask(bias=offsets)), mixed, axis=1)


def bands(g: Builder, block: Attention, tokens: Value) -> tuple[Value, Value, Value]:
    """Each group's queries [groups, size] and keys [groups, listed], and which keys count.

    The global tokens are listed first. Both sides are aligned, so positions may pass the end.
    A short row is one group, which lists no more keys than the row has.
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
