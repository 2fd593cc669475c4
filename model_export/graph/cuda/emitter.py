"""The CUDA graph: fp16 products, and ONNX Runtime's own fused attention and norm operators."""

from collections.abc import Collection, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from ..blocks import Activation, Attention, Block, FeedForward, Layout, Norm, Pooling, RelativeBias
from ..graph import Graph, Value
from ..stock import real_tokens, stock_pool
from .attention import CONTRIB, Heads, Mask, attend
from .windows import attend_in_windows, positions, score_offsets

INT8_BLOCK = 64  # input channels that share a weight scale


class CudaGraph(Graph):
    """With "int8" only the stored weights are INT8: dynamic INT8 has no CUDA kernels.

    Layers in `wide` reach values too large for fp16, and stay in fp32. So does the residual stream
    of a pre-norm model, which grows with depth.
    """

    def __init__(
        self, precision: Literal["fp16", "int8"], wide: Collection[nn.Module] = ()
    ) -> None:
        super().__init__()
        self.precision, self.wide = precision, wide
        self._halves: dict[Value, Value] = {}
        self._weights: dict[tuple[object, ...], list[Value]] = {}

    def half(self, x: Value) -> Value:
        """x in fp16. A value that came from `full` is not cast there and back."""
        if x not in self._halves:
            self._halves[x] = self.cast(x, np.float16)
        return self._halves[x]

    def full(self, half: Value) -> Value:
        x = self.cast(half, np.float32)
        self._halves[x] = half
        return x

    def embedding(self, table: Tensor, ids: Value) -> Value:
        return self.full(self.op("Gather", table.half(), ids))

    def linear(
        self,
        layer: nn.Linear,
        x: Value,
        lengths: Value | None = None,
        *,
        activation: Activation | None = None,
        exact: bool = False,
    ) -> Value:
        if exact or layer in self.wide:
            return self._activate(self._product([layer], x, torch.float32), activation)
        y = self._product([layer], self.half(x), torch.float16)
        return self.full(self._activate(y, activation))

    def convolution(
        self,
        layer: nn.Conv1d,
        x: Value,
        lengths: Value,
        *,
        activation: Activation | None = None,
        exact: bool = False,
    ) -> Value:
        """A product with each step's taps. cuDNN's Conv would plan again for each new shape."""
        x = self.op("Where", self.op("Unsqueeze", real_tokens(self, x, lengths), [2]), x, 0.0)
        halved = not exact and layer not in self.wide
        dtype = torch.float16 if halved else torch.float32
        taps = np.arange(layer.kernel_size[0]) * layer.dilation[0]
        reach = int(taps[-1]) // 2
        padded = self.op("Pad", self.half(x) if halved else x, [0, reach, 0, 0, reach, 0])
        places = self.op("Add", self.op("Unsqueeze", self.count(x, 1), [1]), taps)
        spread = self.op("Reshape", self.op("Gather", padded, places, axis=1), [0, 0, -1])
        weight = layer.weight.permute(2, 1, 0).flatten(0, 1)  # [taps * in, out]
        y = self.op("MatMul", spread, weight.to(dtype))
        if layer.bias is not None:
            y = self.op("Add", y, layer.bias.to(dtype))
        y = self._activate(y, activation)
        return self.full(y) if halved else y

    def norm(self, layer: Norm, x: Value, lengths: Value | None = None) -> Value:
        kind = (
            "SimplifiedLayerNormalization"
            if isinstance(layer, nn.RMSNorm)
            else "LayerNormalization"
        )
        return self.op(kind, x, *layer.parameters(), epsilon=layer.eps, axis=-1)

    def pool(self, x: Value, lengths: Value, mode: Pooling) -> Value:
        return stock_pool(self, x, lengths, mode, 0)

    def feed_forward(self, block: FeedForward, x: Value, lengths: Value | None) -> Value:
        hidden = self.linear(block.up, self._enter(block, x), activation=block.config.activation)
        return self._leave(block, x, hidden, block.down)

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
        source = self._enter(block, x) if memory is None else memory
        keys = positions(self, source)
        if queries is None:
            asking = positions(self, x)
        else:
            asking = self.cast(queries, np.int64)
            shape = self.op("Concat", [1, 1], self.size(x, 2), axis=0)
            indices = self.op("Expand", self.op("Unsqueeze", asking, [2]), shape)
            x = self.op("GatherElements", x, indices, axis=1)
        whole = memory is None and queries is None
        if whole:
            q, k, v = self._project(source, block.query, block.key, block.value)
        else:
            (q,) = self._project(self._enter(block, x), block.query)
            k, v = self._project(source, block.key, block.value)
        if block.rotary:
            q, k = self._rotate(block, source, (q, asking), (k, keys))
        heads = Heads(block.config.heads, block.config.head_size, float(block.scale))
        if whole and block.window:
            mixed = attend_in_windows(self, block, (q, k, v), heads, self._visible(k, layout), bias)
        else:
            offsets = score_offsets(self, block, asking, keys, bias)
            mixed = attend(
                self, q, k, v, heads, Mask(layout.lengths, layout.key_mask, bias=offsets)
            )
        return self._leave(block, x, self.full(mixed), block.out)

    def channel_block(self, block: Attention, x: Value, layout: Layout[Value]) -> Value:
        across = self._swap(self.half(self._enter(block, x)))
        q, k, v = self._project(self.full(across), block.query, block.key, block.value)
        heads = Heads(block.config.heads, block.config.head_size, float(block.scale))
        visible = layout.key_mask and self.op("Transpose", layout.key_mask)
        mixed = attend(self, q, k, v, heads, Mask(visible=visible, groups=layout.groups))
        return self._leave(block, x, self.full(self._swap(mixed)), block.out)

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
        q, k, v = self.half(q), self.half(k), self.half(v)
        mask = Mask(layout.lengths, layout.key_mask)
        return self.full(attend(self, q, k, v, Heads(heads, head_size, float(scale)), mask))

    def _product(self, layers: Sequence[nn.Linear], x: Value, dtype: torch.dtype) -> Value:
        """The layers' outputs side by side, from one matrix product."""
        inputs, outputs = layers[0].in_features, sum(layer.out_features for layer in layers)
        packed = self.precision == "int8" and dtype == torch.float16 and inputs % INT8_BLOCK == 0
        if (key := (*layers, dtype)) not in self._weights:
            weight = torch.cat([layer.weight for layer in layers])
            stored = pack_blocks(weight) if packed else [weight.T.to(dtype)]
            self._weights[key] = [self.constant(each) for each in stored]
        if packed:
            sizes = {"K": inputs, "N": outputs, "bits": 8, "block_size": INT8_BLOCK}
            y = self.op("MatMulNBits", x, *self._weights[key], domain=CONTRIB, **sizes)
        else:
            y = self.op("MatMul", x, *self._weights[key])
        biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
        return self.op("Add", y, torch.cat(biases).to(dtype)) if biases else y

    def _project(self, x: Value, *layers: nn.Linear) -> list[Value]:
        y = self._product(layers, self.half(x), torch.float16)
        if len(layers) == 1:
            return [y]
        return self.node("Split", [y], len(layers), axis=2, num_outputs=len(layers))

    def _activate(self, x: Value, activation: Activation | None) -> Value:
        match activation:
            case "gelu" | "gelu_tanh":
                return self.op("Gelu", x, approximate="none" if activation == "gelu" else "tanh")
            case "silu":
                return self.op("QuickGelu", x, alpha=1.0, domain=CONTRIB)  # x * sigmoid(alpha * x)
            case "relu":
                return self.op("Relu", x)
        return x

    def _enter(self, block: Block, x: Value) -> Value:
        return self.norm(block.norm, x) if block.config.norm_position == "pre" else x

    def _leave(self, block: Block, x: Value, hidden: Value, last: nn.Linear) -> Value:
        update = self.linear(last, hidden)
        if block.config.norm_position == "pre":
            return self.op("Add", x, update)
        if last in self.wide:
            return self.norm(block.norm, self.op("Add", x, update))
        kind = "SkipSimplified" if block.config.norm == "rms" else "Skip"
        operands: list[Value | Tensor] = [
            self.half(update),
            self.half(x),
            *map(Tensor.half, block.norm.parameters()),
        ]
        fused = self.op(
            f"{kind}LayerNormalization", *operands, epsilon=block.norm.eps, domain=CONTRIB
        )
        return self.full(fused)

    def _rotate(self, block: Attention, source: Value, *parts: tuple[Value, Value]) -> list[Value]:
        """Turns each fp16 [batch, n, inner] by its positions [batch or 1, n]."""
        config = block.config
        rates = config.rotary_base ** -(np.arange(0, config.head_size, 2) / config.head_size)
        steps = self.op("Unsqueeze", self.cast(self.count(source, 1), np.float32), [1])
        angles = self.op("Mul", steps, rates.astype(np.float32))
        tables = [self.half(self.op(kind, angles)) for kind in ("Cos", "Sin")]
        rows = self.op("Concat", self.size(source, 0), [1], axis=0)
        sizes = {"num_heads": config.heads, "rotary_embedding_dim": config.head_size}
        return [
            self.op(
                "RotaryEmbedding", x, self.op("Expand", at, rows), *tables, domain=CONTRIB, **sizes
            )
            for x, at in parts
        ]

    def _swap(self, x: Value) -> Value:
        """[batch, tokens, width] to [tokens, batch, width], or back."""
        # The Reshape moves no data. It keeps ONNX Runtime 1.32 from fusing the Transpose into the
        # next product, after which opening the graph on a CPU crashes.
        return self.op("Reshape", self.op("Transpose", x, perm=[1, 0, 2]), [0, 0, -1])

    def _visible(self, x: Value, layout: Layout[Value]) -> Value:
        """bool [batch, tokens]."""
        visible = layout.key_mask or self.op("Expand", np.True_, self.op("Shape", x, end=2))
        if layout.lengths:
            return self.op("And", visible, real_tokens(self, x, layout.lengths))
        return visible


def pack_blocks(weight: Tensor) -> list[Tensor]:
    """[out, in] -> uint8 [out, blocks, block] around MatMulNBits' zero of 128, and fp16 scales."""
    blocks = weight.detach().unflatten(1, (-1, INT8_BLOCK))
    scales = (blocks.abs().amax(2) / 127).clamp(min=torch.finfo(torch.float16).tiny).half()
    levels = (blocks / scales[..., None]).round().clamp(-127, 127) + 128
    return [levels.to(torch.uint8), scales]
