"""What a model's `emit` writes to: each layer of a network in standard nodes."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from onnx import helper
from torch import Tensor, nn

from seqserve.core.arrays import Array, Tensors

from ..blocks import (
    HIDDEN_SCORE,
    Activation,
    Attention,
    Block,
    FeedForward,
    Heads,
    Layout,
    Norm,
    Pooling,
)
from .builder import Builder, Operand, Operator, Value, Values, concat
from .weights import StoredOffsets, write_weights

Linear = nn.Linear | nn.Conv1d
Emit = Callable[["Graph", Values], Values]  # a network's: from named inputs to named outputs
# What positions add to the scores: the table of `RelativeBias.by_distance`, or DeBERTa's keys and
# queries of the distances, each [heads, head, 2 * side + 1].
Bias = Tensor | Value | tuple[Tensor | Value, Tensor | Value] | None

DISTANCE_MARGIN = 16  # distances past the farthest, which the kernel's spare lanes read


def mark_real(x: Value, lengths: Value) -> Value:
    """Marks the tokens that are not padding: bool [batch, tokens]."""
    return x.count(1) < lengths.cast(np.int64)[:, None]


def zero_padding(x: Value, lengths: Value | None) -> Value:
    return mark_real(x, lengths)[:, :, None].where(x, 0) if lengths else x


def split_heads(x: Value, count: int) -> Value:
    """Reshapes [batch, tokens, inner] to [batch, heads, tokens, head]."""
    return x.reshape(0, 0, count, -1).transpose(0, 2, 1, 3)


def join_heads(x: Value) -> Value:
    return x.transpose(0, 2, 1, 3).reshape(0, 0, -1)


def gather_taps(layer: nn.Conv1d, x: Value) -> Value:
    """Gives each step the steps that a convolution reads: [batch, steps, taps * in]."""
    taps = np.arange(layer.kernel_size[0]) * layer.dilation[0]
    reach = int(taps[-1]) // 2
    return x.pad(0, (reach, reach), 0)[:, x.count(1)[:, None] + taps].reshape(0, 0, -1)


def score_distances(q: Value, k: Value, offsets: Value, tables: Sequence[Value]) -> Value:
    """Computes DeBERTa's terms of the scores, [batch, heads, queries, keys].

    q and k are [batch, heads, tokens, head], and `offsets` is query - key.
    """
    reach, side = k.size(2) - 1, tables[0].size(2) // 2
    near = slice(side - reach, side + reach + 1)
    by_query, by_key = q @ tables[0][:, :, near], k @ tables[1][:, :, near]
    places = (offsets + reach).expand(q.shape(end=3), k.size(2))
    return by_query.take_along(places, 3) + by_key.transpose(0, 1, 3, 2).take_along(places, 2)


class Graph(Builder):
    """Writes each layer in standard float32 nodes. A device's graph replaces what it does faster.

    Values between layers are float32 on every device, and `lengths` are int32 [batch]. The padding
    of an input may hold anything finite; that of an output is finite and meaningless. Where
    `lengths` is None, every token is real.
    """

    hidden_score: np.floating = np.float32(HIDDEN_SCORE)

    def __init__(self) -> None:
        super().__init__()
        self.metadata: dict[str, str] = {}

    def add_network(self, emit: Emit, sample: Tensors) -> None:
        """Writes a network with no framing. Its inputs have the types and the ranks of `sample`."""
        inputs = {name: self.input(name, x.dtype, [None] * x.ndim) for name, x in sample.items()}
        for name, value in emit(self, inputs).items():
            self.output(name, value)

    def operators(self) -> list[str]:
        """Lists the names of our own operators in this graph."""
        return sorted({function.name for function in self.functions.values()})

    def save(self, path: Path, stored: StoredOffsets | None = None) -> None:
        """Writes the graph, and its weights beside it in a file that ONNX Runtime maps."""
        model, constants = self.make_model(path.stem)
        weights = write_weights(constants, path.with_suffix(".weights"), stored)
        model.graph.initializer.extend(weights)
        helper.set_model_props(model, self.metadata)
        path.write_bytes(model.SerializeToString())

    def fuse(self, operator: Operator, *operands: Operand) -> Value:
        """Adds an operator inside the network: one node on a CPU, and its body on a GPU."""
        return operator.body(*map(self.value, operands))[0]

    def replace_rows(
        self, answers: Value, mask: Value, rows: Values, emit: Callable[[Values], Value]
    ) -> Value:
        """Replaces `answers` [batch, n] by what `emit` makes of `rows`, where `mask` [batch, 1] is.

        Here it computes every row, so that no shape on a GPU depends on a value.
        """
        return mask.where(emit(rows), answers)

    # Single layers.

    def embedding(self, table: Tensor, ids: Value) -> Value:
        """Looks up int32 ids [batch, tokens], and gives [batch, tokens, width]."""
        return self.value(table)[ids]

    def add_positions(self, table: Operand, x: Value) -> Value:
        """Adds the first rows of `table` to x [batch, tokens, width]."""
        return x + self.value(table)[: x.size(1)]

    def add_residual(self, x: Value, update: Value) -> Value:
        """Adds `update` to x, both [batch, tokens, width]."""
        return x + update

    def linear(
        self,
        layer: Linear,
        x: Value,
        lengths: Value | None = None,
        *,
        activation: Activation | None = None,
        exact: bool = False,
    ) -> Value:
        """Applies a layer to [batch, tokens, in] or [batch, in]. `exact` never quantizes.

        A convolution reads zeros beyond each row's own ends. It has an odd kernel size, any
        dilation, stride 1 and one group.
        """
        return self.activate(self.multiply(layer, zero_padding(x, lengths)), activation)

    def multiply(self, layer: Linear, x: Value) -> Value:
        """Applies the weights. A convolution is a product too: cuDNN plans for each new shape."""
        x = gather_taps(layer, x) if isinstance(layer, nn.Conv1d) else x
        y = x @ flatten_taps(layer).T
        return y if layer.bias is None else y + layer.bias

    def activate(self, x: Value, activation: Activation | None) -> Value:
        match activation:
            case "gelu" | "gelu_tanh":
                return x.op("Gelu", approximate="none" if activation == "gelu" else "tanh")
            case "relu":
                return x.op("Relu")
            case "silu":
                return x * x.op("Sigmoid")
        return x

    def norm(self, layer: Norm, x: Value, lengths: Value | None = None) -> Value:
        kind = "Simplified" if isinstance(layer, nn.RMSNorm) else ""
        return x.op(f"{kind}LayerNormalization", *layer.parameters(), epsilon=layer.eps, axis=-1)

    def pool(self, x: Value, lengths: Value, mode: Pooling, span: int = 0) -> Value:
        """Pools the real tokens of [batch, tokens, width] into [batch, width].

        With a `span`, it pools each run of so many, and keeps an axis of runs. An empty one gives
        zeros.
        """
        real = mark_real(x, lengths)[:, :, None]

        def reduce(kind: str, values: Value, neutral: float) -> Value:
            values = real.where(values, neutral)
            if span:
                widths = self.join_sizes(0, -values.size(1) % span)
                padded = values.op("Pad", widths, x.like(neutral), [1])
                values = padded.reshape(0, -1, span, values.size(2))
            return values.op(kind, [-2], keepdims=0)

        counts = reduce("ReduceSum", x.like(1), 0)
        parts = [
            reduce("ReduceMax", x, -np.inf) if part == "max" else reduce("ReduceSum", x, 0) / counts
            for part in mode.split("_")
        ]
        return (counts > 0).where(concat(parts), 0)

    def firing_rates(self, layer: nn.Conv1d, x: Value, lengths: Value, thresholds: Tensor) -> Value:
        """Averages clamp(convolution - threshold, 0, 1) over the real steps.

        `thresholds` is [levels, filters]; the result is [batch, levels * filters].
        """
        return self.average_rates(self.linear(layer, x, lengths, exact=True), thresholds, lengths)

    def average_rates(self, response: Value, thresholds: Operand, lengths: Value) -> Value:
        fired = (response[:, :, None] - thresholds).clip(0, 1)
        return self.pool(fired.reshape(0, 0, -1), lengths, "mean")

    def patch_linear(
        self, layer: nn.Linear, x: Value, size: int, before: int = 0, width: int = 0
    ) -> Value:
        """Applies a layer to patches of x [batch, steps, features], with `size` values an item.

        Those get `before` zeros in front, and enough behind to fill the last patch. With a `width`,
        the outputs are cut into tokens of it. Without, the patches are raw values, which stay in
        fp32 since INT8 would blur them.
        """
        after = -(before + size) % layer.in_features
        x = x.reshape(0, size).pad(0, (before, after)) if before or after else x
        patches = x.reshape(0, (before + size + after) // layer.in_features, layer.in_features)
        y = self.linear(layer, patches, exact=not width)
        return y.reshape(0, -1, width) if width else y

    def readout(
        self, layer: nn.Linear, x: Value, fixed: Operand, future: Value, steps: int, patch: int
    ) -> Value:
        """Turns a token for each future patch into each step's median and two log distances.

        x [batch, patches, width] and `future` [batch, steps, features] -> [batch, steps, 3].

        The layer gives three offsets for each step of a patch, then a change to the weights `fixed`
        [steps, features]. With those, a step's features add to its first offset.
        """
        y = self.linear(layer, x, exact=True)
        offsets = y[:, :, : 3 * patch].reshape(0, -1, 3)[:, :steps]
        changes = y[:, :, 3 * patch : y.size(2)][:, np.arange(steps) // patch]
        return offsets + ((changes + fixed) * future).sum(2).pad(0, 0, 2)

    # The twins of the torch blocks.

    def enter(self, block: Block, x: Value, lengths: Value | None = None) -> Value:
        """Gives what a residual block's first layers read."""
        return self.norm(block.norm, x, lengths) if block.config.norm_position == "pre" else x

    def leave(self, block: Block, x: Value, hidden: Value, last: nn.Linear) -> Value:
        """Ends a residual block: adds its `last` layer's output for `hidden` to x."""
        x = x + self.linear(last, hidden)
        return x if block.config.norm_position == "pre" else self.norm(block.norm, x)

    def feed_forward(self, block: FeedForward, x: Value, lengths: Value | None = None) -> Value:
        hidden = self.linear(block.up, self.enter(block, x), activation=block.config.activation)
        return self.leave(block, x, hidden, block.down)

    def attention_block(
        self,
        block: Attention,
        x: Value,
        layout: Layout[Value],
        bias: Bias = None,
        memory: Value | None = None,
        queries: Value | None = None,
    ) -> Value:
        """Adds the twin of `Attention`, or just its tokens at `queries` (int32 [batch, n])."""
        source = memory or self.enter(block, x)
        asking = queries.cast(np.int64) if queries else x.count(1)[None]
        keys = source.count(1)[None]
        if whole := not (memory or queries):
            q, k, v = self.project(source, block.query, block.key, block.value)
        else:
            x = x.take_along(asking[:, :, None].expand(1, 1, x.size(2)), 1) if queries else x
            (q,) = self.project(self.enter(block, x), block.query)
            k, v = self.project(source, block.key, block.value)
        if block.rotary:
            q, k = self.rotate(block, source, (q, asking), (k, keys))
        layout = Layout(layout.lengths, layout.key_mask)
        mixed = self.attend_by_position(block, [q, k, v], layout, bias, (asking, keys), whole)
        return self.leave(block, x, mixed, block.out)

    def lone_cross_block(
        self, block: Attention, x: Value, memory: Value, layout: Layout[Value]
    ) -> Value:
        """Adds pre-norm cross attention for a single token, x [batch, 1, width]."""
        return self.attention_block(block, x, layout, memory=memory)

    def channel_block(self, block: Attention, x: Value, layout: Layout[Value]) -> Value:
        """Adds the twin of `ChannelAttention.attend_across`."""
        q, k, v = self.project(self.swap(self.enter(block, x)), block.query, block.key, block.value)
        across = Layout(None, layout.key_mask and layout.key_mask.transpose(1, 0), layout.groups)
        mixed = self.attention(q, k, v, across, block.heads)
        return self.leave(block, x, self.swap(mixed), block.out)

    # The parts of attention.

    def project(self, x: Value, *layers: nn.Linear) -> list[Value]:
        """Applies each of the layers to x."""
        return [self.linear(layer, x) for layer in layers]

    def swap(self, x: Value) -> Value:
        """Swaps the batch and the tokens of [batch, tokens, width]."""
        return x.transpose(1, 0, 2)

    def rotate(self, block: Attention, source: Value, *parts: tuple[Value, Value]) -> list[Value]:
        """Turns each [batch, n, inner] by its positions [batch or 1, n] in `source`."""
        heads, base, turned = block.heads, float(np.float32(block.config.rotary_base)), []
        for x, positions in parts:
            angles = positions.cast()[:, :, None, None] * list_rotary_rates(base, heads.width)
            sin, cos = (each.op("Sin").cast(np.float32) for each in (angles, angles + np.pi / 2))
            low, high = x.reshape(0, 0, heads.number, -1).split(2, 3)
            halves = low * cos - high * sin, high * cos + low * sin
            turned.append(concat(halves).reshape(0, 0, -1))
        return turned

    def attend_by_position(
        self,
        block: Attention,
        parts: list[Value],
        layout: Layout[Value],
        bias: Bias,
        positions: tuple[Value, Value],
        whole: bool,
    ) -> Value:
        """Mixes q, k and v. `positions` are the queries' and the keys', each [batch or 1, n].

        With `whole`, they are the same: every token attends to its own row.
        """
        (q, k, v), (queries, keys), heads = parts, positions, block.heads
        if isinstance(bias, tuple):
            tables = [q.like(each * heads.scale) for each in bias]
            by_head = split_heads(q, heads.number), split_heads(k, heads.number)
            terms = score_distances(*by_head, queries[:, None, :, None] - keys, tables)
            return self.attention(q, k, v, layout, heads, terms)
        offsets = self.score_offsets(block, queries, keys, bias)
        return self.attention(q, k, v, layout, heads, offsets)

    def score_offsets(
        self, block: Attention, queries: Value, keys: Value, table: Tensor | Value | None
    ) -> Value | None:
        """Makes what positions add to the scores: [rows or 1, heads or 1, queries, keys]."""
        queries, keys = queries.cast(np.int32)[:, None, :, None], keys.cast(np.int32)[:, None, None]
        distance, reach, offsets = keys - queries, block.config.relative_distance, None
        if table is not None:
            near = distance.squeeze(1).at_least(-reach).at_most(reach) + reach
            offsets = self.value(table, self.hidden_score.dtype)[:, near].transpose(1, 0, 2, 3)
        if block.causal:
            offsets = self.hide_keys(distance < 1, offsets)
        if block.window:
            first = keys.at_most(queries) < block.config.global_tokens
            offsets = self.hide_keys((abs(distance) < block.window // 2 + 1) | first, offsets)
        return offsets

    def hide_keys(self, visible: Value, scores: Value | None) -> Value:
        return visible.where(scores or 0, self.hidden_score)

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        layout: Layout[Value],
        heads: Heads,
        offsets: Value | None = None,
    ) -> Value:
        """Adds bare attention of q [batch, n, inner] on k and v [batch, keys, inner].

        Here `layout.groups` is [keys], and a query sees only the keys of its own group.
        """
        masks = [layout.lengths and mark_real(k, layout.lengths), layout.key_mask]
        q, k, v = (split_heads(each, heads.number) for each in (q, k, v))
        scores = q * heads.scale @ k.transpose(0, 1, 3, 2)
        scores = scores + offsets if offsets else scores
        for mask in filter(None, masks):
            scores = self.hide_keys(mask[:, None, None], scores)
        if layout.groups:
            scores = self.hide_keys(layout.groups[:, None].equals(layout.groups), scores)
        return join_heads(scores.op("Softmax") @ v)


def flatten_taps(layer: Linear) -> Tensor:
    """Gives a layer's weights as a matrix: a convolution's are [out, taps * in]."""
    return layer.weight.transpose(1, -1).flatten(1)


def list_rotary_rates(base: float, width: int) -> Array:
    return base ** -(np.arange(0, width, 2) / width)
