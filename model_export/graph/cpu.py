"""The CPU graph: our fused operators, each with a body that stock ONNX Runtime can run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from .attributes import entry_layers, head_attributes, layer_attributes, norm_attributes, norm_terms
from .blocks import Activation, Attention, Block, FeedForward, Layout, Norm, Pooling, RelativeBias
from .builder import as_array
from .functions import Body
from .graph import Graph, Value
from .weights import LinearPlan, Matrix, pack, quantize_table

__all__ = ["CpuGraph", "LinearPlan"]

NARROWEST_INT8 = 16  # a layer with fewer inputs is no faster in INT8
# Wider models grow outlier channels, which need the norm's gain and attention in fp32.
WIDEST_SIMPLIFIED = 192
GAIN_SPREAD = 4  # a norm whose gains differ more is there to tame some channel

# An operator's body, and its inputs in the order that kernels/ort/operators.cpp reads them.
# A name in brackets is a matrix, which takes three inputs: weights, terms and smoothing.
PROJECTIONS = "[query] [key] [value] [out]"
OPERATORS: dict[str, tuple[Callable[[Body], Value], str]] = {
    "LinearV1": (Body.linear, "x lengths [layer] positions"),
    "PatchLinearV1": (Body.patch_linear, "x [layer] positions residual"),
    "ReadoutV1": (Body.readout, "x [layer] fixed future"),
    "RatesV1": (Body.rates, "x lengths [layer] thresholds"),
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
        self._matrices: dict[tuple[nn.Module, bool, Norm | None], StoredMatrix] = {}
        self._linears: dict[Value, Callable[..., Value]] = {}  # by output, those with no activation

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
        return self._linears[x](positions=self.constant(table))

    def linear(
        self,
        layer: nn.Linear,
        x: Value,
        lengths: Value | None = None,
        *,
        activation: Activation | None = None,
        exact: bool = False,
    ) -> Value:
        arguments = {"x": x, "lengths": lengths}
        y = self._linear(layer, exact, activation, **arguments)
        if activation is None:
            self._linears[y] = partial(self._linear, layer, exact, None, **arguments)
        return y

    def patch_linear(
        self,
        layer: nn.Linear,
        x: Value,
        size: int,
        *,
        before: int = 0,
        width: int | None = None,
        residual: Value | None = None,
        exact: bool = False,
    ) -> Value:
        def apply(**added: Value | None) -> Value:
            return self._fused(
                "PatchLinearV1",
                {"x": x, "layer": self._matrix(layer, exact), **added},
                input_width=layer.in_features,
                output_width=layer.out_features,
                size=size,
                before=before,
                width=width or layer.out_features,
            )

        y = apply(residual=residual)
        if residual is None:
            self._linears[y] = apply
        return y

    def readout(
        self, layer: nn.Linear, x: Value, fixed: Tensor, future: Value, patch: int
    ) -> Value:
        inputs = {"x": x, "fixed": self.constant(fixed), "future": future}
        sizes = {"input_width": layer.in_features, "steps": len(fixed), "patch": patch}
        return self._fused("ReadoutV1", {"layer": self._matrix(layer, True), **inputs}, **sizes)

    def convolution(
        self,
        layer: nn.Conv1d,
        x: Value,
        lengths: Value,
        *,
        activation: Activation | None = None,
        exact: bool = False,
    ) -> Value:
        return self._linear(layer, exact, activation, x=x, lengths=lengths)

    def firing_rates(self, layer: nn.Conv1d, x: Value, lengths: Value, thresholds: Tensor) -> Value:
        inputs = {"x": x, "lengths": lengths, "thresholds": self.constant(thresholds)}
        matrix = self._matrix(layer, exact=True)
        return self._fused("RatesV1", {"layer": matrix, **inputs}, **layer_attributes(layer))

    def norm(self, layer: Norm, x: Value, lengths: Value | None = None) -> Value:
        inputs = {"x": x, "lengths": lengths, "norm": self.constant(norm_terms(layer))}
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
        dense = not (block.causal or block.window or bias or memory or queries)
        int8 = dense and self._simplified(block) and block.config.head_size <= WIDEST_SIMPLIFIED
        return self._block(
            "AttentionBlockV1",
            block,
            inputs | {"bias": table, "memory": memory, "queries": queries},
            **head_attributes(block),
            rounded=int(int8),  # the stored name of "attention in INT8"
            causal=int(block.causal),
            window=block.window,
            global_tokens=block.config.global_tokens,
            rotary_base=float(block.config.rotary_base if block.rotary else 0),
        )

    def channel_block(self, block: Attention, x: Value, layout: Layout[Value]) -> Value:
        inputs = {"x": x, "lengths": layout.lengths, "key_mask": layout.key_mask}
        inputs["groups"] = layout.groups
        return self._block("ChannelBlockV1", block, inputs, **head_attributes(block))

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
        inputs = {"q": q, "k": k, "v": v, "lengths": layout.lengths, "key_mask": layout.key_mask}
        return self._fused("AttentionV1", inputs, heads=heads, scale=float(scale))

    def _matrix(
        self, layer: nn.Linear | nn.Conv1d, exact: bool = False, norm: Norm | None = None
    ) -> StoredMatrix:
        """Packs a layer once, however many nodes use it, with the terms of `norm` in it."""
        if (key := (layer, exact, norm)) not in self._matrices:
            weight = layer.weight.transpose(1, -1).flatten(1)  # a convolution: [out, taps * in]
            bias: Tensor | None = layer.bias
            if norm:
                gain, shift = norm_terms(norm)
                weight, bias = weight * gain, nn.functional.linear(shift, weight, bias)
            plan = self.plan.get(layer, LinearPlan())
            if exact or self.precision == "fp32" or weight.shape[1] < NARROWEST_INT8:
                plan = replace(plan, exact=True)
            matrix = pack(weight, bias, plan)
            smoothing = None if matrix.smoothing is None else self.constant(matrix.smoothing)
            values = self.constant(matrix.weights), self.constant(matrix.terms), smoothing
            self._matrices[key] = StoredMatrix(matrix, values)
        return self._matrices[key]

    def _linear(
        self,
        layer: nn.Linear | nn.Conv1d,
        exact: bool,
        activation: Activation | None,
        **inputs: Value | None,
    ) -> Value:
        arguments = {"layer": self._matrix(layer, exact), **inputs}
        attributes = layer_attributes(layer)
        return self._fused("LinearV1", arguments, activation=activation or "none", **attributes)

    def _simplified(self, block: Block) -> bool:
        """Whether a block takes INT8's shortcuts: a bare norm, and attention in bytes."""
        narrow = NARROWEST_INT8 <= block.config.width <= WIDEST_SIMPLIFIED
        planned = any(self.plan.get(layer) for layer in entry_layers(block, memory=False))
        return self.precision == "int8" and narrow and not planned

    def _block(
        self, name: str, block: Block, inputs: Mapping[str, Argument], **attributes: Any
    ) -> Value:
        post_norm, terms = block.config.norm_position == "post", norm_terms(block.norm)
        gains, folded = terms[0].abs(), []
        if not post_norm and self._simplified(block) and gains.max() <= GAIN_SPREAD * gains.min():
            # The layers take over the gain and the shift; the kernel quantizes as it normalizes.
            folded = entry_layers(block, memory=bool(inputs.get("memory")))
            terms = torch.stack([torch.ones_like(gains), torch.zeros_like(gains)])
        layers = {
            key: self._matrix(layer, norm=block.norm if layer in folded else None)
            for key, layer in block.named_children()
            if isinstance(layer, nn.Linear)
        }
        return self._fused(
            name,
            {**inputs, **layers, "norm": self.constant(terms)},
            **attributes,
            **norm_attributes(block.norm),
            post_norm=int(post_norm),
        )

    def _fused(self, name: str, inputs: Mapping[str, Argument], **attributes: Any) -> Value:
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
        function = body.as_function(name, list(values), [define(body)], sorted(attributes))
        return self._add_call(function, list(values.values()), attributes)[0]
