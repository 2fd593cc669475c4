"""The CPU graph: our fused operators, each with a body that stock ONNX Runtime can run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from .builder import Operand, Operator, Value, as_array
from .fused import COLUMNS, OPERATORS, Body, LinearPlan, Matrix, pack_matrix, quantize_table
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
)


def layer_attributes(layer: nn.Linear | nn.Conv1d) -> dict[str, int]:
    taps = dilation = 1
    if isinstance(layer, nn.Conv1d):
        (taps,), (dilation,) = layer.kernel_size, layer.dilation
        if taps % 2 == 0 or layer.stride != (1,) or layer.groups != 1:
            raise ValueError(f"{layer} needs an odd kernel size, stride 1 and one group")
    outputs, inputs = layer.weight.shape[:2]
    return {"input_width": inputs, "output_width": outputs, "taps": taps, "dilation": dilation}


def list_entry_layers(block: Block, *, memory: bool) -> list[nn.Module]:
    """Lists the layers that read a pre-norm block's normalized input."""
    names = ("query",) if memory else ("query", "key", "value", "up")
    return [layer for name, layer in block.named_children() if name in names]


def stack_norm_terms(layer: Norm) -> Tensor:
    """Stacks the gain and the shift as float32 [2, width]."""
    shift = getattr(layer, "bias", None)
    return torch.stack([layer.weight, torch.zeros_like(layer.weight) if shift is None else shift])


def norm_attributes(layer: Norm) -> dict[str, Any]:
    epsilon = torch.finfo(torch.float32).eps if layer.eps is None else layer.eps
    return {"rms": int(isinstance(layer, nn.RMSNorm)), "epsilon": float(epsilon)}


def head_attributes(block: Attention) -> dict[str, Any]:
    config = block.config
    return {"heads": config.heads, "head_width": config.head_size, "scale": float(block.scale)}


LOST_WITH_RANK = 0.02  # of a layer's strength; rounding two layers to INT8 loses as much


