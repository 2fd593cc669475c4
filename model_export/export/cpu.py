"""The CPU graph: our fused operators, each with a body that stock ONNX Runtime can run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from .bodies import DOMAIN, Body
from .builder import as_array
from .graph import Graph, Value
from .weights import LinearPlan, Matrix, pack, quantize_table

if TYPE_CHECKING:
    from ..models.blocks import Attention, Block, ChannelAttention, FeedForward, Norm
    from ..models.config import Activation
    from ..models.layout import Layout
    from ..models.pooling import Pooling
    from ..models.positions import RelativeBias

__all__ = ["CpuGraph", "LinearPlan"]

NARROWEST_INT8 = 16  # a layer with fewer inputs is no faster in INT8

# An operator's body, and its inputs in the order that kernels/operators.cpp reads them.
# A name in brackets is a matrix, which takes three inputs: weights, terms and smoothing.
PROJECTIONS = "[query] [key] [value] [out]"
OPERATORS: dict[str, tuple[Callable[[Body], Value], str]] = {
    "LinearV1": (Body.linear, "x lengths [layer] positions"),
    "NormV1": (Body.norm, "x lengths norm"),
    "PoolV1": (Body.pool, "x lengths"),
    "FeedForwardBlockV1": (Body.feed_forward, "x lengths norm [up] [down]"),
    "AttentionBlockV1": (
        Body.attention_block,
        f"x lengths norm {PROJECTIONS} key_mask bias memory queries",
    ),
    "ChannelBlockV1": (Body.channel_block, f"x lengths norm {PROJECTIONS} key_mask groups"),
    "AttentionV1": (Body.attention, "q k v lengths key_mask"),
}


@dataclass(frozen=True)
class StoredMatrix:
    matrix: Matrix
    values: tuple[Value, Value, Value | None]


Argument = Value | StoredMatrix | None


class CpuGraph(Graph):
    def __init__(
        self,
        precision: Literal["fp32", "int8"],
        plan: Mapping[nn.Module, LinearPlan] | None = None,
    ) -> None:
        super().__init__()
        self.precision, self.plan = precision, plan or {}
        self._matrices: dict[tuple[nn.Module, bool], StoredMatrix] = {}
        self._overloads: dict[bytes, str] = {}
        self._linears: dict[Value, dict[str, Any]] = {}  # by output, those with no activation

    def embedding(self, table: Tensor, ids: Value) -> Value:
        if self.precision == "fp32":
            return self.op("Gather", table, ids)
        levels, scales = quantize_table(as_array(table.float()))
        rows = self.cast(self.op("Gather", levels, ids), np.float32)
        return self.op("Mul", rows, self.op("Gather", scales, ids))

    def add_positions(self, table: Tensor, x: Value) -> Value:
        if x not in self._linears:
            return super().add_positions(table, x)
        # The layer adds them as it writes. If nothing else reads x, `save` drops its node.
        return self._linear(**self._linears[x], positions=self.constant(table))

    def linear(
        self,
        layer: nn.Linear,
        x: Value,
        lengths: Value | None = None,
        *,
        activation: Activation | None = None,
        exact: bool = False,
    ) -> Value:
        arguments = {"x": x, "lengths": lengths, "layer": self._matrix(layer, exact)}
        y = self._linear(activation=activation, taps=1, dilation=1, **arguments)
        if activation is None:
            self._linears[y] = arguments | {"activation": None, "taps": 1, "dilation": 1}
        return y

    def convolution(
        self,
        layer: nn.Conv1d,
        x: Value,
        lengths: Value,
        *,
        activation: Activation | None = None,
        exact: bool = False,
    ) -> Value:
        (taps,), (dilation,) = layer.kernel_size, layer.dilation
        if taps % 2 == 0 or layer.stride != (1,) or layer.groups != 1:
            raise ValueError(f"{layer} needs an odd kernel size, stride 1 and one group")
        matrix = self._matrix(layer, exact)
        return self._linear(matrix, activation, taps, dilation, x=x, lengths=lengths)

    def norm(self, layer: Norm, x: Value, lengths: Value | None = None) -> Value:
        inputs = {"x": x, "lengths": lengths, "norm": self._norm_terms(layer)}
        return self._fused("NormV1", inputs, **norm_attributes(layer))

    def pool(self, x: Value, lengths: Value, mode: Pooling) -> Value:
        return self._fused("PoolV1", {"x": x, "lengths": lengths}, mode=mode, span=0)

    def segments(self, x: Value, lengths: Value, size: int) -> Value:
        return self._fused("PoolV1", {"x": x, "lengths": lengths}, mode="mean_max", span=size)

    def feed_forward(self, block: FeedForward, x: Value, lengths: Value | None) -> Value:
        return self._block(
            "FeedForwardBlockV1",
            block,
            {"x": x, "lengths": lengths},
            hidden_width=block.up.out_features,
            activation=block.config.activation,
        )

    def attention_block(
        self,
        block: Attention,
        x: Value,
        layout: Layout[Value],
        *,
        bias: RelativeBias | None = None,
        memory: Value | None = None,
        queries: Value | None = None,
    ) -> Value:
        inputs = {"x": x, "lengths": layout.lengths, "key_mask": layout.key_mask}
        table = None if bias is None else self.constant(bias.by_distance())
        return self._block(
            "AttentionBlockV1",
            block,
            inputs | {"bias": table, "memory": memory, "queries": queries},
            **head_attributes(block),
            causal=int(block.causal),
            window=block.window,
            global_tokens=block.config.global_tokens,
            rotary_base=float(block.config.rotary_base if block.rotary else 0),
        )

    def channel_block(self, block: ChannelAttention, x: Value, layout: Layout[Value]) -> Value:
        inputs = {"x": x, "lengths": layout.lengths, "key_mask": layout.key_mask}
        inputs["groups"] = layout.groups
        return self._block("ChannelBlockV1", block, inputs, **head_attributes(block))

    def attention(
        self, q: Value, k: Value, v: Value, layout: Layout[Value], *, heads: int, scale: float
    ) -> Value:
        inputs = {"q": q, "k": k, "v": v, "lengths": layout.lengths, "key_mask": layout.key_mask}
        return self._fused("AttentionV1", inputs, heads=heads, scale=float(scale))

    def _matrix(self, layer: nn.Linear | nn.Conv1d, exact: bool = False) -> StoredMatrix:
        """Packs a layer once, however many nodes use it."""
        if (layer, exact) not in self._matrices:
            weight = layer.weight.transpose(1, -1).flatten(1)  # a convolution: [out, taps * in]
            plan = self.plan.get(layer, LinearPlan())
            if exact or self.precision == "fp32" or weight.shape[1] < NARROWEST_INT8:
                plan = replace(plan, exact=True)
            matrix = pack(weight, layer.bias, plan)
            smoothing = None if matrix.smoothing is None else self.constant(matrix.smoothing)
            values = self.constant(matrix.weights), self.constant(matrix.terms), smoothing
            self._matrices[layer, exact] = StoredMatrix(matrix, values)
        return self._matrices[layer, exact]

    def _norm_terms(self, layer: Norm) -> Value:
        """float32 [2, width]: the gain and the shift."""
        shift = getattr(layer, "bias", None)
        shift = torch.zeros_like(layer.weight) if shift is None else shift
        return self.constant(torch.stack([layer.weight, shift]))

    def _linear(
        self,
        layer: StoredMatrix,
        activation: Activation | None,
        taps: int,
        dilation: int,
        **inputs: Value | None,
    ) -> Value:
        return self._fused(
            "LinearV1",
            {"layer": layer, **inputs},
            input_width=layer.matrix.inputs // taps,
            output_width=layer.matrix.outputs,
            taps=taps,
            dilation=dilation,
            activation=activation or "none",
        )

    def _block(
        self, name: str, block: Block, inputs: Mapping[str, Argument], **attributes: Any
    ) -> Value:
        layers = {
            key: self._matrix(layer)
            for key, layer in block.named_children()
            if isinstance(layer, nn.Linear)
        }
        return self._fused(
            name,
            {**inputs, **layers, "norm": self._norm_terms(block.norm)},
            **attributes,
            **norm_attributes(block.norm),
            post_norm=int(block.config.norm_position == "post"),
        )

    def _fused(self, name: str, inputs: Mapping[str, Argument], **attributes: Any) -> Value:
        """Adds the node, and the body for its configuration unless the graph has it already."""
        define, signature = OPERATORS[name]
        values: dict[str, Value | None] = {}
        matrices = {}
        for key in (word.strip("[]") for word in signature.split()):
            argument = inputs.get(key)
            if isinstance(argument, StoredMatrix):
                keys = key, f"{key}_terms", f"{key}_smoothing"
                values.update(zip(keys, argument.values, strict=True))
                matrices[key] = argument.matrix
            else:
                values[key] = argument

        body = Body({key for key, value in values.items() if value}, matrices, attributes)
        function = body.function(name, list(values), define(body))
        text = function.SerializeToString()
        if text not in self._overloads:
            function.overload = self._overloads[text] = f"form{len(self._overloads)}"
            self.functions.append(function)
        y = self.op(name, *values.values(), domain=DOMAIN, **attributes)
        self.nodes[-1].overload = self._overloads[text]
        return y


def norm_attributes(layer: Norm) -> dict[str, Any]:
    epsilon = torch.finfo(torch.float32).eps if layer.eps is None else layer.eps
    return {"rms": int(isinstance(layer, nn.RMSNorm)), "epsilon": float(epsilon)}


def head_attributes(block: Attention) -> dict[str, Any]:
    config = block.config
    return {"heads": config.heads, "head_width": config.head_size, "scale": float(block.scale)}
