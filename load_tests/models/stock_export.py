"""A classifier in stock ONNX Runtime's own operators, in each form that may be its fastest.

The fused forms are written directly, because ONNX Runtime's optimizer often misses attention.
"""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast, get_args

import onnx
import torch
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import nn

from seqserve.model_export.graph.builder import IR_VERSION, OPSET, Builder, Operand, Value
from seqserve.model_export.graph.graph import emit_pool, emit_real_tokens
from seqserve.model_export.models.blocks import Attention, Block, FeedForward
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


class StockGraph(Builder):
    def __init__(self, form: Form, masked: bool) -> None:
        super().__init__()
        self.form, self.lengths = form, "lengths" if masked else None

    def model(self, parts: Parts) -> onnx.ModelProto:
        x = self.encode(parts.encoder, self.linear(parts.stem, "values"))
        if parts.pooling == "first":
            x = self.op("Gather", x, 0, axis=1)
        elif self.lengths:
            x = emit_pool(self, x, self.lengths, "mean", 0)
        else:
            x = self.op("ReduceMean", x, [1], keepdims=0)
        self.linear(parts.head, x)
        self.nodes[-1].output[0] = "logits"

        inputs = [helper.make_tensor_value_info("values", FLOAT, ["batch", "tokens", "features"])]
        if self.lengths:
            inputs += [helper.make_tensor_value_info("lengths", onnx.TensorProto.INT32, ["batch"])]
        output = helper.make_tensor_value_info("logits", FLOAT, ["batch", "classes"])
        weights = [numpy_helper.from_array(array, name) for name, array in self.constants.items()]
        graph = helper.make_graph(self.nodes, "stock", inputs, [output], weights)
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(CONTRIB, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)

    def encode(self, encoder: Encoder, x: Value) -> Value:
        assert encoder.positions is not None
        table = self.op("Slice", encoder.positions.table, [0], self.size(x, 1), [0])
        layers = cast(list[Layer], encoder.layers)
        blocks: list[Block] = [each for layer in layers for each in layer.children()]  # type: ignore[misc]
        norms = [block.norm for block in blocks]
        pre_norm = encoder.config.norm_position == "pre"
        norms = [*norms, encoder.norm] if pre_norm else [encoder.norm, *norms]
        x = self.op("Add", x, table)
        normed = self.op("LayerNormalization", x, *norms[0].parameters(), epsilon=norms[0].eps)
        for block, norm in zip(blocks, norms[1:], strict=True):
            if isinstance(block, Attention):
                hidden, last = self.attend(block, normed), block.out
            else:
                assert isinstance(block, FeedForward)
                hidden, last = self.expand(block, normed), block.down
            skipped = x if pre_norm else normed
            update = self.linear(last, hidden)
            if self.form == "plain":
                x = self.op("Add", skipped, update)
                normed = self.op("LayerNormalization", x, *norm.parameters(), epsilon=norm.eps)
            else:
                operands: list[Operand] = [update, skipped, *norm.parameters()]
                normed, *_, x = self.node(
                    "SkipLayerNormalization", operands, 4, epsilon=norm.eps, domain=CONTRIB
                )
                self.nodes[-1].output[1:] = ["", "", x] if pre_norm else []
        return normed

    def linear(self, layer: nn.Linear, x: Value) -> Value:
        return self.op("Add", self.op("MatMul", x, layer.weight.T), layer.bias)

    def expand(self, block: FeedForward, x: Value) -> Value:
        return self.op("Gelu", self.linear(block.up, x))

    def attend(self, block: Attention, x: Value) -> Value:
        layers, heads = (block.query, block.key, block.value), block.config.heads
        if self.form == "Attention":
            weight = torch.cat([layer.weight for layer in layers]).T
            bias = torch.cat([layer.bias for layer in layers])
            return self.op(
                self.form, x, weight, bias, self.lengths, num_heads=heads, domain=CONTRIB
            )
        q, k, v = (self.linear(layer, x) for layer in layers)
        if self.form == "MultiHeadAttention":
            return self.op(self.form, q, k, v, None, self.lengths, num_heads=heads, domain=CONTRIB)

        def split(x: Value, order: list[int]) -> Value:
            shape = [0, 0, heads, block.config.head_size]
            return self.op("Transpose", self.op("Reshape", x, shape), perm=order)

        scores = self.op("MatMul", split(q, [0, 2, 1, 3]), split(k, [0, 2, 3, 1]))
        scores = self.op("Mul", scores, block.scale)
        if self.lengths:
            hidden = self.op("Where", emit_real_tokens(self, "values", self.lengths), 0.0, -1e4)
            scores = self.op("Add", scores, self.op("Unsqueeze", hidden, [1, 2]))
        mixed = self.op("MatMul", self.op("Softmax", scores), split(v, [0, 2, 1, 3]))
        mixed = self.op("Transpose", mixed, perm=[0, 2, 1, 3])
        return self.op("Reshape", mixed, [0, 0, block.out.in_features])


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
