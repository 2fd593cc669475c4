"""The CPU graph: our fused operators, each with a body that stock ONNX Runtime can run."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from ..blocks import Activation, Attention, Block, FeedForward, Heads, Layout, Norm, Pooling
from .builder import Builder, Function, Operand, Operator, Value, Values, as_array, concat
from .graph import Bias, Graph, Linear, flatten_taps, zero_padding
from .weights import COLUMNS, LinearPlan, Matrix, pack_matrix, quantize_table

NARROWEST_INT8 = 16  # a layer with fewer inputs is no faster in INT8
# Wider models grow outlier channels, which need the norm's gain and attention in fp32.
WIDEST_SIMPLIFIED = 192
COARSEST_RAMP, FINEST_RAMP = 16, 64  # levels between silent and firing, in an INT16 filter bank
GAIN_SPREAD = 4  # a norm whose gains differ more is there to tame some channel
LOST_WITH_RANK = 0.02  # of a layer's strength; rounding two layers to INT8 loses as much


def describe_layer(layer: Linear) -> dict[str, int]:
    """Gives the attributes of a layer's node."""
    taps = dilation = 1
    if isinstance(layer, nn.Conv1d):
        (taps,), (dilation,) = layer.kernel_size, layer.dilation
        if taps % 2 == 0 or layer.stride != (1,) or layer.groups != 1:
            raise ValueError(f"{layer} needs an odd kernel size, stride 1 and one group")
    outputs, inputs = layer.weight.shape[:2]
    return {"input_width": inputs, "output_width": outputs, "taps": taps, "dilation": dilation}


def describe_heads(heads: Heads) -> dict[str, Any]:
    """Gives the attributes of an attention block's node."""
    return {"heads": heads.number, "head_width": heads.width, "scale": heads.scale}


def list_entry_layers(block: Block, *, memory: bool = False) -> list[nn.Module]:
    """Lists the layers that read a pre-norm block's normalized input."""
    names = ("query",) if memory else ("query", "key", "value", "up")
    return [layer for name, layer in block.named_children() if name in names]


def stack_norm_terms(layer: Norm) -> Tensor:
    """Stacks the gain and the shift as float32 [2, width]."""
    shift = getattr(layer, "bias", None)
    return torch.stack([layer.weight, torch.zeros_like(layer.weight) if shift is None else shift])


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


def quantize_tokens(x: Value) -> tuple[Value, Value, Value]:
    """Rounds each token to uint8 levels. Gives them, its step, and its level for zero."""
    low, high = x.min().at_most(0), x.max().at_least(0)
    step = ((high - low) / 255).at_least(1e-30)
    zero = (-low / step).op("Round")
    return (x / step + zero).op("Round").clip(0, 255).cast(np.uint8), step, zero


