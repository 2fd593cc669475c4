"""Linformer (Wang et al. 2020): keys and values come from a few learned mixtures of the tokens."""

from typing import cast

from torch import Tensor, nn
from torch.nn import functional

from ...graph import stock
from ...graph.blocks import Layout
from ...graph.graph import Graph, Value
from ..config import EncoderConfig, Linformer
from ..layout import real_tokens
from ..positions import RelativeBias
from .base import Variant


class LinformerAttention(Variant):
    """Keys, values and heads share one projection, which has a weight for each of `max_tokens`."""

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
        mask = op("Unsqueeze", stock.real_tokens(graph, x, lengths), [2])
        real = op("Where", mask, self.emit_enter(graph, x, lengths), 0.0)
        missing = op("Sub", [self.config.max_tokens], graph.size(x, 1))
        pads = op("Concat", [0, 0, 0, 0, 0], missing, axis=0)
        across = op(
            "Pad", op("Transpose", real, perm=[0, 2, 1]), pads
        )  # [batch, width, max_tokens]
        memory = op("Transpose", graph.linear(self.mixtures, across, exact=True), perm=[0, 2, 1])
        return graph.attention_block(self.block, x, Layout(), memory=memory)
