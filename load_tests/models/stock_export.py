"""A classifier in stock ONNX Runtime's own operators, in each form that may be its fastest.

The fused forms are written directly, because ONNX Runtime's optimizer often misses attention.
"""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast, get_args

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import nn

from seqserve.model_export.blocks import Attention, Block, FeedForward
from seqserve.model_export.graph.builder import Value
from seqserve.model_export.graph.graph import Graph, mark_real
from seqserve.model_export.models.encoder import Encoder, Layer

CONTRIB = "com.microsoft"
FLOAT = onnx.TensorProto.FLOAT

# "Attention" holds its own projections. "MultiHeadAttention" is flash attention, unless masked.
Form = Literal["plain", "Attention", "MultiHeadAttention"]
FORMS: tuple[Form, ...] = get_args(Form)


@dataclass(frozen=True)
class Parts:
    """`values` [batch, tokens, features] -> `logits`. The encoder has LayerNorm and GELU."""

    stem: nn.Linear
    encoder: Encoder
    head: nn.Linear
    pooling: str = "mean"  # or "first"


class StockGraph(Graph):
    def __init__(self, form: Form, masked: bool) -> None:
        super().__init__()
        self.form = form
        self.lengths = self.input("lengths", np.int32, ["batch"]) if masked else None

    def model(self, parts: Parts) -> onnx.ModelProto:
        values = self.input("values", np.float32, ["batch", "tokens", "features"])
        x = self.encode(parts.encoder, self.linear(parts.stem, values))
        if parts.pooling == "first":
            x = x[:, 0]
        elif self.lengths:
            x = self.pool(x, self.lengths, "mean")
        else:
            x = x.op("ReduceMean", [1], keepdims=0)
        return self.finish(self.linear(parts.head, x))

    def finish(self, logits: Value) -> onnx.ModelProto:
        self.output("logits", logits, ["batch", "classes"])
        model, constants = self.make_model("stock")
        model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
        return model

    def encode(self, encoder: Encoder, x: Value) -> Value:
        assert encoder.positions is not None
        layers = cast(list[Layer], encoder.layers)
        blocks: list[Block] = [each for layer in layers for each in layer.children()]  # type: ignore[misc]
        norms = [block.norm for block in blocks]
        pre_norm = encoder.config.norm_position == "pre"
        norms = [*norms, encoder.norm] if pre_norm else [encoder.norm, *norms]
        hidden_keys = self.lengths and mark_real(x, self.lengths).where(np.float32(0), -1e4)
        x = self.add_positions(encoder.positions.table, x)
        normed = self.norm(norms[0], x)
        for block, norm in zip(blocks, norms[1:], strict=True):
            if isinstance(block, Attention):
                update = self.linear(block.out, self.attend(block, normed, hidden_keys))
            else:
                assert isinstance(block, FeedForward)
                update = self.linear(block.down, self.linear(block.up, normed, activation="gelu"))
            skipped = x if pre_norm else normed
            if self.form == "plain":
                x = skipped + update
                normed = self.norm(norm, x)
            else:
                operands, types = [update, skipped, *norm.parameters()], [np.float32] * 4
                normed, *_, x = self.node(
                    "SkipLayerNormalization", operands, types, epsilon=norm.eps, domain=CONTRIB
                )
                self.nodes[-1].output[1:] = ["", "", x.name] if pre_norm else []
        return normed

    def attend(self, block: Attention, x: Value, hidden_keys: Value | None) -> Value:
        layers, heads = (block.query, block.key, block.value), block.config.heads
        if self.form == "Attention":
            weight = torch.cat([layer.weight for layer in layers]).T
            bias = torch.cat([layer.bias for layer in layers])
            return x.op(self.form, weight, bias, self.lengths, num_heads=heads, domain=CONTRIB)
        q, k, v = self.project(x, *layers)
        if self.form == "MultiHeadAttention":
            return q.op(self.form, k, v, None, self.lengths, num_heads=heads, domain=CONTRIB)
        q, k, v = (each.reshape(0, 0, heads, block.config.head_size) for each in (q, k, v))
        scores = q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1) * block.scale
        scores = scores + hidden_keys[:, None, None] if hidden_keys else scores
        mixed = scores.op("Softmax") @ v.transpose(0, 2, 1, 3)
        return mixed.transpose(0, 2, 1, 3).reshape(0, 0, block.out.in_features)


def write_stock(parts: Parts, folder: Path, *, masked: bool = False) -> dict[str, Path]:
    """Each form in fp32 and in INT8, by name. Masked graphs also take `lengths`.

    Files that are already in `folder` are kept.
    """
    paths = {}
    for form in FORMS:
        fp32, int8 = (
            folder / f"{form}-{each}{'-masked' * masked}.onnx" for each in ("fp32", "int8")
        )
        paths[f"{form} fp32"], paths[f"{form} INT8"] = fp32, int8
        if int8.exists():
            continue
        onnx.save(StockGraph(form, masked).model(parts), fp32)
        graph = onnx.load(fp32).graph
        products = [node.name for node in graph.node if node.op_type == "MatMul"]
        logging.disable(logging.WARNING)  # it advises a pass that finds the shapes
        quantize_dynamic(
            fp32,
            int8,
            weight_type=QuantType.QInt8,
            nodes_to_exclude=[products[0], products[-1]],  # the stem and the head, as ours
            extra_options={"DefaultTensorType": FLOAT},
        )
        logging.disable(logging.NOTSET)
    return paths
