"""What each head attends to, for one item."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from seqserve.runtime.plan import Rows

from ..export.verify import run_framed
from ..graph.blocks import Layout
from ..graph.framing.base import Framing
from ..models.blocks import Attention
from ..models.network import Network
from ..models.positions import RelativeBias
from .charts import heat_map

MOST_PIXELS = 96  # a side


def head_weights(
    block: Attention,
    x: Tensor,
    layout: Layout[Tensor],
    bias: RelativeBias | None = None,
    memory: Tensor | None = None,
) -> list[Tensor]:
    """[queries, keys] for each head, of the first row. Takes `Attention.forward`'s arguments."""
    q, k, _ = block.project(x[:1], None if memory is None else memory[:1])
    offsets = block.score_offsets(q, k, layout, bias)
    offsets = torch.zeros(()) if offsets is None else offsets[0] if offsets.ndim == 4 else offsets
    offsets = offsets.expand(q.shape[1], q.shape[2], k.shape[2])
    size = min(q.shape[2], MOST_PIXELS), min(k.shape[2], MOST_PIXELS)
    heads = []
    for query, key, offset in zip(q[0], k[0], offsets, strict=True):  # a long item's maps are big
        weights = (query @ key.T * block.scale + offset).softmax(-1)
        heads.append(nn.functional.adaptive_avg_pool2d(weights[None], size)[0])
    return heads


def attention_maps(network: Network, framing: Framing, rows: Rows) -> list[dict[str, Any]]:
    """For each layer that has attention weights: its name, and an image for each head."""
    layers: dict[nn.Module, dict[str, Any]] = {}
    names = {block: name for name, block in network.named_modules() if isinstance(block, Attention)}

    def record(block: Attention, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if block not in layers and arguments[0].shape[1] > 1:
            heads = head_weights(block, *arguments, **keywords)
            digits = [int(part) + 1 for part in names[block].split(".") if part.isdigit()]
            layers[block] = {
                "name": f"Layer {digits[-1]}" if digits else names[block],
                "tokens": arguments[0].shape[1],
                "heads": [heat_map((each / each.max()).numpy() ** 0.7) for each in heads],
            }

    with ExitStack() as hooks:
        for block in names:
            hooks.enter_context(block.register_forward_pre_hook(record, with_kwargs=True))
        run_framed(network, framing, rows.inputs)
    return list(layers.values())