def factor_low_rank(weight: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    """Finds `up` and `down`, whose product is nearly `weight` on inputs of the sizes `gains`."""
    basis, strengths, _ = torch.linalg.svd(weight * gains, full_matrices=False)
    lost = strengths.square().flip(0).cumsum(0)
    rank = max(1, int((lost > LOST_WITH_RANK**2 * lost[-1]).sum()))
    basis = basis[:, : rank + -rank % COLUMNS]
    # A rotation spreads the few strong directions over all units, so that they round well.
    noise = torch.randn(2 * basis.shape[1:], generator=torch.Generator().manual_seed(0))
    down = basis @ torch.linalg.qr(noise).Q
    return down.T @ weight, down


NARROWEST_INT8 = 16  # a layer with fewer inputs is no faster in INT8


@dataclass(frozen=True)
class StoredMatrix:
    matrix: Matrix
    values: tuple[Value, Value, Value | None]


Argument = Value | StoredMatrix | None


# Wider models grow outlier channels, which need the norm's gain and attention in fp32.
WIDEST_SIMPLIFIED = 192
COARSEST_RAMP, FINEST_RAMP = 16, 64  # levels between silent and firing, in an INT16 filter bank
GAIN_SPREAD = 4  # a norm whose gains differ more is there to tame some channel


class CpuGraph(Graph):
    def __init__(
        self,
        precision: Literal["fp32", "int8"],
        plan: Mapping[nn.Module, LinearPlan] | None = None,
    ) -> None:
        super().__init__()
        self.precision, self.plan = precision, plan or {}
        self._matrices: dict[tuple[nn.Module, bool, Norm | None], StoredMatrix] = {}
        # By its output: a layer again, adding positions or a residual as it writes. If nothing
        # else reads that output, `save` drops the first node.
        self._linears: dict[Value, Callable[..., Value]] = {}
        self._updates: dict[Value, Callable[..., Value]] = {}

    def fuse(self, operator: Operator, *operands: Operand) -> Value:
        return self.call(operator, *operands)[0]

    def replace_rows(
        self,
        answers: Value,
        mask: Value,
        rows: Mapping[str, Value],
        emit: Callable[[Mapping[str, Value]], Value],
    ) -> Value:
        """Computes only the marked rows, as a smaller batch, and nothing if there are none."""
        marked = self.op("Reshape", self.op("NonZero", self.op("Squeeze", mask, [1])), [-1])

        def compute() -> Value:
            found = emit({name: self.op("Gather", each, marked) for name, each in rows.items()})
            return self.op("ScatterND", answers, self.op("Unsqueeze", marked, [1]), found)

        return self.choose(self.op("Greater", self.size(marked, 0), 0), compute, lambda: answers)

    def add_residual(self, x: Value, update: Value) -> Value:
        if update not in self._updates:
            return super().add_residual(x, update)
        return self._updates[update](residual=x)

    def embedding(self, table: Tensor, ids: Value) -> Value:
        if self.precision == "fp32":
            return self.op("Gather", table, ids)
        levels, scales = quantize_table(as_array(table.float()))
        rows = self.cast(self.op("Gather", levels, ids), np.float32)
        return self.op("Mul", rows, self.op("Gather", scales, ids))

    def add_positions(self, table: Tensor, x: Value) -> Value:
        if x not in self._linears:
            return super().add_positions(table, x)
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
            return self._add_fused(
                "PatchLinearV1",
                {"x": x, "layer": self._pack_layer(layer, exact), **added},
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
        return self._add_fused(
            "ReadoutV1", {"layer": self._pack_layer(layer, True), **inputs}, **sizes
        )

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
        inputs: dict[str, Argument] = {"x": x, "lengths": lengths}
        sizes = layer_attributes(layer)
        # In INT16 each filter's zero lies amid its thresholds, and a ramp is as fine as fits.
        centres = (thresholds.amin(0) + thresholds.amax(0)) / 2
        reach = float((thresholds - centres).abs().max()) + 2
        ramp = min(FINEST_RAMP, int(np.iinfo(np.int16).max / reach))
        if self.precision == "fp32" or ramp < COARSEST_RAMP:
            inputs |= {
                "layer": self._pack_layer(layer, True),
                "thresholds": self.constant(thresholds),
            }
            return self._add_fused("RatesV1", inputs, **sizes)
        weight, bias = (
            layer.weight.mT.flatten(1),
            (0 if layer.bias is None else layer.bias) - centres,
        )
        inputs["layer"] = self._store_matrix(ramp * weight, ramp * bias, LinearPlan(exact=True))
        inputs["thresholds"] = self.constant((ramp * (thresholds - centres)).round())
        return self._add_fused("Int16RatesV1", inputs, ramp=ramp, **sizes)

    def norm(self, layer: Norm, x: Value, lengths: Value | None = None) -> Value:
        inputs = {"x": x, "lengths": lengths, "norm": self.constant(stack_norm_terms(layer))}
        return self._add_fused("NormV1", inputs, **norm_attributes(layer))

    def pool(self, x: Value, lengths: Value, mode: Pooling) -> Value:
        return self._add_fused("PoolV1", {"x": x, "lengths": lengths}, mode=mode, span=0)

    def segments(self, x: Value, lengths: Value, size: int) -> Value:
        return self._add_fused("PoolV1", {"x": x, "lengths": lengths}, mode="mean_max", span=size)

    def feed_forward(self, block: FeedForward, x: Value, lengths: Value | None) -> Value:
        return self._add_block(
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
        int8 = (
            dense and self._takes_shortcuts(block) and block.config.head_size <= WIDEST_SIMPLIFIED
        )
        return self._add_block(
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

    def disentangled_block(
        self,
        block: Attention,
        x: Value,
        lengths: Value,
        tables: tuple[Tensor, Tensor],
        queries: Value | None = None,
    ) -> Value:
        inputs = {"x": x, "lengths": lengths, "queries": queries}
        for name, table in zip(("distance_keys", "distance_queries"), tables, strict=True):
            inputs[name] = self.constant(table.contiguous())
        return self._add_block("DisentangledBlockV1", block, inputs, **head_attributes(block))

    def lone_cross_block(
        self, block: Attention, x: Value, memory: Value, layout: Layout[Value]
    ) -> Value:
        """Adds cross attention for a single token, without projecting the memory.

        q · (K m) = (Kᵀ q) · m, and Σ p (V m) = V (Σ p m).

        So each head is one query as wide as the memory. The keys' bias leaves the softmax as it is.
        """
        heads, width = block.config.heads, block.config.width
        key, value = (each.weight.view(heads, -1, width) for each in (block.key, block.value))
        q = self.op("Reshape", self.linear(block.query, self.norm(block.norm, x)), [0, heads, -1])
        q = self._head_linear(q, key.mT, None, LinearPlan(fine=True))
        mixed = self.attention(
            q, memory, memory, layout, heads=1, head_size=width, scale=block.scale
        )
        plan = self.plan.get(block.value, LinearPlan())
        mixed = self.op(
            "Reshape", self._head_linear(mixed, value, block.value.bias, plan), [0, 1, -1]
        )
        return self.add_residual(x, self.linear(block.out, mixed))

    def channel_block(self, block: Attention, x: Value, layout: Layout[Value]) -> Value:
        """Adds attention across channels. All items of a run have the same number of them."""
        rows, groups = {"x": x, "lengths": layout.lengths}, layout.groups
        inputs = rows | {"key_mask": layout.key_mask, "groups": groups}
        across = partial(self._add_block, "ChannelBlockV1", block, inputs, **head_attributes(block))
        if self.precision == "fp32" or block.config.width <= WIDEST_SIMPLIFIED:
            return across()
        last = self.cast(self.op("Gather", groups, [-1]), np.int64)
        lone = self.op("Equal", self.op("Add", last, 1), self.size(x, 0))
        return self.choose(lone, partial(self._add_lone_channel, block, rows), across)

    def _add_lone_channel(self, block: Attention, rows: Mapping[str, Argument]) -> Value:
        """Adds a lone channel's attention to itself, which is one linear layer of low rank."""
        weight = block.out.weight @ block.value.weight
        up, down = factor_low_rank(weight, block.norm.weight)
        bias = None if block.value.bias is None else block.out(block.value.bias)
        smoothing = self.plan.get(block.value, LinearPlan()).smoothing
        inputs: dict[str, Argument] = {
            "norm": self.constant(stack_norm_terms(block.norm)),
            "up": self._store_matrix(up, None, LinearPlan(smoothing)),
            "down": self._store_matrix(down, bias, LinearPlan()),
        }
        return self._add_fused(
            "FeedForwardBlockV1",
            {**rows, **inputs},
            hidden_width=len(up),
            activation="none",
            post_norm=int(block.config.norm_position == "post"),
            **norm_attributes(block.norm),
        )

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
        return self._add_fused("AttentionV1", inputs, heads=heads, scale=float(scale))

    def _linear(
        self,
        layer: nn.Linear | nn.Conv1d,
        exact: bool,
        activation: Activation | None,
        **inputs: Value | None,
    ) -> Value:
        arguments = {"layer": self._pack_layer(layer, exact), **inputs}
        attributes = layer_attributes(layer)
        name = "ResidualLinearV1" if "residual" in inputs else "LinearV1"
        y = self._add_fused(name, arguments, activation=activation or "none", **attributes)
        if inputs.keys() <= {"x", "lengths"}:
            self._updates[y] = partial(self._linear, layer, exact, activation, **inputs)
        return y

    def _head_linear(
        self, x: Value, weight: Tensor, bias: Tensor | None, plan: LinearPlan
    ) -> Value:
        """Applies each head's own matrix of `weight` [heads, out, in] to x [batch, heads, in]."""
        heads, outputs, inputs = weight.shape
        extra = -outputs % COLUMNS
        weight = nn.functional.pad(weight, (0, 0, 0, extra)).flatten(0, 1)
        if bias is not None:
            bias = nn.functional.pad(bias.view(heads, outputs), (0, extra)).flatten()
        arguments: dict[str, Argument] = {"x": x, "layer": self._store_matrix(weight, bias, plan)}
        sizes = {"heads": heads, "input_width": inputs, "output_width": outputs}
        return self._add_fused("HeadLinearV1", arguments, **sizes)

    def _takes_shortcuts(self, block: Block) -> bool:
        """Whether a block takes INT8's shortcuts: a bare norm, and attention in bytes."""
        narrow = NARROWEST_INT8 <= block.config.width <= WIDEST_SIMPLIFIED
        planned = any(self.plan.get(layer) for layer in list_entry_layers(block, memory=False))
        return self.precision == "int8" and narrow and not planned

    def _add_block(
        self, name: str, block: Block, inputs: Mapping[str, Argument], **attributes: Any
    ) -> Value:
        post_norm, terms = block.config.norm_position == "post", stack_norm_terms(block.norm)
        gains, folded = terms[0].abs(), []
        if (
            not post_norm
            and self._takes_shortcuts(block)
            and gains.max() <= GAIN_SPREAD * gains.min()
        ):
            # The layers take over the gain and the shift; the kernel quantizes as it normalizes.
            folded = list_entry_layers(block, memory=bool(inputs.get("memory")))
            terms = torch.stack([torch.ones_like(gains), torch.zeros_like(gains)])
        layers = {
            key: self._pack_layer(layer, norm=block.norm if layer in folded else None)
            for key, layer in block.named_children()
            if isinstance(layer, nn.Linear)
        }
        return self._add_fused(
            name,
            {**inputs, **layers, "norm": self.constant(terms)},
            **attributes,
            **norm_attributes(block.norm),
            post_norm=int(post_norm),
        )

    def _pack_layer(
        self, layer: nn.Linear | nn.Conv1d, exact: bool = False, norm: Norm | None = None
    ) -> StoredMatrix:
        """Packs a layer once, however many nodes use it, with the terms of `norm` in it."""
        if (key := (layer, exact, norm)) not in self._matrices:
            weight = layer.weight.transpose(1, -1).flatten(1)  # a convolution: [out, taps * in]
            bias: Tensor | None = layer.bias
            if norm:
                gain, shift = stack_norm_terms(norm)
                weight, bias = weight * gain, nn.functional.linear(shift, weight, bias)
            plan = self.plan.get(layer, LinearPlan())
            self._matrices[key] = self._store_matrix(
                weight, bias, replace(plan, exact=plan.exact or exact)
            )
        return self._matrices[key]

    def _store_matrix(self, weight: Tensor, bias: Tensor | None, plan: LinearPlan) -> StoredMatrix:
        if self.precision == "fp32" or weight.shape[1] < NARROWEST_INT8:
            plan = replace(plan, exact=True)
        matrix = pack_matrix(weight, bias, plan)
        smoothing = None if matrix.smoothing is None else self.constant(matrix.smoothing)
        values = self.constant(matrix.weights), self.constant(matrix.terms), smoothing
        return StoredMatrix(matrix, values)

    def _add_fused(self, name: str, inputs: Mapping[str, Argument], **attributes: Any) -> Value:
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