def join_taps(layer: nn.Conv1d, x: Value) -> Value:
    """Does what `gather_taps` does from slices, which a CPU copies faster."""
    (taps,), (dilation,) = layer.kernel_size, layer.dilation
    span = (taps - 1) * dilation
    padded, starts = x.pad(0, (span // 2, span // 2), 0), range(0, span + 1, dilation)
    return concat([padded[:, start : start - span or None] for start in starts])


class Body(Function, Graph):
    """The body of a fused operator: what `Graph` writes, on the packed weights that it has read."""

    def __init__(self, outer: Builder, name: str) -> None:
        super().__init__(outer, name)
        self.layers: dict[nn.Module, Callable[[Value], Value]] = {}

    def read_rows(self, x: Value, lengths: Value | None) -> tuple[Value, Value | None]:
        """Reads x and `lengths`. The kernels never read padding, so here it becomes zeros."""
        x, lengths = self.read(x, lengths)
        return zero_padding(x, lengths), lengths

    def read_norm(self, layer: Norm, terms: Tensor) -> None:
        """Reads the gain and the shift [2, width] that `layer` has in this body."""
        given: Value = self.read(terms)[0]
        rms = isinstance(layer, nn.RMSNorm)
        epsilon = float(torch.finfo(torch.float32).eps if layer.eps is None else layer.eps)

        def normalize(x: Value) -> Value:
            if rms:
                return x / ((x * x).mean() + epsilon).sqrt() * given[0]
            return x.op("LayerNormalization", given[0], given[1], epsilon=epsilon)

        self.layers[layer] = normalize
        self.attributes |= {"rms": int(rms), "epsilon": epsilon}

    def read_matrix(self, layer: nn.Module, matrix: Matrix) -> None:
        """Reads the three inputs that hold the weights which `layer` has in this body."""
        panels, terms, smoothing = self.read(matrix.weights, matrix.terms, matrix.smoothing)
        exact = panels.dtype == np.float32
        weights = panels.transpose(1, 0, 2) if exact else panels.transpose(1, 2, 4, 0, 3)
        weights = weights.reshape(-1, matrix.terms.shape[1])
        # ONNX Runtime holds a copy of the weights for each of these nodes while it loads.
        if matrix.weights.size > matrix.inputs * matrix.outputs:
            weights = weights.op("Slice", [0, 0], [matrix.inputs, matrix.outputs])
        scale, total, bias = (terms[row, : matrix.outputs] for row in range(3))

        def multiply(x: Value) -> Any:
            if exact:
                return x @ weights + bias
            levels, step, zero = quantize_tokens(x * smoothing if smoothing else x)
            sums = levels.op("MatMulInteger", weights, dtype=np.int32).cast(np.float32)
            return (sums - zero * total) * step * scale + bias

        self.layers[layer] = multiply

    def multiply(self, layer: Linear, x: Value) -> Value:
        return self.layers[layer](join_taps(layer, x) if isinstance(layer, nn.Conv1d) else x)

    def norm(self, layer: Norm, x: Value, lengths: Value | None = None) -> Value:
        return self.layers[layer](x)


class CpuGraph(Graph):
    """Makes each layer one node. A `Body` reads its inputs in the order of its kernel."""

    def __init__(
        self,
        precision: Literal["fp32", "int8"],
        plan: Mapping[nn.Module, LinearPlan] | None = None,
    ) -> None:
        super().__init__()
        self.precision, self.plan = precision, plan or {}
        self._matrices: dict[tuple[nn.Module, bool, Norm | None], Matrix] = {}
        # By its output: a layer again, adding positions or a residual as it writes. If nothing
        # else reads that output, `save` drops the first node.
        self._layers: dict[Value, partial[Value]] = {}

    def fuse(self, operator: Operator, *operands: Operand) -> Value:
        y: Value = operator(*operands)[0]
        return y

    def replace_rows(
        self, answers: Value, mask: Value, rows: Values, emit: Callable[[Values], Value]
    ) -> Value:
        """Computes only the marked rows, as a smaller batch, and nothing if there are none."""
        marked = mask.squeeze(1).op("NonZero", dtype=np.int64).reshape(-1)

        def compute() -> Value:
            found = emit({name: each[marked] for name, each in rows.items()})
            return answers.op("ScatterND", marked[:, None], found)

        return self.choose(marked.size(0) > 0, compute, lambda: answers)

    def embedding(self, table: Tensor, ids: Value) -> Value:
        if self.precision == "fp32":
            return super().embedding(table, ids)
        levels, scales = map(self.value, quantize_table(as_array(table.float())))
        return levels[ids].cast(np.float32) * scales[ids]

    def add_positions(self, table: Operand, x: Value) -> Value:
        again = self._layers.get(x)
        if again and not again.keywords.get("activation"):
            return again(positions=self.value(table))
        return super().add_positions(table, x)

    def add_residual(self, x: Value, update: Value) -> Value:
        return self._layers[update](residual=x) if update in self._layers else x + update

    def linear(
        self,
        layer: Linear,
        x: Value,
        lengths: Value | None = None,
        *,
        activation: Activation | None = None,
        exact: bool = False,
        **added: Value,
    ) -> Value:
        body = Body(self, "ResidualLinearV1" if "residual" in added else "LinearV1")
        rows = body.read(x, lengths)
        body.read_matrix(layer, self._pack(layer, exact))
        y = body.linear(layer, *rows, activation=activation)
        y = add_to_output(body, y, added, "residual" if "residual" in added else "positions")
        (y,) = body.finish(y, activation=activation or "none", **describe_layer(layer))
        if not added:
            self._layers[y] = partial(
                self.linear, layer, x, lengths, activation=activation, exact=exact
            )
        return y

    def patch_linear(
        self, layer: nn.Linear, x: Value, size: int, before: int = 0, width: int = 0, **added: Value
    ) -> Value:
        body = Body(self, "PatchLinearV1")
        (values,) = body.read(x)
        body.read_matrix(layer, self._pack(layer, exact=not width))
        y = body.patch_linear(layer, values, size, before, width)
        y = add_to_output(body, y, added, "positions", "residual")
        sizes = {"input_width": layer.in_features, "output_width": layer.out_features}
        (y,) = body.finish(y, **sizes, size=size, before=before, width=width or layer.out_features)
        if not added:
            self._layers[y] = partial(self.patch_linear, layer, x, size, before, width)
        return y

    def readout(
        self, layer: nn.Linear, x: Value, fixed: Operand, future: Value, steps: int, patch: int
    ) -> Value:
        body = Body(self, "ReadoutV1")
        (x,) = body.read(x)
        body.read_matrix(layer, self._pack(layer, exact=True))
        fixed, future = body.read(fixed, future)
        y = body.readout(layer, x, fixed, future, steps, patch)
        return body.finish(y, input_width=layer.in_features, steps=steps, patch=patch)[0]

    def firing_rates(self, layer: nn.Conv1d, x: Value, lengths: Value, thresholds: Tensor) -> Value:
        # In INT16 each filter's zero lies amid its thresholds, and a ramp is as fine as fits.
        centres = (thresholds.amin(0) + thresholds.amax(0)) / 2
        reach = float((thresholds - centres).abs().max()) + 2
        ramp = min(FINEST_RAMP, int(np.iinfo(np.int16).max / reach))
        rounded = self.precision == "int8" and ramp >= COARSEST_RAMP
        body = Body(self, "Int16RatesV1" if rounded else "RatesV1")
        x, lengths = body.read(x, lengths)
        if not rounded:
            body.read_matrix(layer, self._pack(layer, exact=True))
            y = body.firing_rates(layer, x, lengths, *body.read(thresholds))
            return body.finish(y, **describe_layer(layer))[0]
        bias = ramp * ((0 if layer.bias is None else layer.bias) - centres)
        matrix = pack_matrix(ramp * flatten_taps(layer), bias, LinearPlan(exact=True))
        body.read_matrix(layer, matrix)
        (levels,) = body.read((ramp * (thresholds - centres)).round())
        response = body.linear(layer, x, lengths).op("Round")
        y = body.average_rates(response / ramp, levels / ramp, lengths)
        return body.finish(y, ramp=ramp, **describe_layer(layer))[0]

    def norm(self, layer: Norm, x: Value, lengths: Value | None = None) -> Value:
        body = Body(self, "NormV1")
        x, _ = body.read_rows(x, lengths)
        body.read_norm(layer, stack_norm_terms(layer))
        return body.finish(body.norm(layer, x))[0]

    def pool(self, x: Value, lengths: Value, mode: Pooling, span: int = 0) -> Value:
        body = Body(self, "PoolV1")
        x, lengths = body.read(x, lengths)
        return body.finish(body.pool(x, lengths, mode, span), mode=mode, span=span)[0]

    def feed_forward(self, block: FeedForward, x: Value, lengths: Value | None = None) -> Value:
        body = Body(self, "FeedForwardBlockV1")
        x, _ = body.read_rows(x, lengths)
        self._read_block(body, block)
        settings = {"hidden_width": block.up.out_features, "activation": block.config.activation}
        return body.finish(body.feed_forward(block, x), **settings)[0]

    def attention_block(
        self,
        block: Attention,
        x: Value,
        layout: Layout[Value],
        bias: Bias = None,
        memory: Value | None = None,
        queries: Value | None = None,
    ) -> Value:
        body = Body(self, "DisentangledBlockV1" if isinstance(bias, tuple) else "AttentionBlockV1")
        x, lengths = body.read(x, layout.lengths)
        self._read_block(body, block, memory=bool(memory))
        if isinstance(bias, tuple):
            of_keys, of_queries, queries = body.read(*bias, queries)
            x, bias = zero_padding(x, lengths), (of_keys, of_queries)
            y = body.attention_block(block, x, Layout(lengths), bias, None, queries)
            return body.finish(y, **describe_heads(block.heads))[0]
        key_mask, bias, memory, queries = body.read(layout.key_mask, bias, memory, queries)
        if memory:  # then `lengths` are its own
            memory = zero_padding(memory, lengths)
        else:
            x = zero_padding(x, lengths)
        dense = not (block.causal or block.window or bias or memory or queries)
        int8 = dense and self._takes_shortcuts(block) and block.heads.width <= WIDEST_SIMPLIFIED
        return body.finish(
            body.attention_block(block, x, Layout(lengths, key_mask), bias, memory, queries),
            **describe_heads(block.heads),
            rounded=int(int8),  # the stored name of "attention in INT8"
            causal=int(block.causal),
            window=block.window,
            global_tokens=block.config.global_tokens,
            rotary_base=float(block.config.rotary_base if block.rotary else 0),
        )[0]

    def lone_cross_block(
        self, block: Attention, x: Value, memory: Value, layout: Layout[Value]
    ) -> Value:
        """Adds cross attention for a single token, without projecting the memory.

        q · (K m) = (Kᵀ q) · m, and Σ p (V m) = V (Σ p m).

        So each head is one query as wide as the memory. The keys' bias leaves the softmax as it is.
        """
        heads, width = block.config.heads, block.config.width
        key, value = (each.weight.view(heads, -1, width) for each in (block.key, block.value))
        q = self.linear(block.query, self.norm(block.norm, x)).reshape(0, heads, -1)
        q = self._add_head_linear(block.key, q, key.mT, None, LinearPlan(fine=True))
        mixed = self.attention(q, memory, memory, layout, Heads(1, width, block.scale))
        plan = self.plan.get(block.value, LinearPlan())
        mixed = self._add_head_linear(block.value, mixed, value, block.value.bias, plan)
        return self.add_residual(x, self.linear(block.out, mixed.reshape(0, 1, -1)))

    def _add_head_linear(
        self, layer: nn.Linear, x: Value, weight: Tensor, bias: Tensor | None, plan: LinearPlan
    ) -> Value:
        """Applies each head's own matrix of `weight` [heads, out, in] to x [batch, heads, in]."""
        heads, outputs, inputs = weight.shape
        extra = -outputs % COLUMNS
        weight = nn.functional.pad(weight, (0, 0, 0, extra)).flatten(0, 1)
        if bias is not None:
            bias = nn.functional.pad(bias.view(heads, outputs), (0, extra)).flatten()
        body = Body(self, "HeadLinearV1")
        (x,) = body.read(x)
        body.read_matrix(layer, self._pack_matrix(weight, bias, plan))
        # Every head goes through every matrix, and keeps the result of its own.
        pairs = body.linear(layer, x).reshape(0, heads * heads, -1)
        y = pairs[:, np.arange(heads) * (heads + 1), :outputs]
        return body.finish(y, heads=heads, input_width=inputs, output_width=outputs)[0]

    def channel_block(self, block: Attention, x: Value, layout: Layout[Value]) -> Value:
        """Adds attention across channels. All items of a run have the same number of them."""
        across = partial(self._add_channels, block, x, layout)
        if self.precision == "fp32" or block.config.width <= WIDEST_SIMPLIFIED:
            return across()
        assert layout.groups
        lone = (layout.groups[[-1]].cast(np.int64) + 1).equals(x.size(0))
        return self.choose(lone, partial(self._add_lone_channel, block, x, layout), across)

    def _add_channels(self, block: Attention, x: Value, layout: Layout[Value]) -> Value:
        body = Body(self, "ChannelBlockV1")
        x, _ = body.read_rows(x, layout.lengths)
        self._read_block(body, block)
        y = body.channel_block(block, x, Layout(None, *body.read(layout.key_mask, layout.groups)))
        return body.finish(y, **describe_heads(block.heads))[0]

    def _add_lone_channel(self, block: Attention, x: Value, layout: Layout[Value]) -> Value:
        """Adds a lone channel's attention to itself, which is one linear layer of low rank."""
        up, down = factor_low_rank(block.out.weight @ block.value.weight, block.norm.weight)
        bias = None if block.value.bias is None else block.out(block.value.bias)
        smoothing = self.plan.get(block.value, LinearPlan()).smoothing
        body = Body(self, "FeedForwardBlockV1")
        x, _ = body.read_rows(x, layout.lengths)
        body.read_norm(block.norm, stack_norm_terms(block.norm))
        body.read_matrix(block.value, self._pack_matrix(up, None, LinearPlan(smoothing)))
        body.read_matrix(block.out, self._pack_matrix(down, bias, LinearPlan()))
        y = body.leave(block, x, body.linear(block.value, body.enter(block, x)), block.out)
        post_norm = int(block.config.norm_position == "post")
        return body.finish(y, hidden_width=len(up), activation="none", post_norm=post_norm)[0]

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        layout: Layout[Value],
        heads: Heads,
        offsets: Value | None = None,
    ) -> Value:
        assert not offsets, "only the fused blocks take offsets"
        body = Body(self, "AttentionV1")
        q, k, v, lengths, key_mask = body.read(q, k, v, layout.lengths, layout.key_mask)
        k, v = zero_padding(k, lengths), zero_padding(v, lengths)
        y = body.attention(q, k, v, Layout(lengths, key_mask), heads)
        return body.finish(y, heads=heads.number, scale=heads.scale)[0]

    def _takes_shortcuts(self, block: Block) -> bool:
        """Says whether a block takes INT8's shortcuts: a bare norm, and attention in bytes."""
        narrow = NARROWEST_INT8 <= block.config.width <= WIDEST_SIMPLIFIED
        planned = any(self.plan.get(layer) for layer in list_entry_layers(block))
        return self.precision == "int8" and narrow and not planned

    def _read_block(self, body: Body, block: Block, *, memory: bool = False) -> None:
        """Has the body read the block's norm, and then each of its linear layers."""
        post_norm, terms = block.config.norm_position == "post", stack_norm_terms(block.norm)
        gains, folded = terms[0].abs(), []
        even = gains.max() <= GAIN_SPREAD * gains.min()
        if even and not post_norm and self._takes_shortcuts(block):
            # The layers take over the gain and the shift; the kernel quantizes as it normalizes.
            folded = list_entry_layers(block, memory=memory)
            terms = torch.stack([torch.ones_like(gains), torch.zeros_like(gains)])
        body.read_norm(block.norm, terms)
        body.attributes["post_norm"] = int(post_norm)
        for name in ("query", "key", "value", "out", "up", "down"):
            if layer := getattr(block, name, None):
                norm = block.norm if layer in folded else None
                body.read_matrix(layer, self._pack(layer, norm=norm))

    def _pack(self, layer: Linear, exact: bool = False, norm: Norm | None = None) -> Matrix:
        """Packs a layer once, however many nodes use it, with the terms of `norm` in it."""
        if (key := (layer, exact, norm)) not in self._matrices:
            weight, plan = flatten_taps(layer), self.plan.get(layer, LinearPlan())
            bias: Tensor | None = layer.bias
            if norm:
                gain, shift = stack_norm_terms(norm)
                weight, bias = weight * gain, nn.functional.linear(shift, weight, bias)
            plan = LinearPlan(exact=True) if exact else plan
            self._matrices[key] = self._pack_matrix(weight, bias, plan)
        return self._matrices[key]

    def _pack_matrix(self, weight: Tensor, bias: Tensor | None, plan: LinearPlan) -> Matrix:
        exact = plan.exact or self.precision == "fp32" or weight.shape[1] < NARROWEST_INT8
        return pack_matrix(weight, bias, replace(plan, exact=exact))


def add_to_output(body: Body, y: Value, added: Values, *names: str) -> Value:
    """Has a layer's body read these optional inputs, "positions" or "residual", and add them."""
    for name, given in zip(names, body.read(*map(added.get, names)), strict=True):
        if given:
            y = body.add_positions(given, y) if name == "positions" else y + given
    return y
