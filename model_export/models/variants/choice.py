"""Which attention a layer gets, and how either kind is written to a graph."""

from pkgutil import resolve_name
from typing import cast

from ...graph.blocks import Layout
from ...graph.graph import Graph, Value
from ..blocks import Attention
from ..config import EncoderConfig
from ..positions import RelativeBias
from .base import Variant
from .sliding import SlidingAttention


def make_attention(config: EncoderConfig, index: int) -> Attention | Variant:
    rotary = config.positions == "rotary"
    if window := config.window(index):
        return SlidingAttention(config, window=window, rotary=rotary)
    if config.attention is None:
        return Attention(config, rotary=rotary)
    return cast(Variant, resolve_name(f"{__package__}.{config.attention.module}")(config, index))


def emit_attention(
    graph: Graph,
    attention: Attention | Variant,
    x: Value,
    layout: Layout[Value],
    bias: RelativeBias | None,
    queries: Value | None = None,
) -> Value:
    if isinstance(attention, Variant):
        return attention.emit(graph, x, layout, bias, queries)
    return graph.attention_block(attention, x, layout, bias=bias, queries=queries)
